// Writes an operand, its A, as bfloat16 into D, exactly. A float32 becomes three planes that add up
// to it, laid out as decode.cuh's Panels. Scales that are constant along K, and a global one, are
// left to the product's epilogue. A thread takes 8 elements, and memory bounds the speed.
#pragma once

#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

template <class Config>
struct Widen {
  static FB_INLINE void run(const Problem& problem, void*) {
    using Index = typename Config::Index;
    constexpr int kPanel = 64, kPanelThreads = kPanel / 8;
    if constexpr (Config::kInEights) {
      table()[threadIdx.x] =
          value_of<float>(kFormats<Config>.a.values.element, threadIdx.x & kMask);
      __syncthreads();
    }
    const uint32_t line_threads = problem.n / (8 * Config::kPlanes);
    const Index thread = Index{blockIdx.x} * blockDim.x + threadIdx.x, line = thread / line_threads;
    const Index part = problem.parts() == 1 ? line >= problem.m : line / problem.m;
    if (part >= problem.parts()) return;
    const int32_t m = line - part * problem.m, index = thread - line * line_threads;
    const BatchIndex batch = problem.part(part, 0).batch;
    float rest[8] = {};
    if (8 * index < problem.k) load(problem, batch, m, 8 * index, rest);
    FB_UNROLL
    for (int plane = 0; plane < Config::kPlanes; ++plane) {
      const int32_t n =
          (index / kPanelThreads * Config::kPlanes + plane) * kPanel + index % kPanelThreads * 8;
      const auto pair = [&](int i) { return take(rest[i]) | take(rest[i + 1]) << 16; };
      const Matrix& d = problem.d.values;
      *reinterpret_cast<uint4*>(d.data + (d.offset(batch, m, n) >> 3)) = {pair(0), pair(2), pair(4),
                                                                          pair(6)};
    }
  }

 private:
  static constexpr int kBits = formats_of<Config>().a.values.element.bits;
  static constexpr uint32_t kMask = (1u << lesser(kBits, 8)) - 1;

  // The value of each code. A block has a thread for each.
  static FB_INLINE float* table() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return reinterpret_cast<float*>(memory);
  }

  // With kInEights the codes take one load, and share a scale and a zero point.
  static FB_INLINE void load(const Problem& problem, const BatchIndex& batch, int32_t m,
                             int32_t first_k, float (&values)[8]) {
    const Operand &format = kFormats<Config>.a, &a = problem.a;
    uint64_t codes = 0;
    if constexpr (Config::kInEights) {
      codes = load_bits(a.values.data, a.values.offset(batch, m, first_k), 8 * kBits);
    }
    FB_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int32_t k = first_k + (Config::kInEights ? 0 : i);
      if (k >= problem.k) continue;
      if constexpr (Config::kInEights) {
        values[i] = table()[codes >> i * kBits & kMask];
      } else {
        values[i] = load_as(format.values, 0.0f, a.values, batch, m, k);
      }
      values[i] -= load_as(format.zero_points, 0.0f, a.zero_points, batch, m, k);
      if constexpr (Config::kScaled)
        values[i] *= load_as(format.scales, 1.0f, a.scales, batch, m, k);
    }
  }

  // Cut and not rounded, so that the largest floats stay finite.
  static FB_INLINE uint32_t take(float& x) {
    const uint32_t high = x != x ? 0x7fff : bit_cast<uint32_t>(x) >> 16;
    const float taken = numeric::from_bfloat16<float>(high);
    x = taken == x ? 0 : x - taken;
    return high;
  }
};

}  // namespace fewbits::gemm
