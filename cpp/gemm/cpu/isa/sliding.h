// This loop takes the commonest depthwise filter, 3 x 3, which has too little arithmetic to repay a
// copy of its input. Each column's words are put together in registers, and added to the running
// sums of the pixels whose taps meet it.
#pragma once

#include "gemm/cpu/isa/direct.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

template <int kPerWord, int kVectors>
void slide_vectors(const SlidingSums& shared, int first_vector) {
  constexpr int kCopies = kPerWord == 4 ? 1 : 2;
#define FB_FOR_VECTORS FB_UNROLL for (int v = 0; v < kVectors; ++v)
  const SlidingSums job = shared;
  const Rows<const int32_t> weights = job.weights.from(first_vector);
  const Ints flips = Ints{} + job.flip * 0x01010101;
  const Ints padding = Ints{} + static_cast<uint8_t>(job.zeros ^ job.flip) * 0x01010101;
  const uint8_t* from[3];
  int64_t steps[3];
  FB_UNROLL
  for (int i = 0; i < 3; ++i) {
    steps[i] = job.lines[i] ? job.stride : 0;
    from[i] = job.lines[i] ? job.lines[i] + first_vector * kLanes + job.first * job.stride
                           : reinterpret_cast<const uint8_t*>(&padding);
  }
  Ints words[kCopies][4];
  uint32_t column = job.first;
  const auto pad_column = [&]() FB_LAMBDA {
    FB_UNROLL
    for (auto& copy : words) FB_FOR_VECTORS copy[v] = Ints{} + job.zeros;
  };
  const auto read_column = [&]() FB_LAMBDA {
    if (__builtin_expect(column++ < static_cast<uint32_t>(job.extent), 1)) {
      FB_UNROLL
      for (int i = 0; i < 3; ++i)
        words[i / kPerWord][i % kPerWord * 4 / kPerWord] = load<Ints>(from[i]) ^ flips;
      __builtin_prefetch(from[1] + job.ahead, 0, 2);
      if (job.step == 2) __builtin_prefetch(from[2] + job.ahead, 0, 2);
      zip_bytes<kPerWord == 4 ? 7 : 5>(words[0]);
      if constexpr (kCopies == 2) zip_bytes<1>(words[1]);
    } else {
      pad_column();
    }
    FB_UNROLL
    for (int i = 0; i < 3; ++i) from[i] += steps[i];
  };
  const auto with_tap = [&](Ints sums, int tap, int v) FB_LAMBDA {
    FB_UNROLL
    for (int copy = 0; copy < kCopies; ++copy) {
      sums = add_word<kPerWord>(sums, words[copy][v],
                                load<Ints>(weights[v] + (3 * copy + tap) * kLanes));
    }
    return sums;
  };

  // These have the first tap, and the first two.
  Ints starts[kVectors] = {}, after_one[kVectors], after_two[kVectors];
  pad_column();
  FB_FOR_VECTORS {
    if (job.zeros != 0) starts[v] = -with_tap(with_tap(with_tap(Ints{}, 0, v), 1, v), 2, v);
  }
  read_column();
  FB_FOR_VECTORS after_one[v] = with_tap(starts[v], 0, v);
  int32_t* to = job.sums + first_vector * kLanes;
  const auto start_pixel = [&]() FB_LAMBDA {
    read_column();
    FB_FOR_VECTORS after_two[v] = with_tap(after_one[v], 1, v);
  };
  const auto finish_pixel = [&](auto starts_next) FB_LAMBDA {
    read_column();
    FB_FOR_VECTORS {
      store(to + v * kLanes, with_tap(after_two[v], 2, v));
      if (starts_next) after_two[v] = with_tap(after_one[v], 1, v);
      after_one[v] = with_tap(starts[v], 0, v);
    }
    to += DirectSums::kPitch;
  };
  if (job.step == 2) {
    for (int left = job.pixels; left > 0; --left) start_pixel(), finish_pixel(std::false_type{});
    return;
  }
  start_pixel();
  FB_FOR_VECTORS after_one[v] = with_tap(starts[v], 0, v);
  for (int left = job.pixels; left > 0; --left) finish_pixel(std::true_type{});
#undef FB_FOR_VECTORS
}

template <int kPerWord>
void slide_of(const SlidingSums& job) {
  for (int first = 0; first < job.vectors; first += 4) {
    const int left = job.vectors - first;
    (left > 2   ? slide_vectors<kPerWord, 4>
     : left > 1 ? slide_vectors<kPerWord, 2>
                : slide_vectors<kPerWord, 1>)(job, first);
  }
}

inline void slide(const SlidingSums& job) {
  (job.per_word == 2 ? slide_of<2> : slide_of<kIntegersPerWord>)(job);
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
