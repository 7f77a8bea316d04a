// This file declares the kernels of panels and of strips, and what they share with the GEMV kernel
// of gemv.h.
#pragma once

#include "gemm/cpu/choice.h"
#include "gemm/cpu/writer.h"

namespace fewbits::gemm::cpu {

struct Product {
  const Kernels& kernels;
  const Choice& choice;
  const Source &a, &b;
  const Writer& writer;
  const Factor& b_factor;
  int32_t n, k;
};

// The kernels hand the writer blocks that start a multiple of 8 rows and columns from the part's
// first.
void multiply_panels(const Product& product, const Part& part, int threads);

inline constexpr int kMostStripRows = 96;
void multiply_strips(const Product& product, const Part& part, int threads);

}  // namespace fewbits::gemm::cpu
