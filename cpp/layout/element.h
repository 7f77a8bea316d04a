// One real element's bits, to and from a number. Slow and plain, and on purpose apart from
// numeric/, so that the host references can judge the kernels. Host only.
#pragma once

#include "layout/dtype.h"

namespace fewbits::layout {

// Holds every s64 and u64.
__extension__ using Wide = __int128;

enum class Ties { kEven, kAway };

// What becomes of a number past a type's ends: it wraps or turns infinite, or stops at the end.
enum class Excess { kWrap, kSaturate };

// `type` is real throughout, and bits lie at the low end of the word.
Wide decode_integer(Dtype type, uint64_t bits);
uint64_t encode_integer(Dtype type, Wide value, Excess excess);

// These two take integer types as well, in which NaN becomes zero.
double decode(Dtype type, uint64_t bits);
uint64_t encode(Dtype type, double value, Excess excess, Ties ties = Ties::kEven);

// The nearest value of a float type.
double round_to(Dtype type, double value, Ties ties = Ties::kEven);

}  // namespace fewbits::layout
