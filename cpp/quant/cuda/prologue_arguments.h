// These are the arguments and the constants of the kernel that evaluates a prologue.
#pragma once

#include "quant/cuda/arguments.h"
#include "quant/prologue.h"

namespace fewbits::quant::cuda {

// This says how a thread reads a span of an argument.
enum class Access : int32_t {
  kNumber,
  kBroadcast,  // one element stands for its whole row
  kVector,
  kStrided,
};

struct ArgumentForm {
  Access access;
  FloatType type;
  bool is_bool;
  bool is_same_in_all_rows;
};

struct PrologueArguments {
  static constexpr const char* kName = "PrologueArguments";

  Arguments conversion;
  Prologue prologue;
  Divisor sizes[Prologue::kMostAxes];
  Divisor teams_per_row;
  int64_t rows_ahead;  // how far ahead a team prefetches
};

}  // namespace fewbits::quant::cuda
