// The stages that move elements between tensors and buffers. Part of stages.isa.cpp.
#pragma once

#include "numeric/cpu/vector.h"
#include "quant/cpu/stages.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

static void widen_floats(FloatType type, const void* tensor, int count, float* buffer) {
  const uint16_t* halves = static_cast<const uint16_t*>(tensor);
  int i = 0;
  if (type == FloatType::kBfloat16) {
    for (; i + kLanes <= count; i += kLanes) {
      store(buffer + i, from_bfloat16<Floats>(widen(load<Halves>(halves + i))));
    }
  } else if (type == FloatType::kFloat16) {
    for (; i + kLanes <= count; i += kLanes) {
      store(buffer + i, widen_float16(load<Halves>(halves + i)));
    }
  }
  for (; i < count; ++i) buffer[i] = load_float<float>(type, tensor, i);
}

static void narrow_floats(FloatType type, const float* buffer, int count, void* tensor) {
  uint16_t* halves = static_cast<uint16_t*>(tensor);
  int i = 0;
  if (type == FloatType::kBfloat16) {
    for (; i + kLanes <= count; i += kLanes) {
      store(halves + i, to_halves(to_bfloat16(load<Floats>(buffer + i))));
    }
  } else if (type == FloatType::kFloat16) {
    for (; i + kLanes <= count; i += kLanes) {
      store(halves + i, narrow_float16(load<Floats>(buffer + i)));
    }
  }
  for (; i < count; ++i) store_float(type, tensor, i, buffer[i]);
}

// Eight codes of up to 8 bits, one to a byte, squeezed into the low `8 * bits` bits.
FB_INLINE Longs squeeze(Longs x, int bits) {
  x = (x & 0x00ff00ff00ff00ff) | (x & 0xff00ff00ff00ff00) >> (8 - bits);
  x = (x & 0x0000ffff0000ffff) | (x & 0xffff0000ffff0000) >> (16 - 2 * bits);
  return (x & 0x00000000ffffffff) | (x & 0xffffffff00000000) >> (32 - 4 * bits);
}

FB_INLINE Longs spread(Longs x, int bits) {
  const uint64_t four = (uint64_t{1} << 4 * bits) - 1;
  const uint64_t two = ((uint64_t{1} << 2 * bits) - 1) * 0x0000000100000001;
  const uint64_t one = ((uint64_t{1} << bits) - 1) * 0x0001000100010001;
  x = (x & four) | (x >> 4 * bits & four) << 32;
  x = (x & two) | (x >> 2 * bits & two) << 16;
  return (x & one) | (x >> bits & one) << 8;
}

// Codes narrower than a byte move as one vector of bytes at a time.
static constexpr int kBatch = 4 * kLanes;

// How many codes can go that way: each eight of them move as 8 bytes, which must all be the
// stream's.
FB_INLINE int batched_codes(int count, int bits) {
  const int overhang = 8 * (8 - bits) / bits + 1;
  return greater(count - overhang, 0) / kBatch * kBatch;
}

static void pack_codes(const int32_t* buffer, int count, int bits, uint8_t* stream) {
  int i = 0;
  if (bits == 8) {
    for (; i + kLanes <= count; i += kLanes) store(stream + i, to_bytes(load<Ints>(buffer + i)));
  } else if (bits == 16) {
    for (; i + kLanes <= count; i += kLanes)
      store(stream + 2 * i, to_halves(load<Ints>(buffer + i)));
  } else if (bits == 4) {
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      const Ints a = load<Ints>(buffer + i), b = load<Ints>(buffer + i + kLanes);
      store(stream + i / 2, to_bytes(every_other<0>(a, b) | every_other<1>(a, b) << 4));
    }
  } else if (bits < 8) {
    for (const int end = batched_codes(count, bits); i < end; i += kBatch) {
      Bytes bytes[4];
      FB_UNROLL
      for (int part = 0; part < 4; ++part) {
        bytes[part] = to_bytes(load<Ints>(buffer + i + part * kLanes));
      }
      const Longs groups = squeeze(load<Longs>(bytes), bits);
      FB_UNROLL
      for (int group = 0; group < kBatch / 8; ++group) {
        store<uint64_t>(stream + (i / 8 + group) * bits, groups[group]);
      }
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
  if (bits == 8) {
    for (; i + kLanes <= count; i += kLanes) store(buffer + i, widen(load<Bytes>(stream + i)));
  } else if (bits == 16) {
    for (; i + kLanes <= count; i += kLanes) store(buffer + i, widen(load<Halves>(stream + 2 * i)));
  } else if (bits == 32) {
    for (; i < count; ++i) buffer[i] = load<int32_t>(stream + 4 * i);
  } else if (bits == 4) {
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      const Ints pairs = widen(load<Bytes>(stream + i / 2));
      const Ints halves = (pairs | pairs << 12) & 0x000f000f;
      store(buffer + i, widen(load<Halves>(&halves)));
      store(buffer + i + kLanes, widen(load<Halves>(reinterpret_cast<const Halves*>(&halves) + 1)));
    }
  } else if (bits < 8) {
    for (const int end = batched_codes(count, bits); i < end; i += kBatch) {
      Longs groups;
      FB_UNROLL
      for (int group = 0; group < kBatch / 8; ++group) {
        groups[group] = load<uint64_t>(stream + (i / 8 + group) * bits);
      }
      Bytes bytes[4];
      store(bytes, spread(groups, bits));
      FB_UNROLL
      for (int part = 0; part < 4; ++part) store(buffer + i + part * kLanes, widen(bytes[part]));
    }
  }
  for (; i < count; ++i) buffer[i] = static_cast<int32_t>(read_code(stream, i, bits));
}

static void repeat_values(const float* values, int head, int length, int count, float* buffer) {
  // Each run may spill a vector into the next, which then overwrites it.
  for (int start = 0, end = head; start < count; start = end, end += length) {
    const Floats value = splat<Floats>(*values++);
    for (int i = start; i < lesser(end, count); i += kLanes) store(buffer + i, value);
  }
}

static void draw_thresholds(uint64_t seed, uint64_t first, int counters, float* buffer) {
  constexpr int kWide = kLanes / 2;
  Longs lane_numbers;
  for (int lane = 0; lane < kWide; ++lane) lane_numbers[lane] = lane;
  // Two vectors at a time hide the multiplier's latency.
  for (int done = 0; done < counters; done += 2 * kWide) {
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
      store(buffer + 8 * done + part * kLanes, stochastic_threshold<Floats>(widen(halves)));
    }
  }
}

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
