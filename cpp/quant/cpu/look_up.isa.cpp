// Replaces 8-bit codes by their entries in a table. Each loop returns how many codes it took.
#include "quant/cpu/batch.h"
#include "quant/cpu/prefetch.h"
#include "quant/cpu/recode.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

#if defined(__AVX512F__)
int64_t look_up_vectors(const uint8_t* table, const uint8_t* codes, int64_t count,
                        uint8_t* results) {
  int64_t i = 0;
  // Four registers hold the table as pairs of entries, since only words can be permuted so widely.
  typedef uint16_t Pairs __attribute__((vector_size(64)));
  __m512i parts[4];
  for (int i = 0; i < 4; ++i) parts[i] = load<__m512i>(table + 64 * i);
  const auto entries_of = [&](Pairs x) FB_LAMBDA {
    const Pairs low = Pairs(_mm512_permutex2var_epi16(parts[0], __m512i(x >> 1), parts[1]));
    const Pairs high = Pairs(_mm512_permutex2var_epi16(parts[2], __m512i(x >> 1), parts[3]));
    return ((x & 0x80) != 0 ? high : low) >> (x << 3 & 8);
  };
  for (; i + 64 <= count; i += 64) {
    prefetch_past(codes, i + kAhead);
    prefetch_past(results, i + kAhead);
    const Pairs x = load<Pairs>(codes + i);
    store(results + i, (entries_of(x) & 0xff) | entries_of(x >> 8) << 8);
  }
  return i;
}
#elif defined(__AVX2__)
// Takes a table that only clamps, as that of a ReLU does. A flip of 0x80 orders signed codes.
int64_t clamp_vectors(const uint8_t* table, uint8_t flip, const uint8_t* codes, int64_t count,
                      uint8_t* results) {
  const uint8_t lowest = table[flip] ^ flip, highest = table[0xff ^ flip] ^ flip;
  bool differs = false;
  for (int i = 0; i < 256; ++i)
    differs |= table[i] != (lesser(greater<uint8_t>(i ^ flip, lowest), highest) ^ flip);
  if (differs) return 0;
  const __m256i flips = _mm256_set1_epi8(flip), low = _mm256_set1_epi8(lowest),
                high = _mm256_set1_epi8(highest);
  int64_t i = 0;
  for (; i + 64 <= count; i += 64) {
    prefetch_past(codes, i + kAhead);
    prefetch_past(results, i + kAhead);
    for (int64_t at : {i, i + 32}) {
      const __m256i x = load<__m256i>(codes + at) ^ flips;
      store(results + at, _mm256_min_epu8(_mm256_max_epu8(x, low), high) ^ flips);
    }
  }
  return i;
}

// A shuffle reads a row of 16 entries, or gives 0 for a negative index. So the entry for an index
// from 0 to 127 is the XOR of its own row's difference from the row before, and all earlier ones.
class RowDifferences {
 public:
  static constexpr int kVectors = 4;

  template <class Entry>
  explicit RowDifferences(Entry entry) {
    for (int first = 0; first < 128; first += 16) {
      uint8_t row[16];
      for (int i = 0; i < 16; ++i) row[i] = entry(first + i) ^ (first ? entry(first + i - 16) : 0);
      const __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(row));
      if (!_mm256_testz_si256(both, both)) rows_[count_++] = {both, _mm256_set1_epi8(first)};
    }
  }

  FB_INLINE void add_to(__m256i (&sums)[kVectors], const __m256i (&indices)[kVectors]) const {
    for (const Row* row = rows_; row < rows_ + count_; ++row) {
      FB_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[v] ^= _mm256_shuffle_epi8(row->entries, _mm256_subs_epi8(indices[v], row->first));
    }
  }

 private:
  struct Row {
    __m256i entries, first;
  } rows_[8];
  int count_ = 0;
};

int64_t look_up_vectors(const uint8_t* table, const uint8_t* codes, int64_t count,
                        uint8_t* results) {
  for (uint8_t flip : {0, 0x80}) {
    if (const int64_t done = clamp_vectors(table, flip, codes, count, results)) return done;
  }
  // A float's negative codes mostly differ only by their sign, and then need few rows.
  const RowDifferences lower([&](int i) { return table[i]; });
  const RowDifferences upper([&](int i) { return table[i] ^ table[128 + i]; });
  constexpr int kVectors = RowDifferences::kVectors;
  int64_t i = 0;
  for (; i + 32 * kVectors <= count; i += 32 * kVectors) {
    __m256i indices[kVectors], sums[kVectors] = {};
    FB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      prefetch_past(v % 2 ? results : codes, i + v / 2 * 64 + kAhead);
      indices[v] = load<__m256i>(codes + i + 32 * v) ^ _mm256_set1_epi8(-128);
    }
    upper.add_to(sums, indices);
    FB_UNROLL
    for (__m256i& each : indices) each &= _mm256_set1_epi8(127);
    lower.add_to(sums, indices);
    FB_UNROLL
    for (int v = 0; v < kVectors; ++v) store(results + i + 32 * v, sums[v]);
  }
  return i;
}
#else
int64_t look_up_vectors(const uint8_t*, const uint8_t*, int64_t, uint8_t*) { return 0; }
#endif

void look_up(const uint8_t* table, const uint8_t* codes, int64_t count, uint8_t* results) {
  for (int64_t i = look_up_vectors(table, codes, count, results); i < count; ++i)
    results[i] = table[codes[i]];
}

}  // namespace

const TableLoops kTableLoops{look_up, kLanes >= 8};

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
