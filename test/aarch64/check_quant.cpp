// Quantization on every instruction set that the CPU has, bit for bit against the scalar codecs.
#include <cmath>
#include <cstdio>
#include <random>

#include "numeric/bit_stream.h"
#include "numeric/convert.h"
#include "numeric/philox.h"
#include "quant/recipe.h"
#include "runtime/cpu.h"

namespace {

using namespace fewbits;
using namespace fewbits::numeric;

constexpr uint64_t kSeed = 0x0123456789abcdef;
constexpr int64_t kRows = 5, kColumns = 1624, kCount = kRows * kColumns, kBlock = 32;

struct Named {
  const char* name;
  Codec codec;
  quant::TableData table;
};

Codec codec_of(Kind kind, int bits, double lowest, double highest, int32_t nan = kNoCode,
               int32_t infinity = kNoCode) {
  Codec codec{};
  codec.kind = kind, codec.bits = bits, codec.is_signed = lowest < 0;
  codec.lowest = lowest, codec.highest = highest;
  codec.nan_code = nan, codec.infinity_code = infinity;
  codec.negative_infinity_code = infinity == kNoCode ? kNoCode : infinity | 1u << (bits - 1);
  codec.has_subnormals = codec.has_zero = true;
  codec.random_bits = 32;
  return codec;
}

Codec minifloat_of(int exponent, int mantissa, double highest, int32_t nan, int32_t infinity) {
  Codec codec =
      codec_of(Kind::kMinifloat, 1 + exponent + mantissa, -highest, highest, nan, infinity);
  codec.mantissa = mantissa;
  codec.min_exponent = 2 - (1 << (exponent - 1));
  codec.max_exponent = std::ilogb(highest);
  codec.has_negative_zero = true;
  return codec;
}

Named table_of(const char* name, int bits) {
  const int size = 1 << bits;
  const auto value = [&](double rank) {
    return static_cast<float>(std::sinh(rank / size * 8 - 4));
  };
  Named named{name, codec_of(Kind::kTable, bits, value(0), value(size - 1)), {}};
  named.codec.least_input = value(-1), named.codec.most_input = value(size);
  for (int rank = 0; rank < size; ++rank) {
    named.table.value_of_code.push_back(value(size - 1 - rank));
    named.table.code_of_rank.push_back(size - 1 - rank);
    named.table.value_of_rank.push_back(value(rank));
    named.table.float_thresholds.push_back(rank == 0 ? -INFINITY : value(rank - 0.5));
    named.table.double_thresholds.push_back(named.table.float_thresholds.back());
  }
  return named;
}

std::vector<Named> formats() {
  Codec fixed = codec_of(Kind::kInteger, 12, -128, 128 - 1 / 16.0);
  fixed.fraction = 4;
  return {{"e4m3", minifloat_of(4, 3, 448, 0x7f, kNoCode), {}},
          {"e5m2", minifloat_of(5, 2, 57344, 0x7e, 0x7c), {}},
          {"e3m2", minifloat_of(3, 2, 28, kNoCode, kNoCode), {}},
          {"e2m1", minifloat_of(2, 1, 6, kNoCode, kNoCode), {}},
          {"bf16", minifloat_of(8, 7, 0x1.fep127, 0x7fc0, 0x7f80), {}},
          {"hif8", codec_of(Kind::kHiFloat8, 8, -32768, 32768, 0x80, 0x6f), {}},
          {"int8", codec_of(Kind::kInteger, 8, -128, 127), {}},
          {"int4", codec_of(Kind::kInteger, 4, -8, 7), {}},
          {"uint3", codec_of(Kind::kInteger, 3, 0, 7), {}},
          {"fixed12.4", fixed, {}},
          table_of("a table of 16", 4),
          table_of("a table of 128", 7)};
}

// Short mantissas make ties, and a last bit more or less their neighbours.
std::vector<float> sample(bool has_specials) {
  std::mt19937 generator(11);
  std::vector<float> x(kCount);
  for (float& value : x) {
    const uint32_t exponent = 127 - 24 + generator() % 42, kept = generator() % 24;
    const uint32_t mantissa = generator() % (1u << kept) << (23 - kept);
    value = bit_cast<float>(
        uint32_t((generator() << 31 | exponent << 23 | mantissa) + generator() % 3 - 1));
  }
  // Fractions that tie with the first 16 random bits, for formats whose step is 1.
  for (int64_t i = 200; i < kCount; i += 97) {
    x[i] = (65535.5f - random_half(kSeed, i, Draw::kFirst)) / 65536;
  }
  const float specials[] = {0.0f, -0.0f, 1e-40f, -1e-45f, 3.4e38f, INFINITY, -INFINITY, NAN};
  for (int i = 0; has_specials && i < 8 * 17; ++i) x[i] = specials[i / 17];
  return x;
}

bool are_same(float x, float y) {
  return bit_cast<uint32_t>(x) == bit_cast<uint32_t>(y) || (x != x && y != y);
}

// Quantizes, dequantizes and fake-quantizes, unscaled or with a float32 scale for each kBlock.
int check(const Named& format, FloatType type, bool is_scaled, int64_t columns = kColumns) {
  const int64_t count = kRows * columns;
  const auto element = std::make_shared<quant::HostCodec>(format.codec, format.table);
  const Codec& codec = element->codec;
  quant::Scaling scaling{};
  scaling.is_scaled = is_scaled;
  scaling.target = static_cast<float>(codec.highest);
  scaling.floor = 0x1p-126f;
  if (!is_scaled && codec.infinity_code != kNoCode) scaling.infinities = Infinities::kKept;
  const quant::HostCodec float32(minifloat_of(8, 23, 0x1.fffffep127, 0x7fc00000, 0x7f800000), {});
  const quant::Recipe recipe(element, element, float32, scaling);

  std::vector<float> x = sample(!is_scaled), input(count), scale_of(count, 1);
  for (int64_t i = 0; i < count; ++i) {
    store_float(type, input.data(), i, is_scaled ? x[i] / 16 : x[i]);
    x[i] = load_float<float>(type, input.data(), i);
  }
  for (int64_t first = 0, end; is_scaled && first < count; first = end) {
    end = lesser(first + kBlock, (first / columns + 1) * columns);
    float largest = 0;
    for (int64_t i = first; i < end; ++i) largest = greater(largest, std::fabs(x[i]));
    for (int64_t i = first; i < end; ++i)
      scale_of[i] = greater(largest / scaling.target, scaling.floor);
  }

  int failures = 0;
  for (const runtime::Isa isa : runtime::supported_isas()) {
    runtime::force_isa(runtime::isa_name(isa));
    std::vector<uint8_t> codes(packed_bytes(count, codec.bits));
    std::vector<float> faked(count), decoded(count), scales(count);
    quant::Operands operands{};
    operands.blocking = quant::make_blocking(
        {1, kRows, columns}, {1, is_scaled ? 1 : kRows, is_scaled ? kBlock : columns}, count);
    operands.input_type = type;
    operands.input = input.data();
    operands.seed = kSeed;
    operands.output = faked.data();
    quant::cpu::run(quant::Operation::kFakeQuantize, recipe, operands, 2);
    operands.codes = codes.data();
    if (is_scaled) quant::place_scales(recipe.scaling, scales.data(), operands);
    operands.output = nullptr;
    quant::cpu::run(quant::Operation::kQuantize, recipe, operands, 2);
    operands.output = decoded.data();
    quant::cpu::run(quant::Operation::kDequantize, recipe, operands, 2);

    for (int64_t i = 0; i < count; ++i) {
      const float quotient = x[i] / scale_of[i],
                  threshold = threshold_at<float>(kSeed, i, codec.random_bits);
      const int32_t code = restore_infinity_code(codec, scaling.infinities,
                                                 encode(codec, quotient, threshold), x[i]);
      const float rounded = round_to_format(codec, quotient, threshold);
      const float value = restore_infinity(codec, scaling.infinities, rounded, x[i]) * scale_of[i];
      const int32_t got = read_code(codes.data(), i, codec.bits);
      if (got == code && are_same(faked[i], value) &&
          are_same(decoded[i], decode<float>(codec, code) * scale_of[i]))
        continue;
      std::printf(
          "%s %s, rounding %d, overflow %d, scale %a: %a gives code %d, %a and %a, not %d and %a\n",
          runtime::isa_name(isa).c_str(), format.name, int(codec.rounding), int(codec.overflow),
          scale_of[i], x[i], got, faked[i], decoded[i], code, value);
      ++failures;
      break;
    }
  }
  return failures;
}

}  // namespace

int main() {
  int failures = 0, cases = 0;
  for (Named format : formats()) {
    Codec& codec = format.codec;
    for (int rounding = 0; rounding <= int(Rounding::kOdd); ++rounding) {
      codec.rounding = Rounding(rounding);
      const auto run = [&](FloatType type, bool is_scaled) {
        failures += check(format, type, is_scaled), ++cases;
      };
      codec.overflow = Overflow::kSaturate;
      run(FloatType::kFloat32, false);
      run(rounding % 2 ? FloatType::kFloat16 : FloatType::kBfloat16, false);
      run(FloatType(rounding % 3), true);
      // Rows of a multiple of 16 take the loops of fast_path.h.
      for (int type = 0; type < 3 && codec.rounding == Rounding::kNearestEven; ++type) {
        failures += check(format, FloatType(type), true, kColumns / 16 * 16), ++cases;
      }
      if (codec.nan_code == kNoCode) continue;
      codec.overflow = codec.infinity_code == kNoCode ? Overflow::kNan : Overflow::kInfinity;
      run(FloatType::kFloat32, false);
    }
  }
  std::printf("quantization: %d cases on each of %zu instruction sets, %d failures\n", cases,
              runtime::supported_isas().size(), failures);
  return failures != 0;
}
