#include "gemm/cpu/evaluator.h"

#include <algorithm>

#include "expression/cpu/program.h"
#include "gemm/cpu/scratch.h"

namespace fewbits::gemm::cpu {
namespace {

// A Source may write whole squares of this side.
constexpr int kPlaneRows = kSpareWords;
// The values of a strip this long stay in L1 for a program of 30 instructions.
constexpr int kStrip = 256;

Problem storing_only(const Problem& whole, const Result& d) {
  Problem problem = whole;
  problem.d = d;
  problem.c.values.element = problem.c.scales.element = problem.c.zero_points.element = {};
  problem.c.global_scale = problem.stored_alpha = nullptr;
  problem.bias.element = {};
  problem.given_alpha = {1, 0};
  problem.sum = Sum::kFloat32;
  problem.function = Function::kIdentity;
  problem.input_count = problem.more_result_count = 0;
  return problem;
}

}  // namespace

Evaluator::Output::Output(const Kernels& kernels, const Problem& whole, const Result& d)
    : problem(storing_only(whole, d)),
      unused(kernels, problem.c),
      writer(kernels, problem, unused, unused) {}

Evaluator::Evaluator(const Kernels& kernels, const Problem& problem) : problem_(problem) {
  for (int i = 0; i < problem.input_count; ++i) inputs_.emplace_back(kernels, problem.inputs[i]);
  outputs_.emplace_back(kernels, problem, problem.d);
  for (int i = 0; i < problem.more_result_count; ++i) {
    outputs_.emplace_back(kernels, problem, problem.more_results[i]);
  }
}

void Evaluator::write(const Window& block, Rows<const float> y) const {
  // Each plane holds an argument, and then a result.
  thread_local Scratch scratch, value_scratch;
  const expression::Program& program = *problem_.program;
  const expression::Evaluate evaluate = expression::active_interpreter();
  float* const values = value_scratch.reserve<float>(scratch_floats(program, kStrip));
  const int plane_count = std::max(1 + inputs_.size(), outputs_.size());
  const int pitch = round_up(block.columns, kSpareWords);
  const Rows<float> planes = scratch.reserve_rows<float>(plane_count * kPlaneRows, pitch);
  const auto plane = [&](int index) { return planes.from(index * kPlaneRows); };
  // What all rows share is read once.
  thread_local Scratch operand_scratch;
  ColumnOperands* const operands = operand_scratch.reserve<ColumnOperands>(outputs_.size());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    outputs_[i].writer.read_column_operands(block, operands[i]);
  }
  const bool is_in_place = y.pitch == pitch;
  for (int row = 0; row < block.rows; row += kPlaneRows) {
    const Window some = block.some_rows(row, kPlaneRows);
    for (int i = 0; !is_in_place && i < some.rows; ++i)
      std::copy_n(y[row + i], block.columns, planes[i]);
    for (int i = 0; i < problem_.input_count; ++i) {
      if (const Input& input = problem_.inputs[i]; input.values.is_present()) {
        inputs_[i].floats(some, plane(1 + i));
      } else {
        std::fill_n(plane(1 + i).data, some.rows * pitch, static_cast<float>(input.number));
      }
    }
    for (int first = 0; first < some.rows * pitch; first += kStrip) {
      float* strips[kMostArguments];
      const float* arguments[kMostArguments];
      for (int i = 0; i < plane_count; ++i) arguments[i] = strips[i] = plane(i).data + first;
      if (is_in_place) arguments[0] = y[row] + first;
      evaluate(program, arguments, strips, std::min(kStrip, some.rows * pitch - first), values);
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      outputs_[i].writer.write(some, view_as<int32_t>(plane(i)), operands[i]);
    }
  }
}

}  // namespace fewbits::gemm::cpu
