#include "gemm/cpu/ungroup.h"

#include <utility>

namespace fewbits::gemm::cpu {

std::optional<OwnedProblem> ungrouped(const Problem& grouped) {
  const int32_t filters = grouped.n;
  bool are_joined = int64_t{filters} * grouped.parts() <= INT32_MAX / 2;
  const auto join = [&](Matrix& matrix, Axis Matrix::* which) {
    const Axis outer = std::exchange(matrix.batch[kBatchAxes - 1], Axis{0, 1, 0});
    Axis& inner = matrix.*which;
    if (!matrix.is_present()) return;
    if (filters == 1) return void(inner = outer);
    are_joined &= outer.run == 1;
    if (filters % inner.run == 0 && outer.stride == filters / inner.run * inner.stride) return;
    // Threads must not share a byte of a result.
    are_joined &= inner.run == 1 && inner.stride <= INT32_MAX && inner.stride % 8 == 0;
    inner = {outer.stride, filters, static_cast<int32_t>(inner.stride)};
  };
  const auto join_operand = [&](Operand& operand, Axis Matrix::* which) {
    for (Matrix* each : {&operand.values, &operand.scales, &operand.zero_points})
      join(*each, which);
  };

  OwnedProblem problem;
  static_cast<Problem&>(problem) = grouped;
  problem.own_inputs.assign(grouped.inputs, grouped.inputs + grouped.input_count);
  problem.own_results.assign(grouped.more_results,
                             grouped.more_results + grouped.more_result_count);
  problem.point_to_arrays();
  for (Operand& input : problem.own_inputs) join_operand(input, &Matrix::column);
  for (Operand& result : problem.own_results) join_operand(result, &Matrix::column);
  join_operand(problem.b, &Matrix::row);
  for (Matrix& level : problem.b.upper_scales) join(level, &Matrix::row);
  for (Matrix& level : problem.b.biases) join(level, &Matrix::row);
  join_operand(problem.c, &Matrix::column);
  join_operand(problem.d, &Matrix::column);
  join(problem.bias, &Matrix::column);
  if (!are_joined) return std::nullopt;
  problem.n *= std::exchange(problem.batch_shape[kBatchAxes - 1], 1);
  return problem;
}

}  // namespace fewbits::gemm::cpu
