// The GEMV kernel's loops all walk their rows of weights and scales like this.
#pragma once

#include "gemm/cpu/isa/pack.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// The rows that a kernel takes together lie far apart, so that each belongs to a long stream.
// Taking adjacent rows made memory up to 2.5 times slower on Zen 4.
template <int kRows>
struct FarRows {
  FB_INLINE explicit FarRows(int rows) : gap(ceil_div(rows, kRows)), last(rows - 1) {}
  FB_INLINE int operator[](int r) const { return lesser(first + r * gap, last); }

  int gap, last, first = 0;
};

// On Ice Lake, two cores read 22 GB/s as four streams prefetched 2 KB ahead into L2, and 28 GB/s as
// sixteen streams prefetched 256 bytes ahead into L1.
template <int kRows>
FB_INLINE void prefetch_row(const uint8_t* at) {
  kLanes == 16 ? __builtin_prefetch(at + 4096 / kRows, 0, 3) : __builtin_prefetch(at + 2048, 0, 2);
}

struct Steps {
  FB_INLINE Steps(int64_t row_bytes, int step_bytes)
      : bytes(step_bytes),
        all(ceil_div(row_bytes, bytes)),
        safe(row_bytes < kVectorBytes ? 0 : (row_bytes - kVectorBytes) / bytes + 1),
        rest(row_bytes - safe * bytes) {}

  int64_t bytes, all;
  int64_t safe, rest;  // `safe` steps can load a whole vector, and `rest` bytes follow them.
};

// Walks kRows rows of weights together, and calls body(step, the step's bytes in each row). A step
// may load a whole vector, so those near the end get a copy that is padded with zeros.
template <int kRows, class Body>
FB_INLINE void walk_rows(const GemvJob& job, FarRows<kRows> rows, Steps steps, Body body) {
  const uint8_t* from[kRows];
  Ints ends[kRows][2];
  FB_UNROLL
  for (int r = 0; r < kRows; ++r) from[r] = job.weights[rows[r]];
  int64_t step = 0;
  for (int64_t end = steps.safe;; end = steps.all) {
    for (; step < end; ++step) {
      body(step, from);
      FB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        prefetch_row<kRows>(from[r]);
        from[r] += steps.bytes;
      }
    }
    if (end == steps.all) return;
    FB_UNROLL
    for (int r = 0; r < kRows; ++r) {
      ends[r][0] = load_up_to(from[r], steps.rest);
      ends[r][1] = Ints{};
      from[r] = reinterpret_cast<const uint8_t*>(ends[r]);
    }
  }
}

template <int kRows, int kTokens, class Vector>
FB_INLINE void store_sums(const GemvJob& job, FarRows<kRows> rows,
                          const Vector (&sums)[kRows][kTokens]) {
  FB_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    Vector of_token[kRows];
    FB_UNROLL
    for (int r = 0; r < kRows; ++r) of_token[r] = sums[r][t];
    const Ints totals = Ints(sums_of_lanes(of_token));
    FB_UNROLL
    for (int r = 0; r < kRows; ++r) job.sums[t][rows[r]] = totals[r];
  }
}

FB_INLINE Floats entries_of_lanes(const BlockScales& blocks, const float* row, int64_t step) {
  // AVX2's shuffle across halves is slow on Zen.
  if (kLanes == 8 && blocks.length != BlockLength::kLanes)
    return broadcast(row[blocks.first_blocks[step]]);
  return pick(load<Floats>(row + blocks.first_blocks[step]),
              load<Ints>(blocks.lane_blocks + step * kLanes));
}

template <int kRows>
FB_INLINE void prefetch_scales(const BlockScales& blocks, FarRows<kRows> rows) {
  for (int64_t at = 0; at < kRows * blocks.upcoming.pitch; at += 64)
    __builtin_prefetch(blocks.upcoming[rows.first * kRows] + at, 0, 2);
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
