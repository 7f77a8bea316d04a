// A LevelRecipe holds everything about the procedure of levels.h that does not depend on the
// tensor. The back ends that run one, and those that rotate, are declared here too.
#pragma once

#include <vector>

#include "quant/levels.h"
#include "quant/recipe.h"
#include "quant/rotation.h"

namespace fewbits::quant {

struct LevelRecipe {
  // `formats` has the codec of each level of scales, and then of each level of biases.
  LevelRecipe(const Recipe& cast, std::vector<Recipe::SharedCodec> formats, const Nesting& nesting);

  Recipe cast;  // It rounds the quotients, with no scale.
  std::vector<Recipe::SharedCodec> formats;
  Nesting nesting;
  // This defines kNesting, kElement and kOwnElement for NVRTC.
  std::string source;
};

// The finest scales, the global scale and the zero points lie where `operands` says. A rotation's
// runs must be consecutive in memory, and whole.
struct LevelCall {
  Operation operation;
  Operands operands;
  LevelBuffers levels;
  Rotation rotation;
};

// This is a rotation by itself, of a dense matrix along its rows. A result is kept finite in its
// type if float32 holds it.
struct RotationCall {
  Rotation rotation;
  bool is_inverse;
  int64_t rows, length;
  FloatType input_type, output_type;
  const void* input;
  void* output;
};

namespace cpu {
void run(const LevelRecipe& recipe, const LevelCall& call, int threads);
void rotate(const RotationCall& call, int threads);
// This is a quicker way on one thread. If it returns false, the general one must write everything.
bool quantize_with_micro_exponents(const LevelRecipe& recipe, const LevelCall& call);
}  // namespace cpu

namespace cuda {
void run(const LevelRecipe& recipe, const LevelCall& call, runtime::Stream& stream);
void rotate(const RotationCall& call, runtime::Stream& stream);
}  // namespace cuda

}  // namespace fewbits::quant
