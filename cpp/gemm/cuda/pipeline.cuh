// Hopper's GEMM: a persistent, warp-specialised kernel around a ring of stages in shared memory.
//
//   consumers   one or two warpgroups: Math::multiply on each stage, then the epilogue
//   warp 0      of the next warpgroup: one lane runs Loader::load, which starts the copies
//   warp 1      loads each tile's scales, bias and zero points (Terms)
//   warps 2, 3  load each stage's block scales, or add up its lines for the zero points
//   gatherers   one more warpgroup, which copies the patches that the copy engine cannot
//
// A kernel supplies the Loader and the Math (wgmma.cuh has the plain ones); the barriers, the order
// of tiles, clusters, split-K and the epilogue are here. A stage's "full" barrier says that it has
// landed, and its "empty" one that every reader in the cluster is done with it.
#pragma once

#include "gemm/cuda/gatherer.cuh"
#include "gemm/cuda/store.cuh"

namespace fewbits::gemm {

template <class Config>
struct Stage {
  uint8_t a[Config::kStageBytesA], b[Config::kStageBytesB];
  static_assert(sizeof a % 1024 == 0 && sizeof b % 1024 == 0, "a swizzle repeats after 1024 bytes");
};

template <class Config>
struct SharedMemory {
  Stage<Config> stages[Config::kStages];
  uint8_t slots[4 * Config::kConsumers][Config::kSlots * kSlotBytes<Config>];
  ptx::Barrier full[Config::kStages], empty[Config::kStages], terms_full[2], terms_empty[2];
  Terms<Config> terms[2];
  typename Config::Scales scales[Config::kStages];
};

// Tiles take turns with the two Terms: a short tile is over before the next one's could be loaded.
template <class Config>
class TermsRing {
 public:
  FB_INLINE explicit TermsRing(SharedMemory<Config>& shared) : shared_(&shared) {}

  FB_INLINE Terms<Config>& terms() const { return shared_->terms[tile_ % 2]; }
  FB_INLINE void wait_until_full() const { shared_->terms_full[tile_ % 2].wait(tile_ / 2 % 2); }
  FB_INLINE void wait_until_empty() const { shared_->terms_empty[tile_ % 2].wait(~tile_ / 2 % 2); }
  FB_INLINE void publish() { shared_->terms_full[tile_++ % 2].arrive(); }

  // By a whole warp.
  FB_INLINE void release() {
    __syncwarp();
    if (ptx::lane_index() == 0) shared_->terms_empty[tile_ % 2].arrive();
    ++tile_;
  }

 private:
  SharedMemory<Config>* shared_;
  uint32_t tile_ = 0;
};

// One role's place in the ring. It carries on from tile to tile.
template <class Config>
class Ring {
 public:
  static constexpr int kSharingBlocks = Config::kClusterM * Config::kClusterN;

  FB_INLINE explicit Ring(SharedMemory<Config>& shared) : shared_(&shared) {}

  FB_INLINE Stage<Config>& stage() const { return shared_->stages[index_]; }
  FB_INLINE auto& scales() const { return shared_->scales[index_]; }
  FB_INLINE ptx::Barrier& full() const { return shared_->full[index_]; }
  FB_INLINE void wait_until_full() const {
    full().wait(parity_);
    if constexpr (Config::kGatherers) ptx::fence_for_copy_engine();
  }
  FB_INLINE void wait_until_empty() const { shared_->empty[index_].wait(parity_ ^ 1); }

  // By a whole warp, which has read the stage only through wgmma.
  FB_INLINE void release() const {
    if constexpr (kSharingBlocks == 1) {
      if (ptx::lane_index() == 0) shared_->empty[index_].arrive();
    } else if (ptx::lane_index() < kSharingBlocks) {
      shared_->empty[index_].arrive_in_block(ptx::lane_index());
    }
  }

  // By a whole warp that has read the stage with ordinary loads. Without the fence, the arrival
  // could pass a load that is still pending, and TMA could then overwrite what it is to read.
  FB_INLINE void release_after_loads() const {
    ptx::fence_for_copy_engine();
    __syncwarp();
    release();
  }

  FB_INLINE void advance() {
    if (++index_ == Config::kStages) index_ = 0, parity_ ^= 1;
  }

 private:
  SharedMemory<Config>* shared_;
  uint32_t index_ = 0, parity_ = 0;
};

template <class Config, class Loader, class Math>
class Pipeline {
 public:
  static FB_INLINE void run(const Problem& problem, void* workspace, const Loader& loader,
                            const ptx::TensorMap& d_map) {
    extern __shared__ __align__(1024) uint8_t memory[];
    // Through a shuffle, or the main loop reads a slow special register to work it out again.
    const uint32_t address = __shfl_sync(~0u, ptx::shared_address(memory), 0);
    Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(address));
    const int warp = ptx::warp_index(), helper = warp - kConsumerWarps;
    if (helper == 0 && ptx::lane_index() == 0) warm_up(problem, loader, d_map);
    if (warp == 0 && ptx::lane_index() == 0) initialise(shared);
    Math::prepare();
    __syncthreads();
    if constexpr (kSharingBlocks > 1) ptx::cluster_arrive_relaxed(), ptx::cluster_wait();

    if (helper < 0) {
      if constexpr (Config::kConsumerRegisters) ptx::grow_registers<Config::kConsumerRegisters>();
      consume(problem, shared, Store<Config>(shared.slots[warp], workspace, &d_map), warp);
    } else {
      if constexpr (Config::kConsumerRegisters) ptx::shrink_registers<Config::kHelperRegisters>();
      if (helper == 0) {
        if (ptx::lane_index() == 0) produce(problem, shared, loader);
      } else if (helper == 1) {
        load_terms(problem, shared);
      } else if (kGatherers > 0 && helper >= 4) {
        gather(problem, shared, helper - 4);
      } else if constexpr (kScaledStages || kZeroPoints) {
        tend_stages(problem, shared, threadIdx.x % kTenders);
      }
      if constexpr (kSlices > 1) join_cluster_barriers(problem);
    }
  }

 private:
  using Shared = SharedMemory<Config>;
  using Total = typename Math::Total;
  static constexpr int kConsumerWarps = 4 * Config::kConsumers, kTenders = 64;
  // Consumers take either different rows of a tile, or the same rows and a share of each stage's K.
  static constexpr int kRowWarps = kConsumerWarps / Config::kShares;
  static constexpr int kGatherers = Config::kGatherers ? 128 : 0;
  static constexpr int kSharingBlocks = Ring<Config>::kSharingBlocks;
  static constexpr int kSlices = Config::kClusterSlices;
  static constexpr int kParts = Math::kParts, kCount = Math::kColumns / 2;
  static constexpr bool kScaledStages = Config::Scales::kAny;
  static constexpr bool kZeroPoints = Config::kZeroPointsA || Config::kZeroPointsB;
  static_assert(sizeof(Shared) + Config::kTableBytes <= Config::kSharedBytes,
                "the plan miscounted shared memory");

  static FB_INLINE void initialise(Shared& shared) {
    for (int stage = 0; stage < Config::kStages; ++stage) {
      shared.full[stage].initialise(1 + kScaledStages * kTenders / 32 + kGatherers);
      shared.empty[stage].initialise((kConsumerWarps + kZeroPoints * kTenders / 32) *
                                     kSharingBlocks);
    }
    for (int turn = 0; turn < 2; ++turn) {
      shared.terms_full[turn].initialise(32 + kZeroPoints * kTenders);
      shared.terms_empty[turn].initialise(kConsumerWarps);
    }
    ptx::publish_barriers();
  }

  // The kernel ahead may still be running: memory would stand idle between the two without this.
  static FB_INLINE void warm_up(const Problem& problem, const Loader& loader,
                                const ptx::TensorMap& d_map) {
    loader.prefetch_maps();
    if constexpr (Config::kDrain == Drain::kCopyEngine) ptx::prefetch_map(d_map);
    Work work;
    if (Config::kGrouped || !Schedule<Config>().next(problem, work)) return;
    const int32_t end = lesser(work.end_step, work.first_step + Config::kPrefetchedSteps);
    for (int32_t step = work.first_step; step < end; ++step) loader.prefetch(problem, work, step);
  }

  static FB_INLINE void produce(const Problem& problem, Shared& shared, const Loader& loader) {
    Ring<Config> ring(shared);
    for_each_tile(problem, [&](const Work& work) {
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
    if constexpr (kGatherers > 0) {
      Ring<Config> ring(shared);
      for_each_tile(problem, [&](const Work& work) __attribute__((always_inline)) {
        Patches<Config, kGatherers / 32> patches(problem, work, warp);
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

  static FB_INLINE void load_terms(const Problem& problem, Shared& shared) {
    TermsRing<Config> ring(shared);
    for_each_tile(problem, [&](const Work& work) {
      ring.wait_until_empty();
      ring.terms().template load<32>(problem, work, ptx::lane_index());
      ring.publish();
    });
  }

  static FB_INLINE void tend_stages(const Problem& problem, Shared& shared, int thread) {
    Ring<Config> ring(shared);
    TermsRing<Config> terms(shared);
    if (Work first; !Config::kGrouped && Schedule<Config>().next(problem, first)) {
      Config::Scales::template prefetch<kTenders>(problem, first, thread);
    }
    for_each_tile(problem, [&](const Work& work) {
      LineSums<Config, kTenders> sums;
      typename Config::Scales::template Carrier<kTenders> scales;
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
        terms.wait_until_empty();
        sums.store(terms.terms(), thread);
        terms.publish();
      }
    });
  }

  static FB_INLINE void consume(const Problem& problem, Shared& shared, Store<Config> store,
                                int warp) {
    Ring<Config> ring(shared);
    TermsRing<Config> terms(shared);
    const int group_row = warp % kRowWarps / 4 * kParts * 64;
    // With a long epilogue it would stay a call, and ptxas would then serialise the wgmma.
    for_each_tile(problem, [&](const Work& next) __attribute__((always_inline)) {
      Total totals[kParts][kCount];
      Math::multiply(problem, ring, next.end_step - next.first_step, group_row, warp % 4 * 16,
                     totals);
      if constexpr (Config::kShares > 1) add_shares(shared, warp, totals[0]);
      const auto row_of = [&](int part) { return group_row + part * 64 + warp % 4 * 16; };
      terms.wait_until_full();
      const Work work = terms.terms().placed(next);
      FB_UNROLL
      for (int part = 0; part < kParts; ++part) {
        terms.terms().centre(problem, work, row_of(part), 0, totals[part]);
      }
      if constexpr (kSlices > 1) add_slices(shared, warp, totals);
      if (finishes(warp)) {
        FB_UNROLL
        for (int part = 0; part < kParts; ++part) {
          store.fragment(problem, work, terms.terms(), row_of(part), 0, totals[part]);
        }
      }
      terms.release();
      if constexpr (kSlices > 1) ptx::cluster_wait();
    });
    store.flush();
  }

  // The second consumer stores no results, so its slots can carry its sums to the first.
  static FB_INLINE void add_shares(Shared& shared, int warp, Total (&totals)[kCount]) {
    static_assert(sizeof totals * 32 <= kSlotBytes<Config>, "a slot holds a warp's sums");
    Total* sums = reinterpret_cast<Total*>(shared.slots[warp % 4 + 4]) + ptx::lane_index();
    FB_UNROLL
    for (int i = 0; i < kCount && warp >= 4; ++i) sums[32 * i] = totals[i];
    ptx::sync_threads(2 + warp % 4, 64);
    FB_UNROLL
    for (int i = 0; i < kCount && warp < 4; ++i) totals[i] += sums[32 * i];
    if constexpr (kSlices == 1) ptx::sync_threads(2 + warp % 4, 64);
  }

  // Block r of the cluster finishes the rows of every warp w with w % kSlices = r, and adds the
  // other slices to its own in a fixed order. Such a cluster has one tile only, so the stages are
  // free to hold the sums.
  static FB_INLINE void add_slices(Shared& shared, int warp, Total (&totals)[kParts][kCount]) {
    constexpr int kQuads = kParts * kCount / 4;
    static_assert(kRowWarps * kQuads * 512 <= sizeof shared.stages, "the stages hold a tile");
    uint4* quads = reinterpret_cast<uint4*>(shared.stages) + warp * kQuads * 32 + ptx::lane_index();
    const auto total = [&](int quad, int i) -> Total& {
      return totals[quad * 4 / kCount][quad * 4 % kCount + i];
    };
    ptx::sync_threads(1, 32 * kConsumerWarps);
    if (has_totals(warp) && !finishes(warp)) {
      FB_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        const auto word = [&](int i) { return bit_cast<uint32_t>(total(quad, i)); };
        quads[quad * 32] = {word(0), word(1), word(2), word(3)};
      }
    }
    ptx::cluster_arrive();
    ptx::cluster_wait();
#pragma unroll(kQuads <= 4 ? kSlices : 1)
    for (int other = 1; other < kSlices && finishes(warp); ++other) {
      const uint32_t rank = (Schedule<Config>::rank() + other) % kSlices;
      FB_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        const uint4 more = ptx::load_from_block(rank, ptx::shared_address(&quads[quad * 32]));
        const uint32_t words[] = {more.x, more.y, more.z, more.w};
        for (int i = 0; i < 4; ++i) total(quad, i) += bit_cast<Total>(words[i]);
      }
    }
    ptx::cluster_arrive();
  }

  static FB_INLINE bool has_totals(int warp) { return Config::kShares == 1 || warp < kRowWarps; }

  static FB_INLINE bool finishes(int warp) {
    return has_totals(warp) && (kSlices == 1 || warp % kSlices == Schedule<Config>::rank());
  }

  // The two barriers of add_slices count every thread.
  static FB_INLINE void join_cluster_barriers(const Problem& problem) {
    __syncwarp();
    for_each_tile(problem, [](const Work&) {
      for (int turn = 0; turn < 2; ++turn) ptx::cluster_arrive_relaxed(), ptx::cluster_wait();
    });
  }

  template <class Body>
  static FB_INLINE void for_each_tile(const Problem& problem, Body body) {
    Schedule<Config> schedule;
    Work work;
    // Without groups the first tile is known before any memory may be read.
    if constexpr (Config::kGrouped) ptx::wait_for_previous_kernel();
    bool more = schedule.next(problem, work);
    if constexpr (!Config::kGrouped) ptx::wait_for_previous_kernel();
    for (; more; more = kSlices == 1 && schedule.next(problem, work)) body(work);
  }
};

}  // namespace fewbits::gemm
