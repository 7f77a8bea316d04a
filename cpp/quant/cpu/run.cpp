// Shares a quantization out among threads. Where blocks are small, a task measures some and
// converts them while they are still in cache; otherwise each step is a pass of its own.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>

#include "quant/cpu/pool.h"

namespace fewbits::quant::cpu {
namespace {

constexpr int64_t kLargestFusedTask = 4 * 1024 * 1024;

// Cuts a tensor into pieces that are contiguous in both their elements and their blocks: some
// bands of rows, each one block high, or a part of a long band that is one row high.
class Slabs {
 public:
  struct Slab {
    int64_t first, end, first_block, end_block;
  };

  static std::optional<Slabs> cut(const Blocking& blocking, int threads) {
    if (blocking.block[0] > 1) return std::nullopt;
    Slabs slabs(blocking);
    const int64_t elements = slabs.bands_ * blocking.block[1] * slabs.width_;
    const bool starves = elements > 2 * kTaskElements && slabs.count() < 2 * threads;
    if (elements > kLargestFusedTask || starves) return std::nullopt;
    return slabs;
  }

  int64_t count() const { return ceil_div(all_bands(), bands_) * parts_; }

  Slab operator[](int64_t index) const {
    const int64_t band = index / parts_ * bands_, column = index % parts_ * width_;
    const int64_t last_band = std::min(band + bands_, all_bands()) - 1;
    const int64_t end_column = std::min(column + width_, b_.sizes[2]);
    return {first_row(band) * b_.sizes[2] + column,
            (first_row(last_band + 1) - 1) * b_.sizes[2] + end_column,
            band * b_.grid[2] + column / b_.block[2],
            last_band * b_.grid[2] + ceil_div(end_column, b_.block[2])};
  }

 private:
  explicit Slabs(const Blocking& blocking) : b_(blocking), width_(blocking.sizes[2]) {
    if (b_.block[1] == 1 && width_ > kTaskElements) {
      // A part ends with a block and on a byte: after whole rows of codes, or a multiple of eight.
      const int64_t codes = b_.row_length < width_ ? b_.row_length : 8;
      width_ = std::min(width_, round_up(kTaskElements, std::lcm(b_.block[2], codes)));
    }
    parts_ = ceil_div(b_.sizes[2], width_);
    bands_ = std::clamp<int64_t>(kTaskElements / (b_.block[1] * b_.sizes[2]), 1, all_bands());
  }

  int64_t all_bands() const { return b_.grid[0] * b_.grid[1]; }
  int64_t first_row(int64_t band) const {
    return band / b_.grid[1] * b_.sizes[1] + band % b_.grid[1] * b_.block[1];
  }

  const Blocking& b_;
  int64_t width_, parts_, bands_;
};

float choose_global(const Scaling& scaling, const Operands& operands, int threads) {
  if (!scaling.has_global) return 1;
  const Given& given = operands.given_global;
  const float largest = given.is_present
                            ? 0
                            : measure_tensor(operands.input_type, operands.input,
                                             operands.blocking.elements(), false, threads)
                                  .highest;
  store_global(scaling.format.bits, operands,
               given.is_present ? accept_global(given.at(0))
                                : derive_global(scaling.global_target, largest));
  return *operands.global;
}

}  // namespace

ScaleRoom prepare_scales(Operation operation, const Recipe& recipe, Operands& operands,
                         int threads) {
  ScaleRoom room;
  if (operation == Operation::kFakeQuantize) {
    room.scratch.reset(new uint8_t[scratch_bytes(recipe, operands)]);
    place_scratch(recipe, room.scratch.get(), operands);
  }
  if (recipe.scaling.zero_point != ZeroPoint::kNone) {
    std::memset(operands.zero_points, 0, zero_point_bytes(recipe.element->codec, operands));
  }
  room.global = choose_global(recipe.scaling, operands, threads);
  return room;
}

void run(Operation operation, const Recipe& recipe, Operands operands, int threads) {
  const Scaling& scaling = recipe.scaling;
  const Blocking& blocking = operands.blocking;
  WorkerPool pool(operands, threads);
  ScaleRoom room;
  if (scaling.is_scaled && operation != Operation::kDequantize) {
    room = prepare_scales(operation, recipe, operands, threads);
    const float global = room.global;
    const bool has_zeros = scaling.zero_point != ZeroPoint::kNone;
    const bool measures = measures_blocks(scaling, operands) ||
                          marks_blocks(scaling, recipe.element->codec, operands);

    if (const std::optional<Slabs> slabs = Slabs::cut(blocking, threads)) {
      // The next slab is fetched from memory while one is converted.
      return pool.run_in_stretches(
          slabs->count(), [&](int64_t index, Worker& worker, KeyArray& keys) {
            Slabs::Slab slab = (*slabs)[index];
            if (operation == Operation::kQuantize) {
              const int done = worker.quantize_at_once(recipe, slab.first_block, slab.end_block);
              slab.first += done * kMicroBlock, slab.first_block += done;
              if (slab.first == slab.end) return;
            }
            keys.reset(slab.end_block - slab.first_block, has_zeros);
            if (measures) worker.measure(slab.first, slab.end, slab.first_block, keys.from(0));
            worker.choose(recipe, global, slab.first_block, slab.end_block, keys.from(0));
            worker.convert(operation, recipe, slab.first, slab.end, /*fetches_next=*/true);
          });
    }

    KeyArray keys = measures ? pool.measure(has_zeros) : KeyArray();
    if (!measures) keys.reset(blocking.blocks(), has_zeros);
    const int64_t batch = scaling.searches ? 1 : kTaskElements;
    pool.run(ceil_div(blocking.blocks(), batch), [&](int64_t task, Worker& worker, KeyArray&) {
      const int64_t first = task * batch, end = std::min(first + batch, blocking.blocks());
      worker.choose(recipe, global, first, end, keys.from(first));
    });
  }
  pool.run_over_elements([&](int64_t first, int64_t end, Worker& worker, KeyArray&) {
    worker.convert(operation, recipe, first, end, /*fetches_next=*/false);
  });
}

void min_max(FloatType type, const void* input, int64_t count, void* output, int threads) {
  const Range<float> range = measure_tensor(type, input, count, true, threads);
  store_range(type, output, range);
}

}  // namespace fewbits::quant::cpu
