// These are the two converting kernels. Both are bound by memory, so a thread starts all its loads,
// up to 16 bytes wide, before it uses the first, and nothing passes through shared memory.
//
//   convert_elements  any operation and blocking, with the scales already in memory
//   convert_blocks    derives the scales too, holding each block in registers between the passes
#pragma once

#include "numeric/philox.h"
#include "quant/cuda/scales.cuh"

namespace fewbits::quant::cuda {

// This says where a span's elements and codes are, and how many of them exist.
struct Place {
  uint64_t element;
  uint64_t code_byte;
  int count;
  bool is_vector;
};

// Stops the compiler from running a rare branch always, and selecting among the results.
FB_INLINE void keep_branch() { asm volatile(""); }

// The load is not volatile, so that a thread does it and expands the key once for all its spans.
FB_INLINE uint64_t load_seed(const uint64_t* stored) {
  uint64_t seed;
  asm("ld.global.nc.u64 %0, [%1];" : "=l"(seed) : "l"(stored));
  return seed;
}

// Draws 16 random bits for each element of the span that starts at `element`.
template <class Config, int kLength>
FB_INLINE Words<2 * kLength> draw_bits(const Operands& operands, uint64_t element, Draw draw) {
  const uint64_t seed = Config::kLoadsSeed ? load_seed(operands.stored_seed) : operands.seed;
  const uint64_t position = operands.offset + element;
  Words<2 * kLength> random;
  FB_UNROLL
  for (int group = 0; group < kLength / 8; ++group) {
    uint32_t words[4];
    philox(seed, position / 8 + group, words, draw);
    if constexpr (!Config::kStartsOnCounter) {
      uint32_t next[4];
      philox(seed, position / 8 + group + 1, next, draw);
      for (int skipped = position % 8; skipped > 0; --skipped) {
        FB_UNROLL
        for (int i = 0; i < 4; ++i) {
          words[i] = __funnelshift_r(words[i], i < 3 ? words[i + 1] : next[0], 16);
        }
        FB_UNROLL
        for (int i = 0; i < 4; ++i) next[i] = __funnelshift_r(next[i], i < 3 ? next[i + 1] : 0, 16);
      }
    }
    FB_UNROLL
    for (int i = 0; i < 4; ++i) random.words[4 * group + i] = words[i];
  }
  return random;
}

// Returns what lift_first_bits makes of element i's bits.
template <class Work, int kBytes>
FB_INLINE Work lifted_bits(const Words<kBytes>& random, int i, int count) {
  if constexpr (sizeof(Work) == 4) {
    // The compiler would take two instructions for a low half.
    if (i % 2 == 0 && count >= 16) {
      return bit_cast<float>(
          __byte_perm(random.words[i / 2], bits_of(lift_first_bits<float>(0, 16)), 0x7610));
    }
  }
  return lift_first_bits<Work>(random.field(i, 16), count);
}

// This is the hardware's own division, with the reciprocal and the range test taken out of the
// loop. Only the last bit of a quotient under 2^-60 can be wrong.
class SharedDivisor {
 public:
  // `largest` bounds the magnitudes of the dividends. A caller to whom all quotients under 2^-20
  // are alike may use smaller divisors, such as the scales of gradients.
  static FB_INLINE bool suits(float divisor, float largest, bool is_coarse = false) {
    return divisor >= (is_coarse ? 0x1p-80f : 0x1p-40f) && divisor <= 0x1p40f && largest <= 0x1p80f;
  }

  FB_INLINE explicit SharedDivisor(float divisor)
      : divisor_(divisor), inverse_(reciprocal_of(divisor)) {}

  FB_INLINE float quotient(float x) const { return quotient_by(x, divisor_, inverse_); }

 private:
  float divisor_, inverse_;
};

// Divides a span by one scale, with correct rounding. `largest` bounds the span's magnitudes.
template <class Config, class Input, class Work, int kLength>
FB_INLINE void divide_span(const Input& x, float largest, float scale, Work (&t)[kLength]) {
  using Real = typename Input::Real;
  const Scaling scaling = Config::scaling();
  if (sizeof(Real) == 4 && is_power_of_two(scaling) && !scaling.has_global) {
    const float inverse = scale < 0x1p-126f ? 0x1p127f : two_over(scale) * 0.5f;
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) t[i] = x[i] * (scale == scale ? inverse : scale);
  } else if (sizeof(Real) == 4 && Config::kIgnoresTinyQuotients &&
             SharedDivisor::suits(scale, largest)) {
    const SharedDivisor divisor(scale);
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) t[i] = divisor.quotient(x[i]);
  } else {
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) t[i] = divide<Real>(x[i], scale);
  }
}

template <class Config, class Work, int kLength>
FB_INLINE void write_values(const Operands& operands, Place place, Work (&values)[kLength],
                            const Affine<float> (&affine)[kLength]) {
  const Scaling scaling = Config::scaling();
  if (scaling.is_scaled) {
    const float largest = largest_float(Config::kOutput);
    const float safe = safe_scale(Config::element(), Config::kFloatZeros, largest);
    float scaled[kLength];
    bool is_safe = true;
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      scaled[i] = apply_scale(scaling.zero_point, static_cast<float>(values[i]), affine[i]);
      is_safe &= magnitude(affine[i].scale) < safe;
    }
    if (__builtin_expect(!is_safe, false)) {
      keep_branch();
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) {
        scaled[i] = keep_finite(scaled[i], static_cast<float>(values[i]), affine[i].scale, largest);
      }
    }
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) values[i] = scaled[i];
  }
  Span<Config::kOutput, kLength> y;
  y.assign(values);
  if constexpr (Config::kTradesHalves)
    return y.write_with_neighbour(operands.output, place.element);
  y.write(operands.output, place.element, place.is_vector, place.count);
}

// Returns the element at an index that is not a constant. Indexing registers would spill them.
template <class Config, int kLength, class Input>
FB_INLINE typename Input::Real element_at(const Operands& operands, Place place, const Input& x,
                                          int i) {
  using Real = typename Input::Real;
  if constexpr (Input::kIsInMemory) {
    return load_float<Real>(Config::kInput, operands.input, place.element + i);
  } else {
    Real found = x[0];
    FB_UNROLL
    for (int other = 1; other < kLength; ++other) found = other == i ? x[other] : found;
    return found;
  }
}

// Does what convert_span does, with exact thresholds, for the one span in thousands that needs
// them. It takes one element at a time, so that it adds nothing to a kernel's registers.
template <class Config, class Work, int kLength, class Input, class AffineOf>
FB_INLINE void convert_exactly(const Operands& operands, Place place, const Input& span,
                               AffineOf affine_of) {
  using Real = typename Input::Real;
  const Scaling scaling = Config::scaling();
  const Codec element = Config::element();
  Words<16> first, second;
  uint8_t* codes = operands.codes + place.code_byte;
  uint64_t window = 0;
  int held = 0;
#pragma unroll 1
  for (int i = 0; i < place.count; ++i) {
    const uint64_t index = place.element + i;
    if (i % 8 == 0) {
      first = draw_bits<Config, 8>(operands, index, Draw::kFirst);
      second = draw_bits<Config, 8>(operands, index, Draw::kSecond);
    }
    const Work threshold = stochastic_threshold<Work>(take_half(first.words),
                                                      take_half(second.words), element.random_bits);
    const Real x = element_at<Config, kLength>(operands, place, span, i);
    const Affine<float> affine = affine_of(index);
    const Work t = scaling.is_scaled ? divide<Real>(x, affine.scale) : x;
    if constexpr (Config::kOperation == Operation::kQuantize) {
      const uint32_t code = restore_infinity_code<Work>(
          element, scaling.infinities,
          encode_quotient<Work>(element, scaling.zero_point, Config::kIsDerived, t, affine.zero,
                                threshold),
          x);
      window |= uint64_t{affine.scale == affine.scale ? code : 0} << held;
      for (held += Config::kBits; held >= 8; held -= 8, window >>= 8) *codes++ = window;
    } else {
      const Work shifted =
          add_zero_point<Work>(element, scaling.zero_point, t, affine.zero, threshold);
      if (Config::kHasMask) {
        operands.mask[index] = is_out_of_range(element, round_to_grid(element, shifted, threshold));
      }
      Work y = restore_infinity<Work>(element, scaling.infinities,
                                      round_to_format(element, shifted, threshold), x);
      if (scaling.is_scaled) {
        const float value = y;
        y = keep_finite(apply_scale(scaling.zero_point, value, affine), value, affine.scale,
                        largest_float(Config::kOutput));
      }
      store_float(Config::kOutput, operands.output, index, y);
    }
  }
  if (held > 0) *codes = window;
}

template <class Config, class Input>
using CodesOf = Words<Input::kElements * Config::kBits / 8>;

// Quantizes or fake-quantizes one span. affine_of(index) gives the entries of `affine` again.
// If there is a `kept`, it gets the codes, and their place in memory is only scratch. The span must
// then be whole and aligned.
template <class Config, bool kSharesScale, class Input, int kLength, class AffineOf>
FB_INLINE void convert_span(const Operands& operands, Place place, const Input& x, float largest,
                            const Affine<float> (&affine)[kLength], AffineOf affine_of,
                            CodesOf<Config, Input>* kept = nullptr) {
  using Real = typename Input::Real;
  using Work = typename Choose<Config::kNeedsDouble, double, Real>::Type;
  const Scaling scaling = Config::scaling();
  const Codec element = Config::element();
  Work t[kLength];
  if (scaling.is_scaled && kSharesScale) {
    divide_span<Config>(x, largest, affine[0].scale, t);
  } else {
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      t[i] = scaling.is_scaled ? divide<Real>(x[i], affine[i].scale) : x[i];
    }
  }
  Words<2 * kLength> random;
  if constexpr (Config::kIsStochastic) {
    random = draw_bits<Config, kLength>(operands, place.element, Draw::kFirst);
  }
  Doubt<Work> doubt;
  const auto first_bits = [&](int i) {
    return FirstBits<Work>{lifted_bits<Work>(random, i, element.random_bits), &doubt};
  };
  const auto was_redone = [&] {
    if constexpr (Config::kIsStochastic) {
      // Lanes that trade halves must all do so.
      const bool is_raised =
          Config::kTradesHalves ? __any_sync(~0u, doubt.is_raised()) : doubt.is_raised();
      if (__builtin_expect(is_raised, false)) {
        convert_exactly<Config, Work, kLength>(operands, place, x, affine_of);
        return true;
      }
    }
    return false;
  };
  const bool may_keep_infinity = scaling.infinities != Infinities::kOverflow && !is_finite(largest);

  if constexpr (Config::kOperation == Operation::kQuantize) {
    IntOf<Work> found[kLength];
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      found[i] = encode_quotient<Work>(element, scaling.zero_point, Config::kIsDerived, t[i],
                                       affine[i].zero, first_bits(i));
    }
    if (__builtin_expect(may_keep_infinity, false)) {
      keep_branch();
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) {
        found[i] = restore_infinity_code<Work>(element, scaling.infinities, found[i], x[i]);
      }
    }
    Words<kLength * Config::kBits / 8> codes;
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      const bool exists = i < place.count && (kSharesScale || affine[i].scale == affine[i].scale);
      codes.insert(i, Config::kBits, exists ? found[i] : 0);
    }
    if (kSharesScale && affine[0].scale != affine[0].scale) codes = {};
    uint8_t* to = operands.codes + place.code_byte;
    if (was_redone()) {
      if (kept) kept->load(to);
      return;
    }
    if (kept) return void(*kept = codes);
    if (place.is_vector) return codes.store(to);
    codes.template store_some<uint8_t>(to, packed_bytes(place.count, Config::kBits));
  } else {
    Words<kLength> clamped;
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      const Work shifted =
          add_zero_point<Work>(element, scaling.zero_point, t[i], affine[i].zero, first_bits(i));
      if (Config::kHasMask) {
        clamped.insert(i, 8,
                       is_out_of_range(element, round_to_grid(element, shifted, first_bits(i))));
      }
      t[i] = round_to_format(element, shifted, first_bits(i));
    }
    if (__builtin_expect(may_keep_infinity, false)) {
      keep_branch();
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) {
        t[i] = restore_infinity<Work>(element, scaling.infinities, t[i], x[i]);
      }
    }
    if (was_redone()) return;
    write_values<Config>(operands, place, t, affine);
    if (!Config::kHasMask) return;
    if (place.is_vector) return clamped.store(operands.mask + place.element);
    clamped.template store_some<uint8_t>(operands.mask + place.element, place.count);
  }
}

template <class Config, class Index>
FB_INLINE Index block_of(const Arguments& arguments, Index element) {
  if (Config::kLookup == Lookup::kOneBlock) return 0;
  if (Config::kLookup == Lookup::kByRun) return arguments.block[2].quotient(element);
  const Index column = arguments.block[2].quotient(arguments.sizes[2].take_remainder(element));
  const Index row = arguments.block[1].quotient(arguments.sizes[1].take_remainder(element));
  const Index plane = arguments.block[0].quotient(element);
  return (plane * Index(arguments.grid[1].value) + row) * Index(arguments.grid[2].value) + column;
}

// Gives a NaN scale to the block of each element that is not finite. Doing that here saves a pass
// to measure the blocks. Other threads may or may not have read the scale yet.
template <class Config, class Input>
FB_INLINE void mark_blocks(const Arguments& arguments, Place place, const Input& x) {
  using Index = typename Config::Index;
  FB_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (is_finite(static_cast<float>(x[i]))) continue;
    const Index block = block_of<Config>(arguments, Index(place.element) + i);
    store_scale<Config>(arguments.operands, block, not_a_number<float>());
  }
}

// Groups of 8 elements start at the start of each row of codes, so each has whole bytes.
template <class Config, class Index>
FB_INLINE Place place_of_group(const Arguments& arguments, Index group) {
  if (!Config::kPadsRows) {
    const Index element = group * 8, elements = arguments.elements;
    const int count = element >= elements ? 0
                      : Config::kHasTail  ? lesser<Index>(elements - element, 8)
                                          : 8;
    return {element, uint64_t{group} * Config::kBits, count,
            Config::kIsVector && (!Config::kHasTail || count == 8)};
  }
  const int64_t length = arguments.operands.blocking.row_length;
  const int64_t column = arguments.groups_per_row.take_remainder(group) * 8;
  const int64_t element = group * length + column;
  return {uint64_t(element),
          uint64_t(group * packed_bytes(length, Config::kBits) + column / 8 * Config::kBits),
          element >= arguments.elements ? 0 : int(lesser<int64_t>(length - column, 8)), false};
}

template <class Config>
FB_INLINE void convert_elements(const Arguments& arguments) {
  using Index = typename Config::Index;
  constexpr bool kDecodes = Config::kOperation == Operation::kDequantize;
  constexpr bool kSharesScale = Config::kLookup < Lookup::kByColumn;
  const Operands& operands = arguments.operands;

  Place places[Config::kSteps];
  Span<Config::kInput, 8> x[Config::kSteps];
  Words<Config::kBits> codes[Config::kSteps];
  Affine<float> affine[Config::kSteps][8];
  FB_UNROLL
  for (int step = 0; step < Config::kSteps; ++step) {
    const Index group = (Index(blockIdx.x) * Config::kSteps + step) * kThreads + threadIdx.x;
    const Place place = places[step] = place_of_group<Config>(arguments, group);
    if (place.count == 0) continue;
    const uint8_t* from = operands.codes + place.code_byte;
    if (!kDecodes) {
      x[step].read(operands.input, place.element, place.is_vector, place.count);
    } else if (place.is_vector) {
      codes[step].load(from);
    } else {
      codes[step].template load_some<uint8_t>(from, packed_bytes(place.count, Config::kBits));
    }
  }
  // Past the end, a thread reads the first block's scale rather than branch around the load.
  FB_UNROLL
  for (int step = 0; step < Config::kSteps; ++step) {
    const Place& place = places[step];
    const Index first = block_of<Config>(arguments, place.count > 0 ? Index(place.element) : 0);
    FB_UNROLL
    for (int i = 0; i < 8; ++i) {
      const Index element = i < place.count ? Index(place.element) + i : 0;
      const Index block = Config::kLookup == Lookup::kByElement
                              ? block_of<Config>(arguments, element)
                          : kSharesScale ? first
                                         : first + i;
      affine[step][i] =
          Config::scaling().is_scaled ? load_affine<Config>(operands, block) : Affine<float>{1, 0};
    }
  }

  FB_UNROLL
  for (int step = 0; step < Config::kSteps; ++step) {
    Place place = places[step];
    if (place.count == 0) return;
    if (!Config::kHasTail && !Config::kPadsRows) place.count = 8;
    if constexpr (kDecodes) {
      using Work = typename Choose<Config::kNeedsDouble, double, float>::Type;
      Work values[8];
      FB_UNROLL
      for (int i = 0; i < 8; ++i) {
        values[i] = decode<Work>(Config::element(), codes[step].field(i, Config::kBits));
      }
      write_values<Config>(operands, place, values, affine[step]);
    } else {
      const float largest = x[step].range(false).highest;
      convert_span<Config, kSharesScale>(
          operands, place, x[step], largest, affine[step], [&](Index index) {
            return kSharesScale ? affine[step][0]
                                : load_affine<Config>(operands, block_of<Config>(arguments, index));
          });
      if constexpr (Config::kMarksBlocks) {
        if (!is_finite(largest)) mark_blocks<Config>(arguments, place, x[step]);
      }
    }
  }
}

// Reduces among the threads of a team, which is either a part of a warp or the whole thread block.
template <int kTeam>
FB_INLINE Range<float> reduce_team(Range<float> range, bool has_lowest) {
  range = reduce_lanes(range, kTeam, has_lowest);
  if constexpr (kTeam > 32) {
    __shared__ Range<float> of_warps[kTeam / 32];
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = range;
    __syncthreads();
    range = reduce_lanes(of_warps[threadIdx.x % (kTeam / 32)], kTeam / 32, has_lowest);
  }
  return range;
}

// Where the teams of one warp have all the zero points of a byte, they need no atomics.
template <class Config>
FB_INLINE void store_zeros_of_teams(const Operands& operands, uint64_t block, bool is_real,
                                    float zero) {
  constexpr int kPerByte = 8 % Config::kBits == 0 ? 8 / Config::kBits : 64;
  constexpr int kLanesPerByte = kPerByte * Config::kTeam;
  if constexpr (kLanesPerByte <= 32) {
    uint32_t byte = is_real ? integer::code_of(Config::element(), zero) : 0;
    byte <<= block % kPerByte * Config::kBits;
    FB_UNROLL
    for (int distance = Config::kTeam; distance < kLanesPerByte; distance *= 2) {
      byte |= __shfl_xor_sync(~0u, byte, distance);
    }
    if (is_real && threadIdx.x % kLanesPerByte == 0) operands.zero_points[block / kPerByte] = byte;
  } else if (is_real && threadIdx.x % Config::kTeam == 0) {
    store_zero(Config::element(), operands, false, block, zero);
  }
}

struct BlockScale {
  float stored;  // This lacks the global scale, which `affine` includes.
  Affine<float> affine;
};

// The block may lie past the end.
template <class Config>
FB_INLINE BlockScale choose_block(const Arguments& arguments, int64_t block, Range<float> range,
                                  float global) {
  const Operands& operands = arguments.operands;
  const Scaling scaling = Config::scaling();
  const Codec element = Config::element();
  if constexpr (Config::kIsDerived && !Config::kIsZeroGiven) {
    const float stored = derive_scale(scaling, element, range, global);
    const float scale = full_scale(scaling, global, stored);
    const bool has_zero = scaling.zero_point != ZeroPoint::kNone;
    return {stored, {scale, has_zero ? derive_zero(element, range, scale) : 0}};
  } else {
    block = lesser<int64_t>(block, arguments.blocks - 1);
    const Affine<float> given{operands.given_scale.at(block), operands.given_zero.at(block)};
    const Affine<float> chosen = choose_affine(scaling, element, operands, range, given, global);
    return {chosen.scale, {full_scale(scaling, global, chosen.scale), chosen.zero}};
  }
}

// Bounds the magnitudes of a span, whose block has that range if its scale is derived.
template <class Config, class Input>
FB_INLINE float bound_of(const Input& x, Range<float> range) {
  const bool has_zero = Config::scaling().zero_point != ZeroPoint::kNone;
  const float largest = has_zero ? greater(range.highest, -range.lowest) : range.highest;
  // A derived scale is NaN wherever the range is. With a given one, each span must say so.
  return Config::kIsDerived ? largest : x.range(false).highest;
}

// Converts a span that lies in one block.
template <class Config, class Input>
FB_INLINE void convert_in_block(const Operands& operands, Place place, const Input& x,
                                Range<float> range, Affine<float> shared,
                                CodesOf<Config, Input>* kept = nullptr) {
  Affine<float> affine[Input::kElements];
  FB_UNROLL
  for (int i = 0; i < Input::kElements; ++i) affine[i] = shared;
  const float bound = bound_of<Config>(x, range);
  convert_span<Config, true>(
      operands, place, x, bound, affine, [&](uint64_t) { return shared; }, kept);
}

// A team of kTeam threads owns a block, each with kSteps spans of it, and does kRounds blocks.
// Spans that lie outside a block stay zero, which changes no scale.
template <class Config>
FB_INLINE void convert_blocks(const Arguments& arguments) {
  using Index = typename Config::Index;
  constexpr int kTeam = Config::kTeam, kLength = Config::kSpan;
  constexpr int kTeams = kTeam > 32 ? 1 : kThreads / kTeam;
  static_assert(kTeam <= 32 || Config::kRounds == 1, "a second round would need another barrier");
  const Operands& operands = arguments.operands;
  const bool has_zero = Config::scaling().zero_point != ZeroPoint::kNone;
  const int lane = threadIdx.x % kTeam;

  Index blocks[Config::kRounds], elements[Config::kRounds][Config::kSteps];
  bool exists[Config::kRounds][Config::kSteps];
  Span<Config::kInput, kLength> x[Config::kRounds][Config::kSteps];
  FB_UNROLL
  for (int round = 0; round < Config::kRounds; ++round) {
    const Index block =
        (Index(blockIdx.x) * Config::kRounds + round) * kTeams + threadIdx.x / kTeam;
    const auto [first, rows, columns, pitch] = tile_of<Config>(arguments, block);
    blocks[round] = block;
    FB_UNROLL
    for (int step = 0; step < Config::kSteps; ++step) {
      const unsigned span = step * kTeam + lane;
      const Index row = span / Config::kSpansPerRow, column = span % Config::kSpansPerRow * kLength;
      elements[round][step] = first + row * pitch + column;
      exists[round][step] = block < Index(arguments.blocks) &&
                            (Config::kFillsTeam || (row < rows && column < columns));
      if (exists[round][step]) x[round][step].read(operands.input, elements[round][step], true);
    }
  }

  const float global = choose_global<Config>(arguments);
  FB_UNROLL
  for (int round = 0; round < Config::kRounds; ++round) {
    Range<float> range = x[round][0].range(has_zero);
    FB_UNROLL
    for (int step = 1; step < Config::kSteps; ++step) {
      range = merge(range, x[round][step].range(has_zero));
    }
    range = reduce_team<kTeam>(range, has_zero);
    const BlockScale chosen = choose_block<Config>(arguments, blocks[round], range, global);
    if (Config::kStoresScales) {
      const bool is_real = blocks[round] < Index(arguments.blocks);
      if (is_real && lane == 0) store_scale<Config>(operands, blocks[round], chosen.stored);
      if (has_zero)
        store_zeros_of_teams<Config>(operands, blocks[round], is_real, chosen.affine.zero);
    }

    FB_UNROLL
    for (int step = 0; step < Config::kSteps; ++step) {
      if (!exists[round][step]) continue;
      const Index first = elements[round][step];
      const Place place{first, uint64_t{first / 8} * Config::kBits, kLength, true};
      convert_in_block<Config>(operands, place, x[round][step], range, chosen.affine);
    }
  }
}

}  // namespace fewbits::quant::cuda
