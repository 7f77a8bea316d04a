// These kernels choose levels of any shape, one pass after another, with a thread for each block.
// quant/cuda/levels.cpp writes their Config.
#pragma once

#include "quant/cuda/level_arguments.h"
#include "quant/cuda/scales.cuh"
#include "quant/level_search.h"

namespace fewbits::quant::cuda {

FB_INLINE int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

template <class Config>
FB_INLINE const Level& level_in(int chain, int index) {
  return chain == kScales ? Config::nesting().scales[index] : Config::nesting().biases[index];
}

// Every thread works it out, and the first stores it.
template <class Config>
FB_INLINE float global_scale(const LevelArguments& arguments) {
  const Nesting& nesting = Config::nesting();
  const Operands& operands = arguments.operands;
  if (!nesting.has_global) return 1;
  if (Config::kOperation == Operation::kDequantize) return *operands.global;
  const float global =
      operands.given_global.is_present
          ? accept_global(operands.given_global.at(0))
          : derive_global(nesting.global_target, range_from(arguments.tensor_keys).highest);
  if (Config::kOperation == Operation::kQuantize && thread_index() == 0) {
    store_global(nesting.scales[0].format.bits, operands, global);
  }
  return global;
}

// Every kTeam-th thread has the next kWidth bits of a stream of that many bytes. Neighbours join
// theirs into whole bytes, so no byte is written twice. Every lane of the warp must call it.
template <int kWidth, int kTeam = 1>
FB_INLINE void store_fields(uint8_t* stream, int64_t bytes, uint32_t field) {
  constexpr int kJoined = 8 / lesser(kWidth & -kWidth, 8), kBytes = kJoined * kWidth / 8;
  static_assert(kWidth <= 32 && kJoined * kTeam <= 32, "the fields of a byte lie in one warp");
  Words<kBytes> joined;
  joined.insert(0, kWidth, field);
  FB_UNROLL
  for (int i = 1; i < kJoined; ++i)
    joined.insert(i, kWidth, __shfl_xor_sync(~0u, field, i * kTeam));
  const int64_t first = thread_index() / (kJoined * kTeam) * kBytes;
  if (threadIdx.x % (kJoined * kTeam) != 0 || first >= bytes) return;
  joined.template store_some<uint8_t>(stream + first, lesser<int64_t>(bytes - first, kBytes));
}

template <class Config, int kChain, int kIndex>
FB_INLINE void store_level(const LevelArguments& arguments, int32_t code) {
  if constexpr (Config::kOperation == Operation::kQuantize) {
    constexpr int kBits = Config::kLevelBits[kChain][kIndex];
    const LevelBuffer& level = arguments.levels[kChain][kIndex];
    const int64_t blocks = level.blocking.blocks();
    store_fields<kBits>(level.codes, packed_bytes(blocks, kBits),
                        thread_index() < blocks ? code : 0);
  }
}

// Returns the product of the levels above one block of a level.
template <class Config, int kChain, int kIndex>
FB_INLINE float product_above(const LevelArguments& arguments, int64_t block, float global) {
  if constexpr (kIndex + 1 >= Config::kLevels[kChain]) {
    return kChain == kScales ? global : 1;
  } else {
    const Blocking grid = over(arguments.levels[kChain][kIndex].blocking,
                               arguments.levels[kChain][kIndex + 1].blocking);
    int64_t parent = 0, inside = 1;
    FB_UNROLL
    for (int axis = 2; axis >= 0; --axis) {
      parent += block % grid.sizes[axis] / grid.block[axis] * inside;
      block /= grid.sizes[axis], inside *= grid.grid[axis];
    }
    return arguments.products[kChain][kIndex + 1][parent];
  }
}

// The functions that read elements take their type from here, where it is a constant.
template <class Config>
FB_INLINE Operands typed_operands(const Arguments& arguments) {
  Operands operands = arguments.operands;
  operands.input_type = Config::kInput;
  return operands;
}

template <class Config>
FB_INLINE void sum_runs(const LevelArguments& arguments) {
  const int64_t index = thread_index(), block = index / arguments.runs,
                run = index % arguments.runs;
  if (block >= arguments.blocks) return;
  const Operands operands = typed_operands<Config>(arguments);
  const float sum = arguments.summed ? sum_of_run(arguments.summed + block * arguments.terms,
                                                  arguments.terms, run)
                                     : sum_of_magnitudes(operands, arguments.unit, block, run);
  const bool is_last = arguments.runs == 1;
  arguments.sums[index] = is_last ? mean_of(operands.blocking, arguments.unit, block, sum) : sum;
}

template <class Config>
FB_INLINE Ideal<float> ideal_of(const Arguments& arguments, int64_t block, Range<float> range) {
  const Nesting& nesting = Config::nesting();
  Ideal<float> ideal = fit_range(nesting, Config::own_element(), range);
  if (!is_finite(ideal.reach)) return ideal;
  if (nesting.tries > 0) {
    return search_ideal<float>(nesting, Config::own_element(), typed_operands<Config>(arguments),
                               block, range, ideal);
  }
  if (nesting.fit == Fit::kSignedLargest && range.highest == -range.lowest && range.highest > 0) {
    ideal.reach = settle_tie(nesting, typed_operands<Config>(arguments), block, range.highest);
  }
  return ideal;
}

template <class Config>
FB_INLINE void fit_blocks(const LevelArguments& arguments) {
  const int64_t block = thread_index();
  if (block >= arguments.blocks) return;
  const Ideal<float> ideal =
      ideal_of<Config>(arguments, block, range_from(arguments.block_keys + 2 * block));
  arguments.ideal.reach[block] = ideal.reach;
  if (Config::kLevels[kBiases] > 0) arguments.ideal.bias[block] = ideal.bias;
}

// The keys are those of this level's blocks, measured on the finest blocks' ideals.
template <class Config>
FB_INLINE void choose_upper(const LevelArguments& arguments) {
  constexpr int kChain = Config::kChain, kIndex = Config::kIndex;
  const int64_t blocks = arguments.levels[kChain][kIndex].blocking.blocks();
  const int64_t block = lesser(thread_index(), blocks - 1);
  const float above =
      product_above<Config, kChain, kIndex>(arguments, block, global_scale<Config>(arguments));
  const Chosen<float> chosen =
      choose_level(Config::nesting(), level_in<Config>(kChain, kIndex), Config::own_element(), true,
                   range_from(arguments.block_keys + 2 * block).highest, above);
  if (thread_index() < blocks) arguments.products[kChain][kIndex][block] = chosen.product;
  store_level<Config, kChain, kIndex>(arguments, chosen.code);
}

template <class Config>
FB_INLINE void choose_finest(const LevelArguments& arguments) {
  constexpr bool kHasBias = Config::kLevels[kBiases] > 0;
  const Nesting& nesting = Config::nesting();
  const Codec& element = Config::own_element();
  const int64_t block = lesser(thread_index(), arguments.blocks - 1);
  const bool exists = thread_index() < arguments.blocks;
  const Range<float> range =
      arguments.block_keys ? range_from(arguments.block_keys + 2 * block) : Range<float>{};
  const Ideal<float> ideal{arguments.ideal.reach[block],
                           kHasBias ? arguments.ideal.bias[block] : 0};
  const Ideal<float> above{
      product_above<Config, kScales, 0>(arguments, block, global_scale<Config>(arguments)),
      product_above<Config, kBiases, 0>(arguments, block, 1)};

  Chosen<float> scale =
      choose_level(nesting, nesting.scales[0], element, false, ideal.reach, above.reach);
  Chosen<float> bias{};
  if (kHasBias)
    bias = choose_level(nesting, nesting.biases[0], element, false, ideal.bias, above.bias);
  if (nesting.moves > 0 && scale.product == scale.product && bias.product == bias.product) {
    const FinestCodes best =
        search_codes<float>(nesting, element, typed_operands<Config>(arguments), block, range,
                            ideal, above, {scale.code, bias.code});
    scale = {best.scale, under(above.reach, level_value<float>(nesting.scales[0], best.scale))};
    if (kHasBias)
      bias = {best.bias, under(above.bias, level_value<float>(nesting.biases[0], best.bias))};
  }
  BlockFactors<float> found{scale.product, bias.product};
  if (nesting.has_zero_point) found.zero = derive_zero(element, range, found.scale);
  set_reciprocal(nesting, ideal, found);

  if (exists) {
    const BlockFactors<float*>& factors = arguments.factors;
    factors.scale[block] = found.scale;
    if (kHasBias) factors.bias[block] = found.bias;
    if (nesting.has_zero_point) factors.zero[block] = found.zero;
    if (nesting.division != Division::kExact) {
      factors.shift[block] = found.shift, factors.inverse[block] = found.inverse;
    }
  }
  store_level<Config, kScales, 0>(arguments, scale.code);
  if constexpr (kHasBias) store_level<Config, kBiases, 0>(arguments, bias.code);
  if (nesting.has_zero_point && Config::kOperation == Operation::kQuantize) {
    store_fields<Config::kBits>(arguments.operands.zero_points,
                                zero_point_bytes(element, arguments.operands),
                                exists ? integer::code_of(element, found.zero) : 0);
  }
}

}  // namespace fewbits::quant::cuda
