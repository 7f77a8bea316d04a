// Lanes run along N, and one row of sums at a time stays in L1 for the loop over K. A product costs
// some twenty operations, so arithmetic bounds the speed, and not the loads and stores.
#include "gemm/accumulate.h"

#include "gemm/cpu/accumulate_loops.h"
#include "numeric/cpu/doubles.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {
namespace {

using namespace numeric;

// Calls loop(codec) with the fields of the commonest codecs turned into constants, which takes the
// branches on the format out of their loops.
template <Rounding... kRoundings, class Loop>
FB_INLINE void with_constants(Codec codec, Loop loop) {
  [[maybe_unused]] const auto ran = [&](Kind kind, Rounding rounding, Overflow overflow) FB_LAMBDA {
    if (codec.kind != kind || codec.rounding != rounding || codec.overflow != overflow)
      return false;
    Codec constant = codec;
    constant.kind = kind;
    constant.rounding = rounding;
    constant.overflow = overflow;
    constant.has_negative_zero = kind == Kind::kMinifloat;
    if (kind == Kind::kMinifloat) constant.is_signed = true;
    constant.has_subnormals = constant.has_zero = true;
    loop(constant);
    return true;
  };
#if defined(__AVX2__)
  if (minifloat::has_common_grid(codec)) {
    if ((ran(Kind::kMinifloat, kRoundings, Overflow::kInfinity) || ...)) return;
    if ((ran(Kind::kMinifloat, kRoundings, Overflow::kNan) || ...)) return;
    if ((ran(Kind::kMinifloat, kRoundings, Overflow::kSaturate) || ...)) return;
  }
  // bfloat16 and tf32 have too much range for the loops above.
  if (minifloat::is_like_ieee(codec) &&
      ran(Kind::kMinifloat, Rounding::kNearestEven, Overflow::kInfinity))
    return;
  if (ran(Kind::kInteger, Rounding::kNearestEven, Overflow::kSaturate)) return;
#endif
  loop(codec);
}

#if defined(__AVX512F__)

// Rounds to odd, as a GPU does: of the results rounded down and up, one is odd unless they are
// equal.
struct MultiplyAdd {
  explicit MultiplyAdd(const AccumulatedSlice<float>&) {}

  FB_INLINE Floats operator()(Floats a, Floats b, Floats sum) const {
    const Floats down = _mm512_fmadd_round_ps(a, b, sum, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Floats up = _mm512_fmadd_round_ps(a, b, sum, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC);
    return _mm512_mask_blend_ps(_mm512_test_epi32_mask(__m512i(down), _mm512_set1_epi32(1)), up,
                                down);
  }
};

#elif defined(__AVX2__)

// Returns whether any value is so small that its products could have bits below float32's range.
bool has_tiny_values(Rows<const float> values, int rows, int count) {
  Ints found{};
  for (int row = 0; row < rows; ++row) {
    for (int j = 0; j < count; j += kLanes) {
      const Floats size = magnitude(numeric::load<Floats>(values[row] + j));
      found |= (size < 0x1p-50f) & (size > 0);
    }
  }
  return _mm256_movemask_ps(Floats(found));
}

__attribute__((noinline, cold)) Floats multiply_add_lanes_to_odd(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane)
    c[lane] = multiply_add_to_odd(a[lane], b[lane], c[lane]);
  return c;
}

// Returns a number that the format rounds as it would a * b + sum. The nearest float will do,
// unless it is inexact and lands on a value where the rounding changes. Such values have no
// `spare_bits` set.
struct MultiplyAdd {
  Ints spare_bits;
  Floats harmless_error;

  explicit MultiplyAdd(const AccumulatedSlice<float>& slice)
      : spare_bits(splat_int<Floats>((1 << (23 - slice.problem.accumulator.digits)) - 1)) {
    // An error that underflows looks like none, so then every result counts as inexact.
    const bool may_underflow = has_tiny_values(slice.a, slice.block.rows, slice.depth) ||
                               has_tiny_values(slice.b, slice.depth, slice.block.columns);
    harmless_error = splat<Floats>(may_underflow ? -1 : 0);
  }

  FB_INLINE Floats operator()(Floats a, Floats b, Floats sum) const {
    const Floats nearest = _mm256_fmadd_ps(a, b, sum);
    // If each addend is what the other leaves of the result, nothing was lost.
    const Ints is_inexact =
        (magnitude(Floats(_mm256_fmadd_ps(a, b, sum - nearest))) > harmless_error) |
        (Floats(_mm256_fnmadd_ps(a, b, nearest)) != sum);
    const Ints is_on_edge = (bits_of(nearest) & spare_bits) == 0;
    const bool is_safe = _mm256_testz_ps(Floats(is_inexact), Floats(is_on_edge));
    return __builtin_expect(is_safe, true) ? nearest : multiply_add_lanes_to_odd(a, b, sum);
  }
};

#endif

#if defined(__AVX2__)

void in_floats(const AccumulatedSlice<float>& given) {
  const AccumulatedSlice<float> slice = given;
  const int rows = slice.block.rows, columns = slice.block.columns;
  const MultiplyAdd multiply_add(slice);
  with_constants<Rounding::kNearestEven, Rounding::kNearestAway, Rounding::kTowardZero>(
      *slice.problem.accumulator.codec, [=](const Codec& codec) FB_LAMBDA {
        for (int row = 0; row < rows; ++row) {
          float* sums = slice.sums[row];
          for (int k = 0; k < slice.depth; ++k) {
            const Floats a = splat<Floats>(slice.a[row][k]);
            const float* b = slice.b[k];
            for (int j = 0; j < columns; j += kLanes) {
              const Floats sum =
                  multiply_add(a, numeric::load<Floats>(b + j), numeric::load<Floats>(sums + j));
              store(sums + j, round_to_format(codec, sum, Floats{}));
            }
          }
        }
      });
}

#else
constexpr void (*in_floats)(const AccumulatedSlice<float>&) = nullptr;
#endif

// This holds the first random bits of one row's elements, for kRoundingsPerDraw roundings.
struct RowBits {
  Longs words[kAccumulatedColumns / kDoubleLanes][4];

  __attribute__((noinline)) void fill(const Problem& problem, const Window& block, int row,
                                      int32_t rounding) {
    const uint64_t first =
        first_draw(problem, block.batch, block.first_row + row, block.first_column);
    const uint64_t step = first_draw(problem, {}, 0, 1);
    Longs counters;
    for (int lane = 0; lane < kDoubleLanes; ++lane) {
      counters[lane] = first + lane * step + rounding / kRoundingsPerDraw;
    }
    for (int j = 0; j < block.columns; j += kDoubleLanes, counters += kDoubleLanes * step) {
      philox<Longs>(*problem.accumulator.seed, counters, counters >> 32, words[j / kDoubleLanes]);
    }
  }

  FB_INLINE Doubles lifted(unsigned column, unsigned rounding, int count) const {
    const Longs word = words[column / kDoubleLanes][rounding % kRoundingsPerDraw / 2];
    return lift_first_bits<Doubles>(SignedLongs(word >> (rounding % 2 * 16)), count);
  }
};

// Recomputes a vector of sums whose first random bits did not decide the rounding.
__attribute__((noinline, cold)) void add_partials_exactly(const AccumulatedSlice<double>& slice,
                                                          int row, int column, int32_t rounding,
                                                          double* sums, double* partials) {
  const Codec& codec = *slice.problem.accumulator.codec;
  const Window& block = slice.block;
  for (int j = column; j < column + kDoubleLanes; ++j) {
    const double threshold = threshold_of(slice.problem, block.batch, block.first_row + row,
                                          block.first_column + j, rounding, codec.random_bits);
    sums[j] = add_partial(codec, sums[j], partials[j], threshold);
    partials[j] = kEmptyPartial;
  }
}

// Adds `count` products, from `first` on, to the partial sums. A few vectors stay in registers
// throughout.
FB_INLINE void add_products(const AccumulatedSlice<double>& slice, int row, int first, int count,
                            double* partials) {
  constexpr int kHeld = kSpareWords / kDoubleLanes;
  for (int j = 0; j < slice.block.columns; j += kSpareWords) {
    Doubles held[kHeld];
    FB_UNROLL
    for (int i = 0; i < kHeld; ++i)
      held[i] = numeric::load<Doubles>(partials + j + i * kDoubleLanes);
    for (int k = first; k < first + count; ++k) {
      const Doubles a = splat<Doubles>(slice.a[row][k]);
      FB_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        held[i] += a * numeric::load<Doubles>(slice.b[k] + j + i * kDoubleLanes);
      }
    }
    FB_UNROLL
    for (int i = 0; i < kHeld; ++i) store(partials + j + i * kDoubleLanes, held[i]);
  }
}

void in_doubles(const AccumulatedSlice<double>& given, Rows<double> all_partials) {
  const AccumulatedSlice<double> slice = given;
  const Problem& problem = slice.problem;
  const int32_t chunk = problem.accumulator.chunk, first_rounding = slice.first_k / chunk;
  RowBits draw;
  with_constants<Rounding::kNearestEven, Rounding::kStochastic>(
      *problem.accumulator.codec, [&](const Codec& codec) FB_LAMBDA {
        const bool is_stochastic = codec.rounding == Rounding::kStochastic;
        for (int row = 0; row < slice.block.rows; ++row) {
          double *sums = slice.sums[row], *partials = all_partials[row];
          int32_t left = chunk - slice.first_k % chunk;
          for (int32_t k = 0, rounding = first_rounding; k < slice.depth; ++rounding) {
            left = lesser(left, problem.k - slice.first_k - k);
            const int count = lesser(left, slice.depth - k);
            // A single product need not pass through `partials`.
            if (chunk != 1) add_products(slice, row, k, count, partials);
            if (count < left) break;
            if (is_stochastic && (k == 0 || rounding % kRoundingsPerDraw == 0)) {
              draw.fill(problem, slice.block, row, rounding);
            }
            const Doubles a = splat<Doubles>(slice.a[row][k]);
            const double* b = slice.b[k];
            // Undecided vectors are only marked here, because a call in the loop would spill its
            // constants.
            static_assert(kAccumulatedColumns / kDoubleLanes <= 64);
            uint64_t doubtful = 0;
            for (int j = 0, end = slice.block.columns; j < end; j += kDoubleLanes) {
              Doubt<Doubles> doubt;
              const Doubles lifted =
                  is_stochastic ? draw.lifted(j, rounding, codec.random_bits) : Doubles{};
              const Doubles partial = chunk == 1 ? a * numeric::load<Doubles>(b + j)
                                                 : numeric::load<Doubles>(partials + j);
              const Doubles sum = add_partial(codec, numeric::load<Doubles>(sums + j), partial,
                                              FirstBits<Doubles>{lifted, &doubt});
              if (is_stochastic && __builtin_expect(doubt.is_raised(), false)) {
                doubtful |= uint64_t{1} << j / kDoubleLanes;
                store(partials + j, partial);
                continue;
              }
              store(sums + j, sum);
              if (chunk != 1) store(partials + j, splat<Doubles>(kEmptyPartial));
            }
            for (; doubtful != 0; doubtful &= doubtful - 1) {
              add_partials_exactly(given, row, __builtin_ctzll(doubtful) * kDoubleLanes, rounding,
                                   sums, partials);
            }
            k += count, left = chunk;
          }
        }
      });
}

}  // namespace

const AccumulateLoops kAccumulateLoops = {in_floats, in_doubles};

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
