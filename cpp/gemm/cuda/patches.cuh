// Copies a convolution's patches into a stage, as a swizzled tile with a row for each pixel.
//
// An element's address is a part that comes from its pixel plus a part that comes from its place in
// the patch, and it is padding unless the pixel's mask has the bit of its tap on each axis. So a
// copy of 16 bytes costs an addition and a test. Channels that do not come in aligned runs of
// 16 bytes are read one by one instead, through registers.
#pragma once

#include "gemm/cuda/fragment.cuh"

namespace fewbits::gemm {

// Holds 16 copies of each byte. Where there is a zero point, a copy reads its padding from here.
struct alignas(16) Fills {
  uint32_t words[256][4] = {};

  FB_INLINE constexpr Fills() {
    for (uint32_t index = 0; index < 1024; ++index)
      words[index / 4][index % 4] = index / 4 * 0x01010101;
  }
};

template <class Config>
__device__ constexpr Fills kFills;

// This is 0 unless the count of channels is known when compiling.
template <class Config>
inline constexpr int kPatchLength =
    formats_of<Config>().gather.channels * formats_of<Config>().gather.axes[0].taps *
    formats_of<Config>().gather.axes[1].taps * formats_of<Config>().gather.axes[2].taps;

// Copies one panel, whose kRows rows are shared among kWarps warps. Offsets are in bytes.
template <class Config, int kRows, int kRowBytes, int kWarps>
class Gatherer {
 public:
  FB_INLINE Gatherer(const Problem& problem, const Work& work, int warp)
      : first_row_(warp * kWarpRows) {
    const Operand& operand = kIsA ? problem.a : problem.b;
    source_ = operand.values.data + (operand.values.offset(work.batch, 0, 0) >> 3);
    if constexpr (kHasZeroPoint) {
      zero_ = load_bits(operand.zero_points.data, operand.zero_points.offset(work.batch, 0, 0), 8);
    }
  }

  // Each lane works out one pixel, and passes it to the lanes that copy it.
  FB_INLINE void locate(const Problem& problem, const Work& work, int32_t first_pixel) {
    const int32_t end = Config::kPhased ? work.end_m : kIsA ? problem.m : problem.k;
    FB_UNROLL
    for (int first = 0; first < kPasses; first += kRowLanes) {
      const int32_t index = first_pixel + first_row_ + first * kAtOnce + ptx::lane_index();
      Place own = of_pixel(problem.gather, pixel_at(problem.gather, work, index));
      if (index >= end) own.taps = 0;
      FB_UNROLL
      for (int pass = first; pass < lesser(first + kRowLanes, kPasses); ++pass) {
        const int from = (pass - first) * kAtOnce + ptx::lane_index() / kRowLanes;
        pixels_[pass] = kRowLanes == 1 ? own
                                       : Place{__shfl_sync(~0u, own.offset, from),
                                               __shfl_sync(~0u, own.taps, from)};
      }
    }
  }

  // Zeros follow the patch's end. With kIsKnown, `first_element` is known when compiling.
  template <bool kIsKnown>
  FB_INLINE void copy(const Problem& problem, int32_t first_element, uint8_t* tile) const {
    const int32_t end = kIsKnown ? kPatchLength<Config> : kIsA ? problem.k : problem.n;
#pragma unroll(kVectors ? 1 : kIsKnown ? 8 : 2)
    for (int byte = ptx::lane_index() % kRowLanes * 16; byte < kRowBytes; byte += 16 * kRowLanes) {
      const int32_t index = first_element + byte / kBytes;
      if constexpr (kVectors) {
        const Place element = of_element(problem.gather, index, end);
        for_each_row([&](const Place& pixel, int row) {
          const bool is_inside = (element.taps & ~pixel.taps) == 0;
          const void* from = source_ + element.offset + pixel.offset;
          if (kHasZeroPoint && !is_inside) from = kFills<Config>.words[zero_];
          const bool is_read = kHasZeroPoint ? index < end : is_inside;
          ptx::copy_16_bytes(ptx::shared_address(tile) + swizzled<kRowBytes>(row, byte), from,
                             is_read ? 16 : 0);
        });
        return;
      } else {
        for_each_row([&](const Place& pixel, int row) {
          *reinterpret_cast<uint4*>(tile + swizzled<kRowBytes>(row, byte)) =
              read_elements(problem.gather, pixel, index, end);
        });
      }
    }
  }

 private:
  static constexpr bool kIsA = kGathered<Config> == Gathered::kA;
  static constexpr bool kVectors = Config::kGathersVectors;
  static constexpr bool kHasZeroPoint = kIsA ? Config::kZeroPointsA : Config::kZeroPointsB;
  static constexpr int kBytes = Config::kElementBytes, kWarpRows = kRows / kWarps;
  // Single elements go best with a lane for each pixel: the patch's part is then the whole warp's.
  static constexpr int kRowLanes = kVectors || kWarpRows % 32 ? kRowBytes / 16 : 1;
  static constexpr int kAtOnce = 32 / kRowLanes, kPasses = ceil_div(kWarpRows, kAtOnce);

  struct Place {
    int32_t offset;
    uint32_t taps;  // a bit for each tap of each axis in turn; the top one is past the patch's end
  };

  // Where divisor divides p + t, the quotient is floor(p / divisor) + ceil(t / divisor).
  static FB_INLINE int32_t floor_div(int32_t x, int32_t divisor) {
    return (x < 0 ? x - divisor + 1 : x) / divisor;
  }

  static FB_INLINE Pixel pixel_at(const Gather& gather, const Work& work, int32_t index) {
    if constexpr (Config::kPhased) return Phases<Config>(work.phase).pixel(gather, index);
    return gather.pixel(index);
  }

  static FB_INLINE Place of_pixel(const Gather& gather, const Pixel& pixel) {
    Place place{static_cast<int32_t>(pixel.image * (gather.image_stride >> 3)), 0};
    int bit = 0;
    FB_UNROLL
    for (int i = 0; i < kSpatialAxes; ++i) {
      const GatherAxis& axis = gather.axes[i];
      place.offset += floor_div(pixel.position[i] * axis.step + axis.origin, axis.divisor) *
                      static_cast<int32_t>(axis.stride >> 3);
      FB_UNROLL
      for (int tap = 0; tap < kFormats<Config>.gather.axes[i].taps; ++tap) {
        place.taps |= uint32_t{axis.coordinate(pixel.position[i], tap) >= 0} << bit++;
      }
    }
    return place;
  }

  static FB_INLINE Place of_element(const Gather& gather, int32_t index, int32_t end) {
    const PatchElement element = gather.patch_element(index);
    Place place{element.channel * kBytes, uint32_t{index >= end} << 31};
    int bit = 0;
    FB_UNROLL
    for (int i = 0; i < kSpatialAxes; ++i) {
      const GatherAxis& axis = gather.axes[i];
      place.offset -= floor_div(-element.tap[i] * axis.tap_step, axis.divisor) *
                      static_cast<int32_t>(axis.stride >> 3);
      place.taps |= 1u << (bit + element.tap[i]);
      bit += axis.taps;
    }
    return place;
  }

  FB_INLINE uint4 read_elements(const Gather& gather, const Place& pixel, int32_t first,
                                int32_t end) const {
    uint32_t words[4] = {};
    FB_UNROLL
    for (int i = 0; first < end && i < 16 / kBytes; ++i) {
      const Place element = of_element(gather, first + i, end);
      uint32_t bits = first + i < end ? zero_ : 0;
      if ((element.taps & ~pixel.taps) == 0)
        bits = load_bits(source_ + (pixel.offset + element.offset), 0, 8 * kBytes);
      words[i * kBytes / 4] |= bits << i * kBytes % 4 * 8;
    }
    return {words[0], words[1], words[2], words[3]};
  }

  template <class Body>
  FB_INLINE void for_each_row(Body body) const {
    share_out<kWarpRows, kAtOnce>(ptx::lane_index() / kRowLanes, [&](int pass, int row) {
      body(pixels_[pass], first_row_ + row);
    });
  }

  const uint8_t* source_;
  uint32_t zero_ = 0;
  int first_row_;
  Place pixels_[kPasses];
};

// Loads the gathered operand into every stage of one tile. Its rows are cut into panels of at most
// 128 bytes. As A, its pixels are the tile's rows. As B, they lie along K and change at each step.
template <class Config, int kWarps>
class Patches {
 public:
  FB_INLINE Patches(const Problem& problem, const Work& work, int warp)
      : gatherer_(problem, work, warp) {
    if constexpr (kIsA) gatherer_.locate(problem, work, work.first_m);
  }

  template <class Stage>
  FB_INLINE void load(const Problem& problem, const Work& work, int32_t step, Stage& stage) {
    if constexpr (!kIsA) gatherer_.locate(problem, work, step * Config::kTileK);
    const int32_t first = kIsA ? step * Config::kTileK : work.first_n;
    uint8_t* tile = kIsA ? stage.a : stage.b;
    if constexpr (kIsUnrolled) {
      FB_UNROLL
      for (int each = 0; each < kPatchLength<Config>; each += kBytes / Config::kElementBytes) {
        if (first == each) copy<true>(problem, each, tile);
      }
    } else {
      copy<false>(problem, first, tile);
    }
  }

 private:
  template <bool kIsKnown>
  FB_INLINE void copy(const Problem& problem, int32_t first_element, uint8_t* tile) const {
    FB_UNROLL
    for (int byte = 0; byte < kBytes; byte += kRowBytes) {
      gatherer_.template copy<kIsKnown>(problem, first_element + byte / Config::kElementBytes,
                                        tile + byte * kPixels);
    }
  }

  static constexpr bool kIsA = kGathered<Config> == Gathered::kA;
  static constexpr int kPixels = kIsA ? Config::kTileM : Config::kTileK;
  static constexpr int kBytes = (kIsA ? Config::kTileK : Config::kTileN) * Config::kElementBytes;
  static constexpr int kRowBytes = lesser(kBytes, 128);
  // A network's first layer has code for each element of its patch: a test and a load.
  static constexpr bool kIsUnrolled = !Config::kGathersVectors && kPixels == 32 * kWarps &&
                                      kPatchLength<Config> > 0 && kPatchLength<Config> <= 192;

  Gatherer<Config, kPixels, kRowBytes, kWarps> gatherer_;
};

}  // namespace fewbits::gemm
