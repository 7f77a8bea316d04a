// Two loads feed each multiply, so the loads bound the speed.
#include "gemm/cpu/depthwise.h"

#include <type_traits>

#include "gemm/cpu/isa/words.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {
namespace {

template <Storage kStorage>
FB_INLINE auto load_channels(const uint8_t* input, int64_t first) {
  using numeric::Bytes, numeric::Halves, numeric::widen;
  if constexpr (kStorage == Storage::kUnsigned) return widen(load<Bytes>(input + first));
  if constexpr (kStorage == Storage::kSigned) return widen(load<Bytes>(input + first)) ^ 0x80;
  if constexpr (kStorage == Storage::kFloat32) return load<Floats>(input + 4 * first);
  if constexpr (kStorage == Storage::kBfloat16) {
    return Floats(widen(load<Halves>(input + 2 * first)) << 16);
  }
  if constexpr (kStorage == Storage::kFloat16) {
    return numeric::widen_float16(load<Halves>(input + 2 * first));
  }
}

// A byte's upper half is zero and a weight fits 16 bits, so x86's quicker 16-bit multiply is
// enough.
FB_INLINE Ints add_product(Ints sums, Ints bytes, Ints weights) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(bytes), __m512i(weights)));
#else
  return kIntegersPerWord == 2 ? multiply_add(sums, bytes, weights) : sums + bytes * weights;
#endif
}

template <Storage kStorage, int kVectors>
FB_INLINE void add_vectors(const DepthwiseSums& job, int pixel, int64_t first) {
  using Vector = decltype(load_channels<kStorage>(nullptr, 0));
  Vector sums[kVectors];
  FB_UNROLL
  for (int v = 0; v < kVectors; ++v) sums[v] = load<Vector>(job.starts + first + v * kLanes);
  for (int tap = 0; tap < job.taps; ++tap) {
    FB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vector x =
          load_channels<kStorage>(job.inputs[tap] + pixel * job.step, first + v * kLanes);
      const Vector weight = load<Vector>(job.weights[tap] + first + v * kLanes);
      if constexpr (std::is_same_v<Vector, Ints>) {
        sums[v] = add_product(sums[v], x, weight);
      } else {
        sums[v] = multiply_add(sums[v], x, weight);
      }
    }
  }
  FB_UNROLL
  for (int v = 0; v < kVectors; ++v) store(job.sums[pixel] + first + v * kLanes, sums[v]);
}

template <Storage kStorage>
void add_all(const DepthwiseSums job) {
  constexpr int kAtOnce = 4;
  for (int pixel = 0; pixel < job.pixels; ++pixel) {
    int first = 0;
    for (; first + kAtOnce * kLanes <= job.channels; first += kAtOnce * kLanes) {
      add_vectors<kStorage, kAtOnce>(job, pixel, first);
    }
    // The last vector overlaps the one before it, so that nothing past the channels is read.
    for (; first < job.channels; first += kLanes) {
      add_vectors<kStorage, 1>(job, pixel, lesser(first, job.channels - kLanes));
    }
  }
}

}  // namespace

void add_taps(const DepthwiseSums& job) {
  if (job.storage == Storage::kUnsigned) add_all<Storage::kUnsigned>(job);
  if (job.storage == Storage::kSigned) add_all<Storage::kSigned>(job);
  if (job.storage == Storage::kFloat32) add_all<Storage::kFloat32>(job);
  if (job.storage == Storage::kBfloat16) add_all<Storage::kBfloat16>(job);
  if (job.storage == Storage::kFloat16) add_all<Storage::kFloat16>(job);
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
