// These are the arguments of the kernel that runs an update.
#pragma once

#include "quant/cuda/arguments.h"
#include "quant/update.h"

namespace fewbits::quant::cuda {

inline constexpr int kUpdateSpan = 16, kUpdateThreads = 128;

// The entries travel as the kernel's parameters, so nothing is copied to the GPU beforehand.
struct UpdateArguments {
  static constexpr const char* kName = "UpdateArguments";
  static constexpr int kMostEntries = 19;

  UpdateNumbers shared;
  int32_t rounds;  // Each thread takes this many spans in turn.
  uint32_t first_blocks[kMostEntries];
  Divisor spans_per_row[kMostEntries];  // These count a row's padding too.
  UpdateEntry entries[kMostEntries];
};
static_assert(sizeof(UpdateArguments) <= 4096, "older drivers take no more parameters than this");

}  // namespace fewbits::quant::cuda
