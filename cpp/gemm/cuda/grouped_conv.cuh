// A grouped or depthwise convolution of 8-bit integers, in one or two dimensions.
//
// Layouts: the channels of the input and of the result come last.
// Tile:    a rectangle of pixels, by a slab of channels. Its input lies in shared memory, with the
//          halo, so each byte is read from global memory about once and not once for each tap.
//          A warp takes a slice of 16 or 32 channels. The slice's groups make one block-diagonal
//          filter, which stays in the registers of mma.sync while the block goes from tile to tile.
// Speed:   memory and the epilogue are the limit, and with 7 x 7 taps the tensor cores are.
#pragma once

#include "gemm/cuda/patches.cuh"
#include "gemm/cuda/requantize.cuh"

namespace fewbits::gemm {

template <class Config>
class GroupedConv {
 public:
  static FB_INLINE void run(const Problem& problem, void*) {
    extern __shared__ __align__(16) uint8_t memory[];
    auto& stages = reinterpret_cast<typename Config::SharedMemory*>(memory)->halos;
    const uint32_t slabs = problem.parts() * kChannels / Config::kSlab;
    const int32_t first_channel = blockIdx.x % slabs * Config::kSlab;
    const int warp = ptx::warp_index(), slice = warp % kSlices;
    const int32_t first_filter = (first_channel / kSlice + slice) * kFilters;
    start_after_previous_kernel<Config>();

    const Tiles tiles(problem);
    const uint32_t step = gridDim.x / slabs;
    uint32_t index = blockIdx.x / slabs;
    const uint8_t zero =
        load_as(kFormats<Config>.a.zero_points, 0, problem.a.zero_points, {}, 0, 0);
    const auto load = [&](uint32_t tile, int stage) __attribute__((always_inline)) {
      if (tile < tiles.count)
        load_halo(problem, tiles.at(tile), first_channel, zero, stages[stage]);
      ptx::commit_copies();
    };
    if constexpr (kStages > 1) load(index, 0);
    const Filter filter(problem, first_filter, zero);
    const Finisher finisher(problem, first_filter + ptx::lane_index() % 4 * 4);
#pragma unroll 1
    for (int stage = 0; index < tiles.count; index += step, stage = (stage + 1) % kStages) {
      if constexpr (kStages == 1) __syncthreads(), load(index, 0);
      ptx::wait_for_copies<0>();
      __syncthreads();
      if constexpr (kStages > 1) load(index + step, stage ^ 1);
      const Pixel corner = tiles.at(index);
#pragma unroll 1
      for (int first = warp / kSlices * 16; first < kPixels; first += kWarps / kSlices * 16) {
        int32_t sums[kBlocks][4];
        filter.multiply(stages[stage] + slice * kSlice, first, sums);
        finisher.store(problem, corner, first, sums);
      }
    }
  }

 private:
  static constexpr Gather kGather = formats_of<Config>().gather;
  static constexpr int kChannels = Config::kGroupChannels, kGroupFilters = Config::kGroupFilters;
  static constexpr int kSlice = greater(kChannels, 16), kSlices = Config::kSlab / kSlice;
  static constexpr int kFilters = kSlice / kChannels * kGroupFilters, kBlocks = kFilters / 8;
  static constexpr int kWidth = Config::kTileWidth, kPixels = Config::kTileHeight * kWidth;
  static constexpr int kWarps = Config::kWarps, kStages = Config::kStages, kPitch = Config::kPitch;
  static constexpr int kHaloWidth = Config::kHaloWidth;
  static constexpr bool kHasZeroPoint =
      formats_of<Config>().a.zero_points.element.storage != Storage::kAbsent;

  template <int kAxis>
  struct Along {
    static constexpr int kTaps = kGather.axes[kAxis].taps, kStep = kGather.axes[kAxis].step;
    static constexpr int kTapStep = kGather.axes[kAxis].tap_step;
    // A filter that runs backwards has its last tap at the halo's edge.
    static constexpr int kBack = lesser((kTaps - 1) * kTapStep, 0);
    static constexpr int kOrigin = kGather.axes[kAxis].origin + kBack;
  };
  using Down = Along<1>;
  using Across = Along<2>;

  struct Tiles {
    uint32_t down, across, count;

    FB_INLINE explicit Tiles(const Problem& problem) {
      const uint32_t height = problem.gather.axes[1].positions;
      const uint32_t width = problem.gather.axes[2].positions;
      down = ceil_div(height, Config::kTileHeight), across = ceil_div(width, kWidth);
      count = problem.m / (height * width) * down * across;
    }

    // Returns the tile's first pixel.
    FB_INLINE Pixel at(uint32_t index) const {
      const int32_t row = index / across % down, column = index % across;
      return {static_cast<int32_t>(index / across / down),
              {0, row * Config::kTileHeight, column * kWidth}};
    }
  };

  static FB_INLINE void load_halo(const Problem& problem, const Pixel& corner,
                                  int32_t first_channel, uint8_t zero, uint8_t* halo) {
    constexpr int kVectors = Config::kSlab / 16, kAtOnce = 32 * kWarps / kVectors;
    const GatherAxis &rows = problem.gather.axes[1], &columns = problem.gather.axes[2];
    const int32_t top = corner.position[1] * Down::kStep + Down::kOrigin;
    const int32_t left = corner.position[2] * Across::kStep + Across::kOrigin;
    const int byte = threadIdx.x % kVectors * 16;
    const uint8_t* image = problem.a.values.data + first_channel + byte +
                           corner.image * (problem.gather.image_stride >> 3);
#pragma unroll 2
    for (uint32_t pixel = threadIdx.x / kVectors; pixel < Config::kHaloHeight * kHaloWidth;
         pixel += kAtOnce) {
      const uint32_t y = top + pixel / kHaloWidth, x = left + pixel % kHaloWidth;
      const bool is_inside = y < rows.extent && x < columns.extent;
      const void* from = image + (y * static_cast<uint32_t>(rows.stride >> 3) +
                                  x * static_cast<uint32_t>(columns.stride >> 3));
      if (kHasZeroPoint && !is_inside) from = kFills<Config>.words[zero];
      ptx::copy_16_bytes(ptx::shared_address(halo) + pixel * kPitch + byte, from,
                         kHasZeroPoint || is_inside ? 16 : 0);
    }
  }

  // K is cut into runs of 16 channels of one tap, and an instruction takes two runs. The filters
  // are dealt to its columns so that a lane's sums are those of four neighbouring ones.
  class Filter {
    static constexpr int kInTap = kSlice / 16, kRuns = Down::kTaps * Across::kTaps * kInTap;
    static constexpr int kSteps = ceil_div(kRuns, 2);

   public:
    FB_INLINE Filter(const Problem& problem, int32_t first_filter, uint8_t zero) {
      const int column = ptx::lane_index() / 4, quad = ptx::lane_index() % 4 * 4;
      FB_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        const int own = block / 2 * 16 + column / 2 * 4 + block % 2 * 2 + column % 2;
        FB_UNROLL
        for (int run = 0; run < 2 * kSteps; ++run) {
          // This is where the lane's four channels start, counted from the group's first.
          const int at = run % kInTap * 16 + quad - own / kGroupFilters * kChannels;
          const bool is_own = run < kRuns && -4 < at && at < kChannels;
          const int32_t k = run / kInTap * kChannels + greater(at, 0);
          const uint32_t codes = is_own ? load_codes(problem.b.values, first_filter + own, k) : 0;
          words_[run / 2][block][run % 2] = kChannels < 4 ? codes << (-8 * at & 31) : codes;
        }
        // The padding and the codes both have the zero point in them, so each sum starts without.
        const uint32_t word = zero * 0x01010101u, zeros[4] = {word, word, word, word};
        int32_t sums[4] = {};
        FB_UNROLL
        for (int step = 0; step < kSteps * kHasZeroPoint; ++step) {
          Config::mma(sums, zeros, words_[step][block]);
        }
        starts_[block][0] = -sums[0], starts_[block][1] = -sums[1];
      }
    }

    // Works out the sums of 16 of the tile's pixels. Those past its end repeat the last.
    FB_INLINE void multiply(const uint8_t* halo, int first, int32_t (&sums)[kBlocks][4]) const {
      const int lane = ptx::lane_index();
      const uint32_t pixel = lesser(first + lane % 16, kPixels - 1);
      const uint32_t patch =
          ptx::shared_address(halo) +
          (pixel / kWidth * Down::kStep * kHaloWidth + pixel % kWidth * Across::kStep) * kPitch;
      FB_UNROLL
      for (int i = 0; i < 4 * kBlocks; ++i) sums[i / 4][i % 4] = starts_[i / 4][i % 2];
      FB_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int further = offset(lesser(2 * step + 1, kRuns - 1)) - offset(2 * step);
        uint32_t a[4];
        ptx::load_matrices(a, patch + lane / 16 * further + offset(2 * step));
        FB_UNROLL
        for (int block = 0; block < kBlocks; ++block)
          Config::mma(sums[block], a, words_[step][block]);
      }
    }

   private:
    // Returns the codes of four channels, or of all that the group has.
    static FB_INLINE uint32_t load_codes(const Matrix& b, int32_t filter, int32_t k) {
      constexpr int kCount = lesser(kChannels, 4), kAtOnce = Config::kFilterHasRuns ? kCount : 1;
      uint32_t codes = 0;
      FB_UNROLL
      for (int i = 0; i < kCount; i += kAtOnce) {
        const int64_t bit =
            b.offset({{0, 0, filter / kGroupFilters}}, filter % kGroupFilters, k + i);
        codes |= load_bits(b.data + (bit >> 3), 0, 8 * kAtOnce) << 8 * i;
      }
      return codes;
    }

    static FB_INLINE constexpr int offset(int run) {
      const int y = run / kInTap / Across::kTaps * Down::kTapStep - Down::kBack;
      const int x = run / kInTap % Across::kTaps * Across::kTapStep - Across::kBack;
      return (y * kHaloWidth + x) * kPitch + run % kInTap * 16;
    }

    uint32_t words_[kSteps][kBlocks][2];
    int32_t starts_[kBlocks][2];
  };

  // A lane has four of every 16 filters, from `first_filter` on.
  class Finisher {
   public:
    FB_INLINE Finisher(const Problem& problem, int32_t first_filter) : first_(first_filter) {
      if constexpr (!Config::kStoresQuads) return;
      Requantizer<Config>::prepare(problem, {}, state_);
      const Problem& format = kFormats<Config>;
      FB_UNROLL
      for (int i = 0; i < kFilters / 4; ++i) {
        const int32_t filter = first_ + i / 4 * 16 + i % 4, n = filter % kGroupFilters;
        const BatchIndex batch{{0, 0, filter / kGroupFilters}};
        const float alpha = problem.alpha().real;
        factors_[i] = alpha * scale_as(format.a, problem.a, batch, 0, 0) *
                      scale_as(format.b, problem.b, batch, n, 0);
        biases_[i] = load_as(format.bias, 0.0f, problem.bias, batch, 0, n);
      }
    }

    FB_INLINE void store(const Problem& problem, const Pixel& corner, int first,
                         const int32_t (&sums)[kBlocks][4]) const {
      const int32_t height = problem.gather.axes[1].positions;
      const int32_t width = problem.gather.axes[2].positions;
      FB_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint32_t pixel = first + 8 * half + ptx::lane_index() / 4;
        const int32_t y = corner.position[1] + pixel / kWidth,
                      x = corner.position[2] + pixel % kWidth;
        const int32_t m = (corner.image * height + y) * width + x;
        const bool is_inside = pixel < kPixels && y < height && x < width;
        FB_UNROLL
        for (int quad = 0; quad < kFilters / 16; ++quad) {
          const int32_t *low = &sums[2 * quad][2 * half], *high = &sums[2 * quad + 1][2 * half];
          store_quad(problem, m, is_inside, quad, {low[0], low[1], high[0], high[1]});
        }
      }
    }

   private:
    FB_INLINE void store_quad(const Problem& problem, int32_t m, bool is_inside, int quad,
                              const int32_t (&sums)[4]) const {
      const int32_t filter = first_ + 16 * quad;
      if constexpr (Config::kStoresQuads) {
        float y[1][4];
        FB_UNROLL
        for (int i = 0; i < 4; ++i) {
          y[0][i] = finish(kFormats<Config>, static_cast<float>(sums[i]), 1.0f,
                           factors_[4 * quad + i], 0.0f, biases_[4 * quad + i]);
        }
        if constexpr (!kRectifiesCodes<Config>) Config::Expression::evaluate(y, y);
        constexpr Element kElement = kFormats<Config>.d.values.element;
        uint8_t* to = problem.d.values.data + m * (problem.d.values.row.stride >> 3) +
                      filter * (kElement.bits / 8);
        const float* v = y[0];
        if constexpr (kElement.bits == 8) {
          const Requantizer<Config> requantizer(state_);
          const uint32_t codes =
              ptx::permute(requantizer.codes(v[0], v[1]), requantizer.codes(v[2], v[3]), 0x5410);
          if (is_inside) *reinterpret_cast<uint32_t*>(to) = codes;
        } else if constexpr (kElement.bits == 16) {
          const auto type = kElement.storage == Storage::kFloat16 ? numeric::FloatType::kFloat16
                                                                  : numeric::FloatType::kBfloat16;
          const uint2 pairs{numeric::narrow_pair(type, v[0], v[1]),
                            numeric::narrow_pair(type, v[2], v[3])};
          if (is_inside) *reinterpret_cast<uint2*>(to) = pairs;
        } else if (is_inside) {
          *reinterpret_cast<float4*>(to) = {v[0], v[1], v[2], v[3]};
        }
      } else {
#pragma unroll 1
        for (int i = 0; i < 4 && is_inside; ++i) {
          const int32_t sum = i == 0 ? sums[0] : i == 1 ? sums[1] : i == 2 ? sums[2] : sums[3];
          write_result<int64_t, NeedsOf<Config>>(problem, {{0, 0, (filter + i) / kGroupFilters}}, m,
                                                 (filter + i) % kGroupFilters, {sum, 0}, true);
        }
      }
    }

    int32_t first_;
    float factors_[kFilters / 4], biases_[kFilters / 4];
    typename Config::RequantizerState state_;
  };
};

}  // namespace fewbits::gemm
