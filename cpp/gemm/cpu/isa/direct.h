// These are the direct kernel's loops. A tile of pixels by one vector of filters stays in
// registers, and the loads of its inputs bound the speed.
#pragma once

#include <type_traits>

#include "gemm/cpu/isa/pack.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// Calls write(read, to) for each column of a run, where read(i) loads a Part from line i.
template <int kLines, class Part, class Write>
FB_INLINE void copy_run(const LineCopy& job, const ColumnRun run, int plane, Write write) {
  const Ints padding = Ints{} + static_cast<uint8_t>(job.zeros ^ job.flip) * 0x01010101;
  int32_t* to = job.out[plane] + run.first * kLanes;
  const int32_t* const end = to + run.count * kLanes;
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
    for (; to != end; to += kLanes) {
      write(read, to);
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

// Fills the runs of padding. For the others it calls copy(run, plane), which returns how many
// planes it has written.
template <class Copy>
FB_INLINE void for_each_run(const LineCopy& job, Copy copy) {
  const Ints zeros = Ints{} + job.zeros;
  for (int index = 0; index < job.run_count; ++index) {
    const ColumnRun run = job.runs[index];
    for (int plane = 0; run.offset != kPadding && plane < job.planes;) plane += copy(run, plane);
    for (int column = run.first; run.offset == kPadding && column < run.first + run.count;
         ++column) {
      int32_t* to = job.out.data + column * kLanes;
      for (int left = job.planes; left > 0; --left, to += job.out.pitch) store(to, zeros);
    }
  }
}

template <class Part, class Make>
FB_INLINE void copy_words(const LineCopy job, Make make) {
  for_each_run(job, [&](const ColumnRun& run, int plane) FB_LAMBDA {
    copy_run<1, Part>(job, run, plane,
                      [&](auto read, int32_t* to) FB_LAMBDA { store(to, make(read(0))); });
    return 1;
  });
}

// One vector of bytes from each line makes up to four planes. Each line has kBytes of a word.
template <int kLines, int kBytes>
void join_lines(const LineCopy job) {
  const Ints flips = Ints{} + job.flip * 0x01010101;
  for_each_run(job, [&](const ColumnRun& run, int plane) FB_LAMBDA {
    const int32_t* offsets = job.plane_offsets + plane;
    int count = 1;
    while (count < 4 && plane + count < job.planes && offsets[count] == *offsets + count * kLanes)
      ++count;
    copy_run<kLines, Ints>(job, run, plane, [&](auto read, int32_t* to) FB_LAMBDA {
      Ints words[4] = {};
      FB_UNROLL
      for (int i = 0; i < kLines; ++i) words[i * kBytes] = read(i) ^ flips;
      zip_bytes<(kBytes == 1 ? 15 : 5) & ((1 << kLines * kBytes) - 1)>(words);
      FB_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i < count) store(to + i * job.out.pitch, words[i]);
      }
    });
    return count;
  });
}

inline void copy_line(const LineCopy& job) {
  using numeric::Halves;
  const int32_t flips = job.flip * 0x01010101;
  if (job.joins_lines && job.per_word == 2) {
    return job.line_count < 2 ? join_lines<1, 2>(job) : join_lines<2, 2>(job);
  }
  if (job.joins_lines) return job.line_count < 4 ? join_lines<3, 1>(job) : join_lines<4, 1>(job);
  if (job.per_word == 4 || job.storage == Storage::kFloat32) {
    return copy_words<Ints>(job, [flips](Ints words) FB_LAMBDA { return words ^ flips; });
  }
  if (job.per_word == 2) {
    return copy_words<Halves>(job, [flips](Halves bytes) FB_LAMBDA {
      return widen_bytes(&bytes) ^ (flips & 0x00ff00ff);
    });
  }
  const bool is_float16 = job.storage == Storage::kFloat16;
  copy_words<Halves>(job, [is_float16](Halves x) FB_LAMBDA {
    return is_float16 ? Ints(numeric::widen_float16(x)) : numeric::widen(x) << 16;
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

template <int kPerWord, class Vector>
FB_INLINE Vector add_word(Vector sums, Ints x, Vector weights) {
  if constexpr (kPerWord == 2) {
    return add_halfword_products(sums, x, weights);
  } else {
    return multiply_add(sums, Vector(x), weights);
  }
}

template <int kPerWord, Reading kReading, int kTaps, class Vector, int kPixels>
FB_INLINE void add_bundles(const DirectSums& job, const int32_t* inputs, Vector (&sums)[kPixels]) {
  for (const Bundle* bundle = job.starts[kTaps - 1]; bundle != job.starts[kTaps]; ++bundle) {
    Vector weights[kTaps];
    FB_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      weights[tap] = load<Vector>(job.weights + bundle->weights + tap * job.tap_step);
    }
    const Ints picks =
        kReading == Reading::kPicked ? load<Ints>(job.picks) + bundle->place : Ints{};
    const int32_t* from =
        inputs + (kReading == Reading::kBroadcast ? bundle->word : bundle->column);
    // Without this, the compiler gives each load an index, which costs an operation on Intel.
    asm("" : "+r"(from));
    FB_UNROLL
    for (int column = 0; column < kPixels + kTaps - 1; ++column, from += kLanes) {
      Ints x = kReading == Reading::kBroadcast ? Ints{} + *from : load<Ints>(from);
      if (kReading == Reading::kPicked) x = pick(x, picks);
      FB_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        const int pixel = column - tap;
        if (pixel >= 0 && pixel < kPixels)
          sums[pixel] = add_word<kPerWord>(sums[pixel], x, weights[tap]);
      }
    }
  }
}

template <int kPerWord, Reading kReading, int kPixels>
void add_taps(const DirectSums& shared) {
  using Vector = std::conditional_t<kPerWord == 1, Floats, Ints>;
  const DirectSums job = shared;
  Vector excess{};
  for (int word = 0; job.zeros != 0 && word < job.words; ++word) {
    excess =
        add_word<kPerWord>(excess, Ints{} + job.zeros, load<Vector>(job.weights + word * kLanes));
  }
  const Vector start = Vector{} - excess;
  const int rows_in_tile =
      ceil_div(job.upcoming.row_count, job.lines * ceil_div(job.pixels, kPixels));
  const uint8_t* upcoming = job.upcoming.rows.data;
  for (int line = 0; line < job.lines; ++line) {
    const int32_t* inputs = job.inputs + line * job.line_step;
    int32_t* to = job.sums + line * job.pixels * job.kPitch;
    for (int left = job.pixels; left > 0; left -= kPixels, inputs += kPixels * kLanes) {
      for (int left = rows_in_tile; left > 0; --left, upcoming += job.upcoming.rows.pitch) {
        for (int at = job.upcoming.bytes - 1; at >= 0; at -= 64)
          __builtin_prefetch(upcoming + at, 0, 2);
      }
      Vector sums[kPixels];
      FB_UNROLL
      for (Vector& sum : sums) sum = start;
      add_bundles<kPerWord, kReading, 1>(job, inputs, sums);
      if constexpr (kPerWord > 1) {
        add_bundles<kPerWord, kReading, 2>(job, inputs, sums);
        add_bundles<kPerWord, kReading, 3>(job, inputs, sums);
      }
      FB_UNROLL
      for (int p = 0; p < kPixels; ++p, to += job.kPitch) store(to, sums[p]);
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

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
