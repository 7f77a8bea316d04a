// A Source gives the kernels windows of an operand, with K along each row. An operand that is not a
// matrix in memory, such as a convolution's patches, overrides the virtual functions.
#pragma once

#include <memory>
#include <optional>

#include "gemm/cpu/reader.h"

namespace fewbits::gemm::cpu {

// Returns whether the matrix's transpose is K-major and the matrix itself is not.
inline bool has_k_major_transpose(const Matrix& matrix) {
  return !is_k_major(matrix) && is_contiguous_along(matrix, matrix.row, matrix.column);
}

// Unless the operand is K-major, every `out` must have room for whole squares of kSpareWords a
// side.
class Source {
 public:
  Source(const Kernels& kernels, const Operand& operand);
  Source(const Kernels& kernels, const Factor& factor, ScalePart part = ScalePart::kWhole);
  virtual ~Source();

  // Writes the dequantized values.
  virtual void floats(const Window& window, Rows<float> out) const;
  // Writes the values less their zero points.
  virtual void centred(const Window& window, Rows<float> out) const;
  // These two write words of two numbers: the dequantized values, rounded to nearest, or one digit
  // of the centred integers. What follows the last column may be anything. The first returns
  // whether any of its numbers could be tiny (panel_job.h).
  virtual bool bfloat16s(const Window& window, Rows<int32_t> out) const;
  void halfwords(const Window& window, Digit digit, Rows<int32_t> out) const;
  // Writes the codes as words. They must be integers of up to 8 bits.
  virtual void integers(const Window& window, IntegerForm form, Rows<int32_t> out) const;
  // Returns the window's own memory if it already holds exactly those words, and otherwise null.
  virtual Rows<const int32_t> in_place(const Window& window, Arithmetic arithmetic,
                                       IntegerForm form) const;
  // Returns the memory that a window will be read from, which may be empty.
  virtual PrefetchRange upcoming(const Window& window) const { return values.upcoming(window); }

  // Returns the integer codes as bytes, in place if possible. A copy is valid until the thread's
  // next call.
  virtual Rows<const uint8_t> bytes(const Window& window) const;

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
  virtual void zeros(const Window& window, IntegerForm form, int segment, int32_t* out) const;

  // Writes the value of one integer step, in the same order.
  virtual void steps(const Window& window, int segment, float* out) const;

  // Returns the operand's transpose if that is K-major and the operand is not, and otherwise null.
  const Source* transposed() const;

  // Returns the finest level of the biases, or null.
  const Reader* biases() const {
    return nested_ && nested_->biases.has_effect() ? &nested_->biases : nullptr;
  }

 private:
  struct Nested {
    Nested(const Kernels& kernels, const Factor& factor);
    const Reader scales_3, scales_2, biases_3, biases_2, biases;
  };

  struct Transposed;

  Source(const Kernels& kernels, const Operand& operand, const Factor* nested, ScalePart part);

  // Has read(source, window, out) write floats, by way of the transpose if there is one.
  template <class Read>
  void in_memory_order(const Window& window, Rows<float> out, const Read& read) const;
  // Has read(piece, floats) decode pieces that fit L1, and narrow(floats, rows, count, out) store
  // them.
  template <class Read, class Narrow>
  void narrowed(const Window& window, Rows<int32_t> out, const Read& read,
                const Narrow& narrow) const;
  void floats_in_passes(const Window& window, Rows<float> out) const;
  // Returns the window's entries if its codes can be dequantized in one pass.
  std::optional<BlockEntries> block_entries(const Window& window) const;

  const std::unique_ptr<Nested> nested_;

 public:
  const Reader values, scales, zero_points;

 protected:
  // Transposes column-major bytes. The result is valid until the thread's next call of this or of
  // bytes().
  Rows<const uint8_t> transposed_bytes(Rows<const uint8_t> by_column, int rows, int columns) const;

  const Kernels& kernels_;

 private:
  std::unique_ptr<const Transposed> transposed_;
};

}  // namespace fewbits::gemm::cpu
