// A Codec describes an element format and its rounding as data. The CPU reads it at run time. A GPU
// kernel has it as a constant, so every branch on it is gone from the machine code.
// python/fewbits/_quant/codecs.py fills it in.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::numeric {

enum class Kind : int32_t { kMinifloat, kInteger, kHiFloat8, kTable };

enum class Rounding : int32_t {
  kNearestEven,
  kNearestAway,
  kNearestUp,
  kTowardZero,
  kUp,
  kDown,
  kStochastic,
  kOdd,
};

// This says what becomes of a value beyond the format's ends. Only integers wrap.
enum class Overflow : int32_t { kSaturate, kInfinity, kNan, kUnbounded, kWrap };

// This says what becomes of an infinite input. It is judged before scaling, since a finite input
// may have an infinite quotient.
enum class Infinities : int32_t {
  kOverflow,   // the same as any number that is too large
  kKept,       // it stays, if the format has it
  kPropagate,  // it stays as a value in any format, and its code is NaN's if it has none
};

inline constexpr int32_t kNoCode = -1;

// Each array has 2^bits entries. A rank counts the distinct finite values in rising order.
struct Table {
  const float* value_of_code;
  const int32_t* code_of_rank;
  const float* value_of_rank;
  // Entry r is the least input that rounds to rank r or above; NaN past the last rank.
  const float* float_thresholds;
  const double* double_thresholds;
};

struct Codec {
  Kind kind;
  Rounding rounding;
  int32_t random_bits;  // of stochastic rounding: 1 to 32
  Overflow overflow;
  int32_t bits;
  bool is_signed;
  bool needs_double;  // float32 cannot do this format's arithmetic exactly
  double lowest;      // the finite ends
  double highest;
  int32_t nan_code;
  int32_t infinity_code;

  // These describe minifloats. The exponents are those of the lowest and highest normal binades.
  int32_t mantissa;
  int32_t min_exponent;
  int32_t max_exponent;
  bool has_subnormals;
  bool has_zero;
  bool has_negative_zero;

  // An integer's code counts steps of 2^-fraction.
  int32_t fraction;

  // These describe tables. An input outside [least_input, most_input] overflows.
  int32_t negative_infinity_code;
  double least_input;
  double most_input;
  Table table;
};

}  // namespace fewbits::numeric
