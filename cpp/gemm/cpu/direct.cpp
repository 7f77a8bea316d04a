// A line is the pixels along the last spatial axis. A task takes a block of lines and a slice of
// the filters. For each line it copies the input lines that its taps meet, with their padding, so
// that the loop over the taps has no border and finds each at a constant offset.
//
// A word holds neighbouring channels if a group's channels fill words. Otherwise it holds one
// channel of several lines, so that a depthwise 3 x 3 filter takes three dot products of bytes.
#include "gemm/cpu/direct.h"

#include <algorithm>
#include <array>
#include <vector>

#include "gemm/cpu/direct_columns.h"
#include "gemm/cpu/direct_slice.h"
#include "gemm/cpu/patches.h"
#include "gemm/cpu/phase_filter.h"
#include "gemm/cpu/scratch.h"
#include "gemm/cpu/ungroup.h"
#include "gemm/cpu/writer.h"
#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

constexpr int kLast = kSpatialAxes - 1;
// A block's sums and its copy of the input stay in L1.
constexpr int kBlockSums = 64 * kSliceFilters, kMostBlockPixels = 128;
// The input of this many blocks stays in L2 from one slice to the next.
constexpr int kMostBlocks = 16;
// This bounds the scratch memory, and keeps integer sums within int32.
constexpr int kMostTerms = 4096;
// Panels are faster for groups with more filters and more channels than these.
constexpr int kMostFilters = 32, kFewChannels = 8;
// Waking the other threads takes as long as this many products.
constexpr int64_t kWorthThreads = 1 << 17;

// Returns how many pixels of a line a block takes.
int pixels_of_block(int32_t positions, int most) {
  const int pixels = ceil_div(positions, ceil_div(positions, most));
  return pixels == positions || pixels % 7 == 0 ? pixels : round_up(pixels, 8);
}

// Joins rows that touch, and widens others so that a prefetch of every 64th byte meets all their
// lines.
PrefetchRange by_cache_lines(PrefetchRange range) {
  if (range.bytes >= range.rows.pitch) {
    return {{range.rows.data, 64}, static_cast<int>(range.row_count * range.rows.pitch / 64), 64};
  }
  range.bytes += (reinterpret_cast<uintptr_t>(range.rows.data) | range.rows.pitch) % 64 != 0;
  return range;
}

class DirectKernel {
 public:
  DirectKernel(const Kernels& kernels, const Problem& flat, const Phase* phase, int filters)
      : kernels_(kernels),
        flat_(flat),
        along_(flat.gather.axes[kLast]),
        a_(kernels, flat.a),
        b_(kernels, flat.b),
        writer_(kernels, flat, a_, b_, phase),
        filters_(filters),
        channels_(flat.gather.channels),
        line_taps_(flat.k / channels_ / along_.taps),
        has_own_words_(b_.values.format().is_signed && !b_.zero_points.has_effect()),
        per_word_(flat.sum != Sum::kInteger ? 1
                  : has_own_words_          ? kernels.integers_per_word
                                            : 2),
        joins_lines_(channels_ % per_word_ != 0),
        is_joined_(per_word_ > 1 && (joins_lines_ || !has_own_words_)),
        slides_(per_word_ > 1 && channels_ == 1 && filters == 1 && line_taps_ == 3 &&
                along_.taps == 3 && along_.tap_step == 1 && along_.step <= 2),
        copies_(joins_lines_ ? ceil_div(line_taps_, per_word_) : line_taps_),
        group_words_(joins_lines_ ? channels_ : channels_ / per_word_),
        words_(copies_ * along_.taps * group_words_),
        most_pixels_(std::min(kBlockSums / std::min(flat.n, kSliceFilters), kMostBlockPixels)),
        pixels_(pixels_of_block(along_.positions, most_pixels_)),
        lines_(pixels_ < along_.positions ? 1 : most_pixels_ / pixels_),
        across_(ceil_div(along_.positions, pixels_)),
        columns_(along_, pixels_),
        plane_pitch_((lines_ * copies_ * columns_.count() + DirectSums::kMostTilePixels) *
                     kernels.lanes) {
    if (phase) phase_filter_.emplace(kernels, flat.b, b_, *phase);
    lay_out_words();
    bundle_taps();
  }

  void run(int threads) const {
    const int64_t slices = ceil_div(flat_.n, kSliceFilters);
    const int64_t blocks = ceil_div(int64_t{flat_.m} / along_.positions, lines_) * across_;
    if (int64_t{flat_.m} * flat_.n < kWorthThreads / flat_.k) threads = 1;
    // Given enough blocks, a task takes every slice of its own, so that threads share no cache
    // line.
    const int64_t ranges = std::min<int64_t>(blocks, 2 * threads);
    const bool takes_all = blocks >= 4 * ranges;
    const int64_t shares =
        takes_all ? std::max(ranges, blocks / kMostBlocks) : ceil_div(ranges, slices);
    const int64_t in_task = takes_all ? slices : 1, across = slices / in_task;
    runtime::parallel_for(threads, shares * across, [&](int64_t task, int) {
      const int64_t share = task / across, first = task % across;
      for (int64_t index = first; index < first + in_task; ++index) {
        const Slice slice(index, flat_.n, filters_, group_words_, kernels_.lanes);
        multiply_blocks(slice, pack(slice), blocks * share / shares, blocks * (share + 1) / shares);
      }
    });
  }

 private:
  void lay_out_words() {
    const int line_terms = along_.taps * channels_;
    for (int word = 0; is_joined_ && word < words_; ++word) {
      for (int i = 0; i < per_word_; ++i) {
        const int term = joins_lines_
                             ? (word / line_terms * per_word_ + i) * line_terms + word % line_terms
                             : word * per_word_ + i;
        terms_.push_back(term < flat_.k ? term : -1);
      }
    }
  }

  // Floats are not bundled, since their sums take the words in order.
  void bundle_taps() {
    const int lanes = kernels_.lanes, taps = along_.taps;
    const bool are_adjacent =
        per_word_ > 1 && along_.tap_step != 0 && along_.step % along_.tap_step == 0;
    next_tap_ = are_adjacent ? along_.step / along_.tap_step : taps;
    const auto is_tap = [&](int64_t tap) { return tap >= 0 && tap < taps; };
    // This is the size of the bundle that starts at each tap, or 0.
    std::vector<int> sizes(taps);
    for (int first = 0; first < taps; ++first) {
      if (is_tap(first - next_tap_)) continue;
      for (int64_t tap = first, rank = 0; is_tap(tap); tap += next_tap_, ++rank) {
        ++sizes[tap - rank % kMostBundleTaps * next_tap_];
      }
    }
    bundles_.reserve(words_);
    for (int size = 1; size <= kMostBundleTaps; ++size) {
      for (int index = 0; index < copies_ * taps; ++index) {
        const int column =
            (index / taps * columns_.count() + columns_.of_tap(index % taps)) * lanes;
        for (int j = 0; sizes[index % taps] == size && j < group_words_; ++j) {
          bundles_.push_back({(index * group_words_ + j) * lanes, column,
                              column + j / lanes * plane_pitch_ + j % lanes, j});
        }
      }
      bundle_ends_[size] = bundles_.size();
    }
  }

  // Returns the weights as [vector][word][lane].
  Rows<const int32_t> pack(const Slice& slice) const {
    thread_local Scratch row_scratch, turned_scratch, scratch;
    const int lanes = kernels_.lanes;
    const int count = is_joined_ ? flat_.k : words_, room = round_up(count, kSpareWords);
    auto rows = row_scratch.reserve_rows<int32_t>(kSliceFilters + lanes, room + kSpareWords);
    // Rows without gaps are decoded as one stream.
    if (is_joined_ && !phase_filter_ && is_k_major(flat_.b.values) && !b_.zero_points.has_effect())
      rows.pitch = count;
    const Window window{{}, slice.first, slice.count, 0, flat_.k};
    const Source& b = phase_filter_ ? *phase_filter_ : b_;
    if (per_word_ == 1) {
      b.floats(window, view_as<float>(rows));
    } else if (is_joined_) {
      b.centred(window, view_as<float>(rows));
    } else {
      b.integers(window, {true, false}, rows);
    }
    std::fill(rows[slice.count], rows[slice.vectors[slice.vector_count - 1].first + lanes], 0);
    const auto turned = turned_scratch.reserve_rows<int32_t>(room, lanes);
    // The sliding loop may take a fourth vector beside three.
    const auto out =
        scratch.reserve_rows<int32_t>(slice.vector_count + 1, round_up(words_, lanes) * lanes);
    for (int v = 0; v < slice.vector_count; ++v) {
      kernels_.transpose(rows.from(slice.vectors[v].first), lanes, count,
                         is_joined_ ? turned : Rows<int32_t>{out[v], lanes});
      if (!is_joined_) continue;
      kernels_.direct.join_rows(view_as<float>(turned).data, terms_.data(), per_word_, words_,
                                out[v]);
    }
    return out;
  }

  // Returns the first byte of the input line that one of a line's taps meets, or null for padding.
  const uint8_t* input_line(const Pixel& pixel, int tap) const {
    const GatherAxis &depth = flat_.gather.axes[0], &height = flat_.gather.axes[1];
    if (tap >= line_taps_) return nullptr;
    const int deep = depth.taps == 1 ? 0 : tap / height.taps;
    const int64_t z = depth.coordinate(pixel.position[0], deep);
    const int64_t y = height.coordinate(pixel.position[1], tap - deep * height.taps);
    if (z < 0 || y < 0) return nullptr;
    return flat_.a.values.data +
           (pixel.image * flat_.gather.image_stride + z * depth.stride + y * height.stride) / 8;
  }

  // Fills in what all the lines share.
  LineCopy line_copy() const {
    const Element& element = flat_.a.values.element;
    const bool is_signed = per_word_ == 4 && kernels_.signs == Signs::kBothSigned;
    LineCopy copy{};
    copy.storage = element.storage, copy.per_word = per_word_, copy.joins_lines = joins_lines_;
    copy.flip = per_word_ > 1 && is_signed != (element.storage == Storage::kSigned) ? 0x80 : 0;
    copy.zeros = static_cast<uint8_t>(load_or(0, flat_.a.zero_points, {}, 0, 0) ^ copy.flip) *
                 (per_word_ == 4 ? 0x01010101 : 0x00010001);
    int64_t bits = flat_.gather.pixel(flat_.m - 1).image * flat_.gather.image_stride +
                   int64_t{flat_.n} / filters_ * channels_ * element.bits;
    for (const GatherAxis& axis : flat_.gather.axes) bits += (axis.extent - 1) * axis.stride;
    copy.end = flat_.a.values.data + bits / 8;
    return copy;
  }

  void copy_lines(LineCopy& copy, int32_t first_line, int lines, Rows<int32_t> planes) const {
    const int at_once = joins_lines_ ? per_word_ : 1;
    copy.out = planes;
    for (int line = 0; line < lines; ++line) {
      const Pixel pixel = flat_.gather.pixel((first_line + line) * along_.positions);
      for (int tap = 0; tap < line_taps_; tap += at_once) {
        for (int i = 0; i < at_once; ++i) copy.lines[i] = input_line(pixel, tap + i);
        copy.line_count = std::min(at_once, line_taps_ - tap);
        kernels_.direct.copy_line(copy);
        copy.out.data += columns_.count() * kernels_.lanes;
      }
    }
  }

  // Computes a block's sums with the sliding loop, unless that would read past the end of the
  // input.
  bool slide(const Slice& slice, Rows<const int32_t> weights, const LineCopy& copy,
             const Window& block, int pixels, int32_t* sums) const {
    SlidingSums job{};
    job.per_word = per_word_, job.flip = copy.flip, job.zeros = copy.zeros;
    job.stride = along_.stride / 8, job.extent = along_.extent, job.step = along_.step;
    job.pixels = pixels, job.vectors = slice.vector_count, job.weights = weights, job.sums = sums;
    job.ahead = (2 + 16 / along_.positions) * along_.step * (flat_.gather.axes[1].stride / 8);
    const int64_t reach = (along_.extent - 1) * job.stride + slice.first + kSliceFilters;
    for (int done = 0; done < block.rows; done += pixels, job.sums += pixels * DirectSums::kPitch) {
      const Pixel pixel = flat_.gather.pixel(block.first_row + done);
      job.first = pixel.position[kLast] * along_.step + along_.origin;
      for (int i = 0; i < 3; ++i) {
        const uint8_t* const line = input_line(pixel, i);
        if (line && copy.end - line < reach) return false;
        job.lines[i] = line ? line + slice.first : nullptr;
      }
      kernels_.direct.slide(job);
    }
    return true;
  }

  // Returns the memory of the input and of the result that the block after `done` needs first.
  std::array<PrefetchRange, 2> upcoming(const Window& done, const LineCopy& copy,
                                        int input_bytes) const {
    Window next = done;
    next.first_row += done.rows, next.rows = std::min(done.rows, flat_.m - next.first_row);
    const int64_t stride = along_.stride / 8;
    if (next.rows == 0 || stride == 0) return {};
    const int64_t first = last_tap_of(flat_.gather, next.first_row - 1) + stride;
    const int64_t pixels =
        (last_tap_of(flat_.gather, next.first_row + next.rows - 1) - first) / stride + 1;
    const uint8_t* const start = flat_.a.values.data + first + *copy.plane_offsets;
    const int count = static_cast<int>(std::clamp<int64_t>(pixels, 0, 8 * next.rows));
    return {by_cache_lines({{start, stride}, count, input_bytes}),
            by_cache_lines(writer_.upcoming(next))};
  }

  void multiply_blocks(const Slice& slice, Rows<const int32_t> weights, int64_t first_block,
                       int64_t end_block) const {
    thread_local Scratch plane_scratch, offset_scratch, sum_scratch;
    thread_local std::vector<ColumnRun> runs;
    const auto planes = plane_scratch.reserve_rows<int32_t>(slice.planes, plane_pitch_);
    const auto sums = sum_scratch.reserve_rows<int32_t>(
        lines_ * pixels_ + DirectSums::kMostTilePixels, DirectSums::kPitch);
    LineCopy copy = line_copy();
    const int word_bytes = joins_lines_ ? 1 : per_word_ * flat_.a.values.element.bits / 8;
    int32_t* const offsets = offset_scratch.reserve<int32_t>(slice.planes);
    for (int i = 0; i < slice.planes; ++i) offsets[i] = slice.plane_words[i] * word_bytes;
    copy.plane_offsets = offsets, copy.planes = slice.planes;
    const int groups = (slice.first + slice.count - 1) / filters_ - slice.first / filters_ + 1;
    const int input_bytes = groups * group_words_ * word_bytes;
    DirectSums job{};
    job.per_word = per_word_, job.words = words_, job.zeros = copy.zeros;
    for (int size = 0; size <= kMostBundleTaps; ++size)
      job.starts[size] = bundles_.data() + bundle_ends_[size];
    job.tap_step = next_tap_ * group_words_ * kernels_.lanes;
    job.line_step = copies_ * columns_.count() * kernels_.lanes;
    ColumnOperands epilogue;
    writer_.read_column_operands({{}, 0, 1, slice.first, slice.count}, epilogue);

    bool has_runs = false;
    for (int64_t block = first_block; block < end_block; ++block) {
      const int32_t first_line = block / across_ * lines_, first_pixel = block % across_ * pixels_;
      job.lines = std::min(lines_, flat_.m / along_.positions - first_line);
      job.pixels = std::min(pixels_, along_.positions - first_pixel);
      const Window results{{},
                           first_line * along_.positions + first_pixel,
                           job.lines * job.pixels,
                           slice.first,
                           slice.count};
      if (slides_ && slide(slice, weights, copy, results, job.pixels, sums.data)) {
        writer_.write(results, sums, epilogue);
        continue;
      }
      if (across_ > 1 || !has_runs) columns_.find_runs(first_pixel, runs);
      has_runs = true;
      copy.runs = runs.data(), copy.run_count = runs.size();
      copy_lines(copy, first_line, job.lines, planes);
      const auto [input, output] = upcoming(results, copy, input_bytes);
      // The last vector prefetches the result, and the others share the input.
      const int sharers = std::max(slice.vector_count - 1, 1),
                share = ceil_div(input.row_count, sharers);
      for (int v = 0; v < slice.vector_count; ++v) {
        job.upcoming =
            v < sharers ? PrefetchRange{input.rows.from(v * share), share, input.bytes} : output;
        const auto [first, count, plane] = slice.vectors[v];
        job.picks = slice.picks + first;
        const bool is_one_group = job.picks[0] == job.picks[count - 1];
        job.reading = is_one_group                         ? Reading::kBroadcast
                      : filters_ == 1 && group_words_ == 1 ? Reading::kWhole
                                                           : Reading::kPicked;
        job.inputs = planes[plane] + (is_one_group ? job.picks[0] : 0);
        job.weights = weights[v], job.sums = sums.data + first;
        kernels_.direct.add_taps(job);
      }
      writer_.write(results, sums, epilogue);
    }
    plane_scratch.release_if_large();
  }

  const Kernels& kernels_;
  const Problem& flat_;
  const GatherAxis along_;
  const Source a_, b_;
  std::optional<PhaseFilter> phase_filter_;
  const Writer writer_;
  const int filters_, channels_;  // One group has this many of each.
  const int line_taps_;           // The outer spatial axes have this many taps together.
  const bool has_own_words_;      // The weights' codes need no change.
  const int per_word_;
  const bool joins_lines_;
  const bool is_joined_;           // The weights' words are put together from floats.
  const bool slides_;              // The sliding loop takes all but the last lines of the input.
  const int copies_;               // Each line of the result needs this many copied lines.
  const int group_words_, words_;  // These count the words of a group's pixel, and of a filter.
  const int most_pixels_, pixels_, lines_;  // A block has so many lines of so many pixels.
  const int across_;                        // A line has this many blocks.
  const Columns columns_;
  const int plane_pitch_;
  int64_t next_tap_;  // This many taps on, a tap meets the next column.
  std::vector<Bundle> bundles_;
  int bundle_ends_[kMostBundleTaps + 1] = {};
  std::vector<int32_t> terms_;  // This is the k of each integer of each word.
};

}  // namespace

bool has_narrow_groups(const Problem& problem) {
  return problem.gather.operand == Gathered::kA && problem.parts() > 1 &&
         (problem.n <= kMostFilters || problem.gather.channels <= kFewChannels);
}

bool suits_direct(const Problem& problem, Arithmetic arithmetic) {
  const Operand& a = problem.a;
  const Axis& across = a.values.batch[kBatchAxes - 1];
  const int32_t channels = problem.gather.channels;
  return has_narrow_groups(problem) && problem.parts() == problem.batch_shape[kBatchAxes - 1] &&
         problem.k <= kMostTerms && channels <= kMostChannels &&
         (arithmetic == Arithmetic::kFloat || arithmetic == Arithmetic::kInteger) &&
         across.run == 1 && across.stride == int64_t{channels} * a.values.element.bits &&
         a.scales.batch[kBatchAxes - 1].is_constant() &&
         a.zero_points.batch[kBatchAxes - 1].is_constant() && a.zero_points.row.is_constant() &&
         has_whole_rows(problem) && int64_t{channels} * problem.parts() < INT32_MAX / 4 &&
         ungrouped(problem);
}

void multiply_direct(const Kernels& kernels, const Problem& problem, const Phase* phase,
                     int threads) {
  const std::optional<OwnedProblem> flat = ungrouped(problem);
  DirectKernel(kernels, *flat, phase, problem.n).run(threads);
}

}  // namespace fewbits::gemm::cpu
