// These types describe rows of numbers to the CPU's loops.
#pragma once

#include "gemm/matrix.h"

namespace fewbits::gemm::cpu {

// Whole vectors are written, so every output row needs this many words to spare after its end.
inline constexpr int kSpareWords = 16;

template <class T>
struct Rows {
  T* data;
  int64_t pitch;  // in elements; 0 repeats one row

  FB_INLINE T* operator[](int64_t row) const { return data + row * pitch; }
  FB_INLINE Rows from(int64_t row, int64_t column = 0) const {
    return {data + row * pitch + column, pitch};
  }
  FB_INLINE operator Rows<const T>() const { return {data, pitch}; }
};

// A Format holds what the decoders need to know about an element type.
struct Format {
  enum class Decoder { kNone, kFloat32, kBfloat16, kFloat16, kInteger, kTable, kWide };
  Decoder decoder;
  int bits;
  bool is_integer;  // A fixed-point number counts as one.
  bool is_signed;   // This and `fraction` describe an integer.
  int fraction;
  float factor;  // `decode` multiplies every value by this.
  // A wide format has 9 to 16 bits. This is its codec, unless it is an integer.
  const numeric::Codec* codec;

  // The rest describes a lookup table. `values` has each code's value, repeated to fill the array.
  // `pieces` has the bits of those values, split up as the instruction set's shuffles need them.
  bool fits_bfloat16;
  bool is_mirrored;      // Codes 129 to 255 are the negatives of codes 1 to 127.
  int32_t pattern_step;  // If not 0, the bits of the values of codes 1 to 254 rise by this much.
  bool has_fields;       // FieldsLookup can decode this table.
  alignas(64) float values[256];
  alignas(64) uint8_t pieces[4 * 256];
};

// These are the signs that a dot product instruction can require of its two operands.
enum class Signs { kAny, kOpposite, kBothSigned };

// This says how bytes become the integers of a word. A byte of the wrong sign has its top bit
// flipped, which moves the zero point by 128.
struct IntegerForm {
  bool is_signed;  // This is the sign after any flip.
  bool flip;
  // This is subtracted from each integer. Only 16-bit integers have room for it.
  int16_t offset = 0;

  FB_INLINE int shift() const { return !flip ? 0 : is_signed ? -128 : 128; }
};

}  // namespace fewbits::gemm::cpu
