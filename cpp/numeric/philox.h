// This is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). One call gives 16 random bits to
// each of eight elements. Element i takes word i / 2, and its low half if i is even. The counter's
// third word says whether these are an element's first or second 16 bits.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::numeric {

enum class Draw : uint32_t { kFirst, kSecond };

// Word is uint32_t, or a vector of 64-bit lanes whose upper halves are ignored.
template <class Word>
struct PhiloxWords {
  static FB_INLINE void multiply(Word word, uint32_t factor, Word& high, Word& low) {
#ifdef __CUDACC__
    // From the 64-bit form, the compiler adds a zero to each high word.
    asm("{.reg .b64 p; mul.wide.u32 p, %2, %3; mov.b64 {%0, %1}, p;}"
        : "=r"(low), "=r"(high)
        : "r"(word), "r"(factor));
#else
    const uint64_t product = static_cast<uint64_t>(word) * factor;
    high = static_cast<Word>(product >> 32);
    low = static_cast<Word>(product);
#endif
  }
};

template <class Word>
FB_INLINE void philox(uint64_t key, Word counter_low, Word counter_high, Word (&words)[4],
                      Draw draw = Draw::kFirst) {
  words[0] = counter_low;
  words[1] = counter_high;
  words[2] = Word{} + static_cast<uint32_t>(draw);
  words[3] = Word{};
  uint32_t key_low = static_cast<uint32_t>(key), key_high = static_cast<uint32_t>(key >> 32);
  FB_UNROLL
  for (int round = 0; round < 10; ++round) {
    Word high_of_0, low_of_0, high_of_2, low_of_2;
    PhiloxWords<Word>::multiply(words[0], 0xD2511F53u, high_of_0, low_of_0);
    PhiloxWords<Word>::multiply(words[2], 0xCD9E8D57u, high_of_2, low_of_2);
    words[0] = high_of_2 ^ words[1] ^ key_low;
    words[1] = low_of_2;
    words[2] = high_of_0 ^ words[3] ^ key_high;
    words[3] = low_of_0;
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
}

FB_INLINE void philox(uint64_t key, uint64_t counter, uint32_t (&words)[4],
                      Draw draw = Draw::kFirst) {
  philox(key, static_cast<uint32_t>(counter), static_cast<uint32_t>(counter >> 32), words, draw);
}

// Takes the lowest 16 bits. The others move down, since a GPU cannot index registers.
FB_INLINE uint32_t take_half(uint32_t (&words)[4]) {
  const uint32_t half = words[0] & 0xffff;
  FB_UNROLL
  for (int i = 0; i < 4; ++i) words[i] = words[i] >> 16 | words[(i + 1) % 4] << 16;
  return half;
}

// Returns the 16 bits of the one element at `position`.
FB_INLINE uint32_t random_half(uint64_t key, uint64_t position, Draw draw) {
  uint32_t words[4];
  philox(key, position / 8, words, draw);
  const uint32_t low = position & 2 ? words[1] : words[0],
                 high = position & 2 ? words[3] : words[2];
  return (position & 4 ? high : low) >> 16 * (position & 1) & 0xffff;
}

}  // namespace fewbits::numeric
