#include "gemm/cpu/phase.h"

#include <algorithm>
#include <numeric>

namespace fewbits::gemm::cpu {
namespace {

int32_t phases_along(const GatherAxis& axis) { return std::min(axis.divisor, axis.positions); }

int32_t pixels_of_image(const Gather& gather) {
  int32_t pixels = 1;
  for (const GatherAxis& axis : gather.axes) pixels *= axis.positions;
  return pixels;
}

}  // namespace

bool has_phases(const Problem& problem) {
  const GatherAxis* axes = problem.gather.axes;
  return problem.gather.operand == Gathered::kA && !problem.accumulator.codec &&
         std::any_of(axes, axes + kSpatialAxes, [](auto& axis) { return axis.divisor != 1; });
}

int32_t Phase::count(const Gather& gather) {
  int32_t phases = 1;
  for (const GatherAxis& axis : gather.axes) phases *= phases_along(axis);
  return phases;
}

bool Phase::keeps_images_whole(const Gather& gather, const Matrix& matrix) {
  return !matrix.is_present() || matrix.row.is_constant() ||
         run_of(matrix.row) % pixels_of_image(gather) == 0;
}

Phase::Phase(const Problem& whole, int32_t index)
    : problem_(whole), source_(whole.a), all_columns_(whole.k) {
  Selection taps[kSpatialAxes];
  problem_.k = whole.gather.channels;
  for (int i = kSpatialAxes - 1; i >= 0; --i) {
    const GatherAxis& axis = whole.gather.axes[i];
    const int32_t first = Gather::take_digit(index, phases_along(axis));
    const auto place_of = [&](int64_t tap) {
      return int64_t{first} * axis.step + tap * axis.tap_step + axis.origin;
    };
    // The taps that meet the source recur with this period.
    const int32_t common = std::gcd(axis.divisor, axis.tap_step), period = axis.divisor / common;
    int32_t tap = 0;
    while (tap < axis.taps && place_of(tap) % axis.divisor != 0) ++tap;
    positions_[i] = {first, phases_along(axis), axis.positions};
    taps[i] = {tap, period, axis.taps};

    GatherAxis& own = problem_.gather.axes[i];
    own.positions = static_cast<int32_t>(ceil_div(int64_t{axis.positions} - first, axis.divisor));
    own.inverse_of_positions = inverse_of(own.positions);
    own.taps = static_cast<int32_t>(ceil_div(int64_t{axis.taps} - tap, period));
    own.tap_step = axis.tap_step / common;
    own.origin = static_cast<int32_t>(place_of(tap) / axis.divisor);
    own.divisor = 1;
    problem_.k *= own.taps;
  }
  const int32_t all_pixels = pixels_of_image(whole.gather),
                pixels = pixels_of_image(problem_.gather);
  problem_.m = whole.m / all_pixels * pixels;
  for (Matrix* each : {&source_.scales, &source_.zero_points}) {
    if (each->is_present() && !each->row.is_constant())
      each->row.run = each->row.run / all_pixels * pixels;
  }
  list_columns(taps);
}

void Phase::list_columns(const Selection (&taps)[kSpatialAxes]) {
  const int32_t channels = problem_.gather.channels;
  for (int32_t k = 0; k < problem_.k; k += channels) {
    const PatchElement element = problem_.gather.patch_element(k);
    int32_t tap = 0;
    for (int i = 0; i < kSpatialAxes; ++i) {
      tap = tap * taps[i].extent + taps[i].first + element.tap[i] * taps[i].step;
    }
    columns_.push_back(tap * channels);
  }
}

Phase::Line Phase::line_from(int32_t row) const {
  constexpr int kLast = kSpatialAxes - 1;
  const Pixel pixel = problem_.gather.pixel(row);
  int32_t first = pixel.image;
  FB_UNROLL
  for (int i = 0; i < kSpatialAxes; ++i) {
    const Selection& each = positions_[i];
    first = first * each.extent + each.first + pixel.position[i] * each.step;
  }
  return {first, positions_[kLast].step,
          problem_.gather.axes[kLast].positions - pixel.position[kLast]};
}

Window Phase::first_taps(Window window) const {
  const int32_t channels = problem_.gather.channels, skipped = window.first_column % channels;
  const int32_t* column = &columns_[window.first_column / channels];
  window.first_column = *column + skipped;
  int32_t count = channels - skipped;
  for (; count < window.columns && column[1] == *column + channels; ++column) count += channels;
  window.columns = std::min(window.columns, count);
  return window;
}

}  // namespace fewbits::gemm::cpu
