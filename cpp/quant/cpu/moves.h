// These stages move elements between tensors and buffers. Only stages.isa.cpp includes them.
#pragma once

#include "quant/cpu/batch.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

static void widen_floats(FloatType type, const void* tensor, int count, float* buffer) {
  int i = 0;
  // The commonest type has a loop with no branch in it, which also fetches what follows.
  constexpr int kLine = 32, kAhead = 2048;
  for (; type == FloatType::kBfloat16 && i + kLine <= count; i += kLine) {
    __builtin_prefetch(static_cast<const uint16_t*>(tensor) + i + kAhead);
    FB_UNROLL
    for (int j = i; j < i + kLine; j += kLanes) {
      store(buffer + j, load_vector({const_cast<void*>(tensor), FloatType::kBfloat16}, j));
    }
  }
  for (; type != FloatType::kFloat64 && i + kLanes <= count; i += kLanes) {
    store(buffer + i, load_vector({const_cast<void*>(tensor), type}, i));
  }
  for (; i < count; ++i) buffer[i] = load_float<float>(type, tensor, i);
}

static void narrow_floats(FloatType type, const float* buffer, int count, void* tensor) {
  int i = 0;
  for (Floats values[kParts]; type != FloatType::kFloat64 && i + kBatch <= count; i += kBatch) {
    FB_EACH(part) values[part] = load<Floats>(buffer + i + part * kLanes);
    store_batch({tensor, type}, i, values);
  }
  for (; i < count; ++i) store_float(type, tensor, i, buffer[i]);
}

FB_INLINE Longs spread(Longs x, int bits) {
  const uint64_t four = (uint64_t{1} << 4 * bits) - 1;
  const uint64_t two = ((uint64_t{1} << 2 * bits) - 1) * 0x0000000100000001;
  const uint64_t one = ((uint64_t{1} << bits) - 1) * 0x0001000100010001;
  x = (x & four) | (x >> 4 * bits & four) << 32;
  x = (x & two) | (x >> 2 * bits & two) << 16;
  return (x & one) | (x >> bits & one) << 8;
}

// Returns how many codes can move in batches. Eight codes of an odd width move as 8 bytes, which
// must all lie within the stream.
FB_INLINE int batched_codes(int count, int bits) {
  if (bits > 8 && bits != 16 && bits != 32) return 0;
  const int overhang = bits % 4 == 0 ? 0 : 8 * (8 - bits) / bits + 1;
  return greater(count - overhang, 0) / kBatch * kBatch;
}

static void pack_codes(const int32_t* buffer, int count, int bits, uint8_t* stream) {
  int i = 0;
  for (const int end = batched_codes(count, bits); i < end; i += kBatch) {
    Ints codes[kParts];
    FB_EACH(part) codes[part] = load<Ints>(buffer + i + part * kLanes);
    if (bits == 16) {
      FB_EACH(part) store(stream + 2 * (i + part * kLanes), to_halves(codes[part]));
    } else if (bits % 4 == 0) {
      store_batch({stream, bits}, i, codes);
    } else {
      store_odd_batch(stream + i / 8 * bits, bits, codes);
    }
  }
  stream += int64_t{i} * bits / 8;
  uint64_t window = 0;
  int held = 0;
  for (; i < count; ++i) {
    window |= uint64_t{static_cast<uint32_t>(buffer[i])} << held;
    for (held += bits; held >= 8; held -= 8, window >>= 8) *stream++ = static_cast<uint8_t>(window);
  }
  if (held > 0) *stream = static_cast<uint8_t>(window);
}

static void unpack_codes(const uint8_t* stream, int count, int bits, int32_t* buffer) {
  int i = 0;
  for (const int end = batched_codes(count, bits); i < end; i += kBatch) {
    Ints codes[kParts];
    if (bits == 16) {
      FB_EACH(part) codes[part] = widen(load<Halves>(stream + 2 * (i + part * kLanes)));
    } else if (bits % 4 == 0) {
      load_batch({const_cast<uint8_t*>(stream), bits}, i, codes);
    } else {
      Longs groups;
      FB_UNROLL
      for (int group = 0; group < kBatch / 8; ++group) {
        groups[group] = load<uint64_t>(stream + (i / 8 + group) * bits);
      }
      groups = spread(groups, bits);
      load_batch({&groups, 8}, 0, codes);
    }
    FB_EACH(part) store(buffer + i + part * kLanes, codes[part]);
  }
  if (bits == 32) {
    __builtin_memcpy(buffer + i, stream + 4 * i, 4 * (count - i));
  } else {
    for (; i < count; ++i) buffer[i] = static_cast<int32_t>(read_code(stream, i, bits));
  }
}

static void repeat_values(const float* values, int head, int length, int count, float* buffer) {
  if (length == 2 && head == 2) {
    for (int i = 0; i < count; i += kLanes) {
      const Floats distinct = load<Floats>(values + i / 2);
      store(buffer + i, Floats(interleave<0>(Ints(distinct), Ints(distinct))));
    }
    return;
  }
  if (length == 4 && head == 4) {
    for (int i = 0; i < count; i += 4 * kLanes) {
      const Ints distinct = load<Ints>(values + i / 4);
      const Ints pairs[] = {interleave<0>(distinct, distinct),
                            interleave<kLanes / 2>(distinct, distinct)};
      FB_UNROLL
      for (int half = 0; half < 2; ++half) {
        float* to = buffer + i + 2 * half * kLanes;
        store(to, interleave<0>(pairs[half], pairs[half]));
        store(to + kLanes, interleave<kLanes / 2>(pairs[half], pairs[half]));
      }
    }
    return;
  }
  // Each run may spill a vector into the next, which then overwrites it.
  for (int start = 0, end = head; start < count; start = end, end += length) {
    const Floats value = splat<Floats>(*values++);
    for (int i = start; i < lesser(end, count); i += kLanes) store(buffer + i, value);
  }
}

static void draw_first_bits(uint64_t seed, int count, uint64_t first, int counters, float* buffer,
                            Values x, Values y) {
  constexpr int kWide = kLanes / 2;
  Longs lane_numbers;
  for (int lane = 0; lane < kWide; ++lane) lane_numbers[lane] = lane;
  // Two vectors at a time hide the multiplier's latency.
  for (int done = 0; done < counters; done += 2 * kWide) {
    for (int i = 8 * done; i < 8 * (done + 2 * kWide); i += kBatch) {
      prefetch_batch(x, i);
      if (y.data) prefetch_batch(y, i);
    }
    uint64_t random_bits[2][kWide][2];
    FB_UNROLL
    for (int part = 0; part < 2; ++part) {
      const Longs counter = lane_numbers + (first + done + part * kWide);
      Longs words[4];
      philox(seed, counter, counter >> 32, words);
      const Longs low = (words[0] & 0xffffffff) | words[1] << 32;
      const Longs high = (words[2] & 0xffffffff) | words[3] << 32;
      store(random_bits[part][0], interleave<0>(low, high));
      store(random_bits[part][kWide / 2], interleave<kWide / 2>(low, high));
    }
    FB_UNROLL
    for (int part = 0; part < 8; ++part) {
      const Halves halves =
          load<Halves>(reinterpret_cast<char*>(random_bits) + part * sizeof(Halves));
      store(buffer + 8 * done + part * kLanes, lift_first_bits<Floats>(widen(halves), count));
    }
  }
}

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
