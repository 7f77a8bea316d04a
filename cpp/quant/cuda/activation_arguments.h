// These are the arguments of the kernels that work on activations.
#pragma once

#include "quant/cuda/arguments.h"
#include "quant/windows.h"

namespace fewbits::quant::cuda {

// Element i has the scale and the zero point of channel i / period % channels.
struct Coded {
  uint8_t* codes;
  const float* scales;
  const uint8_t* zero_points;
  Divisor period, channels;
};

struct RecodingArguments {
  static constexpr const char* kName = "RecodingArguments";
  static constexpr int kMostArguments = 4;

  Coded arguments[kMostArguments], result;
  void* floats;  // This is the result, if that is not coded.
  int64_t elements;
  int64_t stride;  // from one of a thread's spans to the next
};

struct PoolingArguments {
  static constexpr const char* kName = "PoolingArguments";

  Coded x;  // Its period counts results.
  void* output;
  Pooling pooling;
  Divisor inner, columns, bands, planes;  // These are the result's sizes, from the innermost.
  int64_t indices;                        // This counts the results of one row of each band.
};

}  // namespace fewbits::quant::cuda
