// This file chooses the CPU kernel for a problem, and says why no faster one applies.
#pragma once

#include <optional>

#include "gemm/cpu/bfloat16_form.h"
#include "gemm/run_cpu.h"

namespace fewbits::gemm::cpu {

// This says how the GEMV kernel multiplies.
enum class GemvForm {
  kIntegers,      // It takes words of integers, as the panel kernel does.
  kWholes,        // It turns packed codes into bytes in registers, and its sums are int32.
  kScaledWholes,  // It does that, and scales the sums of each block.
  kFloats,        // It decodes B in registers.
  kDecoded,       // It decodes a few rows of B at a time, into L1.
};

struct Choice {
  bool is_general, is_direct;
  // It says why no faster kernel applies, or is null.
  const char* reason;

  // The panel kernel uses this arithmetic, and AMX if it takes tiles.
  Arithmetic arithmetic;
  bool takes_tiles;
  Bfloat16Form forms[2];  // Under Arithmetic::kBfloat16, these are A's and B's.
  bool is_wide;           // The integer sums could overflow int32.
  // Under Arithmetic::kScaled, this many columns share all their scales. Under kHalfwords, the sums
  // of this many fit int32.
  int32_t segment;
  int digits[2];  // Under Arithmetic::kHalfwords, A's and B's integers are cut into this many.

  // A part with at most this many rows takes the GEMV kernel, or else the kernel of strips.
  int gemv_rows, strip_rows;
  GemvForm gemv_form;
};

// Returns how many of B's finest levels the GEMV kernel reads as MicroLevels, which may be none.
int micro_levels(const Factor& b, int codes_per_lane, int32_t k);

// Returns how the format's codes become bytes, if its values are whole multiples of one step.
std::optional<WholeCodes> whole_codes(const Format& format);
// Returns how many such codes a lane takes.
inline int wholes_per_lane(int bits) { return bits <= 4 ? 8 : 4; }

Choice choose(const Kernels& kernels, const Problem& problem, CpuPolicy policy);

}  // namespace fewbits::gemm::cpu
