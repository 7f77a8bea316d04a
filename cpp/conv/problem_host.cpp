#include "conv/problem_host.h"

#include "conv/swizzle.h"
#include "gemm/swizzle_host.h"

namespace fewbits::conv {
namespace {

// `names` are those of the input, the taps, the output and the axis.
void require_output(Axis axis, const char (&names)[5]) {
  require(axis.filter_span() <= axis.padded_input(), "Conv2dProblemSize: the output is empty, as ",
          names[1], " = ", axis.taps, " with dilation_", names[3], " = ", axis.dilation, " spans ",
          axis.filter_span(), ", but ", names[0], " = ", axis.input, " with pad_", names[3], " = ",
          axis.pad, " is only ", axis.padded_input());
  require(axis.output() <= INT32_MAX, "Conv2dProblemSize: ", names[2], " would be ", axis.output(),
          "; it must be at most ", INT32_MAX);
}

void require_countable(const layout::Coord& extent, const char* tensor) {
  int64_t size = 1;
  for (int64_t entry : extent) {
    require(!__builtin_mul_overflow(size, greater<int64_t>(entry, 1), &size),
            "Conv2dProblemSize: the ", tensor, " has extent ", extent,
            ", whose size does not fit in 64 bits");
  }
}

}  // namespace

void validate(const Conv2dProblemSize& problem) {
  for (const Field& field : kFields) {
    require(problem.*field.member >= field.least, "Conv2dProblemSize: ", field.name, " is ",
            problem.*field.member, "; it must be at least ", field.least);
  }
  for (const auto& [name, count] : {std::pair{"C", problem.C}, {"K", problem.K}}) {
    require(count % problem.groups == 0, "Conv2dProblemSize: groups is ", problem.groups,
            ", which does not divide ", name, " = ", count);
  }
  require_output(problem.rows(), "HRPh");
  require_output(problem.columns(), "WSQw");
  require_countable(extent_of(problem, Tensor::kActivation), "activation");
  require_countable(extent_of(problem, Tensor::kFilter), "filter");
  require_countable(extent_of(problem, Tensor::kOutput), "output");
}

layout::Coord extent_of(const Conv2dProblemSize& problem, Tensor tensor) {
  const Extent extent = problem.extent(tensor);
  return {extent.n, extent.h, extent.w, extent.c};
}

gemm::GemmCoord strided_dgrad_tiled_shape(Operator op, const Conv2dProblemSize& problem,
                                          gemm::GemmCoord tile, int64_t slices) {
  require(op == Operator::kDgrad, "get_tiled_shape: conv_operator is ", name_of(op),
          "; a strided-dgrad swizzle serves only dgrad");
  gemm::GemmCoord tiled = gemm::checked_tiled_shape(phase_problem_size(problem), tile, slices);
  tiled.m = layout::checked_product(tiled.m, phase_count(problem));
  return tiled;
}

}  // namespace fewbits::conv
