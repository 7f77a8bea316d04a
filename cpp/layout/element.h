// These host functions convert between one real element's bits and a number. They are slow and
// plain, and share nothing with numeric/, so that the host references can judge the kernels.
#pragma once

#include "layout/dtype.h"

namespace fewbits::layout {

// This type holds every s64 and every u64.
__extension__ using Wide = __int128;

enum class Ties { kEven, kAway };

// A number outside a type's range either wraps (a float turns infinite), or saturates.
enum class Excess { kWrap, kSaturate };

// `type` is real throughout, and bits lie at the low end of the word.
Wide decode_integer(Dtype type, uint64_t bits);
uint64_t encode_integer(Dtype type, Wide value, Excess excess);

// These two take integer types as well, in which NaN becomes zero.
double decode(Dtype type, uint64_t bits);
uint64_t encode(Dtype type, double value, Excess excess, Ties ties = Ties::kEven);

// Returns the nearest value of a float type.
double round_to(Dtype type, double value, Ties ties = Ties::kEven);

}  // namespace fewbits::layout
