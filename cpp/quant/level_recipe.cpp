#include "quant/level_recipe.h"

#include <algorithm>

#include "runtime/errors.h"

namespace fewbits::quant {
namespace {

std::string number(float value) { return literal(value) + "f"; }
std::string number(int32_t value) { return std::to_string(value); }

template <class Entry, int kCount>
std::string array(const Entry (&entries)[kCount]) {
  std::string text = "{";
  for (Entry entry : entries) text += number(entry) + ", ";
  return text + "}";
}

FloatRange float_range_of(const Codec& format) {
  if (format.kind != Kind::kTable || format.bits < 3) return {};
  const float* values = format.table.value_of_code;
  const int32_t first = bits_of(values[0]), size = 1 << format.bits;
  const int64_t step = int64_t{bits_of(values[1])} - first;
  if (!(values[0] >= 0x1p-126f) || step < 2 || step > 1 << 23 || (step & (step - 1)) != 0 ||
      first % step != 0)
    return {};
  int32_t count = 0;
  while (count < size && is_finite(values[count]) && bits_of(values[count]) == first + count * step)
    ++count;
  const bool ends_there =
      std::all_of(values + count, values + size, [](float x) { return x != x; });
  return ends_there ? FloatRange{__builtin_ctzll(step), first, count - 1} : FloatRange{};
}

}  // namespace

LevelRecipe::LevelRecipe(const Recipe& cast_recipe, std::vector<Recipe::SharedCodec> codecs,
                         const Nesting& fields)
    : cast(cast_recipe), formats(std::move(codecs)), nesting(fields) {
  Nesting& n = nesting;
  require(!cast.scaling.is_scaled && !cast.element->codec.needs_double,
          "the elements under levels take a plain cast in float32");
  require(n.scale_count >= 1 && n.scale_count <= kMostLevels && n.bias_count >= 0 &&
              n.bias_count <= kMostLevels && formats.size() == size_t(n.scale_count + n.bias_count),
          "there are 1 to 3 levels of scales and up to 3 of biases, each with a codec");
  require(n.tries % kMoves == 0 && n.tries <= 2 * kMoves && n.moves <= kMoves,
          "a search has up to 32 and then 16 candidates");
  source = cast.element->constant("kElement") + cast.own_element->constant("kOwnElement");
  int next = 0;
  const auto chain = [&](Level* levels, int count) {
    std::string text = "{";
    for (Level* level = levels; level < levels + count; ++level, ++next) {
      level->format = formats[next]->codec;
      const FloatRange range = level->range = float_range_of(level->format);
      text += concat("{", formats[next]->initializer(concat("level", next), source), ", ",
                     level->is_e8m0, ", Rule(", int(level->rule), "), ", number(level->target),
                     ", ", level->target_exponent, ", ", number(level->floor), ", ",
                     number(level->sign), ", ", level->reports_overflow, ", {", range.shift, ", ",
                     range.first, ", ", range.last, "}},\n");
    }
    return text + "}";
  };
  const std::string scales = chain(n.scales, n.scale_count), biases = chain(n.biases, n.bias_count);
  source += concat(
      "static __device__ const Nesting kNesting = {", n.scale_count, ", ", n.bias_count, ",\n",
      scales, ", ", biases, ",\nFit(", int(n.fit), "), Division(", int(n.division), "), ",
      n.has_global, ", ", number(n.global_target), ", ", n.has_zero_point, ", ", n.includes_zero,
      ", ", number(n.long_end_sign), ", ", number(n.nudge), ", ", number(n.blank), ", ", n.tries,
      ", ", array(n.inverse_ends), ", ", array(n.factors), ", ", n.moves, ", ",
      array(n.scale_moves), ", ", array(n.bias_moves), ", ", number(n.second_target), "};\n");
}

}  // namespace fewbits::quant
