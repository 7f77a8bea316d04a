// Which tiles a block computes, in the order of the plan's swizzle. Every role in a block, and
// every block of a cluster, walks the same list.
//
// Each kernel is a template over a Config, which python/fewbits/gemm/_gpu/source.py writes:
// constants, and a pin() that overwrites the formats of a Problem with constants.
#pragma once

#include "gemm/epilogue.h"
#include "gemm/swizzle.h"

namespace fewbits::gemm {

// The formats alone. Code that is unrolled many times branches on these and not on the pinned
// problem: the compiler then drops the other branches as it inlines, and is ten times quicker.
template <class Config>
FB_INLINE constexpr Problem formats_of() {
  Problem formats = Config::pin({});
  formats.beta = {1, 0};
  return formats;
}

template <class Config>
__device__ constexpr Problem kFormats = formats_of<Config>();

// For write_result.
template <class Config>
struct NeedsOf {
  static constexpr Problem kProblem = formats_of<Config>();
  static constexpr bool kCodes = kProblem.d.values.element.codec != nullptr;
  static constexpr bool kWhole = has_whole_result(kProblem);
  static constexpr bool kComplex = kProblem.d.values.element.is_complex;
  static constexpr bool kAddend = kProblem.c.values.element.storage != Storage::kAbsent;
  static constexpr bool kDouble = finishes_in_double(kProblem), kSingle = !kDouble;
};

template <class Config>
inline constexpr Gathered kGathered = formats_of<Config>().gather.operand;

// sum + a b, as the kernels without tensor cores take it.
template <class Term, class Sum>
FB_INLINE Sum plus_product(Term a, Term b, Sum sum) {
  if constexpr (static_cast<Sum>(0.5) == 0) {
    return sum + static_cast<Sum>(a) * b;
  } else {
    return fma(a, b, sum);
  }
}

// Like load_or, given the same matrix of kFormats.
template <class Real>
FB_INLINE Real load_as(const Matrix& format, Real if_absent, const Matrix& matrix,
                       const BatchIndex& batch, int32_t i, int32_t j) {
  if (!format.is_present()) return if_absent;
  const int64_t bit = matrix.offset(batch, i, j);
  return value_of<Real>(format.element, load_bits(matrix.data, bit, format.element.bits));
}

FB_INLINE float scale_as(const Operand& format, const Operand& operand, const BatchIndex& batch,
                         int32_t i, int32_t j) {
  const float inner = load_as(format.scales, 1.0f, operand.scales, batch, i, j);
  return operand.global_scale ? *operand.global_scale * inner : inner;
}

// One tile of D, over one slice of K. In a cluster it may lie wholly outside D.
struct Work {
  BatchIndex batch;
  int32_t part;
  int32_t first_m, first_n;
  int32_t end_m;  // of the group or the matrix
  int32_t slice;
  int32_t first_step, end_step;  // in tiles along K
};

// A cluster's blocks either share operands, as kClusterM x kClusterN neighbouring tiles, or share
// one tile as its kClusterSlices slices. Slices that meet in a workspace count as tiles.
template <class Config>
class Schedule {
 public:
  static constexpr int kBlocks = Config::kClusterM * Config::kClusterN * Config::kClusterSlices;

  FB_INLINE static uint32_t rank() { return blockIdx.x % kBlocks; }

  FB_INLINE bool next(const Problem& problem, Work& work) {
    const int32_t parts_at_once = Config::kGrouped ? 1 : problem.parts();
    if (!Config::kGrouped) part_ = problem.part(0, 0);
    while (index_ >= count(problem, parts_at_once)) {
      if (!Config::kGrouped || groups_seen_ == problem.parts()) return false;
      index_ -= count(problem, 1);
      part_ = problem.part(groups_seen_++, part_.end_row);
    }
    const TileIndex tile = tile_at(Config::Order::kValue, tiled(problem, parts_at_once), index_);
    index_ += gridDim.x / kBlocks;

    work.part = Config::kGrouped ? 0 : tile.slice / Config::kWorkspaceSlices;
    work.batch = Config::kGrouped ? part_.batch : problem.part(work.part, 0).batch;
    const int32_t m = tile.m * Config::kClusterM + rank() % Config::kClusterM;
    const int32_t n = tile.n * Config::kClusterN + rank() / Config::kClusterM % Config::kClusterN;
    work.first_m = part_.first_row + m * Config::kTileM;
    work.first_n = n * Config::kTileN;
    work.end_m = part_.end_row;
    work.slice = Config::kClusterSlices > 1 ? rank() : tile.slice % Config::kWorkspaceSlices;
    const int32_t steps = ceil_div(problem.k, Config::kTileK);
    const int32_t share = ceil_div(steps, Config::kClusterSlices * Config::kWorkspaceSlices);
    work.first_step = work.slice * share;
    work.end_step = lesser(work.first_step + share, steps);
    return true;
  }

 private:
  FB_INLINE GemmCoord tiled(const Problem& problem, int32_t parts) const {
    const uint32_t rows = part_.end_row - part_.first_row, columns = problem.n;
    return {ceil_div(rows, Config::kTileM * Config::kClusterM),
            ceil_div(columns, Config::kTileN * Config::kClusterN),
            parts * Config::kWorkspaceSlices};
  }

  FB_INLINE uint32_t count(const Problem& problem, int32_t parts) const {
    return static_cast<uint32_t>(tile_count(tiled(problem, parts)));
  }

  uint32_t index_ = blockIdx.x / kBlocks;
  int32_t groups_seen_ = 0;
  Part part_{};
};

// Where a slice's sum for D[m, n] waits for the kernel of reduce.cuh.
FB_INLINE int64_t workspace_index(const Problem& problem, int32_t slice, int32_t part, int32_t m,
                                  int32_t n) {
  const int64_t planes = problem.group_ends ? 1 : problem.parts();
  return ((slice * planes + part) * problem.m + m) * problem.n + n;
}

}  // namespace fewbits::gemm
