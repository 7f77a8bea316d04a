// This file assigns a problem's parts to threads and kernels.
#include <algorithm>
#include <optional>
#include <vector>

#include "gemm/accumulate.h"
#include "gemm/cpu/accumulate.h"
#include "gemm/cpu/direct.h"
#include "gemm/cpu/gemv.h"
#include "gemm/cpu/general.h"
#include "gemm/cpu/patches.h"
#include "gemm/cpu/phase_filter.h"
#include "gemm/cpu/tensor_core_sum.h"
#include "gemm/cpu/ungroup.h"
#include "gemm/run_cpu.h"

#include "runtime/errors.h"
#include "runtime/threads.h"

namespace fewbits::gemm {
namespace {

using namespace cpu;

// Returns whether tiles that start at multiples of 8 rows and columns never share a byte.
bool tiles_own_their_bytes(const Problem& problem, const Matrix& d) {
  const auto keeps_bytes = [](const Axis& axis) { return (axis.stride | axis.step) % 8 == 0; };
  if (!std::all_of(d.batch, d.batch + kBatchAxes, keeps_bytes)) return false;
  if (keeps_bytes(d.row)) return keeps_bytes(d.column) || d.column.run == 1;
  return keeps_bytes(d.column) && d.row.run == 1 && !problem.group_ends;
}

std::vector<Part> parts_with_rows(const Problem& problem) {
  std::vector<Part> parts;
  for (int32_t index = 0, end = 0; index < problem.parts(); ++index) {
    const Part part = problem.part(index, end);
    end = part.end_row;
    if (part.end_row > part.first_row) parts.push_back(part);
  }
  return parts;
}

template <class Multiply>
void for_each_part(std::vector<Part>& parts, int threads, const Multiply& multiply) {
  int64_t all_rows = 0;
  for (const Part& part : parts) all_rows += part.end_row - part.first_row;
  // A part that is a small share of the whole gets one thread; the others get all of them in turn.
  const auto large = std::partition(parts.begin(), parts.end(), [&](const Part& part) {
    return int64_t{part.end_row - part.first_row} * 4 * threads <= all_rows;
  });
  runtime::parallel_for(threads, large - parts.begin(),
                        [&](int64_t task, int) { multiply(parts[task], 1); });
  for (auto part = large; part != parts.end(); ++part) multiply(*part, threads);
}

bool splits_scales(Bfloat16Form form) {
  return form == Bfloat16Form::kSplitsScales || form == Bfloat16Form::kSplitsGlobalScale;
}

// Returns B as the kernels read it, which `filter` holds if there is a phase.
const Source& taps_of(const Kernels& kernels, const Source& b, const Phase* phase,
                      std::optional<PhaseFilter>& filter) {
  return phase ? filter.emplace(kernels, phase->problem().b, b, *phase) : b;
}

// AMX multiplies the operands without the mantissas that would round them, and the writer applies
// those.
void multiply_split(const Problem& problem, const Phase* phase, const Product& whole,
                    const Part& part, int threads) {
  const Kernels& kernels = whole.kernels;
  const SplitOperand a(kernels, problem.a, whole.choice.forms[0]);
  const SplitOperand b(kernels, problem.b, whole.choice.forms[1]);
  const Writer writer(kernels, problem, a.deferred, b.deferred, phase, true);
  // Patches of floats have no scales.
  const Gathered gathered = problem.gather.operand;
  std::optional<PhaseFilter> filter;
  multiply_panels(
      {kernels, whole.choice, gathered == Gathered::kA ? whole.a : a.multiplied,
       gathered == Gathered::kB ? whole.b : taps_of(kernels, b.multiplied, phase, filter), writer,
       problem.b, problem.n, problem.k},
      part, threads);
}

// Runs the kernels that read Sources. If there is a phase, the problem is its own.
void multiply_parts(const Kernels& kernels, const Choice& choice, const Problem& problem,
                    const Phase* phase, std::vector<Part> parts, int threads) {
  const Source a_matrix(kernels, problem.a), b_matrix(kernels, problem.b);
  const Gathered gathered = problem.gather.operand;
  std::optional<Patches> patches;
  if (gathered != Gathered::kNone) {
    const Operand& source = gathered == Gathered::kA ? problem.a : problem.b;
    require(!problem.accumulator.codec || has_wide_terms(source) ||
                !Patches::obstacle(problem, Arithmetic::kFloat),
            "an accumulator gathers patches from plain numbers alone");
    patches.emplace(kernels, phase ? phase->source() : source, problem.gather);
  }
  std::optional<PhaseFilter> filter;
  const Source& a = gathered == Gathered::kA ? *patches : a_matrix;
  const Source& b = gathered == Gathered::kB ? *patches : taps_of(kernels, b_matrix, phase, filter);
  const Writer writer(kernels, problem, a_matrix, b_matrix, phase);
  const Product product{kernels, choice, a, b, writer, problem.b, problem.n, problem.k};
  for_each_part(parts, threads, [&](const Part& part, int share) {
    if (problem.accumulator.codec) {
      return multiply_accumulating(kernels, problem, a, b, writer, part, share);
    }
    if (part.end_row - part.first_row <= choice.gemv_rows) {
      Gemv gemv(product, part);
      if (gemv.can_multiply()) return gemv.multiply_all(share);
    }
    if (part.end_row - part.first_row <= choice.strip_rows) {
      return multiply_strips(product, part, share);
    }
    if (splits_scales(choice.forms[0]) || splits_scales(choice.forms[1])) {
      return multiply_split(problem, phase, product, part, share);
    }
    multiply_panels(product, part, share);
  });
}

// Runs the epilogue on sums of zero, for a phase that has no taps.
void finish_empty(const Kernels& kernels, const Problem& problem, const Phase& phase, int threads) {
  constexpr int64_t kBlockSums = 8 << 10, kWorthThreads = 8 * kBlockSums;
  const Source a(kernels, problem.a), b(kernels, problem.b);
  const Writer writer(kernels, problem, a, b, &phase);
  const int64_t m = problem.m, n = problem.n;
  const int64_t width = round_up(std::min<int64_t>(n, kMostBlockColumns), kSpareWords);
  const int64_t height = kBlockSums / width, down = ceil_div(m, height);
  if (m * n * problem.parts() < kWorthThreads) threads = 1;
  runtime::parallel_for(threads, down * problem.parts(), [&](int64_t task, int) {
    thread_local Scratch scratch;
    const Rows<int32_t> sums = scratch.reserve_rows<int32_t>(height, width);
    const BatchIndex batch = problem.part(static_cast<int32_t>(task / down), 0).batch;
    const int64_t row = task % down * height, rows = std::min(height, m - row);
    for (int64_t column = 0; column < n; column += width) {
      std::fill_n(sums.data, rows * width, 0);
      writer.write(
          {batch, static_cast<int32_t>(row), static_cast<int32_t>(rows),
           static_cast<int32_t>(column), static_cast<int32_t>(std::min(width, n - column))},
          sums);
    }
  });
}

void run_phases(const Kernels& kernels, const Choice& choice, const Problem& whole, int threads) {
  // Phases interleave their rows, so tiles own their bytes only if rows do.
  if (!has_whole_rows(whole)) threads = 1;
  for (int32_t index = 0; index < Phase::count(whole.gather); ++index) {
    const Phase phase(whole, index);
    const Problem& own = phase.problem();
    if (own.k == 0) {
      // The direct kernel's groups are too narrow to be written one at a time.
      choice.is_direct ? finish_empty(kernels, *ungrouped(own), phase, threads)
                       : finish_empty(kernels, own, phase, threads);
    } else if (choice.is_direct) {
      multiply_direct(kernels, own, &phase, threads);
    } else {
      multiply_parts(kernels, choice, own, &phase, parts_with_rows(own), threads);
    }
  }
}

// It runs `only` if that is given, and otherwise every part.
void run(const Problem& problem, const Part* only, CpuPolicy policy, int threads) {
  const Kernels& kernels = active_kernels();
  const Choice choice = choose(kernels, problem, policy);
  if (!choice.is_general && has_phases(problem)) {
    return run_phases(kernels, choice, problem, threads);
  }
  if (choice.is_direct) return multiply_direct(kernels, problem, nullptr, threads);
  std::vector<Part> parts = only ? std::vector<Part>{*only} : parts_with_rows(problem);
  if (problem.accumulator.tensor_core.vendor != Vendor::kNone) {
    return for_each_part(parts, threads, [&](const Part& part, int share) {
      multiply_as_tensor_cores(problem, part, share);
    });
  }
  if (choice.is_general && !problem.accumulator.codec) {
    return for_each_part(parts, threads, [&](const Part& part, int share) {
      multiply_general(problem, part, share);
    });
  }
  multiply_parts(kernels, choice, problem, nullptr, std::move(parts), threads);
}

// Returns the problem of these terms alone, unless they begin inside a block or share a byte.
std::optional<Problem> narrowed(Problem problem, Depth terms) {
  bool is_apart = true;
  const auto advance = [&](Matrix& matrix) {
    if (!matrix.is_present() || matrix.column.is_constant()) return;
    const int64_t bit = matrix.column.offset(terms.first);
    is_apart &= terms.first % matrix.column.run == 0 && bit % 8 == 0;
    matrix.data += bit / 8;
  };
  for (Factor* x : {&problem.a, &problem.b}) {
    if (terms.first == terms.end) break;
    for (Matrix* each : {&x->values, &x->scales, &x->zero_points}) advance(*each);
    for (Matrix& each : x->upper_scales) advance(each);
    for (Matrix& each : x->biases) advance(each);
    is_apart &= terms.end == problem.k || x->values.column.offset(terms.end) % 8 == 0;
  }
  problem.k = terms.end - terms.first;
  problem.depth_ends = nullptr;
  return is_apart ? std::optional(problem) : std::nullopt;
}

void run_groups_along_k(const Problem& problem, CpuPolicy policy, int threads) {
  std::vector<Part> parts = parts_with_rows(problem);
  for_each_part(parts, threads, [&](const Part& part, int share) {
    const std::optional<Problem> own = narrowed(problem, problem.depth_of(part.batch));
    own ? run(*own, &part, policy, share) : multiply_general(problem, part, share);
  });
}

}  // namespace

void run_cpu(const Problem& problem, CpuPolicy policy, int threads) {
  threads = tiles_own_their_bytes(problem, problem.d.values) ? std::max(threads, 1) : 1;
  for (int i = 0; i < problem.more_result_count; ++i) {
    if (!tiles_own_their_bytes(problem, problem.more_results[i].values)) threads = 1;
  }
  // Tables and tokens are decoded on this thread, and parallel_for sets the float environment.
  runtime::parallel_for(1, 1, [&](int64_t, int) {
    if (problem.depth_ends) return run_groups_along_k(problem, policy, threads);
    run(problem, nullptr, policy, threads);
  });
}

}  // namespace fewbits::gemm
