// Decodes and encodes a span of an activation, whose scales are for the tensor or its channels.
#pragma once

#include "quant/cuda/activation_arguments.h"
#include "quant/cuda/fast_path.cuh"
#include "quant/encode_value.h"

namespace fewbits::quant::cuda {

// Holds the scales and zero points of one span. activations.cpp writes each Form.
template <class Form, int kSpan>
class Scales {
 public:
  // A thread whose spans all start at the same channel need load these only once.
  static constexpr bool kRepeat =
      Form::kLookup == Lookup::kOneBlock || Form::kLookup == Lookup::kByColumn;

  template <class Index>
  FB_INLINE void load(const Coded& x, Index element) {
    const bool has_zeros = Form::scaling().zero_point != ZeroPoint::kNone;
    const auto channel_of = [&](Index index) {
      if constexpr (Form::kLookup == Lookup::kOneBlock) return Index{0};
      if constexpr (Form::kLookup != Lookup::kByColumn) index = x.period.quotient(index);
      return x.channels.take_remainder(index);
    };
    constexpr int kRun = Form::kLookup == Lookup::kByColumn ? kSpan : 1;
    FB_UNROLL
    for (int first = 0; first < kCount; first += kRun) {
      const Index channel = channel_of(element + first);
      Words<4 * kRun> scales;
      Words<(Form::kFloatZeros ? 4 : 1) * kRun> zeros;
      if (Form::scaling().is_scaled) scales.load(x.scales + channel);
      if (has_zeros) zeros.load(x.zero_points + channel * (Form::kFloatZeros ? 4 : 1));
      FB_UNROLL
      for (int i = 0; i < kRun; ++i) {
        Affine<float>& own = affine_[first + i];
        own.scale = Form::scaling().is_scaled ? bit_cast<float>(scales.words[i]) : 1;
        if constexpr (Form::kFloatZeros) {
          own.zero = bit_cast<float>(zeros.words[i]);
        } else {
          own.zero = has_zeros ? integer::value_of<float>(Form::element(), zeros.field(i, 8)) : 0;
        }
      }
    }
    float most = 0;
    least_ = infinity<float>();
    FB_UNROLL
    for (const Affine<float>& each : affine_) {
      least_ = Lanes<float>::at_most(least_, each.scale);
      most = Lanes<float>::at_least(most, magnitude(each.scale));
      if (Form::kFloatZeros) most = Lanes<float>::at_least(most, magnitude(each.zero) * 0x1p20f);
    }
    is_moderate_ = most <= 0x1p40f;
  }

  FB_INLINE Affine<float> operator[](int i) const { return affine_[i % kCount]; }

  // Says that no scale is over 2^40, and no zero point over 2^20. Nothing can then overflow.
  FB_INLINE bool is_moderate() const { return is_moderate_; }

  template <bool kIsModerate>
  FB_INLINE void decode(const Words<kSpan>& codes, float (&values)[kSpan]) const {
    const Codec element = Form::element();
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) {
      const Affine<float> own = (*this)[i];
      float value;
      if constexpr (Form::kEncoder == Encoder::kInteger) {
        // The code goes into the low bits of the anchor, and one subtraction does the rest.
        const float anchor = integer::anchor<float>(), offset = anchor + 128 * element.is_signed;
        const uint32_t word = codes.words[i / 4] ^ 0x80808080u * element.is_signed;
        value = bit_cast<float>(__byte_perm(word, bits_of(anchor), 0x7650 + i % 4));
        value = Form::kFloatZeros ? value - offset - own.zero : value - (offset + own.zero);
      } else {
        value = float8_at(codes, i);
      }
      values[i] = Form::scaling().is_scaled ? value * own.scale : value;
      if constexpr (!kIsModerate) {
        values[i] = keep_finite(values[i], value, own.scale, largest_float(FloatType::kFloat32));
      }
    }
  }

  FB_INLINE Words<kSpan> encode(const float (&x)[kSpan]) const {
    constexpr bool kIsInteger = Form::kEncoder == Encoder::kInteger;
    const Codec element = Form::element();
    const Scaling scaling = Form::scaling();
    if constexpr (kIsInteger || kHasFloat8) {
      float largest = 0;
      FB_UNROLL
      for (float each : x) largest = Lanes<float>::at_least(largest, magnitude(each));
      const bool is_small = !kIsInteger || largest < least_ * 0x1p20f;
      if (__builtin_expect(is_moderate_ && is_small && SharedDivisor::suits(least_, largest), 1)) {
        float t[kSpan];
        FB_UNROLL
        for (int i = 0; i < kSpan; ++i) {
          const Affine<float> own = (*this)[i];
          t[i] = scaling.is_scaled ? SharedDivisor(own.scale).quotient(x[i]) : x[i];
          t[i] = add_zero_point(element, scaling.zero_point, t[i], own.zero, t[i]);
        }
        if constexpr (kIsInteger) {
          return encode_integers<8, true>(element, t, 1);
        } else {
          return encode_float8<Form::kEncoder>(t, 1);
        }
      }
    }
    keep_branch();
    Words<kSpan> codes;
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i)
      codes.insert(i, 8, encode_value(element, scaling, x[i], (*this)[i]));
    return codes;
  }

 private:
  static constexpr bool kVaries =
      Form::kLookup == Lookup::kByColumn || Form::kLookup == Lookup::kByElement;
  static constexpr int kCount = kVaries ? kSpan : 1;
  static constexpr bool kHasFloat8 = __CUDA_ARCH__ >= 890 && (Form::kEncoder == Encoder::kE4m3 ||
                                                              Form::kEncoder == Encoder::kE5m2);

  static FB_INLINE float float8_at(const Words<kSpan>& codes, int i) {
    if constexpr (kHasFloat8) {
      return float8_of_pair<Form::kEncoder == Encoder::kE4m3>(codes.field(i / 2, 16), i % 2);
    } else {
      return numeric::decode<float>(Form::element(), codes.field(i, 8));
    }
  }

  Affine<float> affine_[kCount];
  float least_;
  bool is_moderate_;
};

}  // namespace fewbits::quant::cuda
