// The direct kernel copies a line of the input into columns. Whatever the stride and the dilation,
// neighbouring pixels of the result find each tap in neighbouring columns.
#pragma once

#include <vector>

#include "gemm/cpu/direct_job.h"
#include "gemm/gather.h"

namespace fewbits::gemm::cpu {

class Columns {
 public:
  // Lays out the columns for that many pixels of the result.
  Columns(const GatherAxis& axis, int pixels);

  int count() const { return count_; }
  // Returns the column in which the first pixel finds a tap.
  int of_tap(int tap) const { return of_taps_[tap]; }
  // Says where the columns come from, for the pixels from `first_pixel` on.
  void find_runs(int32_t first_pixel, std::vector<ColumnRun>& runs) const;

 private:
  // Taps that are a few strides apart share one of these, whose columns are a stride apart.
  struct Segment {
    int64_t place;  // This is how far its first column lies from tap 0.
    int first, count;
  };

  const GatherAxis axis_;
  std::vector<Segment> segments_;
  std::vector<int> of_taps_;
  int count_ = 0;
};

}  // namespace fewbits::gemm::cpu
