// Lanes run along N. A few vectors of sums stay in registers for a whole instruction.
#include "gemm/cpu/tensor_core_sum.h"

#include "gemm/tensor_core_sum.h"
#include "numeric/cpu/doubles.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {
namespace {

using namespace numeric;

constexpr int kVectors = 4;
static_assert(kSummedColumns % (kVectors * kDoubleLanes) == 0);

FB_INLINE void add_to_block(const TensorCoreSum& core, int products, const Window& block,
                            int first_k, SummedTile& tile) {
  for (int column = 0; column < block.columns; column += kVectors * kDoubleLanes) {
    for (int row = 0; row < block.rows; ++row) {
      const auto a = [&](int, int k) FB_LAMBDA {
        return Term<Doubles>{splat<Doubles>(tile.a[0][row][first_k + k]),
                             splat<Doubles>(tile.a[1][row][first_k + k])};
      };
      const auto b = [&](int j, int k) FB_LAMBDA {
        const int at = column + j * kDoubleLanes;
        return Term<Doubles>{numeric::load<Doubles>(&tile.b[0][first_k + k][at]),
                             numeric::load<Doubles>(&tile.b[1][first_k + k][at])};
      };
      RunningSums<Doubles, 1, kVectors> sums;
      __builtin_memcpy(&sums, &tile.sums[row][column], sizeof sums);
      sums.add_instruction(core, products, a, b);
      __builtin_memcpy(&tile.sums[row][column], &sums, sizeof sums);
    }
  }
}

void add_instruction(const Accumulator& accumulator, const Window& block, int first_k,
                     SummedTile& tile) {
  TensorCoreSum core = accumulator.tensor_core;
  if (core.vendor != Vendor::kNvidia || core.group != 1) {
    return add_to_block(core, accumulator.chunk, block, first_k, tile);
  }
  // As constants, these take the branches out of the commonest loops.
  core.vendor = Vendor::kNvidia, core.group = 1;
  add_to_block(core, accumulator.chunk, block, first_k, tile);
}

}  // namespace

const TensorCoreLoops kTensorCoreLoops = {add_instruction};

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
