// An Evaluator runs a problem's expression on blocks that are still in cache, and stores its
// results.
#pragma once

#include <deque>

#include "gemm/cpu/writer.h"

namespace fewbits::gemm::cpu {

class Evaluator {
 public:
  Evaluator(const Kernels& kernels, const Problem& problem);

  // Takes Y, for up to kMostBlockColumns columns.
  void write(const Window& block, Rows<const float> y) const;

 private:
  // A result is written as the float sums of a product that has nothing else in its epilogue.
  struct Output {
    Output(const Kernels& kernels, const Problem& whole, const Result& d);

    const Problem problem;
    const Source unused;
    const Writer writer;
  };

  const Problem& problem_;
  std::deque<Source> inputs_;
  std::deque<Output> outputs_;
};

}  // namespace fewbits::gemm::cpu
