#include "gemm/cpu/phase_filter.h"

#include <algorithm>

#include "gemm/cpu/scratch.h"

namespace fewbits::gemm::cpu {

template <class Read>
void PhaseFilter::for_each_piece(const Window& window, const Read& read) const {
  for (Window rest = window; rest.columns > 0;) {
    const Window piece = phase_.first_taps(rest);
    read(piece, window.columns - rest.columns);
    rest.first_column += piece.columns, rest.columns -= piece.columns;
  }
}

void PhaseFilter::floats(const Window& window, Rows<float> out) const {
  for_each_piece(window,
                 [&](const Window& piece, int at) { whole_.floats(piece, out.from(0, at)); });
}

void PhaseFilter::centred(const Window& window, Rows<float> out) const {
  for_each_piece(window,
                 [&](const Window& piece, int at) { whole_.centred(piece, out.from(0, at)); });
}

bool PhaseFilter::bfloat16s(const Window& window, Rows<int32_t> out) const {
  if (phase_.problem().gather.channels % 2 == 0) {
    bool may_be_tiny = false;
    for_each_piece(window, [&](const Window& piece, int at) {
      may_be_tiny |= whole_.bfloat16s(piece, out.from(0, at / 2));
    });
    return may_be_tiny;
  }
  // Some words hold numbers of two taps.
  thread_local Scratch scratch;
  const auto wide = scratch.reserve_rows<float>(
      round_up(window.rows, kSpareWords), round_up(window.columns + kSpareWords, 2 * kSpareWords));
  floats(window, wide);
  kernels_.to_bfloat16(wide, window.rows, window.columns, out);
  return true;
}

void PhaseFilter::integers(const Window& window, IntegerForm form, Rows<int32_t> out) const {
  const int width = 4 / kernels_.integers_per_word;
  for_each_piece(window, [&](const Window& piece, int at) {
    kernels_.fill_words(form, whole_.bytes(piece), piece.rows, piece.columns,
                        as_bytes(out).from(0, at * width));
  });
}

Rows<const int32_t> PhaseFilter::in_place(const Window& window, Arithmetic arithmetic,
                                          IntegerForm form) const {
  const Window piece = phase_.first_taps(window);
  if (piece.columns < window.columns) return {};
  return whole_.in_place(piece, arithmetic, form);
}

PrefetchRange PhaseFilter::upcoming(const Window& window) const {
  return whole_.upcoming(phase_.first_taps(window));
}

Rows<const uint8_t> PhaseFilter::bytes(const Window& window) const {
  const Window first = phase_.first_taps(window);
  if (first.columns == window.columns) return whole_.bytes(first);
  thread_local Scratch scratch;
  const auto out = scratch.reserve_rows<uint8_t>(window.rows, round_up(window.columns, 64));
  for_each_piece(window, [&](const Window& piece, int at) {
    const Rows<const uint8_t> from = whole_.bytes(piece);
    for (int i = 0; i < piece.rows; ++i) std::copy_n(from[i], piece.columns, out[i] + at);
  });
  return out;
}

// Where the entries change along K, no segment straddles two taps (choice.cpp).
template <class T, class Read>
void PhaseFilter::read_segments(const Reader& reader, const Window& window, int segment, T* out,
                                const Read& read) const {
  if (reader.run() >= phase_.all_columns()) return read(window, out);
  thread_local Scratch scratch;
  const int segments = ceil_div(window.columns, segment);
  T* const some = scratch.reserve<T>(window.rows * segments);
  for_each_piece(window, [&](const Window& piece, int at) {
    const int count = ceil_div(piece.columns, segment);
    read(piece, some);
    for (int i = 0; i < piece.rows; ++i) {
      std::copy_n(some + i * count, count, out + i * segments + at / segment);
    }
  });
}

void PhaseFilter::zeros(const Window& window, IntegerForm form, int segment, int32_t* out) const {
  read_segments(zero_points, window, segment, out,
                [&](const Window& piece, int32_t* to) { whole_.zeros(piece, form, segment, to); });
}

void PhaseFilter::steps(const Window& window, int segment, float* out) const {
  read_segments(scales, window, segment, out,
                [&](const Window& piece, float* to) { whole_.steps(piece, segment, to); });
}

}  // namespace fewbits::gemm::cpu
