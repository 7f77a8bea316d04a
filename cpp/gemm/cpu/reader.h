// A Reader reads windows of a Matrix as floats. It uses vectors where the packing allows, and
// otherwise reads one element at a time.
#pragma once

#include "gemm/cpu/kernels.h"

namespace fewbits::gemm::cpu {

struct Window {
  BatchIndex batch;
  int32_t first_row, rows, first_column, columns;
  // If it is not null, it says how far each row lies from `first_row`, in rising order. Only the
  // matrices of the epilogue, which have no nested levels, are read at such places.
  const int32_t* places = nullptr;

  int32_t row(int i) const { return first_row + (places ? places[i] : i); }
  // Returns up to `most` of the rows, from the one numbered `first` on.
  Window some_rows(int first, int most) const {
    Window some = *this;
    some.rows = lesser(most, rows - first);
    if (places) {
      some.places += first;
    } else {
      some.first_row += first;
    }
    return some;
  }
};

// run_of returns how many neighbours along an axis share one entry, or kEndlessRun if all do.
inline constexpr int32_t kEndlessRun = INT32_MAX;
int32_t run_of(const Axis& axis);

// Returns whether the elements are contiguous along `along`, and each such row or column starts on
// a byte.
bool is_contiguous_along(const Matrix& matrix, const Axis& along, const Axis& across);

inline bool is_k_major(const Matrix& matrix) {
  return is_contiguous_along(matrix, matrix.column, matrix.row);
}

// A scale is a power of two times a mantissa. A number times the power has no more digits than
// before, and about the size that the whole scale would give it.
enum class ScalePart { kWhole, kPower, kMantissa };
float part_of(float scale, ScalePart part);

class Reader {
 public:
  // An absent matrix reads as `if_absent`. Every value is multiplied by `*factor`, if it is given.
  // A level is multiplied by the one above it instead, if that is present. The rows that its
  // entries are written to must then have no gaps. A part is for a scale with no level above.
  Reader(const Kernels& kernels, const Matrix& matrix, float if_absent = 0,
         const float* factor = nullptr, const Reader* above = nullptr,
         ScalePart part = ScalePart::kWhole);
  Reader(const Reader&) = delete;

  const Matrix& matrix() const { return matrix_; }
  const Format& format() const { return format_; }
  bool has_effect() const { return matrix_.is_present() || has_factor_; }
  const Reader* above() const { return above_; }
  int32_t run() const { return run_; }
  bool rows_are_equal() const { return !matrix_.is_present() || matrix_.row.is_constant(); }

  // Returns where the window's rows start. The row axis must have no runs, and its stride must be
  // whole bytes. The window has no `places`.
  Rows<const uint8_t> bytes(const Window& window) const;

  // Returns whether each row is made of contiguous runs of whole bytes, with gaps between them. A
  // data gradient's filters are, since the other groups' lie between their taps.
  bool has_gaps() const;
  // Copies such a row of the window, without the gaps.
  void copy_row(const Window& window, int row, uint8_t* out) const;

  // Returns the window's memory if the matrix is K-major, and otherwise an empty range.
  PrefetchRange upcoming(const Window& window) const;

  int entry_count(const Window& window) const;
  // Writes one float for each run that the window touches.
  void read_entries(const Window& window, Rows<float> out) const;
  // Returns the entries in place if they are dense float32, and otherwise null.
  Rows<const float> entries_in_place(const Window& window) const;
  // Combines each of `values` with its element. A value stands for `unit` columns, which must not
  // straddle a run.
  void combine(Combine how, const Window& window, Rows<float> values, int unit = 1) const;
  // Writes every element.
  void read(const Window& window, Rows<float> out) const;

 private:
  bool read_under_integers(const Window& window, int count, Rows<float> out) const;
  void read_own(const Window& window, int count, Rows<float> out) const;
  void read_present(const Window& window, int count, Rows<float> out) const;

  const Kernels& kernels_;
  const Matrix& matrix_;
  const Reader* const above_;
  const int height_;  // It counts the levels above, each of which needs scratch memory of its own.
  const float if_absent_;
  const bool has_factor_;
  const ScalePart part_;
  const int32_t run_;
  Format format_;
};

}  // namespace fewbits::gemm::cpu
