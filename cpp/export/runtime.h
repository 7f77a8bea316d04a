// The two things that an exported kernel's launcher asks of CUDA. Both return a cudaError_t.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>
#include <utility>

#include "export/shapes.h"

namespace fewbits::exported {

// Asking the runtime for a function of the driver spares the library a link to libcuda.
template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
  return reinterpret_cast<Function*>(found);
}

inline int encode_map(const MapShape& shape, void* data, Map& map) {
  static auto* tiled = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  static auto* im2col =
      driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  if (!tiled || !im2col) return cudaErrorInsufficientDriver;
  // The driver needs a current context, and a new thread has none until it calls the runtime.
  int device;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  // The driver numbers its unsigned types, and its swizzles, in the order of their sizes.
  const auto type = static_cast<CUtensorMapDataType>(shape.element_bytes / 2);
  const auto swizzle = static_cast<CUtensorMapSwizzle>(std::min(shape.swizzle_bytes / 32, 3));
  const auto* steps = reinterpret_cast<const cuuint32_t*>(shape.steps);
  CUtensorMap encoded;
  const CUresult result =
      shape.is_im2col
          ? im2col(&encoded, type, shape.rank, data, shape.sizes, shape.byte_strides, shape.lower,
                   shape.upper, shape.box[0], shape.box[1], steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
          : tiled(&encoded, type, shape.rank, data, shape.sizes, shape.byte_strides, shape.box,
                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  std::copy_n(reinterpret_cast<const uint8_t*>(&encoded), sizeof map.opaque, map.opaque);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

// Lets a kernel have all the shared memory of the current GPU. Each thread does that once.
inline cudaError_t raise_shared_limit(const void* kernel) {
  thread_local std::map<std::pair<const void*, int>, bool> is_raised;
  int device, most;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  if (is_raised[{kernel, device}]) return cudaSuccess;
  cudaFuncAttributes attributes;
  cudaError_t error = cudaFuncGetAttributes(&attributes, kernel);
  if (!error)
    error = cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (!error) {
    error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 most - static_cast<int>(attributes.sharedSizeBytes));
  }
  is_raised[{kernel, device}] = !error;
  return error;
}

inline int launch_kernel(const void* kernel, const LaunchShape& shape, void** arguments,
                         void* stream) {
  if (const cudaError_t error = raise_shared_limit(kernel)) return error;
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{dim3(shape.blocks), dim3(shape.threads),
                            shape.shared_bytes, static_cast<cudaStream_t>(stream),
                            attributes,         0};
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {shape.cluster, 1, 1};
  }
  if (shape.is_programmatic) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

}  // namespace fewbits::exported
