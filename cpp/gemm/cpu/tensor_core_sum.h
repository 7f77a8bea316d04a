// This is the kernel that sums as a GPU's tensor cores do. Its arithmetic is in
// gemm/tensor_core_sum.h.
#pragma once

#include "gemm/cpu/reader.h"

namespace fewbits::gemm::cpu {

inline constexpr int kSummedRows = 128, kSummedColumns = 64, kSummedDepth = 64;

// Each operand's first plane has its terms' values, and the second their units.
struct SummedTile {
  alignas(64) double a[2][kSummedRows][kSummedDepth], b[2][kSummedDepth][kSummedColumns];
  alignas(64) double sums[kSummedRows][kSummedColumns];
};

struct TensorCoreLoops {
  // Adds the instruction that starts at `first_k` of the tile to the sums of a block of D.
  void (*add_instruction)(const Accumulator&, const Window& block, int first_k, SummedTile&);
};

FB_FOR_EACH_ISA(extern const TensorCoreLoops kTensorCoreLoops)

void multiply_as_tensor_cores(const Problem& problem, const Part& part, int threads);

}  // namespace fewbits::gemm::cpu
