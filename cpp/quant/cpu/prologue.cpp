// Shares a prologue out among threads. A task evaluates some thousands of elements, a strip at a
// time, and quantizes them while they are still in cache.
#include <numeric>

#include "quant/cpu/pool.h"
#include "quant/prologue_backends.h"

namespace fewbits::quant::cpu {
namespace {

using expression::Program;

// A few strips fit in L1 together, and a task's values in L2.
constexpr int64_t kStrip = 1024, kTask = 16 * 1024;
constexpr int64_t kLargestTask = 8 * Prologue::kLongestReducedRow;

// Evaluates ranges of elements for one thread.
class Evaluator {
 public:
  Evaluator(const Program& program, const Prologue& prologue, const Stages& stages, int64_t task)
      : program_(program),
        prologue_(prologue),
        stages_(stages),
        interpret_(expression::active_interpreter()),
        reads_rows_(reads_rows(program)),
        strip_(reads_rows_ ? prologue.length : std::min(kStrip, task)),
        pitch_(round_up(strip_, kPadding) + kPadding) {
    const int64_t buffers = pitch_ * (prologue.argument_count + prologue.result_count);
    const int64_t scratch = scratch_floats(program, strip_);
    memory_.reset(new Line[ceil_div<int64_t>(buffers + scratch + task, kPadding) + 4]);
    buffers_ = memory_[0].floats;
    scratch_ = buffers_ + buffers;
    values_ = scratch_ + round_up(scratch, kPadding);
    for (int i = 0; i < prologue.argument_count; ++i) {
      if (is_same_in_all_strips(prologue.arguments[i])) gather(i, 0, strip_);
    }
  }

  // Stores the results that have memory, and returns the first one's values if it has none.
  const float* evaluate(int64_t first, int64_t end) {
    const float* arguments[Prologue::kMostArguments];
    float* results[Prologue::kMostResults];
    for (int r = 0; r < prologue_.result_count; ++r) {
      results[r] = buffer(prologue_.argument_count + r);
    }
    for (int64_t start = first; start < end; start += strip_) {
      const int64_t count = std::min(strip_, end - start);
      for (int i = 0; i < prologue_.argument_count; ++i) {
        const bool is_kept = is_same_in_all_strips(prologue_.arguments[i]);
        arguments[i] = is_kept ? buffer(i) : gather(i, start, count);
      }
      if (!prologue_.results[0].data) results[0] = values_ + (start - first);
      interpret_(program_, arguments, results, count, scratch_);
      for (int r = 0; r < prologue_.result_count; ++r) {
        const auto [data, type] = prologue_.results[r];
        if (!data) continue;
        stages_.narrow(type, results[r], count, static_cast<char*>(data) + start * bytes_of(type));
      }
    }
    return values_;
  }

 private:
  struct alignas(64) Line {
    float floats[kPadding];
  };

  float* buffer(int index) const { return buffers_ + index * pitch_; }

  bool is_same_in_all_strips(const Prologue::Argument& x) const {
    return x.is_same_in_all_rows() && (reads_rows_ || x.column_stride == 0);
  }

  int64_t offset_of(const Prologue::Argument& x, int64_t row) const {
    int64_t offset = 0;
    for (int axis = 0; axis < prologue_.axes; row /= prologue_.sizes[axis++]) {
      offset += row % prologue_.sizes[axis] * x.strides[axis];
    }
    return offset;
  }

  static float element_of(const Prologue::Argument& x, int64_t index) {
    if (!x.data) return x.number;
    if (x.is_bool) return static_cast<const uint8_t*>(x.data)[index] != 0;
    return load_float<float>(x.type, x.data, index);
  }

  // Returns a strip of an argument as floats, which stay in the tensor if they can be read there.
  const float* gather(int index, int64_t first, int64_t count) const {
    const Prologue::Argument& x = prologue_.arguments[index];
    int64_t row = first / prologue_.length, column = first % prologue_.length;
    for (int64_t done = 0, taken; done < count; done += taken, ++row, column = 0) {
      taken = std::min(count - done, prologue_.length - column);
      const int64_t offset = offset_of(x, row) + column * x.column_stride;
      float* to = buffer(index) + done;
      if (x.column_stride == 0) {
        std::fill_n(to, taken, element_of(x, offset));
      } else if (x.column_stride != 1 || x.is_bool) {
        for (int64_t i = 0; i < taken; ++i) to[i] = element_of(x, offset + i * x.column_stride);
      } else {
        const char* from = static_cast<const char*>(x.data) + offset * bytes_of(x.type);
        if (x.type == FloatType::kFloat32 && taken == count && !is_same_in_all_strips(x) &&
            count % expression::kStripPadding == 0) {
          return reinterpret_cast<const float*>(from);
        }
        stages_.widen(x.type, from, taken, to);
      }
    }
    return buffer(index);
  }

  const Program& program_;
  const Prologue& prologue_;
  const Stages& stages_;
  const expression::Evaluate interpret_;
  const bool reads_rows_;
  const int64_t strip_, pitch_;
  std::unique_ptr<Line[]> memory_;
  float *buffers_, *scratch_, *values_;
};

// A task must be a multiple of this many elements, so that it cuts no reduced row, no block that is
// measured, and no byte of codes.
int64_t unit_of(const Program& program, const Prologue& prologue, const Conversion* conversion) {
  int64_t unit = reads_rows(program) ? prologue.length : 1;
  if (!conversion) return unit;
  const Blocking& b = conversion->operands.blocking;
  unit = std::lcm(unit, b.row_length < b.elements() ? b.row_length : 8);
  if (conversion->measures()) {
    const int64_t band = b.sizes[1] % b.block[1] == 0 ? b.block[1] : b.sizes[1];
    const int64_t whole = b.block[0] > 1 ? b.elements() : band * b.sizes[2];
    unit = std::lcm(unit, is_equal_runs(b) ? b.block[2] : whole);
  }
  return std::min(unit, b.elements());
}

// Counts the blocks before an element at which a task starts or ends.
int64_t blocks_before(const Blocking& b, int64_t element) {
  const int64_t row = element / b.sizes[2], plane = row / b.sizes[1];
  return (ceil_div(plane, b.block[0]) * b.grid[1] + row % b.sizes[1] / b.block[1]) * b.grid[2] +
         element % b.sizes[2] / b.block[2];
}

// One thread's worker reads its evaluator's values as if they were a part of a whole tensor.
struct Member {
  Member(const Program& program, const Prologue& prologue, const Operands& shared,
         const Stages& stages, int64_t task)
      : evaluator(program, prologue, stages, task), operands(shared), worker(operands, stages) {}

  void evaluate(int64_t first, int64_t end) {
    const auto values = reinterpret_cast<uintptr_t>(evaluator.evaluate(first, end));
    operands.input = reinterpret_cast<const void*>(values - first * sizeof(float));
  }

  Evaluator evaluator;
  Operands operands;
  Worker worker;
  KeyArray keys;
};

}  // namespace

bool fuses(const Program& program, const Prologue& prologue, const Conversion& conversion) {
  const int64_t unit = unit_of(program, prologue, &conversion);
  // One large block would leave all threads but one idle.
  const bool starves = unit > 2 * kTask && unit > prologue.length &&
                       4 * unit > conversion.operands.blocking.elements();
  return !conversion.derives_global() && unit <= kLargestTask && !starves;
}

void run(const Program& program, const Prologue& prologue, const Conversion* conversion,
         int threads) {
  const Stages& stages = FB_ACTIVE_ISA(kStages);
  const int64_t elements = prologue.rows * prologue.length;
  const int64_t task = std::min(round_up(kTask, unit_of(program, prologue, conversion)), elements);
  Operands operands = conversion ? conversion->operands : Operands{};
  std::vector<std::unique_ptr<Member>> members(std::max(threads, 1));
  const auto for_each_task = [&](auto finish) {
    runtime::parallel_for(members.size(), ceil_div(elements, task), [&](int64_t index, int thread) {
      std::unique_ptr<Member>& member = members[thread];
      if (!member) member = std::make_unique<Member>(program, prologue, operands, stages, task);
      const int64_t first = index * task, end = std::min(first + task, elements);
      member->evaluate(first, end);
      finish(*member, first, end);
    });
  };
  if (!conversion) return for_each_task([](Member&, int64_t, int64_t) {});

  const Recipe& recipe = conversion->recipe;
  const Blocking& blocking = operands.blocking;
  const bool is_scaled = recipe.scaling.is_scaled, measures = conversion->measures();
  const ScaleRoom room =
      is_scaled ? prepare_scales(conversion->operation, recipe, operands, threads) : ScaleRoom{};
  const bool has_zeros = recipe.scaling.zero_point != ZeroPoint::kNone;
  if (is_scaled && !measures) {
    WorkerPool(operands, threads)
        .run(ceil_div(blocking.blocks(), kTask), [&](int64_t i, Worker& worker, KeyArray& keys) {
          const int64_t first = i * kTask, end = std::min(first + kTask, blocking.blocks());
          keys.reset(end - first, has_zeros);
          worker.choose(recipe, room.global, first, end, keys.from(0));
        });
  }
  for_each_task([&](Member& member, int64_t first, int64_t end) {
    if (measures) {
      const int64_t first_block = blocks_before(blocking, first);
      const int64_t end_block = blocks_before(blocking, end);
      member.keys.reset(end_block - first_block, has_zeros);
      member.worker.measure(first, end, first_block, member.keys.from(0));
      member.worker.choose(recipe, room.global, first_block, end_block, member.keys.from(0));
    }
    member.worker.convert(conversion->operation, recipe, first, end, /*fetches_next=*/false);
    stages.fence();
  });
}

}  // namespace fewbits::quant::cpu
