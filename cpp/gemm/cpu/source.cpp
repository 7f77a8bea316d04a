#include "gemm/cpu/source.h"

#include <algorithm>

#include "gemm/cpu/scratch.h"

namespace fewbits::gemm::cpu {
namespace {

// Returns scratch memory for that many bytes, rounded up to whole squares of words.
Rows<int32_t> room_for_bytes(int64_t rows, int columns) {
  thread_local Scratch scratch;
  return scratch.reserve_rows<int32_t>(round_up(rows, kSpareWords),
                                       round_up(columns / 4 + 1, kSpareWords));
}

}  // namespace

Source::Nested::Nested(const Kernels& kernels, const Factor& factor)
    : scales_3(kernels, factor.upper_scales[1], 1, factor.global_scale),
      scales_2(kernels, factor.upper_scales[0], 1, factor.global_scale, &scales_3),
      biases_3(kernels, factor.biases[2]),
      biases_2(kernels, factor.biases[1], 0, nullptr, &biases_3),
      biases(kernels, factor.biases[0], 0, nullptr, &biases_2) {}

Source::Source(const Kernels& kernels, const Operand& operand)
    : Source(kernels, operand, nullptr) {}

Source::Source(const Kernels& kernels, const Factor& factor)
    : Source(kernels, factor, factor.is_nested() ? &factor : nullptr) {}

Source::Source(const Kernels& kernels, const Operand& operand, const Factor* nested)
    : nested_(nested ? std::make_unique<Nested>(kernels, *nested) : nullptr),
      values(kernels, operand.values),
      scales(kernels, operand.scales, 1, operand.global_scale,
             nested_ ? &nested_->scales_2 : nullptr),
      zero_points(kernels, operand.zero_points),
      kernels_(kernels) {}

void Source::floats(const Window& window, Rows<float> out) const {
  // A few rows at a time stay in L1 from one pass to the next.
  const bool has_passes = scales.has_effect() || zero_points.has_effect();
  const int at_once = has_passes && is_k_major(values.matrix()) ? 12 : window.rows;
  for (int row = 0; row < window.rows; row += at_once) {
    Window some = window;
    some.first_row += row;
    some.rows = std::min(at_once, window.rows - row);
    values.read(some, out.from(row));
    zero_points.combine(Combine::kSubtract, some, out.from(row));
    scales.combine(Combine::kMultiply, some, out.from(row));
    if (biases()) biases()->combine(Combine::kAdd, some, out.from(row));
  }
}

Rows<const uint8_t> Source::bytes(const Window& window) const {
  const Matrix& matrix = values.matrix();
  const int bits = matrix.element.bits;
  const bool is_signed = values.format().is_signed;
  const bool is_stream = is_k_major(matrix) && matrix.column.offset(window.first_column) % 8 == 0;
  if (is_stream && bits == 8) return values.bytes(window);

  if (bits == 8 && is_contiguous_along(matrix, matrix.row, matrix.column)) {
    const Rows<const uint8_t> by_column{values.bytes(window).data, matrix.column.stride / 8};
    return transposed(by_column, window.rows, window.columns);
  }
  const Rows<uint8_t> out = as_bytes(room_for_bytes(window.rows, window.columns));
  if (is_stream) {
    kernels_.unpack(bits, is_signed, values.bytes(window), window.rows, window.columns, out);
  } else {
    const uint64_t sign = uint64_t{is_signed} << (bits - 1);
    for (int i = 0; i < window.rows; ++i) {
      const int64_t start = matrix.offset(window.batch, window.first_row + i, 0);
      for (int j = 0; j < window.columns; ++j) {
        const int64_t bit = start + matrix.column.offset(window.first_column + j);
        out[i][j] = static_cast<uint8_t>((load_bits(matrix.data, bit, bits) ^ sign) - sign);
      }
    }
  }
  return out;
}

Rows<const uint8_t> Source::transposed(Rows<const uint8_t> by_column, int rows, int columns) const {
  thread_local Scratch scratch;
  const Rows<int32_t> words = room_for_bytes(rows, columns);
  const auto strip = scratch.reserve_rows<int32_t>(kSpareWords, round_up(rows, kSpareWords));
  for (int64_t j = 0; j < columns; j += 4 * kSpareWords) {
    int count = 0;
    for (int64_t k = j; count < kSpareWords && k < columns; k += 4) {
      kernels_.interleave_bytes(by_column.from(k),
                                static_cast<int>(std::min<int64_t>(4, columns - k)), rows,
                                strip[count++]);
    }
    kernels_.transpose(strip, count, rows, words.from(0, j / 4));
  }
  return as_bytes(words);
}

void Source::integers(const Window& window, IntegerForm form, Rows<int32_t> out) const {
  kernels_.fill_words(form, bytes(window), window.rows, window.columns, as_bytes(out));
}

Rows<const int32_t> Source::in_place(const Window& window, Arithmetic arithmetic,
                                     IntegerForm form) const {
  const bool holds_words =
      arithmetic == Arithmetic::kFloat
          ? values.format().decoder == Format::Decoder::kFloat32 && !scales.has_effect()
          : values.format().bits == 8 && kernels_.integers_per_word == 4 && !form.flip &&
                window.columns % 4 == 0;
  if (!holds_words || !is_k_major(values.matrix())) return {};
  const Rows<const uint8_t> rows = values.bytes(window);
  if ((reinterpret_cast<uintptr_t>(rows.data) | rows.pitch) % 4 != 0) return {};
  return {reinterpret_cast<const int32_t*>(rows.data), rows.pitch / 4};
}

IntegerForm Source::own_form() const {
  const bool is_signed = values.format().is_signed;
  return kernels_.signs == Signs::kBothSigned ? IntegerForm{true, !is_signed}
                                              : IntegerForm{is_signed, false};
}

IntegerForm Source::form_against(IntegerForm other) const {
  if (kernels_.signs != Signs::kOpposite) return own_form();
  return {!other.is_signed, other.is_signed == values.format().is_signed};
}

void Source::zeros(const Window& window, IntegerForm form, int segment, int32_t* out) const {
  const int32_t shift = form.shift();
  const int segments = (window.columns - 1) / segment + 1, count = window.rows * segments;
  if (!zero_points.has_effect()) return static_cast<void>(std::fill_n(out, count, shift));
  thread_local Scratch scratch;
  const Rows<float> points = scratch.reserve_rows<float>(window.rows, segments);
  zero_points.combine(Combine::kAssign, window, points, segment);
  for (int i = 0; i < count; ++i) out[i] = static_cast<int32_t>(points.data[i]) + shift;
}

void Source::steps(const Window& window, int segment, float* out) const {
  const int segments = (window.columns - 1) / segment + 1, fraction = values.format().fraction;
  scales.combine(Combine::kAssign, window, {out, segments}, segment);
  if (fraction == 0) return;
  const float step = numeric::power_of_two<float>(-fraction);
  kernels_.combine(Combine::kMultiply, {&step, 0}, kEndlessRun, 0, 1, window.rows * segments,
                   {out, 0});
}

}  // namespace fewbits::gemm::cpu
