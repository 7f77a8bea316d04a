// These are AMX's instructions, and a plain model of them for CPUs that lack it. Each of the eight
// tile registers has kTileSide rows of kTileSide words.
#pragma once

#include "gemm/cpu/isa/words.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// Says what a word holds. The first sign is that of the rows, and the second that of the panel.
enum class TileProduct {
  kBfloat16,
  kUnsignedUnsigned,
  kUnsignedSigned,
  kSignedUnsigned,
  kSignedSigned
};

#if !defined(FEWBITS_AMX_MODEL)

inline void configure_tiles() {
  struct alignas(64) Configuration {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Configuration kWhole = {
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" ::"m"(kWhole));
}

inline void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
FB_INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

// A tile that streams past should not push others out of L1.
template <int kTile, bool kStreams = false>
FB_INLINE void load_tile(Rows<const int32_t> from) {
#define FB_LOAD(name)                                                                      \
  asm volatile(name " (%0,%1), %%tmm%c2" ::"r"(from.data), "r"(4 * from.pitch), "i"(kTile) \
               : "memory")
  if constexpr (kStreams) FB_LOAD("tileloaddt1");
  if constexpr (!kStreams) FB_LOAD("tileloadd");
#undef FB_LOAD
}

template <int kTile>
FB_INLINE void store_tile(Rows<int32_t> to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to.data), "r"(4 * to.pitch), "i"(kTile)
               : "memory");
}

template <TileProduct kProduct, int kSums, int kRows, int kPanel>
FB_INLINE void add_tile_product() {
#define FB_ADD(name) \
  asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kRows), "i"(kPanel))
  if constexpr (kProduct == TileProduct::kBfloat16) FB_ADD("tdpbf16ps");
  if constexpr (kProduct == TileProduct::kUnsignedUnsigned) FB_ADD("tdpbuud");
  if constexpr (kProduct == TileProduct::kUnsignedSigned) FB_ADD("tdpbusd");
  if constexpr (kProduct == TileProduct::kSignedUnsigned) FB_ADD("tdpbsud");
  if constexpr (kProduct == TileProduct::kSignedSigned) FB_ADD("tdpbssd");
#undef FB_ADD
}

#else

struct ModelTiles {
  bool is_configured;
  int32_t words[8][kTileSide][kTileSide];
};
inline thread_local ModelTiles model_tiles;

inline void configure_tiles() { model_tiles = {true, {}}; }
inline void release_tiles() { model_tiles.is_configured = false; }

// As on the chip, using a tile that is not configured is an illegal instruction.
FB_INLINE Rows<int32_t> model_tile(int tile) {
  if (!model_tiles.is_configured) __builtin_trap();
  return {model_tiles.words[tile][0], kTileSide};
}

inline void copy_tile(Rows<const int32_t> from, Rows<int32_t> to) {
  for (int row = 0; row < kTileSide; ++row) __builtin_memcpy(to[row], from[row], 4 * kTileSide);
}

template <int kTile>
FB_INLINE void clear_tile() {
  __builtin_memset(model_tile(kTile).data, 0, 4 * kTileSide * kTileSide);
}

template <int kTile, bool = false>
FB_INLINE void load_tile(Rows<const int32_t> from) {
  copy_tile(from, model_tile(kTile));
}

template <int kTile>
FB_INLINE void store_tile(Rows<int32_t> to) {
  copy_tile(model_tile(kTile), to);
}

// The chip flushes subnormal inputs and results.
FB_INLINE Floats flushed(Ints bits) { return Floats(bits & ((bits & 0x7f800000) != 0)); }

template <TileProduct kProduct>
FB_INLINE Ints add_word_products(Ints sums, Ints row, Ints panel) {
  if constexpr (kProduct == TileProduct::kBfloat16) {
    sums = Ints(multiply_add(flushed(sums), flushed(row << 16), flushed(panel << 16)));
    sums = Ints(multiply_add(flushed(sums), flushed(row & ~0xffff), flushed(panel & ~0xffff)));
    return Ints(flushed(sums));
  }
  constexpr bool kSignedRow = kProduct >= TileProduct::kSignedUnsigned;
  constexpr bool kSignedPanel =
      kProduct == TileProduct::kUnsignedSigned || kProduct == TileProduct::kSignedSigned;
  const auto odd_bytes = [](Ints words, bool is_signed) FB_LAMBDA {
    return is_signed ? Ints(Halfwords(words) >> 8) : words >> 8 & 0x00ff00ff;
  };
  sums = add_halfword_products(sums, odd_bytes(row, kSignedRow), odd_bytes(panel, kSignedPanel));
  return add_halfword_products(sums, odd_bytes(row << 8, kSignedRow),
                               odd_bytes(panel << 8, kSignedPanel));
}

template <TileProduct kProduct>
void add_model_product(Rows<int32_t> sums, Rows<const int32_t> rows, Rows<const int32_t> panel) {
  for (int word = 0; word < kTileSide; ++word) {
    for (int row = 0; row < kTileSide; ++row) {
      for (int lane = 0; lane < kTileSide; lane += kLanes) {
        store(sums[row] + lane,
              add_word_products<kProduct>(load<Ints>(sums[row] + lane), Ints{} + rows[row][word],
                                          load<Ints>(panel[word] + lane)));
      }
    }
  }
}

template <TileProduct kProduct, int kSums, int kRows, int kPanel>
FB_INLINE void add_tile_product() {
  add_model_product<kProduct>(model_tile(kSums), model_tile(kRows), model_tile(kPanel));
}

#endif

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
