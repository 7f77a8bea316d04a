// Holds the decoding GEMV's few rows of A in shared memory, in the tensor cores' type. It can
// quantize them on the way, which spares a small product the launch of another kernel.
//
// A sum takes its terms in any order. So a lane decodes its codes in the order that is quickest,
// and the elements of A lie in the same one. A chunk is the codes of four lanes, 16 bytes each. Its
// elements of A are vectors of 16 bytes: each lane's first, then each lane's second, and so on.
#pragma once

#include "gemm/cuda/decode.cuh"
#include "gemm/cuda/reader.cuh"
#include "quant/cuda/convert.cuh"

namespace fewbits::gemm {

template <class Config>
class SharedRows {
 public:
  static constexpr int kWordCodes = 32 / Config::kCodeBits, kLaneCodes = 4 * kWordCodes;
  static constexpr int kChunkCodes = 4 * kLaneCodes;

  // The rows follow the kernel's other shared memory. Two of them never start in the same banks.
  FB_INLINE SharedRows(const Problem& problem, const Work& work)
      : rows_(lesser(work.end_m - work.first_m, Config::kTileM)),
        depth_(round_up(static_cast<uint32_t>(problem.k), Config::kTileK)),
        first_(reinterpret_cast<uint8_t*>(&shared_tables<Config>() + 1)),
        own_(ptx::shared_address(start_of(ptx::lane_index() / 4)) + ptx::lane_index() % 4 * 16) {}

  // All threads call this. If the kernel quantizes A, `floats` has all of its rows, end to end.
  FB_INLINE void fill(const Problem& problem, const Work& work, const void* floats) const {
    const int warps = kWarps >> (rows_ > 1) + (rows_ > 2) + (rows_ > 4);
    const int row = ptx::warp_index() >> 31 - __clz(warps);
    const Share share{lesser(row, rows_ - 1), warps,
                      row < rows_ ? threadIdx.x % (32 * warps) * kSpan : depth_};
    if constexpr (Config::kQuantizesInput) {
      quantize(problem, work, share, floats);
    } else {
      copy(problem, work, share);
    }
    __syncthreads();
  }

  // Loads the elements that meet this lane's codes of a chunk, from the row that its quad takes.
  // A quad without a row gets any numbers, and its sums are never used.
  FB_INLINE void load(uint32_t first_k, uint32_t (&pairs)[kLaneCodes / 2]) const {
    FB_UNROLL
    for (int i = 0; i < kLaneCodes / kSpan; ++i) {
      ptx::load_if(ptx::lane_index() / 4 < rows_, &pairs[4 * i], own_ + 2 * first_k + 64 * i);
    }
  }

 private:
  static constexpr int kWarps = Config::kWarps, kSpan = 8;
  static_assert(kWarps >= Config::kTileM && sizeof(typename Config::SharedMemory) % 16 == 0);

  // A row is shared out among some warps, in spans.
  struct Share {
    int row, warps;
    uint32_t first_k;

    FB_INLINE uint32_t stride() const { return 32 * warps * kSpan; }
  };

  FB_INLINE uint8_t* start_of(int row) const { return first_ + row * (2 * depth_ + 64); }

  // Calls load(k) for several spans before it calls use(k, loaded) for any. Past the end of K it
  // loads the last span again.
  template <class Load, class Use>
  FB_INLINE void for_each_span(const Problem& problem, Share share, Load load, Use use) const {
    constexpr int kAtOnce = 2;
#pragma unroll 1
    for (uint32_t first = share.first_k; first < depth_; first += kAtOnce * share.stride()) {
      decltype(load(0)) loaded[kAtOnce];
      const auto k_of = [&](int i) { return first + i * share.stride(); };
      FB_UNROLL
      for (int i = 0; i < kAtOnce; ++i) loaded[i] = load(within_k(problem, k_of(i)));
      FB_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (k_of(i) < depth_) use(k_of(i), loaded[i]);
      }
    }
  }

  static FB_INLINE int32_t within_k(const Problem& problem, uint32_t k) {
    return lesser<uint32_t>(k, problem.k - kSpan);
  }

  FB_INLINE void copy(const Problem& problem, const Work& work, Share share) const {
    using OfA = Reader<Config, true>;
    constexpr Storage kStorage = formats_of<Config>().a.values.element.storage;
    const auto run = [&](int32_t k) {
      return Run{work.batch, work.first_m + share.row, k, k + kSpan};
    };
    for_each_span(
        problem, share, [&](int32_t k) { return OfA::template load_run<kSpan>(problem.a, run(k)); },
        [&](uint32_t k, const auto& loads) {
          if constexpr (kStorage == (Config::kHalf ? Storage::kFloat16 : Storage::kBfloat16)) {
            store(problem, share.row, k, [&](int first, int second) {
              return ptx::permute(loads.codes.words[first / 2], loads.codes.words[second / 2],
                                  0x5410 + 0x22 * (first % 2) + 0x2200 * (second % 2));
            });
          } else {
            float values[kSpan];
            OfA::decode_run(problem.a, run(within_k(problem, k)), 1, loads, values);
            store_values(problem, share.row, k, values);
          }
        });
  }

  // This gives the values of the codes that quant/cuda/convert.cuh would write. Every block stores
  // the same scale, and its own epilogue reads that.
  FB_INLINE void quantize(const Problem& problem, const Work& work, Share share,
                          const void* floats) const {
    using namespace quant;
    using Recipe = typename Config::InputRecipe;
    const int32_t m = work.first_m + share.row;
    const auto load = [&](int32_t k) {
      cuda::Span<Recipe::kType, kSpan> x;
      x.read(floats, int64_t{m} * problem.k + k, true);
      return x;
    };
    Range<float> range{0, 0};
    for_each_span(problem, share, load,
                  [&](uint32_t, const auto& x) { range = cuda::merge(range, x.range(false)); });
    auto& of_warps = shared_tables<Config>().magnitudes;
    const float own = cuda::reduce_lanes(range, 32, false).highest;
    if (ptx::lane_index() == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    range.highest = of_warps[share.row * share.warps + (ptx::lane_index() & share.warps - 1)];
    range = cuda::reduce_lanes(range, kWarps, false);

    const quant::Scaling scaling = Recipe::scaling();
    const float stored = derive_scale(scaling, Recipe::element(), range, 1.0f);
    const float scale = full_scale(scaling, 1.0f, stored);
    if (const Matrix& scales = problem.a.scales; share.first_k == 0) {
      store_bits(scales.data, scales.offset(work.batch, m, 0), scaling.format.bits,
                 scale_code(scaling, stored));
    }
    for_each_span(problem, share, load, [&](uint32_t k, const auto& x) {
      float values[kSpan];
      cuda::divide_span<Recipe>(x, range.highest, scale, values);
      FB_UNROLL
      for (float& each : values) each = round_to_format(Recipe::element(), each, each);
      store_values(problem, share.row, k, values);
    });
  }

  FB_INLINE void store_values(const Problem& problem, int row, uint32_t k,
                              const float (&values)[kSpan]) const {
    store(problem, row, k, [&](int first, int second) {
      return PairsOf<Config>::of(values[first], values[second]);
    });
  }

  // pair_of(i, j) packs two elements of the span that starts at k. Zeros follow the end of K.
  template <class PairOf>
  FB_INLINE void store(const Problem& problem, int row, uint32_t k, PairOf pair_of) const {
    uint32_t words[kSpan / 2];
    FB_UNROLL
    for (int i = 0; i < kSpan / 2; ++i) {
      const int first = 2 * i / kWordCodes * kWordCodes, pair = i % (kWordCodes / 2);
      const uint32_t both = pair_of(first + Decoder<Config>::code_in_pair(pair, 0),
                                    first + Decoder<Config>::code_in_pair(pair, 1));
      words[i] = k < problem.k ? both : 0;
    }
    const uint32_t lane = k / kLaneCodes % 4, vector = k % kLaneCodes / kSpan;
    uint8_t* to = start_of(row) + k / kChunkCodes * kChunkCodes * 2 + 64 * vector + 16 * lane;
    *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
  }

  int32_t rows_;
  uint32_t depth_;
  uint8_t* first_;
  uint32_t own_;
};

}  // namespace fewbits::gemm
