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
#include "gemm/cpu/tensor_core_sum.h"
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

// AMX multiplies the operands without the mantissas that would round them, and the writer applies
// those.
void multiply_split(const Problem& problem, const Product& whole, const Part& part, int threads) {
  const Kernels& kernels = whole.kernels;
  const SplitOperand a(kernels, problem.a, whole.choice.forms[0]);
  const SplitOperand b(kernels, problem.b, whole.choice.forms[1]);
  const Writer writer(kernels, problem, a.deferred, b.deferred, true);
  // Patches of floats have no scales.
  const Gathered gathered = problem.gather.operand;
  multiply_panels(
      {kernels, whole.choice, gathered == Gathered::kA ? whole.a : a.multiplied,
       gathered == Gathered::kB ? whole.b : b.multiplied, writer, problem.b, problem.n, problem.k},
      part, threads);
}

// It runs `only` if that is given, and otherwise every part.
void run(const Problem& problem, const Part* only, CpuPolicy policy, int threads) {
  const Kernels& kernels = active_kernels();
  const Choice choice = choose(kernels, problem, policy);
  if (choice.is_direct) return multiply_direct(kernels, problem, threads);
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
  const Source a_matrix(kernels, problem.a), b_matrix(kernels, problem.b);
  const Gathered gathered = problem.gather.operand;
  std::optional<Patches> patches;
  if (gathered != Gathered::kNone) {
    const Operand& source = gathered == Gathered::kA ? problem.a : problem.b;
    require(!problem.accumulator.codec || has_wide_terms(source) ||
                !Patches::obstacle(problem, Arithmetic::kFloat),
            "an accumulator gathers patches from plain numbers alone");
    patches.emplace(kernels, source, problem.gather);
  }
  const Source& a = gathered == Gathered::kA ? *patches : a_matrix;
  const Source& b = gathered == Gathered::kB ? *patches : b_matrix;
  const Writer writer(kernels, problem, a, b);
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
      return multiply_split(problem, product, part, share);
    }
    multiply_panels(product, part, share);
  });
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
