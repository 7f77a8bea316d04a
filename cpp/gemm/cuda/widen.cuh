// Writes an operand as bfloat16, exactly. A float32 becomes three planes that add up to it. Scales
// that are constant along K, and a global scale, are left to the product's epilogue, unless there
// are nested levels.
//
// Layouts: the source is A, with any strides. The copy is D, laid out as decode.cuh's Panels.
// Tile:    none. A thread takes 8 neighbours along K.
// Speed:   memory is the limit.
#pragma once

#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

template <class Config>
struct Widen {
  static FB_INLINE void run(const Problem& problem, void*) {
    using Index = typename Config::ThreadIndex;
    constexpr int kPanel = 64, kPanelThreads = kPanel / 8;
    if constexpr (Config::kInEights) {
      table()[threadIdx.x] =
          value_of<float>(kFormats<Config>.a.values.element, threadIdx.x & kMask);
      __syncthreads();
    }
    const uint32_t row_threads = problem.n / (8 * Config::kPlanes);
    const Index thread = Index{blockIdx.x} * blockDim.x + threadIdx.x, row = thread / row_threads;
    const Index part = problem.parts() == 1 ? row >= problem.m : row / problem.m;
    if (part >= problem.parts()) return;
    const int32_t m = row - part * problem.m, index = thread - row * row_threads;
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

  // Returns the table of each code's value. A block has a thread to fill each entry.
  static FB_INLINE float* table() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return reinterpret_cast<typename Config::SharedMemory*>(memory)->values;
  }

  // With kInEights the codes take one load, and each kShared of them share their scales.
  static FB_INLINE void load(const Problem& problem, const BatchIndex& batch, int32_t m,
                             int32_t first_k, float (&values)[8]) {
    const Factor &format = kFormats<Config>.a, &a = problem.a;
    uint64_t codes = 0;
    if constexpr (Config::kInEights) {
      codes = load_bits(a.values.data, a.values.offset(batch, m, first_k), 8 * kBits);
    }
    FB_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int32_t k = first_k + i / Config::kShared * Config::kShared;
      if (k >= problem.k) continue;
      if constexpr (Config::kInEights) {
        values[i] = table()[codes >> i * kBits & kMask];
      } else {
        values[i] = load_as(format.values, 0.0f, a.values, batch, m, k);
      }
      values[i] -= load_as(format.zero_points, 0.0f, a.zero_points, batch, m, k);
      if constexpr (Config::kNested) {
        const auto product = [&](const auto& formats, const auto& levels, int count, float top) {
          FB_UNROLL
          for (int up = count - 1; up >= 0; --up)
            top *= load_as(formats[up], 1.0f, levels[up], batch, m, k);
          return top;
        };
        const float global = a.global_scale ? *a.global_scale : 1;
        values[i] *= product(format.upper_scales, a.upper_scales, kUpperLevels, global) *
                     load_as(format.scales, 1.0f, a.scales, batch, m, k);
        if (format.biases[0].is_present())
          values[i] += product(format.biases, a.biases, kBiasLevels, 1);
      } else if constexpr (Config::kScaled) {
        values[i] *= load_as(format.scales, 1.0f, a.scales, batch, m, k);
      }
    }
  }

  // Takes the leading bfloat16 out of x. It truncates, so that the largest floats stay finite.
  static FB_INLINE uint32_t take(float& x) {
    const uint32_t high = x != x ? 0x7fff : bit_cast<uint32_t>(x) >> 16;
    const float taken = numeric::from_bfloat16<float>(high);
    x = taken == x ? 0 : x - taken;
    return high;
  }
};

}  // namespace fewbits::gemm
