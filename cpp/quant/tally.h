// A tally says what a quantizer has done to its values. `statistics` reads it.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::quant {

// A call adds to these entries of a tally. The signal and the noise are sums of squares.
enum Tally : int32_t { kClipped, kFlushed, kSignal, kNoise, kCounted, kTallyLength };

}  // namespace fewbits::quant
