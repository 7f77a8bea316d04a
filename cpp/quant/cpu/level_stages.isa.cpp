#include "quant/cpu/level_stages.h"

#include "quant/cpu/micro_encoder.h"
#include "quant/level_search.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

// Calls search(codec). For integers its main fields are constants, so that no branch is left in the
// loops. A search always rounds in the format's own way, and saturates.
template <class Search>
FB_INLINE auto with_constants(const Codec& element, Search search) {
  if (element.kind != Kind::kInteger || element.bits > 16 || element.fraction != 0)
    return search(element);
  Codec constant = element;
  constant.kind = Kind::kInteger, constant.bits = 16, constant.fraction = 0;
  constant.rounding = Rounding::kNearestEven, constant.overflow = Overflow::kSaturate;
  return search(constant);
}

__attribute__((noinline)) Ideal<float> best_ideal(const Nesting& nesting, const Codec& element,
                                                  const Operands& operands, int64_t block,
                                                  Range<float> range, Ideal<float> start) {
  return with_constants(element, [&](const Codec& codec) FB_LAMBDA {
    return search_ideal<Floats>(nesting, codec, operands, block, range, start);
  });
}

__attribute__((noinline)) FinestCodes best_codes(const Nesting& nesting, const Codec& element,
                                                 const Operands& operands, int64_t block,
                                                 Range<float> range, Ideal<float> ideal,
                                                 Ideal<float> above, FinestCodes start) {
  return with_constants(element, [&](const Codec& codec) FB_LAMBDA {
    return search_codes<Floats>(nesting, codec, operands, block, range, ideal, above, start);
  });
}

FB_INLINE Range<Floats> load_range(Keys keys, int i) {
  return {keys.lowest ? from_ordered_key<Floats>(~load<Ints>(keys.lowest + i)) : Floats{},
          from_ordered_key<Floats>(load<Ints>(keys.highest + i))};
}

void fit(const Nesting& nesting, const Codec& element, const FinestBlocks& blocks) {
  for (int i = 0; i < blocks.count; i += kLanes) {
    const Range<Floats> range = load_range(blocks.keys, i);
    Ideal<Floats> ideal = fit_range(nesting, element, range);
    const Ints is_tied = (range.highest == -range.lowest) & (range.highest > 0);
    const bool settles = nesting.fit == Fit::kSignedLargest && Lanes<Floats>::any(is_tied);
    for (int lane = 0; (settles || nesting.tries) && lane < lesser(blocks.count - i, kLanes);
         ++lane) {
      const int64_t block = blocks.first + i + lane;
      if (!is_finite<float>(ideal.reach[lane])) continue;
      if (nesting.tries) {
        const Ideal<float> best = best_ideal(nesting, element, *blocks.operands, block,
                                             {range.lowest[lane], range.highest[lane]},
                                             {ideal.reach[lane], ideal.bias[lane]});
        ideal.reach[lane] = best.reach, ideal.bias[lane] = best.bias;
      } else if (is_tied[lane]) {
        ideal.reach[lane] = settle_tie(nesting, *blocks.operands, block, range.highest[lane]);
      }
    }
    store(blocks.ideal.reach + i, ideal.reach);
    if (blocks.ideal.bias) store(blocks.ideal.bias + i, ideal.bias);
  }
}

// Calls loop(nesting, level) on copies that stay in registers. For micro-exponents, of which there
// is one for every few elements, their main fields are constants.
template <class Loop>
FB_INLINE void with_constants(const Nesting& nesting, const Level& shared, Loop loop) {
  Level level = shared;
  if (level.format.kind != Kind::kTable || level.format.bits != 1 || level.rule != Rule::kFloor)
    return loop(nesting, level);
  const Table& table = level.format.table;
  const float values[] = {table.value_of_code[0], table.value_of_code[1]};
  const float thresholds[] = {0, table.float_thresholds[1]};
  const int32_t codes[] = {table.code_of_rank[0], table.code_of_rank[1]};
  level.format.kind = Kind::kTable, level.format.bits = 1, level.format.nan_code = kNoCode;
  level.format.table = {values, codes, nullptr, thresholds, nullptr};
  level.rule = Rule::kFloor, level.is_e8m0 = false;
  loop(nesting, level);
}

__attribute__((noinline)) void choose_codes(const Nesting& shared, const Level& shared_level,
                                            const Codec& element, bool is_upper,
                                            const float* reaches, int count, int32_t* codes,
                                            float* products) {
  with_constants(shared, shared_level, [&](const Nesting& nesting, const Level& level) FB_LAMBDA {
    for (int i = 0; i < count; i += kLanes) {
      const Chosen<Floats> chosen = choose_level(
          nesting, level, element, is_upper, load<Floats>(reaches + i), load<Floats>(products + i));
      store(codes + i, chosen.code);
      store(products + i, chosen.product);
    }
  });
}

void choose_upper(const Nesting& nesting, const Level& level, const Codec& element,
                  const float* reaches, int count, int32_t* codes, float* products) {
  choose_codes(nesting, level, element, true, reaches, count, codes, products);
}

void multiply_level(const Level& shared, const int32_t* codes, int count, float* products) {
  const Level level = shared;
  for (int i = 0; i < count; i += kLanes) {
    store(products + i,
          under(load<Floats>(products + i), level_value<Floats>(level, load<Ints>(codes + i))));
  }
}

// Replaces each block's codes and factors by the best of those near them.
void search_blocks(const Nesting& nesting, const Codec& element, const FinestBlocks& blocks,
                   Ideal<const float*> above, const FactorArrays& factors, int32_t* scale_codes,
                   int32_t* bias_codes) {
  const bool has_bias = nesting.bias_count > 0;
  for (int i = 0; i < blocks.count; ++i) {
    if (factors.scale[i] != factors.scale[i] || (has_bias && factors.bias[i] != factors.bias[i]))
      continue;
    const Range<Floats> range = load_range(blocks.keys, i);
    const FinestCodes best = best_codes(
        nesting, element, *blocks.operands, blocks.first + i, {range.lowest[0], range.highest[0]},
        {blocks.ideal.reach[i], has_bias ? blocks.ideal.bias[i] : 0},
        {above.reach[i], has_bias ? above.bias[i] : 0},
        {scale_codes[i], has_bias ? bias_codes[i] : 0});
    scale_codes[i] = best.scale;
    factors.scale[i] = under(above.reach[i], level_value<float>(nesting.scales[0], best.scale));
    if (!has_bias) continue;
    bias_codes[i] = best.bias;
    factors.bias[i] = under(above.bias[i], level_value<float>(nesting.biases[0], best.bias));
  }
}

void choose_finest(const Nesting& nesting, const Codec& element, const FinestBlocks& blocks,
                   const FactorArrays& factors, int32_t* scale_codes, int32_t* bias_codes) {
  const int count = blocks.count;
  float scales_above[kChunk], biases_above[kChunk];
  if (nesting.moves) {
    __builtin_memcpy(scales_above, factors.scale, 4 * count);
    if (factors.bias) __builtin_memcpy(biases_above, factors.bias, 4 * count);
  }
  choose_codes(nesting, nesting.scales[0], element, false, blocks.ideal.reach, count, scale_codes,
               factors.scale);
  if (factors.bias) {
    choose_codes(nesting, nesting.biases[0], element, false, blocks.ideal.bias, count, bias_codes,
                 factors.bias);
  }
  if (nesting.moves) {
    search_blocks(nesting, element, blocks, {scales_above, biases_above}, factors, scale_codes,
                  bias_codes);
  }
  for (int i = 0; factors.zero && i < count; i += kLanes) {
    store(factors.zero + i,
          derive_zero(element, load_range(blocks.keys, i), load<Floats>(factors.scale + i)));
  }
  for (int i = 0; factors.inverse && i < count; i += kLanes) {
    BlockFactors<Floats> found{load<Floats>(factors.scale + i), {}, {}, {}, {}};
    Ideal<Floats> ideal{load<Floats>(blocks.ideal.reach + i), {}};
    if (factors.bias) {
      found.bias = load<Floats>(factors.bias + i), ideal.bias = load<Floats>(blocks.ideal.bias + i);
    }
    set_reciprocal(nesting, ideal, found);
    store(factors.inverse + i, found.inverse);
    if (factors.shift) store(factors.shift + i, found.shift);
  }
}

FB_INLINE Floats load_or(const float* entries, int i, Floats if_absent = Floats{}) {
  return entries ? load<Floats>(entries + i) : if_absent;
}

void to_elements(const Nesting& shared, const FactorArrays& arrays, int count, float* values) {
  const Nesting nesting = shared;
  const FactorArrays factors = arrays;
  BlockFactors<float> unshifted{};
  set_reciprocal(nesting, {}, unshifted);
  const Floats shift = splat<Floats>(unshifted.shift);
  for (int i = 0; i < count; i += kLanes) {
    const BlockFactors<Floats> found{load_or(factors.scale, i), load_or(factors.bias, i),
                                     load_or(factors.zero, i), load_or(factors.shift, i, shift),
                                     load_or(factors.inverse, i)};
    store(values + i, to_element(nesting, load<Floats>(values + i), found));
  }
}

void from_elements(const Nesting& shared, const FactorArrays& arrays, float largest, int count,
                   float* values) {
  const Nesting nesting = shared;
  const FactorArrays factors = arrays;
  for (int i = 0; i < count; i += kLanes) {
    const BlockFactors<Floats> found{load<Floats>(factors.scale + i),
                                     load_or(factors.bias, i),
                                     load_or(factors.zero, i),
                                     {},
                                     {}};
    store(values + i, from_element(nesting, load<Floats>(values + i), found, largest));
  }
}

bool invert(const Nesting& nesting, const float* reaches, float least, float most, int count,
            float* scales) {
  Ints lanes, is_refused{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int i = 0; i < count; i += kLanes) {
    const Floats scale =
        load<Floats>(reaches + i) == 0 ? splat<Floats>(1) : load<Floats>(scales + i);
    is_refused |= ~((scale >= least) & (scale <= most)) & (lanes + i < count);
    store(scales + i, quotient(nesting, splat<Floats>(1), scale));
  }
  return !Lanes<Floats>::any(is_refused);
}

// Does the steps of a run that lie within one vector.
template <int kDistance = 1>
FB_INLINE Floats butterflies(Floats x, int run) {
  if constexpr (kDistance < kLanes) {
    if (kDistance >= run) return x;
    Floats signs;
    FB_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kDistance ? -1 : 1;
    const Floats sums =
        Lanes<Floats>::exact_multiply_add(x, signs, Floats(partners<kDistance>(Ints(x))));
    return butterflies<2 * kDistance>(sums, run);
  }
  return x;
}

// Does log2(kVectors) steps on vectors that lie `distance` apart.
template <int kVectors, class Read>
FB_INLINE void combine_vectors(float* values, int64_t count, int distance, Read read) {
  for (int64_t first = 0; first < count; first += kVectors * distance) {
    for (int64_t i = first; i < first + distance; i += kLanes) {
      Floats x[kVectors];
      FB_UNROLL
      for (int v = 0; v < kVectors; ++v) x[v] = read(i + v * distance);
      FB_UNROLL
      for (int step = 0; step < __builtin_ctz(kVectors); ++step) {
        FB_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (v >> step & 1) continue;
          const Floats a = x[v], b = x[v | 1 << step];
          x[v] = a + b, x[v | 1 << step] = a - b;
        }
      }
      FB_UNROLL
      for (int v = 0; v < kVectors; ++v) store(values + i + v * distance, x[v]);
    }
  }
}

template <FloatType kType>
void rotate_from(const float* factors, int run, bool is_inverse, void* x, int64_t count,
                 float* values) {
  const int mask = greater(run, kLanes) - 1;
  const auto plain = [=](int64_t i) FB_LAMBDA { return load<Floats>(values + i); };
  const auto factor = [=](int64_t i) FB_LAMBDA { return load<Floats>(factors + (i & mask)); };
  const auto scaled = [=](int64_t i) FB_LAMBDA { return plain(i) * factor(i); };
  const auto first = [=](int64_t i) FB_LAMBDA {
    if (i % kBatch == 0) prefetch_batch({x, kType}, i + kChunk);
    const Floats value = load_vector({x, kType}, i);
    return butterflies(is_inverse ? value : value * factor(i), run);
  };
  int done = run >= 4 * kLanes ? 4 * kLanes : kLanes;
  if (done > kLanes) {
    combine_vectors<4>(values, count, kLanes, first);
  } else {
    combine_vectors<1>(values, count, kLanes, first);
  }
  for (; 4 * done <= run; done *= 4) combine_vectors<4>(values, count, done, plain);
  if (done < run) combine_vectors<2>(values, count, done, plain);
  if (is_inverse) combine_vectors<1>(values, count, kLanes, scaled);
}

void rotate(const float* factors, int run, bool is_inverse, Values x, int64_t count,
            float* values) {
  const auto loop = x.type == FloatType::kFloat32    ? rotate_from<FloatType::kFloat32>
                    : x.type == FloatType::kBfloat16 ? rotate_from<FloatType::kBfloat16>
                                                     : rotate_from<FloatType::kFloat16>;
  loop(factors, run, is_inverse, x.data, count, values);
}

void limit(float largest, int64_t count, float* values) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = load<Floats>(values + i);
    store(values + i, is_finite(x) ? clamp(x, splat<Floats>(-largest), splat<Floats>(largest)) : x);
  }
}

}  // namespace

extern const LevelStages kLevelStages{fit,         choose_upper,  choose_finest, multiply_level,
                                      to_elements, from_elements, invert,        micro_encoder,
                                      rotate,      limit};

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
