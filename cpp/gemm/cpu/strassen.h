// This is one level of Strassen's method in Winograd's form, which takes seven half-size products
// in place of eight. It is exact where a word holds two 16-bit integers, which have room for sums
// of four bytes. Those instruction sets multiply at half the speed of a saturating kernel, and this
// wins some of that back.
#pragma once

#include "gemm/cpu/kernels.h"

namespace fewbits::gemm::cpu {

class Strassen {
 public:
  // Returns whether it can compute this job and its neighbour, whatever their panels and sums.
  static bool suits(const Kernels& kernels, const PanelProduct& job);

  // Works out the sums of the job's rows. A thread may have one of these at a time.
  Strassen(const Kernels& kernels, const PanelProduct& job);

  // Does two jobs on those rows, each with a panel of full width.
  void multiply(const PanelProduct& left, const PanelProduct& right) const;

 private:
  const Kernels& kernels_;
  const int rows_, words_;  // These are the sizes of one quarter.
  Quarters<int32_t> s_;
};

}  // namespace fewbits::gemm::cpu
