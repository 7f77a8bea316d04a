#include "quant/cpu/worker.h"

#include <algorithm>

namespace fewbits::quant::cpu {
namespace {

// Elements along the last axis, whose blocks are consecutive. The first block has `head` of them,
// the later ones `length`, and the last what is left.
struct Segment {
  int offset;
  int count;
  int64_t first_block;
  int head;
  int length;

  int blocks() const { return 1 + ceil_div(count - head, length); }
};

template <class Visit>
void for_each_segment(const Blocking& blocking, int64_t first, int count, Visit visit) {
  const int64_t* block = blocking.block;
  int64_t row = first / blocking.sizes[2], column = first % blocking.sizes[2];
  for (int offset = 0; offset < count; ++row, column = 0) {
    const int64_t plane = row / blocking.sizes[1], row_in_plane = row % blocking.sizes[1];
    const int64_t block_row = plane / block[0] * blocking.grid[1] + row_in_plane / block[1];
    const int64_t taken = std::min<int64_t>(count - offset, blocking.sizes[2] - column);
    visit(Segment{offset, int(taken), block_row * blocking.grid[2] + column / block[2],
                  int(std::min(taken, block[2] - column % block[2])),
                  int(std::min<int64_t>(block[2], kChunk))});
    offset += int(taken);
  }
}

const void* element_at(FloatType type, const void* tensor, int64_t index) {
  return static_cast<const char*>(tensor) + index * bytes_of(type);
}

}  // namespace

const float* Worker::input_floats(int64_t first, int count) {
  const void* input = element_at(operands_.input_type, operands_.input, first);
  if (operands_.input_type == FloatType::kFloat32 && count % kPadding == 0) {
    return static_cast<const float*>(input);
  }
  stages_.widen(operands_.input_type, input, count, values_);
  return values_;
}

void Worker::measure(int64_t first, int64_t end, int64_t first_block, Keys keys) {
  for (; first < end; first += kChunk) {
    const int count = int(std::min<int64_t>(kChunk, end - first));
    const float* chunk = input_floats(first, count);
    for_each_segment(operands_.blocking, first, count, [&](const Segment& segment) {
      const float* x = chunk + segment.offset;
      int64_t block = segment.first_block - first_block;
      const auto fold = [&](int length, int runs) {
        if (length == 0 || runs == 0) return;
        stages_.measure(x, length, runs,
                        {keys.highest + block, keys.lowest ? keys.lowest + block : nullptr});
        x += length * runs;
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
    if (recipe.scaling.zero_point == ZeroPoint::kNone) continue;
    for (int i = 0; i < count; ++i) {
      store_zero(recipe.element->codec, operands_, operands_.float_zero_points, block + i,
                 zeros_[i]);
    }
  }
}

Factors Worker::load_factors(Operation operation, const Recipe& recipe, int64_t first, int count) {
  const Scaling& scaling = recipe.scaling;
  const Codec& element = recipe.element->codec;
  Factors factors{nullptr, zeros_, nullptr, scaling.zero_point,
                  scaling.is_scaled && !operands_.given_scale.is_present};
  if (operation != Operation::kDequantize && element.rounding == Rounding::kStochastic) {
    const uint64_t position = operands_.offset + first;
    const int skipped = position % 8;
    stages_.draw_thresholds(operands_.stored_seed ? *operands_.stored_seed : operands_.seed,
                            position / 8, ceil_div(skipped + count, 8), thresholds_);
    factors.thresholds = thresholds_ + skipped;
  }
  if (!scaling.is_scaled) return factors;

  factors.scales = scales_;
  const float global = scaling.has_global ? *operands_.global : 1;
  for_each_segment(operands_.blocking, first, count, [&](const Segment& segment) {
    const int blocks = segment.blocks(), bits = scaling.format.bits;
    const auto fill = [&](float* buffer, auto load_blocks) {
      if (segment.length == 1) return load_blocks(buffer + segment.offset);
      load_blocks(per_block_);
      stages_.repeat(per_block_, segment.head, segment.length, segment.count,
                     buffer + segment.offset);
    };
    fill(scales_, [&](float* to) {
      stages_.unpack(operands_.scales + segment.first_block * (bits / 8), blocks, bits, codes_);
      stages_.scale_values(scaling, codes_, blocks, global, to);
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

void Worker::convert_floats(Operation operation, const Codec& element, const Factors& factors,
                            int64_t first, int count) {
  if (operation == Operation::kQuantize) {
    return stages_.encode(element, factors, input_floats(first, count), count, codes_);
  }
  void* output = const_cast<void*>(element_at(operands_.output_type, operands_.output, first));
  const bool is_direct = operands_.output_type == FloatType::kFloat32 && count % kPadding == 0;
  float* y = is_direct ? static_cast<float*>(output) : values_;
  if (operation == Operation::kDequantize) {
    stages_.decode(element, factors, codes_, count, y);
  } else {
    stages_.round(element, factors, input_floats(first, count), count, y,
                  operands_.mask ? codes_.entries : nullptr);
  }
  if (!is_direct) stages_.narrow(operands_.output_type, y, count, output);
}

// For float64 input, and for the few formats whose arithmetic float32 cannot do.
void Worker::convert_doubles(Operation operation, const Codec& element, const Factors& factors,
                             int64_t first, int count) {
  const ZeroPoint mode = factors.zero_point;
  for (int i = 0; i < count; ++i) {
    const Affine<float> affine{factors.scales ? factors.scales[i] : 1, factors.zeros[i]};
    double value;
    if (operation == Operation::kDequantize) {
      value = decode<double>(element, static_cast<uint32_t>(codes_[i]));
    } else {
      const double threshold = factors.thresholds ? factors.thresholds[i] : 0;
      double t = load_float<double>(operands_.input_type, operands_.input, first + i);
      t = operands_.input_type == FloatType::kFloat64 ? divide<double>(t, affine.scale)
                                                      : divide(float(t), affine.scale);
      if (operation == Operation::kQuantize) {
        const int64_t code =
            encode_quotient<double>(element, mode, factors.is_derived, t, affine.zero, threshold);
        codes_[i] = affine.scale == affine.scale ? static_cast<int32_t>(code) : 0;
        continue;
      }
      t = add_zero_point<double>(element, mode, t, affine.zero, threshold);
      const double rounded = round_to_grid(element, t, threshold);
      codes_[i] = is_out_of_range(element, rounded);
      value = limit(element, rounded, t);
    }
    if (factors.scales) value = apply_scale(mode, float(value), affine);
    store_float(operands_.output_type, operands_.output, first + i, value);
  }
}

void Worker::convert(Operation operation, const Recipe& recipe, int64_t first, int64_t end) {
  const Codec& element = recipe.element->codec;
  const bool reads_doubles =
      operation != Operation::kDequantize && operands_.input_type == FloatType::kFloat64;
  while (first < end) {
    int64_t stop = first + kChunk;
    stop = stop >= end ? end : byte_boundary_before(operands_.blocking, stop);
    const int count = int(stop - first);
    const Factors factors = load_factors(operation, recipe, first, count);
    if (operation == Operation::kDequantize) move_codes(operation, element.bits, first, count);
    if (reads_doubles || element.needs_double) {
      convert_doubles(operation, element, factors, first, count);
    } else {
      convert_floats(operation, element, factors, first, count);
    }
    if (operation == Operation::kQuantize) move_codes(operation, element.bits, first, count);
    if (operands_.mask) stages_.pack(codes_, count, 8, operands_.mask + first);
    first = stop;
  }
}

}  // namespace fewbits::quant::cpu
