#include "gemm/cpu/reader.h"

#include <algorithm>
#include <cmath>

#include "gemm/cpu/scratch.h"

namespace fewbits::gemm::cpu {

int32_t run_of(const Axis& axis) {
  return axis.is_constant() ? kEndlessRun : axis.step == 0 ? axis.run : 1;
}

bool is_contiguous_along(const Matrix& matrix, const Axis& along, const Axis& across) {
  int64_t strides = across.stride;
  for (const Axis& axis : matrix.batch) strides |= axis.stride | axis.step;
  return along.run == 1 && along.stride == matrix.element.bits && across.run == 1 &&
         strides % 8 == 0;
}

float part_of(float scale, ScalePart part) {
  if (part == ScalePart::kWhole) return scale;
  const float binade = bit_cast<float>(bit_cast<int32_t>(scale) & 0x7f800000);
  // A smaller power would take small values below the range of bfloat16.
  const float power = scale == 0 || std::isinf(binade) ? 1 : std::max(binade, 0x1p-100f);
  return part == ScalePart::kPower ? power : scale / power;
}

Reader::Reader(const Kernels& kernels, const Matrix& matrix, float if_absent, const float* factor,
               const Reader* above, ScalePart part)
    : kernels_(kernels),
      matrix_(matrix),
      above_(above && above->matrix_.is_present() ? above : nullptr),
      height_(above_ ? above_->height_ + 1 : 0),
      if_absent_(if_absent),
      has_factor_(factor && !above_),
      part_(part),
      run_(matrix.is_present() ? run_of(matrix.column) : kEndlessRun) {
  kernels.prepare_format(matrix.element, format_);
  if (has_factor_) format_.factor = *factor;
}

Rows<const uint8_t> Reader::bytes(const Window& window) const {
  return {matrix_.data + matrix_.offset(window.batch, window.first_row, window.first_column) / 8,
          matrix_.row.stride / 8};
}

bool Reader::has_gaps() const {
  const int bits = matrix_.element.bits;
  return matrix_.column.run > 1 && matrix_.column.step == bits &&
         (bits == 8 || bits == 16 || bits == 32);
}

void Reader::copy_row(const Window& window, int row, uint8_t* out) const {
  const Axis& column = matrix_.column;
  const int64_t size = column.step / 8, run = column.run * size;
  int64_t skipped = window.first_column % column.run * size;
  int64_t start = matrix_.offset(window.batch, window.row(row), window.first_column) / 8 - skipped;
  for (int64_t left = window.columns * size; left > 0; start += column.stride / 8, skipped = 0) {
    const int64_t length = std::min(left, run - skipped);
    out = std::copy_n(matrix_.data + start + skipped, length, out);
    left -= length;
  }
}

PrefetchRange Reader::upcoming(const Window& window) const {
  if (!is_k_major(matrix_)) return {};
  return {bytes(window), window.rows, window.columns * format_.bits / 8};
}

int Reader::entry_count(const Window& window) const {
  return (window.first_column + window.columns - 1) / run_ - window.first_column / run_ + 1;
}

void Reader::read_present(const Window& window, int count, Rows<float> out) const {
  const Axis &row = matrix_.row, &column = matrix_.column;
  const int64_t bits = format_.bits;
  const bool is_stream = format_.decoder != Format::Decoder::kNone &&
                         (count == 1 || (column.stride == bits && column.run == run_));
  const int64_t origin = matrix_.offset(window.batch, 0, window.first_column);
  const int64_t start = origin + row.offset(window.first_row);
  if (is_stream && row.run == 1 && start % 8 == 0 && !window.places) {
    const Rows<const uint8_t> codes = bytes(window);
    if (row.stride == count * bits && out.pitch == count && window.rows * out.pitch < INT32_MAX) {
      return kernels_.decode(format_, codes, 1, window.rows * count, out);
    }
    if (row.stride % 8 == 0) return kernels_.decode(format_, codes, window.rows, count, out);
  }
  thread_local Scratch scratch;
  uint8_t* const closed = has_gaps() && format_.decoder != Format::Decoder::kNone
                              ? scratch.reserve<uint8_t>(count * bits / 8)
                              : nullptr;
  const int32_t first_entry = window.first_column / run_;
  const int64_t column_zero = origin - column.offset(window.first_column);
  for (int64_t i = 0, previous = -1; i < window.rows; ++i) {
    const int64_t down = row.offset(window.row(static_cast<int>(i)));
    if (down == previous) {
      std::copy_n(out[i - 1], count, out[i]);
    } else if (is_stream && (origin + down) % 8 == 0) {
      kernels_.decode(format_, {matrix_.data + (origin + down) / 8, 0}, 1, count, out.from(i));
    } else if (closed) {
      copy_row(window, static_cast<int>(i), closed);
      kernels_.decode(format_, {closed, 0}, 1, count, out.from(i));
    } else {
      for (int j = 0; j < count; ++j) {
        out[i][j] =
            format_.factor *
            load<float>(matrix_, column_zero + down + column.offset((first_entry + j) * run_));
      }
    }
    previous = down;
  }
}

// Takes whole rows of a level of integers, as GGUF's formats have, through one loop. Returns
// whether it did.
bool Reader::read_under_integers(const Window& window, int count, Rows<float> out) const {
  const int bits = format_.bits, ratio = above_->run_ / run_;
  if (!matrix_.element.is_integer() || bits > 8 || bits % 2 != 0 || (ratio & (ratio - 1)) != 0 ||
      window.first_column != 0 || count % ratio != 0 || count % 8 != 0 || out.pitch != count ||
      matrix_.column.stride != bits || matrix_.column.run != run_ || matrix_.row.run != 1 ||
      matrix_.row.stride != int64_t{count} * bits || matrix_.offset(window.batch, 0, 0) % 8 != 0 ||
      above_->entry_count(window) != count / ratio || int64_t{window.rows} * count > INT32_MAX) {
    return false;
  }
  thread_local Scratch scratch[kBiasLevels];
  const Rows<float> factors = scratch[height_].reserve_rows<float>(window.rows, count / ratio);
  above_->read_entries(window, factors);
  // The loop reads past its codes, so it takes the last few from a copy.
  const int total = window.rows * count, most = greater(total - 4 * kSpareWords, 0);
  const int direct = most - most % greater(ratio, kSpareWords);
  const uint8_t* stream = bytes(window).data;
  kernels_.decode_under(format_, stream, direct, factors.data, ratio, out.data);
  thread_local Scratch tail;
  uint8_t* copy = tail.reserve<uint8_t>(total - direct + kSpareWords);
  std::copy_n(stream + direct / 8 * bits, (total - direct) / 8 * bits, copy);
  kernels_.decode_under(format_, copy, total - direct, factors.data + direct / ratio, ratio,
                        out.data + direct);
  return true;
}

void Reader::read_entries(const Window& window, Rows<float> out) const {
  const int count = entry_count(window);
  if (above_ && read_under_integers(window, count, out)) return;
  read_own(window, count, out);
  for (int i = 0; part_ != ScalePart::kWhole && i < window.rows; ++i) {
    for (int j = 0; j < count; ++j) out[i][j] = part_of(out[i][j], part_);
  }
  if (!above_) return;
  thread_local Scratch scratch[kBiasLevels];
  const Rows<float> factors = scratch[height_].reserve_rows<float>(window.rows, count);
  Window whole_runs = window;
  whole_runs.first_column -= window.first_column % run_;
  whole_runs.columns += window.first_column % run_;
  above_->combine(Combine::kAssign, whole_runs, factors, run_);
  kernels_.combine(Combine::kMultiply, factors, 1, 0, 1, window.rows * count, out);
}

void Reader::read_own(const Window& window, int count, Rows<float> out) const {
  if (count > 1 || !rows_are_equal()) return read_present(window, count, out);
  const float value =
      format_.factor * load_or(if_absent_, matrix_, window.batch, 0, window.first_column);
  if (out.pitch == 1)
    return kernels_.combine(Combine::kAssign, {&value, 0}, kEndlessRun, 0, 1, window.rows, out);
  for (int i = 0; i < window.rows; ++i) *out[i] = value;
}

Rows<const float> Reader::entries_in_place(const Window& window) const {
  const int count = entry_count(window);
  const bool are_dense =
      matrix_.row.run == 1 && matrix_.row.stride == 32 * int64_t{count} &&
      (count == 1 || (matrix_.column.stride == 32 && matrix_.column.run == run_));
  if (format_.decoder != Format::Decoder::kFloat32 || has_factor_ || above_ || !are_dense)
    return {};
  return {reinterpret_cast<const float*>(bytes(window).data), count};
}

void Reader::combine(Combine how, const Window& window, Rows<float> values, int unit) const {
  if (how != Combine::kAssign && !has_effect()) return;
  thread_local Scratch scratch[kBiasLevels];
  Window distinct = window;
  if (rows_are_equal()) distinct.rows = 1;
  Rows<float> entries = scratch[height_].reserve_rows<float>(distinct.rows, entry_count(window));
  read_entries(distinct, entries);
  if (rows_are_equal()) entries.pitch = 0;
  const bool is_endless = entry_count(window) == 1;
  kernels_.combine(how, entries, is_endless ? kEndlessRun : run_ / unit,
                   is_endless ? 0 : window.first_column % run_ / unit, window.rows,
                   (window.columns - 1) / unit + 1, values);
}

void Reader::read(const Window& window, Rows<float> out) const {
  run_ == 1 ? read_entries(window, out) : combine(Combine::kAssign, window, out);
}

}  // namespace fewbits::gemm::cpu
