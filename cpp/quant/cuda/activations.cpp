// Chooses the spans of the kernels that work on activations, and launches them.
#include "quant/activations.h"

#include <numeric>

#include "quant/cuda/activation_arguments.h"
#include "quant/cuda/launch.h"

namespace fewbits::quant::cuda {
namespace {

using std::to_string;

// Returns the length of a span whose results take 16 bytes.
int longest_span(bool is_coded, FloatType type) { return is_coded ? 16 : 16 / bytes_of(type); }

Lookup lookup_for(const Activation& x, int span) {
  if (x.channels() == 1) return Lookup::kOneBlock;
  if (x.period() % span == 0) return Lookup::kByGroup;
  const bool has_vectors = is_aligned(x.operands.scales) && is_aligned(x.operands.zero_points);
  return x.period() == 1 && x.channels() % span == 0 && has_vectors ? Lookup::kByColumn
                                                                    : Lookup::kByElement;
}

Coded coded(const Activation& x) {
  return {x.operands.codes, reinterpret_cast<const float*>(x.operands.scales),
          x.operands.zero_points, divisor(x.period()), divisor(x.channels())};
}

// Defines a struct of that name, which tells `Scales` in channel_scales.cuh about an activation.
std::string form_of(const Activation& x, const std::string& name, int span) {
  const bool is_integer = x.element().kind == Kind::kInteger;
  const Encoder encoder = is_integer ? Encoder::kInteger : minifloat_encoder(x.element());
  return "namespace of_" + name + " {\n" + x.recipe->source + "}\nstruct " + name +
         " {\n  static FB_INLINE Codec element() { return of_" + name +
         "::element(); }\n  static FB_INLINE Scaling scaling() { return of_" + name +
         "::scaling(); }\n  static constexpr auto kLookup = cuda::Lookup(" +
         to_string(int(lookup_for(x, span))) +
         ");\n  static constexpr auto kEncoder = cuda::Encoder(" + to_string(int(encoder)) +
         ");\n  static constexpr bool kFloatZeros = " + to_string(x.operands.float_zero_points) +
         ";\n};\n";
}

// A source needs only the count of elements, which chooses the type of its indices.
Arguments reaching(int64_t elements) {
  Arguments arguments{};
  arguments.elements = elements;
  return arguments;
}

// Says whether neighbouring results along the width can share one aligned load of each row.
bool slides_along_rows(const Pooling& p, int span) {
  const Slide& slide = p.slides[2];
  return p.inner == 1 && slide.taps > 0 && slide.taps <= 7 && slide.dilation == 1 &&
         slide.stride <= 2 && span * slide.stride <= 16 && p.pooled_sizes[2] % span == 0 &&
         p.pooled_sizes[2] * slide.stride == p.sizes[2];
}

// Returns how many rows of maxima a thread works out.
int rows_in_band(const Pooling& p) {
  // On an H100, 2 to 7 rows all reach 0.9 of a copy. More rows save instructions.
  constexpr int kRows = 4;
  const auto is_short = [](const Slide& slide) { return slide.taps > 0 && slide.taps <= 3; };
  const Slide& down = p.slides[1];
  const bool suits = !p.averages && is_short(down) && is_short(p.slides[2]) && down.dilation == 1;
  return suits && down.stride <= down.taps && p.pooled_sizes[1] >= kRows ? kRows : 1;
}

}  // namespace

void recode(const std::string& expression, const Recoding& recoding, runtime::Stream& stream) {
  constexpr int kSteps = 4, kBlockThreads = 128;
  const Activation& result = recoding.result;
  const int span = longest_span(result.recipe, result.operands.output_type);
  RecodingArguments arguments{};
  arguments.elements = recoding.arguments[0].operands.blocking.elements();
  arguments.floats = result.operands.output;

  std::string forms = expression, names;
  int64_t unit = span;
  bool is_vector = is_aligned(arguments.floats);
  const auto include = [&](const Activation& x, const std::string& name) {
    forms += form_of(x, name, span);
    is_vector &= is_aligned(x.operands.codes);
    // All of a thread's spans then have the same channels.
    if (lookup_for(x, span) == Lookup::kByColumn) unit = std::lcm(unit, x.channels());
    return coded(x);
  };
  for (size_t i = 0; i < recoding.arguments.size(); ++i) {
    arguments.arguments[i] = include(recoding.arguments[i], "Argument" + to_string(i));
    names += ", Argument" + to_string(i);
  }
  if (result.recipe) arguments.result = include(result, "Result");
  arguments.stride = round_up(ceil_div(arguments.elements, kSteps), unit);

  Source("recode.cuh", reaching(arguments.stride * kSteps), stream)
      .define(forms, "  using Program = ::Expression;\n  using Result = " +
                         std::string(result.recipe ? "::Result" : "void") +
                         ";\n  template <class Own> using Arguments = cuda::ArgumentCodes<Own" +
                         names + ">;\n")
      .set("kIsCoded", result.recipe != nullptr)
      .set("kOutput", "FloatType", result.operands.output_type)
      .set("kSpan", span)
      .set("kSteps", kSteps)
      .set("kIsVector", is_vector)
      .set("kHasTail", arguments.elements % span != 0)
      .launch("recode", ceil_div(arguments.stride / span, kBlockThreads), kBlockThreads, arguments);
}

void pool(const Pooling& pooling, const Activation& x, runtime::Stream& stream) {
  const Operands& operands = x.operands;
  // A span of 8 floats halves the work of finding windows, but its stores need whole warps.
  const bool may_trade =
      pooling.averages && bytes_of(operands.output_type) == 4 && pooling.results() % (32 * 8) == 0;
  int span = may_trade ? 8 : longest_span(!pooling.averages, operands.output_type);
  if (!is_aligned(operands.codes)) span = 1;
  while (pooling.inner % span != 0 && !slides_along_rows(pooling, span)) span /= 2;

  const auto [planes, rows, columns] = pooling.pooled_sizes;
  const bool has_depth = pooling.sizes[0] > 1 || planes > 1 || pooling.slides[0].taps != 1;
  const int band = has_depth ? 1 : rows_in_band(pooling), bands = ceil_div(rows, band);
  PoolingArguments arguments{
      coded(x),         operands.output, pooling,         divisor(pooling.inner),
      divisor(columns), divisor(bands),  divisor(planes), pooling.results() / rows * bands};
  std::string slides = "  using Form = ::Form;\n  static constexpr Slide kSlides[] = {";
  for (const Slide& each : pooling.slides) {
    slides += "{" + to_string(each.taps) + ", " + to_string(each.stride) + ", " +
              to_string(each.padding) + ", " + to_string(each.dilation) + "}, ";
  }
  Source("pooling.cuh", reaching(std::max(pooling.elements(), pooling.results())), stream)
      .define(form_of(x, "Form", span), slides + "};\n")
      .set("kAverages", pooling.averages)
      .set("kOutput", "FloatType", operands.output_type)
      .set("kNanCodes", nan_codes_of(x.element()))
      .set("kSpan", span)
      .set("kTradesHalves", may_trade && span == 8)
      .set("kRows", band)
      .set("kHasDepth", has_depth)
      .set("kSlidesAlongRows", pooling.inner % span != 0)
      .launch("pool", ceil_div(arguments.indices / span, kThreads), kThreads, arguments);
}

}  // namespace fewbits::quant::cuda
