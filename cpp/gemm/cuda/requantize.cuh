// The codes of an 8-bit result that has one scale, in half the instructions that
// code_of_result takes, with no branch and the same bits. A short convolution spends most of its
// time here.
#pragma once

#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

// kOther leaves it to code_of_result. The integers have their full range.
enum class QuickCodes { kOther, kSigned, kUnsigned, kE4m3 };

template <class Config>
class Requantizer {
 public:
  FB_INLINE Requantizer(const Problem& problem, const Work& work) {
    if constexpr (Config::kQuickCodes != QuickCodes::kOther) {
      const Operand& format = kFormats<Config>.d;
      const float scale = scale_as(format, problem.d, work.batch, 0, 0),
                  size = numeric::magnitude(scale);
      zero_point_ = load_as(format.zero_points, 0.0f, problem.d.zero_points, work.batch, 0, 0);
      const bool leaves_nothing = size == 0 || size == numeric::infinity<float>();
      const float shift = size < 0x1p-40f ? 0x1p100f : size > 0x1p40f ? 0x1p-100f : 1.0f;
      divisor_ = leaves_nothing ? 1.0f : size * shift;
      shift_ = leaves_nothing ? (size == 0 ? 0.0f : 1 / scale) : scale < 0 ? -shift : shift;
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse_) : "f"(divisor_));
      inverse_ = fmaf(inverse_, fmaf(-divisor_, inverse_, 1), inverse_);
    }
  }

  // The first in the low byte.
  FB_INLINE uint32_t codes(float first, float second) const {
    const float x = quotient(first), y = quotient(second);
    if constexpr (Config::kQuickCodes == QuickCodes::kE4m3) {
      uint16_t pair;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(y), "f"(x));
      return pair;
    } else {
      return code(x) | code(y) << 8;
    }
  }

 private:
  // The hardware's own division, without its test for operands out of range: a power of two has
  // brought the scale into range, and a quotient that large saturates anyway.
  FB_INLINE float quotient(float y) const {
    const float limit = divisor_ * 0x1p20f, x = numeric::clamp(y * shift_, -limit, limit);
    const float estimate = x * inverse_;
    return fmaf(-fmaf(estimate, divisor_, -x), inverse_, estimate);
  }

  // The conversion rounds to nearest even, saturates, and takes NaN to 0.
  FB_INLINE uint32_t code(float t) const {
    if (kFormats<Config>.d.zero_points.is_present()) t = (t != t ? 0 : t) + zero_point_;
    uint32_t word;
    if constexpr (Config::kQuickCodes == QuickCodes::kSigned) {
      asm("cvt.rni.s8.f32 %0, %1;" : "=r"(word) : "f"(t));
    } else {
      asm("cvt.rni.u8.f32 %0, %1;" : "=r"(word) : "f"(t));
    }
    return word & 0xff;
  }

  float shift_, divisor_, inverse_, zero_point_;
};

}  // namespace fewbits::gemm
