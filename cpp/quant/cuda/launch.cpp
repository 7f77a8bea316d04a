#include "quant/cuda/launch.h"

#include <cmath>

namespace fewbits::quant::cuda {

Source& Source::describe_conversion(Operation operation, const Recipe& recipe,
                                    const Operands& operands) {
  const Codec& element = recipe.element->codec;
  const bool is_stochastic = element.rounding == Rounding::kStochastic;
  return describe(recipe, recipe.source, operands)
      .set("kOperation", "Operation", operation)
      .set("kOutput", "FloatType", operands.output_type)
      .set("kBits", element.bits)
      .set("kIsStochastic", is_stochastic)
      .set("kLoadsSeed", operands.stored_seed != nullptr)
      .set("kHasMask", operands.mask != nullptr)
      .set("kIsDerived", recipe.scaling.is_scaled && !operands.given_scale.is_present)
      .set("kIsZeroGiven", operands.given_zero.is_present)
      .set("kIgnoresTinyQuotients", ignores_tiny_quotients(element))
      .set("kStartsOnCounter",
           !is_stochastic || (operands.offset % 8 == 0 && !pads_rows(operands.blocking)));
}

int64_t next_power_of_two(int64_t n) {
  int64_t power = 1;
  while (power < n) power *= 2;
  return power;
}

Divisor divisor(uint64_t value) {
  if (value >> 31) return {value, 0, 31};
  const uint64_t power = next_power_of_two(value);
  return {value, static_cast<uint32_t>(((power - value) << 32) / value + 1),
          static_cast<uint32_t>(__builtin_ctzll(power))};
}

Arguments arguments_for(const Operands& operands) {
  const Blocking& blocking = operands.blocking;
  Arguments arguments{};
  arguments.operands = operands;
  arguments.elements = blocking.elements();
  arguments.blocks = blocking.blocks();
  for (int axis = 0; axis < 3; ++axis) {
    arguments.sizes[axis] = divisor(blocking.sizes[axis]);
    arguments.block[axis] = divisor(blocking.block[axis]);
    arguments.grid[axis] = divisor(blocking.grid[axis]);
  }
  return arguments;
}

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

bool is_aligned(const Operands& o) {
  return is_aligned(o.input) && is_aligned(o.output) && is_aligned(o.codes) && is_aligned(o.mask);
}

bool spans_fit(const Blocking& blocking, int length) {
  return blocking.sizes[2] % length == 0 && blocking.block[2] % length == 0;
}

bool pads_rows(const Blocking& blocking) { return blocking.row_length != blocking.elements(); }

Lookup lookup_for(const Blocking& blocking) {
  if (blocking.blocks() == 1) return Lookup::kOneBlock;
  if (pads_rows(blocking) || blocking.sizes[2] % 8 != 0) return Lookup::kByElement;
  if (blocking.block[2] % 8 == 0)
    return is_equal_runs(blocking) ? Lookup::kByRun : Lookup::kByGroup;
  return blocking.block[2] == 1 ? Lookup::kByColumn : Lookup::kByElement;
}

Encoder minifloat_encoder(const Codec& c) {
  const auto is = [&](int bits, int mantissa, int min_exponent, double highest) {
    return minifloat::is_common(c) && c.bits == bits && c.mantissa == mantissa &&
           c.min_exponent == min_exponent && c.highest == highest;
  };
  return is(8, 3, -6, 448)      ? Encoder::kE4m3
         : is(8, 2, -14, 57344) ? Encoder::kE5m2
         : is(4, 1, 0, 6)       ? Encoder::kE2m1
                                : Encoder::kGeneral;
}

Encoder encoder_for(const Recipe& recipe, const Operands& operands) {
  const Codec& c = recipe.element->codec;
  const Scaling& scaling = recipe.scaling;
  if (c.rounding == Rounding::kStochastic && minifloat_encoder(c) == Encoder::kE2m1) {
    return Encoder::kStochasticE2m1;
  }
  if (c.rounding != Rounding::kNearestEven || c.overflow != Overflow::kSaturate ||
      scaling.zero_point != ZeroPoint::kNone) {
    return Encoder::kGeneral;
  }
  if (c.kind == Kind::kInteger && c.fraction == 0 && (c.bits == 4 || c.bits == 8)) {
    const bool is_fine = !operands.given_scale.is_present && !scaling.has_global &&
                         scaling.format.mantissa > c.bits + 1;
    const bool fits = scaling.target <= c.highest && c.highest <= -c.lowest;
    return is_fine && fits ? Encoder::kIntegerInRange : Encoder::kInteger;
  }
  return minifloat_encoder(c);
}

bool ignores_tiny_quotients(const Codec& codec) {
  const Rounding mode = codec.rounding;
  if (mode == Rounding::kUp || mode == Rounding::kDown || mode == Rounding::kOdd) return false;
  if (codec.kind != Kind::kTable) {
    // Stochastic rounding sees down to 2^-33 of a step.
    const int finest = codec.rounding == Rounding::kStochastic ? 26 : 40;
    return codec.mantissa - codec.min_exponent <= finest && codec.fraction <= finest &&
           codec.has_zero;
  }
  const float* thresholds = codec.table.float_thresholds;
  return codec.rounding != Rounding::kStochastic &&
         std::none_of(thresholds, thresholds + (1 << codec.bits),
                      [](float threshold) { return std::fabs(threshold) < 0x1p-40f; });
}

uint32_t* measure(const Operands& operands, bool has_lowest, runtime::Stream& stream) {
  const Blocking& blocking = operands.blocking;
  Arguments arguments = arguments_for(operands);
  const bool is_vector = is_aligned(operands.input) && spans_fit(blocking, 8);
  const int64_t length = is_vector ? 8 : 1;
  Pieces& pieces = arguments.pieces;
  pieces.team = std::min<int64_t>(next_power_of_two(blocking.block[2] / length), 32);
  // There are enough pieces to fill the GPU, and few enough that atomics on one key do not queue
  // up.
  const int64_t threads = int64_t{stream.gpu().multiprocessors} * 4096;
  int64_t budget =
      pieces.team * length * std::clamp<int64_t>(arguments.elements / length / threads, 8, 64);
  pieces.count = arguments.blocks;
  for (int axis = 2; axis >= 0; --axis) {
    pieces.extent[axis] = std::min(budget, blocking.block[axis]);
    budget /= pieces.extent[axis];
    pieces.per_block[axis] = divisor(ceil_div(blocking.block[axis], pieces.extent[axis]));
    pieces.count *= pieces.per_block[axis].value;
  }
  arguments.block_keys = static_cast<uint32_t*>(stream.scratch(8 * arguments.blocks));
  stream.zero(arguments.block_keys, 8 * arguments.blocks);
  // Left to itself, ptxas spills to fit more blocks than its unrolled loads need.
  const std::string bounds = std::to_string(kThreads) + ", 3";
  Source("scales.cuh", arguments, stream)
      .set("kIsVector", is_vector)
      .set("kHasLowest", has_lowest)
      .launch("measure", ceil_div(pieces.count * pieces.team, kThreads), kThreads, arguments,
              bounds);
  return arguments.block_keys;
}

}  // namespace fewbits::quant::cuda
