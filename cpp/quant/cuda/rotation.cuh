// Rotates runs of elements in registers. A thread holds a span, and a warp holds whole runs, so the
// first steps are within a thread and the rest are shuffles. Memory bounds the speed.
#pragma once

#include "quant/cuda/level_arguments.h"
#include "quant/cuda/span.cuh"

namespace fewbits::quant::cuda {

// Gives a span of 16-bit floats the signs of a rotation by whole runs, two elements at a time.
template <int kRun, int kWords>
FB_INLINE void negate_pairs(const Rotation& rotation, uint32_t first, uint32_t (&pairs)[kWords]) {
  static_assert(kRun >= 2 * kWords, "a span lies within one run");
  // The even elements' signs move to the lower half, and the odd ones' to the upper.
  uint32_t signs = rotation.signs_from(first & (kRun - 1));
  const uint32_t masks[] = {0x22222222, 0x0c0c0c0c, 0x00f000f0, 0x0000ff00};
  FB_UNROLL
  for (int step = 0; step < 4; ++step) {
    const uint32_t swapped = (signs ^ signs >> (1 << step)) & masks[step];
    signs ^= swapped | swapped << (1 << step);
  }
  FB_UNROLL
  for (int i = 0; i < kWords; ++i) pairs[i] ^= signs << (15 - i) & 0x80008000;
}

// Returns the length of the run that holds a place of a row. Among the last runs, that is the
// highest bit in which the place differs from the row's length.
template <class Index>
FB_INLINE int run_at(Index place, Index length, int longest) {
  return 1 << (31 - __clz(static_cast<int>(lesser<Index>(place ^ length, longest)) | 1));
}

// With kIsNegated, negate_pairs has seen to the signs.
// `first` is the span's place in its row, and run_of(i) the length of its element i's run. Every
// lane of the warp must call it.
template <int kLongest, bool kIsInverse, bool kIsNegated = false, int kSpan, class RunOf>
FB_INLINE void rotate_span(const Rotation& rotation, uint32_t first, RunOf run_of,
                           float (&x)[kSpan]) {
  const auto scale = [&] {
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) {
      // One word has all of a span's signs.
      const uint32_t mask = run_of(i) - 1, signs = rotation.signs_from(first & mask);
      const uint32_t flip = kIsNegated ? 0 : signs << (31 - (i & mask)) & 0x80000000u;
      x[i] *= bit_cast<float>(bit_cast<uint32_t>(Rotation::size_of(run_of(i))) ^ flip);
    }
  };
  if (!kIsInverse) scale();
  FB_UNROLL
  for (int distance = 1; distance < kLongest; distance *= 2) {
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) {
      const bool takes_part = distance < run_of(i);
      if (distance >= kSpan) {
        const float partner = __shfl_xor_sync(~0u, x[i], distance / kSpan);
        const float sum = fmaf(x[i], threadIdx.x & distance / kSpan ? -1.0f : 1.0f, partner);
        x[i] = takes_part ? sum : x[i];
      } else if ((i & distance) == 0 && takes_part) {
        const float a = x[i], b = x[(i + distance) % kSpan];
        x[i] = a + b, x[(i + distance) % kSpan] = a - b;
      }
    }
  }
  if (kIsInverse) scale();
}

template <int kSpan>
FB_INLINE void keep_finite_in(FloatType type, float (&x)[kSpan]) {
  const float largest = largest_float(type);
  FB_UNROLL
  for (int i = 0; i < kSpan; ++i) {
    if (bytes_of(type) == 2 && is_finite(x[i])) x[i] = clamp(x[i], -largest, largest);
  }
}

template <class Config>
FB_INLINE void rotate_rows(const RotationArguments& arguments) {
  constexpr int kSpan = Config::kSpan;
  const int64_t warp = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32;
  const int64_t row = Config::kIsWhole ? 0 : warp / arguments.warps_per_row;
  const int64_t first = ((warp - row * arguments.warps_per_row) * 32 + threadIdx.x % 32) * kSpan;
  const int64_t left = row < arguments.rows ? arguments.length - first : 0;
  const int count = lesser<int64_t>(greater<int64_t>(left, 0), kSpan);
  const uint64_t index = row * arguments.length + first;

  Span<Config::kInput, kSpan> input;
  if (count > 0) input.read(arguments.input, index, Config::kIsVector, count);
  float x[kSpan];
  FB_UNROLL
  for (int i = 0; i < kSpan; ++i) x[i] = input[i];
  const auto run_of = [&](int i) {
    return Config::kIsWhole ? Config::kRun
                            : run_at<int64_t>(first + i, arguments.length, Config::kRun);
  };
  rotate_span<Config::kRun, Config::kIsInverse>(arguments.rotation, first, run_of, x);
  keep_finite_in(Config::kOutput, x);
  Span<Config::kOutput, kSpan> output;
  output.assign(x);
  if (count > 0) output.write(arguments.output, index, Config::kIsVector, count);
}

}  // namespace fewbits::quant::cuda
