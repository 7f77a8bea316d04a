// Evaluates an expression on strips of elements, with whole vectors.
#include "expression/cpu/program.h"
#include "numeric/cpu/vector.h"

namespace fewbits::expression::FEWBITS_ISA {
namespace {

using numeric::Floats, numeric::Ints, numeric::kLanes, numeric::load, numeric::store;

// A uniform value is one vector, which its mask makes every index read.
struct Value {
  const float* data;
  int64_t mask;

  FB_INLINE Value from(int64_t index) const { return {data + (index & mask), mask}; }
  FB_INLINE Floats at(int64_t index) const { return load<Floats>(data + (index & mask)); }
};

template <Op kOp>
__attribute__((noinline)) void apply_to(Value a, Value b, Value c, int64_t count, float* out) {
  // The loop's own instructions would outnumber those of a short operation.
  constexpr int kBatch = kOp <= Op::kSelect ? kStripPadding : kLanes;
  for (int64_t i = 0; i < count; i += kBatch) {
    const Value x = a.from(i), y = b.from(i), z = c.from(i);
    FB_UNROLL
    for (int j = 0; j < kBatch; j += kLanes)
      store(out + i + j, apply<kOp>(x.at(j), y.at(j), z.at(j)));
  }
}

// Picks the lanes of `a` followed by `b` that Pick names.
template <int (*Pick)(int), int... kIndices>
FB_INLINE Floats picked(Floats a, Floats b) {
  if constexpr (sizeof...(kIndices) == kLanes) {
    return Floats(numeric::shuffle<kIndices...>(Ints(a), Ints(b)));
  } else {
    return picked<Pick, kIndices..., Pick(sizeof...(kIndices))>(a, b);
  }
}

// Each four lanes get two neighbours' sums from `a` and two from `b`. Shuffles within four lanes
// are the quickest, so the sums are put in order only once.
constexpr int first_neighbour(int lane) {
  return lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2 * kLanes;
}
constexpr int second_neighbour(int lane) { return first_neighbour(lane) + 1; }
constexpr int in_order(int lane) { return lane % (kLanes / 4) * 4 + lane / (kLanes / 4); }

FB_INLINE Floats add_neighbours(Floats a, Floats b) {
  return picked<first_neighbour>(a, b) + picked<second_neighbour>(a, b);
}

FB_INLINE Floats sums_of_fours(const float* x) {
  const Floats sums =
      add_neighbours(add_neighbours(load<Floats>(x), load<Floats>(x + kLanes)),
                     add_neighbours(load<Floats>(x + 2 * kLanes), load<Floats>(x + 3 * kLanes)));
  return picked<in_order>(sums, sums);
}

// Sums each run of four elements, the last of which may be short, and returns how many there are.
int64_t sum_fours(const float* x, int64_t count, float* sums) {
  constexpr int kBatch = 4 * kLanes;
  int64_t i = 0;
  for (; i + kBatch <= count; i += kBatch) store(sums + i / 4, sums_of_fours(x + i));
  if (i < count) {
    float padded[kBatch];
    for (int j = 0; j < kBatch; j += kLanes) store(padded + j, splat<Floats>(-0.f));
    __builtin_memcpy(padded, x + i, (count - i) * sizeof(float));
    store(sums + i / 4, sums_of_fours(padded));
  }
  return ceil_div(count, 4);
}

// A sum is pairwise: it adds neighbours, then neighbouring pairs, and so on, as if -0 padded the
// row to a power of two. A GPU's threads add in this order too, however many share a row.
float row_sum(const float* x, int64_t count, float* scratch) {
  for (; count > 1; x = scratch) count = sum_fours(x, count, scratch);
  return x[0];
}

float row_maximum(Value x, int64_t count) {
  // Two chains halve the wait for each maximum's result.
  Floats lanes = -infinity<Floats>(), others = lanes;
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    lanes = maximum(lanes, x.at(i));
    others = maximum(others, x.at(i + kLanes));
  }
  lanes = maximum(lanes, others);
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
  if (step.op == Op::kRowSum) return store(out, splat<Floats>(row_sum(a.data, count, out)));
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

// Hands out the strips of scratch memory. Reusing those of dead values keeps the work in cache.
class Strips {
 public:
  Strips(const Program& program, float* scratch, int64_t count)
      : program_(program), unused_(scratch), pitch_(round_up(count, kStripPadding)) {
    for (int i = 0; i < program.size; ++i) {
      last_use_[i] = i;
      for_each_operand(i, [&](int operand) FB_LAMBDA { last_use_[operand] = i; });
    }
    for (int r = 0; r < program.result_count; ++r) last_use_[program.results[r]] = program.size;
  }

  bool is_result(int index) const { return last_use_[index] == program_.size; }

  float* take() { return free_count_ > 0 ? free_[--free_count_] : (unused_ += pitch_) - pitch_; }

  // Returns room for an instruction's value. That of an elementwise one may be an operand's.
  float* take_for(int index, const Value* values) {
    const bool is_uniform = program_.instructions[index].is_uniform;
    float* const apart = is_uniform ? take() : nullptr;
    for_each_operand(index, [&](int operand) FB_LAMBDA {
      const Instruction& source = program_.instructions[operand];
      if (last_use_[operand] != index || source.is_uniform || source.op == Op::kArgument) return;
      last_use_[operand] = -1;
      free_[free_count_++] = const_cast<float*>(values[operand].data);
    });
    return is_uniform ? apart : take();
  }

 private:
  template <class Visit>
  FB_INLINE void for_each_operand(int index, Visit visit) const {
    const Instruction& step = program_.instructions[index];
    if (step.op == Op::kArgument || step.op == Op::kConstant || step.op == Op::kRowLength) return;
    for (int32_t operand : step.operands) visit(operand);
  }

  const Program& program_;
  float* unused_;
  const int64_t pitch_;
  int16_t last_use_[kMostInstructions];
  float* free_[kMostInstructions];
  int free_count_ = 0;
};

void evaluate_strip(const Program& program, const float* const* arguments, float* const* results,
                    int64_t count, float* scratch) {
  Strips strips(program, scratch, count);
  Value values[kMostInstructions];
  for (int i = 0; i < program.size; ++i) {
    const Instruction& step = program.instructions[i];
    if (step.op == Op::kArgument) {
      values[i] = {arguments[step.operands[0]], -1};
      continue;
    }
    const bool is_only_result = program.result_count == 1 && program.results[0] == i;
    if (is_only_result && !step.is_uniform) return run(step, values, count, results[0]);
    float* own = strips.take_for(i, values);
    run(step, values, count, own);
    values[i] = {own, step.is_uniform ? 0 : -1};
  }
  const auto copy = [count](Value from, float* to) FB_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes) store(to + i, from.at(i));
  };
  // An argument that is returned is put aside first, since another result may overwrite it.
  for (int i = 0; i < program.size; ++i) {
    if (program.instructions[i].op != Op::kArgument || !strips.is_result(i)) continue;
    float* aside = strips.take();
    copy(values[i], aside);
    values[i].data = aside;
  }
  for (int r = 0; r < program.result_count; ++r) copy(values[program.results[r]], results[r]);
}

}  // namespace

const Evaluate kEvaluate = evaluate_strip;

}  // namespace fewbits::expression::FEWBITS_ISA
