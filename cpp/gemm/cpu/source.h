// A Source gives the kernels windows of an operand, with K along each row. An operand that is not a
// matrix in memory, such as a convolution's patches, overrides the virtual functions.
#pragma once

#include <memory>

#include "gemm/cpu/reader.h"

namespace fewbits::gemm::cpu {

// Every `out` needs as much room as Reader::read asks for.
class Source {
 public:
  Source(const Kernels& kernels, const Operand& operand);
  Source(const Kernels& kernels, const Factor& factor);
  virtual ~Source() = default;

  // Writes the dequantized values.
  virtual void floats(const Window& window, Rows<float> out) const;
  // Writes the codes as words. They must be integers of up to 8 bits.
  virtual void integers(const Window& window, IntegerForm form, Rows<int32_t> out) const;
  // Returns the window's own memory if it already holds exactly those words, and otherwise null.
  virtual Rows<const int32_t> in_place(const Window& window, Arithmetic arithmetic,
                                       IntegerForm form) const;
  // Returns the memory that a window will be read from, which may be empty.
  virtual PrefetchRange upcoming(const Window& window) const { return values.upcoming(window); }

  // Returns the integer codes as bytes, in place if possible. A copy is valid until the thread's
  // next call.
  Rows<const uint8_t> bytes(const Window& window) const;

  // Returns the form that needs no flip, if the instruction set allows one.
  IntegerForm own_form() const;
  // Returns the form that this operand needs when the other operand has the form `other`.
  IntegerForm form_against(IntegerForm other) const;
  bool has_zeros(IntegerForm form) const { return form.flip || zero_points.has_effect(); }
  // Returns whether each matrix of the batch has at most one zero point.
  bool has_one_zero() const {
    return zero_points.rows_are_equal() && zero_points.run() == kEndlessRun;
  }
  int32_t only_zero(const BatchIndex& batch, IntegerForm form) const {
    return load_or(0, zero_points.matrix(), batch, 0, 0) + form.shift();
  }
  // Writes the zero point of the integers in that form, densely, for each row and each `segment`
  // columns.
  void zeros(const Window& window, IntegerForm form, int segment, int32_t* out) const;

  // Writes the value of one integer step, in the same order.
  void steps(const Window& window, int segment, float* out) const;

  // Returns the finest level of the biases, or null.
  const Reader* biases() const {
    return nested_ && nested_->biases.has_effect() ? &nested_->biases : nullptr;
  }

 private:
  struct Nested {
    Nested(const Kernels& kernels, const Factor& factor);
    const Reader scales_3, scales_2, biases_3, biases_2, biases;
  };

  Source(const Kernels& kernels, const Operand& operand, const Factor* nested);

  const std::unique_ptr<Nested> nested_;

 public:
  const Reader values, scales, zero_points;

 protected:
  // Transposes column-major bytes. The result is valid until the thread's next call of this or of
  // bytes().
  Rows<const uint8_t> transposed(Rows<const uint8_t> by_column, int rows, int columns) const;

  const Kernels& kernels_;
};

}  // namespace fewbits::gemm::cpu
