// A pool shares passes over one tensor out among threads, each with a Worker of its own.
#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <vector>

#include "quant/cpu/worker.h"
#include "runtime/sharing.h"
#include "runtime/threads.h"

namespace fewbits::quant::cpu {

// A task's elements stay in L2 between its two passes.
inline constexpr int64_t kTaskElements = 32 * 1024;

// Returns where a task of about `length` elements starts, and the one before it ends.
inline int64_t task_border(const Blocking& blocking, int64_t task, int64_t length) {
  const int64_t elements = blocking.elements();
  return task * length >= elements ? elements : byte_boundary_before(blocking, task * length);
}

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
    run(ceil_div(elements, length), [&](int64_t task, Worker& worker, KeyArray& keys) {
      body(task_border(blocking, task, length), task_border(blocking, task + 1, length), worker,
           keys);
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
    if (size() == 1) return std::move(members_[0].keys);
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

struct ScaleRoom {
  float global = 1;
  std::unique_ptr<uint8_t[]> scratch;  // A fake quantization keeps its scales here.
};

// Does what comes before any block's scale is chosen. It clears the zero points, and stores the
// global scale.
ScaleRoom prepare_scales(Operation operation, const Recipe& recipe, Operands& operands,
                         int threads);

inline Range<float> measure_tensor(FloatType type, const void* input, int64_t count,
                                   bool has_lowest, int threads) {
  const Operands whole = as_one_block(type, input, count);
  KeyArray measured = WorkerPool(whole, threads).measure(has_lowest);
  const Keys keys = measured.from(0);
  return {has_lowest ? from_ordered_key<float>(~*keys.lowest) : 0,
          from_ordered_key<float>(*keys.highest)};
}

}  // namespace fewbits::quant::cpu
