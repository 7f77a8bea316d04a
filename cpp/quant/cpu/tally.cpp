#include "quant/cpu/tally.h"

#include "quant/cpu/pool.h"

namespace fewbits::quant::cpu {
namespace {

// Each task has sums of its own, so that the total does not depend on the threads.
template <class Count>
Sums summed(const Operands& operands, int threads, Count count) {
  const Blocking& blocking = operands.blocking;
  std::vector<Sums> parts(ceil_div(blocking.elements(), kTaskElements));
  WorkerPool(operands, threads).run(parts.size(), [&](int64_t task, Worker& worker, KeyArray&) {
    count(worker, task_border(blocking, task, kTaskElements),
          task_border(blocking, task + 1, kTaskElements), parts[task]);
  });
  Sums total{};
  for (const Sums& part : parts) {
    for (int i = 0; i < kTallyLength; ++i) total[i] += part[i];
  }
  return total;
}

}  // namespace

Sums tally_codes(const Recipe& recipe, const Operands& operands, Range<float> unclipped,
                 int threads) {
  return summed(operands, threads, [&](Worker& worker, int64_t first, int64_t end, Sums& sums) {
    worker.tally_codes(recipe, unclipped, first, end, sums);
  });
}

Sums tally_values(Values x, Values y, int64_t count, int threads) {
  const Operands operands = as_one_block(x.type, x.data, count);
  return summed(operands, threads, [&](Worker& worker, int64_t first, int64_t end, Sums& sums) {
    worker.tally_values(y, first, end, sums);
  });
}

}  // namespace fewbits::quant::cpu
