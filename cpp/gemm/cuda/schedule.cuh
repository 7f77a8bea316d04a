// What every kernel starts from: its formats as constants, and the tiles that its block computes.
//
// Each kernel is a template over a Config, which python/fewbits/gemm/_gpu/ writes. A Config has
//
//   constants and types   each declared and described in constants.py
//   SharedMemory          with the structs within it, declared in shared_memory.py
//   Extras                the problem's inputs, further results and siblings, if it has any
//   pin()                 which overwrites the formats of both with constants (source.py)
//   wgmma() or mma()      the tensor-core instruction, if any (tensor_cores/instructions.py)
#pragma once

#include "gemm/cuda/phases.cuh"
#include "gemm/cuda/ptx.cuh"
#include "gemm/epilogue.h"
#include "gemm/swizzle.h"

namespace fewbits::gemm {

// This stands in for the struct that python/fewbits/_expressions/source.py writes.
struct NoExpression {
  static constexpr int kArguments = 1, kResults = 1;

  template <class F, int kCount>
  static FB_INLINE void evaluate(const F (&in)[1][kCount], F (&out)[1][kCount]) {
    FB_EACH_ELEMENT out[0][i] = in[0][i];
  }
};

// Returns the formats alone. Code that is unrolled many times branches on these, and not on the
// pinned problem. The compiler then drops the other branches as it inlines, ten times as fast.
template <class Config>
FB_INLINE constexpr Problem formats_of() {
  Problem formats = Config::pin(Problem{});
  formats.beta = {1, 0};
  return formats;
}

template <class Config>
__device__ constexpr Problem kFormats = formats_of<Config>();
template <class Config>
__device__ constexpr typename Config::Extras kExtraFormats = Config::pin(typename Config::Extras{});

template <class Config, int kIndex>
FB_INLINE constexpr const Result& format_of_result() {
  if constexpr (kIndex == 0) {
    return kFormats<Config>.d;
  } else {
    return kExtraFormats<Config>.results[kIndex - 1];
  }
}

// Tells write_result which of its branches to compile.
template <class Config>
struct NeedsOf {
  using Expression = typename Config::Expression;
  static constexpr Problem kProblem = formats_of<Config>();
  static constexpr int kArguments = Expression::kArguments, kResults = Expression::kResults;
  static constexpr bool kCodes = kProblem.d.values.element.codec != nullptr || kResults > 1;
  static constexpr bool kWhole = has_whole_result(kProblem);
  static constexpr bool kComplex = kProblem.d.values.element.is_complex;
  static constexpr bool kAddend = kProblem.c.values.element.storage != Storage::kAbsent;
  static constexpr bool kDouble = finishes_in_double(kProblem), kSingle = !kDouble;

  template <class Real>
  static FB_INLINE void evaluate(const Problem&, const Real (&arguments)[kArguments][1],
                                 Real (&results)[kResults][1]) {
    Expression::evaluate(arguments, results);
  }
};

template <class Config>
inline constexpr Gathered kGathered = formats_of<Config>().gather.operand;

template <class Config>
inline constexpr int kSiblings = formats_of<Config>().sibling_count;

// Returns sum + a b, for the kernels that use no tensor cores.
template <class Value, class Sum>
FB_INLINE Sum plus_product(Value a, Value b, Sum sum) {
  if constexpr (static_cast<Sum>(0.5) == 0) {
    return sum + static_cast<Sum>(a) * b;
  } else {
    return fma(a, b, sum);
  }
}

// Does what load_or does, but takes the matrix's format from `format`, its twin in kFormats.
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
  int32_t part;  // counted from the piece's first
  int32_t sibling;
  int32_t first_m, first_n;
  int32_t end_m;  // of the group or the matrix
  int32_t slice;
  int32_t phase;  // With phases, the rows and the steps are those of this one (phases.cuh).
  int32_t first_step, end_step;  // A tile along K takes Config::kStepsPerTile of these.
  Depth depth;                   // Only groups along K set it. Their steps hold other terms too.
  // Under stream-K, this many blocks have the tile's other steps. It is -1 if a later one has any.
  int32_t earlier_blocks;
};

// A short kernel calls this before it touches global memory. The next one may then set itself up.
template <class Config>
FB_INLINE void start_after_previous_kernel() {
  if constexpr (Config::kProgrammaticLaunch) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }
}

// Says where the slices of K meet. Their count is the piece's, so one kernel serves every count.
enum class Slicing { kNone, kInCluster, kInWorkspace };

// Walks one block's share of the steps of the tiles from `first_tile` on. It goes from its last
// tile to its first, so the sums that the next block needs are the first to be ready.
class StreamShare {
 public:
  uint32_t first_tile = 0;

  FB_INLINE void start(uint32_t tiles, uint32_t steps, uint32_t block, uint32_t blocks) {
    first_tile = (greater(tiles / blocks, 1u) - 1) * blocks;
    const uint32_t all = (tiles - first_tile) * steps;
    each_ = ceil_div(all, blocks);
    end_ = lesser((block + 1) * each_, all);
  }

  FB_INLINE bool is_done(uint32_t block) const { return end_ <= block * each_; }
  FB_INLINE uint32_t tile(uint32_t steps) const { return first_tile + (end_ - 1) / steps; }

  // Cuts `work`, which is all of that tile, down to this block's steps, and moves on.
  FB_INLINE void take(uint32_t tile, uint32_t block, Work& work) {
    const uint32_t steps = work.end_step, first = (tile - first_tile) * steps;
    work.first_step = greater(block * each_, first) - first, work.end_step = end_ - first;
    end_ = first + work.first_step;
#pragma unroll 1
    for (int32_t before = work.first_step; before > 0; before -= each_) ++work.earlier_blocks;
    if (work.end_step < steps) work.earlier_blocks = -1;
  }

 private:
  uint32_t each_ = 0, end_ = 0;
};

// Lists a block's tiles of the piece, in the order of the plan's swizzle. Every role in a block,
// and every block of a cluster, walks the same list.
//
// A cluster's blocks either share operands, as kClusterM x kClusterN neighbouring tiles, or share
// one tile as its slices. Slices that meet in a workspace count as tiles.
//
// Under stream-K, the last full wave and what is left after it are not dealt out as tiles. Their
// steps lie end to end, and each block takes an equal share of those (StreamShare).
//
// The tiles of siblings lie side by side along N, unless an expression combines their products.
// Each tile is then listed once for each sibling, in turn.
template <class Config>
class Schedule {
 public:
  // If it does, it may not be used before the previous kernel has ended.
  static constexpr bool kReadsMemory = Config::kGrouped || Config::kGroupedAlongK;

  FB_INLINE explicit Schedule(const Problem& problem) : index_(per_slice(problem, block())) {
    if (!is_streamed(problem)) return;
    const Piece& piece = problem.piece;
    group_ = {0, piece.first_m, piece.end_m};
    stream_.start(count(problem, piece.end_part - piece.first_part), steps(problem), block(),
                  gridDim.x / kSharingBlocks);
  }

  FB_INLINE static bool is_streamed(const Problem& problem) {
    return __builtin_expect(Config::kMayStream && problem.piece.is_streamed, false);
  }

  // Many blocks of a list's grid have no tile, and this spares them the kernel's set-up.
  FB_INLINE static bool is_past_the_tiles(const Problem& problem) {
    return blockIdx.x >= ceil_div(problem.m, Config::kTileM) * tiles_across(problem, problem.n);
  }

  FB_INLINE static uint32_t cluster_slices(const Problem& problem) {
    return Config::kSlicing == Slicing::kInCluster ? problem.piece.slices : 1;
  }
  FB_INLINE static uint32_t slice_in_cluster(const Problem& problem) {
    return blockIdx.x - per_slice(problem, blockIdx.x) * cluster_slices(problem);
  }
  FB_INLINE static uint32_t rank_m() { return blockIdx.x % Config::kClusterM; }
  FB_INLINE static uint32_t rank_n() { return blockIdx.x / Config::kClusterM % Config::kClusterN; }

  FB_INLINE bool next(const Problem& problem, Work& work) {
    if (Config::kProductsInTurn > 1 && turns_left_ > 0) return --turns_left_, ++work.sibling, true;
    turns_left_ = Config::kProductsInTurn - 1;
    const Piece& piece = problem.piece;
    const int32_t parts_at_once = Config::kGrouped ? 1 : piece.end_part - piece.first_part;
    if (!Config::kGrouped) group_ = {0, piece.first_m, piece.end_m};
    if constexpr (Config::kPhased) group_.end_row = Phases<Config>::rows(problem);
    const bool is_shared = is_streamed(problem) && index_ >= stream_.first_tile;
    if (is_shared && stream_.is_done(block())) return false;
    while (!is_shared && index_ >= count(problem, parts_at_once)) {
      if (!Config::kGrouped) return false;
      index_ -= count(problem, 1);
      group_ = problem.groups[groups_seen_++];
      if (static_cast<uint32_t>(group_.index) >= piece.end_part) return false;
      group_.first_row = greater(group_.first_row, piece.first_m);
      group_.end_row = greater(lesser(group_.end_row, piece.end_m), group_.first_row);
      if (group_.index < piece.first_part) group_.end_row = group_.first_row;
    }
    // A single row of tiles, as at small M, needs none of the swizzle's slow divisions.
    const GemmCoord all = tiled(problem, parts_at_once);
    const uint32_t index = is_shared ? stream_.tile(steps(problem)) : index_ / phases();
    work.phase = index_ % phases();
    TileIndex tile = all.m * all.k == 1 ? TileIndex{0, static_cast<int32_t>(index), 0}
                                        : tile_at(Config::Order::kValue, all, index);
    // A cluster of slices has one tile only, so it never uses the next index.
    index_ += gridDim.x / kSharingBlocks;

    work.sibling = 0;
    FB_UNROLL
    for (int sibling = 0; sibling + 1 < kSideBySide; ++sibling) {
      const int32_t across = tiles_across(problem, problem.siblings[sibling].n);
      if (work.sibling == sibling && tile.n >= across) tile.n -= across, ++work.sibling;
    }
    work.part = Config::kGrouped ? 0 : tile.slice / workspace_slices(problem);
    work.batch = Config::kGrouped ? BatchIndex{{0, 0, group_.index}}
                                  : problem.part(piece.first_part + work.part, 0).batch;
    work.first_m = group_.first_row + (tile.m * Config::kClusterM + rank_m()) * Config::kTileM;
    work.first_n = piece.first_n + (tile.n * Config::kClusterN + rank_n()) * tile_n(problem);
    work.end_m = group_.end_row;
    work.slice = slice_in_cluster(problem) + tile.slice % workspace_slices(problem);
    find_steps(problem, work);
    if constexpr (Config::kPhased) work.end_step = Phases<Config>(work.phase).steps(problem.gather);
    work.earlier_blocks = 0;
    if (is_shared) stream_.take(index, block(), work);
    return true;
  }

 private:
  static FB_INLINE uint32_t block() { return blockIdx.x / kSharingBlocks; }
  static FB_INLINE constexpr uint32_t phases() {
    if constexpr (Config::kPhased) return Phases<Config>::kCount;
    return 1;
  }
  static FB_INLINE uint32_t steps(const Problem& problem) {
    return ceil_div<uint32_t>(problem.k, Config::kTileK);
  }

  static FB_INLINE void find_steps(const Problem& problem, Work& work) {
    const Piece& piece = problem.piece;
    Depth depth{piece.first_k, piece.end_k};
    if constexpr (Config::kGroupedAlongK) {
      const Depth own = problem.depth_of(work.batch);
      depth.first = greater(own.first, piece.first_k);
      depth.end = greater(lesser(own.end, piece.end_k), depth.first);
    }
    const uint32_t first = static_cast<uint32_t>(depth.first) / Config::kTileK;
    const uint32_t tiles = ceil_div(depth.end, Config::kTileK) - first;
    const uint32_t share = per_slice(
        problem, ceil_div(tiles, workspace_slices(problem)) + cluster_slices(problem) - 1);
    work.first_step = (first + work.slice * share) * Config::kStepsPerTile;
    work.end_step = (first + lesser((work.slice + 1) * share, tiles)) * Config::kStepsPerTile;
    if constexpr (Config::kGroupedAlongK) {
      // A main loop needs a step, so a slice with no terms takes the piece's first.
      if (depth.first == depth.end || work.first_step >= work.end_step) {
        work.first_step = piece.first_k / Config::kTileK * Config::kStepsPerTile;
        work.end_step = work.first_step + (problem.k > 0);
        depth = {0, 0};
      }
      work.depth = depth;
    }
  }

  static constexpr int kSideBySide = Config::kProductsInTurn > 1 ? 0 : kSiblings<Config>;

  static constexpr int kSharingBlocks = Config::kClusterM * Config::kClusterN;

  // The branch spares a kernel that is not sliced a slow division for each tile.
  static FB_INLINE uint32_t per_slice(const Problem& problem, uint32_t count) {
    return cluster_slices(problem) == 1 ? count : count / cluster_slices(problem);
  }

  static FB_INLINE uint32_t workspace_slices(const Problem& problem) {
    return Config::kSlicing == Slicing::kInWorkspace ? problem.piece.slices : 1;
  }

  static FB_INLINE uint32_t tile_n(const Problem& problem) {
    return Config::kTileN * (Config::kStretches ? problem.piece.stretch : 1);
  }

  static FB_INLINE uint32_t tiles_across(const Problem& problem, uint32_t columns) {
    return ceil_div(columns, tile_n(problem) * Config::kClusterN);
  }

  FB_INLINE GemmCoord tiled(const Problem& problem, int32_t parts) const {
    const uint32_t rows = group_.end_row - group_.first_row;
    uint32_t across = tiles_across(problem, problem.piece.end_n - problem.piece.first_n);
    FB_UNROLL
    for (int i = 1; i < kSideBySide; ++i) across += tiles_across(problem, problem.siblings[i].n);
    return {ceil_div(rows, Config::kTileM * Config::kClusterM), across,
            parts * workspace_slices(problem)};
  }

  FB_INLINE uint32_t count(const Problem& problem, int32_t parts) const {
    return static_cast<uint32_t>(tile_count(tiled(problem, parts))) * phases();
  }

  uint32_t index_;
  int32_t groups_seen_ = 0, turns_left_ = 0;
  Group group_{};
  StreamShare stream_;
};

// Returns the problem that a tile belongs to.
template <class Config>
FB_INLINE decltype(auto) problem_of(const Problem& first, const Work& work) {
  if constexpr (kSiblings<Config> == 0) {
    return first;
  } else {
    const Sibling& own = first.siblings[work.sibling];
    Problem problem = first;
    Factor& b = problem.b;
    b.values.data = own.values, b.scales.data = own.scales, b.zero_points.data = own.zero_points;
    for (int i = 0; i < kUpperLevels; ++i) b.upper_scales[i].data = own.upper_scales[i];
    for (int i = 0; i < kBiasLevels; ++i) b.biases[i].data = own.biases[i];
    b.global_scale = own.global_scale;
    problem.bias.data = own.bias;
    if constexpr (Config::kProductsInTurn == 1) problem.n = own.n, problem.d = own.d;
    return Config::pin(problem);
  }
}

// Returns where a slice's sum for D[m, n] waits for the kernel of reduce.cuh. The workspace
// holds one piece, in rows of whole vectors of 4, and the columns of siblings lie side by side.
template <class Config>
FB_INLINE int64_t workspace_index(const Problem& problem, const Work& work, int32_t slice,
                                  int32_t m, int32_t n) {
  const Piece& piece = problem.piece;
  int64_t columns = kSiblings<Config> ? 0 : round_up(piece.end_n - piece.first_n, 4),
          column = n - piece.first_n;
  FB_UNROLL
  for (int i = 0; i < kSiblings<Config>; ++i) {
    columns += round_up(problem.siblings[i].n, 4);
    if (i < work.sibling) column += round_up(problem.siblings[i].n, 4);
  }
  const int64_t planes = problem.group_ends ? 1 : piece.end_part - piece.first_part;
  const int64_t rows = piece.end_m - piece.first_m;
  return ((slice * planes + work.part) * rows + m - piece.first_m) * columns + column;
}

}  // namespace fewbits::gemm
