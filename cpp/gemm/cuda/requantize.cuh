// The fast path for an 8-bit result that has one scale. It gives the bits of code_of_result in a
// third of the instructions, with no branch. A short convolution spends most of its time here.
//
// It divides as the hardware does, but without the test for operands out of range: a power of two
// brings the scale under 2^-19, and a dividend of 1 or more then saturates anyway.
#pragma once

#include "gemm/cuda/ptx.cuh"
#include "gemm/cuda/schedule.cuh"
#include "numeric/gpu_instructions.cuh"

namespace fewbits::gemm {

// kGeneral leaves the work to code_of_result. The integer formats have their full range, and any
// zero point is an integer.
enum class Requantization { kGeneral, kInt8, kUint8, kE4m3 };

// One instruction shifts a dividend, limits it and applies ReLU. It loses NaN, as integers do.
template <class Config>
inline constexpr bool kRectifiesCodes = formats_of<Config>().function == Function::kRelu &&
                                        (Config::kRequantization == Requantization::kInt8 ||
                                         Config::kRequantization == Requantization::kUint8);

template <class Config>
class Requantizer {
 public:
  using State = typename Config::RequantizerState;

  FB_INLINE Requantizer(const State& state) : state_(state) {}

  static FB_INLINE void prepare(const Problem& problem, const Work& work, State& state) {
    if constexpr (Config::kRequantization != Requantization::kGeneral) {
      const Operand& format = kFormats<Config>.d;
      const float scale = scale_as(format, problem.d, work.batch, 0, 0);
      state.zero_point = load_as(format.zero_points, 0.0f, problem.d.zero_points, work.batch, 0, 0);
      const float size = numeric::magnitude(scale), sign = scale < 0 ? -1.0f : 1.0f;
      const bool leaves_nothing = size == 0 || size == numeric::infinity<float>();
      const float inverse_power =
          bit_cast<float>(0x7f800000 - (bit_cast<uint32_t>(size) & 0x7f800000));
      const float shift = size < 0x1p-126f ? 0x1p107f : inverse_power * 0x1p-21f;
      state.shift = leaves_nothing ? 0.0f : shift;
      state.divisor = leaves_nothing ? 1.0f : size * shift;
      // ReLU must see the sign of the result itself, and e4m3's zeros keep that of the quotient.
      (kRectifiesCodes<Config> ? state.divisor : state.shift) *= sign;
      state.inverse = numeric::reciprocal_of(state.divisor);
    }
  }

  // Returns two codes, with the first in the low byte. They round to nearest even, and saturate.
  FB_INLINE uint32_t codes(float first, float second) const {
    const float x = quotient(first), y = quotient(second);
    if constexpr (Config::kRequantization == Requantization::kE4m3) {
      return numeric::float8_pair<true>(x, y);
    } else {
      return ptx::saturated_bytes<Config::kRequantization == Requantization::kInt8>(whole(x),
                                                                                    whole(y));
    }
  }

 private:
  FB_INLINE float quotient(float y) const {
    const float x =
        kRectifiesCodes<Config> ? __saturatef(y * state_.shift) : ptx::within_one(y * state_.shift);
    return numeric::quotient_by(x, state_.divisor, state_.inverse);
  }

  // NaN becomes the code of 0.
  FB_INLINE int32_t whole(float t) const {
    if (!kFormats<Config>.d.zero_points.is_present()) return __float2int_rn(t);
    return __float2int_rn((t != t ? 0 : t) + state_.zero_point);
  }

  State state_;
};

}  // namespace fewbits::gemm
