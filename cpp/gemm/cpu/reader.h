// Reads windows of a Matrix as floats: with vectors where its packing allows, else one at a time.
#pragma once

#include "gemm/cpu/kernels.h"

namespace fewbits::gemm::cpu {

struct Window {
  BatchIndex batch;
  int32_t first_row, rows, first_column, columns;
};

// How many neighbours along an axis share one entry.
inline constexpr int32_t kEndlessRun = INT32_MAX;
int32_t run_of(const Axis& axis);

// Whether `along` is an unbroken bit stream, and each line of it starts on a byte.
bool has_byte_aligned_lines(const Matrix& matrix, const Axis& along, const Axis& across);

inline bool is_k_major(const Matrix& matrix) {
  return has_byte_aligned_lines(matrix, matrix.column, matrix.row);
}

class Reader {
 public:
  // An absent matrix reads as `if_absent`. All is multiplied by `*factor`, if there is one.
  Reader(const Kernels& kernels, const Matrix& matrix, float if_absent = 0,
         const float* factor = nullptr);

  const Matrix& matrix() const { return matrix_; }
  const Format& format() const { return format_; }
  bool has_effect() const { return matrix_.is_present() || has_factor_; }
  int32_t run() const { return run_; }
  bool rows_are_equal() const { return !matrix_.is_present() || matrix_.row.is_constant(); }

  // Where the window's rows start. The row axis must have no runs, and keep to whole bytes.
  Rows<const uint8_t> bytes(const Window& window) const;

  // Empty unless the matrix is_k_major.
  Upcoming upcoming(const Window& window) const;

  int entry_count(const Window& window) const;
  // One float for each run that the window touches.
  void read_entries(const Window& window, Rows<float> out) const;
  // Those where they lie, if they are dense float32; else null.
  Rows<const float> entries_in_place(const Window& window) const;
  // Combines each of `values` with its element. A value stands for `unit` columns, which must not
  // straddle a run.
  void combine(Combine how, const Window& window, Rows<float> values, int unit = 1) const;
  // Each element, by way of a transposition where the matrix is column-major. `out` must have room
  // for whole squares of kSpareWords a side, unless the matrix is_k_major.
  void read(const Window& window, Rows<float> out) const;

 private:
  void read_present(const Window& window, int count, Rows<float> out) const;

  const Kernels& kernels_;
  const Matrix& matrix_;
  const float if_absent_;
  const bool has_factor_;
  const int32_t run_;
  Format format_;
};

}  // namespace fewbits::gemm::cpu
