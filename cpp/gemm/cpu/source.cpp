#include "gemm/cpu/source.h"

#include <algorithm>
#include <cstring>

#include "gemm/cpu/scratch.h"

namespace fewbits::gemm::cpu {
namespace {

// Returns scratch memory for that many bytes, rounded up to whole squares of words.
Rows<int32_t> room_for_bytes(Scratch& scratch, int64_t rows, int columns) {
  return scratch.reserve_rows<int32_t>(round_up(rows, kSpareWords),
                                       round_up(columns / 4 + 1, kSpareWords));
}

void copy_halfwords(Rows<const uint8_t> rows, const Window& window, Rows<int32_t> out) {
  for (int i = 0; i < window.rows; ++i) std::memcpy(out[i], rows[i], 2 * window.columns);
}

Factor transpose_of(Factor factor) {
  const auto turn = [](Matrix& matrix) { std::swap(matrix.row, matrix.column); };
  for (Matrix* each : {&factor.values, &factor.scales, &factor.zero_points}) turn(*each);
  for (Matrix& level : factor.upper_scales) turn(level);
  for (Matrix& level : factor.biases) turn(level);
  return factor;
}

}  // namespace

struct Source::Transposed {
  Transposed(const Kernels& kernels, const Factor& original, ScalePart part)
      : factor(transpose_of(original)), source(kernels, factor, part) {}

  const Factor factor;
  const Source source;
};

Source::Nested::Nested(const Kernels& kernels, const Factor& factor)
    : scales_3(kernels, factor.upper_scales[1], 1, factor.global_scale),
      scales_2(kernels, factor.upper_scales[0], 1, factor.global_scale, &scales_3),
      biases_3(kernels, factor.biases[2]),
      biases_2(kernels, factor.biases[1], 0, nullptr, &biases_3),
      biases(kernels, factor.biases[0], 0, nullptr, &biases_2) {}

Source::Source(const Kernels& kernels, const Operand& operand)
    : Source(kernels, operand, nullptr, ScalePart::kWhole) {}

Source::Source(const Kernels& kernels, const Factor& factor, ScalePart part)
    : Source(kernels, factor, factor.is_nested() ? &factor : nullptr, part) {}

Source::Source(const Kernels& kernels, const Operand& operand, const Factor* nested, ScalePart part)
    : nested_(nested ? std::make_unique<Nested>(kernels, *nested) : nullptr),
      values(kernels, operand.values),
      scales(kernels, operand.scales, 1, operand.global_scale,
             nested_ ? &nested_->scales_2 : nullptr, part),
      zero_points(kernels, operand.zero_points),
      kernels_(kernels) {
  const Matrix& matrix = operand.values;
  if (matrix.is_present() && has_k_major_transpose(matrix)) {
    transposed_ =
        std::make_unique<Transposed>(kernels, nested ? *nested : Factor{operand, {}, {}}, part);
  }
}

Source::~Source() = default;

const Source* Source::transposed() const { return transposed_ ? &transposed_->source : nullptr; }

template <class Read>
void Source::in_memory_order(const Window& window, Rows<float> out, const Read& read) const {
  if (!transposed_ || window.rows < 4) return read(*this, window, out);
  // Rows that lie a few apart are read with those between them.
  const int32_t first = window.row(0), span = window.row(window.rows - 1) - first + 1;
  if (span / window.rows > kSpareWords) return read(*this, window, out);
  thread_local Scratch scratch;
  constexpr int kStrip = 4 * kSpareWords;
  const Rows<float> strip = scratch.reserve_rows<float>(kStrip, round_up(span, kSpareWords));
  for (int j = 0, count; j < window.columns; j += count) {
    count = std::min(kStrip, window.columns - j);
    read(transposed_->source, {window.batch, window.first_column + j, count, first, span}, strip);
    for (int column = 0; span > window.rows && column < count; ++column) {
      for (int i = 1; i < window.rows; ++i) strip[column][i] = strip[column][window.row(i) - first];
    }
    kernels_.transpose(view_as<int32_t>(strip), count, window.rows,
                       view_as<int32_t>(out.from(0, j)));
  }
}

void Source::floats(const Window& window, Rows<float> out) const {
  in_memory_order(window, out, [&](const Source& source, const Window& some, Rows<float> to) {
    const auto entries = kernels_.dequantize_to_floats ? source.block_entries(some) : std::nullopt;
    if (!entries) return source.floats_in_passes(some, to);
    kernels_.dequantize_to_floats(source.values.format(), source.values.bytes(some), *entries,
                                  some.rows, some.columns, view_as<int32_t>(to));
  });
}

void Source::centred(const Window& window, Rows<float> out) const {
  in_memory_order(window, out, [](const Source& source, const Window& some, Rows<float> to) {
    source.values.read(some, to);
    source.zero_points.combine(Combine::kSubtract, some, to);
  });
}

std::optional<BlockEntries> Source::block_entries(const Window& window) const {
  const Format& format = values.format();
  const bool is_short = format.decoder == Format::Decoder::kTable && format.bits <= 4;
  // A vector's codes must lie within 16 bytes.
  const bool is_integer =
      format.is_integer && format.fraction == 0 && format.bits * kernels_.lanes <= 128;
  if (!(is_short || is_integer) || !is_k_major(values.matrix()) || window.first_column % 8 != 0 ||
      window.places) {
    return std::nullopt;
  }
  const int32_t run = scales.run();
  const int count = scales.entry_count(window);
  if ((zero_points.has_effect() && zero_points.run() != run) ||
      (biases() && biases()->run() != run) ||
      (count > 1 && (run % kernels_.lanes != 0 || window.first_column % run != 0))) {
    return std::nullopt;
  }
  const auto read = [&](const Reader* reader, Scratch& scratch) -> Rows<const float> {
    if (!reader) return {};
    const Rows<float> entries = scratch.reserve_rows<float>(window.rows, count);
    reader->read_entries(window, entries);
    std::fill_n(entries[window.rows], kSpareWords, 0.0f);
    return entries;
  };
  thread_local Scratch scratch[3];
  return BlockEntries{read(&scales, scratch[0]),
                      read(zero_points.has_effect() ? &zero_points : nullptr, scratch[1]),
                      read(biases(), scratch[2]), count > 1 ? run : kEndlessRun};
}

template <class Read, class Narrow>
void Source::narrowed(const Window& window, Rows<int32_t> out, const Read& read,
                      const Narrow& narrow) const {
  const int most_rows = transposed_ ? window.rows : 8;
  const int most_columns = transposed_ ? 2 * kSpareWords : window.columns;
  thread_local Scratch scratch;
  const auto floats = scratch.reserve_rows<float>(round_up(most_rows, kSpareWords),
                                                  round_up(most_columns, 2 * kSpareWords));
  for (int i = 0; i < window.rows; i += most_rows) {
    for (int j = 0; j < window.columns; j += most_columns) {
      const Window piece{window.batch, window.first_row + i, std::min(most_rows, window.rows - i),
                         window.first_column + j, std::min(most_columns, window.columns - j)};
      read(piece, floats);
      narrow(floats, piece.rows, piece.columns, out.from(i, j / 2));
    }
  }
}

bool Source::bfloat16s(const Window& window, Rows<int32_t> out) const {
  const Format& format = values.format();
  if (format.decoder == Format::Decoder::kBfloat16 && !scales.has_effect() &&
      is_k_major(values.matrix())) {
    copy_halfwords(values.bytes(window), window, out);
    return true;
  }
  const auto entries =
      kernels_.dequantize_to_bfloat16 && format.bits <= 4 ? block_entries(window) : std::nullopt;
  const auto least = [&](Rows<const float> each) {
    return each.data ? kernels_.least_size(each.data, window.rows * each.pitch) : 1.0f;
  };
  if (entries && (entries->run == 16 || entries->run % 32 == 0 || entries->run == kEndlessRun)) {
    const float table = std::min(kernels_.least_size(format.values, 16), least(entries->zeros));
    if (std::min(table, 1.0f) * least(entries->scales) >= kTinyBound &&
        least(entries->biases) >= kTinyBound) {
      kernels_.dequantize_to_bfloat16(format, values.bytes(window), *entries, window.rows,
                                      window.columns, out);
      // A difference of such numbers may be tiny, though not subnormal.
      const bool is_whole =
          values.matrix().element.is_integer() && zero_points.matrix().element.is_integer();
      return biases() || (zero_points.has_effect() && !is_whole);
    }
  }
  narrowed(
      window, out, [&](const Window& piece, Rows<float> to) { floats(piece, to); },
      kernels_.to_bfloat16);
  return true;
}

void Source::halfwords(const Window& window, Digit digit, Rows<int32_t> out) const {
  const Format& format = values.format();
  if (digit == Digit::kWhole && format.bits == 16 && format.is_signed &&
      !zero_points.has_effect() && is_k_major(values.matrix())) {
    return copy_halfwords(values.bytes(window), window, out);
  }
  narrowed(
      window, out, [&](const Window& piece, Rows<float> to) { centred(piece, to); },
      [&](auto... arguments) { kernels_.to_halfwords(digit, arguments...); });
}

void Source::floats_in_passes(const Window& window, Rows<float> out) const {
  // A few rows at a time stay in L1 from one pass to the next.
  const bool has_passes = scales.has_effect() || zero_points.has_effect();
  const int at_once = has_passes && is_k_major(values.matrix()) ? 12 : window.rows;
  for (int row = 0; row < window.rows; row += at_once) {
    const Window some = window.some_rows(row, at_once);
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

  if (transposed_) {
    const Window turned{window.batch, window.first_column, window.columns, window.first_row,
                        window.rows};
    return transposed_bytes(transposed_->source.bytes(turned), window.rows, window.columns);
  }
  thread_local Scratch scratch;
  const Rows<uint8_t> out = as_bytes(room_for_bytes(scratch, window.rows, window.columns));
  if (is_stream) {
    kernels_.unpack(bits, is_signed, values.bytes(window), window.rows, window.columns, out);
  } else if (values.has_gaps()) {
    for (int i = 0; i < window.rows; ++i) values.copy_row(window, i, out[i]);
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

Rows<const uint8_t> Source::transposed_bytes(Rows<const uint8_t> by_column, int rows,
                                             int columns) const {
  thread_local Scratch scratch, word_scratch;
  const Rows<int32_t> words = room_for_bytes(word_scratch, rows, columns);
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
  const Format& format = values.format();
  const bool is_plain = !scales.has_effect();
  const bool holds_words =
      arithmetic == Arithmetic::kFloat ? format.decoder == Format::Decoder::kFloat32 && is_plain
      : arithmetic == Arithmetic::kBfloat16
          ? format.decoder == Format::Decoder::kBfloat16 && is_plain && window.columns % 2 == 0
          : arithmetic != Arithmetic::kHalfwords && format.bits == 8 &&
                kernels_.integers_per_word == 4 && !form.flip && window.columns % 4 == 0;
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
