// These are the GEMV kernel's loops for floats. Each weight is read once, in place, and decoded in
// a register. Memory bounds the speed, except for long tables, where the shuffles do.
#pragma once

#include "gemm/cpu/isa/decode.h"
#include "gemm/cpu/isa/gemv_rows.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// Scales one step's sums, lane by lane, and adds them to the sums of one token.
template <int kRows>
FB_INLINE void add_scaled(const BlockScales& blocks, const FarRows<kRows>& rows, int64_t step,
                          const Floats (&step_sums)[kRows], Floats (&sums)[kRows][1]) {
  FB_UNROLL
  for (int r = 0; r < kRows; ++r)
    sums[r][0] = multiply_add(sums[r][0], step_sums[r],
                              entries_of_lanes(blocks, blocks.scales[rows[r]], step));
}

#if defined(__AVX512F__)
// This is the commonest case, one token by short codes, and four rows share each load of the token.
// With kInPairs, the token and the values fit bfloat16, and vdpbf16ps halves the instruction count.
// It adds two exact products to a float32, and flushes subnormals, which moderate numbers do not
// reach. It is in assembly because this file is also built for CPUs that lack it.
template <int kBits, bool kInPairs>
void gemv_short_codes(const Format& format, const GemvJob& shared,
                      const BlockScales& shared_blocks) {
  constexpr int kRows = 4;
  const GemvJob job = shared;
  const BlockScales blocks = shared_blocks;
  const Steps steps(int64_t{job.k} * kBits / 8, kBits * kLanes);
  const __m256i values = __m256i(numeric::to_halves(load<Ints>(format.values) >> 16));
  const __m512i table =
      kInPairs ? _mm512_maskz_broadcast_i64x4(0xff, values) : load<__m512i>(format.values);
  const Floats second_table = pick(load<Floats>(format.values), lane_numbers() >> 2);
  for (FarRows<kRows> rows(job.rows); rows.first < rows.gap; ++rows.first) {
    prefetch_scales(blocks, rows);
    Floats sums[kRows][1] = {};
    const auto body = [&](int64_t step, const uint8_t* const* from) __attribute__((always_inline)) {
      const int32_t* token = job.tokens[0] + step * 8 * kLanes;
      // The halves of a lane start with codes 0 and 4. With 3 bits, the latter is 4 bits up.
      constexpr int kUpperStart = kBits == 3 ? 20 : 16;
      Ints lower[kRows], upper[kRows];
      FB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        lower[r] = kBits == 2   ? widen_bytes(from[r])
                   : kBits == 3 ? split_bytes<3>(load<Ints>(from[r]), 0x02010100)
                                : load<Ints>(from[r]);
        upper[r] = lower[r] >> kUpperStart;
        if (kInPairs && kBits == 3) {
          lower[r] = Ints(_mm512_srlv_epi16(__m512i(lower[r]), _mm512_set1_epi32(4 << 16)));
        }
      }
      Floats step_sums[kRows] = {};
      FB_UNROLL
      for (int p = 0; p < 4; ++p) {
        const Ints low = load<Ints>(token + p * kLanes),
                   high = load<Ints>(token + (p + 4) * kLanes);
        FB_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Floats& sum = step_sums[r];
          if constexpr (kInPairs) {
            const __m512i weights = _mm512_permutexvar_epi16(__m512i(lower[r] >> kBits * p), table);
            asm volatile("vdpbf16ps %2, %1, %0"
                         : "+v"(sum)
                         : "v"(weights), "v"(shift_down(low, 16) | high));
          } else {
            // Four bits hold two codes of 2 bits, so a second table spares every other shift.
            const int first = kBits == 2 ? p & ~1 : p;
            const __m512i step_down = _mm512_set1_epi16(short(1 << (16 - kBits * first)));
            const auto value = [&](Ints half) FB_LAMBDA {
              return pick(first == p ? Floats(table) : second_table,
                          first == 0 ? half : Ints(_mm512_mulhi_epu16(__m512i(half), step_down)));
            };
            const Floats weights = value(lower[r]);
            sum = p == 0 ? weights * Floats(low) : multiply_add(sum, weights, Floats(low));
            sum = multiply_add(sum, value(upper[r]), Floats(high));
            asm volatile("" : "+v"(sum));
          }
        }
      }
      add_scaled(blocks, rows, step, step_sums, sums);
    };
    walk_rows<kRows>(job, rows, steps, body);
    store_sums(job, rows, sums);
  }
}

// This does the same for integers with zero points. The zero points are subtracted as bytes, 64 at
// a time, and the five bits of each difference are looked up.
inline void gemv_centred_nibbles(const Format& format, const GemvJob& shared,
                                 const BlockScales& shared_blocks) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  constexpr int kRows = 4;
  const GemvJob job = shared;
  const BlockScales blocks = shared_blocks;
  const Steps steps(job.k / 2, kVectorBytes);
  // Flipping the signs of both codes keeps their difference.
  const Ints flips = Ints{} + format.is_signed * 0x08080808;
  const Ints zero_bytes = lane_numbers() * 0x01010101 ^ flips;
  const Floats above = to_floats(lane_numbers()), below = above - 16;
  for (FarRows<kRows> rows(job.rows); rows.first < rows.gap; ++rows.first) {
    prefetch_scales(blocks, rows);
    Floats sums[kRows][1] = {};
    const auto body = [&](int64_t step, const uint8_t* const* from) __attribute__((always_inline)) {
      const int32_t* token = job.tokens[0] + step * 8 * kLanes;
      const uint32_t first = blocks.first_blocks[step];
      const Ints places = (load<Ints>(blocks.lane_blocks + step * kLanes) + int32_t(first % 2)) * 4;
      Ints centred[kRows][2];  // These hold the even codes and the odd ones.
      FB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints some_zeros = Ints{} + load<int32_t>(blocks.packed_zeros[rows[r]] + first / 2);
        const Bytes zeros = Bytes(pick(zero_bytes, shift_down(some_zeros, Unsigned(places))));
        FB_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const Ints codes = (load<Ints>(from[r]) >> 4 * odd & 0x0f0f0f0f) ^ flips;
          centred[r][odd] = Ints(Bytes(codes) - zeros);
        }
      }
      // The rows are interleaved, since each sum is one long dependency chain.
      Floats step_sums[kRows];
      FB_UNROLL
      for (int p = 7; p >= 0; --p) {
        const Floats x = load<Floats>(token + p * kLanes);
        FB_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const __m512i picks = __m512i(centred[r][p % 2] >> p / 2 * 8);
          const Floats weights = _mm512_permutex2var_ps(above, picks, below);
          step_sums[r] = p == 7 ? weights * x : multiply_add(step_sums[r], weights, x);
          asm volatile("" : "+v"(step_sums[r]));
        }
      }
      add_scaled(blocks, rows, step, step_sums, sums);
    };
    walk_rows<kRows>(job, rows, steps, body);
    store_sums(job, rows, sums);
  }
}
#endif

#define FB_FOR_CODES FB_UNROLL for (int p = 0; p < kCodes; ++p)

// For several tokens each weight becomes exactly the float32 that dequantizing gives, so a scale
// cannot overflow or vanish unless it does there. For one it is quicker to scale a step's sum.
template <class Decoder, int kTokens, bool kMayHaveZeros = true>
void gemv_floats(const Format& format, const GemvJob& shared, const BlockScales& shared_blocks) {
  constexpr int kCodes = Decoder::kCodes;
  constexpr bool kIsScaled = kCodes > 2, kScalesSums = kIsScaled && kTokens == 1;
  constexpr bool kHasRoom = !kIsScaled || (kLanes == 16 && kCodes * kTokens == 4);
  constexpr int kRows = kRegisters / (kHasRoom ? 8 : 16);
  const GemvJob job = shared;
  const BlockScales blocks = shared_blocks;
  const Decoder decode(format);
  const Steps steps(int64_t{job.k} * format.bits / 8, kCodes * kLanes * format.bits / 8);
  for (FarRows<kRows> rows(job.rows); rows.first < rows.gap; ++rows.first) {
    if (kIsScaled) prefetch_scales(blocks, rows);
    Floats sums[kRows][kTokens] = {};
    const auto body = [&](int64_t step, const uint8_t* const* from) __attribute__((always_inline)) {
      const auto of_lanes = [&](Rows<const float> entries, int r) __attribute__((always_inline)) {
        return entries_of_lanes(blocks, entries[rows[r]], step);
      };
      const auto token = [&](int t, int p) __attribute__((always_inline)) {
        return load<Floats>(job.tokens[t] + (step * kCodes + p) * kLanes);
      };
      Floats weights[kRows][kCodes];
      FB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Ints values[kCodes];
        decode(load<Ints>(from[r]), values);
        FB_FOR_CODES weights[r][p] = Floats(values[p]);
        if (kIsScaled && kMayHaveZeros && (kScalesSums || blocks.zeros.data)) {
          const Floats zero = of_lanes(blocks.zeros, r);
          FB_FOR_CODES weights[r][p] -= zero;
        }
        if (kIsScaled && !kScalesSums) {
          const Floats scale = of_lanes(blocks.scales, r);
          FB_FOR_CODES weights[r][p] *= scale;
        }
      }
      Floats step_sums[kRows][kTokens];
      auto& into = kScalesSums ? step_sums : sums;
      FB_FOR_CODES {
        FB_UNROLL
        for (int i = 0; i < kRows * kTokens; ++i) {
          const int r = i % kRows, t = i / kRows;
          into[r][t] = kScalesSums && p == 0 ? weights[r][p] * token(t, p)
                                             : multiply_add(into[r][t], weights[r][p], token(t, p));
        }
      }
      FB_UNROLL
      for (int r = 0; r < (kScalesSums ? kRows : 0); ++r)
        sums[r][0] = multiply_add(sums[r][0], step_sums[r][0], of_lanes(blocks.scales, r));
    };
    walk_rows<kRows>(job, rows, steps, body);
    store_sums(job, rows, sums);
  }
}

#undef FB_FOR_CODES

#ifdef FB_HAS_SHUFFLE_LOOKUPS
// This is gemv_floats for one token, arranged for 16 registers. It takes one row at a time, so that
// the tables stay in registers, and keeps two short chains of sums in place of one long one.
template <class Decoder, BlockLength kLength, bool kHasZeros = false>
void gemv_one_token(const Format& format, const GemvJob& shared, const BlockScales& blocks) {
  constexpr int kCodes = Decoder::kCodes;
  const GemvJob job = shared;
  const Decoder decode(format);
  const Steps steps(int64_t{job.k} * format.bits / 8, kCodes * kLanes * format.bits / 8);
  const int32_t *first_blocks = blocks.first_blocks, *lane_blocks = blocks.lane_blocks;
  Floats row_sums[kLanes] = {};
  for (FarRows<1> rows(job.rows); rows.first < rows.gap; ++rows.first) {
    prefetch_scales(blocks, rows);
    const float* scales = blocks.scales[rows[0]];
    const float* zeros = kHasZeros ? blocks.zeros[rows[0]] : nullptr;
    const int32_t* token = job.tokens[0];
    Floats total{}, chains[2] = {};
    const auto body = [&](int64_t step, const uint8_t* const* from) __attribute__((always_inline)) {
      Ints values[kCodes];
      decode(load<Ints>(from[0]), values);
      const auto of_lanes = [&](const float* row) __attribute__((always_inline)) {
        const float* first = row + first_blocks[step];
        return kLength == BlockLength::kLanes
                   ? pick(load<Floats>(first), load<Ints>(lane_blocks + step * kLanes))
                   : broadcast(*first);
      };
      const Floats zero = kHasZeros ? of_lanes(zeros) : Floats{};
      FB_UNROLL
      for (int p = 0; p < kCodes; ++p, token += kLanes) {
        const Floats weights = kHasZeros ? Floats(values[p]) - zero : Floats(values[p]),
                     x = load<Floats>(token);
        Floats& sum = chains[p % 2];
        sum = p < 2 && kLength != BlockLength::kRow ? weights * x : multiply_add(sum, weights, x);
      }
      if constexpr (kLength != BlockLength::kRow) {
        total = multiply_add(total, chains[0] + chains[1], of_lanes(scales));
      }
    };
    walk_rows<1>(job, rows, steps, body);
    // Adding up the lanes of one row alone would take a fifth of the time of a short one.
    const int lane = rows.first & (kLanes - 1);
    row_sums[lane] = kLength == BlockLength::kRow ? (chains[0] + chains[1]) * *scales : total;
    if (lane == kLanes - 1 || rows.first == rows.last)
      store(job.sums[0] + rows.first - lane, sums_of_lanes(row_sums));
  }
}

template <class Decoder>
void gemv_one_token(const Format& format, const GemvJob& job, const BlockScales& blocks) {
  if (blocks.zeros.data)
    return gemv_one_token<Decoder, BlockLength::kLanes, true>(format, job, blocks);
  (blocks.length == BlockLength::kRow ? gemv_one_token<Decoder, BlockLength::kRow>
   : blocks.length == BlockLength::kSteps
       ? gemv_one_token<Decoder, BlockLength::kSteps>
       : gemv_one_token<Decoder, BlockLength::kLanes>)(format, job, blocks);
}
#endif

template <class Decoder>
struct GemvFloats {
  static void run(const Format& format, const GemvJob& job, const BlockScales& blocks) {
#if defined(__AVX512F__)
    if (blocks.packed_zeros.data) return gemv_centred_nibbles(format, job, blocks);
    if (job.token_count == 1 && !blocks.zeros.data && format.bits >= 2 && format.bits <= 4) {
      constexpr void (*kLoops[3][2])(const Format&, const GemvJob&, const BlockScales&) = {
          {gemv_short_codes<2, false>, gemv_short_codes<2, true>},
          {gemv_short_codes<3, false>, gemv_short_codes<3, true>},
          {gemv_short_codes<4, false>, gemv_short_codes<4, true>}};
      const bool in_pairs =
          job.tokens_fit_bfloat16 && format.fits_bfloat16 && __builtin_cpu_supports("avx512bf16");
      return kLoops[format.bits - 2][in_pairs](format, job, blocks);
    }
#endif
    if (job.token_count == 1) {
#ifdef FB_HAS_SHUFFLE_LOOKUPS
      if constexpr (Decoder::kCodes > 2) return gemv_one_token<Decoder>(format, job, blocks);
#endif
      if (!blocks.zeros.data) return gemv_floats<Decoder, 1, false>(format, job, blocks);
      return gemv_floats<Decoder, 1, (Decoder::kCodes > 2)>(format, job, blocks);
    }
    if (job.token_count == 2) return gemv_floats<Decoder, 2>(format, job, blocks);
    gemv_floats<Decoder, kGemvTokens>(format, job, blocks);
  }
};

inline bool are_moderate(const float* values, int64_t count) {
  Ints extreme{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats size = numeric::magnitude(load<Floats>(values + i));
    extreme |= ((size > 0) & (size < 0x1p-50f)) |
               ((size > 0x1p50f) & (size < numeric::infinity<Floats>()));
  }
  return is_zero(extreme);
}

// Applies the inverse of zip_all to each step. Zipping is the identity after log2(step) rounds.
template <int kCodes = 8>
void permute_tokens(int codes_per_lane, float* tokens, int64_t count) {
  if constexpr (kCodes > 1) {
    if (codes_per_lane < kCodes) return permute_tokens<kCodes / 2>(codes_per_lane, tokens, count);
    for (int64_t at = 0; at < count; at += kCodes * kLanes) {
      Ints step[kCodes];
      __builtin_memcpy(step, tokens + at, sizeof step);
      zip_all<kCodes, __builtin_ctz(kLanes)>(step);
      __builtin_memcpy(tokens + at, step, sizeof step);
    }
  }
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
