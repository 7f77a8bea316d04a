// The parameter of a kernel that computes a list of problems (gemm/list.h).
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "gemm/list.h"

namespace fewbits::gemm {

template <class Config, bool kHasMaps>
class alignas(64) List {
 public:
  // Returns the problem of this row of the grid.
  FB_INLINE Problem own(Problem problem) const {
    const uint8_t* next = entry() + kLayout.map_bytes;
    for_each_own(kFormats<Config>, problem,
                 [&](auto& field) __attribute__((always_inline)) { read(field, next), next += 8; });
    return problem;
  }

  FB_INLINE const ptx::TensorMap* maps() const {
    return reinterpret_cast<const ptx::TensorMap*>(entry());
  }

 private:
  static constexpr ListLayout kLayout{formats_of<Config>(), kHasMaps};

  template <class T>
  static FB_INLINE void read(T& field, const uint8_t* from) {
    field = *reinterpret_cast<const T*>(from);
  }

  FB_INLINE const uint8_t* entry() const { return entries_[blockIdx.y]; }

  uint8_t entries_[kLayout.capacity][kLayout.entry_bytes];
};

}  // namespace fewbits::gemm
