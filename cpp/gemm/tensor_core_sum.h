// This is the arithmetic of another chip's tensor cores, for every back end. docs/training.md
// defines it.
//
// An instruction adds a chunk of exact products to the running sum. It aligns its terms to the
// largest exponent among them, and cuts each off a fixed number of bits below that. Doubles hold
// every step exactly. Exponents travel as powers of two, called units, so that they multiply.
#pragma once

#include "gemm/epilogue.h"

namespace fewbits::gemm {

// The unit of a zero is zero, so that it takes no part in the alignment.
template <class F>
struct Term {
  F value, unit;
};

// Every unit of a finite term lies between this and its reciprocal.
inline constexpr int kLeastUnitExponent = -600;

// A subnormal number has the unit of the least normal one. Infinity and NaN get a finite unit.
template <class F>
FB_INLINE F unit_of(F x, int min_exponent) {
  using namespace numeric;
  return clamp(binade(x), power_of_two<F>(min_exponent), power_of_two<F>(128));
}

// Returns element (row, k) of A or B as the instruction takes it.
template <bool kIsGathered>
FB_INLINE Term<double> term_of(const Problem& problem, const TensorCoreSum& core,
                               const Factor& operand, int min_exponent, const BatchIndex& batch,
                               int32_t row, int32_t k) {
  using namespace numeric;
  const Matrix& values = operand.values;
  float x;
  if constexpr (kIsGathered) {
    const int64_t bit = problem.gather.offset(row, k, values.element.bits);
    if (bit == kPadding) return {0, 0};
    x = core.intake == Intake::kCodes
            ? load<float>(values, values.offset(batch, 0, 0) + bit)
            : problem.gathered_term_at<float>(operand, batch, row, k, bit);
  } else {
    x = core.intake == Intake::kCodes ? operand.centred<float>(batch, row, k)
                                      : operand.dequantized<float>(batch, row, k);
  }
  if (core.intake == Intake::kFloat16) x = from_float16<float>(to_float16(x));
  if (core.intake == Intake::kBfloat16) x = from_bfloat16<float>(to_bfloat16(x));
  if (core.intake == Intake::kTfloat32) x = bit_cast<float>(bit_cast<uint32_t>(x) & ~0x1fffu);
  Term<double> term{x, unit_of<double>(x, min_exponent)};
  if (core.scales == Scales::kInside) {
    // Products that are summed exactly in groups take their exponent from their scales alone.
    const double scale = load_or(1.0f, operand.scales, batch, row, k);
    term = {x * scale, core.group > 1 ? unit_of(scale, min_exponent) : term.unit * scale};
  }
  return {term.value, magnitude(term.value) > 0 ? term.unit : 0};
}

// These two cut x to a multiple of unit / 2^bits: toward zero, and toward minus infinity.
template <class F>
FB_INLINE F truncated(F x, F unit, int bits) {
  using namespace numeric;
  const F step = unit * power_of_two<F>(-bits);
  return Lanes<F>::truncate(x * two_over(step + step)) * step;
}

template <class F>
FB_INLINE F floored(F x, F unit, int bits) {
  const F cut = truncated(x, unit, bits);
  return cut > x ? cut - unit * numeric::power_of_two<F>(-bits) : cut;
}

// Rounds to the format of the running sum.
template <class F>
FB_INLINE F rounded_sum(const TensorCoreSum& core, F x, bool is_to_nearest) {
  using namespace numeric;
  const F unit = unit_of(x, core.sum_min_exponent());
  const F step = unit * power_of_two<F>(-core.mantissa);
  const F y = is_to_nearest ? Lanes<F>::nearest_whole(x * two_over(step + step)) * step
                            : truncated(x, unit, core.mantissa);
  const F limit = power_of_two<F>(core.is_half() ? 16 : 128);
  return magnitude(y) >= limit ? y * infinity<F>() : y;
}

// This is a block of running sums. `a(i, k)` and `b(j, k)` give the terms of one instruction.
template <class F, int kRows, int kColumns>
struct RunningSums {
  F at[kRows][kColumns];

  template <class Visit>
  static FB_INLINE void for_each(Visit visit) {
    FB_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FB_UNROLL
      for (int j = 0; j < kColumns; ++j) visit(i, j);
    }
  }

  template <class A, class B>
  FB_INLINE void add_instruction(const TensorCoreSum& core, int products, A a, B b) {
    core.vendor == Vendor::kNvidia ? add_as_nvidia(core, products, a, b)
                                   : add_as_amd(core, products, a, b);
  }

 private:
  // Raises each unit in `tops` to the largest among every `step`-th product, and returns the sums
  // of those products, cut off below it.
  template <class A, class B>
  static FB_INLINE RunningSums aligned_sums(const TensorCoreSum& core, int first, int step,
                                            int products, A a, B b, RunningSums& tops) {
    using namespace numeric;
    FB_NO_UNROLL
    for (int k = first; k < products; k += step) {
      for_each([&](int i, int j) FB_LAMBDA {
        tops.at[i][j] = greater(tops.at[i][j], a(i, k).unit * b(j, k).unit);
      });
    }
    RunningSums inverses, sums{};
    for_each([&](int i, int j) FB_LAMBDA {
      inverses.at[i][j] = two_over(tops.at[i][j] * power_of_two<F>(1 - core.fraction));
    });
    FB_NO_UNROLL
    for (int k = first; k < products; k += step * core.group) {
      RunningSums terms;
      for_each([&](int i, int j) FB_LAMBDA { terms.at[i][j] = a(i, k).value * b(j, k).value; });
      FB_NO_UNROLL
      for (int next = k + 1; next < k + core.group; ++next) {
        for_each([&](int i, int j)
                     FB_LAMBDA { terms.at[i][j] += a(i, next).value * b(j, next).value; });
      }
      for_each([&](int i, int j) FB_LAMBDA {
        F term = terms.at[i][j];
        if (core.vendor == Vendor::kAmd) {
          term = magnitude(term) >= power_of_two<F>(128) ? term * infinity<F>() : term;
        }
        sums.at[i][j] += Lanes<F>::truncate(term * inverses.at[i][j]);
      });
    }
    for_each([&](int i, int j)
                 FB_LAMBDA { sums.at[i][j] *= tops.at[i][j] * power_of_two<F>(-core.fraction); });
    return sums;
  }

  // The running sum is one more term.
  template <class A, class B>
  FB_INLINE void add_as_nvidia(const TensorCoreSum& core, int products, A a, B b) {
    using namespace numeric;
    RunningSums tops;
    for_each([&](int i, int j) FB_LAMBDA {
      const F sum = at[i][j];
      tops.at[i][j] = sum != splat<F>(0) ? unit_of(sum, core.sum_min_exponent())
                                         : power_of_two<F>(core.least_exponent);
    });
    const RunningSums added = aligned_sums(core, 0, 1, products, a, b, tops);
    for_each([&](int i, int j) FB_LAMBDA {
      const F exact = added.at[i][j] + truncated(at[i][j], tops.at[i][j], core.fraction);
      at[i][j] = rounded_sum(core, exact, core.is_half()) + splat<F>(0);
    });
  }

  // The products are summed first, and for fp8 those at even and at odd places apart.
  template <class A, class B>
  FB_INLINE void add_as_amd(const TensorCoreSum& core, int products, A a, B b) {
    using namespace numeric;
    const bool is_paired = core.intake == Intake::kCodes;
    RunningSums tops;
    for_each([&](int i, int j) FB_LAMBDA { tops.at[i][j] = power_of_two<F>(kLeastUnitExponent); });
    RunningSums odd_tops = tops, added = aligned_sums(core, 0, 1 + is_paired, products, a, b, tops);
    if (is_paired) {
      const RunningSums odd = aligned_sums(core, 1, 2, products, a, b, odd_tops);
      for_each([&](int i, int j) FB_LAMBDA {
        const F top = tops.at[i][j] = greater(tops.at[i][j], odd_tops.at[i][j]);
        added.at[i][j] =
            floored(added.at[i][j], top, core.fraction) + floored(odd.at[i][j], top, core.fraction);
      });
    }
    for_each([&](int i, int j) FB_LAMBDA {
      const F own = unit_of(at[i][j], core.sum_min_exponent()), top = greater(tops.at[i][j], own);
      F kept = floored(at[i][j], top, core.fraction);
      if (is_paired) kept = own < top * power_of_two<F>(-core.fraction - 1) ? splat<F>(0) : kept;
      const F sum = floored(added.at[i][j], top, 32) + kept;
      at[i][j] = rounded_sum(core, floored(sum, unit_of(sum, core.sum_min_exponent()), 31), true);
    });
  }
};

// Says whether the sums are promoted after the instruction that ends at `end_k`.
FB_INLINE bool promotes_at(const Problem& problem, const TensorCoreSum& core, int32_t end_k) {
  return core.scales == Scales::kPromoted && (end_k % core.period == 0 || end_k >= problem.k);
}

// Returns the factor that is left for the epilogue, for a row of A or B.
FB_INLINE float scale_after(const TensorCoreSum& core, const Operand& operand,
                            const BatchIndex& batch, int32_t row) {
  if (core.scales == Scales::kAfter) return operand.scale(batch, row, 0);
  return core.scales == Scales::kInside && operand.global_scale ? *operand.global_scale : 1;
}

}  // namespace fewbits::gemm
