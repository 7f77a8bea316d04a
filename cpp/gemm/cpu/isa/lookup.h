// These classes look codes up in a table of up to 256 floats. They use shuffles, because a gather
// is several times slower. A table whose values fit bfloat16, as nearly all small floats do, takes
// half the work.
#pragma once

#include "gemm/cpu/isa/words.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// ByteLookup::find sets values[p][lane] to the value of what was byte p of that lane before
// arrange(). Every byte must be a code of the format.
#if defined(__AVX512F__)

// With VBMI, one shuffle picks among 128 bytes, and the pieces of a table that fits bfloat16 are
// its values' bytes 2 and 3. Otherwise one picks among 64 halves: the lower ones, then the upper.
inline bool looks_up_bytes(const Format& format) {
  return format.fits_bfloat16 && __builtin_cpu_supports("avx512vbmi");
}

inline void cut_into_pieces(Format& format) {
  const bool as_bytes = looks_up_bytes(format);
  for (int code = 0; code < 256; code += kLanes) {
    const Ints bits = load<Ints>(format.values + code);
    for (int i = 0; i < 2; ++i) {
      as_bytes ? store(format.pieces + 256 * i + code, numeric::to_bytes(bits >> (16 + 8 * i)))
               : store(format.pieces + 512 * i + 2 * code, numeric::to_halves(bits >> 16 * i));
    }
  }
}

class ByteLookup {
 public:
  FB_INLINE explicit ByteLookup(const Format& format)
      : pieces_(reinterpret_cast<const __m512i*>(format.pieces)),
        as_bytes_(looks_up_bytes(format)),
        has_sign_bit_(format.is_mirrored && format.values[128] == 0) {
    FB_UNROLL
    for (int i = 0; i < 8; ++i) held_[i] = pieces_[i];
  }

  static FB_INLINE Ints arrange(Ints bytes) { return bytes; }

  template <int kMostCodes>
  FB_INLINE void find(Ints bytes, Ints* values) const {
    if (__builtin_expect(as_bytes_, 1)) {
      const __m512i codes = __m512i(bytes);
      __m512i low = among_128_bytes(held_, codes), high = among_128_bytes(held_ + 4, codes);
      if (kMostCodes == 256 && has_sign_bit_) {
        high ^= codes & _mm512_set1_epi8(-128);
      } else if (kMostCodes == 256) {
        const __mmask64 late = _mm512_movepi8_mask(codes);
        low = _mm512_mask_blend_epi8(late, low, among_128_bytes(held_ + 2, codes));
        high = _mm512_mask_blend_epi8(late, high, among_128_bytes(held_ + 6, codes));
      }
      // This takes eight plain operations, since on Ice Lake each further shuffle costs as much as
      // three.
      // It selects the first operand's bits where the third has ones.
      constexpr int kSelect = 0xe4;
      const __m512i lower = _mm512_set1_epi16(0xff);
      const Ints pairs[] = {
          Ints(_mm512_ternarylogic_epi32(low, _mm512_slli_epi16(high, 8), lower, kSelect)),
          Ints(_mm512_ternarylogic_epi32(_mm512_srli_epi16(low, 8), high, lower, kSelect))};
      FB_UNROLL
      for (int p = 0; p < 2; ++p) values[p] = pairs[p] << 16, values[p + 2] = pairs[p] & ~0xffff;
      return;
    }
    FB_UNROLL
    for (int p = 0; p < 2; ++p) {
      const Ints lower = half_of<kMostCodes>(held_, __m512i(bytes >> 8 * p));
      const Ints upper = half_of<kMostCodes>(pieces_ + 8, __m512i(bytes >> 8 * p));
      values[p] = upper << 16 | (lower & 0xffff);
      values[p + 2] = (upper & ~0xffff) | shift_down(lower, 16);
    }
  }

 private:
  // This is in assembly because the file is also built for CPUs without VBMI.
  static FB_INLINE __m512i among_128_bytes(const __m512i* table, __m512i codes) {
    asm volatile("vpermi2b %2, %1, %0" : "+v"(codes) : "v"(table[0]), "v"(table[1]));
    return codes;
  }

  template <int kMostCodes>
  static FB_INLINE Ints half_of(const __m512i* table, __m512i codes) {
    const __mmask32 odd = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(64));
    const auto among_128 = [&](int i) __attribute__((always_inline)) {
      return _mm512_mask_blend_epi16(odd, _mm512_permutex2var_epi16(table[i], codes, table[i + 1]),
                                     _mm512_permutex2var_epi16(table[i + 2], codes, table[i + 3]));
    };
    if (kMostCodes < 256) return Ints(among_128(0));
    const __mmask32 late = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(128));
    return Ints(_mm512_mask_blend_epi16(late, among_128(0), among_128(4)));
  }

  const __m512i* pieces_;
  __m512i held_[8];
  bool as_bytes_, has_sign_bit_;
};

#elif defined(__AVX2__) || defined(__aarch64__)

// Piece i is byte i of every value. vpshufb picks among 16 and gives 0 for a negative index, so on
// x86 a row of 16 is stored XORed with the row before: the rows up to a code's own then cancel.
inline void cut_into_pieces(Format& format) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(format.values);
  for (int piece = format.fits_bfloat16 ? 2 : 0; piece < 4; ++piece) {
    uint8_t* row = format.pieces + 256 * piece;
    for (int code = 0; code < greater(16, 1 << format.bits); ++code) {
      row[code] = bytes[4 * code + piece];
#if defined(__AVX2__)
      if (code % 128 >= 16) row[code] ^= bytes[4 * (code - 16) + piece];
#endif
    }
  }
}

class ByteLookup {
 public:
  FB_INLINE explicit ByteLookup(const Format& format)
      : pieces_(format.pieces), size_(1 << format.bits), fits_bfloat16_(format.fits_bfloat16) {}

  // Interleaving the pieces transposes each 4 x 4 square of bytes, so undo that beforehand.
  static FB_INLINE Ints arrange(Ints bytes) {
    return Ints(shuffle(Bytes(bytes), Bytes((lane_numbers() & 3) * 0x01010101 + 0x0c080400)));
  }

  template <int kMostCodes>
  FB_INLINE void find(Ints bytes, Ints* values) const {
    const Bytes codes = Bytes(bytes);
    Bytes upper[2], lower[2] = {};
    halves<kMostCodes>(pieces_ + 512, codes, upper);
    if (!fits_bfloat16_) halves<kMostCodes>(pieces_, codes, lower);
    FB_UNROLL
    for (int i = 0; i < 2; ++i) interleave_halves(lower[i], upper[i], values + 2 * i);
  }

 private:
#if defined(__AVX2__)
  using Bytes = __m256i;

  static FB_INLINE Bytes shuffle(Bytes table, Bytes picks) {
    return _mm256_shuffle_epi8(table, picks);
  }

  template <int kMostCodes>
  FB_INLINE void halves(const uint8_t* pieces, Bytes codes, Bytes (&out)[2]) const {
    Bytes low{}, high{};
    const auto add_rows = [&](int first, int end, Bytes picks) __attribute__((always_inline)) {
      _Pragma("GCC unroll 8") for (int at = first; at < end; at += 16) {
        low ^= shuffle(_mm256_broadcastsi128_si256(load<__m128i>(pieces + at)), picks);
        high ^= shuffle(_mm256_broadcastsi128_si256(load<__m128i>(pieces + 256 + at)), picks);
        picks = _mm256_subs_epi8(picks, _mm256_set1_epi8(16));
      }
    };
    const Bytes top = _mm256_set1_epi8(-128);
    if (kMostCodes < 256) {
      add_rows(0, kMostCodes == 16 ? 16 : size_, codes);
    } else {
      add_rows(0, 128, codes);
      add_rows(128, 256, codes ^ top);
    }
    out[0] = _mm256_unpacklo_epi8(low, high);
    out[1] = _mm256_unpackhi_epi8(low, high);
  }

  static FB_INLINE void interleave_halves(Bytes lower, Bytes upper, Ints* values) {
    values[0] = Ints(_mm256_unpacklo_epi16(lower, upper));
    values[1] = Ints(_mm256_unpackhi_epi16(lower, upper));
  }
#else
  using Bytes = uint8x16_t;

  static FB_INLINE Bytes shuffle(Bytes table, Bytes picks) { return vqtbl1q_u8(table, picks); }

  template <int kMostCodes>
  FB_INLINE void halves(const uint8_t* pieces, Bytes codes, Bytes (&out)[2]) const {
    Bytes low = shuffle(vld1q_u8(pieces), codes), high = shuffle(vld1q_u8(pieces + 256), codes);
    for (int at = 0; kMostCodes > 16 && at < size_; at += 64, codes -= 64) {
      low = vqtbx4q_u8(low, vld1q_u8_x4(pieces + at), codes);
      high = vqtbx4q_u8(high, vld1q_u8_x4(pieces + 256 + at), codes);
    }
    out[0] = vzip1q_u8(low, high);
    out[1] = vzip2q_u8(low, high);
  }

  static FB_INLINE void interleave_halves(Bytes lower, Bytes upper, Ints* values) {
    values[0] = Ints(vzip1q_u16(uint16x8_t(lower), uint16x8_t(upper)));
    values[1] = Ints(vzip2q_u16(uint16x8_t(lower), uint16x8_t(upper)));
  }
#endif

  const uint8_t* pieces_;
  int size_;
  bool fits_bfloat16_;
};

#else

inline void cut_into_pieces(Format&) {}

class ByteLookup {
 public:
  FB_INLINE explicit ByteLookup(const Format& format) : table_(format.values) {}

  static FB_INLINE Ints arrange(Ints bytes) { return bytes; }

  template <int kMostCodes>
  FB_INLINE void find(Ints bytes, Ints* values) const {
    uint8_t codes[kVectorBytes];
    store(codes, bytes);
    FB_UNROLL
    for (int p = 0; p < 4; ++p) {
      values[p] = Ints(Floats{table_[codes[p]], table_[codes[4 + p]], table_[codes[8 + p]],
                              table_[codes[12 + p]]});
    }
  }

 private:
  const float* table_;
};

#endif

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
