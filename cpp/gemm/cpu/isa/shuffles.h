// These are AVX2's lookups for the commonest tables. Each does what ByteLookup does, with fewer
// shuffles and no branch. Shuffles run on only two of a Zen core's four vector units, while logic
// runs on all four.
#pragma once

#include "gemm/cpu/isa/lookup.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#define FB_HAS_SHUFFLE_LOOKUPS

namespace fewbits::gemm::cpu::FEWBITS_ISA {

using Bytes = __m256i;

FB_INLINE Bytes table_row(const uint8_t* row) { return Bytes(repeat_bytes(row)); }
FB_INLINE Bytes every_byte(int byte) { return _mm256_set1_epi8(static_cast<char>(byte)); }
FB_INLINE Bytes from_row(Bytes row, Bytes picks) { return _mm256_shuffle_epi8(row, picks); }

// Puts the first two bytes of every lane before the last two, which interleaving then undoes.
FB_INLINE Ints halves_apart(Ints bytes) {
  const Bytes order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  return Ints(from_row(Bytes(bytes), order));
}

// Builds floats from the low and the high byte of each bfloat16.
FB_INLINE void widen(Bytes low, Bytes high, Ints* values) {
  const Ints pairs[] = {Ints(_mm256_unpacklo_epi8(low, high)),
                        Ints(_mm256_unpackhi_epi8(low, high))};
  FB_UNROLL
  for (int i = 0; i < 2; ++i)
    values[2 * i] = pairs[i] << 16, values[2 * i + 1] = pairs[i] & ~0xffff;
}

// Looks up a table of up to 16 values, in which only the top kPieces bytes can be nonzero.
template <int kPieces>
class RowLookup {
 public:
  FB_INLINE explicit RowLookup(const Format& format) {
    FB_UNROLL
    for (int i = 0; i < kPieces; ++i) rows_[i] = table_row(format.pieces + 256 * (3 - i));
  }

  static FB_INLINE Ints arrange(Ints bytes) {
    return kPieces == 2 ? halves_apart(bytes) : ByteLookup::arrange(bytes);
  }

  template <int>
  FB_INLINE void find(Ints bytes, Ints* values) const {
    const auto piece = [&](int i) { return from_row(rows_[i % kPieces], Bytes(bytes)); };
    if constexpr (kPieces == 2) return widen(piece(1), piece(0), values);
    const Bytes upper[] = {_mm256_unpacklo_epi8(piece(1), piece(0)),
                           _mm256_unpackhi_epi8(piece(1), piece(0))};
    const Bytes lower[] = {_mm256_unpacklo_epi8(piece(3), piece(2)),
                           _mm256_unpackhi_epi8(piece(3), piece(2))};
    FB_UNROLL
    for (int i = 0; i < 2; ++i) {
      values[2 * i] = Ints(_mm256_unpacklo_epi16(lower[i], upper[i]));
      values[2 * i + 1] = Ints(_mm256_unpackhi_epi16(lower[i], upper[i]));
    }
  }

 private:
  Bytes rows_[kPieces];
};

// Looks up a table of kRows rows of 16 values that fit bfloat16. With 8 rows, it is mirrored.
template <int kRows>
class RowsLookup {
 public:
  FB_INLINE explicit RowsLookup(const Format& format) : pieces_(format.pieces + 512) {
    // Code 128 may be NaN in place of -0.
    odd_one_ = every_byte(format.values[128] == 0 ? 0 : -1);
  }

  static FB_INLINE Ints arrange(Ints bytes) { return halves_apart(bytes); }

  template <int>
  FB_INLINE void find(Ints bytes, Ints* values) const {
    const Bytes codes = Bytes(bytes), top = every_byte(128);
    Bytes picks = kRows == 8 ? codes & ~top : codes, low{}, high{};
    if constexpr (kRows == 8) {
      low = _mm256_cmpeq_epi8(codes, top) & odd_one_;
      high = (codes & top) | low;
    }
    FB_UNROLL
    for (int row = 0; row < kRows; ++row, picks = _mm256_sub_epi8(picks, every_byte(16))) {
      low ^= from_row(table_row(pieces_ + 16 * row), picks);
      high ^= from_row(table_row(pieces_ + 256 + 16 * row), picks);
      // Without this barrier, GCC does all the shuffles first and spills them.
      asm("" : "+x"(low), "+x"(high), "+x"(picks));
    }
    widen(low, high, values);
  }

 private:
  const uint8_t* pieces_;
  Bytes odd_one_;
};

// Most 8-bit floats have a mirrored table in which bits 0 to 3 of a code give its value's low byte,
// and bits 3 to 6 give the high byte, except in the first and the last row. Six shuffles then
// replace sixteen.
class FieldsLookup {
 public:
  // The six rows take the place of the lowest piece, which a table that fits bfloat16 leaves free.
  static bool prepare(Format& format) {
    if (format.bits != 8 || !format.is_mirrored || format.values[128] != 0) return false;
    const auto* bytes = reinterpret_cast<const uint8_t*>(format.values);
    uint8_t* rows = format.pieces;
    for (int i = 0; i < 16; ++i)
      rows[i] = bytes[4 * (16 + i) + 2], rows[16 + i] = bytes[4 * 8 * i + 3];
    for (int code = 0; code < 128; ++code) {
      const uint8_t low = bytes[4 * code + 2] ^ rows[code % 16],
                    high = bytes[4 * code + 3] ^ rows[16 + code / 8];
      if (code < 16 || code >= 112) {
        uint8_t* mends = rows + (code < 16 ? 32 : 64) + code % 16;
        mends[0] = low, mends[16] = high;
      } else if (low | high) {
        return false;
      }
    }
    return true;
  }

  FB_INLINE explicit FieldsLookup(const Format& format) : rows_(format.pieces) {}

  static FB_INLINE Ints arrange(Ints bytes) { return halves_apart(bytes); }

  template <int>
  FB_INLINE void find(Ints bytes, Ints* values) const {
    const Bytes size = Bytes(bytes & 0x7f7f7f7f), fields = Bytes(bytes >> 3 & 0x0f0f0f0f);
    // Each is negative, and so picks 0, outside its own row.
    const Bytes first = _mm256_add_epi8(size, every_byte(112)),
                last = _mm256_sub_epi8(size, every_byte(112));
    const auto piece = [&](int i, Bytes picks) {
      const auto row = [&](int index) { return table_row(rows_ + 16 * (index + i)); };
      return from_row(row(0), picks) ^ from_row(row(2), first) ^ from_row(row(4), last);
    };
    widen(piece(0, size), piece(1, fields) ^ Bytes(bytes) ^ size, values);
  }

 private:
  const uint8_t* rows_;
};

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
#endif
