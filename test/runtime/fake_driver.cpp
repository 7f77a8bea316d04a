// A stand-in for libcuda.so.1 with one Hopper GPU. It runs nothing, and notes each launch.
#include <unistd.h>

#include <vector>

#include "runtime/driver.h"

using namespace fewbits::runtime;

namespace {

// A context's handle is its count of multiprocessors, and a stream's handle is its context's.
constexpr long kPrimary = 132, kOnAnotherGpu = 1000;
constexpr int kNotInitialised = 3, kInvalidHandle = 400, kUnsupportedInCapture = 900;
std::vector<long> contexts{0};
int starter = 0;

}  // namespace

extern "C" {

int version = 13000, capturing = 0;
int launched_context, launched_blocks, launched_cluster, launched_overlapping;

int cuInit(unsigned) {
  if (!starter) starter = getpid();
  return starter == getpid() ? 0 : kNotInitialised;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 16 ? kPrimary : attribute == 75 ? 9 : attribute == 97 ? 232448 : 0;
  return 0;
}

int cuLaunchKernelEx(const LaunchConfig* config, void*, void**, void**) {
  launched_context = contexts.back(), launched_blocks = config->grid[0];
  launched_cluster = 1, launched_overlapping = 0;
  for (unsigned index = 0; index < config->attribute_count; ++index) {
    const LaunchAttribute& attribute = config->attributes[index];
    (attribute.id == 4 ? launched_cluster : launched_overlapping) = attribute.value[0];
  }
  if (config->stream && reinterpret_cast<long>(config->stream) != contexts.back()) {
    return kInvalidHandle;
  }
  return launched_overlapping && capturing && version < 12030 ? kUnsupportedInCapture : 0;
}

int cuCtxGetDevResource(long context, MultiprocessorResource* resource, int) {
  return resource->count = context, 0;
}

int cuDriverGetVersion(int* found) { return *found = version, 0; }
int cuGetErrorString(int, const char** text) { return *text = "refused", 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(long* context, int) { return *context = kPrimary, 0; }
int cuCtxGetCurrent(long* context) { return *context = contexts.back(), 0; }
int cuCtxGetDevice(int* device) { return *device = contexts.back() == kOnAnotherGpu, 0; }
int cuCtxPushCurrent_v2(long context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(long*) { return contexts.pop_back(), 0; }
int cuStreamGetCtx(long stream, long* context) { return *context = stream, 0; }
int cuStreamIsCapturing(long, int* status) { return *status = capturing, 0; }
int cuKernelGetAttribute(int* value) { return *value = 0, 0; }
int cuKernelSetAttribute() { return 0; }
int cuLibraryLoadData() { return 0; }
int cuLibraryGetKernel() { return 0; }
int cuMemsetD8Async() { return 0; }
int cuTensorMapEncodeTiled() { return 0; }
int cuTensorMapEncodeIm2col() { return 0; }
}
