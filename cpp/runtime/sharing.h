// These classes share out work among the threads of one parallel loop.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "numeric/prelude.h"

namespace fewbits::runtime {

// This runs a first stage of tasks within a parallel loop. A second loop would wait for every
// thread again, which on a busy machine takes a time slice. This waits only for the threads that
// hold a task.
class SharedTasks {
 public:
  explicit SharedTasks(int64_t count) : count_(count) {}

  // Returns once every task is done.
  template <class Body>
  void help(const Body& body) {
    for (int64_t task; (task = claimed_++) < count_; ++done_) {
      try {
        body(task);
      } catch (...) {
        done_ = count_;
        throw;
      }
    }
    // Yielding at once would hand the core to another process for a whole time slice.
    for (int64_t turns = 0; done_ < count_; ++turns) {
      if (turns > kPatience) std::this_thread::yield();
    }
  }

 private:
  static constexpr int64_t kPatience = 1 << 20;
  const int64_t count_;
  std::atomic<int64_t> claimed_{0}, done_{0};
};

// A share is a range of items that one thread works through, and that others steal from once their
// own are done. A thread's next piece then nearly always follows its last, so it can be prefetched.
class alignas(64) Share {
 public:
  struct Piece {
    int64_t first;
    int count;
  };

  // Pieces have `most` items, and near the end fewer, in multiples of `unit`.
  void assign(int64_t first, int64_t end, int unit, int most) {
    next_ = first, end_ = end, unit_ = unit, most_ = most;
  }

  // Returns the next piece without taking it. It is empty once all items are taken.
  Piece peek() const { return piece_at(next_); }

  Piece take() {
    for (int64_t first = next_;;) {
      const Piece piece = piece_at(first);
      if (piece.count == 0 || next_.compare_exchange_weak(first, first + piece.count)) return piece;
    }
  }

 private:
  Piece piece_at(int64_t first) const {
    const int64_t left = std::max<int64_t>(end_ - first, 0);
    const int64_t half = round_up(ceil_div(left, 2), unit_);
    return {first, static_cast<int>(std::min<int64_t>({left, half, most_}))};
  }

  std::atomic<int64_t> next_{0};
  int64_t end_ = 0;
  int unit_ = 1, most_ = 1;
};

}  // namespace fewbits::runtime
