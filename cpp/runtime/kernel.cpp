#include "runtime/kernel.h"

namespace fewbits::runtime {
namespace {

enum FunctionAttribute { kStaticSharedBytes = 1, kDynamicSharedLimit = 8 };
enum LaunchAttributeId { kClusterShape = 4, kProgrammaticSerialization = 6 };

// A CUDA graph can hold a programmatic dependent launch only from this driver on.
constexpr int kFirstToCaptureOverlap = 12030;

bool can_overlap(void* stream) {
  if (driver().version >= kFirstToCaptureOverlap) return true;
  int capturing;
  check_cuda(driver().cuStreamIsCapturing(stream, &capturing), "asking whether a stream captures");
  return !capturing;
}

}  // namespace

Kernel::Kernel(const std::string& image, const std::string& name, int device_index) {
  const Gpu& device = gpu(device_index);
  const ContextGuard guard(device);
  void* library;
  check_cuda(
      driver().cuLibraryLoadData(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0),
      "loading a kernel");
  check_cuda(driver().cuLibraryGetKernel(&kernel_, library, name.c_str()), "finding a kernel");
  int static_bytes;
  check_cuda(
      driver().cuKernelGetAttribute(&static_bytes, kStaticSharedBytes, kernel_, device.device),
      "describing a kernel");
  check_cuda(driver().cuKernelSetAttribute(kDynamicSharedLimit, device.shared_bytes - static_bytes,
                                           kernel_, device.device),
             "raising a kernel's shared memory limit");
}

void Kernel::launch(const LaunchShape& shape, void* stream, void** arguments) const {
  LaunchAttribute attributes[2];
  unsigned count = 0;
  if (shape.cluster[0] * shape.cluster[1] * shape.cluster[2] > 1) {
    attributes[count++] = {kClusterShape, {shape.cluster[0], shape.cluster[1], shape.cluster[2]}};
  }
  if (shape.programmatic_launch && can_overlap(stream)) {
    attributes[count++] = {kProgrammaticSerialization, {1}};
  }
  const LaunchConfig config{{shape.grid[0], shape.grid[1], shape.grid[2]},
                            {shape.threads, 1, 1},
                            shape.shared_bytes,
                            stream,
                            attributes,
                            count};
  check_cuda(driver().cuLaunchKernelEx(&config, kernel_, arguments, nullptr), "launching a kernel");
}

}  // namespace fewbits::runtime
