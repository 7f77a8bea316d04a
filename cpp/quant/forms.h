// A training layer sums a matrix along its rows in one product, and along its columns in another.
// So it needs two forms of it: the quantized matrix, and its quantized transpose. In a stack of
// matrices, each has its own forms and scales, and they share only a global scale.
#pragma once

#include "quant/operands.h"
#include "quant/rotation.h"
#include "quant/tally.h"

namespace fewbits::quant {

// The length of a form's lines is a multiple of this, and so is that of each block.
inline constexpr int kFormSpan = 16;
// A run, a square tile or a rotation is a power of two up to this.
inline constexpr int kFormTile = 128;

// A line is a row of the form, and so a row or a column of the matrix.
enum class FormBlock : int32_t { kRun, kSquare, kLine, kTensor };

struct Form {
  // These are the operands of quantizing the matrix or a dense copy of its transpose.
  Operands operands;
  FormBlock block;
  int32_t run;  // the side of a run or a square
  Rotation rotation;
  // A widened form has 16-bit floats in place of its codes, with the scales of any runs or squares
  // multiplied in. Float16 goes with a scale for the rest, and bfloat16 with none.
  bool is_widened;
  float* wide_scale;
  double* tally;  // optional
  // A quotient outside this range is clipped.
  Range<float> unclipped;
};

struct Forms {
  const void* input;
  // If it is given, this is the input's largest magnitude, in its type. No form is then rotated.
  const void* largest;
  FloatType input_type;
  int32_t matrices, rows, columns;
  // A line of the transpose has this many codes. Those past `rows` are zeros, which take no part
  // in a rotation, and no place among the random bits.
  int32_t padded_rows;
  Form of[2];  // The second is the transpose's. One that is not wanted has no codes.
};

}  // namespace fewbits::quant
