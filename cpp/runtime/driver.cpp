#include "runtime/driver.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "runtime/errors.h"

namespace fewbits::runtime {
namespace {

enum DeviceAttribute { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kSharedBytesOptIn = 97 };

template <class Function>
void look_up(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  require<RuntimeError>(function, "the NVIDIA driver has no ", name,
                        ": install one for CUDA 12 or later (release 525 on)");
}

void check_with(const Driver& api, int result, const char* doing) {
  if (result == 0) return;
  const char* text = nullptr;
  api.cuGetErrorString(result, &text);
  throw RuntimeError(
      concat("CUDA error ", result, " while ", doing, ": ", text ? text : "unknown"));
}

Driver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) {
    throw RuntimeError(concat("the NVIDIA driver could not be loaded (", dlerror(),
                              "): install it, or keep the tensors on the CPU"));
  }
  Driver api{};
#define FB_LOOK_UP(name) look_up(library, #name, api.name)
  FB_LOOK_UP(cuInit);
  FB_LOOK_UP(cuGetErrorString);
  FB_LOOK_UP(cuDeviceGet);
  FB_LOOK_UP(cuDeviceGetAttribute);
  FB_LOOK_UP(cuDevicePrimaryCtxRetain);
  FB_LOOK_UP(cuCtxGetCurrent);
  FB_LOOK_UP(cuCtxPushCurrent_v2);
  FB_LOOK_UP(cuCtxPopCurrent_v2);
  FB_LOOK_UP(cuModuleLoadData);
  FB_LOOK_UP(cuModuleGetFunction);
  FB_LOOK_UP(cuFuncGetAttribute);
  FB_LOOK_UP(cuFuncSetAttribute);
  FB_LOOK_UP(cuLaunchKernelEx);
  FB_LOOK_UP(cuMemsetD8Async);
  FB_LOOK_UP(cuTensorMapEncodeTiled);
  FB_LOOK_UP(cuTensorMapEncodeIm2col);
#undef FB_LOOK_UP
  check_with(api, api.cuInit(0), "starting the NVIDIA driver");
  return api;
}

Gpu describe_gpu(int index) {
  int device;
  check_cuda(driver().cuDeviceGet(&device, index), "finding the GPU");
  const auto attribute = [device](DeviceAttribute which) {
    int value;
    check_cuda(driver().cuDeviceGetAttribute(&value, which, device), "describing the GPU");
    return value;
  };
  Gpu found{10 * attribute(kMajor) + attribute(kMinor), attribute(kMultiprocessors),
            attribute(kSharedBytesOptIn), nullptr};
  check_cuda(driver().cuDevicePrimaryCtxRetain(&found.context, device), "opening the GPU");
  return found;
}

}  // namespace

const Driver& driver() {
  static const Driver api = load_driver();
  return api;
}

void check_cuda(int result, const char* doing) { check_with(driver(), result, doing); }

const Gpu& gpu(int index) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = known.find(index);
  return (found != known.end() ? found : known.emplace(index, describe_gpu(index)).first)->second;
}

ContextGuard::ContextGuard(const Gpu& gpu) {
  void* current;
  check_cuda(driver().cuCtxGetCurrent(&current), "reading the current context");
  pushed_ = current != gpu.context;
  if (pushed_) check_cuda(driver().cuCtxPushCurrent_v2(gpu.context), "selecting the GPU");
}

ContextGuard::~ContextGuard() {
  void* popped;
  if (pushed_) driver().cuCtxPopCurrent_v2(&popped);
}

}  // namespace fewbits::runtime
