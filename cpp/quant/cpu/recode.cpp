// Takes activations through an expression a strip at a time, so that their values stay in L1.
#include <numeric>

#include "quant/activations.h"
#include "quant/cpu/pool.h"

namespace fewbits::quant::cpu {
namespace {

using expression::Program;

constexpr int64_t kStrip = 2048, kStripsInTask = 32, kLine = 64;

// Where the channels lie innermost, strips of whole pixels all have the same scales.
int64_t strip_for(const Recoding& recoding) {
  int64_t unit = kPadding;
  const auto include = [&](const Activation& x) {
    if (x.recipe && x.period() == 1) unit = std::lcm(unit, x.channels());
  };
  for (const Activation& x : recoding.arguments) include(x);
  include(recoding.result);
  return unit > kChunk ? kStrip : std::max(kStrip / unit, int64_t{1}) * unit;
}

// Moves strips of one activation to or from a buffer of floats.
class Converter {
 public:
  Converter(const Activation& x, const Stages& stages)
      : recipe_(*x.recipe), operands_(x.operands), worker_(operands_, stages) {
    // No scale was measured on these values, so the worker must expect any of them.
    operands_.given_scale.is_present = true;
    worker_.keep_scales(x.channels() == 1 ? 1 : x.period() * x.channels());
  }

  void decode(int64_t first, int64_t end, float* values) {
    operands_.output = as_tensor(values, first);
    worker_.convert(Operation::kDequantize, recipe_, first, end, /*fetches_next=*/false);
  }

  void encode(int64_t first, int64_t end, const float* values) {
    operands_.input = as_tensor(values, first);
    worker_.convert(Operation::kQuantize, recipe_, first, end, /*fetches_next=*/false);
  }

 private:
  // The worker sees the buffer as a part of a whole tensor.
  static void* as_tensor(const float* values, int64_t first) {
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(values) - first * sizeof(float));
  }

  const Recipe& recipe_;
  Operands operands_;
  Worker worker_;
};

// Does one thread's share of the work.
class Recoder {
 public:
  Recoder(const Program& program, const Recoding& recoding, const Stages& stages, int64_t strip)
      : program_(program), recoding_(recoding), stages_(stages) {
    const int64_t count = recoding.arguments.size(), pitch = strip + kPadding;
    memory_.reset(new Line[ceil_div(count * pitch + scratch_floats(program, strip), kPadding) + 1]);
    for (const Activation& x : recoding.arguments) {
      values_.push_back(memory_[0].floats + values_.size() * pitch);
      decoders_.push_back(std::make_unique<Converter>(x, stages));
    }
    scratch_ = memory_[0].floats + count * pitch;
    if (recoding.result.recipe) encoder_ = std::make_unique<Converter>(recoding.result, stages);
  }

  void run(int64_t first, int64_t end) {
    for (size_t i = 0; i < decoders_.size(); ++i) decoders_[i]->decode(first, end, values_[i]);
    const expression::Instruction& last = program_.instructions[program_.results[0]];
    const bool is_argument = last.op == expression::Op::kArgument;
    float* const result = values_[is_argument ? last.operands[0] : 0];
    if (!is_argument) interpret_(program_, values_.data(), &result, end - first, scratch_);
    if (encoder_) return encoder_->encode(first, end, result);
    const Operands& out = recoding_.result.operands;
    stages_.narrow(out.output_type, result, end - first,
                   static_cast<char*>(out.output) + first * bytes_of(out.output_type));
  }

 private:
  struct alignas(kLine) Line {
    float floats[kPadding];
  };

  const Program& program_;
  const Recoding& recoding_;
  const Stages& stages_;
  const expression::Evaluate interpret_ = expression::active_interpreter();
  std::unique_ptr<Line[]> memory_;
  std::vector<float*> values_;
  float* scratch_;
  std::vector<std::unique_ptr<Converter>> decoders_;
  std::unique_ptr<Converter> encoder_;
};

}  // namespace

void recode(const Program& program, const Recoding& recoding, int threads) {
  const Stages& stages = FB_ACTIVE_ISA(kStages);
  const int64_t elements = recoding.arguments[0].operands.blocking.elements();
  const int64_t strip = strip_for(recoding), task = strip * kStripsInTask;
  std::vector<std::unique_ptr<Recoder>> recoders(std::max(threads, 1));
  runtime::parallel_for(recoders.size(), ceil_div(elements, task), [&](int64_t index, int thread) {
    std::unique_ptr<Recoder>& own = recoders[thread];
    if (!own) own = std::make_unique<Recoder>(program, recoding, stages, strip);
    const int64_t end = std::min((index + 1) * task, elements);
    for (int64_t first = index * task; first < end; first += strip) {
      own->run(first, std::min(first + strip, end));
    }
    stages.fence();
  });
}

}  // namespace fewbits::quant::cpu
