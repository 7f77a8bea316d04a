// Decodes the codes that a thread has just made of a span of a form.
#pragma once

#include "quant/cuda/convert.cuh"
#include "quant/cuda/form_arguments.h"

namespace fewbits::quant::cuda {

template <class Config>
class FormValues {
 public:
  using Codes = Words<kFormSpan * Config::kBits / 8>;

  // A barrier must follow before the first `decode_span`.
  static FB_INLINE void fill(FormTables& tables) {
    if (kConvertsPairs || threadIdx.x >> Config::kBits) return;
    tables.value_of_code[Config::kSide][threadIdx.x] =
        decode<float>(Config::element(), threadIdx.x);
  }

  static FB_INLINE void decode_span(const FormTables& tables, const Codes& codes,
                                    float (&values)[kFormSpan]) {
    FB_UNROLL
    for (int i = 0; i < kFormSpan; ++i) {
      if constexpr (kConvertsPairs) {
        values[i] =
            float8_of_pair<Config::kEncoder == Encoder::kE4m3>(codes.field(i / 2, 16), i % 2);
      } else {
        values[i] = tables.value_of_code[Config::kSide][codes.field(i, Config::kBits)];
      }
    }
  }

  // Returns the values times their block's own scale, as 16-bit floats.
  static FB_INLINE auto widened(const float (&values)[kFormSpan], float scale) {
    float scaled[kFormSpan];
    FB_UNROLL
    for (int i = 0; i < kFormSpan; ++i) scaled[i] = values[i] * scale;
    // A form is widened to float16 only if that holds every product.
    constexpr float kLargest = largest_float(FloatType::kBfloat16);
    if (Config::kWide == FloatType::kBfloat16 &&
        scale >= safe_scale(Config::element(), false, kLargest)) {
      keep_branch();
      FB_UNROLL
      for (int i = 0; i < kFormSpan; ++i)
        scaled[i] = keep_finite(scaled[i], values[i], scale, kLargest);
    }
    Span<Config::kWide, kFormSpan> span;
    span.assign(scaled);
    return span;
  }

 private:
  // A look-up of 256 values would wait for shared memory's banks.
  static constexpr bool kConvertsPairs =
      (Config::kEncoder == Encoder::kE4m3 || Config::kEncoder == Encoder::kE5m2) &&
      __CUDA_ARCH__ >= 890;
};

}  // namespace fewbits::quant::cuda
