// These are the GEMV kernel's loops for integer tokens. Memory bounds their speed.
#pragma once

#include <type_traits>

#include "gemm/cpu/isa/gemv_rows.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

template <int kTokens, bool kIsSigned>
void gemv_integers(const GemvJob& shared, IntegerForm form) {
  constexpr int kRows = kLanes == 16 && kTokens < 4       ? 16 / kTokens
                        : kRegisters == 32 || kTokens < 4 ? 4
                                                          : 2;
  const GemvJob job = shared;
  const Ints flips = flips_of(form);
  const Steps steps(job.k, kIntegersPerVector);
  for (FarRows<kRows> rows(job.rows); rows.first < rows.gap; ++rows.first) {
    Ints sums[kRows][kTokens] = {};
    const auto body = [&](int64_t step, const uint8_t* const* from) __attribute__((always_inline)) {
      FB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints weights = integer_words<kIsSigned>(from[r], flips);
        FB_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          sums[r][t] = multiply_add<kIsSigned>(sums[r][t], weights,
                                               load<Ints>(job.tokens[t] + step * kLanes));
        }
      }
    };
    walk_rows<kRows>(job, rows, steps, body);
    store_sums(job, rows, sums);
  }
}

template <int kTokens = kGemvTokens>
void gemv_integers(const GemvJob& job, IntegerForm form) {
  if constexpr (kTokens > 1) {
    if (job.token_count <= kTokens / 2) return gemv_integers<kTokens / 2>(job, form);
  }
  form.is_signed ? gemv_integers<kTokens, true>(job, form)
                 : gemv_integers<kTokens, kSigns == Signs::kBothSigned>(job, form);
}

#if defined(FB_HAS_BYTE_SHUFFLES)
// A lane of gemv_wholes takes 4 codes, or 8 short ones: the even ones in one vector of bytes, and
// the odd ones in another. For each step, a token has the same vectors and then these.
enum TokenVector { kStarts, kScales, kTotals, kTokenVectors };

// NEON's bytes are signed.
inline constexpr int32_t kByteFlips = kSigns == Signs::kBothSigned ? int32_t(0x80808080) : 0;

// Multiplies unsigned bytes by signed ones, and adds each pair of products in 16 bits.
FB_INLINE Ints byte_pair_products(Ints weights, Ints token) {
#if defined(__AVX2__)
  return Ints(FB_X86(maddubs_epi16)(Register(weights), Register(token)));
#else
  return Ints((Halfwords(weights) & 0xff) * (Halfwords(token) << 8 >> 8) +
              (Halfwords(weights) >> 8 & 0xff) * (Halfwords(token) >> 8));
#endif
}

// Adds each lane's dot product of a weight's bytes with a token's.
template <bool kAreSmall, int kVectors>
FB_INLINE Ints add_byte_products(Ints sums, const Ints (&weights)[kVectors], const int32_t* token) {
  Halfwords small_sums{};
  FB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Ints x = load<Ints>(token + v * kLanes);
    if constexpr (kIntegersPerWord == 4) {
      sums = multiply_add(sums, weights[v], x);
    } else if constexpr (kAreSmall) {
      small_sums += Halfwords(byte_pair_products(weights[v], x));
    } else {
      // Apart, the top bit and the other seven cannot saturate.
      sums =
          multiply_add(sums, byte_pair_products(weights[v] & 0x7f7f7f7f, x), Ints{} + kWordOfOnes);
      sums =
          multiply_add(sums, byte_pair_products(weights[v] & ~0x7f7f7f7f, x), Ints{} + kWordOfOnes);
    }
  }
  return kIntegersPerWord == 2 && kAreSmall
             ? multiply_add(sums, Ints(small_sums), Ints{} + kWordOfOnes)
             : sums;
}

template <int kVectors>
void prepare_whole_token(const WholeCodes& codes, const uint8_t* bytes, int32_t k,
                         const float* scales, int32_t* out) {
  const int32_t offset = codes.offset - (kByteFlips & 0x80);
  for (int64_t at = 0; at < k; at += kVectors * kVectorBytes) {
    const Ints first = load_up_to(bytes + at, k - at);
    Ints ones[kVectors];
    FB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto packed = [&](Ints word) FB_LAMBDA {
        return (word >> 8 * v & 0xff) | (word >> (8 * v + 8) & 0xff00);
      };
      const Ints second = load_up_to(bytes + at + kVectorBytes, k - at - kVectorBytes);
      store(out + v * kLanes, kVectors == 1
                                  ? first
                                  : packed(numeric::every_other<0>(first, second)) |
                                        packed(numeric::every_other<1>(first, second)) << 16);
      ones[v] = Ints{} + 0x01010101;
    }
    const Ints totals = add_byte_products<true>(Ints{}, ones, out);
    out += kVectors * kLanes;
    store(out + kStarts * kLanes, totals * -offset);
    store(out + kTotals * kLanes, to_floats(totals));
    if (scales) {
      const Floats own = load<Floats>(scales + at / (4 * kVectors)) * codes.step;
      const int32_t left = static_cast<int32_t>(k - at);
      store(out + kScales * kLanes, lane_numbers() * (4 * kVectors) < left ? own : Floats{});
    }
    out += kTokenVectors * kLanes;
  }
}

inline void prepare_whole_token(const WholeCodes& codes, const uint8_t* bytes, int32_t k,
                                const float* scales, int32_t* out) {
  (codes.bits <= 4 ? prepare_whole_token<2> : prepare_whole_token<1>)(codes, bytes, k, scales, out);
}

// Each lane's sum of a step is exact, and lies within one block of both operands. Sum is Floats if
// it is then scaled.
template <class Sum, int kVectors, int kTokens, bool kAreSmall>
void gemv_wholes(const GemvJob& shared, const WholeCodes& codes, const BlockScales* shared_blocks) {
  constexpr bool kIsScaled = std::is_same_v<Sum, Floats>;
  constexpr int kRows = kRegisters == 32 || kTokens == 1 ? 4 : 2;
  const GemvJob job = shared;
  const BlockScales blocks = kIsScaled ? *shared_blocks : BlockScales{};
  const int bits = codes.bits, lane_bits = 4 * kVectors * bits;
  const LaneSplitter split(lane_bits);
  const Ints table = repeat_bytes(codes.table) ^ kByteFlips;
  const Ints flips = (Ints{} + codes.flip * 0x01010101) ^ kByteFlips;
  const Steps steps(int64_t{job.k} * bits / 8, split.bytes_per_step());
  for (FarRows<kRows> rows(job.rows); rows.first < rows.gap; ++rows.first) {
    if (kIsScaled) prefetch_scales(blocks, rows);
    Sum sums[kRows][kTokens] = {};
    const float* scales[kRows];
    FB_UNROLL
    for (int r = 0; r < kRows; ++r) scales[r] = blocks.scales[rows[r]];
    const auto add_step = [&](int64_t step, const uint8_t* const* from, auto is_full,
                              auto has_zeros) FB_LAMBDA {
      const int64_t first = kIsScaled ? blocks.first_blocks[step] : 0;
      const Ints picks = kIsScaled ? load<Ints>(blocks.lane_blocks + step * kLanes) : Ints{};
      FB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Ints words = load<Ints>(from[r]), weights[kVectors];
        if constexpr (!is_full) words = codes_to_bytes(split(words), kVectors * bits);
        if constexpr (kVectors == 1) {
          weights[0] = words ^ flips;
        } else {
          weights[0] = pick_bytes(table, words & 0x0f0f0f0f);
          weights[1] = pick_bytes(table, words >> (is_full ? 4 : bits) & 0x0f0f0f0f);
        }
        FB_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const int32_t* token = job.tokens[t] + step * (kVectors + kTokenVectors) * kLanes;
          const auto vector = [&](TokenVector which) {
            return token + (kVectors + which) * kLanes;
          };
          const Ints whole =
              add_byte_products<kAreSmall>(load<Ints>(vector(kStarts)), weights, token);
          if constexpr (kIsScaled) {
            Floats sum = to_floats(whole);
            if constexpr (has_zeros) {
              const Floats zeros = pick(load<Floats>(blocks.zeros[rows[r]] + first), picks);
              sum = multiply_add(sum, -zeros, load<Floats>(vector(kTotals)));
            }
            const Floats scale = pick(load<Floats>(scales[r] + first), picks);
            sums[r][t] = multiply_add(sums[r][t], sum, scale * load<Floats>(vector(kScales)));
          } else {
            sums[r][t] += whole;
          }
        }
      }
    };
    const auto walk = [&](auto is_full, auto has_zeros) FB_LAMBDA {
      walk_rows<kRows>(job, rows, steps, [&](int64_t step, const uint8_t* const* from) FB_LAMBDA {
        add_step(step, from, is_full, has_zeros);
      });
    };
    const auto walk_any = [&](auto is_full) FB_LAMBDA {
      if constexpr (kIsScaled) {
        if (blocks.zeros.data) return walk(is_full, std::true_type{});
      }
      walk(is_full, std::false_type{});
    };
    lane_bits == 32 ? walk_any(std::true_type{}) : walk_any(std::false_type{});
    store_sums(job, rows, sums);
  }
}

template <class Sum, int kTokens = kGemvTokens>
void gemv_wholes_of(const GemvJob& job, const WholeCodes& codes, const BlockScales* blocks) {
  if constexpr (kTokens > 1) {
    if (job.token_count <= kTokens / 2) return gemv_wholes_of<Sum, kTokens / 2>(job, codes, blocks);
  }
  // A dot product of bytes is exact for any size, and so is compiled once.
  constexpr bool kSmall = kIntegersPerWord == 2;
  (codes.bits > 4    ? gemv_wholes<Sum, 1, kTokens, false>
   : codes.are_small ? gemv_wholes<Sum, 2, kTokens, kSmall>
                     : gemv_wholes<Sum, 2, kTokens, false>)(job, codes, blocks);
}

inline void gemv_any_wholes(const GemvJob& job, const WholeCodes& codes,
                            const BlockScales* blocks) {
  (blocks ? gemv_wholes_of<Floats> : gemv_wholes_of<Ints>)(job, codes, blocks);
}
#endif

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
