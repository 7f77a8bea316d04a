// These are the GEMV kernel's loops for nested levels: micro-exponents, and biases.
#pragma once

#include "gemm/cpu/isa/gemv.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// Gives each lane the value of its bit of a MicroLevel. A lane has kCodes codes, in kParts runs.
template <int kCodes, int kParts>
class MicroFactors {
 public:
  FB_INLINE explicit MicroFactors(const MicroLevel& level)
      : step_bits_(kCodes * kLanes),
        shift_(__builtin_ctz(level.run)),
        clear_(broadcast(level.values[0])),
        set_(broadcast(level.values[1])) {
    FB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Ints bit = (lane_numbers() * kCodes + part * (kCodes / kParts)) >> shift_;
      to_sign_[part] = 31 - (bit & 31);
    }
  }

  FB_INLINE void load_step(const uint8_t* row, int64_t step) {
    const uint64_t first = step * step_bits_ >> shift_;
    const uint8_t* from = row + first / 8;
    if constexpr (kLanes * kParts > 32) {
      words_ = lane_numbers() < kLanes / 2 ? Ints{} + load<int32_t>(from)
                                           : Ints{} + load<int32_t>(from + 4);
    } else {
      words_ = Ints{} + load<int32_t>(from);
      // A step's bits start inside a byte only if they are few.
      if (kParts == 1) words_ >>= first % 8;
    }
  }

  FB_INLINE Floats operator[](int part) const {
    return (words_ << to_sign_[part]) < 0 ? set_ : clear_;
  }

 private:
  int step_bits_, shift_;
  Floats clear_, set_;
  Ints to_sign_[kParts], words_;
};

// As in gemv_floats, several tokens get exactly the dequantized weights, and one scales its sums.
template <class Decoder, int kParts, int kTokens, bool kHasSecond>
void gemv_microscaled(const Format& format, const GemvJob& shared,
                      const MicroScales& shared_scales) {
  constexpr int kCodes = Decoder::kCodes, kRun = kCodes / kParts;
  const GemvJob job = shared;
  const BlockScales blocks = shared_scales.blocks;
  const Decoder decode(format);
  const Steps steps(int64_t{job.k} * format.bits / 8, kCodes * kLanes * format.bits / 8);
  MicroFactors<kCodes, kParts> first(shared_scales.levels[0]);
  MicroFactors<kCodes, 1> second(shared_scales.levels[kHasSecond]);
  for (FarRows<1> rows(job.rows); rows.first < rows.gap; ++rows.first) {
    prefetch_scales(blocks, rows);
    const float* scales = blocks.scales[rows[0]];
    const uint8_t* first_bits = shared_scales.levels[0].bits[rows[0]];
    const uint8_t* second_bits = shared_scales.levels[kHasSecond].bits[rows[0]];
    for (int64_t at = 0; at < shared_scales.levels[0].bits.pitch; at += 64) {
      __builtin_prefetch(first_bits + 2 * shared_scales.levels[0].bits.pitch + at);
      if (kHasSecond) __builtin_prefetch(second_bits + 2 * shared_scales.levels[1].bits.pitch + at);
    }
    Floats sums[1][kTokens] = {};
    const auto body = [&](int64_t step, const uint8_t* const* from) FB_LAMBDA {
      const auto token = [&](int t, int p) FB_LAMBDA {
        return load<Floats>(job.tokens[t] + (step * kCodes + p) * kLanes);
      };
      Ints values[kCodes];
      decode(load<Ints>(from[0]), values);
      Floats scale = entries_of_lanes(blocks, scales, step), step_sum{};
      if (kHasSecond) second.load_step(second_bits, step), scale *= second[0];
      first.load_step(first_bits, step);
      FB_UNROLL
      for (int part = 0; part < kParts; ++part) {
        Floats run_sum{};
        FB_UNROLL
        for (int p = part * kRun; p < (part + 1) * kRun; ++p) {
          const Floats value = Floats(values[p]);
          if constexpr (kTokens == 1) {
            run_sum =
                p % kRun == 0 ? value * token(0, p) : multiply_add(run_sum, value, token(0, p));
          } else {
            const Floats weight = value * (scale * first[part]);
            FB_UNROLL
            for (int t = 0; t < kTokens; ++t)
              sums[0][t] = multiply_add(sums[0][t], weight, token(t, p));
          }
        }
        step_sum = part == 0 ? run_sum * first[0] : multiply_add(step_sum, run_sum, first[part]);
      }
      if (kTokens == 1) sums[0][0] = multiply_add(sums[0][0], step_sum, scale);
    };
    walk_rows<1>(job, rows, steps, body);
    store_sums(job, rows, sums);
  }
}

template <class Decoder>
struct GemvMicroscaled {
  template <int kParts>
  static void run_parts(const Format& format, const GemvJob& job, const MicroScales& scales) {
    const bool has_second = scales.levels[1].bits.data != nullptr;
    if (job.token_count == 1) {
      return (has_second ? gemv_microscaled<Decoder, kParts, 1, true>
                         : gemv_microscaled<Decoder, kParts, 1, false>)(format, job, scales);
    }
    (has_second ? gemv_microscaled<Decoder, kParts, kGemvTokens, true>
                : gemv_microscaled<Decoder, kParts, kGemvTokens, false>)(format, job, scales);
  }

  static void run(const Format& format, const GemvJob& job, const MicroScales& scales) {
    if constexpr (Decoder::kCodes == 8) {
      if (scales.levels[0].run == 2) return run_parts<4>(format, job, scales);
    }
    if constexpr (Decoder::kCodes > 2) run_parts<2>(format, job, scales);
  }
};

template <bool kIsSigned>
void decode_integers_under(int bits, const uint8_t* stream, int count, const float* factors,
                           int run, float* out) {
  using Unsigned = uint32_t __attribute__((vector_size(sizeof(Ints))));
  const int shift = __builtin_ctz(run), half = bits / 2;
  // Each four codes lie in one word, which their four lanes share.
  const Ints to_top = 32 - bits - (lane_numbers() & 3) * bits, places = lane_numbers() >> shift;
  [[maybe_unused]] const Ints picks = (lane_numbers() >> 2) * half * 0x01010101 + 0x03020100;
  for (int i = 0; i < count; i += kLanes, stream += kLanes / 4 * half) {
    __builtin_prefetch(stream + 1024, 0, 2);
#if defined(FB_HAS_BYTE_SHUFFLES)
    const Ints words = pick_bytes(repeat_bytes(stream), picks) << to_top;
#else
    const Ints words = (Ints{} + load<int32_t>(stream)) << to_top;
#endif
    const Ints codes = kIsSigned ? words >> (32 - bits) : Ints(Unsigned(words) >> (32 - bits));
    const float* factor = factors + (i >> shift);
    store(out + i, __builtin_convertvector(codes, Floats) *
                       (run >= kLanes ? broadcast(*factor) : pick(load<Floats>(factor), places)));
  }
}

inline void decode_under(const Format& format, const uint8_t* stream, int count,
                         const float* factors, int run, float* out) {
  (format.is_signed ? decode_integers_under<true>
                    : decode_integers_under<false>)(format.bits, stream, count, factors, run, out);
}

inline void add_dot_products(Rows<const float> entries, int rows, int count, const float* other,
                             float* sums) {
  const int whole = count / kLanes * kLanes;
  for (int row = 0; row < rows; ++row) {
    const float* entry = entries[row];
    // What follows a row may be NaN.
    const Floats last = lane_numbers() < count - whole ? load<Floats>(entry + whole) : Floats{};
    Floats chains[2] = {last * load<Floats>(other + whole)};
    for (int i = 0; i < whole; i += kLanes) {
      const Floats sum = multiply_add(chains[0], load<Floats>(entry + i), load<Floats>(other + i));
      chains[0] = chains[1], chains[1] = sum;
    }
    sums[row] += sums_of_lanes<Floats, 1>({chains[0] + chains[1]})[0];
  }
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
