// A Matrix describes numbers in memory, as a GEMM sees them. It serves operands, their scales and
// zero points, the bias and the result. The CPU reads it at run time. A GPU kernel overwrites the
// formats with constants, so the branches on them are gone from its machine code.
#pragma once

#include "numeric/convert.h"
#include "numeric/storage.h"

// This marks code that branches on a format. If it were inlined, the host would keep every branch
// at every call. So each source file gets one copy, which also keeps the instruction sets apart.
#ifdef __CUDACC__
#define FB_PER_FORMAT FB_INLINE
#else
#define FB_PER_FORMAT static __attribute__((noinline, unused))
#endif

namespace fewbits::gemm {

enum class Storage : int32_t {
  kAbsent,
  kFloat32,
  kFloat16,
  kBfloat16,
  kFloat64,
  kTfloat32,  // This is a float32 whose low 13 bits are ignored.
  kSigned,    // This is two's complement of 1 to 64 bits, plain or as the codes of an Int format.
  kUnsigned,
  kCodes,  // This is any other format, whose values only the codec knows.
};

struct Element {
  Storage storage;
  int32_t bits;     // A complex number has two parts of this width, the real part first.
  bool is_complex;  // A complex element never has a codec.
  bool conjugate;
  // It is set for the elements of a quantized tensor, whatever their storage, and for kCodes.
  const numeric::Codec* codec;

  FB_INLINE constexpr bool is_integer() const {
    return storage == Storage::kSigned || storage == Storage::kUnsigned;
  }
  FB_INLINE int32_t width() const { return is_complex ? 2 * bits : bits; }
};

// Index i lies (i / run) * stride + (i % run) * step bits along. Nothing is negative.
//   strided:      run 1             broadcast:            stride 0
//   interleaved:  run 2, 32 or 64   one entry per block:  run is the block's length, step 0
struct Axis {
  int64_t stride;
  int32_t run;
  int32_t step;

  FB_INLINE int64_t offset(int32_t index) const {
    if (run == 1) return index * stride;
    const uint32_t whole = static_cast<uint32_t>(index) / static_cast<uint32_t>(run);
    return whole * stride + (index - static_cast<int32_t>(whole) * run) * int64_t{step};
  }
  FB_INLINE bool is_constant() const { return stride == 0 && step == 0; }
};

inline constexpr int kBatchAxes = 3;

// This picks one matrix of a batch, with an index on each batch axis, outermost first.
struct BatchIndex {
  int32_t at[kBatchAxes];
};

// Elements lie in a little-endian bit stream that starts at `data`. Those of 8, 16, 32 or 64 bits
// are aligned to their size.
struct Matrix {
  uint8_t* data;
  Element element;
  Axis row, column, batch[kBatchAxes];

  FB_INLINE bool is_present() const { return element.storage != Storage::kAbsent; }

  // Returns the element's offset from `data`, in bits.
  FB_INLINE int64_t offset(const BatchIndex& index, int32_t i, int32_t j) const {
    int64_t bit = row.offset(i) + column.offset(j);
    FB_UNROLL
    for (int axis = 0; axis < kBatchAxes; ++axis) bit += batch[axis].offset(index.at[axis]);
    return bit;
  }
};

// Returns the `bits` bits from `bit` on. It touches no other byte.
FB_INLINE uint64_t load_bits(const uint8_t* data, int64_t bit, int bits) {
  const uint8_t* bytes = data + (bit >> 3);
  if (bits == 8) return *bytes;
  if (bits == 16) return *reinterpret_cast<const uint16_t*>(bytes);
  if (bits == 32) return *reinterpret_cast<const uint32_t*>(bytes);
  if (bits == 64) return *reinterpret_cast<const uint64_t*>(bytes);
  const int skipped = static_cast<int>(bit & 7);
  uint64_t window = bytes[0];
  for (int at = 8; at < bits + 7; at += 8) {
    if (at < skipped + bits) window |= uint64_t{bytes[at >> 3]} << at;
  }
  return (window >> skipped) & ((uint64_t{1} << bits) - 1);
}

// Stores the bits and leaves their neighbours as they are. CPU threads must not share a byte, but
// GPU threads may.
FB_PER_FORMAT void store_bits(uint8_t* data, int64_t bit, int bits, uint64_t pattern) {
  uint8_t* bytes = data + (bit >> 3);
  if (bits == 8) {
    *bytes = static_cast<uint8_t>(pattern);
  } else if (bits == 16) {
    *reinterpret_cast<uint16_t*>(bytes) = static_cast<uint16_t>(pattern);
  } else if (bits == 32) {
    *reinterpret_cast<uint32_t*>(bytes) = static_cast<uint32_t>(pattern);
  } else if (bits == 64) {
    *reinterpret_cast<uint64_t*>(bytes) = pattern;
  } else {
#ifdef __CUDACC__
    const int misaligned = static_cast<int>(reinterpret_cast<uint64_t>(bytes) & 3);
    auto* unit = reinterpret_cast<uint32_t*>(bytes - misaligned);
#else
    const int misaligned = 0;
    uint8_t* unit = bytes;
#endif
    const int skipped = 8 * misaligned + static_cast<int>(bit & 7);
    uint64_t mask = ((uint64_t{1} << bits) - 1) << skipped;
    pattern = (pattern << skipped) & mask;
    for (; mask != 0; ++unit, mask >>= 8 * sizeof *unit, pattern >>= 8 * sizeof *unit) {
#ifdef __CUDACC__
      atomicAnd(unit, ~static_cast<uint32_t>(mask));
      atomicOr(unit, static_cast<uint32_t>(pattern));
#else
      *unit = static_cast<uint8_t>((*unit & ~mask) | pattern);
#endif
    }
  }
}

// Real is float, double, or for an integer element int32_t or int64_t.
template <class Real>
FB_INLINE Real value_of(const Element& element, uint64_t pattern) {
  const int32_t word = static_cast<int32_t>(pattern);
  switch (element.storage) {
    case Storage::kFloat32:
      return static_cast<Real>(bit_cast<float>(word));
    case Storage::kTfloat32:
      return static_cast<Real>(bit_cast<float>(word & ~0x1fff));
    case Storage::kFloat16:
      return static_cast<Real>(numeric::from_float16<float>(word));
    case Storage::kBfloat16:
      return static_cast<Real>(numeric::from_bfloat16<float>(word));
    case Storage::kFloat64:
      return static_cast<Real>(bit_cast<double>(pattern));
    case Storage::kSigned:
      if (element.bits == 64) return static_cast<Real>(static_cast<int64_t>(pattern));
      return static_cast<Real>(static_cast<int32_t>(pattern << (32 - element.bits)) >>
                               (32 - element.bits));
    case Storage::kUnsigned:
      if (element.bits == 64) return static_cast<Real>(pattern);
      return static_cast<Real>(static_cast<uint32_t>(pattern));
    default:
      if (!element.codec->needs_double) {
        return static_cast<Real>(numeric::decode<float>(*element.codec, word));
      }
      return static_cast<Real>(numeric::decode<double>(*element.codec, pattern));
  }
}

// Returns the number at `bit`, or the real part of a complex element.
template <class Real>
FB_PER_FORMAT Real load(const Matrix& matrix, int64_t bit) {
  return value_of<Real>(matrix.element, load_bits(matrix.data, bit, matrix.element.bits));
}

template <class Real>
FB_INLINE Real load_imaginary(const Matrix& matrix, int64_t bit) {
  if (!matrix.element.is_complex) return 0;
  const Real part = load<Real>(matrix, bit + matrix.element.bits);
  return matrix.element.conjugate ? -part : part;
}

template <class Real>
FB_INLINE Real load_or(Real if_absent, const Matrix& matrix, const BatchIndex& batch, int32_t i,
                       int32_t j) {
  return matrix.is_present() ? load<Real>(matrix, matrix.offset(batch, i, j)) : if_absent;
}

}  // namespace fewbits::gemm
