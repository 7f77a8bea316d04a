// For as long as it lives, this thread keeps subnormals and rounds to nearest, whatever
// torch.set_flush_denormal or a library built with -ffast-math has set.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace fewbits::runtime {

class DefaultFloats {
 public:
  DefaultFloats(const DefaultFloats&) = delete;
  DefaultFloats& operator=(const DefaultFloats&) = delete;

#if defined(__x86_64__)
  DefaultFloats() { _mm_setcsr(kPowerOnState); }
  ~DefaultFloats() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kPowerOnState = 0x1f80;
  unsigned saved_ = _mm_getcsr();
#else
  DefaultFloats() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace fewbits::runtime
