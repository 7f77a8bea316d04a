// A span is 8 or 16 consecutive elements in one thread's registers, as they lie in memory.
#pragma once

#include "numeric/gpu_instructions.cuh"
#include "quant/cuda/arguments.h"

namespace fewbits::quant::cuda {

// Every kernel begins with this. Programmatic dependent launch hides the gaps before and after it,
// and lets a product fetch its weights while its input is being quantized.
// A brief kernel lets the next one start first. That one still waits until this one has ended.
template <bool kIsBrief>
FB_INLINE void start_after_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  if constexpr (kIsBrief) asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if constexpr (!kIsBrief) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <int kBytes>
struct Words {
  static constexpr int kCount = (kBytes + 3) / 4;
  // This is the widest access that every multiple of kBytes is aligned for.
  static constexpr int kAccess = lesser(kBytes & -kBytes, 16);
  uint32_t words[kCount] = {};

  FB_INLINE void load(const void* from) {
    FB_UNROLL
    for (int i = 0; i < kBytes / kAccess; ++i) {
      if constexpr (kAccess == 16) {
        const uint4 four = static_cast<const uint4*>(from)[i];
        words[4 * i] = four.x, words[4 * i + 1] = four.y;
        words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
      } else if constexpr (kAccess == 8) {
        const uint2 two = static_cast<const uint2*>(from)[i];
        words[2 * i] = two.x, words[2 * i + 1] = two.y;
      } else if constexpr (kAccess == 4) {
        words[i] = static_cast<const uint32_t*>(from)[i];
      } else if constexpr (kAccess == 2) {
        insert(i, 16, static_cast<const uint16_t*>(from)[i]);
      } else {
        insert(i, 8, static_cast<const uint8_t*>(from)[i]);
      }
    }
  }

  FB_INLINE void store(void* to) const {
    FB_UNROLL
    for (int i = 0; i < kBytes / kAccess; ++i) {
      if constexpr (kAccess == 16) {
        // The store is written in PTX, because the compiler may otherwise split it where paths
        // join.
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(static_cast<uint4*>(to) + i),
                     "r"(words[4 * i]), "r"(words[4 * i + 1]), "r"(words[4 * i + 2]),
                     "r"(words[4 * i + 3]));
      } else if constexpr (kAccess == 8) {
        static_cast<uint2*>(to)[i] = {words[2 * i], words[2 * i + 1]};
      } else if constexpr (kAccess == 4) {
        static_cast<uint32_t*>(to)[i] = words[i];
      } else if constexpr (kAccess == 2) {
        static_cast<uint16_t*>(to)[i] = field(i, 16);
      } else {
        static_cast<uint8_t*>(to)[i] = field(i, 8);
      }
    }
  }

  // Moves only the first `count` units, and needs no alignment beyond a unit's.
  template <class Unit>
  FB_INLINE void load_some(const void* from, int count) {
    FB_UNROLL
    for (int i = 0; i < kBytes / int(sizeof(Unit)); ++i) {
      if (i < count) insert(i, 8 * sizeof(Unit), static_cast<const Unit*>(from)[i]);
    }
  }

  template <class Unit>
  FB_INLINE void store_some(void* to, int count) const {
    FB_UNROLL
    for (int i = 0; i < kBytes / int(sizeof(Unit)); ++i) {
      if (i < count) static_cast<Unit*>(to)[i] = field(i, 8 * sizeof(Unit));
    }
  }

  FB_INLINE uint32_t field(int index, int bits) const {
    const int word = index * bits / 32, shift = index * bits % 32;
    uint32_t value = words[word] >> shift;
    if (shift + bits > 32) value |= words[word + 1] << (32 - shift);
    return value & (0xffffffffu >> (32 - bits));
  }

  // The field must still be zero. Adding lets the shift go on the multiplier, which is idle.
  FB_INLINE void insert(int index, int bits, uint32_t value) {
    const int word = index * bits / 32, shift = index * bits % 32;
    words[word] += value << shift;
    if (shift + bits > 32) words[word + 1] += value >> (32 - shift);
  }
};

template <bool kCondition, class IfTrue, class IfFalse>
struct Choose {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Choose<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

FB_INLINE Range<float> merge(Range<float> a, Range<float> b) {
  return {Lanes<float>::at_most(a.lowest, b.lowest), Lanes<float>::at_least(a.highest, b.highest)};
}

template <FloatType kType, int kLength>
struct Span : Words<kLength * bytes_of(kType)> {
  static constexpr int kElements = kLength, kElementBytes = bytes_of(kType);
  static constexpr bool kIsInMemory = true;
  using Real = typename Choose<kType == FloatType::kFloat64, double, float>::Type;
  using Unit = typename Choose<kElementBytes == 2, uint16_t, uint32_t>::Type;
  using Words<kLength * kElementBytes>::words;

  FB_INLINE void read(const void* tensor, uint64_t index, bool is_vector, int count = kLength) {
    const void* from = static_cast<const char*>(tensor) + index * kElementBytes;
    if (is_vector) return this->load(from);
    this->template load_some<Unit>(from, count * (kElementBytes / sizeof(Unit)));
  }

  FB_INLINE void write(void* tensor, uint64_t index, bool is_vector, int count) const {
    void* to = static_cast<char*>(tensor) + index * kElementBytes;
    if (is_vector) return this->store(to);
    this->template store_some<Unit>(to, count * (kElementBytes / sizeof(Unit)));
  }

  // Each 32 bytes of a span would go as two stores of half a sector. Neighbouring lanes, whose
  // spans are adjacent, trade halves so that each store fills its sector. The whole warp must call
  // it. `spans` counts the pair's spans that exist.
  FB_INLINE void write_with_neighbour(void* tensor, uint64_t index, int spans = 2) const {
    constexpr int kBytes = kLength * kElementBytes;
    const bool is_odd = threadIdx.x & 1;
    char* to = static_cast<char*>(tensor) + index * kElementBytes - (kBytes - 16) * is_odd;
    FB_UNROLL
    for (int sector = 0; sector < kBytes / 32; ++sector) {
      Words<16> first, second;
      FB_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t low = words[8 * sector + i], high = words[8 * sector + 4 + i];
        const uint32_t traded = __shfl_xor_sync(~0u, is_odd ? low : high, 1);
        first.words[i] = is_odd ? traded : low;
        second.words[i] = is_odd ? high : traded;
      }
      if (spans > 0) first.store(to + 32 * sector);
      if (spans > 1) second.store(to + 32 * sector + kBytes);
    }
  }

  FB_INLINE Real operator[](int i) const {
    if constexpr (kType == FloatType::kFloat64) {
      return __hiloint2double(words[2 * i + 1], words[2 * i]);
    } else if constexpr (kType == FloatType::kFloat32) {
      return bit_cast<float>(words[i]);
    } else {
      return half_of(words[i / 2], i % 2);
    }
  }

  template <class Value>
  FB_INLINE void assign(const Value (&values)[kLength]) {
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      if constexpr (kType == FloatType::kFloat64) {
        words[2 * i] = __double2loint(values[i]), words[2 * i + 1] = __double2hiint(values[i]);
      } else if constexpr (kType == FloatType::kFloat32) {
        words[i] = bit_cast<uint32_t>(static_cast<float>(values[i]));
      } else if (i % 2 == 0) {
        words[i / 2] = narrow_pair(kType, values[i], values[i + 1]);
      }
    }
  }

  // 16-bit elements are compared in pairs, as they lie.
  FB_INLINE Range<float> range(bool has_lowest) const {
    if constexpr (kElementBytes == 2) {
      uint32_t low = words[0], high = words[0];
      FB_UNROLL
      for (int i = 1; i < kLength / 2; ++i) {
        high = has_lowest ? pair_max(high, words[i]) : pair_larger(high, words[i]);
        if (has_lowest) low = pair_min(low, words[i]);
      }
      if (!has_lowest) high &= 0x7fff7fffu;
      return merge({half_of(low, 0), half_of(high, 0)}, {half_of(low, 1), half_of(high, 1)});
    } else {
      Range<float> found{infinity<float>(), -infinity<float>()};
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) {
        const float x = static_cast<float>((*this)[i]);
        found = merge(found, {x, has_lowest ? x : magnitude(x)});
      }
      return found;
    }
  }

 private:
  static FB_INLINE float half_of(uint32_t pair, int half) {
    if (kType == FloatType::kFloat16) return from_float16<float>(half ? pair >> 16 : pair);
    return bit_cast<float>(half ? pair & 0xffff0000u : pair << 16);
  }

  // Returns the larger magnitudes, with arbitrary signs.
  static FB_INLINE uint32_t pair_larger(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
    if (kType == FloatType::kFloat16) {
      asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
#else
    return pair_max(a & 0x7fff7fffu, b & 0x7fff7fffu);
#endif
  }

  static FB_INLINE uint32_t pair_max(uint32_t a, uint32_t b) {
    if (kType == FloatType::kFloat16) {
      asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }

  static FB_INLINE uint32_t pair_min(uint32_t a, uint32_t b) {
    if (kType == FloatType::kFloat16) {
      asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }
};

// This is a span of values that the input does not have at the index of their codes.
template <int kLength, FloatType kType = FloatType::kFloat32>
struct EvaluatedSpan : Span<kType, kLength> {
  static constexpr bool kIsInMemory = false;
};

}  // namespace fewbits::quant::cuda
