// A span is 8 neighbouring elements of one row of Y, which one thread takes through the epilogue.
// This reads the spans of inputs and writes those of results. Each `format` is a constant twin of
// the matrix beside it, and `is_vector` says that a span is one aligned access.
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "quant/cuda/convert.cuh"

namespace fewbits::gemm {

inline constexpr int kSpan = 8;

// Elements past the end of a row repeat its last one, and are never stored.
struct SpanPlace {
  BatchIndex batch;
  int32_t m, n;
  int count;  // It is 0 for a span outside the result, whose m and n are then those of one inside.

  FB_INLINE int32_t column(int i) const { return n + lesser(i, greater(count, 1) - 1); }
};

// Holds a span's bits as they were loaded, so that nothing waits for a load until it needs a value.
class MatrixSpan {
 public:
  FB_INLINE void load(const Matrix& format, const Matrix& matrix, bool is_vector, SpanPlace at) {
    const int bits = format.element.bits;
    if (!format.is_present()) return;
    const int64_t first = matrix.offset(at.batch, at.m, at.n);
    if (is_shared(format)) {
      words_[0] = load_bits(matrix.data, first, bits);
    } else if (!is_vector) {
      FB_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        words_[i] = load_bits(matrix.data, matrix.offset(at.batch, at.m, at.column(i)), bits);
      }
    } else if (bits < 16) {
      const uint64_t all = load_bits(matrix.data, first, kSpan * bits);
      words_[0] = all, words_[1] = all >> 32;
    } else {
      FB_UNROLL
      for (int i = 0; i < bits / 16; ++i) {
        const uint4 four = reinterpret_cast<const uint4*>(matrix.data + (first >> 3))[i];
        words_[4 * i] = four.x, words_[4 * i + 1] = four.y;
        words_[4 * i + 2] = four.z, words_[4 * i + 3] = four.w;
      }
    }
  }

  FB_INLINE float value(const Matrix& format, bool is_vector, int i, float if_absent) const {
    if (!format.is_present()) return if_absent;
    if (is_shared(format) || !is_vector) {
      return value_of<float>(format.element, words_[is_shared(format) ? 0 : i]);
    }
    const int bits = format.element.bits;
    return value_of<float>(format.element,
                           words_[i * bits / 32] >> i * bits % 32 & ~0u >> (32 - bits));
  }

 private:
  static FB_INLINE bool is_shared(const Matrix& format) {
    // A constant column is pinned as a run of this length.
    return format.column.run % kSpan == 0 && format.column.step == 0;
  }

  uint32_t words_[kSpan];
};

class OperandSpan {
 public:
  FB_INLINE void load(const Operand& format, const Operand& operand, bool is_vector, SpanPlace at) {
    values_.load(format.values, operand.values, is_vector, at);
    load_scales(format, operand, at);
  }

  FB_INLINE void load_scales(const Operand& format, const Operand& operand, SpanPlace at) {
    scales_.load(format.scales, operand.scales, false, at);
    zero_points_.load(format.zero_points, operand.zero_points, false, at);
    if (operand.global_scale) global_ = *operand.global_scale;
  }

  FB_INLINE float scale(const Operand& format, int i) const {
    return global_ * scales_.value(format.scales, false, i, 1);
  }

  FB_INLINE float zero_point(const Operand& format, int i) const {
    return zero_points_.value(format.zero_points, false, i, 0);
  }

  FB_INLINE float dequantized(const Operand& format, bool is_vector, int i) const {
    return (values_.value(format.values, is_vector, i, 0) - zero_point(format, i)) *
           scale(format, i);
  }

 private:
  MatrixSpan values_, scales_, zero_points_;
  float global_ = 1;
};

// A kernel's source specialises this for each result whose scales it derives, with kBlock and with
// what quant::cuda::divide_span reads.
template <int kResult>
struct DerivedScales {
  static constexpr int kBlock = 0;
};

template <int kBits, bool kIsVector>
FB_INLINE void store_patterns(const Matrix& d, SpanPlace at, const uint32_t (&patterns)[kSpan]) {
  if constexpr (kIsVector) {
    quant::cuda::Words<kBits> words;
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) words.insert(i, kBits, patterns[i]);
    if (at.count > 0) words.store(d.data + (d.offset(at.batch, at.m, at.n) >> 3));
  } else {
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) {
      if (i < at.count) store_bits(d.data, d.offset(at.batch, at.m, at.n + i), kBits, patterns[i]);
    }
  }
}

// Quantizes blocks as quant/cuda/convert.cuh does. Neighbouring lanes hold a block's spans, and
// every lane of the warp must call it.
template <class Derived, int kBits>
FB_INLINE void store_blocks(const Result& d, float global, SpanPlace at, const float (&y)[kSpan]) {
  using namespace quant;
  const quant::Scaling scaling = Derived::scaling();
  const Codec element = Derived::element();
  cuda::Span<FloatType::kFloat32, kSpan> x;
  x.assign(y);
  const Range<float> range = cuda::reduce_lanes(x.range(false), Derived::kBlock / kSpan, false);
  const float stored = derive_scale(scaling, element, range, global);
  const float scale = full_scale(scaling, global, stored);
  if (at.count > 0 && at.n % Derived::kBlock == 0) {
    store_bits(d.scales.data, d.scales.offset(at.batch, at.m, at.n), scaling.format.bits,
               scale_code(scaling, stored));
  }
  float t[kSpan];
  cuda::divide_span<Derived>(x, range.highest, scale, t);
  cuda::Words<kBits> codes;
  FB_UNROLL
  for (int i = 0; i < kSpan; ++i) codes.insert(i, kBits, encode_number(element, t[i], t[i]));
  if (scale != scale) codes = {};
  if (at.count > 0) codes.store(d.values.data + (d.values.offset(at.batch, at.m, at.n) >> 3));
}

// Stores a result that is plain, or whose scales are given.
template <int kBits, bool kIsVector, bool kHasCodec>
FB_INLINE void store_span(const Result& format, const Result& d, SpanPlace at,
                          const float (&y)[kSpan]) {
  uint32_t patterns[kSpan];
  if constexpr (kHasCodec) {
    OperandSpan given;
    given.load_scales(format, d, at);
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) {
      patterns[i] =
          code_of_result(format, y[i], given.scale(format, i), given.zero_point(format, i));
    }
  } else if constexpr (kBits == 16) {
    using numeric::FloatType;
    const bool is_half = format.values.element.storage == Storage::kFloat16;
    quant::cuda::Words<16> pairs;
    FB_UNROLL
    for (int i = 0; i < kSpan; i += 2) {
      pairs.words[i / 2] = numeric::narrow_pair(
          is_half ? FloatType::kFloat16 : FloatType::kBfloat16, y[i], y[i + 1]);
      patterns[i] = pairs.field(i, 16), patterns[i + 1] = pairs.field(i + 1, 16);
    }
    if constexpr (kIsVector) {
      if (at.count > 0) pairs.store(d.values.data + (d.values.offset(at.batch, at.m, at.n) >> 3));
      return;
    }
  } else {
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) patterns[i] = bit_cast<uint32_t>(y[i]);
  }
  store_patterns<kBits, kIsVector>(d.values, at, patterns);
}

}  // namespace fewbits::gemm
