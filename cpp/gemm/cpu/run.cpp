// Deals a problem's parts out to threads and kernels.
#include <algorithm>
#include <vector>

#include "gemm/cpu/general.h"
#include "gemm/run_cpu.h"
#include "runtime/threads.h"

namespace fewbits::gemm {
namespace {

// Whether tiles that start at multiples of 8 rows and columns never write to the same byte.
bool tiles_own_their_bytes(const Problem& problem) {
  const Matrix& d = problem.d.values;
  const auto keeps_bytes = [](const Axis& axis) { return (axis.stride | axis.step) % 8 == 0; };
  if (!std::all_of(d.batch, d.batch + kBatchAxes, keeps_bytes)) return false;
  if (keeps_bytes(d.row)) return keeps_bytes(d.column) || d.column.run == 1;
  return keeps_bytes(d.column) && d.row.run == 1 && !problem.group_ends;
}

}  // namespace

void run_cpu(const Problem& problem, const CpuLaunch& launch) {
  const int threads = tiles_own_their_bytes(problem) ? std::max(launch.threads, 1) : 1;
  std::vector<Part> parts;
  int64_t all_rows = 0;
  for (int32_t index = 0, end = 0; index < problem.parts(); ++index) {
    const Part part = problem.part(index, end);
    end = part.end_row;
    all_rows += part.end_row - part.first_row;
    if (part.end_row > part.first_row) parts.push_back(part);
  }
  // A part that is a small share of the whole gets one thread; the others get all of them in turn.
  const auto large = std::partition(parts.begin(), parts.end(), [&](const Part& part) {
    return int64_t{part.end_row - part.first_row} * 4 * threads <= all_rows;
  });
  runtime::parallel_for(threads, large - parts.begin(),
                        [&](int64_t task, int) { cpu::multiply_general(problem, parts[task], 1); });
  for (auto part = large; part != parts.end(); ++part) {
    cpu::multiply_general(problem, *part, threads);
  }
}

}  // namespace fewbits::gemm
