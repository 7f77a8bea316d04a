// Shares one pass over an activation out among threads.
#pragma once

#include <algorithm>

#include "numeric/prelude.h"
#include "runtime/threads.h"

namespace fewbits::quant::cpu {

// Runs body(first, end, thread) over `count` items, each of which is `weight` elements of work.
// Every range starts at a multiple of `multiple`.
template <class Body>
void share_out(int threads, int64_t count, int64_t weight, int64_t multiple, Body body) {
  // A task prefetches only for itself, so it must be long. Several let a late thread do fewer.
  constexpr int64_t kLeastElements = 64 * 1024, kTasksPerThread = 8;
  threads = std::max(threads, 1);
  const int64_t wanted =
      std::max(ceil_div(kLeastElements, weight), ceil_div(count, threads * kTasksPerThread));
  const int64_t length = round_up(wanted, multiple);
  runtime::parallel_for(threads, ceil_div(count, length), [&](int64_t task, int thread) {
    body(task * length, std::min((task + 1) * length, count), thread);
  });
}

}  // namespace fewbits::quant::cpu
