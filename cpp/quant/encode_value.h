// Encodes any value under any stored scale. The quick loops over activations fall back on it.
#pragma once

#include "quant/scaling.h"

namespace fewbits::quant {

template <class F>
FB_INLINE IntOf<F> encode_value(const Codec& element, const Scaling& scaling, F x,
                                Affine<F> affine) {
  const F t = divide(x, affine.scale);
  const IntOf<F> code = encode_quotient(element, scaling.zero_point, false, t, affine.zero, t);
  return affine.scale == affine.scale ? restore_infinity_code(element, scaling.infinities, code, x)
                                      : splat_int<F>(0);
}

}  // namespace fewbits::quant
