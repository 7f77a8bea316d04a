// Converts bfloat16 to MXFP8 in one pass, which keeps memory busy throughout. A block is one
// vector, and since its scale is a power of two, 16-bit integers can do the rounding. That takes
// half the instructions of fast_path.h, which goes through float32. Only stages.isa.cpp includes
// this.
#pragma once

#include "quant/cpu/measure.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

#if defined(__AVX512F__)

class MicroscaledEncoder {
 public:
  FB_INLINE explicit MicroscaledEncoder(const Codec& codec)
      : top_(_mm512_set1_epi16(static_cast<int16_t>((bits_of(float(codec.highest)) >> 16) -
                                                    ((126 + codec.min_exponent) << 7)))),
        lift_(_mm512_set1_epi16(static_cast<int16_t>(2 << codec.mantissa))) {}

  // `base` is the bfloat16 that becomes half the smallest normal number, in both halves of a word.
  // A code comes out in the low byte of each 16 bits.
  FB_INLINE __m512i operator()(Shorts x, int32_t base) const {
    const Shorts excess = (x & 0x7fff) - Shorts(Ints{} + base);
    // A normal result has its exponent field above the mantissa. A subnormal one has the hidden bit
    // there, and moves down a place for each binade that it lacks.
    const __m512i digits = _mm512_max_epi16(__m512i(excess), __m512i((x & 0x7f) | 0x80));
    const __m512i lacking = _mm512_srli_epi16(__m512i(Shorts(digits) - excess), 7);
    const __m512i steps =  // in 256ths
        _mm512_srlv_epi16(_mm512_mullo_epi16(_mm512_min_epi16(digits, top_), lift_), lacking);
    const __mmask32 is_odd = _mm512_test_epi16_mask(steps, _mm512_set1_epi16(0x100));
    const __m512i nearest = _mm512_mask_add_epi16(__m512i(Shorts(steps) + 0x7f), is_odd, steps,
                                                  _mm512_set1_epi16(0x80));
    return _mm512_srli_epi16(__m512i(Shorts(nearest) | (x & int16_t(0x8000))), 8);
  }

 private:
  __m512i top_, lift_;
};

static int quantize_microscaled(const Scaling& shared, const Codec& element, const void* input,
                                int blocks, Lookahead lookahead, Codes to, uint8_t* scale_codes) {
  if (!minifloat::is_common(element) || element.rounding != Rounding::kNearestEven ||
      element.max_exponent <= element.min_exponent) {
    return 0;
  }
  const Scaling scaling = shared;
  const Codec codec = element;
  const MicroscaledEncoder encode(codec);
  const auto* x = static_cast<const uint16_t*>(input);
  const bool past_cache = bypasses_cache(to);

  // Chooses the scales of kLanes blocks. It refuses NaN, and scales under which a subnormal
  // bfloat16 would count.
  const auto choose = [&](size_t block, Ints& bases) FB_LAMBDA {
    using Fold = Folding<Side::kMagnitude, Shorts>;
    const auto* first = reinterpret_cast<const char*>(x + block * kMicroBlock);
    const Ints keys =
        Fold::word_keys(FloatType::kBfloat16, Fold::fold_runs<kLanes, 1>(first, kMicroBlock));
    const Range<Floats> range{Floats{}, Floats(keys)};
    const Floats scale = derive_scale(scaling, codec, range, splat<Floats>(1));
    const Ints codes = scale_code(scaling, scale), field = codes + (codec.min_exponent - 1);
    const Ints least = Ints{} + (codec.mantissa + 1);
    store(scale_codes + block, to_bytes(codes));
    bases = greater(field, least) * 0x00800080;
    const Ints is_refused = (codes == 255) | (field > 254) | ((field < least) & (keys != 0));
    return _mm512_movepi32_mask(__m512i(is_refused)) == 0;
  };

  // The next scales are chosen first, so that their long chain overlaps the encoding.
  Ints bases[2];
  int done = 0;
  for (bool has_scales = blocks >= kLanes && choose(0, bases[0]); has_scales; done += kLanes) {
    const int turn = done / kLanes % 2;
    has_scales = done + 2 * kLanes <= blocks && choose(done + kLanes, bases[1 - turn]);
    // Each batch of two blocks fetches from its own stream.
    static_assert(kLanes * kMicroBlock == kStreams * kBatch);
    int64_t ahead = lookahead.first + int64_t{done} * kMicroBlock / kStreams;
    const uint16_t* from = x + int64_t{done} * kMicroBlock;
    uint8_t* line = static_cast<uint8_t*>(to.data) + int64_t{done} * kMicroBlock;
    FB_UNROLL
    for (int block = 0; block < kLanes; block += 2, from += kBatch, line += kBatch) {
      prefetch_batch<2>(x, ahead);
      ahead += lookahead.apart;
      const auto base = [&](int at) FB_LAMBDA {
        return load<int32_t>(reinterpret_cast<const char*>(bases + turn) + 4 * at);
      };
      const Longs packed =
          Longs(_mm512_packus_epi16(encode(load<Shorts>(from), base(block)),
                                    encode(load<Shorts>(from + kMicroBlock), base(block + 1))));
      const Longs codes = shuffle<0, 2, 4, 6, 1, 3, 5, 7>(packed, packed);
      store_codes(line, codes, past_cache);
    }
  }
  return done;
}

#else

static int quantize_microscaled(const Scaling&, const Codec&, const void*, int, Lookahead, Codes,
                                uint8_t*) {
  return 0;
}

#endif

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
