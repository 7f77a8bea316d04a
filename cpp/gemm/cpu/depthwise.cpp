#include "gemm/cpu/depthwise.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "gemm/call.h"
#include "gemm/cpu/patches.h"
#include "gemm/cpu/scratch.h"
#include "gemm/cpu/writer.h"
#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

constexpr Axis kConstant{0, 1, 0};
// A block's sums stay in L1 until they are written.
constexpr int kBlockSums = 4096, kMostBlockPixels = 128;
// These bound the tables of weights and of addresses, and keep integer sums within int32.
constexpr int kMostTaps = 4096;
// Waking the other threads takes as long as this many products.
constexpr int64_t kWorthThreads = 1 << 17;

// Moves the groups from the batch to `into`, whose old axis goes to `from` if there is one.
void unbatch(Matrix& matrix, Axis Matrix::* into, Axis Matrix::* from = nullptr) {
  if (from) matrix.*from = matrix.*into;
  matrix.*into = matrix.batch[kBatchAxes - 1];
  matrix.batch[kBatchAxes - 1] = kConstant;
}

template <class AnyOperand>
AnyOperand unbatched(AnyOperand operand, Axis Matrix::* into, Axis Matrix::* from = nullptr) {
  for (Matrix* matrix : {&operand.values, &operand.scales, &operand.zero_points}) {
    unbatch(*matrix, into, from);
  }
  if constexpr (std::is_same_v<AnyOperand, Factor>) {
    for (Matrix& level : operand.upper_scales) unbatch(level, into, from);
    for (Matrix& level : operand.biases) unbatch(level, into, from);
  }
  return operand;
}

// Returns the problem as the epilogue sees it, where N counts the groups.
OwnedProblem side_by_side(const Problem& grouped) {
  OwnedProblem problem;
  static_cast<Problem&>(problem) = grouped;
  for (int i = 0; i < grouped.input_count; ++i) {
    problem.own_inputs.push_back(unbatched(grouped.inputs[i], &Matrix::column));
  }
  for (int i = 0; i < grouped.more_result_count; ++i) {
    problem.own_results.push_back(unbatched(grouped.more_results[i], &Matrix::column));
  }
  problem.point_to_arrays();
  problem.n = std::exchange(problem.batch_shape[kBatchAxes - 1], 1);
  problem.b = unbatched(problem.b, &Matrix::row);
  problem.c = unbatched(problem.c, &Matrix::column);
  problem.d = unbatched(problem.d, &Matrix::column);
  unbatch(problem.bias, &Matrix::column);
  return problem;
}

// Returns the weights as [tap][group]: dequantized floats, or integers less their zero points.
Rows<int32_t> read_weights(const Kernels& kernels, const Problem& problem, Scratch& scratch) {
  const Factor by_tap = unbatched(problem.b, &Matrix::column, &Matrix::row);
  const Source source(kernels, by_tap);
  const Window all{{}, 0, problem.k, 0, problem.parts()};
  const auto floats = scratch.reserve_rows<float>(round_up(all.rows, kSpareWords),
                                                  round_up(all.columns, kSpareWords));
  const auto words = view_as<int32_t>(floats);
  if (problem.sum != Sum::kInteger) {
    source.floats(all, floats);
    return words;
  }
  source.values.read(all, floats);
  source.zero_points.combine(Combine::kSubtract, all, floats);
  for (int tap = 0; tap < all.rows; ++tap) {
    for (int group = 0; group < all.columns; ++group) {
      float whole;
      std::memcpy(&whole, words[tap] + group, sizeof whole);
      words[tap][group] = static_cast<int32_t>(whole);
    }
  }
  return words;
}

}  // namespace

bool suits_depthwise(const Problem& problem, Arithmetic arithmetic) {
  const Operand& a = problem.a;
  const Axis& across = a.values.batch[kBatchAxes - 1];
  const auto has_whole_rows = [](const Result& d) {
    return (d.values.row.stride | d.values.row.step) % 8 == 0;
  };
  const Result* more = problem.more_results;
  return problem.gather.operand == Gathered::kA && problem.gather.channels == 1 && problem.n == 1 &&
         problem.k <= kMostTaps && arithmetic != Arithmetic::kScaled &&
         problem.parts() == problem.batch_shape[kBatchAxes - 1] && problem.parts() >= kSpareWords &&
         across.run == 1 && across.stride == a.values.element.bits &&
         a.scales.batch[kBatchAxes - 1].is_constant() &&
         a.zero_points.batch[kBatchAxes - 1].is_constant() && a.zero_points.row.is_constant() &&
         has_whole_rows(problem.d) &&
         std::all_of(more, more + problem.more_result_count, has_whole_rows);
}

void multiply_depthwise(const Kernels& kernels, const Problem& problem, int threads) {
  const OwnedProblem flat = side_by_side(problem);
  const Source a(kernels, flat.a), b(kernels, flat.b);
  const Writer writer(kernels, flat, a, b);
  const Element& element = flat.a.values.element;
  const int bytes = element.bits / 8, taps = flat.k;

  thread_local Scratch weight_scratch, start_scratch;
  const Rows<const int32_t> weights = read_weights(kernels, problem, weight_scratch);
  int32_t* const starts = start_scratch.reserve<int32_t>(2 * int64_t{flat.n});
  uint8_t* const padding = reinterpret_cast<uint8_t*>(starts + flat.n);
  const int32_t zero = load_or(0, flat.a.zero_points, {}, 0, 0);
  const int32_t shift = zero + (element.storage == Storage::kSigned ? 128 : 0);
  std::memset(padding, zero, int64_t{flat.n} * bytes);
  std::fill_n(starts, flat.n, 0);
  for (int tap = 0; tap < taps && shift != 0; ++tap) {
    for (int group = 0; group < flat.n; ++group) starts[group] -= shift * weights[tap][group];
  }

  // The groups are divided equally, so that the last share has a whole vector too.
  const int64_t shares = ceil_div(int64_t{flat.n}, kMostBlockColumns / 2);
  const int width = round_up(flat.n / shares, kSpareWords);
  const int64_t across = std::max(flat.n / width, 1);
  const int height = std::min(kBlockSums / width, kMostBlockPixels);
  PatchWalk walk;
  walk.aim(flat.gather, bytes, 0, taps);
  const auto add = FB_ACTIVE_ISA(add_taps);
  const bool is_large = int64_t{flat.m} * flat.n > kWorthThreads / taps;
  const int64_t blocks = ceil_div(int64_t{flat.m}, height) * across;
  runtime::parallel_for(is_large ? threads : 1, blocks, [&](int64_t task, int) {
    Window block{{},
                 static_cast<int32_t>(task / across * height),
                 0,
                 static_cast<int32_t>(task % across * width),
                 width};
    block.rows = std::min(height, flat.m - block.first_row);
    if (task % across == across - 1) block.columns = flat.n - block.first_column;
    thread_local Scratch address_scratch, sum_scratch;
    const uint8_t** const inputs = address_scratch.reserve<const uint8_t*>(taps);
    const auto sums =
        sum_scratch.reserve_rows<int32_t>(block.rows, round_up(block.columns, kSpareWords));
    const uint8_t* source = flat.a.values.data + int64_t{block.first_column} * bytes;
    DepthwiseSums job{element.storage,
                      inputs,
                      0,
                      0,
                      taps,
                      block.columns,
                      weights.from(0, block.first_column),
                      starts + block.first_column,
                      sums};
    int tap = 0;
    walk.for_each_run(block.first_row, block.rows, false,
                      [&](int first, int count, int64_t offset, int64_t step,
                          PatchWalk::Run) __attribute__((always_inline)) {
                        inputs[tap] = offset == kPadding ? padding : source + offset;
                        if (++tap < taps) return;
                        tap = 0, job.step = step, job.pixels = count, job.sums = sums.from(first);
                        add(job);
                      });
    writer.write(block, sums);
  });
  weight_scratch.release_if_large();
}

}  // namespace fewbits::gemm::cpu
