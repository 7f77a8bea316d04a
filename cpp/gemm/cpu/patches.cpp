#include "gemm/cpu/patches.h"

#include <algorithm>
#include <cstring>

#include "gemm/cpu/phase.h"
#include "gemm/cpu/scratch.h"

namespace fewbits::gemm::cpu {
namespace {

// Copies of this many bytes are still in L1 when they are widened.
constexpr int kBytesAtOnce = 12 << 10;
// This many pixels of a gathered B are transposed at a time.
constexpr int kStrip = 4 * kSpareWords;

// A first layer's runs are some 20 bytes long, so a call of memcpy would cost more than the copy.
FB_INLINE void copy_runs(Rows<uint8_t> to, Rows<const uint8_t> from, int count, int length) {
  const auto in_pieces = [&](int size) __attribute__((always_inline)) {
    for (int i = 0; i < count; ++i) {
      __builtin_memcpy(to[i], from[i], size);
      __builtin_memcpy(to[i] + length - size, from[i] + length - size, size);
    }
  };
  if (length > 64 || length < 2) {
    for (int i = 0; i < count; ++i) std::memcpy(to[i], from[i], length);
  } else if (length >= 16) {
    length >= 32 ? in_pieces(32) : in_pieces(16);
  } else {
    length >= 8 ? in_pieces(8) : length >= 4 ? in_pieces(4) : in_pieces(2);
  }
}

// Returns scratch memory for the copies of some of the pixels, and how many pixels it holds.
std::pair<Rows<uint8_t>, int> room_for(const Window& pixels, int64_t bytes) {
  thread_local Scratch scratch;
  const int64_t pitch = round_up(bytes, 64);
  const int count = static_cast<int>(std::clamp<int64_t>(kBytesAtOnce / pitch, 1, pixels.rows));
  return {scratch.reserve_rows<uint8_t>(count, pitch), count};
}

}  // namespace

int64_t last_tap_of(const Gather& gather, int32_t index) {
  const Pixel pixel = gather.pixel(index);
  int64_t bit = pixel.image * gather.image_stride;
  for (int axis = 0; axis < kSpatialAxes; ++axis) {
    const GatherAxis& each = gather.axes[axis];
    int32_t at = pixel.position[axis] * each.step + each.origin +
                 std::max((each.taps - 1) * each.tap_step, 0);
    if (each.divisor != 1) at /= each.divisor;
    bit += std::clamp(at, 0, each.extent - 1) * each.stride;
  }
  return bit / 8;
}

void PatchWalk::aim(const Gather& gather, int element_bytes, int32_t first, int count) {
  gather_ = &gather;
  bits_ = 8 * element_bytes;
  columns_ = count;
  for (int axis = 0; axis < kSpatialAxes; ++axis) {
    const GatherAxis& each = gather.axes[axis];
    const int64_t span = int64_t{each.taps - 1} * each.tap_step;
    const int64_t before = -(each.origin + std::min<int64_t>(span, 0));
    const int64_t room = each.extent - (each.origin + std::max<int64_t>(span, 0));
    inside_[axis] = {
        ceil_div(std::max<int64_t>(before, 0), each.step),
        ceil_div(std::clamp<int64_t>(room, 0, int64_t{each.positions} * each.step), each.step)};
    if (each.divisor != 1) inside_[axis] = {};
    steps_[axis] = each.step * (each.stride / 8);
  }
  taps_.clear();
  runs_.clear();
  joined_.clear();
  PatchElement element = gather.patch_element(first);
  for (int done = 0, length; done < count; done += length) {
    length = std::min(gather.channels - element.channel, count - done);
    Run run{int64_t{element.channel} * element_bytes, done * element_bytes, length * element_bytes};
    for (int axis = 0; axis < kSpatialAxes; ++axis) {
      const GatherAxis& each = gather.axes[axis];
      run.from += (int64_t{element.tap[axis]} * each.tap_step + each.origin) * (each.stride / 8);
    }
    taps_.push_back(element);
    runs_.push_back(run);
    if (!joined_.empty() && joined_.back().from + joined_.back().length == run.from) {
      joined_.back().length += run.length;
    } else {
      joined_.push_back(run);
    }
    element.channel = 0;
    for (int axis = kSpatialAxes - 1; axis >= 0 && ++element.tap[axis] == gather.axes[axis].taps;) {
      element.tap[axis--] = 0;
    }
  }
}

const char* Patches::obstacle(const Problem& problem, Arithmetic arithmetic) {
  const bool is_a = problem.gather.operand == Gathered::kA;
  const Operand& operand = is_a ? problem.a : problem.b;
  const Element& element = operand.values.element;
  if (arithmetic == Arithmetic::kFloat) {
    const bool is_plain = element.storage == Storage::kFloat32 ||
                          element.storage == Storage::kBfloat16 ||
                          element.storage == Storage::kFloat16;
    return is_plain && !operand.scales.is_present()
               ? nullptr
               : "patches of floats are gathered from float32, bfloat16 or float16";
  }
  const Matrix& zeros = operand.zero_points;
  if (element.bits != 8) return "patches of integers are gathered from 8 bits";
  if (!zeros.column.is_constant() || !(is_a || zeros.row.is_constant())) {
    return "the zero point changes within a patch";
  }
  if (has_phases(problem) && !(Phase::keeps_images_whole(problem.gather, zeros) &&
                               Phase::keeps_images_whole(problem.gather, operand.scales))) {
    return "the scale changes within an image";
  }
  return nullptr;
}

Patches::Patches(const Kernels& kernels, const Operand& operand, const Gather& gather)
    : Source(kernels, operand), gather_(gather), element_bytes_(operand.values.element.bits / 8) {
  int64_t length = gather.channels;
  for (const GatherAxis& axis : gather.axes) length *= axis.taps;
  if (gather.operand == Gathered::kA && length <= kChunkWords) {
    whole_walk_.emplace().aim(gather, element_bytes_, 0, static_cast<int>(length));
  }
}

// Earlier pixels have brought in most of these patches. The rest lies along their last taps' path.
PrefetchRange Patches::upcoming(const Window& window) const {
  const GatherAxis& along = gather_.axes[kSpatialAxes - 1];
  const bool skips_nothing = along.stride == gather_.channels * 8 * int64_t{element_bytes_} &&
                             along.step <= along.taps && along.divisor == 1;
  if (gather_.operand != Gathered::kA || window.first_column > 0 || !skips_nothing) return {};
  const int64_t first = last_tap_of(gather_, window.first_row);
  const int64_t span = last_tap_of(gather_, window.first_row + window.rows - 1) - first;
  const int bytes = static_cast<int>(
      std::clamp<int64_t>(ceil_div(span, window.rows), 0, window.columns * element_bytes_));
  const Matrix& matrix = values.matrix();
  return {{matrix.data + matrix.offset(window.batch, 0, 0) / 8 + first, bytes}, window.rows, bytes};
}

Window Patches::by_pixel(const Window& window) const {
  if (gather_.operand == Gathered::kA) return window;
  return {window.batch, window.first_column, window.columns, window.first_row, window.rows};
}

const PatchWalk& Patches::walk_of(const Window& pixels) const {
  if (whole_walk_ && whole_walk_->columns() == pixels.columns) return *whole_walk_;
  thread_local PatchWalk walk;
  walk.aim(gather_, element_bytes_, pixels.first_column, pixels.columns);
  return walk;
}

template <class Found, class Padded>
void Patches::for_each_run(const PatchWalk& walk, const Window& pixels, Found found,
                           Padded padded) const {
  const uint8_t* source = values.matrix().data + values.matrix().offset(pixels.batch, 0, 0) / 8;
  const Matrix& zeros = zero_points.matrix();
  const bool zeros_are_equal = zero_points.rows_are_equal();
  const int first_zero = load_or(0, zeros, pixels.batch, 0, 0);
  walk.for_each_run(
      pixels.first_row, pixels.rows,
      [&](int i, int count, int64_t offset, int64_t step, PatchWalk::Run run)
          __attribute__((always_inline)) {
            if (offset != kPadding) return found(i, count, {source + offset, step}, run);
            const int32_t row = pixels.first_row + i;
            padded(i, zeros_are_equal ? first_zero : load_or(0, zeros, pixels.batch, row, 0), run);
          });
}

void Patches::copy(const PatchWalk& walk, const Window& pixels, Rows<uint8_t> out) const {
  for_each_run(
      walk, pixels,
      [&](int i, int count, Rows<const uint8_t> from, PatchWalk::Run run) __attribute__((
          always_inline)) { copy_runs(out.from(i, run.to), from, count, run.length); },
      [&](int i, int zero, PatchWalk::Run run) { std::memset(out[i] + run.to, zero, run.length); });
}

void Patches::copy_words(const PatchWalk& walk, const Window& pixels, IntegerForm form,
                         Rows<int32_t> out) const {
  for (int i = 0; pixels.columns % 4 != 0 && i < pixels.rows; ++i) out[i][pixels.columns / 4] = 0;
  // A run spills zeros into the next, which then overwrites them.
  const Rows<uint8_t> bytes = as_bytes(out);
  for_each_run(
      walk, pixels,
      [&](int i, int count, Rows<const uint8_t> from, PatchWalk::Run run) {
        kernels_.fill_words(form, from, count, run.length, bytes.from(i, run.to));
      },
      [&](int i, int zero, PatchWalk::Run run) {
        std::memset(bytes[i] + run.to, zero + form.shift(), run.length);
      });
}

void Patches::decode(const PatchWalk& walk, const Window& pixels, Rows<float> out) const {
  if (element_bytes_ == 4) return copy(walk, pixels, as_bytes(out));
  const auto [codes, at_once] = room_for(pixels, 2 * int64_t{pixels.columns});
  for (int row = 0; row < pixels.rows; row += at_once) {
    const Window some = pixels.some_rows(row, at_once);
    copy(walk, some, codes);
    kernels_.decode(values.format(), codes, some.rows, some.columns, out.from(row));
  }
}

void Patches::floats(const Window& window, Rows<float> out) const {
  const Window pixels = by_pixel(window);
  const PatchWalk& walk = walk_of(pixels);
  if (gather_.operand == Gathered::kA) return decode(walk, pixels, out);
  thread_local Scratch scratch;
  const auto strip = scratch.reserve_rows<float>(kStrip, round_up(pixels.columns, kSpareWords));
  for (int row = 0; row < pixels.rows; row += kStrip) {
    const Window some = pixels.some_rows(row, kStrip);
    decode(walk, some, strip);
    kernels_.transpose(view_as<int32_t>(strip), some.rows, some.columns,
                       view_as<int32_t>(out.from(0, row)));
  }
}

void Patches::integers(const Window& window, IntegerForm form, Rows<int32_t> out) const {
  const Window pixels = by_pixel(window);
  const PatchWalk& walk = walk_of(pixels);
  const Rows<uint8_t> words = as_bytes(out);
  if (gather_.operand == Gathered::kB) {
    thread_local Scratch scratch;
    const auto by_column = scratch.reserve_rows<uint8_t>(pixels.rows, round_up(pixels.columns, 64));
    copy(walk, pixels, by_column);
    const auto by_row = transposed_bytes(by_column, window.rows, window.columns);
    return kernels_.fill_words(form, by_row, window.rows, window.columns, words);
  }
  if (kernels_.fills_short_runs) return copy_words(walk, pixels, form, out);
  // Whole vectors are quicker to convert. The bytes that fill the last one become zeros.
  const int padded = round_up(pixels.columns, kernels_.lanes * kernels_.integers_per_word);
  const auto [bytes, at_once] = room_for(pixels, padded);
  for (int row = 0; row < at_once && padded > pixels.columns; ++row) {
    std::memset(bytes[row] + pixels.columns, form.flip ? 0x80 : form.offset,
                padded - pixels.columns);
  }
  for (int row = 0; row < pixels.rows; row += at_once) {
    const Window some = pixels.some_rows(row, at_once);
    copy(walk, some, bytes);
    kernels_.fill_words(form, bytes, some.rows, padded, words.from(row));
  }
}

}  // namespace fewbits::gemm::cpu
