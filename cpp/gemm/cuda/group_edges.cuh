// With groups along K, a tile's first and last steps may hold terms of the neighbouring groups.
// Steps stay aligned to the whole of K, so that they load and scale as in any other product, and
// the foreign terms are cleared in shared memory. Both operands are cleared, since either may hold
// a NaN there.
#pragma once

#include "gemm/cuda/fragment.cuh"

namespace fewbits::gemm {

template <class Config, int kThreads>
class GroupEdges {
 public:
  FB_INLINE GroupEdges(const Work& work, int32_t step) {
    const int32_t origin = static_cast<uint32_t>(step) / Config::kStepsPerTile * Config::kTileK;
    first_ = greater(work.depth.first - origin, 0);
    end_ = lesser(greater(work.depth.end - origin, 0), Config::kTileK);
  }

  FB_INLINE bool cut_the_step() const { return first_ > 0 || end_ < Config::kTileK; }

  // The tile is laid out as wgmma.cuh's TileLayout says.
  template <int kRows, bool kAlongK>
  FB_INLINE void clear(uint8_t* tile, int thread) const {
    constexpr int kRowBytes = Config::kTileK * Config::kElementBytes, kInRow = kRowBytes / 16;
    uint32_t kept[4];
    if constexpr (kAlongK) {
      const int first = first_ * Config::kElementBytes, end = end_ * Config::kElementBytes;
      FB_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int byte = thread % kInRow * 16 + 4 * word;
        kept[word] = low_bytes(end - byte) & ~low_bytes(first - byte);
      }
      if (!~(kept[0] & kept[1] & kept[2] & kept[3])) return;
    }
#pragma unroll 4
    for (int vector = thread; vector < kRows * kInRow; vector += kThreads) {
      if constexpr (kAlongK) {
        uint4& x = *reinterpret_cast<uint4*>(
            tile + swizzled<kRowBytes>(vector / kInRow, thread % kInRow * 16));
        const uint4 old = x;
        x = {old.x & kept[0], old.y & kept[1], old.z & kept[2], old.w & kept[3]};
      } else if (const int k = vector / 8 % Config::kTileK; k < first_ || k >= end_) {
        reinterpret_cast<uint4*>(tile)[vector] = {};
      }
    }
  }

 private:
  static FB_INLINE uint32_t low_bytes(int count) {
    return count >= 4 ? ~0u : (1u << 8 * greater(count, 0)) - 1;
  }

  int32_t first_, end_;
};

// An empty group takes one step that is wholly cleared, but whose scales may be NaN.
template <class Config, class Total, int kRowBlocks, int kCount>
FB_INLINE void clear_if_empty(const Work& work, Total (&totals)[kRowBlocks][kCount]) {
  if constexpr (Config::kGroupedAlongK && Config::kPromoted) {
    FB_UNROLL
    for (int i = 0; i < kRowBlocks * kCount; ++i) {
      if (work.depth.first == work.depth.end) totals[i / kCount][i % kCount] = 0;
    }
  }
}

}  // namespace fewbits::gemm
