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
// bounds its speed (wgmma.cuh, decoding_wgmma.cuh). The barriers, the order of tiles, clusters,
// split-K and the epilogue are here. A stage's "full" barrier says that its data has landed, and
// its "empty" barrier that every reader in the cluster is done with it.
//
// The kernel uses programmatic dependent launch. It sets itself up while the previous kernel is
// still running, and waits for that kernel before it reads any operand.
#pragma once

#include "gemm/cuda/group_edges.cuh"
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
    extern __shared__ __align__(1024) uint8_t memory[];
    // Without the shuffle, the main loop would work the address out again from a slow register.
    const uint32_t address = __shfl_sync(~0u, ptx::shared_address(memory), 0);
    Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(address));
    const int warp = ptx::warp_index(), producer = warp - kConsumerWarps;
    if (producer == 0 && ptx::lane_index() == 0) warm_up(problem, loader, d_maps);
    if (warp == 0 && ptx::lane_index() == 0) initialise(shared);
    Math::prepare();
    __syncthreads();
    if constexpr (kSharingBlocks > 1) ptx::cluster_arrive_relaxed(), ptx::cluster_wait();

    if (producer < 0) {
      if constexpr (Config::kConsumerRegisters) ptx::grow_registers<Config::kConsumerRegisters>();
      consume(problem, shared, workspace, d_maps, warp);
    } else if (Config::kEpilogueRegisters > 0 && producer >= 4) {
      finish_tiles(problem, shared, workspace);
    } else {
      if constexpr (Config::kConsumerRegisters) ptx::shrink_registers<Config::kProducerRegisters>();
      if (producer == 0) {
        if (ptx::lane_index() == 0) produce_tiles(problem, shared, loader);
      } else if (producer == 1) {
        if constexpr (kHasOperands) load_epilogue_operands(problem, shared);
      } else if (kGatherThreads > 0 && producer >= 4) {
        gather(problem, shared, producer - 4);
      } else if constexpr (kScaledStages || kZeroPoints) {
        produce_scales_or_sums(problem, shared, threadIdx.x % kScaleThreads);
      }
      if (is_sliced(problem)) join_cluster_barriers(problem);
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
  static_assert(sizeof(Config::Stage::a) % 1024 == 0 && sizeof(Config::Stage::b) % 1024 == 0,
                "a swizzle repeats after 1024 bytes");

  static FB_INLINE void initialise(Shared& shared) {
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
    ptx::publish_barriers();
  }

  // Prefetches while the previous kernel may still be running, so that memory is not left idle.
  static FB_INLINE void warm_up(const Problem& problem, const Loader& loader,
                                const ptx::TensorMap* d_maps) {
    loader.prefetch_maps();
    Work work;
    const bool has_work =
        !Schedule<Config>::kReadsMemory && Schedule<Config>(problem).next(problem, work);
    if constexpr (Config::kStorePath == StorePath::kTma) {
      ptx::prefetch_map(d_maps[has_work ? work.sibling : 0]);
    }
    if (!has_work || problem.piece.slices > 1) return;
    const int32_t end = lesser(work.end_step, work.first_step + Config::kPrefetchedSteps);
    for (int32_t step = work.first_step; step < end; ++step) loader.prefetch(problem, work, step);
  }

  static FB_INLINE void produce_tiles(const Problem& problem, Shared& shared,
                                      const Loader& loader) {
    Ring<Config> ring(shared);
    for_each_tile(problem, [&](const Problem& problem, const Work& work) {
      for (int32_t step = work.first_step; step < work.end_step; ++step, ring.advance()) {
        ring.wait_until_empty();
        loader.load(problem, work, step, ring.stage(), ring.full());
      }
    });
    ptx::let_next_kernel_start();
    // A block must not end while its partners can still signal its barriers.
    for (int stage = 0; kSharingBlocks > 1 && stage < Config::kStages; ++stage, ring.advance()) {
      ring.wait_until_empty();
    }
  }

  static FB_INLINE void gather(const Problem& problem, Shared& shared, int warp) {
    if constexpr (kGatherThreads > 0) {
      Ring<Config> ring(shared);
      for_each_tile(
          problem, [&](const Problem& problem, const Work& work) __attribute__((always_inline)) {
            Patches<Config, kGatherThreads / 32> patches(problem, work, warp);
#pragma unroll 1
            for (int32_t step = work.first_step; step < work.end_step; ++step, ring.advance()) {
              ring.wait_until_empty();
              patches.load(problem, work, step, ring.stage());
              Config::kGathersVectors ? ring.full().arrive_after_copies() : ring.full().arrive();
            }
          });
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
    }
  }

  static FB_INLINE void load_epilogue_operands(const Problem& problem, Shared& shared) {
    OperandsRing<Config> ring(shared);
    for_each_tile(problem, [&](const Problem& problem, const Work& work) {
      ring.wait_until_empty();
      ring.operands().template load<32>(problem, work, ptx::lane_index());
      ring.publish();
    });
  }

  static FB_INLINE void produce_scales_or_sums(const Problem& problem, Shared& shared, int thread) {
    Ring<Config> ring(shared);
    OperandsRing<Config> operands_ring(shared);
    if (Work first;
        !Schedule<Config>::kReadsMemory && Schedule<Config>(problem).next(problem, first)) {
      Scales::template prefetch<kScaleThreads>(problem_of<Config>(problem, first), first, thread);
    }
    for_each_tile(problem, [&](const Problem& problem, const Work& work) {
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

  static FB_INLINE void consume(const Problem& problem, Shared& shared, void* workspace,
                                const ptx::TensorMap* d_maps, int warp) {
    Ring<Config> ring(shared);
    OperandsRing<Config> operands_ring(shared);
    Store<Config> store(shared.slots[warp], workspace, d_maps);
    const int group_row = warp % kRowWarps / 4 * kRowBlocks * 64;
    uint32_t parity = 0;
    // With a long epilogue the lambda would stay a call, and ptxas would then serialise the wgmma.
    for_each_tile(problem, [&](const Problem& problem,
                               const Work& next) __attribute__((always_inline)) {
      Total totals[kRowBlocks][kCount];
      Math::multiply(problem, ring, next, group_row, warp % 4 * 16, totals);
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
      if constexpr (Config::kSlicing == Slicing::kInCluster) {
        if (is_sliced(problem)) add_slices(problem, shared, warp, totals);
      }
      if (finishes(problem, warp)) {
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
        if (Schedule<Config>::slice_in_cluster(problem) == 0) {
          finish_tile(problem, work, shared, workspace, threadIdx.x, parity);
        }
      }
      parity ^= 1;
      if (is_sliced(problem)) ptx::cluster_wait();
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

  static FB_INLINE void finish_tiles(const Problem& problem, Shared& shared, void* workspace) {
    if constexpr (Config::kEpilogueRegisters > 0) {
      // Threads start with 128 registers beside two consumers, and keep their share beside one.
      if constexpr (Config::kConsumerRegisters > 0 && Config::kEpilogueRegisters > 128) {
        ptx::grow_registers<Config::kEpilogueRegisters>();
      } else if constexpr (Config::kConsumerRegisters > 0) {
        ptx::shrink_registers<Config::kEpilogueRegisters>();
      }
      uint32_t parity = 0;
      for_each_tile(problem,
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
    static_assert(sizeof totals * 32 <= Config::kSlotBytes, "a slot holds a warp's sums");
    Total* sums = reinterpret_cast<Total*>(shared.slots[warp % 4 + 4]) + ptx::lane_index();
    FB_UNROLL
    for (int i = 0; i < kCount && warp >= 4; ++i) sums[32 * i] = totals[i];
    ptx::sync_threads(2 + warp % 4, 64);
    FB_UNROLL
    for (int i = 0; i < kCount && warp < 4; ++i) totals[i] += sums[32 * i];
    if (!is_sliced(problem)) ptx::sync_threads(2 + warp % 4, 64);
  }

  // Block r of the cluster finishes the rows of every warp w with w % slices = r, or block 0 all
  // the rows of a stash. It adds the other slices to its own in a fixed order. Such a cluster has
  // one tile only, so the stages are free to hold the sums.
  static FB_INLINE void add_slices(const Problem& problem, Shared& shared, int warp,
                                   Total (&totals)[kRowBlocks][kCount]) {
    constexpr int kQuads = kRowBlocks * kCount / 4;
    static_assert(kRowWarps * kQuads * 512 <= sizeof shared.stages, "the stages hold a tile");
    uint4* quads = reinterpret_cast<uint4*>(shared.stages) + warp * kQuads * 32 + ptx::lane_index();
    const auto total = [&](int quad, int i) -> Total& {
      return totals[quad * 4 / kCount][quad * 4 % kCount + i];
    };
    ptx::sync_threads(1, 32 * kConsumerWarps);
    const bool is_finisher = finishes(problem, warp);
    if (has_totals(warp) && !is_finisher) {
      FB_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto word = [&](int i) { return bit_cast<uint32_t>(total(quad, i)); };
        quads[quad * 32] = {word(0), word(1), word(2), word(3)};
      }
    }
    ptx::cluster_arrive();
    ptx::cluster_wait();
    const uint32_t slices = problem.piece.slices, own = Schedule<Config>::slice_in_cluster(problem);
    // Short tiles have the registers for several slices' loads at once.
    constexpr int kAtOnce = kQuads <= 2 ? 3 : 1;
#pragma unroll 1
    for (uint32_t first = 1; first < slices && is_finisher; first += kAtOnce) {
      FB_UNROLL
      for (int index = 0; index < kAtOnce * kQuads; ++index) {
        const uint32_t other = first + index / kQuads, quad = index % kQuads;
        const uint32_t rank = own + lesser(other, slices - 1);
        const uint4 more = ptx::load_from_block(rank < slices ? rank : rank - slices,
                                                ptx::shared_address(&quads[quad * 32]));
        const uint32_t words[] = {more.x, more.y, more.z, more.w};
        for (int i = 0; i < 4; ++i) {
          if (index < kQuads || other < slices) total(quad, i) += bit_cast<Total>(words[i]);
        }
      }
    }
    ptx::cluster_arrive();
  }

  static FB_INLINE bool has_totals(int warp) {
    return Config::kConsumersAlongK == 1 || warp < kRowWarps;
  }

  static FB_INLINE bool is_sliced(const Problem& problem) {
    return Schedule<Config>::cluster_slices(problem) > 1;
  }

  static FB_INLINE bool finishes(const Problem& problem, uint32_t warp) {
    if (!is_sliced(problem)) return has_totals(warp);
    const uint32_t block = kStashes ? 0 : warp % problem.piece.slices;
    return has_totals(warp) && block == Schedule<Config>::slice_in_cluster(problem);
  }

  // The two barriers of add_slices count every thread.
  static FB_INLINE void join_cluster_barriers(const Problem& problem) {
    __syncwarp();
    for_each_tile(problem, [](const Problem&, const Work&) {
      for (int i = 0; i < 2; ++i) ptx::cluster_arrive_relaxed(), ptx::cluster_wait();
    });
  }

  template <class Body>
  static FB_INLINE void for_each_tile(const Problem& problem, Body body) {
    Schedule<Config> schedule(problem);
    Work work;
    // Without groups the first tile is known before any memory may be read.
    if constexpr (Schedule<Config>::kReadsMemory) ptx::wait_for_previous_kernel();
    bool more = schedule.next(problem, work);
    if constexpr (!Schedule<Config>::kReadsMemory) ptx::wait_for_previous_kernel();
    for (; more; more = !is_sliced(problem) && schedule.next(problem, work)) {
      body(problem_of<Config>(problem, work), work);
    }
  }
};

}  // namespace fewbits::gemm
