#include "test/conv.h"

#include "conv/problem_host.h"

namespace fewbits::test {
namespace {

using namespace conv;
using layout::Coord;

// The three operators sum over the same triples of an activation, a filter and an output element.
// In the order r, s, n, p, q, k, channel, each operator sees its own products in rising order.
void walk(const Conv2dProblemSize& problem, Operands operands, const AddProducts& add) {
  const int64_t channels = problem.C / problem.groups, filters = problem.K / problem.groups;
  const int64_t P = problem.P(), Q = problem.Q();
  layout::for_each_coord({problem.R, problem.S, problem.N, P, Q}, [&](const Coord& at) {
    const int64_t r = at[0], s = at[1], n = at[2], p = at[3], q = at[4];
    const int64_t h = problem.rows().input_at(p, r), w = problem.columns().input_at(q, s);
    if (h < 0 || h >= problem.H || w < 0 || w >= problem.W) return;
    for (int64_t k = 0; k < problem.K; ++k) {
      const auto run_in = [&](Tensor tensor) -> Run {
        if (tensor == Tensor::kActivation) {
          return {((n * problem.H + h) * problem.W + w) * problem.C + k / filters * channels, 1};
        }
        if (tensor == Tensor::kFilter) return {((k * problem.R + r) * problem.S + s) * channels, 1};
        return {((n * P + p) * Q + q) * problem.K + k, 0};
      };
      add(channels, run_in(operands.c), run_in(operands.a), run_in(operands.b));
    }
  });
}

}  // namespace

void conv2d(Operator op, const Conv2dProblemSize& problem, const layout::TensorView& a,
            const layout::TensorView& b, const std::optional<layout::TensorView>& c,
            const layout::TensorView& d, const SumOptions& options) {
  const Operands operands = operands_of(op);
  require(a.extent() == extent_of(problem, operands.a) &&
              b.extent() == extent_of(problem, operands.b) &&
              d.extent() == extent_of(problem, operands.c) && (!c || c->extent() == d.extent()),
          "conv2d: the extents of A, B, C and D are not those of the problem");
  sum_products("conv2d", a, b, c, d, options,
               [&](const AddProducts& add) { walk(problem, operands, add); });
}

}  // namespace fewbits::test
