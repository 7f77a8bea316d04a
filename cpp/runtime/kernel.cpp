#include "runtime/kernel.h"

namespace fewbits::runtime {
namespace {

enum FunctionAttribute { kStaticSharedBytes = 1, kDynamicSharedLimit = 8 };
enum LaunchAttributeId { kClusterShape = 4, kProgrammaticSerialization = 6 };

}  // namespace

Kernel::Kernel(const std::string& image, const std::string& name, int device_index) {
  const Gpu& device = gpu(device_index);
  const ContextGuard guard(device);
  void* module;
  check_cuda(driver().cuModuleLoadData(&module, image.data()), "loading a kernel");
  check_cuda(driver().cuModuleGetFunction(&function_, module, name.c_str()), "finding a kernel");
  int static_bytes;
  check_cuda(driver().cuFuncGetAttribute(&static_bytes, kStaticSharedBytes, function_),
             "describing a kernel");
  check_cuda(driver().cuFuncSetAttribute(function_, kDynamicSharedLimit,
                                         device.shared_bytes - static_bytes),
             "raising a kernel's shared memory limit");
}

void Kernel::launch(const LaunchShape& shape, void* stream, void** arguments) const {
  LaunchAttribute attributes[2];
  unsigned count = 0;
  if (shape.cluster[0] * shape.cluster[1] * shape.cluster[2] > 1) {
    attributes[count++] = {kClusterShape, {shape.cluster[0], shape.cluster[1], shape.cluster[2]}};
  }
  if (shape.overlap_previous) attributes[count++] = {kProgrammaticSerialization, {1}};
  const LaunchConfig config{{shape.grid[0], shape.grid[1], shape.grid[2]},
                            {shape.threads, 1, 1},
                            shape.shared_bytes,
                            stream,
                            attributes,
                            count};
  check_cuda(driver().cuLaunchKernelEx(&config, function_, arguments, nullptr),
             "launching a kernel");
}

}  // namespace fewbits::runtime
