// Evaluates an expression on strips of elements, with whole vectors.
#include "expression/cpu/program.h"
#include "numeric/cpu/vector.h"

namespace fewbits::expression::FEWBITS_ISA {
namespace {

using numeric::Floats, numeric::kLanes, numeric::load, numeric::store;

// A uniform value is one vector, which its mask makes every index read.
struct Value {
  const float* data;
  int64_t mask;

  FB_INLINE Floats at(int64_t index) const { return load<Floats>(data + (index & mask)); }
};

template <Op kOp>
__attribute__((noinline)) void apply_to(Value a, Value b, Value c, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) store(out + i, apply<kOp>(a.at(i), b.at(i), c.at(i)));
}

// Span sums are added as a tree that folds the upper half onto the lower, as if -0 padded their
// count to a power of two. A GPU's threads add in this order too, however many share a row.
float row_sum(Value x, int64_t count, float* sums) {
  int64_t spans = ceil_div(count, 8), half = 1;
  for (int64_t span = 0; span < spans; ++span) {
    float v[8];
    FB_UNROLL
    for (int i = 0; i < 8; ++i)
      v[i] = 8 * span + i < count ? x.data[(8 * span + i) & x.mask] : -0.f;
    sums[span] = ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
  }
  while (2 * half < spans) half *= 2;
  for (; half > 0; spans = half, half /= 2) {
    for (int64_t i = half; i < spans; ++i) sums[i - half] += sums[i];
  }
  return sums[0];
}

float row_maximum(Value x, int64_t count) {
  Floats lanes = -infinity<Floats>();
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) lanes = maximum(lanes, x.at(i));
  float most = lanes[0];
  for (int lane = 1; lane < kLanes; ++lane) most = maximum(most, lanes[lane]);
  for (; i < count; ++i) most = maximum(most, x.data[i & x.mask]);
  return most;
}

void run(const Instruction& step, const Value* values, int64_t count, float* out) {
  if (step.op == Op::kConstant) return store(out, splat<Floats>(step.constant));
  if (step.op == Op::kRowLength) return store(out, splat<Floats>(count));
  const Value a = values[step.operands[0]], b = values[step.operands[1]],
              c = values[step.operands[2]];
  if (step.op == Op::kRowSum) return store(out, splat<Floats>(row_sum(a, count, out)));
  if (step.op == Op::kRowMaximum) return store(out, splat<Floats>(row_maximum(a, count)));
  if (step.is_uniform) count = 1;
  switch (step.op) {
#define FB_CASE(name) \
  case Op::k##name:   \
    return apply_to<Op::k##name>(a, b, c, count, out);
    FB_ELEMENTWISE_OPS(FB_CASE)
#undef FB_CASE
    default:
      for (int64_t i = 0; i < count; i += kLanes) {
        store(out + i, fake_quantize(*step.element, *step.scaling, a.at(i), b.at(i), c.at(i)));
      }
  }
}

void evaluate_strip(const Program& program, const float* const* arguments, float* const* results,
                    int64_t count, float* scratch) {
  const int64_t pitch = round_up(count, kStripPadding);
  Value values[kMostInstructions];
  for (int i = 0; i < program.size; ++i) {
    const Instruction& step = program.instructions[i];
    float* own = scratch + i * pitch;
    values[i] = {step.op == Op::kArgument ? arguments[step.operands[0]] : own,
                 step.is_uniform ? 0 : -1};
    if (step.op != Op::kArgument) run(step, values, count, own);
  }
  const auto copy = [count](Value from, float* to) FB_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes) store(to + i, from.at(i));
  };
  // An argument that is returned is put aside first, since another result may overwrite it.
  for (int r = 0; r < program.result_count; ++r) {
    const int i = program.results[r];
    if (program.instructions[i].op != Op::kArgument) continue;
    copy(values[i], scratch + i * pitch);
    values[i].data = scratch + i * pitch;
  }
  for (int r = 0; r < program.result_count; ++r) copy(values[program.results[r]], results[r]);
}

}  // namespace

const Evaluate kEvaluate = evaluate_strip;

}  // namespace fewbits::expression::FEWBITS_ISA
