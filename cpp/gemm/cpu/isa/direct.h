// These are the direct kernel's loops. A tile of pixels by one vector of filters stays in registers,
// and each multiply has one load, which bounds the speed.
#pragma once

#include <type_traits>

#include "gemm/cpu/isa/words.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// Stores make(read) in each column of each plane, where read(i) loads a Part from line i.
template <int kLines, class Part, class Make>
FB_INLINE void copy_columns(const LineCopy& job, Make make) {
  const Ints zeros = Ints{} + job.zeros;
  const Ints padding = Ints{} + static_cast<uint8_t>(job.zeros ^ job.flip) * 0x01010101;
  for (const ColumnRun* each = job.runs; each < job.runs + job.run_count; ++each) {
    const ColumnRun run = *each;
    const int64_t to_step = run.column_step * kLanes;
    for (int plane = 0; plane < job.planes; ++plane) {
      int32_t* to = job.out[plane] + run.first * kLanes;
      const int32_t* const end = to + run.count * to_step;
      if (run.offset == kPadding) {
        for (; to != end; to += to_step) store(to, zeros);
        continue;
      }
      const uint8_t* from[kLines];
      int64_t steps[kLines];
      bool is_safe = true;
      FB_UNROLL
      for (int i = 0; i < kLines; ++i) {
        const uint8_t* line = job.lines[i];
        from[i] = line ? line + run.offset + job.plane_offsets[plane]
                       : reinterpret_cast<const uint8_t*>(&padding);
        steps[i] = line ? run.step : 0;
        is_safe &= !line || job.end - from[i] >= (run.count - 1) * run.step + int64_t{sizeof(Part)};
      }
      const auto copy = [&](auto read) FB_LAMBDA {
        for (; to != end; to += to_step) {
          store(to, make(read));
          FB_UNROLL
          for (int i = 0; i < kLines; ++i) from[i] += steps[i];
        }
      };
      if (is_safe) copy([&](int i) FB_LAMBDA { return load<Part>(from[i]); });
      copy([&](int i) FB_LAMBDA {
        const Ints some = job.lines[i] ? load_up_to(from[i], job.end - from[i]) : padding;
        return load<Part>(&some);
      });
    }
  }
}

template <int kLines, int kBits>
void join_lines(const LineCopy& job) {
  const int32_t flips = job.flip * (kBits == 8 ? 0x01010101 : 0x00010001);
  copy_columns<kLines, numeric::Bytes>(job, [flips](auto read) FB_LAMBDA {
    Ints word = Ints{} + flips;
    FB_UNROLL
    for (int i = 0; i < kLines; ++i) word ^= numeric::widen(read(i)) << kBits * i;
    return word;
  });
}

inline void copy_line(const LineCopy& job) {
  using numeric::Halves;
  const int32_t flips = job.flip * 0x01010101;
  if (job.joins_lines && job.per_word == 2) {
    return job.line_count < 2 ? join_lines<1, 16>(job) : join_lines<2, 16>(job);
  }
  if (job.joins_lines) return job.line_count < 4 ? join_lines<3, 8>(job) : join_lines<4, 8>(job);
  if (job.per_word == 4 || job.storage == Storage::kFloat32) {
    return copy_columns<1, Ints>(job, [flips](auto read) FB_LAMBDA { return read(0) ^ flips; });
  }
  if (job.per_word == 2) {
    return copy_columns<1, Halves>(job, [flips](auto read) FB_LAMBDA {
      const Halves bytes = read(0);
      return widen_bytes(&bytes) ^ (flips & 0x00ff00ff);
    });
  }
  const bool is_float16 = job.storage == Storage::kFloat16;
  copy_columns<1, Halves>(job, [is_float16](auto read) FB_LAMBDA {
    return is_float16 ? Ints(numeric::widen_float16(read(0))) : numeric::widen(read(0)) << 16;
  });
}

inline void join_rows(const float* values, const int32_t* rows, int per_word, int words,
                      int32_t* out) {
  const int bits = 32 / per_word;
  for (int word = 0; word < words; ++word) {
    Ints joined{};
    for (int i = 0; i < per_word; ++i, ++rows) {
      if (*rows < 0) continue;
      const Ints whole = numeric::Lanes<Floats>::to_int(load<Floats>(values + *rows * kLanes));
      joined |= (whole & ((1 << bits) - 1)) << bits * i;
    }
    store(out + word * kLanes, joined);
  }
}

template <int kPerWord, Reading kReading, int kPixels>
void add_taps(const DirectSums& shared) {
  using Vector = std::conditional_t<kPerWord == 1, Floats, Ints>;
  const DirectSums job = shared;
  const auto add = [](Vector sums, Ints x, Vector weights) FB_LAMBDA {
    if constexpr (kPerWord == 2) {
      return add_halfword_products(sums, x, weights);
    } else {
      return multiply_add(sums, Vector(x), weights);
    }
  };
  Vector excess{};
  for (int word = 0; job.zeros != 0 && word < job.words; ++word) {
    excess = add(excess, Ints{} + job.zeros, load<Vector>(job.weights + word * kLanes));
  }
  const Vector start = Vector{} - excess;
  const Ints first_picks = kReading == Reading::kPicked ? load<Ints>(job.picks) : Ints{};
  for (int line = 0; line < job.lines; ++line) {
    const int32_t* inputs = job.inputs + line * job.line_step;
    int32_t* to = job.sums[line * job.pixels];
    for (int left = job.pixels; left > 0; left -= kPixels, inputs += kPixels * kLanes) {
      Vector sums[kPixels];
      FB_UNROLL
      for (Vector& sum : sums) sum = start;
      const int32_t* weight = job.weights;
      int64_t word = 0;
      do {
        const Vector weights = load<Vector>(weight);
        const Ints picks = kReading == Reading::kPicked ? first_picks + job.places[word] : Ints{};
        const int32_t* column = inputs + job.offsets[word];
        // Without this, the compiler gives each load an index, which costs an operation on Intel.
        asm("" : "+r"(column));
        FB_UNROLL
        for (int p = 0; p < kPixels; ++p, column += kLanes) {
          const Ints x = kReading == Reading::kBroadcast ? Ints{} + *column : load<Ints>(column);
          sums[p] = add(sums[p], kReading == Reading::kPicked ? pick(x, picks) : x, weights);
        }
      } while (weight += kLanes, ++word < job.words);
      FB_UNROLL
      for (int p = 0; p < kPixels; ++p, to += job.sums.pitch) store(to, sums[p]);
    }
  }
}

// The sides of most networks' images are multiples of 7 or of 8.
template <int kPerWord>
void add_taps_of(const DirectSums& job) {
  static constexpr void (*kLoops[3][2])(const DirectSums&) = {
      {add_taps<kPerWord, Reading::kWhole, 8>, add_taps<kPerWord, Reading::kWhole, 7>},
      {add_taps<kPerWord, Reading::kBroadcast, 8>, add_taps<kPerWord, Reading::kBroadcast, 7>},
      {add_taps<kPerWord, Reading::kPicked, 8>, add_taps<kPerWord, Reading::kPicked, 7>}};
  kLoops[static_cast<int>(job.reading)][round_up(job.pixels, 7) < round_up(job.pixels, 8)](job);
}

inline void add_any_taps(const DirectSums& job) {
  (job.per_word == 1   ? add_taps_of<1>
   : job.per_word == 2 ? add_taps_of<2>
                       : add_taps_of<kIntegersPerWord>)(job);
}

inline constexpr DirectLoops kDirectLoops = {copy_line, join_rows, add_any_taps};

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
