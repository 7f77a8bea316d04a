#include "runtime/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "runtime/errors.h"

namespace fewbits::runtime {
namespace {

enum DeviceAttribute { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kSharedBytesOptIn = 97 };
constexpr int kMultiprocessorResource = 1, kNotInitialised = 3;
// Stream handles up to this one stand for a default stream of whichever context is current.
constexpr uintptr_t kLastDefaultStream = 2;
// Any partition keeps the two multiprocessors of a TPC together, and a whole GPU at least eight.
constexpr int kClusterInAnyPartition = 2, kPortableCluster = 8;

constexpr const char* kForkedMessage =
    "CUDA was started before this process was forked, so it cannot be used here: start the process "
    "with multiprocessing's 'spawn' method, or keep the tensors on the CPU";

std::atomic<bool> is_started{false}, is_forked{false}, is_forked_after_start{false};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  is_forked = true;
  is_forked_after_start = is_started.load();
});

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
  FB_LOOK_UP(cuDriverGetVersion);
  FB_LOOK_UP(cuGetErrorString);
  FB_LOOK_UP(cuDeviceGet);
  FB_LOOK_UP(cuDeviceGetAttribute);
  FB_LOOK_UP(cuDevicePrimaryCtxRetain);
  FB_LOOK_UP(cuCtxGetCurrent);
  FB_LOOK_UP(cuCtxGetDevice);
  FB_LOOK_UP(cuCtxPushCurrent_v2);
  FB_LOOK_UP(cuCtxPopCurrent_v2);
  FB_LOOK_UP(cuStreamGetCtx);
  FB_LOOK_UP(cuStreamIsCapturing);
  FB_LOOK_UP(cuLibraryLoadData);
  FB_LOOK_UP(cuLibraryGetKernel);
  FB_LOOK_UP(cuKernelGetAttribute);
  FB_LOOK_UP(cuKernelSetAttribute);
  FB_LOOK_UP(cuLaunchKernelEx);
  FB_LOOK_UP(cuMemsetD8Async);
  FB_LOOK_UP(cuTensorMapEncodeTiled);
  FB_LOOK_UP(cuTensorMapEncodeIm2col);
#undef FB_LOOK_UP
  api.cuCtxGetDevResource =
      reinterpret_cast<decltype(api.cuCtxGetDevResource)>(dlsym(library, "cuCtxGetDevResource"));
  const int result = api.cuInit(0);
  // This is the driver's answer if only torch had started it in the parent.
  require<RuntimeError>(!is_forked || result != kNotInitialised, kForkedMessage);
  check_with(api, result, "starting the NVIDIA driver");
  is_started = true;
  check_with(api, api.cuDriverGetVersion(&api.version), "reading the driver's version");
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
  Gpu found{10 * attribute(kMajor) + attribute(kMinor),
            attribute(kMultiprocessors),
            attribute(kSharedBytesOptIn),
            kPortableCluster,
            device,
            nullptr};
  check_cuda(driver().cuDevicePrimaryCtxRetain(&found.context, device), "opening the GPU");
  return found;
}

void* context_of_stream(const Gpu& whole, void* stream) {
  void* context;
  if (reinterpret_cast<uintptr_t>(stream) > kLastDefaultStream) {
    check_cuda(driver().cuStreamGetCtx(stream, &context), "reading a stream's context");
    return context;
  }
  check_cuda(driver().cuCtxGetCurrent(&context), "reading the current context");
  if (!context || context == whole.context) return whole.context;
  int device;
  check_cuda(driver().cuCtxGetDevice(&device), "reading the current context's GPU");
  return device == whole.device ? context : whole.context;
}

}  // namespace

const Driver& driver() {
  require<RuntimeError>(!is_forked_after_start, kForkedMessage);
  static const Driver api = load_driver();
  return api;
}

void check_cuda(int result, const char* doing) { check_with(driver(), result, doing); }

const Gpu& gpu(int index) {
  // A fork may have left the mutex locked, so that is reported first.
  driver();
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = known.find(index);
  return (found != known.end() ? found : known.emplace(index, describe_gpu(index)).first)->second;
}

Gpu gpu_of_stream(int index, void* stream) {
  const Gpu& whole = gpu(index);
  Gpu found = whole;
  found.context = context_of_stream(whole, stream);
  if (found.context == whole.context || !driver().cuCtxGetDevResource) return found;
  // This is asked each time, because a new context may get the address of a destroyed one.
  MultiprocessorResource resource{};
  const int result =
      driver().cuCtxGetDevResource(found.context, &resource, kMultiprocessorResource);
  if (result == 0 && static_cast<int>(resource.count) < whole.multiprocessors) {
    found.multiprocessors = resource.count;
    found.largest_cluster =
        std::clamp<int>(resource.coscheduled, kClusterInAnyPartition, kPortableCluster);
  }
  return found;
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
