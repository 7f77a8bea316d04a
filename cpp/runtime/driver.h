// The CUDA driver is loaded at first use, so that the module builds and imports without it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fewbits::runtime {

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// This is the layout of a CUdevResource that describes multiprocessors.
struct MultiprocessorResource {
  int type;
  unsigned char internal[92];
  unsigned count;
  unsigned smallest_partition;
  unsigned coscheduled;  // A driver before CUDA 13 leaves it 0.
  alignas(8) unsigned char reserved[32];
};
static_assert(sizeof(MultiprocessorResource) == 144, "the driver writes this many bytes");

// Each function returns a CUresult, which check_cuda takes.
struct Driver {
  int (*cuInit)(unsigned flags);
  int (*cuDriverGetVersion)(int* version);
  int (*cuGetErrorString)(int result, const char** text);
  int (*cuDeviceGet)(int* device, int index);
  int (*cuDeviceGetAttribute)(int* value, int attribute, int device);
  int (*cuDevicePrimaryCtxRetain)(void** context, int device);
  int (*cuCtxGetCurrent)(void** context);
  int (*cuCtxGetDevice)(int* device);
  // It is null before CUDA 12.4, which introduced green contexts.
  int (*cuCtxGetDevResource)(void* context, MultiprocessorResource* resource, int type);
  int (*cuCtxPushCurrent_v2)(void* context);
  int (*cuCtxPopCurrent_v2)(void** context);
  int (*cuStreamGetCtx)(void* stream, void** context);
  int (*cuStreamIsCapturing)(void* stream, int* status);
  int (*cuLibraryLoadData)(void** library, const void* image, int* jit_options, void** jit_values,
                           unsigned jit_count, int* options, void** values, unsigned count);
  int (*cuLibraryGetKernel)(void** kernel, void* library, const char* name);
  int (*cuKernelGetAttribute)(int* value, int attribute, void* kernel, int device);
  int (*cuKernelSetAttribute)(int attribute, int value, void* kernel, int device);
  int (*cuLaunchKernelEx)(const LaunchConfig*, void* kernel, void** arguments, void** extra);
  int (*cuMemsetD8Async)(void* data, unsigned char value, size_t bytes, void* stream);
  int (*cuTensorMapEncodeTiled)(void* map, int type, uint32_t rank, void* data,
                                const uint64_t* sizes, const uint64_t* byte_strides,
                                const uint32_t* box, const uint32_t* element_strides,
                                int interleave, int swizzle, int l2_promotion, int fill);
  int (*cuTensorMapEncodeIm2col)(void* map, int type, uint32_t rank, void* data,
                                 const uint64_t* sizes, const uint64_t* byte_strides,
                                 const int* lower_corner, const int* upper_corner,
                                 uint32_t channels, uint32_t pixels,
                                 const uint32_t* element_strides, int interleave, int swizzle,
                                 int l2_promotion, int fill);

  int version;  // CUDA 12.3 is 12030.
};

// Throws in a process that was forked after CUDA had started, where no handle is valid.
const Driver& driver();
void check_cuda(int result, const char* doing);

// This describes a GPU as one context sees it. A green context has only some of the
// multiprocessors.
struct Gpu {
  int capability;  // Compute capability 9.0 is 90.
  int multiprocessors;
  int shared_bytes;     // A block may ask for at most this much shared memory.
  int largest_cluster;  // It counts blocks, and applies only to a chip that has clusters.
  int device;           // This is the driver's handle.
  void* context;
};

// Returns the whole GPU, in its primary context.
const Gpu& gpu(int index);

// Returns the GPU in the context where work on `stream` runs. For the default stream that is the
// thread's current context, unless that belongs to another GPU.
Gpu gpu_of_stream(int index, void* stream);

// Makes a GPU's context current on this thread, and restores the previous one when it is destroyed.
class ContextGuard {
 public:
  explicit ContextGuard(const Gpu& gpu);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;

 private:
  bool pushed_;
};

}  // namespace fewbits::runtime
