#include "gemm/cpu/side.h"

#include <cstring>

namespace fewbits::gemm::cpu {

Side::Side(const Product& product, const Part& part, const Chunks& chunks, bool is_a, bool is_lanes)
    : source(is_a ? product.a : product.b),
      first(is_a ? part.first_row : 0),
      count(is_a ? part.end_row - part.first_row : product.n),
      form(source.own_form()),
      kernels_(product.kernels),
      chunks_(chunks),
      batch_(part.batch),
      is_lanes_(is_lanes) {
  // AMX multiplies bytes of any signs.
  if (is_lanes && !product.choice.takes_tiles) {
    form = source.form_against((is_a ? product.b : product.a).own_form());
  }
  has_zeros = Chunks::has_codes(chunks.arithmetic) && source.has_zeros(form);
  if (has_zeros && source.has_one_zero()) {
    const int zero = source.only_zero(batch_, form);
    if (kernels_.integers_per_word == 2) form.offset = static_cast<int16_t>(zero);
    has_zeros = zero != form.offset;
  }
}

QuantParams Side::params_in(Scratch& scratch, int64_t count, int64_t pitch) const {
  if (chunks_.arithmetic == Arithmetic::kFloat || chunks_.arithmetic == Arithmetic::kHalfwords) {
    return {};
  }
  count += kSpareWords;
  int32_t* memory = scratch.reserve<int32_t>(3 * count);
  return {has_zeros ? memory : nullptr, memory + count,
          reinterpret_cast<float*>(memory + 2 * count), pitch};
}

Rows<const int32_t> Side::copy(const Window& window, int padded_rows, int64_t chunk,
                               bool& may_be_tiny) const {
  thread_local Scratch scratch[2];
  const int words = chunks_.words(chunk);
  // AMX reads rows from L2, where a shorter pitch leaves room for more of them.
  const int pitch =
      chunks_.word_multiple > 1 ? round_up(words, 2 * kSpareWords) + kSpareWords : kRowPitch;
  const auto out =
      scratch[is_lanes_].reserve_rows<int32_t>(round_up(padded_rows, kSpareWords), pitch);
  if (chunks_.arithmetic == Arithmetic::kFloat) {
    source.floats(window, view_as<float>(out));
  } else if (chunks_.arithmetic == Arithmetic::kBfloat16) {
    may_be_tiny = source.bfloat16s(window, out);
  } else if (chunks_.arithmetic == Arithmetic::kHalfwords) {
    source.halfwords(window, chunks_.digit(chunk, is_lanes_), out);
  } else {
    source.integers(window, form, out);
  }
  const int filled = window.columns * 4 / chunks_.per_word;
  for (int row = 0; filled < 4 * words && row < window.rows; ++row) {
    std::memset(as_bytes(out)[row] + filled, 0, 4 * words - filled);
  }
  for (int row = window.rows; row < padded_rows; ++row) std::fill_n(out[row], words, 0);
  return out;
}

Side::Fetched Side::fetch(int32_t first_row, int rows, int padded_rows, int64_t chunk,
                          const Side& other) const {
  thread_local Scratch scratch[2];
  const Window all = window(first_row, rows, chunk);
  const int segment_size = chunks_.segment, count = chunks_.words(chunk);
  const int segments = ceil_div(all.columns, segment_size);
  const QuantParams params = params_in(scratch[is_lanes_], padded_rows * segments, segments);
  Rows<const int32_t> words{};
  // A transposition reads whole squares. AMX loads rows that it needs often from an aligned copy.
  const bool is_whole = is_lanes_ ? count % kernels_.lanes == 0
                                  : chunks_.word_multiple == 1 || other.count <= 4 * kTileSide;
  if (rows == padded_rows && is_whole && count * chunks_.per_word == all.columns) {
    words = source.in_place(all, chunks_.arithmetic, form);
  }
  bool may_be_tiny = true;
  if (!words.data) words = copy(all, padded_rows, chunk, may_be_tiny);
  if (has_zeros) source.zeros(all, form, segment_size, params.zeros);
  if (chunks_.arithmetic == Arithmetic::kScaled) {
    source.steps(all, segment_size, params.scales);
    std::fill(params.scales + rows * segments, params.scales + padded_rows * segments, 0.0f);
  }
  if (chunks_.arithmetic == Arithmetic::kBfloat16) {
    kernels_.find_tiny(words, padded_rows, may_be_tiny ? count : 0, params.totals);
  } else if (other.has_zeros) {
    kernels_.add_up(form.is_signed, words, rows, count, segment_size / chunks_.per_word,
                    {params.totals, segments});
    for (int segment = 0; !is_lanes_ && has_zeros && segment < segments; ++segment) {
      const int length = std::min(segment_size, all.columns - segment * segment_size);
      for (int i = segment; i < rows * segments; i += segments) {
        params.totals[i] -= length * params.zeros[i];
      }
    }
  }
  return {words, params};
}

}  // namespace fewbits::gemm::cpu
