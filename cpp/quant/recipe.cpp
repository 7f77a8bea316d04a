#include "quant/recipe.h"

#include "runtime/errors.h"

namespace fewbits::quant {

Recipe::Recipe(SharedCodec element_codec, SharedCodec own_codec, const HostCodec& scale_format,
               const Scaling& fields)
    : element(std::move(element_codec)), own_element(std::move(own_codec)), scaling(fields) {
  scaling.format = scale_format.codec;
  const int bits = scaling.format.bits;
  require(scaling.format.kind == Kind::kMinifloat && (bits == 8 || bits == 16 || bits == 32),
          "a scale is a float of 8, 16 or 32 bits");
  const Scaling& s = scaling;
  const std::string scaling_source =
      concat(scale_format.source("scale_format"), "FB_INLINE Scaling scaling() {\n  return {",
             s.is_scaled, ", ", s.has_global, ", ", s.searches, ", Rule(", int(s.rule),
             "), ZeroPoint(", int(s.zero_point), "), ", literal(s.target), "f, ", s.target_exponent,
             ", ", literal(s.global_target), "f, ", literal(s.floor), "f, Infinities(",
             int(s.infinities), "), ", s.reports_overflow, ", scale_format()};\n}\n");
  source = element->source("element") + scaling_source;
  own_source = own_element->source("element") + scaling_source;
}

Blocking make_blocking(const int64_t (&sizes)[3], const int64_t (&block)[3], int64_t row_length) {
  Blocking blocking{};
  int64_t elements = 1;
  for (int axis = 0; axis < 3; ++axis) {
    require(block[axis] >= 1 && block[axis] <= sizes[axis], "a block must fit in its tensor");
    require(!__builtin_mul_overflow(elements, sizes[axis], &elements) && elements >> 56 == 0,
            "the tensor has more than 2^56 elements");
    blocking.sizes[axis] = sizes[axis];
    blocking.block[axis] = block[axis];
    blocking.grid[axis] = ceil_div(sizes[axis], block[axis]);
  }
  require(row_length == elements || (row_length > 0 && sizes[2] % row_length == 0),
          "rows must divide the last axis");
  blocking.row_length = row_length;
  return blocking;
}

Operands as_one_block(FloatType type, const void* input, int64_t count) {
  Operands whole{};
  whole.blocking = make_blocking({1, 1, count}, {1, 1, count}, count);
  whole.input_type = type;
  whole.input = input;
  return whole;
}

int64_t scale_bytes(const Scaling& scaling, const Blocking& blocking) {
  const int64_t inner = blocking.blocks() * (scaling.format.bits / 8);
  return scaling.has_global ? round_up(inner, 4) + 4 : inner;
}

void place_scales(const Scaling& scaling, void* memory, Operands& operands) {
  operands.scales = static_cast<uint8_t*>(memory);
  uint8_t* end = operands.scales + scale_bytes(scaling, operands.blocking);
  if (scaling.has_global) operands.global = reinterpret_cast<float*>(end) - 1;
}

int64_t scratch_bytes(const Recipe& recipe, const Operands& operands) {
  const bool has_zeros = recipe.scaling.zero_point != ZeroPoint::kNone;
  return round_up(scale_bytes(recipe.scaling, operands.blocking), 4) +
         (has_zeros ? zero_point_bytes(recipe.element->codec, operands) : 0);
}

void place_scratch(const Recipe& recipe, void* memory, Operands& operands) {
  place_scales(recipe.scaling, memory, operands);
  operands.zero_points =
      operands.scales + round_up(scale_bytes(recipe.scaling, operands.blocking), 4);
}

}  // namespace fewbits::quant
