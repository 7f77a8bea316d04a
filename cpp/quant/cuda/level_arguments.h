// These are the arguments of the kernels for levels and rotations.
#pragma once

#include "quant/cuda/arguments.h"
#include "quant/levels.h"
#include "quant/rotation.h"

namespace fewbits::quant::cuda {

// Scales and biases are two chains of levels.
enum Chain : int32_t { kScales, kBiases };

struct LevelArguments : Arguments {
  static constexpr const char* kName = "LevelArguments";

  LevelBuffer levels[2][kMostLevels];
  Divisor extents[2][kMostLevels][3];
  Rotation rotation;

  // The passes hand these arrays on. Each has an entry for each block of its level.
  Ideal<float*> ideal;
  float* products[2][kMostLevels];
  BlockFactors<float*> factors;

  // One pass of a mean turns each block's `terms` numbers into `runs` sums.
  const float* summed;
  float* sums;
  int64_t terms, runs;
  float unit;
};

struct RotationArguments {
  static constexpr const char* kName = "RotationArguments";

  Rotation rotation;
  int64_t rows, length;
  int64_t warps_per_row;
  const void* input;
  void* output;
};

}  // namespace fewbits::quant::cuda
