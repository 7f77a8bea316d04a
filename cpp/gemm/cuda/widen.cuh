// Writes operand A as bfloat16 into D, exactly, for the kernels that decode B. A float32 becomes
// three planes that add up to it, laid out as decode.cuh's Panels. Scales that are constant along
// K, and a global one, are left to the product's epilogue. A thread takes 8 elements; memory and
// the format's decoding bound its speed.
#pragma once

#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

template <class Config>
struct Widen {
  static FB_INLINE void run(const Problem& problem, void*) {
    constexpr int kPanel = 64, kPanelThreads = kPanel / 8;
    const uint32_t line_threads = problem.n / (8 * Config::kPlanes);
    const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x,
                  line = thread / line_threads;
    if (line >= int64_t{problem.parts()} * problem.m) return;
    const int32_t m = line % problem.m, index = thread - line * line_threads;
    const BatchIndex batch = problem.part(line / problem.m, 0).batch;
    float rest[8];
    FB_UNROLL
    for (int i = 0; i < 8; ++i)
      rest[i] = 8 * index + i < problem.k ? value(problem, batch, m, 8 * index + i) : 0;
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
  static FB_INLINE float value(const Problem& problem, const BatchIndex& batch, int32_t m,
                               int32_t k) {
    const Operand &format = kFormats<Config>.a, &a = problem.a;
    const float centred = load_as(format.values, 0.0f, a.values, batch, m, k) -
                          load_as(format.zero_points, 0.0f, a.zero_points, batch, m, k);
    return Config::kScaled ? centred * load_as(format.scales, 1.0f, a.scales, batch, m, k)
                           : centred;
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
