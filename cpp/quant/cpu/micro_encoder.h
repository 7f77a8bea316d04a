// Encodes a format whose lower levels are micro-exponents, such as HiF4 or MX6, from the largest
// magnitude of each finest block. Only level_stages.isa.cpp includes this.
#pragma once

#include "quant/cpu/batch.h"
#include "quant/cpu/level_stages.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

// Lane i of the result is lane i ^ kDistance of x.
template <int kDistance, int... kIndices>
FB_INLINE Ints partners(Ints x) {
  constexpr int kNext = sizeof...(kIndices);
  if constexpr (kNext == kLanes) {
    return shuffle<kIndices...>(x, x);
  } else {
    return partners<kDistance, kIndices..., kNext ^ kDistance>(x);
  }
}

// Given a number for each run of kRun elements, returns those of one vector of the elements.
template <int kRun, int kVector, int... kIndices>
FB_INLINE Floats of_runs(Floats x) {
  constexpr int kNext = sizeof...(kIndices);
  if constexpr (kNext == kLanes) {
    return Floats(shuffle<kIndices...>(Ints(x), Ints(x)));
  } else {
    return of_runs<kRun, kVector, kIndices..., (kVector * kLanes + kNext) / kRun>(x);
  }
}

// Moves every second one of 16 bits down, to lie side by side.
FB_INLINE uint32_t even_bits(uint32_t bits) {
  bits &= 0x5555;
  bits = (bits | bits >> 1) & 0x3333;
  bits = (bits | bits >> 2) & 0x0f0f;
  return (bits | bits >> 4) & 0xff;
}

// Chooses a level for a vector of blocks, divides `inverse` by it, and returns their codes.
FB_INLINE uint32_t choose_micro(const MicroExponent& level, Ints largest, Floats& inverse) {
  const Ints is_high = Floats(largest) * inverse >= level.threshold;
  inverse *= is_high ? splat<Floats>(level.over_high) : splat<Floats>(level.over_low);
  return Lanes<Floats>::lane_bits(is_high) ^ (level.high_code ? 0 : (1u << kLanes) - 1);
}

// Stores the micro-exponents of some finest blocks, and works out the factor that turns each one's
// elements into steps. If there are two micro-exponents, the coarser has two finest blocks.
template <int kRun, bool kHasTwo>
FB_INLINE void choose_micro_levels(const MicroScaling& scaling, int count, float* factors) {
  constexpr int kBlocks = 16;
  for (int start = 0; start < count; start += kBlocks) {
    uint32_t finer = 0, coarser = 0;
    FB_UNROLL
    for (int at = 0; at < kBlocks; at += kLanes) {
      const int block = start + at;
      const float* top = scaling.inverses + (block * kRun >> scaling.top_shift);
      // With the widest vectors, one may hold two blocks of the top level.
      Floats inverse = kLanes > 8 && kLanes * kRun >> scaling.top_shift == 2
                           ? of_runs<kLanes / 2, 0>(load<Floats>(top))
                           : splat<Floats>(*top);
      const Ints largest = load<Ints>(scaling.reaches + block);
      if constexpr (kHasTwo) {
        coarser |= choose_micro(scaling.levels[1], greater(largest, partners<1>(largest)), inverse)
                   << at;
      }
      finer |= choose_micro(scaling.levels[0], largest, inverse) << at;
      store(factors + start + at, inverse * scaling.over_step);
    }
    store<uint16_t>(scaling.codes[0] + start / 8, finer);
    if constexpr (kHasTwo) scaling.codes[1][start / 16] = even_bits(coarser);
  }
}

// The two loops are apart because one would have too long a chain of operations.
template <FloatType kType, int kRun, bool kHasTwo, bool kTiesAway>
static void encode_micro_runs(const MicroScaling& shared, Values x, int count, Codes to) {
  const MicroScaling scaling = shared;
  float factors[kChunk / kRun];
  choose_micro_levels<kRun, kHasTwo>(scaling, count / kRun, factors);
  const Floats most = splat<Floats>(scaling.most);
  for (int i = 0; i < count; i += kBatch) {
    prefetch_batch({x.data, kType}, i + kChunk);
    const float* own = factors + i / kRun;
    const Floats a = load<Floats>(own), b = load<Floats>(own + (kRun == 2) * kLanes);
    const Floats spread[] = {of_runs<kRun, 0>(a), of_runs<kRun, 1>(a), of_runs<kRun, 2 % kRun>(b),
                             of_runs<kRun, 3 % kRun>(b)};
    Ints codes[kParts];
    FB_EACH(part) {
      const Floats value = load_vector({x.data, kType}, i + part * kLanes);
      const Floats steps = Lanes<Floats>::at_most(magnitude(value) * spread[part], most);
      // Adding the float under a half, and truncating, rounds ties away. There -0 counts as +0.
      const Ints whole = Lanes<Floats>::to_int(kTiesAway ? steps + 0x1.fffffep-2f
                                                         : Lanes<Floats>::nearest_whole(steps));
      codes[part] = whole | ((kTiesAway ? value < 0 : Ints(value) >> 31) & scaling.sign_bit);
    }
    if (to.bits % 4 == 0) {
      store_batch(to, i, codes);
    } else if (i + 2 * kPadding <= count) {
      store_odd_batch(static_cast<uint8_t*>(to.data) + i / 8 * to.bits, to.bits, codes);
    } else {
      // Nothing may be written past the chunk's end.
      uint8_t bytes[kBatch + 8];
      store_odd_batch(bytes, to.bits, codes);
      __builtin_memcpy(static_cast<uint8_t*>(to.data) + i / 8 * to.bits, bytes,
                       kBatch / 8 * to.bits);
    }
  }
}

template <int kRun, bool kHasTwo, bool kTiesAway>
FB_INLINE EncodeMicro micro_loop(FloatType type) {
  if (type == FloatType::kFloat64) return nullptr;
  return type == FloatType::kFloat32
             ? encode_micro_runs<FloatType::kFloat32, kRun, kHasTwo, kTiesAway>
         : type == FloatType::kBfloat16
             ? encode_micro_runs<FloatType::kBfloat16, kRun, kHasTwo, kTiesAway>
             : encode_micro_runs<FloatType::kFloat16, kRun, kHasTwo, kTiesAway>;
}

// There are loops for the shapes of HiF4 and of MX9, with any width of element.
static EncodeMicro micro_encoder(FloatType type, const int64_t* runs, int levels, bool ties_away) {
  if (levels == 2 && runs[0] == 2 && !ties_away) return micro_loop<2, false, false>(type);
  const bool is_like_hif4 = levels == 3 && runs[0] == 4 && runs[1] == 8 && ties_away;
  return is_like_hif4 ? micro_loop<4, true, true>(type) : nullptr;
}

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
