// Hands the kernels windows of an operand, K along the rows. An operand that is not a matrix in
// memory, such as a convolution's patches, overrides the virtual functions.
#pragma once

#include "gemm/cpu/reader.h"

namespace fewbits::gemm::cpu {

// Every `out` needs the room that Reader::read does.
class Source {
 public:
  Source(const Kernels& kernels, const Operand& operand);
  virtual ~Source() = default;

  // Dequantized.
  virtual void floats(const Window& window, Rows<float> out) const;
  // The codes, which must be integers of up to 8 bits, as words.
  virtual void integers(const Window& window, IntegerForm form, Rows<int32_t> out) const;
  // The window itself, if its memory already holds just those words; else null.
  virtual Rows<const int32_t> in_place(const Window& window, Arithmetic arithmetic,
                                       IntegerForm form) const;
  // The memory that a window will be read from. It may be empty.
  virtual Upcoming upcoming(const Window& window) const { return values.upcoming(window); }

  // The integer codes as bytes, where they lie if they can. Good until the thread's next call.
  Rows<const uint8_t> bytes(const Window& window) const;

  // The form that needs no flip, where the instruction set allows; and that for the other operand.
  IntegerForm own_form() const;
  IntegerForm form_against(IntegerForm other) const;
  bool has_zeros(IntegerForm form) const { return form.flip || zero_points.has_effect(); }
  // Whether each matrix of the batch has a single zero point, or none.
  bool has_one_zero() const {
    return zero_points.rows_are_equal() && zero_points.run() == kEndlessRun;
  }
  int32_t only_zero(const BatchIndex& batch, IntegerForm form) const {
    return load_or(0, zero_points.matrix(), batch, 0, 0) + form.shift();
  }
  // The zero point of the integers in that form, for each row and `segment` columns, densely.
  void zeros(const Window& window, IntegerForm form, int segment, int32_t* out) const;

  // Likewise, what one unit of those integers stands for.
  void steps(const Window& window, int segment, float* out) const;

  const Reader values, scales, zero_points;

 protected:
  // The bytes of `columns` lines as `rows` rows. Good until the thread's next call, or bytes().
  Rows<const uint8_t> transposed(Rows<const uint8_t> lines, int rows, int columns) const;

  const Kernels& kernels_;
};

}  // namespace fewbits::gemm::cpu
