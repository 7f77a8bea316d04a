// This file keeps the ranges and scales of blocks in global memory. Its two kernels compute them
// when the converting kernel cannot do that itself.
//
// Every kernel is a template over a Config of constants that quant/cuda/run.cpp writes.
#pragma once

#include "quant/cuda/span.cuh"
#include "quant/search.h"

namespace fewbits::quant::cuda {

// Reduces among adjacent lanes, whose count is a power of two. Every lane of the warp must call it.
FB_INLINE Range<float> reduce_lanes(Range<float> range, int lanes, bool has_lowest) {
  FB_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) break;
    const float lowest = has_lowest ? __shfl_xor_sync(~0u, range.lowest, distance) : range.lowest;
    range = merge(range, {lowest, __shfl_xor_sync(~0u, range.highest, distance)});
  }
  return range;
}

FB_INLINE void raise_keys(uint32_t* keys, Range<float> range, bool has_lowest) {
  const float highest = range.highest != range.highest ? not_a_number<float>() : range.highest;
  atomicMax(keys, ordered_key(highest) ^ 0x80000000u);
  if (has_lowest) atomicMax(keys + 1, ~ordered_key(range.lowest) ^ 0x80000000u);
}

FB_INLINE Range<float> range_from(const uint32_t* keys) {
  return {from_ordered_key<float>(~(keys[1] ^ 0x80000000u)),
          from_ordered_key<float>(keys[0] ^ 0x80000000u)};
}

// Every thread works it out, and the first stores it.
template <class Config>
FB_INLINE float choose_global(const Arguments& arguments) {
  const Scaling scaling = Config::scaling();
  if (!scaling.has_global) return 1;
  const Given& given = arguments.operands.given_global;
  const float global = given.is_present ? accept_global(given.at(0))
                                        : derive_global(scaling.global_target,
                                                        range_from(arguments.tensor_keys).highest);
  if (Config::kStoresScales && blockIdx.x == 0 && threadIdx.x == 0) {
    store_global(scaling.format.bits, arguments.operands, global);
  }
  return global;
}

template <class Config>
using ScaleCode =
    typename Choose<Config::kScaleBits == 8, uint8_t,
                    typename Choose<Config::kScaleBits == 16, uint16_t, uint32_t>::Type>::Type;

template <class Config>
FB_INLINE void store_scale(const Operands& operands, uint64_t block, float scale) {
  reinterpret_cast<ScaleCode<Config>*>(operands.scales)[block] =
      scale_code(Config::scaling(), scale);
}

template <class Config>
FB_INLINE void store_affine(const Operands& operands, uint64_t block, Affine<float> stored) {
  store_scale<Config>(operands, block, stored.scale);
  if (Config::scaling().zero_point != ZeroPoint::kNone) {
    store_zero(Config::element(), operands, Config::kFloatZeros, block, stored.zero);
  }
}

template <class Config>
FB_INLINE Affine<float> load_affine(const Operands& operands, uint64_t block) {
  const Scaling scaling = Config::scaling();
  const auto code = reinterpret_cast<const ScaleCode<Config>*>(operands.scales)[block];
  Affine<float> affine{scale_value<float>(scaling, code), 0};
  if (scaling.has_global) affine.scale = full_scale(scaling, *operands.global, affine.scale);
  if (scaling.zero_point != ZeroPoint::kNone) {
    affine.zero = load_zero(Config::element(), operands, Config::kFloatZeros, block);
  }
  return affine;
}

// These are the elements of a block that lies in one plane.
template <class Index>
struct Tile {
  Index first, rows, columns, pitch;
};

template <class Config, class Index>
FB_INLINE Tile<Index> tile_of(const Arguments& arguments, Index block) {
  const Index width = arguments.block[2].value, pitch = arguments.sizes[2].value;
  if (Config::kLookup == Lookup::kByRun) return {block * width, 1, width, pitch};
  const Index height = arguments.block[1].value, all_rows = arguments.sizes[1].value;
  Index plane = block;
  const Index column = arguments.grid[2].take_remainder(plane) * width;
  const Index row = arguments.grid[1].take_remainder(plane) * height;
  return {(plane * all_rows + row) * pitch + column, lesser(height, all_rows - row),
          lesser(width, pitch - column), pitch};
}

// A team of threads reduces one piece of a block, and folds the result into the block's keys.
template <class Config>
FB_INLINE void measure(const Arguments& arguments) {
  constexpr int kLength = Config::kIsVector ? 8 : 1;
  const Operands& operands = arguments.operands;
  const Pieces& pieces = arguments.pieces;
  // It starts from the end, so that the next kernel finds the start of the tensor in L2.
  const uint64_t thread = uint64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x;
  const int lane = threadIdx.x & (pieces.team - 1);
  const uint64_t piece = thread >> (__ffs(pieces.team) - 1);

  // Neighbouring teams take neighbouring columns, so that narrow blocks are read in whole lines.
  auto rest = static_cast<typename Config::Index>(piece);
  int64_t start[3], end[3], block = 0, blocks_inside = 1;
  bool is_empty = piece >= pieces.count;
  FB_UNROLL
  for (int axis = 2; axis >= 0; --axis) {
    const int64_t part = pieces.per_block[axis].take_remainder(rest);
    const int64_t place = arguments.grid[axis].take_remainder(rest);
    const int64_t extent = operands.blocking.block[axis];
    start[axis] = place * extent + part * pieces.extent[axis];
    end[axis] = lesser(lesser(start[axis] + pieces.extent[axis], (place + 1) * extent),
                       operands.blocking.sizes[axis]);
    is_empty |= start[axis] >= end[axis];
    block += place * blocks_inside;
    blocks_inside *= operands.blocking.grid[axis];
  }

  Range<float> range{infinity<float>(), -infinity<float>()};
  const auto fold = [&](int64_t index) {
    if constexpr (Config::kIsVector) {
      Span<Config::kInput, 8> span;
      span.read(operands.input, index, true);
      range = merge(range, span.range(Config::kHasLowest));
    } else {
      const float x = load_float<float>(Config::kInput, operands.input, index);
      range = merge(range, {x, Config::kHasLowest ? x : magnitude(x)});
    }
  };
  const int64_t* sizes = operands.blocking.sizes;
  const int rows = end[1] - start[1], columns = end[2] - start[2];
  for (int64_t plane = start[0]; plane < end[0] && !is_empty; ++plane) {
    const int64_t first = (plane * sizes[1] + start[1]) * sizes[2] + start[2];
    if (columns <= pieces.team * kLength) {
#pragma unroll 8
      for (int row = 0; row < (lane * kLength < columns ? rows : 0); ++row) {
        fold(first + row * sizes[2] + lane * kLength);
      }
    } else {
      for (int row = 0; row < rows; ++row) {
#pragma unroll 4
        for (int column = lane * kLength; column < columns; column += pieces.team * kLength) {
          fold(first + row * sizes[2] + column);
        }
      }
    }
  }
  range = reduce_lanes(range, pieces.team, Config::kHasLowest);
  if (lane == 0 && !is_empty) {
    raise_keys(arguments.block_keys + 2 * block, range, Config::kHasLowest);
  }
}

template <class Config>
FB_INLINE void finish_min_max(const Arguments& arguments) {
  store_range(Config::kInput, arguments.operands.output, range_from(arguments.block_keys));
}

// There is one thread for each block, or under the mse rule one for each of its candidates.
// search.cuh is quicker for the formats and blocks that it takes.
template <class Config>
FB_INLINE void choose_scales(const Arguments& arguments) {
  constexpr int kTeam = Config::kSearches ? kCandidates : 1;
  const Operands& operands = arguments.operands;
  const Scaling scaling = Config::scaling();
  const Codec element = Config::element();
  const float global = choose_global<Config>(arguments);
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t block = lesser<int64_t>(thread / kTeam, arguments.blocks - 1);

  const Range<float> range =
      arguments.block_keys ? range_from(arguments.block_keys + 2 * block) : Range<float>{};
  const Affine<float> given{operands.given_scale.at(block), operands.given_zero.at(block)};
  Affine<float> chosen = choose_affine(scaling, element, operands, range, given, global);
  if constexpr (Config::kSearches) {
    using Work = typename Choose<Config::kNeedsDouble, double, float>::Type;
    const Candidate<float> tried =
        try_candidate<Work>(scaling, element, operands, box_of(operands.blocking, block), range,
                            chosen, global, candidate_factor(thread % kTeam));
    int best = 0;
    float least = __shfl_sync(~0u, tried.error, 0, kTeam);
    for (int candidate = 1; candidate < kTeam; ++candidate) {
      const float error = __shfl_sync(~0u, tried.error, candidate, kTeam);
      if (error < least) least = error, best = candidate;
    }
    const Affine<float> winner{__shfl_sync(~0u, tried.stored.scale, best, kTeam),
                               __shfl_sync(~0u, tried.stored.zero, best, kTeam)};
    if (chosen.scale == chosen.scale) chosen = winner;
  }
  if (thread == block * kTeam) store_affine<Config>(operands, block, chosen);
}

}  // namespace fewbits::quant::cuda
