// Decides whether a tensor can take the loop of micro_encoder.h, and prepares its constants.
#include <algorithm>

#include "quant/cpu/level_stages.h"
#include "quant/cpu/segments.h"
#include "quant/level_recipe.h"

namespace fewbits::quant::cpu {
namespace {

bool suits(const LevelRecipe& recipe, const LevelCall& call) {
  if (call.operation != Operation::kQuantize ||
      !has_micro_exponents(recipe.nesting, recipe.cast.element->codec)) {
    return false;
  }
  const Blocking& blocking = call.levels.scales[recipe.nesting.scale_count - 1].blocking;
  const int64_t run = blocking.block[2];
  return is_equal_runs(blocking) && run >= kCoarse && run <= kChunk / 8 && (run & (run - 1)) == 0 &&
         blocking.elements() % kPadding == 0 &&
         call.operands.blocking.row_length == blocking.elements();
}

}  // namespace

bool quantize_with_micro_exponents(const LevelRecipe& recipe, const LevelCall& call) {
  if (!suits(recipe, call)) return false;
  const Nesting& nesting = recipe.nesting;
  const Operands& operands = call.operands;
  const LevelBuffer* levels = call.levels.scales;
  const int top = nesting.scale_count - 1;
  const Stages& stages = FB_ACTIVE_ISA(kStages);
  const LevelStages& level_stages = FB_ACTIVE_ISA(kLevelStages);
  const Codec& element = recipe.cast.element->codec;
  int64_t runs[kMostLevels];
  for (int index = 0; index <= top; ++index) runs[index] = levels[index].blocking.block[2];
  const EncodeMicro encode = level_stages.micro_encoder(operands.input_type, runs, top + 1,
                                                        element.rounding == Rounding::kNearestAway);
  if (!encode) return false;

  // The key of a magnitude is its own bits.
  alignas(64) int32_t finest[kChunk / 2 + kPadding], keys[kChunk / kCoarse + kPadding];
  alignas(64) int32_t codes[kChunk / kCoarse + kPadding];
  alignas(64) float inverses[kChunk / kCoarse + kPadding];
  const float* reaches = reinterpret_cast<const float*>(keys);
  const float over_step = steps_in_one(element);
  MicroScaling scaling{{micro_exponent(nesting.scales[0]), micro_exponent(nesting.scales[top - 1])},
                       {},
                       reinterpret_cast<const float*>(finest),
                       inverses,
                       __builtin_ctzll(runs[top]),
                       over_step,
                       float(element.highest) * over_step,
                       1 << (element.bits - 1)};
  const Level& level = nesting.scales[top];
  for (int64_t first = 0, end = operands.blocking.elements(); first < end; first += kChunk) {
    const int count = int(std::min<int64_t>(kChunk, end - first));
    const int fine_blocks = count / int(runs[0]), blocks = count / int(runs[top]);
    const Values x = values_from(operands.input_type, operands.input, first);
    std::fill_n(finest, fine_blocks + kPadding, 0);
    std::fill_n(keys, blocks + kPadding, 0);
    std::fill_n(inverses, blocks + kPadding, 1.0f);
    stages.measure(x, int(runs[0]), fine_blocks, {finest, nullptr});
    stages.measure({finest, FloatType::kFloat32}, int(runs[top] / runs[0]), blocks,
                   {keys, nullptr});
    level_stages.choose_upper(nesting, level, element, reaches, blocks, codes, inverses);
    if (!level_stages.invert(nesting, reaches, kLeastMicroScale, kMostMicroScale, blocks, inverses))
      return false;

    const int bits = level.format.bits;
    stages.pack(codes, blocks, bits, levels[top].codes + first / runs[top] / 8 * bits);
    for (int i = 0; i < top; ++i) scaling.codes[i] = levels[i].codes + first / runs[i] / 8;
    encode(scaling, x, count, {operands.codes + first / 8 * element.bits, element.bits});
  }
  return true;
}

}  // namespace fewbits::quant::cpu
