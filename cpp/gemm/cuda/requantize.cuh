// The codes of an 8-bit result that has one scale, in a third of the instructions that
// code_of_result takes, with no branch and the same bits. A short convolution spends most of its
// time here.
//
// It divides as the hardware does, but without the test for operands out of range: a power of two
// brings the scale under 2^-19, and a dividend of 1 or more then saturates anyway.
#pragma once

#include "gemm/cuda/ptx.cuh"
#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

// kOther leaves it to code_of_result. The integers have their full range, and integer zero points.
enum class QuickCodes { kOther, kSigned, kUnsigned, kE4m3 };

// One instruction shifts a dividend, limits it and applies ReLU. It loses NaN, as integers do.
template <class Config>
inline constexpr bool kRectifiesCodes =
    formats_of<Config>().activation == Activation::kRelu &&
    (Config::kQuickCodes == QuickCodes::kSigned || Config::kQuickCodes == QuickCodes::kUnsigned);

// What is left for finish() to do.
template <class Config>
FB_INLINE constexpr Problem finishing_of() {
  Problem formats = formats_of<Config>();
  if (kRectifiesCodes<Config>) formats.activation = Activation::kNone;
  return formats;
}

template <class Config>
__device__ constexpr Problem kFinishing = finishing_of<Config>();

template <class Config>
class alignas(8) Requantizer {
 public:
  FB_INLINE void set(const Problem& problem, const Work& work) {
    if constexpr (Config::kQuickCodes != QuickCodes::kOther) {
      const Operand& format = kFormats<Config>.d;
      const float scale = scale_as(format, problem.d, work.batch, 0, 0);
      zero_point_ = load_as(format.zero_points, 0.0f, problem.d.zero_points, work.batch, 0, 0);
      const float size = numeric::magnitude(scale), sign = scale < 0 ? -1.0f : 1.0f;
      const bool leaves_nothing = size == 0 || size == numeric::infinity<float>();
      const float inverse_power =
          bit_cast<float>(0x7f800000 - (bit_cast<uint32_t>(size) & 0x7f800000));
      const float shift = size < 0x1p-126f ? 0x1p107f : inverse_power * 0x1p-21f;
      shift_ = leaves_nothing ? 0.0f : shift;
      divisor_ = leaves_nothing ? 1.0f : size * shift;
      // ReLU must see the sign of the result itself, and e4m3's zeros keep that of the quotient.
      (kRectifiesCodes<Config> ? divisor_ : shift_) *= sign;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse_) : "f"(divisor_));
      inverse_ = fmaf(inverse_, fmaf(-divisor_, inverse_, 1), inverse_);
    }
  }

  // The first in the low byte. The conversions round to nearest even, and saturate.
  FB_INLINE uint32_t codes(float first, float second) const {
    const float x = quotient(first), y = quotient(second);
    if constexpr (Config::kQuickCodes == QuickCodes::kE4m3) {
      uint16_t pair;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(y), "f"(x));
      return pair;
    } else {
      return ptx::saturated_bytes<Config::kQuickCodes == QuickCodes::kSigned>(whole(x), whole(y));
    }
  }

 private:
  FB_INLINE float quotient(float y) const {
    const float x = kRectifiesCodes<Config> ? __saturatef(y * shift_) : ptx::within_one(y * shift_);
    const float estimate = x * inverse_;
    return fmaf(-fmaf(estimate, divisor_, -x), inverse_, estimate);
  }

  // NaN becomes the code of 0.
  FB_INLINE int32_t whole(float t) const {
    if (!kFormats<Config>.d.zero_points.is_present()) return __float2int_rn(t);
    return __float2int_rn((t != t ? 0 : t) + zero_point_);
  }

  float shift_, divisor_, inverse_, zero_point_;
};

}  // namespace fewbits::gemm
