// Adds up the sums of blocks that each took a part of one tile's K, with no second kernel. Each
// warp sends its own fragments, as vectors of 16 bytes that are 32 lanes apart, and the warp that
// finishes those rows adds them in a fixed order.
#pragma once

#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

// Says whether a warp finishes its rows, and where its lane finds the sums of `count` other blocks.
struct Received {
  bool finishes;
  int32_t count = 0;
  const uint4* first = nullptr;
  int32_t stride = 0;
};

// Views a lane's sums as vectors of four.
template <class Total, int kRowBlocks, int kCount>
struct Quads {
  static constexpr int kQuads = kRowBlocks * kCount / 4;
  // Short tiles have the registers for the loads of several blocks at once.
  static constexpr int kAtOnce = greater(8 / kQuads, 1);

  FB_INLINE uint4 at(int quad) const {
    const auto word = [&](int i) { return bit_cast<uint32_t>(total(quad, i)); };
    return {word(0), word(1), word(2), word(3)};
  }

  FB_INLINE void add(Received received) const {
    const uint4* from = received.first;
#pragma unroll 1
    for (int32_t left = received.count; left > 0; left -= kAtOnce) {
      FB_UNROLL
      for (int other = 0; other < kAtOnce; ++other, from += received.stride) {
        FB_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          const uint4 more = other == 0 || other < left ? from[32 * quad] : uint4{};
          const uint32_t words[] = {more.x, more.y, more.z, more.w};
          for (int i = 0; i < 4; ++i) total(quad, i) += bit_cast<Total>(words[i]);
        }
      }
    }
  }

  FB_INLINE Total& total(int quad, int i) const {
    return totals[quad * 4 / kCount][quad * 4 % kCount + i];
  }

  Total (&totals)[kRowBlocks][kCount];
};

template <class Total, int kRowBlocks, int kCount>
FB_INLINE Quads<Total, kRowBlocks, kCount> quads_of(Total (&totals)[kRowBlocks][kCount]) {
  return {totals};
}

// The slices of K are the blocks of a cluster. Block r finishes the rows of every warp w with
// w % slices = r, or with kFirstFinishes block 0 all of them. Such a cluster has one tile only, so
// its stages are free to receive the sums.
template <class Config, int kWarps, bool kFirstFinishes>
struct ClusterSums {
  // One thread calls this, once it has initialised `received`.
  static FB_INLINE void expect(const Problem& problem, ptx::Barrier& received) {
    const uint32_t slices = problem.piece.slices, own = Schedule<Config>::slice_in_cluster(problem);
    const uint32_t warps =
        kFirstFinishes ? (own == 0) * kWarps : (kWarps + slices - 1 - own) / slices;
    received.arrive_expecting(warps * (slices - 1) *
                              (4 * Config::kTileM * Config::kTileN / kWarps));
  }

  // The whole cluster must be done with its stages.
  template <class Sums>
  static FB_INLINE Received exchange(const Problem& problem, const Work& work, void* stages,
                                     ptx::Barrier& received, uint32_t warp, Sums sums) {
    const uint32_t slices = problem.piece.slices, own = work.slice;
    // A division would be slower.
    uint32_t turn = kFirstFinishes ? warp : 0;
    for (int i = 1; i < kWarps / 2 && !kFirstFinishes; ++i) turn += warp >= i * slices;
    const uint32_t finisher = kFirstFinishes ? 0 : warp - turn * slices;
    constexpr int kStride = 32 * Sums::kQuads;
    const uint4* first =
        static_cast<uint4*>(stages) + turn * (slices - 1) * kStride + ptx::lane_index();
    if (finisher == own)
      return received.wait(0), Received{true, static_cast<int32_t>(slices - 1), first, kStride};
    const uint32_t to = ptx::address_in_block(finisher, first + (own - (own > finisher)) * kStride);
    const uint32_t barrier = ptx::address_in_block(finisher, &received);
    FB_UNROLL
    for (int quad = 0; quad < Sums::kQuads; ++quad)
      ptx::store_in_block(to + quad * 512, sums.at(quad), barrier);
    return {false};
  }
};

// Under stream-K, the block that has the end of a tile's K finishes the tile. Those before it leave
// their sums in the workspace, where each warp of each block has a flag and then its fragments.
//
// Nothing clears the workspace beforehand. A flag is raised when it holds a 64-bit number that
// depends on its own address, which stale memory does not, since the reader lowers it again.
//
// A block waits only for those of a lower index, which start no later, and which leave their sums
// before they wait for any. So the blocks need not all run at once.
template <class Config, int kWarps>
class StreamedSums {
 public:
  template <class Sums>
  static FB_INLINE Received exchange(const Work& work, void* workspace, int warp, Sums sums) {
    constexpr int kRoom = kFlagVectors + 32 * Sums::kQuads;
    constexpr int kStride = -kRoom * kWarps * Config::kClusterM * Config::kClusterN;
    uint4* own = static_cast<uint4*>(workspace) + (blockIdx.x * kWarps + warp) * kRoom;
    uint4* quads = own + kFlagVectors + ptx::lane_index();
    const auto flag = [&](int32_t back) {
      return reinterpret_cast<uint64_t*>(own + back * kStride);
    };
    if (work.earlier_blocks < 0) {
      FB_UNROLL
      for (int quad = 0; quad < Sums::kQuads; ++quad) quads[32 * quad] = sums.at(quad);
      __syncwarp();
      if (ptx::lane_index() == 0) ptx::store_releasing(flag(0), raised(flag(0)));
      return {false};
    }
#pragma unroll 1
    for (int32_t first = 1; first <= work.earlier_blocks; first += 32) {
      uint64_t* each = flag(lesser(first + ptx::lane_index(), work.earlier_blocks));
      ptx::wait_for_value(each, raised(each));
      *each = 0;
      __syncwarp();
    }
    return {true, work.earlier_blocks, quads + kStride, kStride};
  }

 private:
  static constexpr int kFlagVectors = 8;

  static FB_INLINE uint64_t raised(const uint64_t* flag) {
    return reinterpret_cast<uint64_t>(flag) ^ 0xffb7c3a59e61d24b;
  }
};

}  // namespace fewbits::gemm
