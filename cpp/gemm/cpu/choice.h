// Which CPU kernel a problem gets, and why no faster one.
#pragma once

#include <string>

#include "gemm/cpu/kernels.h"

namespace fewbits::gemm::cpu {

// What CpuLaunch::kernel allows. Each falls back on those before it.
enum class Policy : int32_t {
  kGeneral,
  kBatchInvariant,  // only kernels whose bits for a row are the same at any M
  kFastest,
};

struct Choice {
  bool is_general;
  Arithmetic arithmetic;  // of the blocked kernel
  bool is_wide;           // integer sums could pass int32
  int32_t segment;        // the columns that share all scales, for Arithmetic::kScaled
  int dot_rows;           // a part with no more rows than this takes the dot kernel
  const char* reason;     // why no faster kernel; null if there is none
};

const Kernels& active_kernels();

// Reads formats, extents and strides, and no data.
Choice choose(const Kernels& kernels, const Problem& problem, Policy policy);

struct Description {
  std::string kernel, reason;
};

Description describe(const Problem& problem, Policy policy);

}  // namespace fewbits::gemm::cpu
