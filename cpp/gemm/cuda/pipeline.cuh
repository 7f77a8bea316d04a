// The main loop of Hopper's GEMMs: a persistent, warp-specialised kernel around a ring of stages in
// shared memory. A block has these roles:
//
//   consumers             one or two warpgroups run Math::multiply on each stage, then the epilogue
//   producer warp 0       has one lane run Loader::load, which starts the TMA copies
//   producer warp 1       loads each tile's epilogue operands: scales, bias and zero points
//   producer warps 2, 3   load each stage's block scales, or add up its rows for the zero points
//   gather warps          one more warpgroup copies the patches that TMA cannot
//   epilogue warps        or else one runs a long epilogue, while the consumers start the next tile
//
// A kernel supplies the Loader and the Math, and its file gives its layouts, its tile and what
// bounds its speed (wgmma.cuh, decoding_wgmma.cuh). The barriers, the order of tiles, clusters
// and the epilogue are here. A stage's "full" barrier says that its data has landed, and
// its "empty" barrier that every reader in the cluster is done with it.
//
// The kernel uses programmatic dependent launch. It sets itself up while the previous kernel is
// still running, and waits for that kernel before it reads any operand.
#pragma once

#include "gemm/cuda/group_edges.cuh"
#include "gemm/cuda/partial_sums.cuh"
#include "gemm/cuda/patches.cuh"
#include "gemm/cuda/store.cuh"
#include "gemm/cuda/tile_epilogue.cuh"

namespace fewbits::gemm {

// Tiles alternate between two sets of epilogue operands. With one set, a short tile would be over
// before the next one's could be loaded.
template <class Config>
class OperandsRing {
 public:
  FB_INLINE explicit OperandsRing(typename Config::SharedMemory& shared) : shared_(&shared) {}

  FB_INLINE auto& current() const { return shared_->operands[tile_ % 2]; }
  FB_INLINE EpilogueOperands<Config> operands() const {
    return EpilogueOperands<Config>(current());
  }
  FB_INLINE void wait_until_full() const { shared_->operands_full[tile_ % 2].wait(tile_ / 2 % 2); }
  FB_INLINE void wait_until_empty() const {
    shared_->operands_empty[tile_ % 2].wait(~tile_ / 2 % 2);
  }
  FB_INLINE void publish() { shared_->operands_full[tile_++ % 2].arrive(); }

  // A whole warp calls this.
  FB_INLINE void release() {
    __syncwarp();
    if (ptx::lane_index() == 0) shared_->operands_empty[tile_ % 2].arrive();
    ++tile_;
  }

 private:
  typename Config::SharedMemory* shared_;
  uint32_t tile_ = 0;
};

// Tracks one role's position in the ring of stages, which carries on from tile to tile.
template <class Config>
class Ring {
 public:
  static constexpr int kSharingBlocks = Config::kClusterM * Config::kClusterN;

  FB_INLINE explicit Ring(typename Config::SharedMemory& shared) : shared_(&shared) {}

  FB_INLINE auto& stage() const { return shared_->stages[index_]; }
  FB_INLINE auto& scales() const { return shared_->scales[index_]; }
  FB_INLINE ptx::Barrier& full() const { return shared_->full[index_]; }
  FB_INLINE void wait_until_full() const {
    full().wait(parity_);
    if constexpr (Config::kHasGatherWarps) ptx::fence_async_proxy();
  }
  FB_INLINE void wait_until_empty() const { shared_->empty[index_].wait(parity_ ^ 1); }

  // A whole warp calls this, if it has read the stage only through wgmma.
  FB_INLINE void release() const {
    if constexpr (kSharingBlocks == 1) {
      if (ptx::lane_index() == 0) shared_->empty[index_].arrive();
    } else if (ptx::lane_index() < kSharingBlocks) {
      shared_->empty[index_].arrive_in_block(ptx::lane_index());
    }
  }

  // A whole warp calls this, if it has read the stage with ordinary loads. Without the fence, the
  // arrival could pass a pending load, and TMA could then overwrite what that load is to read.
  FB_INLINE void release_after_loads() const {
    ptx::fence_async_proxy();
    __syncwarp();
    release();
  }

  FB_INLINE void advance() {
    if (++index_ == Config::kStages) index_ = 0, parity_ ^= 1;
  }

 private:
  typename Config::SharedMemory* shared_;
  uint32_t index_ = 0, parity_ = 0;
};

template <class Config, class Loader, class Math>
class Pipeline {
 public:
  static FB_INLINE void run(const Problem& problem, void* workspace, const Loader& loader,
                            const ptx::TensorMap* d_maps) {
    if (Config::kListed && Schedule<Config>::is_past_the_tiles(problem)) return;
    extern __shared__ __align__(1024) uint8_t memory[];
    // Without the shuffle, the main loop would work the address out again from a slow register.
    const uint32_t address = __shfl_sync(~0u, ptx::shared_address(memory), 0);
    Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(address));
    const int warp = ptx::warp_index(), producer = warp - kConsumerWarps;
    if (producer == 0 && ptx::lane_index() == 0) loader.prefetch_maps();
    if (warp == 0 && ptx::lane_index() == 0) initialise(problem, shared);
    Tiles& tiles = *reinterpret_cast<Tiles*>(shared.tiles);
    static_assert(sizeof tiles <= sizeof shared.tiles);
    if (warp == 1) {
      // Without groups the first tile is known before any memory may be read.
      if constexpr (Schedule<Config>::kReadsMemory) ptx::wait_for_previous_kernel();
      tiles = Tiles(problem);
    }
    Math::prepare();
    __syncthreads();
    if constexpr (kSharingBlocks > 1) ptx::cluster_arrive_relaxed(), ptx::cluster_wait();

    if (producer < 0) {
      if constexpr (Config::kConsumerRegisters) ptx::grow_registers<Config::kConsumerRegisters>();
      consume(problem, tiles, shared, workspace, d_maps, warp);
    } else if (Config::kEpilogueRegisters > 0 && producer >= 4) {
      finish_tiles(problem, tiles, shared, workspace);
    } else {
      if constexpr (Config::kConsumerRegisters) ptx::shrink_registers<Config::kProducerRegisters>();
      if (producer == 0) {
        if (ptx::lane_index() == 0) produce_tiles(problem, tiles, shared, loader);
      } else if (producer == 1) {
        if constexpr (kHasOperands) load_epilogue_operands(problem, tiles, shared);
      } else if (kGatherThreads > 0 && producer >= 4) {
        gather(problem, tiles, shared, producer - 4);
      } else if constexpr (kScaledStages || kZeroPoints) {
        produce_scales_or_sums(problem, tiles, shared, threadIdx.x % kScaleThreads);
      }
      // The barrier before the slices are exchanged counts every thread.
      if (is_sliced(problem) && tiles.has_any)
        __syncwarp(), ptx::cluster_arrive_relaxed(), ptx::cluster_wait();
    }
  }

 private:
  using Shared = typename Config::SharedMemory;
  using Total = typename Math::Total;
  using Scales = typename Math::Scales;
  static constexpr int kConsumerWarps = 4 * Config::kConsumers;
  static constexpr int kScaleThreads = 64;  // producer warps 2 and 3
  // Consumers take either different rows of a tile, or the same rows and a share of each stage's K.
  static constexpr int kRowWarps = kConsumerWarps / Config::kConsumersAlongK;
  static constexpr int kGatherThreads = Config::kHasGatherWarps ? 128 : 0;
  static constexpr int kSharingBlocks = Ring<Config>::kSharingBlocks;
  static constexpr int kRowBlocks = Math::kRowBlocks, kCount = Math::kColumns / 2;
  static constexpr bool kScaledStages = Scales::kAny;
  static constexpr bool kZeroPoints = Config::kZeroPointsA || Config::kZeroPointsB;
  static constexpr bool kStashes = Config::kStorePath == StorePath::kStash;
  // The epilogue of a stash loads its own scales and bias.
  static constexpr bool kHasOperands = !kStashes || kZeroPoints;
  static constexpr int kFinishingWarps = Config::kEpilogueRegisters > 0 ? 4 : kConsumerWarps;
  using Slices = ClusterSums<Config, kRowWarps, kStashes>;
  static_assert(sizeof(Config::Stage::a) % 1024 == 0 && sizeof(Config::Stage::b) % 1024 == 0,
                "a swizzle repeats after 1024 bytes");

  // Every role walks the same tiles. The first is found once, before the roles part, because the
  // code for that is long and delays a short product.
  struct Tiles {
    Schedule<Config> schedule;
    Work found{};
    bool has_any;

    FB_INLINE explicit Tiles(const Problem& problem) : schedule(problem) {
      has_any = schedule.next(problem, found);
    }

    // The compiler cannot tell what is constant, once that has been through memory.
    FB_INLINE Work first() const {
      Work work = found;
      for (int axis = 0; axis < kBatchAxes; ++axis) {
        if (kFormats<Config>.batch_shape[axis] == 1) work.batch.at[axis] = 0;
      }
      if constexpr (kSiblings<Config> == 0) work.sibling = 0;
      if constexpr (!Config::kPhased) work.phase = 0;
      return work;
    }

    template <class Body>
    FB_INLINE void for_each(const Problem& problem, Body body) const {
      Schedule<Config> rest = schedule;
      Work work = first();
      bool more = has_any;
      ptx::wait_for_previous_kernel();
      for (; more; more = !is_sliced(problem) && rest.next(problem, work)) {
        body(problem_of<Config>(problem, work), work);
      }
    }
  };

  static FB_INLINE void initialise(const Problem& problem, Shared& shared) {
    for (int stage = 0; stage < Config::kStages; ++stage) {
      shared.full[stage].initialise(1 + kScaledStages * kScaleThreads / 32 + kGatherThreads);
      shared.empty[stage].initialise((kConsumerWarps + kZeroPoints * kScaleThreads / 32) *
                                     kSharingBlocks);
    }
    for (int set = 0; set < 2; ++set) {
      shared.operands_full[set].initialise(32 + kZeroPoints * kScaleThreads);
      shared.operands_empty[set].initialise(kConsumerWarps);
    }
    shared.stash_full.initialise(kRowWarps);
    shared.stash_empty.initialise(kFinishingWarps);
    shared.slices_full.initialise(1);
    if (is_sliced(problem)) Slices::expect(problem, shared.slices_full);
    ptx::publish_barriers();
  }

  static FB_INLINE void produce_tiles(const Problem& problem, const Tiles& tiles, Shared& shared,
                                      const Loader& loader) {
    // It prefetches while the previous kernel may still be running, so that memory is not left
    // idle.
    if (!Schedule<Config>::kReadsMemory && !Config::kPhased && tiles.has_any &&
        (Config::kTileM <= 64 || !is_sliced(problem))) {
      const Work work = tiles.first();
      const int32_t end = lesser(work.end_step, work.first_step + Config::kPrefetchedSteps);
#pragma unroll 1
      for (int32_t step = work.first_step; step < end; ++step) loader.prefetch(problem, work, step);
    }
    Ring<Config> ring(shared);
    tiles.for_each(problem, [&](const Problem& problem, const Work& work) {
      LoadedSteps<Config> steps(work.phase);
#pragma unroll 1
      for (int32_t step = work.first_step; step < work.end_step; ++step, ring.advance()) {
        ring.wait_until_empty();
        loader.load(problem, work, steps.take(problem.gather, step), ring.stage(), ring.full());
      }
    });
    ptx::let_next_kernel_start();
    // A block must not end while its partners can still signal its barriers.
    for (int stage = 0; kSharingBlocks > 1 && stage < Config::kStages; ++stage, ring.advance()) {
      ring.wait_until_empty();
    }
  }

  static FB_INLINE void gather(const Problem& problem, const Tiles& tiles, Shared& shared,
                               int warp) {
    if constexpr (kGatherThreads > 0) {
      Ring<Config> ring(shared);
      tiles.for_each(
          problem, [&](const Problem& problem, const Work& work) __attribute__((always_inline)) {
            Patches<Config, kGatherThreads / 32> patches(problem, work, warp);
            LoadedSteps<Config> steps(work.phase);
#pragma unroll 1
            for (int32_t step = work.first_step; step < work.end_step; ++step, ring.advance()) {
              ring.wait_until_empty();
              patches.load(problem, work, steps.take(problem.gather, step), ring.stage());
              Config::kGathersVectors ? ring.full().arrive_after_copies() : ring.full().arrive();
            }
          });
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
    }
  }

  static FB_INLINE void load_epilogue_operands(const Problem& problem, const Tiles& tiles,
                                               Shared& shared) {
    OperandsRing<Config> ring(shared);
    tiles.for_each(problem, [&](const Problem& problem, const Work& work) {
      // Groups have many short tiles, and this warp is one ahead of those that fetch block scales.
      if constexpr (Config::kGrouped)
        Scales::template prefetch<32>(problem, work, ptx::lane_index());
      ring.wait_until_empty();
      ring.operands().template load<32>(problem, work, ptx::lane_index());
      ring.publish();
    });
  }

  static FB_INLINE void produce_scales_or_sums(const Problem& problem, const Tiles& tiles,
                                               Shared& shared, int thread) {
    Ring<Config> ring(shared);
    OperandsRing<Config> operands_ring(shared);
    if (!Schedule<Config>::kReadsMemory && tiles.has_any) {
      const Work first = tiles.first();
      Scales::template prefetch<kScaleThreads>(problem_of<Config>(problem, first), first, thread);
    }
    tiles.for_each(problem, [&](const Problem& problem, const Work& work) {
      RowSums<Config, kScaleThreads> sums;
      typename Scales::template Fetcher<kScaleThreads> scales;
#pragma unroll 1
      for (int32_t step = work.first_step; step < work.end_step; ++step, ring.advance()) {
        if constexpr (kScaledStages) {
          scales.fetch(problem, work, step, thread);
          ring.wait_until_empty();
          scales.store(ring.scales(), step, thread);
          __syncwarp();
          if (ptx::lane_index() == 0) ring.full().arrive();
        } else {
          ring.wait_until_full();
          sums.add(ring.stage().a, ring.stage().b, thread);
          ring.release_after_loads();
        }
      }
      if constexpr (kZeroPoints) {
        operands_ring.wait_until_empty();
        sums.store(operands_ring.current(), thread);
        operands_ring.publish();
      }
    });
  }

  static FB_INLINE void consume(const Problem& problem, const Tiles& tiles, Shared& shared,
                                void* workspace, const ptx::TensorMap* d_maps, int warp) {
    Ring<Config> ring(shared);
    OperandsRing<Config> operands_ring(shared);
    Store<Config> store(shared.slots[warp], workspace, d_maps);
    const int group_row = warp % kRowWarps / 4 * kRowBlocks * 64;
    if (Config::kStorePath == StorePath::kTma && threadIdx.x == 0 && tiles.has_any)
      ptx::prefetch_map(d_maps[tiles.first().sibling]);
    uint32_t parity = 0;
    // With a long epilogue the lambda would stay a call, and ptxas would then serialise the wgmma.
    tiles.for_each(problem, [&](const Problem& problem,
                                const Work& next) __attribute__((always_inline)) {
      Total totals[kRowBlocks][kCount];
      Math::multiply(problem, ring, next, group_row, warp % 4 * 16, totals);
      if (is_sliced(problem)) ptx::cluster_arrive_relaxed();
      clear_if_empty<Config>(next, totals);
      if constexpr (Config::kConsumersAlongK > 1) add_consumers(problem, shared, warp, totals[0]);
      const auto row_of = [&](int row_block) { return group_row + row_block * 64 + warp % 4 * 16; };
      if constexpr (kHasOperands) operands_ring.wait_until_full();
      const EpilogueOperands<Config> operands = operands_ring.operands();
      const Work work = kHasOperands ? operands.placed(next) : next;
      FB_UNROLL
      for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
        operands.subtract_zero_points(problem, work, row_of(row_block), 0, totals[row_block]);
      }
      const auto sums = quads_of(totals);
      Received received{Config::kConsumersAlongK == 1 || warp < kRowWarps};
      if (is_sliced(problem)) {
        ptx::cluster_wait();
        if (received.finishes)
          received = Slices::exchange(problem, work, shared.stages, shared.slices_full, warp, sums);
      } else if (Schedule<Config>::is_streamed(problem) && received.finishes) {
        received = StreamedSums<Config, kRowWarps>::exchange(work, workspace, warp, sums);
      }
      if (received.finishes) {
        sums.add(received);
        if constexpr (kStashes) shared.stash_empty.wait(parity ^ 1);
        FB_UNROLL
        for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
          if constexpr (kStashes) {
            Stash<Config>(shared.stash).put(row_of(row_block), 0, totals[row_block]);
          } else {
            store.fragment(problem, work, operands, row_of(row_block), 0, totals[row_block]);
          }
        }
        if constexpr (kStashes) arrive_as_warp(shared.stash_full);
      }
      if constexpr (kHasOperands) operands_ring.release();
      if constexpr (kStashes && Config::kEpilogueRegisters == 0) {
        if (!is_sliced(problem) || work.slice == 0) {
          finish_tile(problem, work, shared, workspace, threadIdx.x, parity);
        }
      }
      parity ^= 1;
    });
    store.flush();
    if constexpr (kStashes) {
      if (blockIdx.x == 0 && threadIdx.x == 0)
        TileEpilogue<Config, 32>::store_global_scales(problem);
    }
  }

  static FB_INLINE void arrive_as_warp(ptx::Barrier& barrier) {
    __syncwarp();
    if (ptx::lane_index() == 0) barrier.arrive();
  }

  static FB_INLINE void finish_tile(const Problem& problem, const Work& work, Shared& shared,
                                    void* workspace, int thread, uint32_t parity) {
    TileEpilogue<Config, 32 * kFinishingWarps>(workspace, thread)
        .run(problem, work, [&] { shared.stash_full.wait(parity); }, Stash<Config>(shared.stash));
    arrive_as_warp(shared.stash_empty);
  }

  static FB_INLINE void finish_tiles(const Problem& problem, const Tiles& tiles, Shared& shared,
                                     void* workspace) {
    if constexpr (Config::kEpilogueRegisters > 0) {
      // Threads start with 128 registers beside two consumers, and keep their share beside one.
      if constexpr (Config::kConsumerRegisters > 0 && Config::kEpilogueRegisters > 128) {
        ptx::grow_registers<Config::kEpilogueRegisters>();
      } else if constexpr (Config::kConsumerRegisters > 0) {
        ptx::shrink_registers<Config::kEpilogueRegisters>();
      }
      uint32_t parity = 0;
      tiles.for_each(problem,
                     [&](const Problem& problem, const Work& work) __attribute__((always_inline)) {
                       finish_tile(problem, work, shared, workspace, threadIdx.x % 128, parity);
                       parity ^= 1;
                     });
    }
  }

  // Adds the sums of two consumers along K. The second stores no results, so its slots can carry
  // its sums to the first.
  static FB_INLINE void add_consumers(const Problem& problem, Shared& shared, int warp,
                                      Total (&totals)[kCount]) {
    constexpr int kAtOnce = lesser(kCount, Config::kSlotBytes / 128);
    Total* sums = reinterpret_cast<Total*>(shared.slots[warp % 4 + 4]) + ptx::lane_index();
    FB_UNROLL
    for (int first = 0; first < kCount; first += kAtOnce) {
      const int count = lesser(kAtOnce, kCount - first);
      FB_UNROLL
      for (int i = 0; i < count && warp >= 4; ++i) sums[32 * i] = totals[first + i];
      ptx::sync_threads(2 + warp % 4, 64);
      FB_UNROLL
      for (int i = 0; i < count && warp < 4; ++i) totals[first + i] += sums[32 * i];
      if (first + count < kCount || !is_sliced(problem)) ptx::sync_threads(2 + warp % 4, 64);
    }
  }

  static FB_INLINE bool is_sliced(const Problem& problem) {
    return Schedule<Config>::cluster_slices(problem) > 1;
  }
};

}  // namespace fewbits::gemm
