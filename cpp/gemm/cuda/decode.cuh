// Turns packed weights into a tensor core's operand, in registers. Weights take the 16-row side.
//
// An MMA step is the 32 bytes of K that one instruction takes, after decoding. A lane's fragment of
// it is four registers:
//
//   0: row l / 4, first half     1: 8 rows below     2, 3: the same rows, second half
//
// Each holds the 2 (or, for 8-bit operands, 4) neighbouring codes that start at 2 (or 4) times
// l % 4 in that half. Lanes read them from the one packing, so nothing is shuffled beforehand.
// python/fewbits/gemm/_gpu/tensor_cores/decoder.py picks the method and works out its constants.
#pragma once

#include "gemm/cuda/weight_scales.cuh"

namespace fewbits::gemm {

// A stage holds its rows of codes as TMA leaves them.
template <class Config>
struct CodeRows {
  static constexpr int kBytes = Config::kTileK * Config::kCodeBits / 8;
  // Rows of another length spread over the banks by themselves.
  static constexpr int kSwizzleBytes = (kBytes & (kBytes - 1)) == 0 ? kBytes : 16;

  static FB_INLINE uint32_t place(uint32_t row, uint32_t byte) {
    return kSwizzleBytes == kBytes ? swizzled<kSwizzleBytes>(row, byte) : row * kBytes + byte;
  }
};

template <class Config>
class Decoder {
 public:
  static constexpr int kMmaStepCodes =
      Config::kDecoding == Decoding::kByteTable || Config::kDecoding == Decoding::kNibbles ? 32
                                                                                           : 16;

  // All threads call this, before a barrier. Each lane gets a copy of an entry in its own bank.
  static FB_INLINE void fill_tables() {
    WeightScales<Config>::fill_table();
    if constexpr (Config::kDecoding == Decoding::kTable) {
      const auto value = [](int code) {
        return value_of<float>(kFormats<Config>.b.values.element, code & kMask);
      };
      for (int index = threadIdx.x; index < Config::kTableEntries; index += blockDim.x) {
        const uint32_t pair = Pairs::of(value(index), value(index >> kBits));
        FB_UNROLL
        for (int quad = 0; quad < 8; ++quad) {
          reinterpret_cast<uint4*>(table())[8 * index + (quad + index) % 8] = {pair, pair, pair,
                                                                               pair};
        }
      }
    }
  }

  // A whole warp constructs it together.
  FB_INLINE Decoder() {
    if constexpr (Config::kDecoding == Decoding::kTable) {
      table_ = __shfl_sync(~0u, ptx::shared_address(table()), 0) + 4 * ptx::lane_index();
    }
  }

  // Holds all that kMmaSteps fragments need from shared memory.
  template <int kMmaSteps>
  struct Unscaled {
    uint32_t values[kMmaSteps][4], scales[kMmaSteps][4], biases[kMmaSteps][4];

    FB_INLINE void scale_into(uint32_t (&fragments)[kMmaSteps][4]) const {
      FB_UNROLL
      for (int index = 0; index < 4 * kMmaSteps; ++index) {
        const int step = index / 4, at = index % 4;
        fragments[step][at] =
            WeightScales<Config>::applied(values[step][at], scales[step][at], biases[step][at]);
      }
    }
  };

  // Reads kMmaSteps fragments of 16 rows. `first_mma_step` must be known when compiling.
  template <int kMmaSteps, class StageScales>
  FB_INLINE Unscaled<kMmaSteps> read(const uint8_t* codes, const StageScales& scales, int first_row,
                                     int first_mma_step) const {
    Unscaled<kMmaSteps> found{};
    FB_UNROLL
    for (int below = 0; below < 2; ++below) {
      const int row = first_row + ptx::lane_index() / 4 + 8 * below;
      const auto word = [&](int index) {
        const uint32_t at = CodeRows<Config>::place(row, index / 4 * 16);
        const uint4 four = *reinterpret_cast<const uint4*>(codes + at);
        return index % 4 == 0 ? four.x : index % 4 == 1 ? four.y : index % 4 == 2 ? four.z : four.w;
      };
      FB_UNROLL
      for (int index = 0; index < 2 * kMmaSteps; ++index) {
        const int half = 2 * first_mma_step + index,
                  block = half * kMmaStepCodes / 2 / Config::kScaleSpan;
        const uint32_t offset = WeightScales<Config>::offset(scales, row, block);
        const int step = index / 2, at = index % 2 * 2 + below;
        found.values[step][at] = Config::kDecoding == Decoding::kNibbles
                                     ? nibbles(codes, row, half, offset)
                                     : unscaled(word, half, offset);
        if constexpr (Config::kScaling == Scaling::kWeights) {
          found.scales[step][at] = WeightScales<Config>::scale_of_code(
              scales, row, block, 2 * quarter(), 8 * half % Config::kScaleSpan);
          found.biases[step][at] = WeightScales<Config>::biases(scales, row, block);
        }
      }
    }
    return found;
  }

  // Decodes one pair of a word whose codes, of 4 or 8 bits, are all this lane's.
  FB_INLINE uint32_t pair_of(uint32_t word, int pair, uint32_t offset) const {
    if constexpr (Config::kDecoding == Decoding::kInteger && kBits == 4) {
      return nibbles_in_place(word >> pair / 2 * 8, offset,
                              [&](uint32_t x) { return ptx::half_twice(x, pair % 2); });
    } else if constexpr (Config::kDecoding == Decoding::kInteger) {
      return integers(word >> kBits * pair, offset);
    } else if constexpr (Config::kDecoding == Decoding::kFloat) {
      return floats(word >> kBits * pair << Config::kCodeShift);
    } else if constexpr (kBits == 4) {
      return of_byte(word, pair);
    } else {
      return ptx::permute(of_byte(word, 2 * pair), of_byte(word, 2 * pair + 1), 0x5410);
    }
  }

  // Says which of the word's codes is in one half of that pair.
  static FB_INLINE constexpr int code_in_pair(int pair, int half) {
    return Config::kDecoding == Decoding::kTable ? 2 * pair + half : pair + half * 16 / kBits;
  }

 private:
  using Pairs = PairsOf<Config>;
  static constexpr int kBits = Config::kCodeBits;
  static constexpr uint32_t kMask = (1u << kBits) - 1;

  static FB_INLINE void* table() { return shared_tables<Config>().code_table; }

  static FB_INLINE uint32_t quarter() { return ptx::lane_index() % 4; }

  template <class Words>
  FB_INLINE uint32_t unscaled(Words word, int half, uint32_t offset) const {
    if constexpr (Config::kDecoding == Decoding::kByteTable) {
      return bytes(ptx::permute(word(2 * half), word(2 * half + 1), 0x10 + 0x22 * quarter()),
                   offset);
    } else if constexpr (Config::kDecoding == Decoding::kTable) {
      return looked_up(word, half);
    } else if constexpr (Config::kDecoding == Decoding::kInteger && kBits == 4) {
      return nibbles_in_place(ptx::permute(word(half), 0, 0x1111 * quarter()), offset,
                              [](uint32_t x) { return x; });
    } else if constexpr (Config::kDecoding == Decoding::kInteger) {
      return integers(apart(word, half, 0), offset);
    } else {
      return floats(apart(word, half, Config::kCodeShift));
    }
  }

  static FB_INLINE uint32_t floats(uint32_t sizes) {
    const uint32_t signs = sizes << (16 - kBits - Config::kCodeShift) & 0x80008000;
    constexpr uint32_t kSizeMask = twice(kMask / 2 << Config::kCodeShift);
    return Pairs::multiply(ptx::and_xor(sizes, kSizeMask, signs), Config::kCodeConstant);
  }

  // Returns this lane's two codes in the low bits. Above them may be anything.
  template <class Words>
  static FB_INLINE uint32_t packed(Words word, int half) {
    const int first = half * kBits / 4, skipped = half * kBits % 4 * 8;
    const uint32_t shift = skipped + 2 * kBits * quarter();
    const int words = ceil_div(skipped + 8 * kBits, 32);
    if (words == 1) return word(first) >> shift;
    const auto window = [&](int at) { return uint64_t{word(at + 1)} << 32 | word(at); };
    return words == 2 || shift < 32 ? window(first) >> shift : window(first + 1) >> (shift - 32);
  }

  // Returns the two codes `up` bits above the start of each half of a word, among other bits.
  template <class Words>
  static FB_INLINE uint32_t apart(Words word, int half, int up) {
    if constexpr (kBits == 8) {
      return ptx::permute(word(2 * half), word(2 * half + 1), 0x1100 + 0x2222 * quarter()) << up;
    }
    const uint32_t both = packed(word, half);
    return ptx::permute(both << up, both << (16 - kBits + up), 0x7610);
  }

  static FB_INLINE uint32_t integers(uint32_t codes, uint32_t offset) {
    constexpr uint32_t kConstant = Config::kCodeConstant;
    if constexpr (kBits == 8 && !Config::kHalf) {
      // bfloat16 has room for 7 bits. The eighth turns the 128 that is subtracted into 256.
      const uint32_t low = ptx::and_xor(codes, 0x007f007f, 0x43004300);
      const uint32_t values = Pairs::add(low, ptx::and_xor(codes, 0x00800080, kConstant));
      return Config::kOffset == 0 && !Config::kBlockZeroPoints ? values
                                                               : Pairs::add(values, offset);
    }
    return Pairs::add(ptx::and_xor(codes, twice(kMask), kConstant), offset);
  }

  // Decodes a 4-bit integer in the low byte of each half, with no shift. The constants have a half
  // for a low nibble and one for a high nibble, and picked(constant) arranges them.
  //
  // A high nibble reaches into bfloat16's exponent, so there it is read as a subnormal number,
  // whose spacing goes on through the first binade. The largest factor makes that a quarter of the
  // value.
  template <class Picked>
  static FB_INLINE uint32_t nibbles_in_place(uint32_t bytes, uint32_t offset, Picked picked) {
    constexpr uint32_t kFactors = Config::kHalf ? 0x2c003c00 : 0x7f003e80;
    const uint32_t codes = ptx::and_xor(bytes, picked(0x00f0000f), picked(Config::kCodeConstant));
    return ptx::fma_pairs<Config::kHalf>(codes, picked(kFactors), picked(offset));
  }

  static FB_INLINE uint32_t at(uint32_t address) {
    return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
  }

  // A dot product picks a byte and scales it in one instruction.
  FB_INLINE uint32_t of_byte(uint32_t bytes, int i) const {
    return at(__dp4a(bytes, 128u << 8 * i, table_));
  }

  template <class Words>
  FB_INLINE uint32_t looked_up(Words word, int half) const {
    if constexpr (kBits == 4) return of_byte(word(half), quarter());
    if constexpr (kBits == 8) {
      const uint32_t both = apart(word, half, 0);
      return ptx::permute(of_byte(both, 0), of_byte(both, 2), 0x5410);
    }
    const auto entry = [&](uint32_t index) {
      return at(table_ + index % Config::kTableEntries * 128);
    };
    const uint32_t both = packed(word, half);
    return kBits < 4 ? entry(both) : ptx::permute(entry(both), entry(both >> kBits), 0x5410);
  }

  // The logic units run at half rate and also convert the sums, so this spares them: a load picks
  // the lane's word, and a multiplication shifts it.
  static FB_INLINE uint32_t nibbles(const uint8_t* codes, int row, int half, uint32_t offset) {
    const uint32_t at = CodeRows<Config>::place(row, half / 2 * 16) + half % 2 * 8;
    const uint32_t word = *reinterpret_cast<const uint32_t*>(codes + at + quarter() / 2 * 4);
    const uint32_t high = ptx::permute(word * 16, word, 0x5140 + 0x2222 * (quarter() % 2));
    if constexpr (Config::kGainExponent > 0) return high & 0xf0f0f0f0;
    // The offset adds 128 too, so that no byte borrows from the next.
    return (ptx::and_xor(high >> 4, 0x0f0f0f0f, Config::kCodeConstant) + offset) ^ 0x80808080;
  }

  // With zero points the table and the offset each add 64, so that no byte borrows from the next.
  static FB_INLINE uint32_t bytes(uint32_t codes, uint32_t offset) {
    const auto among = [&](uint64_t eight) {
      return ptx::permute(eight, eight >> 32, codes & 0x7777);
    };
    const uint32_t values = ptx::permute(among(Config::kLowBytes), among(Config::kHighBytes),
                                         ptx::and_xor(codes >> 1, 0x4444, 0x3210));
    return Config::kBlockZeroPoints ? (values + offset) ^ 0x80808080 : values;
  }

  uint32_t table_ = 0;  // the shared address of this lane's copy of the first entry
};

// The part of the main loop that the wgmma and mma.sync kernels share. A piece is the MMA steps
// that are decoded together. Where scales multiply sums, each block in a piece has its own sums.
template <class Config, int kColumns>
struct Pieces {
  using Sum = typename Config::Sum;
  using Total = typename Config::Total;
  static constexpr int kMmaSteps = Config::kPieceMmaSteps, kCount = kColumns / 2;
  static constexpr int kCodes = kMmaSteps * Decoder<Config>::kMmaStepCodes;
  static constexpr int kInStage = Config::kTileK / kCodes;
  static constexpr int kBlocks = ceil_div(kCodes, Config::kScaleSpan);

  static FB_INLINE constexpr int sums_of(int mma_step) { return mma_step * kBlocks / kMmaSteps; }
  static FB_INLINE constexpr bool ends_block(int piece) {
    return (piece + 1) * kCodes % Config::kSummedK == 0;
  }
  static FB_INLINE constexpr bool starts_block(int piece, int mma_step) {
    return (piece * kMmaSteps + mma_step) * Decoder<Config>::kMmaStepCodes % Config::kSummedK == 0;
  }

  // Holds the scales of a piece's blocks, for a lane's two rows.
  struct Scales {
    float at[kBlocks][2];

    FB_INLINE Scales(const typename Config::StageScales& scales, int first_row, int piece) {
      FB_UNROLL
      for (int index = 0; index < 2 * kBlocks; ++index) {
        const int row = first_row + ptx::lane_index() / 4 + index % 2 * 8;
        const int block = piece * kCodes / Config::kScaleSpan + index / 2;
        at[index / 2][index % 2] =
            Config::kScaling == Scaling::kSums
                ? bit_cast<float>(WeightScales<Config>::scale(scales, row, block))
                : 1.0f;
      }
    }

    FB_INLINE void promote(const Sum (&sums)[kBlocks][kCount], Total (&totals)[kCount]) const {
      FB_UNROLL
      for (int index = 0; index < kBlocks * kCount; ++index) {
        const float sum = static_cast<float>(sums[index / kCount][index % kCount]);
        Total& total = totals[index % kCount];
        total = fma(sum, at[index / kCount][index / 2 % 2], total);
      }
    }
  };
};

// Activations lie in a stage as panels of 128 bytes of K. Where they take several planes, a
// panel of each plane follows that of the one before.
template <class Config>
struct Panels {
  static constexpr int kElementBytes = Config::kElementBytes, kTileK = 128 / kElementBytes;
  static constexpr int kBytes = 128 * Config::kTileM;
  static constexpr int kInStage = Config::kTileK / kTileK * Config::kPlanes;

  static FB_INLINE constexpr int start_of(int mma_step, int plane) {
    return (mma_step / 4 * Config::kPlanes + plane) * kBytes;
  }
};

}  // namespace fewbits::gemm
