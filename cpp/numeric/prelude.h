// These definitions let a header compile under the host compiler, under NVRTC, which has no
// standard library, and under nvcc, which builds an exported kernel.
#pragma once

#ifdef __CUDACC_RTC__
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#else
#include <cstdint>
#endif

#ifdef __CUDACC__
#define FB_INLINE __device__ __forceinline__
#define FB_LAMBDA
#define FB_UNROLL _Pragma("unroll")
#define FB_UNROLL_ON_GPU FB_UNROLL
#define FB_NO_UNROLL _Pragma("unroll 1")
#else
#define FB_INLINE inline __attribute__((always_inline))
#define FB_LAMBDA __attribute__((always_inline))
#define FB_UNROLL _Pragma("GCC unroll 32")
#define FB_UNROLL_ON_GPU
#define FB_NO_UNROLL _Pragma("GCC unroll 1")
#endif

namespace fewbits {

template <class To, class From>
FB_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

template <class T, class U>
FB_INLINE constexpr auto ceil_div(T count, U size) {
  return (count + size - 1) / size;
}

template <class T, class U>
FB_INLINE constexpr auto round_up(T count, U multiple) {
  return ceil_div(count, multiple) * multiple;
}

// These two work lane by lane on vectors.
template <class T>
FB_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FB_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

}  // namespace fewbits
