// The loops over activations fetch their memory ahead with this.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::quant::cpu {

// It asks for L1, however far ahead. Asking for L2 can halve the speed of pooling on Zen 5.
FB_INLINE void prefetch_past(const void* from, int64_t bytes) {
  // The address is an integer, since it may lie past the tensor's end.
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + bytes));
}

}  // namespace fewbits::quant::cpu
