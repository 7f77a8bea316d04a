#include "gemm/cpu/direct_columns.h"

#include <algorithm>

namespace fewbits::gemm::cpu {

Columns::Columns(const GatherAxis& axis, int pixels) : axis_(axis), of_taps_(axis.taps) {
  std::vector<size_t> segment_of_tap(axis.taps);
  for (int rank = 0; rank < axis.taps; ++rank) {
    const int tap = axis.tap_step < 0 ? axis.taps - 1 - rank : rank;
    const int64_t place = int64_t{tap} * axis.tap_step;
    auto found = std::find_if(segments_.rbegin(), segments_.rend(), [&](const Segment& each) {
      return (place - each.place) % axis.step == 0 &&
             (place - each.place) / axis.step <= each.count;
    });
    if (found == segments_.rend()) segments_.push_back({place, 0, 0}), found = segments_.rbegin();
    segment_of_tap[tap] = segments_.rend() - found - 1;
    of_taps_[tap] = static_cast<int>((place - found->place) / axis.step);
    found->count = of_taps_[tap] + pixels;
  }
  for (Segment& each : segments_) each.first = count_, count_ += each.count;
  for (int tap = 0; tap < axis.taps; ++tap) of_taps_[tap] += segments_[segment_of_tap[tap]].first;
}

void Columns::find_runs(int32_t first_pixel, std::vector<ColumnRun>& runs) const {
  const int64_t step = axis_.step, stride = axis_.stride / 8;
  runs.clear();
  for (const Segment& each : segments_) {
    const auto pad = [&](int first, int end) {
      if (first < end) runs.push_back({each.first + first, end - first, kPadding, 0});
    };
    const int64_t start = each.place + first_pixel * step + axis_.origin;
    const auto column_at = [&](int64_t place) {
      return static_cast<int>(std::clamp<int64_t>(ceil_div(place - start, step), 0, each.count));
    };
    const int first = column_at(0), end = column_at(axis_.extent);
    pad(0, first), pad(end, each.count);
    if (first >= end) continue;
    runs.push_back(
        {each.first + first, end - first, (start + first * step) * stride, step * stride});
  }
}

}  // namespace fewbits::gemm::cpu
