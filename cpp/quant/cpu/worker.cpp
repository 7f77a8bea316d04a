#include "quant/cpu/worker.h"

#include <algorithm>

#include "quant/cpu/segments.h"

namespace fewbits::quant::cpu {
namespace {

// A last-level cache holds about this much.
constexpr int64_t kCacheBytes = 24 << 20;

// Returns round(threshold) for the element at `index` of a chunk, in float64.
template <class Round>
FB_INLINE auto round_one(const Codec& element, const Random& random, int index, Round round) {
  Doubt<double> doubt;
  const int32_t first_bits = random.first_bits ? bits_of(random.first_bits[index]) : 0;
  const auto result = round(FirstBits<double>{lift_first_bits<double>(first_bits, 16), &doubt});
  if (!doubt.is_raised()) return result;
  return round(threshold_at<double>(random.seed, random.position + index, element.random_bits));
}

}  // namespace

bool Worker::outgrows_caches() const {
  return operands_.blocking.elements() * bytes_of(operands_.input_type) >= kCacheBytes;
}

// The values stay in the tensor if the stages can read them there, and are otherwise copied.
Values Worker::input_values(int64_t first, int count) {
  const Values input = values_from(operands_.input_type, operands_.input, first);
  if (input.type != FloatType::kFloat64 && count % kPadding == 0) return input;
  stages_.widen(input.type, input.data, count, values_);
  return {values_, FloatType::kFloat32};
}

void Worker::measure(int64_t first, int64_t end, int64_t first_block, Keys keys) {
  const bool is_double = operands_.input_type == FloatType::kFloat64;
  for (int count; first < end; first += count) {
    count = int(std::min<int64_t>(is_double ? kChunk : kLongestSegment, end - first));
    const Values chunk = is_double ? input_values(first, count)
                                   : values_from(operands_.input_type, operands_.input, first);
    for_each_segment(operands_.blocking, first, count, [&](const Segment& segment) {
      int offset = segment.offset;
      int64_t block = segment.first_block - first_block;
      const auto fold = [&](int length, int runs) {
        if (length == 0 || runs == 0) return;
        stages_.measure(values_from(chunk.type, chunk.data, offset), length, runs,
                        {keys.highest + block, keys.lowest ? keys.lowest + block : nullptr});
        offset += length * runs;
        block += runs;
      };
      const int head = segment.head % segment.length;
      fold(head, 1);
      fold(segment.length, (segment.count - head) / segment.length);
      fold((segment.count - head) % segment.length, 1);
    });
  }
}

void Worker::choose(const Recipe& recipe, float global, int64_t first_block, int64_t end_block,
                    Keys keys) {
  const int scale_bits = recipe.scaling.format.bits;
  for (int64_t block = first_block; block < end_block; block += kChunk) {
    const int count = int(std::min<int64_t>(kChunk, end_block - block));
    const int64_t done = block - first_block;
    stages_.choose(recipe.scaling, recipe.own_element->codec, operands_, global,
                   {keys.highest + done, keys.lowest ? keys.lowest + done : nullptr}, block, count,
                   codes_, zeros_);
    stages_.pack(codes_, count, scale_bits, operands_.scales + block * (scale_bits / 8));
    if (recipe.scaling.zero_point != ZeroPoint::kNone)
      store_zeros(recipe.element->codec, block, count);
  }
}

void Worker::store_zeros(const Codec& element, int64_t first_block, int count) {
  // Eight zero points that start at a multiple of eight fill whole bytes, so they need no atomics.
  const int head = operands_.float_zero_points ? count : std::min<int>(count, -first_block & 7);
  const int packed = (count - head) / 8 * 8;
  for (int i = 0; i < packed; ++i) codes_[i] = integer::code_of(element, zeros_[head + i]);
  stages_.pack(codes_, packed, element.bits,
               operands_.zero_points + (first_block + head) / 8 * element.bits);
  for (int i = 0; i < count; ++i) {
    if (i >= head && i < head + packed) continue;
    store_zero(element, operands_, operands_.float_zero_points, first_block + i, zeros_[i]);
  }
}

Factors Worker::load_factors(Operation operation, const Recipe& recipe, int64_t first, int count) {
  const Scaling& scaling = recipe.scaling;
  const Codec& element = recipe.element->codec;
  const Blocking& blocking = operands_.blocking;
  const bool is_coarse =
      blocking.blocks() == 1 || (blocking.sizes[2] | blocking.block[2] | first) % kCoarse == 0;
  const bool is_measured =
      !operands_.given_scale.is_present || marks_blocks(scaling, element, operands_);
  Factors factors{nullptr,
                  zeros_,
                  {},
                  is_coarse,
                  scaling.zero_point,
                  scaling.infinities,
                  scaling.is_scaled && is_measured,
                  true,
                  is_power_of_two(scaling) && !scaling.has_global,
                  0,
                  {}};
  if (operation != Operation::kDequantize && element.rounding == Rounding::kStochastic) {
    const uint64_t position = operands_.offset + first;
    const int skipped = position % 8;
    const uint64_t seed = operands_.stored_seed ? *operands_.stored_seed : operands_.seed;
    stages_.draw_first_bits(
        seed, element.random_bits, position / 8, ceil_div(skipped + count, 8), first_bits_,
        values_from(operands_.input_type, operands_.input, first),
        operands_.output ? values_from(operands_.output_type, operands_.output, first) : Values{});
    factors.random = {first_bits_ + skipped, seed, position};
  }
  if (!scaling.is_scaled) return factors;

  factors.scales = scales_;
  const float global = scaling.has_global ? *operands_.global : 1;
  const float largest = largest_float(operands_.output_type);
  const float safe = safe_scale(element, operands_.float_zero_points, largest);
  for_each_segment(operands_.blocking, first, count, [&](const Segment& segment) {
    const int blocks = segment.blocks(), bits = scaling.format.bits;
    const int unit = is_coarse ? kCoarse : 1;
    const auto fill = [&](float* buffer, auto load_blocks) {
      if (segment.length == unit) return load_blocks(buffer + segment.offset / unit);
      load_blocks(per_block_);
      stages_.repeat(per_block_, ceil_div(segment.head, unit), ceil_div(segment.length, unit),
                     ceil_div(segment.count, unit), buffer + segment.offset / unit);
    };
    fill(scales_, [&](float* to) {
      stages_.unpack(operands_.scales + segment.first_block * (bits / 8), blocks, bits, codes_);
      const ScaleFacts facts = stages_.scale_values(scaling, codes_, blocks, global, safe, to);
      factors.are_positive &= facts.are_positive;
      factors.is_ordinary &= facts.are_positive;
      if (!facts.are_safe) factors.largest = largest;
    });
    if (scaling.zero_point == ZeroPoint::kNone) return;
    fill(zeros_, [&](float* to) {
      for (int i = 0; i < blocks; ++i) {
        to[i] = load_zero(element, operands_, operands_.float_zero_points, segment.first_block + i);
      }
    });
  });
  return factors;
}

void Worker::move_codes(Operation operation, int bits, int64_t first, int count) {
  const int64_t length = operands_.blocking.row_length;
  int64_t row = first / length, column = first % length;
  for (int offset = 0; offset < count; ++row, column = 0) {
    const int taken = int(std::min<int64_t>(count - offset, length - column));
    uint8_t* stream = operands_.codes + row * packed_bytes(length, bits) + column * bits / 8;
    if (operation == Operation::kQuantize) {
      stages_.pack(codes_ + offset, taken, bits, stream);
    } else {
      stages_.unpack(stream, taken, bits, codes_ + offset);
    }
    offset += taken;
  }
}

bool Worker::has_codes_in_place(int bits, int count) const {
  return count % kPadding == 0 && (bits == 4 || bits == 8) &&
         operands_.blocking.row_length == operands_.blocking.elements();
}

Codes Worker::codes_at(int bits, int64_t first, int count) {
  if (!has_codes_in_place(bits, count)) return {codes_, 32};
  return {operands_.codes + first * bits / 8, bits, outgrows_caches()};
}

Codes Worker::read_codes(int bits, int64_t first, int count) {
  if (!has_codes_in_place(bits, count)) move_codes(Operation::kDequantize, bits, first, count);
  return codes_at(bits, first, count);
}

// Returns the length of the chunk that starts there.
int Worker::chunk_at(int64_t first, int64_t end) const {
  const int64_t stop = first + kChunk;
  return int((stop >= end ? end : byte_boundary_before(operands_.blocking, stop)) - first);
}

void Worker::convert_floats(Operation operation, const Codec& element, const Factors& factors,
                            int64_t first, int count) {
  const bool is_whole = count % kPadding == 0;
  if (operation == Operation::kQuantize) {
    stages_.encode(element, factors, input_values(first, count), count,
                   codes_at(element.bits, first, count));
    if (!has_codes_in_place(element.bits, count)) move_codes(operation, element.bits, first, count);
    return;
  }
  const Values output = values_from(operands_.output_type, operands_.output, first);
  const bool is_direct = is_whole && output.type != FloatType::kFloat64;
  const Values y = is_direct ? output : Values{values_, FloatType::kFloat32};
  if (operation == Operation::kDequantize) {
    stages_.decode(element, factors, read_codes(element.bits, first, count), count, y);
  } else {
    uint8_t* const spare = reinterpret_cast<uint8_t*>(codes_.entries);
    uint8_t* const mask = !operands_.mask ? nullptr : is_whole ? operands_.mask + first : spare;
    stages_.round(element, factors, input_values(first, count), count, y, mask);
    if (mask == spare) std::copy_n(spare, count, operands_.mask + first);
  }
  if (!is_direct) stages_.narrow(output.type, values_, count, output.data);
}

// This serves float64 input, and the few formats whose arithmetic float32 cannot do.
void Worker::convert_doubles(Operation operation, const Codec& element, const Factors& factors,
                             int64_t first, int count) {
  const ZeroPoint mode = factors.zero_point;
  if (operation == Operation::kDequantize) move_codes(operation, element.bits, first, count);
  for (int i = 0; i < count; ++i) {
    const int entry = factors.is_coarse ? i / kCoarse : i;
    const Affine<float> affine{factors.scales ? factors.scales[entry] : 1,
                               mode == ZeroPoint::kNone ? 0 : factors.zeros[entry]};
    double value;
    if (operation == Operation::kDequantize) {
      value = decode<double>(element, static_cast<uint32_t>(codes_[i]));
    } else {
      const double x = load_float<double>(operands_.input_type, operands_.input, first + i);
      const double t = operands_.input_type == FloatType::kFloat64 ? divide<double>(x, affine.scale)
                                                                   : divide(float(x), affine.scale);
      if (operation == Operation::kQuantize) {
        int64_t code = round_one(element, factors.random, i, [&](auto threshold) {
          return encode_quotient<double>(element, mode, factors.is_ordinary, t, affine.zero,
                                         threshold);
        });
        code = restore_infinity_code(element, factors.infinities, code, x);
        codes_[i] = affine.scale == affine.scale ? static_cast<int32_t>(code) : 0;
        continue;
      }
      value = round_one(element, factors.random, i, [&](auto threshold) {
        const double shifted = add_zero_point<double>(element, mode, t, affine.zero, threshold);
        const double rounded = round_to_grid(element, shifted, threshold);
        if (operands_.mask) operands_.mask[first + i] = is_out_of_range(element, rounded);
        return limit(element, rounded, shifted);
      });
      value = restore_infinity(element, factors.infinities, value, x);
    }
    if (factors.scales) {
      const float y = apply_scale(mode, float(value), affine);
      value = factors.largest ? keep_finite(y, float(value), affine.scale, factors.largest) : y;
    }
    store_float(operands_.output_type, operands_.output, first + i, value);
  }
  if (operation == Operation::kQuantize) move_codes(operation, element.bits, first, count);
}

void Worker::convert(Operation operation, const Recipe& recipe, int64_t first, int64_t end,
                     bool fetches_next) {
  const Codec& element = recipe.element->codec;
  const bool reads_doubles =
      operation != Operation::kDequantize && operands_.input_type == FloatType::kFloat64;
  const int64_t start = first, apart = (end - start) / stages_.streams;
  for (int count; first < end; first += count) {
    count = chunk_at(first, end);
    Factors factors = load_factors(operation, recipe, first, count);
    factors.lookahead = {kChunk / 4, 0};
    if (fetches_next) factors.lookahead = {end - first + (first - start) / stages_.streams, apart};
    if (reads_doubles || element.needs_double) {
      convert_doubles(operation, element, factors, first, count);
    } else {
      convert_floats(operation, element, factors, first, count);
    }
  }
}

void Worker::tally_codes(const Recipe& recipe, Range<float> unclipped, int64_t first, int64_t end,
                         Sums& sums) {
  const Codec& element = recipe.element->codec;
  for (int count; first < end; first += count) {
    count = chunk_at(first, end);
    const Factors factors = load_factors(Operation::kDequantize, recipe, first, count);
    stages_.decode(element, factors, read_codes(element.bits, first, count), count,
                   {rounded_, FloatType::kFloat32});
    FB_ACTIVE_ISA(kTallyChunk)(factors, unclipped, input_values(first, count), rounded_, count,
                               sums);
  }
}

void Worker::tally_values(Values y, int64_t first, int64_t end, Sums& sums) {
  const Range<float> all{-infinity<float>(), infinity<float>()};
  for (int count; first < end; first += count) {
    count = chunk_at(first, end);
    stages_.widen(y.type, values_from(y.type, y.data, first).data, count, rounded_);
    FB_ACTIVE_ISA(kTallyChunk)({}, all, input_values(first, count), rounded_, count, sums);
  }
}

int Worker::quantize_at_once(const Recipe& recipe, int64_t first_block, int64_t end_block) {
  const Scaling& scaling = recipe.scaling;
  const Codec& element = recipe.element->codec;
  const Blocking& blocking = operands_.blocking;
  if (operands_.input_type != FloatType::kBfloat16 || element.bits != 8 ||
      !is_power_of_two(scaling) || scaling.has_global || scaling.searches ||
      operands_.given_scale.is_present || blocking.block[2] != kMicroBlock ||
      blocking.block[0] * blocking.block[1] != 1 || blocking.sizes[2] % kMicroBlock != 0) {
    return 0;
  }
  const int64_t first = first_block * kMicroBlock, count = (end_block - first_block) * kMicroBlock;
  const int done = stages_.quantize_microscaled(
      scaling, element, values_from(operands_.input_type, operands_.input, first).data,
      static_cast<int>(end_block - first_block), {count, count / stages_.streams},
      {operands_.codes + first, 8, outgrows_caches()}, operands_.scales + first_block);
  return done;
}

}  // namespace fewbits::quant::cpu
