// These loops unpack integers into words, and transpose words from rows into panels.
#pragma once

#include "gemm/cpu/isa/words.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

inline constexpr int kIntegersPerVector = kIntegersPerWord * kLanes;

// Converts kIntegersPerVector bytes to words. Without a byte dot product, no form has a flip.
template <bool kIsSigned>
FB_INLINE Ints integer_words(const void* bytes, Ints flips) {
  if constexpr (kIntegersPerWord == 4) return load<Ints>(bytes) ^ flips;
  if constexpr (!kIsSigned) return widen_bytes(bytes);
#if defined(__AVX2__)
  return Ints(FB_X86(cvtepi8_epi16)(load<HalfRegister>(bytes)));
#else
  return Ints(Halfwords(widen_bytes(bytes)) << 8 >> 8);
#endif
}

// Returns the mask that flips the first `count` bytes of a vector.
FB_INLINE Ints flips_of(IntegerForm form, int count = kVectorBytes) {
  using Bytes = int8_t __attribute__((vector_size(kVectorBytes)));
  const Bytes numbers = Bytes(lane_numbers() * 0x04040404 + 0x03020100);
  const int8_t flipped = static_cast<int8_t>(form.flip ? count : 0);
  return Ints(numbers < flipped) & int32_t(0x80808080);
}

// Returns the offsets of the first `count` 16-bit integers of a vector.
FB_INLINE Ints offsets_of(IntegerForm form, int count = kIntegersPerVector) {
  const Halfwords numbers = Halfwords(lane_numbers() * 0x00020002 + 0x00010000);
  return Ints((numbers < static_cast<int16_t>(count)) & form.offset);
}

FB_INLINE Ints less_offsets(Ints words, Ints offsets) {
  return kIntegersPerWord == 2 ? Ints(Halfwords(words) - Halfwords(offsets)) : words;
}

template <bool kIsSigned>
void fill_words(IntegerForm form, Rows<const uint8_t> bytes, int rows, int count,
                Rows<uint8_t> out) {
  const int rest = count % kIntegersPerVector, whole = count - rest;
  const Ints flips = flips_of(form), last_flips = flips_of(form, rest);
  const Ints offsets = offsets_of(form), last_offsets = offsets_of(form, rest);
  // A first layer's patches come in runs this short.
  if (kIntegersPerWord == 4 && whole == 0 && rest > 0) {
    for (int row = 0; row < rows; ++row) store(out[row], load_up_to(bytes[row], rest) ^ last_flips);
    return;
  }
  for (int row = 0; row < rows; ++row) {
    const uint8_t* from = bytes[row];
    uint8_t* to = out[row];
    // The rows are far apart, and too short for the hardware prefetcher.
    for (int i = 0; kIntegersPerWord == 2 && row + 2 < rows && i < count; i += 64) {
      __builtin_prefetch(bytes[row + 2] + i);
    }
    _Pragma("GCC unroll 4") for (int i = 0; i < whole;
                                 i += kIntegersPerVector, to += kVectorBytes) {
      store(to, less_offsets(integer_words<kIsSigned>(from + i, flips), offsets));
    }
    if (rest == 0) continue;
    const Ints last = load_up_to(from + whole, rest);
    store(to, less_offsets(integer_words<kIsSigned>(&last, last_flips), last_offsets));
  }
}

inline void fill_words(IntegerForm form, Rows<const uint8_t> bytes, int rows, int count,
                       Rows<uint8_t> out) {
  (form.is_signed ? fill_words<true> : fill_words<false>)(form, bytes, rows, count, out);
}

// Gives each lane the next `bits` bits of a stream, with later bits above them.
class LaneSplitter {
 public:
  FB_INLINE explicit LaneSplitter(int bits)
      : bits_(bits), words_((lane_numbers() * bits) >> 5), shifts_((lane_numbers() * bits) & 31) {}

  FB_INLINE int bytes_per_step() const { return kLanes * bits_ / 8; }

  FB_INLINE Ints operator()(Ints stream) const {
    return shift_down(pick(stream, words_), Unsigned(shifts_)) |
           (pick(stream, words_ + 1) << (-shifts_ & 31) & (shifts_ != 0));
  }

 private:
  int bits_;
  Ints words_, shifts_;
};

#if defined(FB_HAS_BYTE_SHUFFLES)
// Gives each lane the next kBytes of a stream, which are 2 or 3. The lane's four bytes are those
// that `order` numbers.
template <int kBytes>
FB_INLINE Ints split_bytes(Ints stream, int32_t order) {
  const Ints quads = pick(stream, (lane_numbers() >> 2) * kBytes + (lane_numbers() & 3));
  return pick_bytes(quads, (lane_numbers() & 3) * (kBytes * 0x01010101) + order);
}
#endif

// Moves the first four codes of each lane to a byte each.
FB_INLINE Ints codes_to_bytes(Ints words, int bits) {
  const int32_t pair = (1 << 2 * bits) - 1, code = ((1 << bits) - 1) * 0x00010001;
  const Ints pairs = (words & pair) | (words << (16 - 2 * bits) & pair << 16);
  return (pairs & code) | (pairs << (8 - bits) & code << 8);
}

inline void unpack(int bits, bool is_signed, Rows<const uint8_t> codes, int rows, int count,
                   Rows<uint8_t> out) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  const LaneSplitter split(4 * bits);
  const uint8_t sign = static_cast<uint8_t>(is_signed << (bits - 1));
  const int bytes = (count * bits + 7) / 8;
  for (int row = 0; row < rows; ++row) {
    for (int i = 0, at = 0; i < count; i += kVectorBytes, at += split.bytes_per_step()) {
      const Ints words = codes_to_bytes(split(load_up_to(codes[row] + at, bytes - at)), bits);
      store(out[row] + i, (Bytes(words) ^ sign) - sign);
    }
  }
}

// Gathers byte j of four vectors into word j of the result's vectors, taken end to end.
// The vectors that kUsed has no bit for count as zero.
template <int kUsed = 15>
FB_INLINE void zip_bytes(Ints (&bytes)[4]) {
#if defined(__AVX2__)
  // x86 interleaves within each 16 bytes, so the words go to their quarters first.
  const Ints order = (lane_numbers() & 3) * (kLanes / 4) + (lane_numbers() >> 2);
  Register rows[4];
  FB_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = Register(kUsed >> i & 1 ? pick(bytes[i], order) : Ints{});
  }
  const Register pairs[] = {
      FB_X86(unpacklo_epi8)(rows[0], rows[1]), FB_X86(unpacklo_epi8)(rows[2], rows[3]),
      FB_X86(unpackhi_epi8)(rows[0], rows[1]), FB_X86(unpackhi_epi8)(rows[2], rows[3])};
  FB_UNROLL
  for (int i = 0; i < 4; i += 2) {
    bytes[i] = Ints(FB_X86(unpacklo_epi16)(pairs[i], pairs[i + 1]));
    bytes[i + 1] = Ints(FB_X86(unpackhi_epi16)(pairs[i], pairs[i + 1]));
  }
#else
  Ints words[4] = {};
  FB_UNROLL
  for (int i = 0; i < 16; ++i) {
    if (kUsed >> i % 4 & 1) words[i / 4] |= (bytes[i % 4] >> 8 * (i / 4) & 0xff) << 8 * (i % 4);
  }
  zip_all(words);
  FB_UNROLL
  for (int i = 0; i < 4; ++i) bytes[i] = words[i];
#endif
}

inline void interleave_bytes(Rows<const uint8_t> bytes, int rows, int count, int32_t* out) {
  for (int j = 0; j < count; j += kVectorBytes) {
    Ints words[4];
    FB_UNROLL
    for (int row = 0; row < 4; ++row) {
      words[row] = load_up_to(bytes[row] + j, row < rows ? count - j : 0);
    }
    zip_bytes(words);
    for (int i = 0; i < 4 && j + i * kLanes < count; ++i) store(out + j + i * kLanes, words[i]);
  }
}

inline void transpose(Rows<const int32_t> words, int rows, int columns, Rows<int32_t> out) {
  for (int column = 0; column < columns; column += kLanes) {
    for (int row = 0; row < rows; row += kLanes) {
      Ints square[kLanes];
      FB_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load<Ints>(words[row + i] + column);
      zip_all(square);
      FB_UNROLL
      for (int i = 0; i < kLanes; ++i) store(out[column + i] + row, square[i]);
    }
  }
}

template <bool kIsSigned>
void add_up(Rows<const int32_t> rows, int row_count, int words, int segment_words,
            Rows<int32_t> out) {
  constexpr int kAtOnce = 4;
  for (int row = 0; row < row_count; row += kAtOnce) {
    const uint8_t* from[kAtOnce];
    FB_UNROLL
    for (int r = 0; r < kAtOnce; ++r)
      from[r] = reinterpret_cast<const uint8_t*>(rows[lesser(row + r, row_count - 1)]);
    for (int64_t first = 0, segment = 0; first < words; first += segment_words, ++segment) {
      const int64_t end = 4 * lesser<int64_t>(first + segment_words, words);
      Ints sums[kAtOnce] = {};
      const auto add = [&](int64_t at, int64_t bytes) __attribute__((always_inline)) {
        FB_UNROLL
        for (int r = 0; r < kAtOnce; ++r)
          sums[r] = multiply_add<kIsSigned>(sums[r], load_up_to(from[r] + at, bytes),
                                            Ints{} + kWordOfOnes);
      };
      int64_t at = 4 * first;
      for (; at + kVectorBytes <= end; at += kVectorBytes) add(at, kVectorBytes);
      if (at < end) add(at, end - at);
      const Ints totals = sums_of_lanes(sums);
      FB_UNROLL
      for (int r = 0; r < kAtOnce; ++r) {
        if (row + r < row_count) out[row + r][segment] = totals[r];
      }
    }
  }
}

inline void add_up(bool is_signed, Rows<const int32_t> rows, int row_count, int words,
                   int segment_words, Rows<int32_t> out) {
  (is_signed ? add_up<kSigns == Signs::kOpposite> : add_up<false>)(rows, row_count, words,
                                                                   segment_words, out);
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
