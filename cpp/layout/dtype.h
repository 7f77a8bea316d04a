// These are the element types that a descriptor can name. Those under 8 bits are packed as in
// numeric/bit_stream.h. A complex element is its real part, followed by its imaginary part.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::layout {

// clang-format off
enum class Dtype : int32_t {
  kB1,
  kU2, kU4, kU8, kU16, kU32, kU64,
  kS2, kS4, kS8, kS16, kS32, kS64,
  kF16, kBf16, kF32, kTf32, kF64,
  kCf16, kCbf16, kCf32, kCtf32, kCf64,
  kCs2, kCs4, kCs8, kCs16, kCs32, kCs64,
  kCu2, kCu4, kCu8, kCu16, kCu32, kCu64,
  kInvalid,
};
// clang-format on

enum class ComplexTransform : int32_t { kNone, kConj };

FB_INLINE constexpr bool is_complex(Dtype type) {
  return type >= Dtype::kCf16 && type < Dtype::kInvalid;
}

// Returns the type of either part of a complex type, and any other type unchanged.
FB_INLINE constexpr Dtype part_of(Dtype type) {
  if (!is_complex(type)) return type;
  const Dtype first = type < Dtype::kCs2   ? Dtype::kCf16
                      : type < Dtype::kCu2 ? Dtype::kCs2
                                           : Dtype::kCu2;
  const Dtype first_part = type < Dtype::kCs2   ? Dtype::kF16
                           : type < Dtype::kCu2 ? Dtype::kS2
                                                : Dtype::kU2;
  return static_cast<Dtype>(int32_t(first_part) + int32_t(type) - int32_t(first));
}

// These two hold for a complex type when they hold for its parts.
FB_INLINE constexpr bool is_integer(Dtype type) { return part_of(type) <= Dtype::kS64; }

FB_INLINE constexpr bool is_signed(Dtype type) {
  return part_of(type) >= Dtype::kS2 && type != Dtype::kInvalid;
}

// Returns the width in memory, both parts together. tf32 takes 32 bits.
FB_INLINE constexpr int bits_of(Dtype type) {
  if (type == Dtype::kInvalid) return 0;
  const Dtype part = part_of(type);
  const int parts = is_complex(type) ? 2 : 1;
  if (part <= Dtype::kU64) return parts << int32_t(part);
  if (part <= Dtype::kS64) return parts * 2 << (int32_t(part) - int32_t(Dtype::kS2));
  return parts * (part <= Dtype::kBf16 ? 16 : part == Dtype::kF64 ? 64 : 32);
}

}  // namespace fewbits::layout
