// These loops dequantize codes of up to 4 bits in one pass. Each block's zero point, scale and bias
// are applied to the table of values, which fits one register of AVX-512, and not to each element.
#pragma once

#include "gemm/cpu/isa/narrow.h"

#if defined(__AVX512F__)
namespace fewbits::gemm::cpu::FEWBITS_ISA {

// Returns the tables of one row's blocks, with the roundings of Source::floats.
class BlockTables {
 public:
  FB_INLINE BlockTables(const Format& format, const BlockEntries& entries, int row)
      : values_(load<Floats>(format.values)),
        scales_(entries.scales[row]),
        zeros_(entries.zeros.data ? entries.zeros[row] : nullptr),
        biases_(entries.biases.data ? entries.biases[row] : nullptr) {}

  FB_INLINE Floats operator[](int block) const {
    const Floats scaled = (zeros_ ? values_ - zeros_[block] : values_) * scales_[block];
    return biases_ ? scaled + biases_[block] : scaled;
  }

 private:
  Floats values_;
  const float *scales_, *zeros_, *biases_;
};

// Repeats the next 16 bytes of a row through a vector, and reads nothing from `end` on.
FB_INLINE Ints next_bytes(const uint8_t* from, const uint8_t* end) {
  if (__builtin_expect(end - from >= 16, 1)) return repeat_bytes(from);
  return pick(load_up_to(from, end - from), lane_numbers() & 3);
}

inline void dequantize_to_floats(const Format& format, Rows<const uint8_t> codes,
                                 const BlockEntries& entries, int rows, int count,
                                 Rows<int32_t> out) {
  const int bits = format.bits, run = lesser(entries.run, count);
  const Ints starts = lane_numbers() * bits, picks = (starts >> 3) * 0x01010101 + 0x0100;
  for (int row = 0; row < rows; ++row) {
    const BlockTables tables(format, entries, row);
    const uint8_t *from = codes[row], *end = from + ceil_div(count * bits, 8);
    int32_t* to = out[row];
    for (int j = 0, block = 0; j < count; ++block) {
      const Floats table = tables[block];
      for (const int last = lesser(j + run, count); j < last; j += kLanes, from += 2 * bits) {
        store(to + j, pick(table, pick_bytes(next_bytes(from, end), picks) >> (starts & 7)));
      }
    }
  }
}

// Rounds two tables to bfloat16, and puts them end to end. The instruction flushes subnormal numbers,
// which moderate ones do not reach. It is in assembly because this file is also built for CPUs that
// lack it.
template <bool kHasInstruction>
FB_INLINE __m512i join_tables(Floats first, Floats second) {
  if constexpr (!kHasInstruction) {
    return __m512i(join_halfwords(numeric::to_bfloat16(first), numeric::to_bfloat16(second)));
  }
  __m512i both;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

template <bool kHasInstruction>
void dequantize_to_pairs(const Format& format, Rows<const uint8_t> codes,
                         const BlockEntries& entries, int rows, int count, Rows<int32_t> out) {
  constexpr int kStep = 2 * kLanes;
  const int bits = format.bits, run = greater(lesser(entries.run, count), kStep);
  const int last_block = (count - 1) / entries.run, blocks_in_step = entries.run < kStep ? 2 : 1;
  const Halfwords numbers = Halfwords(lane_numbers() * 0x00020002 + 0x00010000);
  const Halfwords starts = numbers * static_cast<int16_t>(bits);
  const Ints picks = Ints((starts >> 3) * 0x0101 + 0x0100), halves = Ints(numbers & 16);
  for (int row = 0; row < rows; ++row) {
    const BlockTables tables(format, entries, row);
    const uint8_t *from = codes[row], *end = from + ceil_div(count * bits, 8);
    int32_t* to = out[row];
    for (int j = 0, block = 0; j < count; block += blocks_in_step) {
      const Floats first = tables[block];
      const __m512i table = join_tables<kHasInstruction>(
          first, blocks_in_step == 2 ? tables[lesser(block + 1, last_block)] : first);
      for (const int last = lesser(j + run, count); j < last; j += kStep) {
        const Ints pairs = pick_bytes(next_bytes(from, end), picks);
        const Ints places = Ints(_mm512_srlv_epi16(__m512i(pairs), __m512i(starts & 7)));
        store(to, _mm512_permutexvar_epi16(__m512i((places & 0x000f000f) | halves), table));
        from += 4 * bits, to += kLanes;
      }
    }
  }
}

inline void dequantize_to_bfloat16(const Format& format, Rows<const uint8_t> codes,
                                   const BlockEntries& entries, int rows, int count,
                                   Rows<int32_t> out) {
  (__builtin_cpu_supports("avx512bf16") ? dequantize_to_pairs<true> : dequantize_to_pairs<false>)(
      format, codes, entries, rows, count, out);
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
#endif
