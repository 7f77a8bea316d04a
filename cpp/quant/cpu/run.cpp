// Shares a quantization out among threads. Where blocks are small, a task measures some and
// converts them while they are still in cache; otherwise each step is a pass of its own.
#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <vector>

#include "quant/cpu/worker.h"
#include "runtime/sharing.h"
#include "runtime/threads.h"

namespace fewbits::quant::cpu {
namespace {

// A task's elements stay in L2 between its two passes.
constexpr int64_t kTaskElements = 32 * 1024;
constexpr int64_t kLargestFusedTask = 4 * 1024 * 1024;

class KeyArray {
 public:
  void reset(int64_t blocks, bool has_lowest) {
    stride_ = round_up(blocks, kPadding) + kPadding;
    has_lowest_ = has_lowest;
    keys_.resize(stride_ * (has_lowest ? 2 : 1));
    // In pieces of a constant length, which compilers turn into vector stores.
    for (size_t i = 0; i < keys_.size(); i += kPadding) {
      std::fill_n(&keys_[i], kPadding, std::numeric_limits<int32_t>::min());
    }
  }

  Keys from(int64_t block) {
    return {keys_.data() + block, has_lowest_ ? keys_.data() + stride_ + block : nullptr};
  }

  void merge(const KeyArray& other) {
    for (size_t i = 0; i < other.keys_.size(); ++i) keys_[i] = std::max(keys_[i], other.keys_[i]);
  }

  bool is_empty() const { return keys_.empty(); }

 private:
  std::vector<int32_t> keys_;
  int64_t stride_ = 0;
  bool has_lowest_ = false;
};

// Runs body(task, worker, keys), each thread with a worker and keys of its own.
class WorkerPool {
 public:
  WorkerPool(const Operands& operands, int threads)
      : operands_(operands), stages_(FB_ACTIVE_ISA(kStages)), members_(std::max(threads, 1)) {}

  template <class Body>
  void run(int64_t tasks, Body body) {
    runtime::parallel_for(size(), tasks, [&](int64_t task, int thread) {
      Member& member = members_[thread];
      if (!member.worker) member.worker = std::make_unique<Worker>(operands_, stages_);
      body(task, *member.worker, member.keys);
      stages_.fence();
    });
  }

  // Runs body(first, end, worker, keys) over all the elements.
  template <class Body>
  void run_over_elements(Body body) {
    const Blocking& blocking = operands_.blocking;
    const int64_t elements = blocking.elements();
    // Long tasks keep each thread's prefetcher on one stream.
    const int64_t length =
        std::clamp<int64_t>(elements / (4 * size() * kTaskElements), 1, 16) * kTaskElements;
    const auto border = [&](int64_t task) {
      return task * length >= elements ? elements : byte_boundary_before(blocking, task * length);
    };
    run(ceil_div(elements, length), [&](int64_t task, Worker& worker, KeyArray& keys) {
      body(border(task), border(task + 1), worker, keys);
    });
  }

  // Runs body(index, worker, keys) for each index, with each thread keeping to one stretch of them.
  template <class Body>
  void run_in_stretches(int64_t count, Body body) {
    constexpr int kMostAtOnce = 8;
    const int64_t team = std::min<int64_t>(size(), count);
    std::vector<runtime::Share> shares(team);
    for (int64_t i = 0; i < team; ++i) {
      shares[i].assign(count * i / team, count * (i + 1) / team, 1, kMostAtOnce);
    }
    run(team, [&](int64_t own, Worker& worker, KeyArray& keys) {
      for (int64_t turn = 0; turn < team; ++turn) {
        runtime::Share& share = shares[(own + turn) % team];
        for (auto piece = share.take(); piece.count > 0; piece = share.take()) {
          for (int i = 0; i < piece.count; ++i) body(piece.first + i, worker, keys);
        }
      }
    });
  }

  KeyArray measure(bool has_lowest) {
    const int64_t blocks = operands_.blocking.blocks();
    run_over_elements([&](int64_t first, int64_t end, Worker& worker, KeyArray& keys) {
      if (keys.is_empty()) keys.reset(blocks, has_lowest);
      worker.measure(first, end, 0, keys.from(0));
    });
    KeyArray all;
    all.reset(blocks, has_lowest);
    for (const Member& member : members_) all.merge(member.keys);
    return all;
  }

  int size() const { return static_cast<int>(members_.size()); }

 private:
  struct Member {
    std::unique_ptr<Worker> worker;
    KeyArray keys;
  };

  const Operands& operands_;
  const Stages& stages_;
  std::vector<Member> members_;
};

Range<float> measure_tensor(FloatType type, const void* input, int64_t count, bool has_lowest,
                            int threads) {
  const Operands whole = as_one_block(type, input, count);
  KeyArray measured = WorkerPool(whole, threads).measure(has_lowest);
  const Keys keys = measured.from(0);
  return {has_lowest ? from_ordered_key<float>(~*keys.lowest) : 0,
          from_ordered_key<float>(*keys.highest)};
}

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
  store_global(scaling, operands,
               given.is_present ? accept_global(given.at(0)) : derive_global(scaling, largest));
  return *operands.global;
}

}  // namespace

void run(Operation operation, const Recipe& recipe, Operands operands, int threads) {
  const Scaling& scaling = recipe.scaling;
  const Blocking& blocking = operands.blocking;
  WorkerPool pool(operands, threads);
  std::unique_ptr<uint8_t[]> scratch;
  if (scaling.is_scaled && operation != Operation::kDequantize) {
    if (operation == Operation::kFakeQuantize) {
      scratch.reset(new uint8_t[scratch_bytes(recipe, operands)]);
      place_scratch(recipe, scratch.get(), operands);
    }
    const bool has_zeros = scaling.zero_point != ZeroPoint::kNone;
    if (has_zeros) {
      std::memset(operands.zero_points, 0, zero_point_bytes(recipe.element->codec, operands));
    }
    const float global = choose_global(scaling, operands, threads);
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
