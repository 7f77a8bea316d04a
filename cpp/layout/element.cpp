#include "layout/element.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace fewbits::layout {
namespace {

// These are the fields of a float type narrower than f64: sign | exponent | fraction | ignored
// bits.
struct Fields {
  int exponent;
  int fraction;
  int ignored;

  int bias() const { return (1 << (exponent - 1)) - 1; }
  uint64_t special_exponent() const { return (1 << exponent) - 1; }
  double largest() const { return std::ldexp(2 - std::ldexp(1, -fraction), bias()); }

  // Returns the exponent of the binade that holds `size`. Subnormals share the lowest one.
  int binade(double size) const {
    return std::max(size == 0 ? -bias() : std::ilogb(size), 1 - bias());
  }
};

Fields fields_of(Dtype type) {
  if (type == Dtype::kF16) return {5, 10, 0};
  if (type == Dtype::kBf16) return {8, 7, 0};
  if (type == Dtype::kTf32) return {8, 10, 13};
  return {8, 23, 0};
}

// Rounds to the nearest integer, whatever the thread's rounding mode is.
double nearest_whole(double value, Ties ties) {
  const bool is_tie = std::fabs(value - std::trunc(value)) == 0.5;
  return is_tie && ties == Ties::kEven ? 2 * std::round(value / 2) : std::round(value);
}

uint64_t encode_whole(Dtype type, double whole, Excess excess) {
  if (std::isnan(whole)) return 0;
  const bool wraps = excess == Excess::kWrap && std::isfinite(whole);
  const double reduced = wraps ? std::fmod(whole, 0x1p64) : std::clamp(whole, -0x1p64, 0x1p64);
  return encode_integer(type, static_cast<Wide>(reduced),
                        wraps ? Excess::kWrap : Excess::kSaturate);
}

}  // namespace

Wide decode_integer(Dtype type, uint64_t bits) {
  const Wide count = Wide{1} << bits_of(type);
  return is_signed(type) && bits >= count / 2 ? bits - count : bits;
}

uint64_t encode_integer(Dtype type, Wide value, Excess excess) {
  const Wide count = Wide{1} << bits_of(type);
  const Wide lowest = is_signed(type) ? -count / 2 : 0;
  if (excess == Excess::kSaturate) value = std::clamp(value, lowest, lowest + count - 1);
  return static_cast<uint64_t>(value & (count - 1));
}

double round_to(Dtype type, double value, Ties ties) {
  if (type == Dtype::kF64 || !std::isfinite(value)) return value;
  const Fields fields = fields_of(type);
  const int step = fields.binade(value) - fields.fraction;
  const double rounded = std::ldexp(nearest_whole(std::ldexp(value, -step), ties), step);
  return std::fabs(rounded) > fields.largest() ? std::copysign(INFINITY, value) : rounded;
}

double decode(Dtype type, uint64_t bits) {
  if (is_integer(type)) return static_cast<double>(decode_integer(type, bits));
  if (type == Dtype::kF64) return bit_cast<double>(bits);
  const Fields fields = fields_of(type);
  bits >>= fields.ignored;
  const uint64_t one = uint64_t{1} << fields.fraction;
  const uint64_t fraction = bits % one, exponent = bits / one & fields.special_exponent();
  double size = fraction ? NAN : INFINITY;
  if (exponent != fields.special_exponent()) {
    const int step = std::max<int>(exponent, 1) - fields.bias() - fields.fraction;
    size = std::ldexp(exponent ? one + fraction : fraction, step);
  }
  return bits >> (fields.exponent + fields.fraction) ? -size : size;
}

uint64_t encode(Dtype type, double value, Excess excess, Ties ties) {
  if (is_integer(type)) return encode_whole(type, nearest_whole(value, ties), excess);
  const Fields fields = fields_of(type);
  const double largest = type == Dtype::kF64 ? DBL_MAX : fields.largest();
  if (excess == Excess::kSaturate) value = std::clamp(value, -largest, largest);
  if (type == Dtype::kF64) return bit_cast<uint64_t>(value);

  const double size = std::fabs(round_to(type, value, ties));
  const uint64_t one = uint64_t{1} << fields.fraction;
  uint64_t bits = fields.special_exponent() * one + (std::isnan(size) ? one / 2 : 0);
  if (std::isfinite(size)) {
    // A normal number's leading 1 carries into the exponent field.
    const int binade = fields.binade(size);
    bits = (binade + fields.bias() - 1) * one +
           static_cast<uint64_t>(std::ldexp(size, fields.fraction - binade));
  }
  const uint64_t sign = std::signbit(value);
  return (sign << (fields.exponent + fields.fraction) | bits) << fields.ignored;
}

}  // namespace fewbits::layout
