// Picks the kernels for levels and rotations, writes their constants, and launches them.
#include <numeric>

#include "quant/cuda/launch.h"
#include "quant/cuda/level_arguments.h"
#include "quant/level_recipe.h"
#include "quant/micro_exponents.h"

namespace fewbits::quant::cuda {
namespace {

// A longer run would make a kernel of its own for each length of a row.
constexpr int64_t kLongestConstantRun = 1024;

bool is_power_of_two(int64_t n) { return n > 0 && (n & (n - 1)) == 0; }

class Launches {
 public:
  Launches(const LevelRecipe& recipe, const LevelCall& call, runtime::Stream& stream)
      : recipe_(recipe),
        nesting_(recipe.nesting),
        operation_(call.operation),
        stream_(stream),
        counts_{nesting_.scale_count, nesting_.bias_count} {
    static_cast<Arguments&>(arguments_) = arguments_for(call.operands);
    arguments_.rotation = call.rotation;
    for_each_level([&](int chain, int index) {
      const LevelBuffer& level =
          (chain == kScales ? call.levels.scales : call.levels.biases)[index];
      arguments_.levels[chain][index] = level;
      for (int axis = 0; axis < 3; ++axis) {
        arguments_.extents[chain][index][axis] = divisor(level.blocking.block[axis]);
      }
    });
  }

  // Returns the elements that a thread of convert_runs would take, or 0 if it cannot run.
  int fused_span() const {
    const int rotation = arguments_.rotation.length;
    const bool rereads_input = nesting_.fit == Fit::kSignedLargest || derives_global();
    if (operation_ == Operation::kDequantize || nesting_.moves || nesting_.fit == Fit::kMean ||
        (rotation && rereads_input) || bytes_of(operands_.input_type) == 8 ||
        !is_aligned(operands_) || pads_rows(operands_.blocking)) {
      return 0;
    }
    const int best = bytes_of(operands_.input_type) == 2 ? 32 : 16;
    for (const int span : {best, 48 - best, 8}) {
      const auto can_store = [&](int64_t run, int bits) {
        if (!is_power_of_two(run)) return false;
        const int width = ceil_div(span, run) * bits;
        return width <= 32 && 8 / std::gcd(width, 8) * ceil_div(run, span) <= 32;
      };
      bool fits = arguments_.elements % span == 0 && rotation <= 32 * span &&
                  (!nesting_.has_zero_point || can_store(run_of(kScales, 0), element_bits()));
      for_each_level([&](int chain, int index) {
        fits &= can_store(run_of(chain, index), bits_of_level(chain, index));
      });
      if (fits) return span;
    }
    return 0;
  }

  void run() {
    if (derives_global()) {
      const Operands whole =
          as_one_block(operands_.input_type, operands_.input, arguments_.elements);
      arguments_.tensor_keys = measure(whole, false, stream_);
    }
    // The threads that are launched may not reach the padding.
    if (operation_ == Operation::kQuantize && nesting_.has_zero_point) {
      stream_.zero(operands_.zero_points, zero_point_bytes(recipe_.cast.element->codec, operands_));
    }
    if (const int span = fused_span()) {
      const Codec& element = recipe_.cast.element->codec;
      const bool is_micro = operation_ == Operation::kQuantize && !arguments_.rotation.length &&
                            has_micro_exponents(nesting_, element) && run_of(kScales, 0) <= span;
      Source source = converting_source(is_micro ? "convert_micro.cuh" : "convert_levels.cuh");
      source.set("kSpan", span)
          .set("kRotation", arguments_.rotation.length)
          .set("kIgnoresTinyQuotients", ignores_tiny_quotients(element));
      return launch(source, is_micro ? "convert_micro" : "convert_runs",
                    arguments_.elements / span);
    }
    if (operation_ != Operation::kDequantize) choose_levels();
    convert_levels();
  }

 private:
  template <class Visit>
  void for_each_level(Visit visit) const {
    for (const int chain : {kScales, kBiases}) {
      for (int index = 0; index < counts_[chain]; ++index) visit(chain, index);
    }
  }

  bool derives_global() const {
    return nesting_.has_global && operation_ != Operation::kDequantize &&
           !operands_.given_global.is_present;
  }

  int element_bits() const { return recipe_.cast.element->codec.bits; }

  int bits_of_level(int chain, int index) const {
    return (chain == kScales ? nesting_.scales : nesting_.biases)[index].format.bits;
  }

  // Returns 0 unless the level's blocks are short, equal runs.
  int64_t run_of(int chain, int index) const {
    const Blocking& blocking = arguments_.levels[chain][index].blocking;
    const int64_t run = blocking.block[2];
    return is_equal_runs(blocking) && is_power_of_two(run) && run <= kLongestConstantRun ? run : 0;
  }

  Source source_from(const char* header) const {
    std::string runs[2], bits[2];
    for_each_level([&](int chain, int index) {
      runs[chain] += std::to_string(run_of(chain, index)) + ", ";
      bits[chain] += std::to_string(bits_of_level(chain, index)) + ", ";
    });
    Source source(header, arguments_, stream_);
    source
        .define(recipe_.source,
                "  static FB_INLINE const Nesting& nesting() { return kNesting; }\n"
                "  static FB_INLINE const Codec& element() { return kElement; }\n"
                "  static FB_INLINE const Codec& own_element() { return kOwnElement; }\n"
                "  static constexpr int kLevels[2] = {" +
                    std::to_string(counts_[0]) + ", " + std::to_string(counts_[1]) +
                    "};\n  static constexpr int kRuns[2][kMostLevels] = {{" + runs[0] + "}, {" +
                    runs[1] + "}};\n  static constexpr int kLevelBits[2][kMostLevels] = {{" +
                    bits[0] + "}, {" + bits[1] + "}};\n")
        .set("kOperation", "Operation", operation_)
        .set("kBits", element_bits());
    return source;
  }

  Source converting_source(const char* header) const {
    const bool is_stochastic = recipe_.cast.element->codec.rounding == Rounding::kStochastic;
    Source source = source_from(header);
    source.set("kOutput", "FloatType", operands_.output_type)
        .set("kHasZeroPoint", nesting_.has_zero_point)
        .set("kIsStochastic", is_stochastic)
        .set("kLoadsSeed", operands_.stored_seed != nullptr)
        .set("kHasMask", operands_.mask != nullptr)
        .set("kStartsOnCounter",
             !is_stochastic || (operands_.offset % 8 == 0 && !pads_rows(operands_.blocking)));
    return source;
  }

  void launch(Source& source, const char* kernel, int64_t threads) {
    source.launch(kernel, ceil_div(threads, kThreads), kThreads, arguments_);
  }

  void launch_pass(const char* kernel, int64_t threads) {
    Source source = source_from("level_passes.cuh");
    launch(source, kernel, threads);
  }

  float* array_of(int64_t count, bool is_needed = true) {
    return is_needed ? static_cast<float*>(stream_.scratch(4 * count)) : nullptr;
  }

  void find_means() {
    const int64_t* block = operands_.blocking.block;
    arguments_.unit = mean_unit(operands_.blocking);
    arguments_.runs = block[0] * block[1] * block[2];
    do {
      arguments_.summed = arguments_.sums, arguments_.terms = arguments_.runs;
      arguments_.runs = ceil_div(arguments_.terms, kSummedRun);
      arguments_.sums = array_of(arguments_.blocks * arguments_.runs);
      launch_pass("sum_runs", arguments_.blocks * arguments_.runs);
    } while (arguments_.runs > 1);
    arguments_.ideal.reach = arguments_.sums;
  }

  void choose_upper(int chain, int index) {
    const Blocking& blocking = arguments_.levels[chain][index].blocking;
    Operands ideals{};
    ideals.blocking = over(operands_.blocking, blocking);
    ideals.input = chain == kScales ? arguments_.ideal.reach : arguments_.ideal.bias;
    ideals.input_type = FloatType::kFloat32;
    arguments_.block_keys = measure(ideals, false, stream_);
    arguments_.products[chain][index] = array_of(blocking.blocks());
    Source source = source_from("level_passes.cuh");
    launch(source.set("kChain", chain).set("kIndex", index), "choose_upper", blocking.blocks());
  }

  void choose_levels() {
    const int64_t blocks = arguments_.blocks;
    const bool has_bias = counts_[kBiases] > 0, multiplies = nesting_.division != Division::kExact;
    if (nesting_.fit == Fit::kMean) {
      find_means();
    } else {
      arguments_.block_keys = measure(operands_, nesting_.needs_lowest(), stream_);
      arguments_.ideal = {array_of(blocks), array_of(blocks, has_bias)};
      launch_pass("fit_blocks", blocks);
    }
    uint32_t* const finest_keys = arguments_.block_keys;
    for (const int chain : {kScales, kBiases}) {
      for (int index = counts_[chain] - 1; index > 0; --index) choose_upper(chain, index);
    }
    arguments_.block_keys = finest_keys;
    arguments_.factors = {array_of(blocks), array_of(blocks, has_bias),
                          array_of(blocks, nesting_.has_zero_point), array_of(blocks, multiplies),
                          array_of(blocks, multiplies)};
    launch_pass("choose_finest", blocks);
  }

  void convert_levels() {
    const Blocking& blocking = operands_.blocking;
    const bool pads = pads_rows(blocking);
    const int64_t groups_per_row = ceil_div(blocking.row_length, 8);
    if (pads) arguments_.groups_per_row = divisor(groups_per_row);
    int shared = 8;
    while (shared > 1 && (!spans_fit(blocking, shared) || blocking.row_length % shared != 0))
      shared /= 2;
    Source source = converting_source("convert_levels.cuh");
    source.set("kShared", shared)
        .set("kFloatZeros", operands_.float_zero_points)
        .set("kIsVector", is_aligned(operands_) && !pads)
        .set("kPadsRows", pads)
        .set("kHasTail", arguments_.elements % 8 != 0);
    launch(source, "convert_levels", arguments_.elements / blocking.row_length * groups_per_row);
  }

  const LevelRecipe& recipe_;
  const Nesting& nesting_;
  const Operation operation_;
  runtime::Stream& stream_;
  const int counts_[2];
  LevelArguments arguments_{};
  const Operands& operands_ = arguments_.operands;
};

}  // namespace

void run(const LevelRecipe& recipe, const LevelCall& call, runtime::Stream& stream) {
  Launches launches(recipe, call, stream);
  if (!call.rotation.length || launches.fused_span()) return launches.run();
  // The other kernels work on a rotated copy.
  const Operands& o = call.operands;
  const int64_t elements = o.blocking.elements();
  void* values = stream.scratch(4 * elements);
  constexpr FloatType kSingle = FloatType::kFloat32;
  if (call.operation != Operation::kDequantize) {
    rotate({call.rotation, false, 1, elements, o.input_type, kSingle, o.input, values}, stream);
  }
  LevelCall inner = call;
  inner.rotation.length = 0;
  inner.operands.input = inner.operands.output = values;
  inner.operands.input_type = inner.operands.output_type = kSingle;
  Launches(recipe, inner, stream).run();
  if (call.operation == Operation::kQuantize) return;
  rotate({call.rotation, true, 1, elements, kSingle, o.output_type, values, o.output}, stream);
}

void rotate(const RotationCall& call, runtime::Stream& stream) {
  const int run = call.rotation.length, span = std::max(run / 32, 8);
  const bool is_whole = call.length % run == 0;
  const int64_t rows = is_whole ? 1 : call.rows, length = call.rows / rows * call.length;
  RotationArguments arguments{call.rotation, rows,       length, ceil_div(length, 32 * span),
                              call.input,    call.output};
  Source("rotation.cuh", arguments_for(as_one_block(call.input_type, call.input, 1)), stream)
      .set("kOutput", "FloatType", call.output_type)
      .set("kRun", run)
      .set("kSpan", span)
      .set("kIsWhole", is_whole)
      .set("kIsInverse", call.is_inverse)
      .set("kIsVector", length % span == 0 && is_aligned(call.input) && is_aligned(call.output))
      .launch("rotate_rows", ceil_div(rows * arguments.warps_per_row, kThreads / 32), kThreads,
              arguments);
}

}  // namespace fewbits::quant::cuda
