// In the micro-kernel, a tile of 6 rows by up to 4 vectors (2 with 16 registers) stays in registers
// while each word of the rows is broadcast and multiplied by the panel's. The multipliers bound its
// speed.
#pragma once

#include <type_traits>

#include "gemm/cpu/isa/finish_tile.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

inline constexpr int kPanelVectors = kRegisters / 8;

#define FB_FOR_TILE \
  FB_UNROLL for (int r = 0; r < kTileRows; ++r) FB_UNROLL for (int v = 0; v < kVectors; ++v)

// The sum of (row - y)(lane - z) is that of row * lane, less y times the lane's total, less z times
// the total of (row - y).
template <int kVectors>
FB_INLINE void subtract_zero_points(const PanelProduct& product, int row, int segment,
                                    Ints (&tile)[kTileRows][kVectors]) {
  const QuantParams &rows = product.row_params, &lanes = product.lane_params;
  const int64_t of_row = row * rows.pitch + segment, of_lane = segment * lanes.pitch;
  const auto subtract = [&](const int32_t* by_row, int64_t pitch, const int32_t* by_lane)
                            __attribute__((always_inline)) {
                              Ints factors[kVectors];
                              FB_UNROLL
                              for (int v = 0; v < kVectors; ++v)
                                factors[v] = load<Ints>(by_lane + of_lane + v * kLanes);
                              FB_FOR_TILE tile[r][v] -= by_row[of_row + r * pitch] * factors[v];
                            };
  if (rows.zeros && product.row_zeros_are_equal) {
    subtract(rows.zeros, 0, lanes.totals);
  } else if (rows.zeros) {
    subtract(rows.zeros, rows.pitch, lanes.totals);
  }
  if (lanes.zeros && product.lane_zeros_are_equal) {
    const int32_t zero = lanes.zeros[of_lane];
    FB_FOR_TILE tile[r][v] -= rows.totals[of_row + r * rows.pitch] * zero;
  } else if (lanes.zeros) {
    subtract(rows.totals, rows.pitch, lanes.zeros);
  }
}

// This many words come from one cache line of integer codes.
inline constexpr int kWordsPerPrefetch = 64 / kIntegersPerWord;

// Spreads a prefetch over a panel's tiles. For every kWordsPerPrefetch words, a tile fetches one
// cache line from each of kTileRows rows, until it has fetched those rows whole.
class Prefetcher {
 public:
  FB_INLINE Prefetcher(const PrefetchRange& upcoming, const PanelProduct& product)
      : tile_(upcoming.rows.data),
        pitch_(upcoming.rows.pitch),
        tile_step_(ceil_div(upcoming.row_count * kTileRows, product.row_count) * pitch_),
        words_(ceil_div(upcoming.bytes, kIntegersPerWord)) {}

  FB_INLINE void operator()(int word) const {
    if (word >= words_) return;
    const uint8_t* at = tile_ + word * kIntegersPerWord;
    FB_UNROLL
    for (int r = 0; r < kTileRows; ++r, at += pitch_) {
      // Without this, the compiler keeps each row's address in a register of its own.
      asm("" : "+r"(at));
      __builtin_prefetch(at, 0, 2);
    }
  }

  FB_INLINE void next_tile() { tile_ += tile_step_; }

 private:
  const uint8_t* tile_;
  int64_t pitch_, tile_step_;
  int words_;
};

// Moves `rows` and `panel` past the words that it takes.
template <Arithmetic kArithmetic, bool kRowsAreSigned, int kWords, int kVectors, class Vector>
FB_INLINE void add_products(const uint8_t* (&rows)[2], int64_t pitch, Rows<const int32_t>& panel,
                            Vector (&tile)[kTileRows][kVectors]) {
  FB_UNROLL
  for (int word = 0; word < kWords; ++word) {
    // Two addresses and the pitch reach all six rows. The compiler would keep one for each word.
    asm("" : "+r"(rows[0]), "+r"(rows[1]));
    if (!__builtin_constant_p(pitch)) asm volatile("" : "+r"(pitch));
    Vector lanes[kVectors];
    FB_UNROLL
    for (int v = 0; v < kVectors; ++v) lanes[v] = load<Vector>(panel.data + v * kLanes);
    panel.data += panel.pitch;
    FB_FOR_TILE {
      const Vector row = Vector(Ints{} + load<int32_t>(rows[r / 3] + r % 3 * pitch + 4 * word));
      if constexpr (kArithmetic == Arithmetic::kHalfwords) {
        tile[r][v] = add_halfword_products(tile[r][v], row, lanes[v]);
      } else {
        tile[r][v] = multiply_add<kRowsAreSigned>(tile[r][v], row, lanes[v]);
      }
    }
  }
  rows[0] += 4 * kWords, rows[1] += 4 * kWords;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
#define FB_HAS_FULL_TILES
// This multiplies a full tile of 16-bit integers, which convolutions with a short K enter every 300
// cycles. It is in assembly because it fills the registers, and because issuing both multiplies of
// a row before either add is 5% faster on Zen 3.
// clang-format off
#define FB_ROW(r, word, left, right)                                  \
  "vpbroadcastd " #r "*%c[pitch]+4*" #word "(%[rows]), %%ymm14\n"     \
  "vpmaddwd %%ymm12, %%ymm14, %%ymm15\n"                              \
  "vpmaddwd %%ymm13, %%ymm14, %%ymm14\n"                              \
  "vpaddd %%ymm15, %" #left ", %" #left "\n"                          \
  "vpaddd %%ymm14, %" #right ", %" #right "\n"
#define FB_WORD(word)                                                 \
  "vmovdqu 64*" #word "(%[panel]), %%ymm12\n"                         \
  "vmovdqu 64*" #word "+32(%[panel]), %%ymm13\n"                      \
  FB_ROW(0, word, 0, 1) FB_ROW(1, word, 2, 3) FB_ROW(2, word, 4, 5)   \
  FB_ROW(3, word, 6, 7) FB_ROW(4, word, 8, 9) FB_ROW(5, word, 10, 11)
#define FB_ADD_WORDS(text)                                                                   \
  asm(text : "+x"(tile[0][0]), "+x"(tile[0][1]), "+x"(tile[1][0]), "+x"(tile[1][1]),         \
             "+x"(tile[2][0]), "+x"(tile[2][1]), "+x"(tile[3][0]), "+x"(tile[3][1]),         \
             "+x"(tile[4][0]), "+x"(tile[4][1]), "+x"(tile[5][0]), "+x"(tile[5][1])          \
           : [rows] "r"(rows), [panel] "r"(panel), [pitch] "i"(4 * kRowPitch)                \
           : "xmm12", "xmm13", "xmm14", "xmm15", "memory")
// clang-format on

inline void multiply_full_tiles(const PanelProduct& shared) {
  constexpr int kVectors = 2, kAtOnce = 4;
  const int row_count = shared.row_count, words = shared.words;
  const int64_t pitch = shared.sums.pitch;
  const bool accumulate = shared.accumulate;
  const int32_t *const first_row = shared.rows.data, *const first_word = shared.panel.data;
  int32_t* sums = shared.sums.data;
  Prefetcher one(shared.upcoming[0], shared), other(shared.upcoming[1], shared);
  for (int row = 0; row < row_count; row += kTileRows, one.next_tile(), other.next_tile()) {
    Ints tile[kTileRows][kVectors] = {};
    if (accumulate) FB_FOR_TILE tile[r][v] = load<Ints>(sums + r * pitch + v * kLanes);
    const int32_t *rows = first_row + row * kRowPitch, *panel = first_word;
    int word = 0;
    for (; word + kAtOnce <= words;
         word += kAtOnce, rows += kAtOnce, panel += kAtOnce * 2 * kLanes) {
      if (word % kWordsPerPrefetch == 0) one(word), other(word);
      FB_ADD_WORDS(FB_WORD(0) FB_WORD(1) FB_WORD(2) FB_WORD(3));
    }
    for (; word < words; ++word, ++rows, panel += 2 * kLanes) FB_ADD_WORDS(FB_WORD(0));
    FB_UNROLL
    for (int r = 0; r < kTileRows; ++r, sums += pitch) {
      asm("" : "+r"(sums));  // Without this, the compiler keeps each row's address on the stack.
      store(sums, tile[r][0]);
      store(sums + kLanes, tile[r][1]);
    }
  }
}

#undef FB_ADD_WORDS
#undef FB_WORD
#undef FB_ROW
#endif

template <Arithmetic kArithmetic, class Vector, int kVectors, bool kRowsAreSigned = false,
          class Finisher = TileFinisher>
void multiply_tiles(const PanelProduct& product, const Finisher* finisher = nullptr) {
  constexpr bool kIsScaled = kArithmetic == Arithmetic::kScaled;
  constexpr bool kHasCodes = kIsScaled || kArithmetic == Arithmetic::kInteger;
  if constexpr (kSigns == Signs::kOpposite && kHasCodes && !kRowsAreSigned) {
    if (product.rows_are_signed)
      return multiply_tiles<kArithmetic, Vector, kVectors, true>(product, finisher);
  }
  const int words = product.words, segment_words = kIsScaled ? product.segment_words : words;
  // The count of instructions, the loop's own included, bounds AVX2's integer tile, and any tile
  // whose core runs a second thread.
  constexpr bool kIsWideVnni = kLanes == 16 && kVectors > 2 && kIntegersPerWord == 4;
  constexpr int kUnroll = kLanes < 8                                           ? 1
                          : kIsWideVnni && kArithmetic == Arithmetic::kInteger ? kWordsPerPrefetch
                                                                               : 4;
  Prefetcher one(product.upcoming[0], product), other(product.upcoming[1], product);
  for (int row = 0; row < product.row_count; row += kTileRows, one.next_tile(), other.next_tile()) {
    // Widened integers are always a copy.
    constexpr bool kIsCopy = kHasCodes ? kIntegersPerWord == 2 : kArithmetic != Arithmetic::kFloat;
    const int64_t row_pitch = 4 * (kIsCopy ? kRowPitch : product.rows.pitch);
    const auto* first_row = reinterpret_cast<const uint8_t*>(product.rows[row]);
    const uint8_t* rows[2] = {first_row, first_row + 3 * row_pitch};
    Rows<const int32_t> panel = product.panel;
    if (kArithmetic != Arithmetic::kFloat) panel.pitch = kVectors * kLanes;
    const auto for_each_sum = [&](auto visit) __attribute__((always_inline)) {
      const int64_t pitch = product.sums.pitch;
      int32_t* sums = product.sums[row];
      FB_UNROLL
      for (int r = 0; r < kTileRows; ++r, sums += pitch) {
        // Without this, the compiler keeps each sum's address on the stack.
        asm volatile("" : "+r"(sums));
        FB_UNROLL
        for (int v = 0; v < kVectors; ++v) visit(r, v, sums + v * kLanes);
      }
    };
    int first = 0, segment = 0;
    do {
      const int end = lesser(first + segment_words, words);
      Vector tile[kTileRows][kVectors];
      if (!kIsScaled && product.accumulate) {
        for_each_sum([&](int r, int v, int32_t* sum)
                         __attribute__((always_inline)) { tile[r][v] = load<Vector>(sum); });
      } else {
        FB_FOR_TILE tile[r][v] = Vector{};
      }
      if constexpr (kHasCodes) subtract_zero_points(product, row, segment, tile);
      int word = first;
      for (; word + kUnroll <= end; word += kUnroll) {
        if (kUnroll == kWordsPerPrefetch || word % kWordsPerPrefetch < kUnroll)
          one(word), other(word);
        add_products<kArithmetic, kRowsAreSigned, kUnroll>(rows, row_pitch, panel, tile);
      }
      if (kUnroll > 1 && word < end) {
        one(word), other(word);
        for (; word < end; ++word)
          add_products<kArithmetic, kRowsAreSigned, 1>(rows, row_pitch, panel, tile);
      }
      if constexpr (kArithmetic == Arithmetic::kInteger && kVectors == Finisher::kVectors) {
        if (finisher) {
          (*finisher)(row, tile);
          break;
        }
      }
      if constexpr (kIsScaled) {
        const QuantParams &by_row = product.row_params, &by_lane = product.lane_params;
        const float* row_scales = by_row.scales + row * by_row.pitch + segment;
        const float* lane_scales = by_lane.scales + segment * by_lane.pitch;
        const int64_t pitch = by_row.pitch;
        for_each_sum([&](int r, int v, int32_t* sum) __attribute__((always_inline)) {
          const Floats scale = row_scales[r * pitch] * load<Floats>(lane_scales + v * kLanes);
          store(sum, multiply_add(load<Floats>(sum), to_floats(tile[r][v]), scale));
        });
      } else {
        for_each_sum([&](int r, int v, int32_t* sum)
                         __attribute__((always_inline)) { store(sum, tile[r][v]); });
      }
      first = end, ++segment;
    } while (kIsScaled && first < words);
  }
}

#if defined(__AVX512F__)
// A panel of one vector needs a load for each multiply, and has too few sums to hide their latency.
// So four words of a row are broadcast at once, and four neighbouring lanes share each sum.
template <bool kRowsAreSigned>
void multiply_in_fours(const PanelProduct& product) {
  constexpr int kVectors = 4;
  const int words = product.words;
  Ints zipped[kChunkWords];
  for (int word = 0; word < words; word += kVectors) {
    Ints four[kVectors];
    __builtin_memcpy(four, product.panel[word], sizeof four);
    zip_all(four);
    __builtin_memcpy(zipped + word, four, sizeof four);
  }
  const auto add_neighbours = [](Ints a, Ints b) FB_LAMBDA {
    return numeric::every_other<0>(a, b) + numeric::every_other<1>(a, b);
  };
  Prefetcher one(product.upcoming[0], product), other(product.upcoming[1], product);
  for (int row = 0; row < product.row_count; row += kTileRows, one.next_tile(), other.next_tile()) {
    const Rows<const int32_t> rows = product.rows.from(row);
    Ints tile[kTileRows][kVectors] = {};
    for (int word = 0; word < words; word += kVectors) {
      if (word % kWordsPerPrefetch == 0) one(word), other(word);
      FB_FOR_TILE {
        const Ints four = repeat_bytes(reinterpret_cast<const uint8_t*>(rows[r] + word));
        tile[r][v] = multiply_add<kRowsAreSigned>(tile[r][v], four, zipped[word + v]);
      }
    }
    Ints sums[kTileRows][1];
    FB_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      sums[r][0] = add_neighbours(add_neighbours(tile[r][0], tile[r][1]),
                                  add_neighbours(tile[r][2], tile[r][3]));
      if (product.accumulate) sums[r][0] += load<Ints>(product.sums[row + r]);
    }
    subtract_zero_points(product, row, 0, sums);
    FB_UNROLL
    for (int r = 0; r < kTileRows; ++r) store(product.sums[row + r], sums[r][0]);
  }
}
#endif

#undef FB_FOR_TILE

template <int kVectors = kPanelVectors>
void multiply_floats(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.lanes < kVectors * kLanes) return multiply_floats<kVectors - 1>(product);
  }
  multiply_tiles<Arithmetic::kFloat, Floats, kVectors>(product);
}

template <int kVectors = 8>
void multiply_row(const PanelProduct& shared) {
  PanelProduct product = shared;
  for (; product.lanes >= kVectors * kLanes; product.lanes -= kVectors * kLanes) {
    Floats sums[kVectors] = {};
    FB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (product.accumulate) sums[v] = load<Floats>(product.sums.data + v * kLanes);
    }
    for (int word = 0; word < product.words; ++word) {
      const Floats x = Floats(Ints{} + product.rows.data[word]);
      FB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = multiply_add(sums[v], x, load<Floats>(product.panel[word] + v * kLanes));
      }
    }
    FB_UNROLL
    for (int v = 0; v < kVectors; ++v) store(product.sums.data + v * kLanes, sums[v]);
    product.panel.data += kVectors * kLanes, product.sums.data += kVectors * kLanes;
  }
  if constexpr (kVectors > 1) multiply_row<1>(product);
}

template <int kVectors = kPanelVectors>
void multiply_integers(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.lanes < kVectors * kLanes) return multiply_integers<kVectors - 1>(product);
  }
  if (product.arithmetic == Arithmetic::kScaled) {
    for (int row = 0; !product.accumulate && row < product.row_count; ++row) {
      __builtin_memset(product.sums[row], 0, kVectors * kVectorBytes);
    }
    return multiply_tiles<Arithmetic::kScaled, Ints, kVectors>(product);
  }
  if constexpr (kIntegersPerWord == 4) {
    if (product.arithmetic == Arithmetic::kHalfwords) {
      return multiply_tiles<Arithmetic::kHalfwords, Ints, kVectors>(product);
    }
  }
#if defined(__AVX512F__)
  if constexpr (kVectors == 1) {
    if (product.words % 4 == 0 && product.words >= 32) {
      return (product.rows_are_signed ? multiply_in_fours<true>
                                      : multiply_in_fours<false>)(product);
    }
  }
#elif defined(FB_HAS_FULL_TILES)
  if constexpr (kIntegersPerWord == 2 && kVectors == 2) {
    if (!product.row_params.zeros && !product.lane_params.zeros)
      return multiply_full_tiles(product);
  }
#endif
  multiply_tiles<Arithmetic::kInteger, Ints, kVectors>(product);
}

template <int kVectors = kPanelVectors>
bool multiply_and_finish([[maybe_unused]] const PanelProduct& product,
                         [[maybe_unused]] const Problem& problem,
                         [[maybe_unused]] const Results& results) {
#if defined(__AVX512F__)
  TileFinisher finisher;
  if (product.arithmetic == Arithmetic::kInteger && finisher.prepare(problem, results)) {
    multiply_tiles<Arithmetic::kInteger, Ints, kVectors>(product, &finisher);
    return true;
  }
#endif
  return false;
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
