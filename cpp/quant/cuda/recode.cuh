// This kernel takes activations through an elementwise expression, to codes or to floats.
//
// It is bound by memory. A thread has kSteps spans, each of whose results fill 16 bytes, and starts
// all its loads before it uses the first. Its spans lie a whole number of pixels apart, so where
// the channels are innermost it loads their scales once.
#pragma once

#include "expression/operations.h"
#include "quant/cuda/channel_scales.cuh"

namespace fewbits::quant::cuda {

// Counts the elements of the span that starts there, which are none or fewer past the end.
template <class Config, class Index>
FB_INLINE int count_from(const RecodingArguments& all, Index element) {
  const Index elements = all.elements;
  if (element >= elements) return 0;
  return Config::kHasTail ? lesser<Index>(elements - element, Config::kSpan) : Config::kSpan;
}

// Holds a thread's codes of each argument.
template <class Config, class... Forms>
struct ArgumentCodes {
  using Index = typename Config::Index;
  FB_INLINE void read(const RecodingArguments&, const Coded*, Index) {}
  FB_INLINE void decode(const Coded*, Index, int, float (*)[Config::kSpan]) {}
};

template <class Config, class Form, class... Others>
struct ArgumentCodes<Config, Form, Others...> {
  using Index = typename Config::Index;
  static constexpr int kSpan = Config::kSpan;

  Words<kSpan> codes[Config::kSteps];
  Scales<Form, kSpan> scales;
  ArgumentCodes<Config, Others...> rest;

  FB_INLINE void read(const RecodingArguments& all, const Coded* x, Index first) {
    FB_UNROLL
    for (int step = 0; step < Config::kSteps; ++step) {
      const Index element = first + step * Index(all.stride);
      const int count = count_from<Config>(all, element);
      if (Config::kIsVector && count == kSpan) {
        codes[step].load(x->codes + element);
      } else if (!Config::kIsVector || Config::kHasTail) {
        codes[step].template load_some<uint8_t>(x->codes + element, count);
      }
    }
    rest.read(all, x + 1, first);
    if constexpr (Scales<Form, kSpan>::kRepeat) scales.load(*x, first);
  }

  FB_INLINE void decode(const Coded* x, Index element, int step, float (*values)[kSpan]) {
    if constexpr (!Scales<Form, kSpan>::kRepeat) scales.load(*x, element);
    if (__builtin_expect(scales.is_moderate(), true)) {
      scales.template decode<true>(codes[step], *values);
    } else {
      keep_branch();
      scales.template decode<false>(codes[step], *values);
    }
    rest.decode(x + 1, element, step, values + 1);
  }
};

// Writes a thread's results as floats.
template <class Config, bool kIsCoded = Config::kIsCoded>
struct ResultWriter {
  using Index = typename Config::Index;
  FB_INLINE ResultWriter(const RecodingArguments&, Index) {}

  FB_INLINE void write(const RecodingArguments& all, Index element, int count,
                       const float (&values)[Config::kSpan]) {
    Span<Config::kOutput, Config::kSpan> y;
    y.assign(values);
    y.write(all.floats, element, Config::kIsVector && count == Config::kSpan, count);
  }
};

// Writes them as codes.
template <class Config>
struct ResultWriter<Config, true> {
  using Index = typename Config::Index;
  using Own = Scales<typename Config::Result, Config::kSpan>;
  Own scales;

  FB_INLINE ResultWriter(const RecodingArguments& all, Index first) {
    if constexpr (Own::kRepeat) scales.load(all.result, first);
  }

  FB_INLINE void write(const RecodingArguments& all, Index element, int count,
                       const float (&values)[Config::kSpan]) {
    if constexpr (!Own::kRepeat) scales.load(all.result, element);
    const Words<Config::kSpan> codes = scales.encode(values);
    if (Config::kIsVector && count == Config::kSpan) return codes.store(all.result.codes + element);
    codes.template store_some<uint8_t>(all.result.codes + element, count);
  }
};

template <class Config>
FB_INLINE void recode(const RecodingArguments& all) {
  using Index = typename Config::Index;
  using Program = typename Config::Program;
  const Index first = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * Config::kSpan;
  if (first >= Index(all.stride)) return;
  typename Config::template Arguments<Config> arguments;
  arguments.read(all, all.arguments, first);
  ResultWriter<Config> writer(all, first);
  FB_UNROLL
  for (int step = 0; step < Config::kSteps; ++step) {
    const Index element = first + step * Index(all.stride);
    const int count = count_from<Config>(all, element);
    if (count == 0) return;
    float values[Program::kArguments][Config::kSpan], results[1][Config::kSpan];
    arguments.decode(all.arguments, element, step, values);
    Program::evaluate(values, results);
    writer.write(all, element, count, results[0]);
  }
}

}  // namespace fewbits::quant::cuda
