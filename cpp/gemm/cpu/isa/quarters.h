// These are the additions of Strassen's method (strassen.cpp). Each group takes one pass.
#pragma once

#include "gemm/cpu/isa/words.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// Calls change(in, out, word) for each vector of each row, with the rows' addresses.
template <class Change>
FB_INLINE void for_each_vector(const Quarters<const int32_t>& in, int rows, int words,
                               const Quarters<int32_t>& out, Change change) {
  // The stores cannot alias these copies, so they stay in registers.
  const int32_t* from[4];
  int32_t* to[4];
  FB_UNROLL
  for (int i = 0; i < 4; ++i) from[i] = in[i].data, to[i] = out[i].data;
  const int64_t in_pitch = in[0].pitch, out_pitch = out[0].pitch;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = row * in_pitch, into = row * out_pitch, end = at + words; at < end;
         at += kLanes, into += kLanes) {
      const Ints values[4] = {load<Ints>(from[0] + at), load<Ints>(from[1] + at),
                              load<Ints>(from[2] + at), load<Ints>(from[3] + at)};
      int32_t* const places[4] = {to[0] + into, to[1] + into, to[2] + into, to[3] + into};
      change(values, places);
    }
  }
}

using Pairs = uint16_t __attribute__((vector_size(kVectorBytes)));

inline void add_row_quarters(const Quarters<const int32_t>& quarters, int rows, int words,
                             const Quarters<int32_t>& out) {
  for_each_vector(quarters, rows, words, out, [](const Ints* a, int32_t* const* s) {
    const Pairs s1 = Pairs(a[2]) + Pairs(a[3]), s2 = s1 - Pairs(a[0]);
    store(s[0], s1);
    store(s[1], s2);
    store(s[2], Pairs(a[0]) - Pairs(a[2]));
    store(s[3], Pairs(a[1]) - s2);
  });
}

inline void add_panel_quarters(const Quarters<const int32_t>& quarters, int words,
                               const Quarters<int32_t>& out) {
  for_each_vector(quarters, 1, words, out, [](const Ints* b, int32_t* const* t) {
    const Pairs t1 = Pairs(b[1]) - Pairs(b[0]), t2 = Pairs(b[3]) - t1;
    store(t[0], t1);
    store(t[1], t2);
    store(t[2], Pairs(b[3]) - Pairs(b[1]));
    store(t[3], Pairs(b[2]) - t2);
  });
}

// The last quarter of the sums is overwritten, unless `keeps_last`.
inline void add_quarter_products(const Quarters<const int32_t>& products, int rows, int words,
                                 bool keeps_last, const Quarters<int32_t>& sums) {
  for_each_vector(products, rows, words, sums, [keeps_last](const Ints* p, int32_t* const* c) {
    const Ints upper = p[0] + p[2], lower = upper + p[3];
    store(c[0], load<Ints>(c[0]) + p[0]);
    store(c[1], load<Ints>(c[1]) + upper + p[1]);
    store(c[2], load<Ints>(c[2]) + lower);
    store(c[3], lower + p[1] + (keeps_last ? load<Ints>(c[3]) : Ints{}));
  });
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
