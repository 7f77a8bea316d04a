// The CUDA driver, loaded at first use so that the module builds and imports without it.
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

// Each returns a CUresult, for check_cuda.
struct Driver {
  int (*cuInit)(unsigned flags);
  int (*cuGetErrorString)(int result, const char** text);
  int (*cuDeviceGet)(int* device, int index);
  int (*cuDeviceGetAttribute)(int* value, int attribute, int device);
  int (*cuDevicePrimaryCtxRetain)(void** context, int device);
  int (*cuCtxGetCurrent)(void** context);
  int (*cuCtxPushCurrent_v2)(void* context);
  int (*cuCtxPopCurrent_v2)(void** context);
  int (*cuModuleLoadData)(void** module, const void* image);
  int (*cuModuleGetFunction)(void** function, void* module, const char* name);
  int (*cuFuncGetAttribute)(int* value, int attribute, void* function);
  int (*cuFuncSetAttribute)(void* function, int attribute, int value);
  int (*cuLaunchKernelEx)(const LaunchConfig*, void* function, void** arguments, void** extra);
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
};

const Driver& driver();
void check_cuda(int result, const char* doing);

struct Gpu {
  int capability;  // 90 for compute capability 9.0
  int multiprocessors;
  int shared_bytes;  // the most that a block may ask for
  void* context;     // the primary one, which torch uses too
};

const Gpu& gpu(int index);

// Makes a GPU's context current on this thread, and then puts back what was.
class ContextGuard {
 public:
  explicit ContextGuard(const Gpu& gpu);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;

 private:
  bool pushed_;
};

}  // namespace fewbits::runtime
