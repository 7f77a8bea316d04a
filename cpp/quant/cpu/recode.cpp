// Takes activations through an expression a strip at a time, so that their values stay in L1.
#include "quant/cpu/recode.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "quant/cpu/channel_scales.h"
#include "runtime/threads.h"

namespace fewbits::quant::cpu {
namespace {

using expression::Program;

constexpr int64_t kTask = 128 * kStrip;

struct alignas(64) Buffer {
  float floats[kStrip + 4 * kPadding];
};

// Moves strips of one activation to or from a buffer of floats.
class Converter {
 public:
  Converter(const Activation& x, const ChannelScales& table, const Stages& stages)
      : x_(x), table_(table), stages_(stages), period_(x.period()), channels_(x.channels()) {}

  void decode(int64_t first, int count, float* values) {
    const Strip strip = strip_at(first, count);
    if (strip.codes == tail_) std::copy_n(x_.operands.codes + first, count, tail_);
    loops_.decode(strip, values);
  }

  void encode(int64_t first, int count, const float* values) {
    const Strip strip = strip_at(first, count);
    loops_.encode(strip, values);
    if (strip.codes == tail_) std::copy_n(tail_, count, x_.operands.codes + first);
  }

 private:
  Strip strip_at(int64_t first, int count) {
    const int padded = round_up(count, kPadding);
    const float* entries[] = {table_.scales, table_.zeros, table_.inverses};
    bool varies = channels_ > 1;
    if (varies) {
      const int64_t channel = first / period_ % channels_, head = period_ - first % period_;
      varies = head < count;
      for (int i = 0; i < 3; ++i) {
        entries[i] += channel;
        if (period_ == 1 && varies) continue;
        stages_.repeat(entries[i], std::min<int64_t>(head, kStrip),
                       std::min<int64_t>(period_, kStrip),
                       varies ? padded : std::min<int64_t>(head, kPadding), repeated_[i].floats);
        entries[i] = repeated_[i].floats;
      }
    }
    return {&x_.element(),
            &x_.recipe->scaling,
            padded == count ? x_.operands.codes + first : tail_,
            padded,
            entries[0],
            entries[1],
            entries[2],
            varies ? -1 : 0,
            table_.are_moderate,
            table_.are_ordinary};
  }

  const Activation& x_;
  const ChannelScales& table_;
  const Stages& stages_;
  const StripLoops& loops_ = FB_ACTIVE_ISA(kStripLoops);
  const int64_t period_, channels_;
  Buffer repeated_[3] = {};
  uint8_t tail_[kStrip] = {};
};

// Does one thread's share of the work. There is a table for each argument, and then the result's.
class Recoder {
 public:
  Recoder(const Program& program, const Recoding& recoding,
          const std::vector<ChannelScales>& tables)
      : program_(program),
        result_(recoding.result),
        buffers_(new Buffer[recoding.arguments.size() + program.size]) {
    converters_.reserve(tables.size());
    for (const Activation& x : recoding.arguments) {
      converters_.emplace_back(x, tables[values_.size()], stages_);
      values_.push_back(buffers_[values_.size()].floats);
    }
    if (result_.recipe) converters_.emplace_back(result_, tables.back(), stages_);
  }

  void run(int64_t first, int count) {
    for (size_t i = 0; i < values_.size(); ++i) converters_[i].decode(first, count, values_[i]);
    const expression::Instruction& last = program_.instructions[program_.results[0]];
    const bool is_argument = last.op == expression::Op::kArgument;
    const FloatType type = result_.operands.output_type;
    char* const out = result_.recipe
                          ? nullptr
                          : static_cast<char*>(result_.operands.output) + first * bytes_of(type);
    const bool is_direct = out && type == FloatType::kFloat32 && count == kStrip && !is_argument;
    float* const values =
        is_direct ? reinterpret_cast<float*>(out) : values_[is_argument ? last.operands[0] : 0];
    if (!is_argument)
      interpret_(program_, values_.data(), &values, count, buffers_[values_.size()].floats);
    if (!out) return converters_.back().encode(first, count, values);
    if (!is_direct) stages_.narrow(type, values, count, out);
  }

 private:
  const Program& program_;
  const Activation& result_;
  const Stages& stages_ = FB_ACTIVE_ISA(kStages);
  const expression::Evaluate interpret_ = expression::active_interpreter();
  const std::unique_ptr<Buffer[]> buffers_;  // Those after the arguments' are the scratch memory.
  std::vector<float*> values_;
  std::vector<Converter> converters_;
};

// Codes that start at zero clip what is negative, so a ReLU before them need not be evaluated.
Program without_needless_relu(Program program, const Activation& result) {
  const expression::Instruction& last = program.instructions[program.results[0]];
  const expression::Instruction& floor = program.instructions[last.operands[1]];
  const bool is_relu = last.op == expression::Op::kMaximum &&
                       floor.op == expression::Op::kConstant && floor.constant == 0;
  if (is_relu && result.element().lowest == 0 && !result.operands.zero_points) {
    program.results = &last.operands[0];
    program.size = last.operands[0] + 1;
  }
  return program;
}

// Under one scale on each side, a function of one activation is a function of its 256 codes.
bool recode_by_table(const Program& program, const Recoding& recoding, int threads) {
  const auto look_up = FB_ACTIVE_ISA(kStripLoops).look_up;
  const Activation &x = recoding.arguments[0], &y = recoding.result;
  const int64_t elements = x.operands.blocking.elements();
  if (!look_up || recoding.arguments.size() > 1 || !y.recipe || x.channels() * y.channels() > 1 ||
      elements <= kStrip) {
    return false;
  }
  uint8_t table[256];
  std::iota(table, table + 256, 0);
  Recoding of_table = recoding;
  for (Activation* each : {&of_table.arguments[0], &of_table.result}) {
    each->operands.codes = table;
    each->operands.blocking = make_blocking({1, 1, 256}, {1, 1, 256}, 256);
  }
  recode(program, of_table, 1);
  runtime::parallel_for(std::max(threads, 1), ceil_div(elements, kTask), [&](int64_t task, int) {
    const int64_t first = task * kTask, count = std::min(kTask, elements - first);
    look_up(table, x.operands.codes + first, count, y.operands.codes + first);
  });
  return true;
}

}  // namespace

void recode(const Program& whole, const Recoding& recoding, int threads) {
  if (recode_by_table(whole, recoding, threads)) return;
  const int64_t elements = recoding.arguments[0].operands.blocking.elements();
  std::vector<ChannelScales> tables;
  for (const Activation& x : recoding.arguments) tables.emplace_back(x, kStrip + kPadding);
  if (recoding.result.recipe) tables.emplace_back(recoding.result, kStrip + kPadding);
  const bool is_ordinary = recoding.result.recipe && tables.back().are_ordinary;
  const Program program = is_ordinary ? without_needless_relu(whole, recoding.result) : whole;
  std::vector<std::unique_ptr<Recoder>> recoders(std::max(threads, 1));
  runtime::parallel_for(recoders.size(), ceil_div(elements, kTask), [&](int64_t task, int thread) {
    std::unique_ptr<Recoder>& own = recoders[thread];
    if (!own) own = std::make_unique<Recoder>(program, recoding, tables);
    const int64_t end = std::min((task + 1) * kTask, elements);
    for (int64_t first = task * kTask; first < end; first += kStrip) {
      own->run(first, std::min<int64_t>(kStrip, end - first));
    }
  });
}

}  // namespace fewbits::quant::cpu
