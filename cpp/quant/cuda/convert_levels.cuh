// These two kernels convert elements under levels. Memory bounds the first, and arithmetic the
// second.
//
//   convert_levels  any operation and blocking, with the levels already chosen
//   convert_runs    rotates, chooses the levels and converts in one pass, where a warp holds the
//   runs
#pragma once

#include "quant/cuda/convert.cuh"
#include "quant/cuda/level_passes.cuh"
#include "quant/cuda/rotation.cuh"

namespace fewbits::quant::cuda {

// Takes what to_element made of a span. It stores their codes, or else replaces them by the values
// that those would decode to.
template <class Config, int kSpan, class FactorsOf>
FB_INLINE void round_span(const Operands& operands, Place place, FactorsOf factors_of,
                          float largest, float (&x)[kSpan]) {
  const Codec& element = Config::element();
  Words<2 * kSpan> first, second;
  if constexpr (Config::kIsStochastic) {
    first = draw_bits<Config, kSpan>(operands, place.element, Draw::kFirst);
    second = draw_bits<Config, kSpan>(operands, place.element, Draw::kSecond);
  }
  Words<kSpan * Config::kBits / 8> codes;
  Words<kSpan> clamped;
  FB_UNROLL
  for (int i = 0; i < kSpan; ++i) {
    const float t = x[i];
    const float threshold = Config::kIsStochastic
                                ? stochastic_threshold<float>(
                                      first.field(i, 16), second.field(i, 16), element.random_bits)
                                : t;
    if constexpr (Config::kOperation == Operation::kQuantize) {
      codes.insert(i, Config::kBits, i < place.count ? encode_number(element, t, threshold) : 0);
    } else {
      clamped.insert(i, 8, is_out_of_range(element, round_to_grid(element, t, threshold)));
      const float value = round_to_format(element, t, threshold);
      x[i] = from_element(Config::nesting(), value, factors_of(i), largest);
    }
  }
  if (place.count == 0) return;
  if constexpr (Config::kOperation == Operation::kQuantize) {
    uint8_t* to = operands.codes + place.code_byte;
    if (place.is_vector) return codes.store(to);
    codes.template store_some<uint8_t>(to, packed_bytes(place.count, Config::kBits));
  } else if constexpr (Config::kHasMask) {
    clamped.template store_some<uint8_t>(operands.mask + place.element, place.count);
  }
}

template <class Config, int kSpan>
FB_INLINE void write_span(const Operands& operands, Place place, const float (&values)[kSpan]) {
  Span<Config::kOutput, kSpan> y;
  y.assign(values);
  if (place.count > 0) y.write(operands.output, place.element, place.is_vector, place.count);
}

template <class Config, int kChain, int kIndex, class Index>
FB_INLINE Index block_in_level(const LevelArguments& arguments, Index element) {
  constexpr Index kRun = Config::kRuns[kChain][kIndex];
  if constexpr (kRun > 0) {
    return element / kRun;
  } else {
    const Divisor* extents = arguments.extents[kChain][kIndex];
    const int64_t* grid = arguments.levels[kChain][kIndex].blocking.grid;
    const Index column = extents[2].quotient(arguments.sizes[2].take_remainder(element));
    const Index row = extents[1].quotient(arguments.sizes[1].take_remainder(element));
    return (extents[0].quotient(element) * Index(grid[1]) + row) * Index(grid[2]) + column;
  }
}

// Returns the product of a chain's stored levels at one element, from level kIndex up.
template <class Config, int kChain, int kIndex = 0, class Index>
FB_INLINE float load_product(const LevelArguments& arguments, Index element, float top) {
  if constexpr (kIndex == Config::kLevels[kChain]) {
    return top;
  } else {
    constexpr int kBits = Config::kLevelBits[kChain][kIndex];
    const uint32_t code =
        read_code(arguments.levels[kChain][kIndex].codes,
                  block_in_level<Config, kChain, kIndex>(arguments, element), kBits);
    return under(load_product<Config, kChain, kIndex + 1>(arguments, element, top),
                 level_value<float>(level_in<Config>(kChain, kIndex), code));
  }
}

template <class Config, class Index>
FB_INLINE BlockFactors<float> load_factors(const LevelArguments& arguments, Index element) {
  const Nesting& nesting = Config::nesting();
  const Index block = block_in_level<Config, kScales, 0>(arguments, element);
  BlockFactors<float> found{};
  if constexpr (Config::kOperation == Operation::kDequantize) {
    found.scale =
        load_product<Config, kScales>(arguments, element, global_scale<Config>(arguments));
    found.bias = load_product<Config, kBiases>(arguments, element, 1);
    if (nesting.has_zero_point) {
      found.zero = load_zero(Config::element(), arguments.operands, Config::kFloatZeros, block);
    }
  } else {
    const BlockFactors<float*>& factors = arguments.factors;
    found.scale = factors.scale[block];
    if (nesting.bias_count > 0) found.bias = factors.bias[block];
    if (nesting.has_zero_point) found.zero = factors.zero[block];
    if (nesting.division != Division::kExact) {
      found.shift = factors.shift[block], found.inverse = factors.inverse[block];
    }
  }
  return found;
}

// A thread takes 8 elements, of which each Config::kShared lie in one block.
template <class Config>
FB_INLINE void convert_levels(const LevelArguments& arguments) {
  using Index = typename Config::Index;
  const Operands& operands = arguments.operands;
  const Place place = place_of_group<Config>(arguments, Index(thread_index()));
  if (place.count == 0) return;
  BlockFactors<float> factors[8 / Config::kShared];
  FB_UNROLL
  for (int i = 0; i < 8; i += Config::kShared) {
    const Index element = Index(place.element) + (i < place.count ? i : 0);
    factors[i / Config::kShared] = load_factors<Config>(arguments, element);
  }
  const auto factors_of = [&](int i) { return factors[i / Config::kShared]; };
  const float largest = largest_float(Config::kOutput);
  float x[8];
  if constexpr (Config::kOperation == Operation::kDequantize) {
    Words<Config::kBits> codes;
    const uint8_t* from = operands.codes + place.code_byte;
    if (place.is_vector) codes.load(from);
    if (!place.is_vector)
      codes.template load_some<uint8_t>(from, packed_bytes(place.count, Config::kBits));
    FB_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float value = decode<float>(Config::element(), codes.field(i, Config::kBits));
      x[i] = from_element(Config::nesting(), value, factors_of(i), largest);
    }
  } else {
    Span<Config::kInput, 8> input;
    input.read(operands.input, place.element, place.is_vector, place.count);
    FB_UNROLL
    for (int i = 0; i < 8; ++i)
      x[i] = to_element<float>(Config::nesting(), input[i], factors_of(i));
    round_span<Config>(operands, place, factors_of, largest, x);
  }
  if constexpr (Config::kOperation != Operation::kQuantize) write_span<Config>(operands, place, x);
}

// Chooses and stores a chain's levels from kIndex down. Each array has an entry for each finest
// block of the thread's span, and `products` starts as that of the levels above.
template <class Config, int kChain, int kIndex, int kBlocks>
FB_INLINE void choose_runs(const LevelArguments& arguments, bool exists,
                           const float (&ideals)[kBlocks], float (&products)[kBlocks]) {
  if constexpr (kIndex >= 0) {
    constexpr int kRun = Config::kRuns[kChain][kIndex], kBits = Config::kLevelBits[kChain][kIndex];
    constexpr int kOwn = ceil_div(Config::kSpan, kRun), kTeam = ceil_div(kRun, Config::kSpan);
    uint32_t codes = 0;
    FB_UNROLL
    for (int own = 0; own < kOwn; ++own) {
      const int first = own * (kBlocks / kOwn), end = first + kBlocks / kOwn;
      float reach = ideals[first];
      if constexpr (kIndex > 0) {
        Range<float> range{0, magnitude(reach)};
        FB_UNROLL
        for (int i = first + 1; i < end; ++i) range = merge(range, {0, magnitude(ideals[i])});
        reach = reduce_lanes(range, kTeam, false).highest;
      }
      const Chosen<float> chosen =
          choose_level(Config::nesting(), level_in<Config>(kChain, kIndex), Config::own_element(),
                       kIndex > 0, reach, products[first]);
      codes |= static_cast<uint32_t>(chosen.code) << own * kBits;
      FB_UNROLL
      for (int i = first; i < end; ++i) products[i] = chosen.product;
    }
    if constexpr (Config::kOperation == Operation::kQuantize) {
      store_fields<kOwn * kBits, kTeam>(arguments.levels[kChain][kIndex].codes,
                                        packed_bytes(arguments.elements / kRun, kBits),
                                        exists ? codes : 0);
    }
    choose_runs<Config, kChain, kIndex - 1>(arguments, exists, ideals, products);
  }
}

// Does what to_element does, for the kLength elements of one block.
template <class Config, int kLength>
FB_INLINE void to_elements(const BlockFactors<float>& factors, Range<float> range, float* x) {
  const Nesting& nesting = Config::nesting();
  const bool shares_division = Config::kIgnoresTinyQuotients && kLength >= 4 &&
                               nesting.division == Division::kExact && nesting.bias_count == 0;
  const float largest =
      nesting.needs_lowest() ? Lanes<float>::at_least(range.highest, -range.lowest) : range.highest;
  if (shares_division && SharedDivisor::suits(factors.scale, largest)) {
    const SharedDivisor divisor(factors.scale);
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      x[i] = divisor.quotient(x[i]);
      if (nesting.has_zero_point) x[i] += factors.zero;
    }
  } else {
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) x[i] = to_element(nesting, x[i], factors);
  }
}

// Every level's blocks are equal runs, whose lengths are powers of two. A thread takes one span.
template <class Config>
FB_INLINE void convert_runs(const LevelArguments& arguments) {
  constexpr int kSpan = Config::kSpan, kRun = Config::kRuns[kScales][0];
  constexpr int kLength = lesser(kRun, kSpan), kBlocks = kSpan / kLength, kTeam = kRun / kLength;
  const Nesting& nesting = Config::nesting();
  const Operands& operands = arguments.operands;
  const uint64_t first = thread_index() * kSpan;
  const bool exists = first < arguments.elements;
  const Place place{first, first / 8 * Config::kBits, exists ? kSpan : 0, true};

  Span<Config::kInput, kSpan> input;
  if (exists) input.read(operands.input, first, true);
  constexpr bool kNegatesPairs = Config::kRotation >= kSpan && input.kElementBytes == 2;
  if constexpr (kNegatesPairs)
    negate_pairs<Config::kRotation>(arguments.rotation, first, input.words);
  float x[kSpan];
  FB_UNROLL
  for (int i = 0; i < kSpan; ++i) x[i] = input[i];
  const auto run_of = [](int) { return Config::kRotation; };
  if constexpr (Config::kRotation > 0) {
    rotate_span<Config::kRotation, false, kNegatesPairs>(arguments.rotation, first, run_of, x);
  }

  Range<float> ranges[kBlocks];
  float reaches[kBlocks], offsets[kBlocks], scales[kBlocks], biases[kBlocks];
  const float global = global_scale<Config>(arguments);
  FB_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    const auto range_of = [&](float value) {
      return Range<float>{value, nesting.needs_lowest() ? value : magnitude(value)};
    };
    Range<float> range = range_of(x[block * kLength]);
    FB_UNROLL
    for (int i = 1; i < kLength; ++i) range = merge(range, range_of(x[block * kLength + i]));
    ranges[block] = reduce_lanes(range, kTeam, nesting.needs_lowest());
    const Ideal<float> ideal = ideal_of<Config>(arguments, first / kRun + block, ranges[block]);
    reaches[block] = ideal.reach, offsets[block] = ideal.bias;
    scales[block] = global, biases[block] = nesting.bias_count > 0;
  }
  choose_runs<Config, kScales, Config::kLevels[kScales] - 1>(arguments, exists, reaches, scales);
  choose_runs<Config, kBiases, Config::kLevels[kBiases] - 1>(arguments, exists, offsets, biases);

  BlockFactors<float> factors[kBlocks];
  uint32_t zero_codes = 0;
  FB_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    BlockFactors<float>& found = factors[block] = {scales[block], biases[block]};
    set_reciprocal(nesting, {reaches[block], offsets[block]}, found);
    if constexpr (Config::kHasZeroPoint) {
      found.zero = derive_zero(Config::element(), ranges[block], found.scale);
      zero_codes |= integer::code_of(Config::element(), found.zero) << block * Config::kBits;
    }
    to_elements<Config, kLength>(found, ranges[block], x + block * kLength);
  }
  if constexpr (Config::kHasZeroPoint && Config::kOperation == Operation::kQuantize) {
    store_fields<kBlocks * Config::kBits, kTeam>(operands.zero_points,
                                                 zero_point_bytes(Config::element(), operands),
                                                 exists ? zero_codes : 0);
  }

  const float largest =
      largest_float(Config::kRotation > 0 ? FloatType::kFloat32 : Config::kOutput);
  round_span<Config>(operands, place, [&](int i) { return factors[i / kLength]; }, largest, x);
  if constexpr (Config::kOperation == Operation::kFakeQuantize) {
    if constexpr (Config::kRotation > 0) {
      rotate_span<Config::kRotation, true>(arguments.rotation, first, run_of, x);
      keep_finite_in(Config::kOutput, x);
    }
    write_span<Config>(operands, place, x);
  }
}

}  // namespace fewbits::quant::cuda
