// This kernel runs an update (quant/update.h). It reads and writes each byte once.
//
// A thread block works on one entry. In each round a thread takes the same span of every tensor,
// decodes the spans, evaluates the expression and rounds the results, all in registers. The lanes
// that hold a run find its new scale together, after each of them has read the old one.
//
// Memory bounds it for float32. For Adam on 16-bit tensors, the arithmetic does.
#pragma once

#include "expression/operations.h"
#include "quant/cuda/stochastic_path.cuh"
#include "quant/cuda/update_arguments.h"

namespace fewbits::quant::cuda {

using SpanValues = float[kUpdateSpan];

// Gives the converting functions their constants for one tensor.
template <class Config, class Form>
struct ConversionOf : Form {
  static constexpr auto kOperation =
      Form::kIsPacked ? Operation::kQuantize : Operation::kFakeQuantize;
  static constexpr FloatType kInput = FloatType::kFloat32, kOutput = Form::kType;
  static constexpr bool kIsStochastic = true, kLoadsSeed = false, kIsDerived = Form::kRun > 0,
                        kStartsOnCounter = Config::kIsRegular, kNeedsDouble = false,
                        kFloatZeros = false, kHasMask = false, kTradesHalves = false;
};

// This says where a thread's span lies. One in a row's padding, or past the end, has no elements.
template <class Config>
struct SpanPosition {
  int64_t length;
  uint32_t row, column;  // The column counts spans.
  uint32_t lane_mask;    // A short row has fewer lanes than a run.
  int count;

  FB_INLINE SpanPosition(const UpdateEntry& entry, Divisor spans_per_row, uint32_t span)
      : length(entry.length), row(span) {
    const uint32_t spans = spans_per_row.value;
    column = spans_per_row.take_remainder(row);
    lane_mask = (spans & -spans) - 1;
    const int64_t left = row < uint32_t(entry.rows) ? length - int64_t{column} * kUpdateSpan : 0;
    count = left <= 0 ? 0 : Config::kIsRegular ? kUpdateSpan : lesser<int64_t>(left, kUpdateSpan);
  }

  FB_INLINE uint64_t element() const { return row * length + uint64_t{column} * kUpdateSpan; }

  FB_INLINE Place place(int bits) const {
    if (Config::kIsRegular) return {element(), element() / 8 * bits, kUpdateSpan, true};
    const uint64_t in_row = uint64_t{column} * (kUpdateSpan / 8 * bits);
    return {element(), row * packed_bytes(length, bits) + in_row, count, false};
  }

  // There are no more blocks than spans.
  FB_INLINE uint32_t block(int run) const {
    return row * uint32_t(ceil_div(uint64_t(length), run)) + column / (run / kUpdateSpan);
  }
};

// Holds a span of an argument as it lies in memory.
template <class Config, class Form, bool kIsPacked = Form::kIsPacked>
struct HeldSpan {
  Span<Form::kType, kUpdateSpan> floats;

  FB_INLINE void read(UpdateEntry::Memory memory, const SpanPosition<Config>& at) {
    floats.read(memory.data, at.element(), Config::kIsRegular, at.count);
  }

  FB_INLINE void decode(SpanValues& values) const {
    FB_UNROLL
    for (int i = 0; i < kUpdateSpan; ++i) values[i] = floats[i];
  }
};

template <class Config, class Form>
struct HeldSpan<Config, Form, true> {
  Words<kUpdateSpan * Form::kBits / 8> codes;
  ScaleCode<Form> scale_code = 0;

  FB_INLINE void read(UpdateEntry::Memory memory, const SpanPosition<Config>& at) {
    const uint8_t* from = static_cast<uint8_t*>(memory.data) + at.place(Form::kBits).code_byte;
    if constexpr (Config::kIsRegular) {
      codes.load(from);
    } else {
      codes.template load_some<uint8_t>(from, packed_bytes(at.count, Form::kBits));
    }
    if constexpr (Form::kRun > 0) {
      scale_code = reinterpret_cast<ScaleCode<Form>*>(memory.scales)[at.block(Form::kRun)];
    }
  }

  FB_INLINE void decode(SpanValues& values) const {
    FB_UNROLL
    for (int i = 0; i < kUpdateSpan; ++i) values[i] = element(i);
    if constexpr (Form::kRun > 0) {
      const float scale = scale_value<float>(Form::scaling(), scale_code);
      const float largest = largest_float(FloatType::kFloat32);
      if (__builtin_expect(magnitude(scale) < safe_scale(Form::element(), false, largest), true)) {
        FB_UNROLL
        for (float& x : values) x *= scale;
      } else {
        keep_branch();
        FB_UNROLL
        for (float& x : values) x = keep_finite(x * scale, x, scale, largest);
      }
    }
  }

 private:
  FB_INLINE float element(int i) const {
    if constexpr (Form::kEncoder == Encoder::kE4m3 && __CUDA_ARCH__ >= 890) {
      return float8_of_pair<true>(codes.field(i / 2, 16), i % 2);
    } else {
      return numeric::decode<float>(Form::element(), codes.field(i, Form::kBits));
    }
  }
};

// Rounds a span of a result, and stores it. Every lane of the warp must call it.
template <class Config, class Form>
FB_INLINE void write_rounded(SpanValues& values, UpdateEntry::Memory memory, Operands operands,
                             const SpanPosition<Config>& at) {
  using Conversion = ConversionOf<Config, Form>;
  constexpr bool kIsPositive = Form::kLeast > 0;
  const Codec element = Form::element();
  operands.output = memory.data;
  operands.codes = static_cast<uint8_t*>(memory.data);
  operands.scales = memory.scales;

  float largest = 0, scale = 1;
  FB_UNROLL
  for (int i = 0; i < kUpdateSpan; ++i) {
    if (!Config::kIsRegular && i >= at.count) values[i] = 0;
    largest = Lanes<float>::at_least(largest, magnitude(values[i]));
  }
  if (at.count == 0) largest = 0;
  if constexpr (Form::kRun > 0) {
    constexpr int kLanes = Form::kRun / kUpdateSpan;
    FB_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const float other = __shfl_xor_sync(~0u, largest, distance & at.lane_mask);
      largest = Lanes<float>::at_least(largest, other);
    }
    scale = derive_scale<float>(Form::scaling(), element, {0, largest}, 1);
    if (Form::kIsPacked && at.count > 0 && at.column % kLanes == 0) {
      store_scale<Form>(operands, at.block(Form::kRun), scale);
    }
  }
  if constexpr (kIsPositive) {
    const float floor = floor_under(Form::kLeast, scale);
    FB_UNROLL
    for (float& x : values) x = raised_to(floor, x);
    largest = Lanes<float>::at_least(largest, floor);
  }

  if (at.count == 0) return;
  const Place place = at.place(Form::kBits);
  EvaluatedSpan<kUpdateSpan> y;
  y.assign(values);
  const bool holds_bfloat16 = Form::kIsPacked || Form::kType == FloatType::kBfloat16;
  if (Config::kIsRegular && Form::kRun == 0 && holds_bfloat16 && carries_into_bfloat16(element)) {
    carry_into_bfloat16<Conversion>(operands, place, y, memory.data);
  } else if (Config::kIsRegular && Form::kIsPacked && carries_into_bytes(element)) {
    carry_into_bytes<Conversion, kIsPositive>(operands, place, y, largest, scale);
  } else {
    convert_in_block<Conversion>(operands, place, y, {0, largest}, {scale, 0});
  }
}

// This lists the forms of the arguments, or of the results.
template <class... Each>
struct Forms {
  template <class Config>
  struct Spans {
    FB_INLINE void read(const UpdateEntry::Memory*, const SpanPosition<Config>&) {}
    FB_INLINE void decode(SpanValues*) const {}
  };

  template <class Config>
  static FB_INLINE void write(SpanValues*, const UpdateEntry::Memory*, Operands,
                              const SpanPosition<Config>&) {}
};

template <class Form, class... Rest>
struct Forms<Form, Rest...> {
  static constexpr int kCount = 1 + sizeof...(Rest);

  template <class Config>
  struct Spans {
    HeldSpan<Config, Form> own;
    typename Forms<Rest...>::template Spans<Config> rest;

    FB_INLINE void read(const UpdateEntry::Memory* memory, const SpanPosition<Config>& at) {
      own.read(*memory, at);
      rest.read(memory + 1, at);
    }

    FB_INLINE void decode(SpanValues* values) const {
      own.decode(*values);
      rest.decode(values + 1);
    }
  };

  template <class Config>
  static FB_INLINE void write(SpanValues* values, const UpdateEntry::Memory* memory,
                              Operands operands, const SpanPosition<Config>& at) {
    if constexpr (Form::kHasRecipe) {
      write_rounded<Config, Form>(*values, *memory, operands, at);
    } else {
      Span<Form::kType, kUpdateSpan> y;
      y.assign(*values);
      if (at.count > 0) y.write(memory->data, at.element(), Config::kIsRegular, at.count);
    }
    operands.offset += UpdateEntry::kStreamLength;
    Forms<Rest...>::write(values + 1, memory + 1, operands, at);
  }
};

template <class Config>
FB_INLINE void update(const UpdateArguments& arguments) {
  using Program = typename Config::Program;
  using Coefficients = typename Config::Coefficients;
  int index = 0;
  FB_UNROLL
  for (int i = 1; i < UpdateArguments::kMostEntries; ++i) {
    index += blockIdx.x >= arguments.first_blocks[i];
  }
  const UpdateEntry& entry = arguments.entries[index];
  const Divisor spans_per_row = arguments.spans_per_row[index];

  float numbers[Coefficients::kArguments][1] = {{entry.count.read()}};
  float coefficients[Coefficients::kResults][1];
  FB_UNROLL
  for (int i = 0; i + 1 < Coefficients::kArguments; ++i) {
    const UpdateEntry::Number& number = arguments.shared.numbers[i];
    numbers[i + 1][0] = Config::kStoredNumbers >> i & 1 ? *number.stored : number.value;
  }
  Coefficients::evaluate(numbers, coefficients);
  Operands operands{};
  operands.seed = *arguments.shared.seed;
  operands.offset = entry.offset;

  const uint32_t stride = arguments.rounds * kUpdateThreads;
  const uint32_t first = (blockIdx.x - arguments.first_blocks[index]) * stride;
  const uint32_t end = lesser<uint32_t>(first + stride, entry.rows * spans_per_row.value);
  FB_NO_UNROLL
  for (uint32_t start = first; start < end; start += kUpdateThreads) {
    const SpanPosition<Config> at(entry, spans_per_row, start + threadIdx.x);
    typename Config::Read::template Spans<Config> spans;
    if (at.count > 0) spans.read(entry.arguments, at);
    SpanValues values[Program::kArguments], results[Program::kResults];
    spans.decode(values);
    FB_UNROLL
    for (int i = 0; i < Coefficients::kResults; ++i) {
      FB_UNROLL
      for (float& x : values[Config::Read::kCount + i]) x = coefficients[i][0];
    }
    Program::evaluate(values, results);
    Config::Written::write(results, entry.results, operands, at);
  }
}

}  // namespace fewbits::quant::cuda
