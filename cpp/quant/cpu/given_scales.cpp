// Stores given scales and zero points in their packed form, with no data to quantize.
#include <vector>

#include "quant/recipe.h"

namespace fewbits::quant::cpu {

void store_scales(const Recipe& recipe, Operands operands) {
  // A tensor of zeros with one element for each block gets the same scales.
  const int64_t blocks = operands.blocking.blocks();
  const std::vector<float> zeros(blocks);
  std::vector<uint32_t> codes(blocks);
  operands.blocking = make_blocking({1, 1, blocks}, {1, 1, 1}, blocks);
  operands.input_type = FloatType::kFloat32;
  operands.input = zeros.data();
  operands.codes = reinterpret_cast<uint8_t*>(codes.data());
  run(Operation::kQuantize, recipe, operands, 1);
}

}  // namespace fewbits::quant::cpu
