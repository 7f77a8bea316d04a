// These loops dequantize short codes and integers in one pass. Where the table of values fits one
// register, each block's zero point, scale and bias are applied to that, and not to each element.
#pragma once

#include "gemm/cpu/isa/narrow.h"

#if defined(__AVX2__)
namespace fewbits::gemm::cpu::FEWBITS_ISA {

// A Block dequantizes values with the roundings of Source::floats.
template <bool kIsAffine>
struct Block {
  Floats zero, scale, bias;

  FB_INLINE Floats operator()(Floats values) const {
    return kIsAffine ? (values - zero) * scale + bias : values * scale;
  }
};

template <bool kIsAffine>
class BlocksOfRow {
 public:
  FB_INLINE BlocksOfRow(const BlockEntries& entries, int row)
      : scales_(entries.scales[row]),
        zeros_(entries.zeros.data ? entries.zeros[row] : nullptr),
        biases_(entries.biases.data ? entries.biases[row] : nullptr) {}

  FB_INLINE Block<kIsAffine> operator[](int block) const {
    return {broadcast(kIsAffine && zeros_ ? zeros_[block] : 0.0f), broadcast(scales_[block]),
            broadcast(kIsAffine && biases_ ? biases_[block] : -0.0f)};
  }

 private:
  const float *scales_, *zeros_, *biases_;
};

// Calls write(table, bytes, to) for each kStep codes of each row, with 16 bytes from them on
// repeated through a vector. table_of(blocks, j) makes the table of a row's j-th `run` codes.
template <int kStep, bool kIsAffine, class TableOf, class Write>
FB_INLINE void for_each_step(const Format& format, Rows<const uint8_t> codes,
                             const BlockEntries& entries, int rows, int count, int run,
                             Rows<int32_t> out, TableOf table_of, Write write) {
  const int step_bytes = kStep * format.bits / 8, bytes = ceil_div(count * format.bits, 8);
  const int steps = ceil_div(count, kStep), steps_in_run = ceil_div(lesser(run, count), kStep);
  // These steps read nothing past the end of a row, and make whole runs.
  const int safe_runs =
      bytes < 16 ? 0 : lesser((bytes - 16) / step_bytes + 1, steps) / steps_in_run;
  for (int row = 0; row < rows; ++row) {
    const BlocksOfRow<kIsAffine> blocks(entries, row);
    const uint8_t *from = codes[row], *const end = from + bytes;
    int32_t *to = out[row], *const last = to + steps * kLanes;
    int index = 0;
    for (; steps_in_run == 1 && index < safe_runs; ++index, from += step_bytes, to += kLanes) {
      write(table_of(blocks, index), repeat_bytes(from), to);
    }
    for (; index < safe_runs; ++index) {
      const auto table = table_of(blocks, index);
      for (int left = steps_in_run; left > 0; --left, from += step_bytes, to += kLanes) {
        write(table, repeat_bytes(from), to);
      }
    }
    for (; to < last; ++index) {
      const auto table = table_of(blocks, index);
      for (int left = steps_in_run; left > 0 && to < last;
           --left, from += step_bytes, to += kLanes) {
        write(table,
              end - from >= 16 ? repeat_bytes(from)
                               : pick(load_up_to(from, end - from), lane_numbers() & 3),
              to);
      }
    }
  }
}

template <bool kIsAffine>
void dequantize_to_singles(const Format& format, Rows<const uint8_t> codes,
                           const BlockEntries& entries, int rows, int count, Rows<int32_t> out) {
  const Ints starts = lane_numbers() * format.bits, picks = (starts >> 3) * 0x01010101 + 0x03020100;
  const auto for_each_vector = [&](auto table_of, auto value_of) FB_LAMBDA {
    for_each_step<kLanes, kIsAffine>(
        format, codes, entries, rows, count, entries.run, out, table_of,
        [&](const auto& table, Ints bytes, int32_t* to)
            FB_LAMBDA { store(to, value_of(table, pick_bytes(bytes, picks))); });
  };
  const auto block_of = [](const auto& blocks, int index) FB_LAMBDA { return blocks[index]; };
  const Floats first = load<Floats>(format.values), second = load<Floats>(format.values + kLanes);
  const int bits = format.bits;
  if (1 << bits <= kLanes) {
    for_each_vector([&](const auto& blocks, int index) FB_LAMBDA { return blocks[index](first); },
                    [&](Floats table, Ints words)
                        FB_LAMBDA { return pick(table, words >> (starts & 7)); });
  } else if (format.is_integer && format.fraction == 0) {
    const Ints to_top = 32 - bits - (starts & 7), down = Ints{} + (32 - bits);
    const Ints mask = Ints{} + (format.is_signed ? -1 : (1 << bits) - 1);
    for_each_vector(block_of, [&](const auto& block, Ints words) FB_LAMBDA {
      return block(to_floats((words << to_top >> down) & mask));
    });
  } else if constexpr (kLanes == 8) {
    for_each_vector(block_of, [&](const auto& block, Ints words) FB_LAMBDA {
      const Ints code = words >> (starts & 7);
      return block(code << 28 < 0 ? pick(second, code) : pick(first, code));
    });
  }
}

FB_INLINE bool is_affine(const BlockEntries& entries) {
  return entries.zeros.data || entries.biases.data;
}

inline void dequantize_to_floats(const Format& format, Rows<const uint8_t> codes,
                                 const BlockEntries& entries, int rows, int count,
                                 Rows<int32_t> out) {
  (is_affine(entries) ? dequantize_to_singles<true>
                      : dequantize_to_singles<false>)(format, codes, entries, rows, count, out);
}

#if defined(__AVX512F__)
// Rounds two tables to bfloat16, and puts them end to end. The instruction flushes subnormal
// numbers, so the caller must rule those out. It is in assembly because this file is also built for
// CPUs that lack it.
template <bool kHasInstruction>
FB_INLINE __m512i join_tables(Floats first, Floats second) {
  if constexpr (!kHasInstruction) {
    return __m512i(join_halfwords(numeric::to_bfloat16(first), numeric::to_bfloat16(second)));
  }
  __m512i both;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

template <bool kHasInstruction, bool kIsAffine>
void dequantize_to_pairs(const Format& format, Rows<const uint8_t> codes,
                         const BlockEntries& entries, int rows, int count, Rows<int32_t> out) {
  constexpr int kStep = 2 * kLanes;
  const Halfwords numbers = Halfwords(lane_numbers() * 0x00020002 + 0x00010000);
  const Halfwords starts = numbers * static_cast<int16_t>(format.bits);
  const Ints picks = Ints((starts >> 3) * 0x0101 + 0x0100), halves = Ints(numbers & 16);
  const Floats values = load<Floats>(format.values);
  const auto write = [&](__m512i table, Ints bytes, int32_t* to) FB_LAMBDA {
    const Ints places =
        Ints(_mm512_srlv_epi16(__m512i(pick_bytes(bytes, picks)), __m512i(starts & 7)));
    store(to, _mm512_permutexvar_epi16(__m512i((places & 0x000f000f) | halves), table));
  };
  // The last step of a row may read one entry too many, for values that are not used.
  const auto of_two = [&](const auto& blocks, int step) FB_LAMBDA {
    return join_tables<kHasInstruction>(blocks[2 * step](values), blocks[2 * step + 1](values));
  };
  const auto of_one = [&](const auto& blocks, int index) FB_LAMBDA {
    const Floats table = blocks[index](values);
    return join_tables<kHasInstruction>(table, table);
  };
  if (entries.run < kStep) {
    for_each_step<kStep, kIsAffine>(format, codes, entries, rows, count, kStep, out, of_two, write);
  } else {
    for_each_step<kStep, kIsAffine>(format, codes, entries, rows, count, entries.run, out, of_one,
                                    write);
  }
}

inline void dequantize_to_bfloat16(const Format& format, Rows<const uint8_t> codes,
                                   const BlockEntries& entries, int rows, int count,
                                   Rows<int32_t> out) {
  static constexpr decltype(VectorLoops::dequantize_to_bfloat16) kLoops[2][2] = {
      {dequantize_to_pairs<false, false>, dequantize_to_pairs<false, true>},
      {dequantize_to_pairs<true, false>, dequantize_to_pairs<true, true>}};
  kLoops[__builtin_cpu_supports("avx512bf16") != 0][is_affine(entries)](format, codes, entries,
                                                                        rows, count, out);
}
#endif

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
#endif
