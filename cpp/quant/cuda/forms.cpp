// Writes the constants of the kernels in forms.cuh, and launches them.
#include "quant/cuda/form_arguments.h"
#include "quant/cuda/launch.h"

namespace fewbits::quant::cuda {
namespace {

bool looks_up_codes(const Codec& codec) {
  return codec.kind == Kind::kHiFloat8 && codec.rounding == Rounding::kNearestAway &&
         codec.overflow == Overflow::kSaturate;
}

Source source_for(const Recipe* const (&recipes)[2], const FormArguments& arguments,
                  runtime::Stream& stream) {
  const Forms& forms = arguments.forms;
  Arguments shared{};
  shared.operands = forms.of[forms.of[1].operands.stored_seed != nullptr].operands;
  shared.operands.input_type = forms.input_type;
  Source source("forms.cuh", shared, stream);
  source.set("kIsStack", forms.matrices > 1);
  for (int side = 0; side < 2; ++side) {
    const char* name = side ? "Transposed" : "Straight";
    if (!recipes[side]) {
      source.define("", concat("  using ", name, " = cuda::Absent;\n"));
      continue;
    }
    const Form& form = forms.of[side];
    const Recipe& recipe = *recipes[side];
    const int32_t length = side ? forms.rows : forms.columns;
    const bool is_stochastic = recipe.element->codec.rounding == Rounding::kStochastic;
    const int32_t unit = std::max(form.rotation.length, is_stochastic ? 8 : 1);
    uint32_t* const* keys = arguments.tensor_keys;
    // The second line's random bits start here, which need not be where a counter does.
    Operands operands = form.operands;
    operands.offset = length;
    source.nest(name, [&] {
      source.describe_conversion(Operation::kQuantize, recipe, operands)
          .set("kInput", "FloatType", forms.input_type)
          .set("kEncoder", "cuda::Encoder", encoder_for(recipe, form.operands))
          .set("kLooksUpCodes", looks_up_codes(recipe.element->codec))
          .set("kTradesHalves", false)
          .set("kExists", true)
          .set("kSide", side)
          .set("kBlock", "FormBlock", form.block)
          .set("kRun", form.run)
          .set("kRotation", form.rotation.length)
          .set("kIsRagged", length % unit != 0)
          .set("kMeasuresTensor", keys[side] && (side == 0 || keys[1] != keys[0]))
          .set("kIsGivenLargest", forms.largest != nullptr)
          .set("kIsWidened", form.is_widened)
          .set("kWide", "FloatType", form.wide_scale ? FloatType::kFloat16 : FloatType::kBfloat16)
          .set("kTallies", form.tally != nullptr);
    });
  }
  return source;
}

// Gives cleared keys to the forms that need them. Returns whether there are any.
bool place_keys(const Recipe* const (&recipes)[2], FormArguments& arguments,
                runtime::Stream& stream) {
  const Forms& forms = arguments.forms;
  int64_t of_tensor[2] = {}, of_lines[2] = {};
  for (int side = 0; side < 2; ++side) {
    if (!recipes[side]) continue;
    const FormBlock block = forms.of[side].block;
    const bool spans_tensor = recipes[side]->scaling.has_global || block == FormBlock::kTensor;
    const int64_t matrices = forms.matrices, tensors = block == FormBlock::kTensor ? matrices : 1;
    if (spans_tensor && !forms.largest) of_tensor[side] = tensors * kTensorKeys;
    if (block == FormBlock::kLine) of_lines[side] = matrices * (side ? forms.columns : forms.rows);
  }
  const int64_t bytes = 4 * (of_tensor[0] + of_tensor[1] + of_lines[0] + of_lines[1]);
  if (bytes == 0) return false;
  auto* next = static_cast<uint32_t*>(stream.scratch(bytes));
  stream.zero(next, bytes);
  const auto take = [&](int64_t count) { return count ? (next += count) - count : nullptr; };
  for (int side = 0; side < 2; ++side) {
    arguments.tensor_keys[side] = take(of_tensor[side]);
    arguments.line_keys[side] = take(of_lines[side]);
  }
  const bool is_rotated = forms.of[0].rotation.length || forms.of[1].rotation.length;
  if (of_tensor[0] == of_tensor[1] && !is_rotated) {
    arguments.tensor_keys[1] = arguments.tensor_keys[0];
  }
  return true;
}

}  // namespace

void quantize_forms(const Recipe* const (&recipes)[2], const Forms& forms,
                    runtime::Stream& stream) {
  FormArguments arguments{forms, {}, {}};
  const int64_t tiles = int64_t{forms.matrices} * ceil_div(forms.rows, kFormTile) *
                        ceil_div(forms.columns, kFormTile);
  const int tile_bytes = tile_offset(kFormTile, 0, bytes_of(forms.input_type));
  if (place_keys(recipes, arguments, stream)) {
    source_for(recipes, arguments, stream)
        .share(tile_bytes)
        .launch("measure_forms", tiles, kThreads, arguments);
  }
  source_for(recipes, arguments, stream)
      .share(tile_bytes + sizeof(FormTables))
      .launch("convert_forms", tiles, kThreads, arguments, "256, cuda::kFormBlocksPerSm<Config>");
}

}  // namespace fewbits::quant::cuda
