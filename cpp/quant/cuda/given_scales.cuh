// Stores given scales and zero points in their packed form, ahead of a product that writes the
// codes. It is so short that only its latency counts.
#pragma once

#include "quant/cuda/scales.cuh"

namespace fewbits::quant::cuda {

template <class Config>
FB_INLINE void store_given_scales(const Arguments& arguments) {
  // Packed zero points share words, which must start as zeros. The host clears a longer buffer.
  if (Config::scaling().zero_point != ZeroPoint::kNone && gridDim.x == 1) {
    if (4 * threadIdx.x < zero_point_bytes(Config::element(), arguments.operands)) {
      reinterpret_cast<uint32_t*>(arguments.operands.zero_points)[threadIdx.x] = 0;
    }
    __syncthreads();
  }
  choose_scales<Config>(arguments);
}

}  // namespace fewbits::quant::cuda
