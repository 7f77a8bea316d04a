// Takes activations through an expression. One pass evaluates a clamped sum in registers. Any other
// expression is interpreted a strip at a time, so that its values stay in L1.
#include "quant/cpu/recode.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "quant/cpu/channel_scales.h"
#include "quant/cpu/tasks.h"

namespace fewbits::quant::cpu {
namespace {

using expression::Instruction, expression::Op, expression::Program;

// A few strips of floats fit in L1, and the loads of one are all in flight together.
constexpr int kStrip = 1024;

struct alignas(64) Buffer {
  float floats[kStrip + 4 * kPadding];
};

// This says which part of an expression the passes evaluate themselves.
struct Division {
  Division(const Program& whole, const Activation& result) : rest(whole) {
    // A clamp in a pass may give a zero the other sign, which only integers lose.
    if (result.recipe && result.element().kind == Kind::kInteger) {
      last_pass.has_ceiling = take_limit(Op::kMinimum, last_pass.ceiling);
      last_pass.has_floor = take_limit(Op::kMaximum, last_pass.floor);
    }
    const Instruction& last = root();
    const Instruction* parts[Pass::kMostTerms] = {&last};
    const int count = last.op == Op::kAdd ? 2 : 1;
    for (int i = 0; i < count; ++i) {
      if (count > 1) parts[i] = &rest.instructions[last.operands[i]];
      if (parts[i]->op != Op::kArgument) return;
      terms[i] = parts[i]->operands[0];
    }
    last_pass.term_count = count;
  }

  bool is_interpreted() const { return last_pass.term_count == 0; }

  Program rest;  // This has all that comes before the clamp.
  Pass last_pass{};
  int terms[Pass::kMostTerms] = {};  // These arguments are the terms of the last pass.

 private:
  const Instruction& root() const { return rest.instructions[rest.results[0]]; }

  bool take_limit(Op op, float& limit) {
    const Instruction& last = root();
    if (last.op != op) return false;
    const Instruction& other = rest.instructions[last.operands[1]];
    if (other.op != Op::kConstant || other.constant != other.constant) return false;
    limit = other.constant;
    rest.results = &last.operands[0];
    rest.size = last.operands[0] + 1;
    return true;
  }
};

// Spares the last pass the steps that these scales make needless.
void simplify(Division& division, const Recoding& recoding,
              const std::vector<ChannelScales>& tables) {
  const Activation& y = recoding.result;
  if (!y.recipe || !tables.back().are_ordinary) return;
  Pass& pass = division.last_pass;
  // Codes that start at zero clip what is negative.
  if (pass.floor == 0 && y.element().lowest == 0 && !y.operands.zero_points) pass.has_floor = false;
  float reach = 0;
  for (int i = 0; i < pass.term_count; ++i) {
    const ChannelScales& table = tables[division.terms[i]];
    const Codec& element = recoding.arguments[division.terms[i]].element();
    if (!table.are_moderate || element.kind != Kind::kInteger) return;
    reach += table.reach;
  }
  reach = std::max({reach, pass.floor, -pass.ceiling});
  pass.is_bounded = !division.is_interpreted() && reach < 0x1p30f * tables.back().least &&
                    y.element().highest - y.element().lowest == 255;
}

// Finds the codes and the scales of one activation's strips.
class Cutter {
 public:
  Cutter(const Activation& x, const ChannelScales& table, bool is_result)
      : x_(x), table_(table), is_result_(is_result), period_(x.period()), channels_(x.channels()) {}

  // Returns the length of the longest strip that can start there.
  int64_t room_at(int64_t first) const {
    if (channels_ == 1 || period_ == 1) return x_.operands.blocking.elements();
    return std::max<int64_t>((period_ - first % period_) / kStripMultiple * kStripMultiple, kStrip);
  }

  // A strip of under kStripMultiple elements has a copy of its codes.
  Strip strip_at(int64_t first, int64_t count) {
    Strip strip{&x_.element(),
                &x_.recipe->scaling,
                x_.recipe->scaling.zero_point,
                x_.operands.codes + first,
                table_.scales,
                table_.zeros,
                table_.inverses,
                0,
                0,
                table_.are_moderate,
                table_.are_ordinary};
    if (count < kStripMultiple) {
      std::copy_n(strip.codes, count, tail_);
      strip.codes = tail_;
    }
    if (channels_ == 1) return strip;
    const int64_t channel = first / period_ % channels_, head = period_ - first % period_;
    if (period_ == 1) {
      strip.first_entry = channel, strip.cycle = round_up(kStripMultiple, channels_);
      return strip;
    }
    strip.scales += channel, strip.zeros += channel, strip.inverses += channel;
    if (head >= count) return strip;
    const auto repeat = [&](const float*& entries, Buffer& buffer) {
      stages_.repeat(entries, head, std::min<int64_t>(period_, kStrip),
                     round_up(count, kStripMultiple), buffer.floats);
      entries = buffer.floats;
    };
    strip.cycle = kStrip;
    repeat(strip.scales, repeated_[0]);
    if (strip.zero_point != ZeroPoint::kNone) repeat(strip.zeros, repeated_[1]);
    if (is_result_) repeat(strip.inverses, repeated_[2]);
    return strip;
  }

  void write_back(int64_t first, int64_t count) const {
    if (count < kStripMultiple) std::copy_n(tail_, count, x_.operands.codes + first);
  }

 private:
  const Activation& x_;
  const ChannelScales& table_;
  const Stages& stages_ = FB_ACTIVE_ISA(kStages);
  const bool is_result_;
  const int64_t period_, channels_;
  Buffer repeated_[3];
  uint8_t tail_[kStripMultiple] = {};
};

// Does one thread's share of the work. There is a table for each argument, and then the result's.
class Recoder {
 public:
  Recoder(const Division& division, const Recoding& recoding,
          const std::vector<ChannelScales>& tables)
      : division_(division),
        result_(recoding.result),
        pass_(division.last_pass),
        buffers_(new Buffer[recoding.arguments.size() + division.rest.size]) {
    cutters_.reserve(tables.size());
    for (const Activation& x : recoding.arguments) {
      cutters_.emplace_back(x, tables[values_.size()], false);
      values_.push_back(buffers_[values_.size()].floats);
    }
    if (result_.recipe) cutters_.emplace_back(result_, tables.back(), true);
  }

  void run(int64_t first, int64_t end) {
    const bool is_float32 = result_.operands.output_type == FloatType::kFloat32;
    const bool needs_buffers = division_.is_interpreted() || !(result_.recipe || is_float32);
    for (int64_t count; first < end; first += count) {
      count = needs_buffers ? std::min<int64_t>(end - first, kStrip) : end - first;
      for (const Cutter& each : cutters_) count = std::min(count, each.room_at(first));
      if (count > kStripMultiple) count -= count % kStripMultiple;
      run_strip(first, count);
    }
  }

 private:
  void run_strip(int64_t first, int64_t count) {
    const FloatType type = result_.operands.output_type;
    char* const out = result_.recipe
                          ? nullptr
                          : static_cast<char*>(result_.operands.output) + first * bytes_of(type);
    const bool is_direct = out && type == FloatType::kFloat32 && count >= kStripMultiple;
    pass_.floats = is_direct ? reinterpret_cast<float*>(out) : values_[0];
    pass_.count = round_up(count, kStripMultiple);
    if (division_.is_interpreted()) interpret(first, count);
    for (int i = 0; i < pass_.term_count; ++i) {
      pass_.terms[i] = cutters_[division_.terms[i]].strip_at(first, count);
    }
    if (!out) pass_.result = cutters_.back().strip_at(first, count);
    if (!out || !division_.is_interpreted()) loops_.run(pass_);
    if (!out) return cutters_.back().write_back(first, count);
    if (!is_direct) stages_.narrow(type, pass_.floats, count, out);
  }

  void interpret(int64_t first, int64_t count) {
    decoding_.count = pass_.count, decoding_.term_count = 1;
    for (size_t i = 0; i < values_.size(); ++i) {
      decoding_.terms[0] = cutters_[i].strip_at(first, count);
      decoding_.floats = values_[i];
      loops_.run(decoding_);
    }
    interpret_(division_.rest, values_.data(), &pass_.floats, count,
               buffers_[values_.size()].floats);
  }

  const Division& division_;
  const Activation& result_;
  const Stages& stages_ = FB_ACTIVE_ISA(kStages);
  const StripLoops& loops_ = FB_ACTIVE_ISA(kStripLoops);
  const expression::Evaluate interpret_ = expression::active_interpreter();
  Pass pass_, decoding_{};
  const std::unique_ptr<Buffer[]> buffers_;  // Those after the arguments' are the scratch memory.
  std::vector<float*> values_;
  std::vector<Cutter> cutters_;
};

// Under one scale on each side, a function of one activation is a function of its 256 codes.
bool suits_table(const Division& division, const Recoding& recoding) {
  const Activation &x = recoding.arguments[0], &y = recoding.result;
  const bool is_quicker = FB_ACTIVE_ISA(kTableLoops).looks_up_in_vectors ||
                          division.is_interpreted() || x.element().kind != Kind::kInteger;
  return is_quicker && recoding.arguments.size() == 1 && y.recipe &&
         x.channels() * y.channels() == 1 && x.operands.blocking.elements() > kStrip;
}

void recode_by_table(const Program& program, const Recoding& recoding, int threads) {
  uint8_t table[256];
  std::iota(table, table + 256, 0);
  Recoding of_table = recoding;
  for (Activation* each : {&of_table.arguments[0], &of_table.result}) {
    each->operands.codes = table;
    each->operands.blocking = make_blocking({1, 1, 256}, {1, 1, 256}, 256);
  }
  recode(program, of_table, 1);
  const Operands &x = recoding.arguments[0].operands, &y = recoding.result.operands;
  const auto look_up = FB_ACTIVE_ISA(kTableLoops).look_up;
  share_out(threads, x.blocking.elements(), 1, kStrip, [&](int64_t first, int64_t end, int) {
    look_up(table, x.codes + first, end - first, y.codes + first);
  });
}

}  // namespace

void recode(const Program& program, const Recoding& recoding, int threads) {
  Division division(program, recoding.result);
  if (suits_table(division, recoding)) return recode_by_table(program, recoding, threads);
  std::vector<ChannelScales> tables;
  for (const Activation& x : recoding.arguments) tables.emplace_back(x, kStrip);
  if (recoding.result.recipe) tables.emplace_back(recoding.result, kStrip);
  simplify(division, recoding, tables);
  std::vector<std::unique_ptr<Recoder>> recoders(std::max(threads, 1));
  const int64_t elements = recoding.arguments[0].operands.blocking.elements();
  share_out(threads, elements, 1, kStrip, [&](int64_t first, int64_t end, int thread) {
    std::unique_ptr<Recoder>& own = recoders[thread];
    if (!own) own = std::make_unique<Recoder>(division, recoding, tables);
    own->run(first, end);
  });
}

}  // namespace fewbits::quant::cpu
