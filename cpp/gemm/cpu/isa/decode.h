// These decoders turn codes into floats in registers. A decoder takes one step of a bit stream,
// gives each lane kCodes consecutive codes, and returns kCodes vectors: lane l of vector p is code
// l * kCodes + p. The GEMV kernel uses them in that order, and other callers zip them.
#pragma once

#include "gemm/cpu/isa/pack.h"
#include "gemm/cpu/isa/shuffles.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

template <Format::Decoder kType>
struct PlainDecoder {
  static constexpr int kCodes = kType == Format::Decoder::kFloat32 ? 1 : 2;

  FB_INLINE explicit PlainDecoder(const Format&) {}

  FB_INLINE void operator()(Ints words, Ints (&values)[kCodes]) const {
    if constexpr (kType == Format::Decoder::kFloat32) {
      values[0] = words;
    } else if constexpr (kType == Format::Decoder::kBfloat16) {
      values[0] = words << 16;
      values[1] = words & ~0xffff;
    } else {
      values[0] = Ints(numeric::widen_float16(numeric::to_halves(words & 0xffff)));
      values[1] = Ints(numeric::widen_float16(numeric::to_halves(shift_down(words, 16))));
    }
  }
};

// A byte, offset to be positive, becomes the low bits of a large float, which is then subtracted.
class IntegerDecoder {
 public:
  static constexpr int kCodes = 4;

  FB_INLINE explicit IntegerDecoder(const Format& format)
      : zero_(Ints(numeric::power_of_two<Floats>(23 - format.fraction)) | format.is_signed << 7) {}

  FB_INLINE void operator()(Ints words, Ints (&values)[kCodes]) const {
    FB_UNROLL
    for (int p = 0; p < kCodes; ++p) {
      values[p] = Ints(Floats((shift_down(words, 8 * p) & 0xff) ^ zero_) - Floats(zero_));
    }
  }

 private:
  Ints zero_;
};

// Decodes 9 to 16 bits. Only DecodeRows takes it.
template <bool kIsInteger>
class WideDecoder {
 public:
  static constexpr int kCodes = 2;

  FB_INLINE explicit WideDecoder(const Format& format)
      : split_(kCodes * format.bits),
        codec_(kIsInteger ? numeric::Codec{} : *format.codec),
        bits_(format.bits),
        sign_(format.is_signed << (format.bits - 1)),
        last_usual_(last_usual_code(codec_)) {}

  FB_INLINE void operator()(Ints stream, Ints (&values)[kCodes]) const {
    const Ints words = bits_ == 16 ? stream : split_(stream);
    FB_UNROLL
    for (int p = 0; p < kCodes; ++p) {
      const Ints code = words >> p * bits_ & ((1 << bits_) - 1);
      values[p] = Ints(kIsInteger ? to_floats((code ^ sign_) - sign_) : value_of(code));
    }
  }

 private:
  // The finite numbers of the usual minifloats take a codec whose branches are known when
  // compiling.
  FB_INLINE Floats value_of(Ints code) const {
    numeric::Codec usual{};
    usual.bits = bits_, usual.mantissa = codec_.mantissa, usual.min_exponent = codec_.min_exponent;
    usual.is_signed = usual.has_zero = usual.has_subnormals = usual.has_negative_zero = true;
    usual.infinity_code = usual.nan_code = numeric::kNoCode;
    const Floats value = numeric::minifloat::value_of<Floats>(usual, code);
    const Ints is_unusual = (code & ((1 << (bits_ - 1)) - 1)) > last_usual_;
    if (__builtin_expect(!numeric::Lanes<Floats>::any(is_unusual), 1)) return value;
    return numeric::decode<Floats>(codec_, code);
  }

  static FB_INLINE int32_t last_usual_code(const numeric::Codec& codec) {
    const bool is_usual = codec.kind == numeric::Kind::kMinifloat && codec.is_signed &&
                          codec.has_zero && codec.has_subnormals && codec.has_negative_zero;
    if (!is_usual) return -1;
    return codec.infinity_code != numeric::kNoCode ? codec.infinity_code - 1
                                                   : (1 << (codec.bits - 1)) - 2;
  }

  LaneSplitter split_;
  numeric::Codec codec_;
  int32_t bits_, sign_, last_usual_;
};

template <bool kFillsBytes, class Lookup = ByteLookup>
class ByteTableDecoder {
 public:
  static constexpr int kCodes = 4;

  FB_INLINE explicit ByteTableDecoder(const Format& format)
      : split_(kCodes * format.bits), look_up_(format), bits_(format.bits) {}

  FB_INLINE void operator()(Ints stream, Ints (&values)[kCodes]) const {
    if constexpr (kFillsBytes) return look_up_.template find<256>(Lookup::arrange(stream), values);
    look_up_.template find<128>(Lookup::arrange(codes_to_bytes(split_(stream), bits_)), values);
  }

 private:
  LaneSplitter split_;
  Lookup look_up_;
  int bits_;
};

// The table repeats, so the bits above a short code do no harm.
template <bool kFillsNibbles, class Lookup = ByteLookup>
class NibbleTableDecoder {
 public:
  static constexpr int kCodes = 8;

#if defined(__AVX512F__)
  FB_INLINE explicit NibbleTableDecoder(const Format& format)
      : split_(kCodes * format.bits), table_(load<Ints>(format.values)) {
    FB_UNROLL
    for (int p = 1; p < 4; ++p) steps_[p] = Ints{} + (1 << (16 - p * format.bits));
    steps_[0] = Ints{} + 4 * format.bits;
    // A shift by a vector takes one operation, and a shift by a number takes two.
    asm("" : "+v"(steps_[0]));
  }

  // A multiply does most of the shifting: on Zen, shifts and shuffles compete for the same units.
  FB_INLINE void operator()(Ints stream, Ints (&values)[kCodes]) const {
    const Ints words = kFillsNibbles ? stream : split_(stream);
    const Ints halves[] = {words, shift_down(words, Unsigned(steps_[0]))};
    FB_UNROLL
    for (int p = 0; p < kCodes; ++p) {
      const Ints half = halves[p / 4];
      values[p] =
          pick(table_,
               p % 4 == 0 ? half : Ints(_mm512_mulhi_epu16(__m512i(half), __m512i(steps_[p % 4]))));
    }
  }

 private:
  LaneSplitter split_;
  Ints table_, steps_[4];
#else
  FB_INLINE explicit NibbleTableDecoder(const Format& format)
      : split_(kCodes * format.bits), look_up_(format), bits_(format.bits) {}

  FB_INLINE void operator()(Ints stream, Ints (&values)[kCodes]) const {
    const Ints pairs =
        Lookup::arrange(kFillsNibbles ? stream : codes_to_bytes(split_(stream), 2 * bits_));
    FB_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      Ints some[4];
      look_up_.template find<16>(pairs >> odd * (kFillsNibbles ? 4 : bits_) & 0x0f0f0f0f, some);
      FB_UNROLL
      for (int p = 0; p < 4; ++p) values[2 * p + odd] = some[p];
    }
  }

 private:
  LaneSplitter split_;
  Lookup look_up_;
  int bits_;
#endif
};

#ifdef FB_HAS_SHUFFLE_LOOKUPS
// A table of 4 or 8 floats fits a register. Four fit each half of it, where shuffles are quicker.
template <int kBits>
class ShortTableDecoder {
 public:
  static constexpr int kCodes = 8;

  FB_INLINE explicit ShortTableDecoder(const Format& format)
      : table_(load<Floats>(format.values)) {}

  FB_INLINE void operator()(Ints stream, Ints (&values)[kCodes]) const {
    const Ints words = kBits == 2 ? numeric::widen(load<numeric::Halves>(&stream))
                                  : split_bytes<3>(stream, 0x02020100);
    FB_UNROLL
    for (int p = 0; p < kCodes; ++p) {
      const Ints codes = words >> kBits * p;
      values[p] = Ints(kBits == 2 ? Floats(_mm256_permutevar_ps(table_, __m256i(codes)))
                                  : pick(table_, codes));
    }
  }

 private:
  Floats table_;
};

class SixBitDecoder {
 public:
  static constexpr int kCodes = 4;

  FB_INLINE explicit SixBitDecoder(const Format& format) : look_up_(format) {}

  FB_INLINE void operator()(Ints stream, Ints (&values)[kCodes]) const {
    const Ints words = split_bytes<3>(stream, 0x02020100);
    look_up_.find<128>(halves_apart(codes_to_bytes(words, 6)), values);
  }

 private:
  RowsLookup<4> look_up_;
};

// Decodes scales such as MX's and HiF4's. Their tables are not mirrored, so a lookup would take 32
// shuffles.
inline void decode_evenly(const Format& format, const uint8_t* codes, int count, float* out) {
  const int32_t step = format.pattern_step, base = bit_cast<int32_t>(format.values[1]) - step;
  const Floats first = broadcast(format.values[0]), last = broadcast(format.values[255]);
  const float factor = format.factor;
  for (int i = 0; i < count; i += kLanes) {
    const Bytes bytes = Bytes(load_up_to(codes + i, count - i));
    const Ints code = Ints(_mm256_cvtepu8_epi32(_mm256_castsi256_si128(bytes)));
    const Floats inner = Floats(code * step + base);
    store(out + i, (code == 0 ? first : code == 255 ? last : inner) * factor);
  }
}
#endif

// Calls Job<the format's decoder>::run(format, arguments...).
template <template <class> class Job, class... Arguments>
FB_INLINE auto with_decoder(const Format& format, const Arguments&... arguments) {
  using Decoder = Format::Decoder;
  switch (format.decoder) {
    case Decoder::kFloat32:
      return Job<PlainDecoder<Decoder::kFloat32>>::run(format, arguments...);
    case Decoder::kBfloat16:
      return Job<PlainDecoder<Decoder::kBfloat16>>::run(format, arguments...);
    case Decoder::kFloat16:
      return Job<PlainDecoder<Decoder::kFloat16>>::run(format, arguments...);
    case Decoder::kInteger:
      return Job<IntegerDecoder>::run(format, arguments...);
    default:
#ifdef FB_HAS_SHUFFLE_LOOKUPS
      if (format.bits == 2) return Job<ShortTableDecoder<2>>::run(format, arguments...);
      if (format.bits == 3) return Job<ShortTableDecoder<3>>::run(format, arguments...);
      if (format.bits == 4 && !format.fits_bfloat16)
        return Job<NibbleTableDecoder<true, RowLookup<4>>>::run(format, arguments...);
      if (format.bits == 4)
        return Job<NibbleTableDecoder<true, RowLookup<2>>>::run(format, arguments...);
      if (format.bits == 6 && format.fits_bfloat16)
        return Job<SixBitDecoder>::run(format, arguments...);
      if (format.has_fields)
        return Job<ByteTableDecoder<true, FieldsLookup>>::run(format, arguments...);
      if (format.bits == 8 && format.is_mirrored)
        return Job<ByteTableDecoder<true, RowsLookup<8>>>::run(format, arguments...);
#else
      if (format.bits == 4) return Job<NibbleTableDecoder<true>>::run(format, arguments...);
#endif
      if (format.bits < 4) return Job<NibbleTableDecoder<false>>::run(format, arguments...);
      if (format.bits < 8) return Job<ByteTableDecoder<false>>::run(format, arguments...);
      return Job<ByteTableDecoder<true>>::run(format, arguments...);
  }
}

template <class Decoder>
struct CodesPerLane {
  static int run(const Format&) { return Decoder::kCodes; }
};

template <class Decoder>
struct DecodeRows {
  static void run(const Format& format, Rows<const uint8_t> codes, int rows, int count,
                  Rows<float> out) {
    constexpr int kStep = Decoder::kCodes * kLanes;
    const Decoder decode(format);
    const int64_t bytes = ceil_div(int64_t{count} * format.bits, 8);
    const int step_bytes = kStep * format.bits / 8;
    const float factor = format.factor;
    for (int row = 0; row < rows; ++row) {
      const uint8_t* from = codes[row];
      float* to = out[row];
#ifdef FB_HAS_SHUFFLE_LOOKUPS
      if (format.pattern_step) {
        decode_evenly(format, from, count, to);
        continue;
      }
#endif
      for (int64_t at = 0, left = count; left > 0; at += step_bytes, left -= kStep, to += kStep) {
        Ints values[Decoder::kCodes];
        decode(load_up_to(from + at, bytes - at), values);
        FB_UNROLL
        for (int p = 0; p < Decoder::kCodes; ++p) {
          if (factor != 1) values[p] = Ints(Floats(values[p]) * factor);
        }
        zip_all(values);
        FB_UNROLL
        for (int p = 0; p < Decoder::kCodes; ++p) {
          if (p * kLanes < left) store(to + p * kLanes, values[p]);
        }
      }
    }
  }
};

inline void fill_table(const Element& element, Format& format) {
  const int size = 1 << element.bits;
  for (int code = 0; code < greater(size, 16); code += kLanes) {
    const Ints codes = (lane_numbers() + code) & (size - 1);
    if (element.codec && !element.codec->needs_double) {
      store(format.values + code, numeric::decode<Floats>(*element.codec, codes));
    } else {
      for (int i = 0; i < kLanes; ++i) format.values[code + i] = value_of<float>(element, codes[i]);
    }
  }
  Ints low_bits{}, unmirrored{};
  for (int code = 0; code < 256; code += kLanes) {
    Ints bits = load<Ints>(format.values + code % greater(size, 16));
    bits = Floats(bits) != Floats(bits) ? (bits & int32_t(0x80000000)) | 0x7fc00000 : bits;
    store(format.values + code, bits);
    low_bits |= bits & 0xffff;
    if (code < 128) continue;
    const Ints mirrored = load<Ints>(format.values + code - 128) ^ int32_t(0x80000000);
    // Code 128 may be NaN in place of -0.
    const Ints is_excused = (lane_numbers() + code == 128) & (mirrored == int32_t(0x80000000)) &
                            (Floats(bits) != Floats(bits));
    unmirrored |= (bits != mirrored) & ~is_excused;
  }
  format.fits_bfloat16 = is_zero(low_bits);
  format.is_mirrored = format.fits_bfloat16 && is_zero(unmirrored);
  const auto pattern = [&](int code) { return int64_t{bit_cast<int32_t>(format.values[code])}; };
  bool is_even = element.bits == 8 && pattern(1) > 0 && pattern(2) > pattern(1);
  for (int code = 3; is_even && code < 255; ++code)
    is_even = pattern(code) - pattern(code - 1) == pattern(2) - pattern(1);
  format.pattern_step = is_even ? int32_t(pattern(2) - pattern(1)) : 0;
  cut_into_pieces(format);
#ifdef FB_HAS_SHUFFLE_LOOKUPS
  format.has_fields = FieldsLookup::prepare(format);
#endif
}

inline void prepare_format(const Element& element, Format& format) {
  using Decoder = Format::Decoder;
  const bool is_fixed = element.codec && element.codec->kind == numeric::Kind::kInteger;
  format.bits = element.bits;
  format.factor = 1;
  format.pattern_step = 0;
  format.is_integer = is_fixed || element.is_integer();
  format.is_signed = is_fixed ? element.codec->is_signed : element.storage == Storage::kSigned;
  format.fraction = is_fixed ? element.codec->fraction : 0;
  if (element.storage == Storage::kFloat32) {
    format.decoder = Decoder::kFloat32;
  } else if (element.storage == Storage::kBfloat16) {
    format.decoder = Decoder::kBfloat16;
  } else if (element.storage == Storage::kFloat16) {
    format.decoder = Decoder::kFloat16;
  } else if (element.storage == Storage::kAbsent || element.bits > 16) {
    format.decoder = Decoder::kNone;
  } else if (element.bits > 8) {
    format.codec = element.is_integer() ? nullptr : element.codec;
    format.decoder = format.codec && format.codec->needs_double ? Decoder::kNone : Decoder::kWide;
  } else if (format.is_integer && element.bits == 8 && format.fraction > -50 &&
             format.fraction < 50) {
    format.decoder = Decoder::kInteger;
  } else {
    format.decoder = Decoder::kTable;
    fill_table(element, format);
  }
}

template <Combine kHow>
void combine(Rows<const float> entries, int32_t run, int32_t skipped, int rows, int count,
             Rows<float> values) {
  const auto apply = [](float* to, Floats entry) {
    const Floats value = load<Floats>(to);
    store(to, kHow == Combine::kAssign     ? entry
              : kHow == Combine::kAdd      ? value + entry
              : kHow == Combine::kSubtract ? value - entry
                                           : value * entry);
  };
  for (int row = 0; row < rows; ++row) {
    const float* entry = entries[row];
    float* to = values[row];
    if (skipped == 0 && run > 1 && run < kLanes && (run & (run - 1)) == 0) {
      const Ints places = lane_numbers() >> __builtin_ctz(run);
      for (int j = 0, step = kLanes / run; j < count; j += kLanes, entry += step)
        apply(to + j, pick(load<Floats>(entry), places));
      continue;
    }
    int32_t left = run - skipped;  // This many elements remain in the entry's run.
    for (int j = 0; j < count; j += kLanes) {
      if (run == 1) {
        apply(to + j, load<Floats>(entry + j));
      } else if (left >= kLanes) {
        apply(to + j, broadcast(*entry));
        if ((left -= kLanes) == 0) left = run, ++entry;
      } else {
        Floats mixed = broadcast(*entry);
        for (; left < kLanes; left += run) {
          mixed = lane_numbers() < left ? mixed : broadcast(entry[1]);
          ++entry;
        }
        apply(to + j, mixed);
        if ((left -= kLanes) == 0) left = run, ++entry;
      }
    }
  }
}

inline void combine(Combine how, Rows<const float> entries, int32_t run, int32_t skipped, int rows,
                    int count, Rows<float> values) {
  (how == Combine::kAssign ? combine<Combine::kAssign>
   : how == Combine::kAdd  ? combine<Combine::kAdd>
   : how == Combine::kSubtract
       ? combine<Combine::kSubtract>
       : combine<Combine::kMultiply>)(entries, run, skipped, rows, count, values);
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
