#include "gemm/cpu/choice.h"

#include <cmath>
#include <numeric>

#include "gemm/cpu/accumulate.h"
#include "gemm/cpu/depthwise.h"
#include "gemm/cpu/patches.h"
#include "gemm/cpu/writer.h"
#include "runtime/errors.h"

namespace fewbits::gemm::cpu {
namespace {

// Under this, scaling each segment's sums costs more than the integer multiplies save.
constexpr int32_t kShortestSegment = 16;

// A fixed-point step joins the block's scale. This many bits keep the smallest e8m0 scale exact.
constexpr int kLongestFraction = 16;

bool is_small_integer(const Element& element) { return element.is_integer() && element.bits <= 8; }

bool has_small_integers(const Factor& operand) {
  const Element& element = operand.values.element;
  const bool is_fixed = element.codec && element.codec->kind == numeric::Kind::kInteger &&
                        element.bits <= 8 && element.codec->fraction >= 0 &&
                        element.codec->fraction <= kLongestFraction;
  return (is_small_integer(element) || is_fixed) && !operand.biases[0].is_present() &&
         (!operand.zero_points.is_present() || is_small_integer(operand.zero_points.element));
}

// Returns the most that a value can differ from its zero point.
int64_t reach_of(const Operand& operand) {
  const auto lowest = [](const Element& element) {
    return element.storage == Storage::kSigned ? -(1 << (element.bits - 1)) : 0;
  };
  const auto highest = [&](const Element& element) {
    return element.is_integer() ? lowest(element) + (1 << element.bits) - 1 : 0;
  };
  const Element &value = operand.values.element, &zero = operand.zero_points.element;
  return greater(highest(value) - lowest(zero), highest(zero) - lowest(value));
}

int32_t run_along_k(const Matrix& matrix) {
  return matrix.is_present() ? run_of(matrix.column) : kEndlessRun;
}

// Returns the longest run of columns, within a chunk, over which no scale or zero point changes.
int32_t common_segment(const Problem& problem, int32_t chunk) {
  int32_t segment = 0;
  for (const Factor* operand : {&problem.a, &problem.b}) {
    for (const int32_t run : {run_along_k(operand->scales), run_along_k(operand->zero_points)}) {
      if (run < problem.k) segment = std::gcd(segment, run);
    }
  }
  return segment == 0 || segment > chunk ? std::gcd(segment, chunk) : segment;
}

// Returns the reason why B cannot be decoded in registers, or null if it can.
const char* obstacle_to_float_gemv(const Kernels& kernels, const Problem& problem) {
  const Factor& b = problem.b;
  Format format;
  kernels.prepare_format(b.values.element, format);
  const bool is_scaled = b.scales.is_present() || b.zero_points.is_present() || b.global_scale;
  if (format.decoder == Format::Decoder::kNone || (format.bits > 8 && is_scaled)) {
    return "B's codes are too wide to be decoded in registers";
  }
  if (int64_t{problem.k} * format.bits % 8 != 0) return "B's rows end inside a byte";
  // Code 0 pads the last step, and zeros in the tokens must cancel it.
  if (format.decoder == Format::Decoder::kTable && !std::isfinite(format.values[0])) {
    return "B's code 0 is not a finite number";
  }
  const int per_lane = kernels.codes_per_lane(format);
  if (micro_levels(b, per_lane, problem.k) > 0) return nullptr;
  const int32_t run = run_along_k(b.scales);
  if ((b.zero_points.is_present() && run_along_k(b.zero_points) != run) ||
      (run < problem.k && run % per_lane != 0)) {
    return "B's blocks along K are not a multiple of 8 long";
  }
  return nullptr;
}

}  // namespace

int micro_levels(const Factor& b, int codes_per_lane, int32_t k) {
  const auto is_micro = [](const Matrix& level) {
    const int32_t run = run_along_k(level);
    int64_t strides = level.row.stride;
    for (const Axis& axis : level.batch) strides |= axis.stride | axis.step;
    return level.is_present() && level.element.bits == 1 && level.column.stride == 1 && run >= 2 &&
           run <= 32 && (run & (run - 1)) == 0 && level.row.run == 1 && strides % 8 == 0;
  };
  if (!is_micro(b.scales) || run_along_k(b.scales) >= codes_per_lane ||
      b.zero_points.is_present() || b.biases[0].is_present()) {
    return 0;
  }
  const int32_t second = run_along_k(b.upper_scales[0]);
  if (second < k && second % codes_per_lane != 0) return 0;
  // With no level above it, the second must take the global scale along.
  return is_micro(b.upper_scales[0]) && b.upper_scales[1].is_present()
             ? 2
             : b.upper_scales[0].is_present();
}

const Kernels& active_kernels() { return FB_ACTIVE_ISA(kKernels); }

Choice choose(const Kernels& kernels, const Problem& problem, CpuPolicy policy) {
  const auto general = [](const char* reason) { return Choice{true, {}, false, 0, 0, reason}; };
  if (policy == CpuPolicy::kGeneral) return general("the plan asks for it");
  if (problem.is_complex) return general("the tuned kernels take no complex numbers");
  if (problem.sum == Sum::kFloat64) return general("the tuned kernels have no float64 sums");
  if (problem.k == 0) return general("K is 0");

  Choice choice{};
  const bool are_integers = has_small_integers(problem.a) && has_small_integers(problem.b);
  const int32_t chunk = kChunkWords * kernels.integers_per_word;
  choice.segment = are_integers ? common_segment(problem, chunk) : 0;
  if (problem.sum == Sum::kInteger) {
    if (!are_integers) return general("the tuned integer kernels take up to 8 bits");
    if (lesser(run_along_k(problem.a.zero_points), run_along_k(problem.b.zero_points)) <
        problem.k) {
      return general("a zero point changes along K, and no scale does");
    }
    choice.arithmetic = Arithmetic::kInteger;
    choice.is_wide = problem.k * reach_of(problem.a) * reach_of(problem.b) > INT32_MAX;
  } else if (choice.segment >= kShortestSegment && choice.segment % 4 == 0) {
    choice.arithmetic = Arithmetic::kScaled;
  } else if (are_integers) {
    choice.reason = "integer multiplies need blocks along K of 16 or more, in multiples of 4";
  }

  if (problem.gather.operand != Gathered::kNone) {
    if (const char* obstacle = Patches::obstacle(problem, choice.arithmetic))
      return general(obstacle);
    choice.is_depthwise = !problem.accumulator.codec && suits_depthwise(problem, choice.arithmetic);
    const bool has_gemv = problem.gather.operand == Gathered::kA && !choice.is_wide &&
                          choice.arithmetic == Arithmetic::kInteger && is_k_major(problem.b.values);
    choice.gemv_rows = has_gemv ? 2 * kGemvTokens : 0;
    return choice;
  }

  const bool is_exact = choice.arithmetic == Arithmetic::kInteger;
  const char* obstacle = nullptr;
  if (!is_exact && policy == CpuPolicy::kBatchInvariant) {
    obstacle = "batch_invariant keeps one order of sums for every M";
  } else if (choice.is_wide) {
    obstacle = "the sums could pass int32";
  } else if (!is_k_major(problem.b.values)) {
    obstacle = "B's memory does not run along K";
  } else if (!is_exact) {
    obstacle = obstacle_to_float_gemv(kernels, problem);
  }
  // With more rows than this, a panel's one vector is full enough to beat the GEMV kernel.
  const int gemv_rows = choice.arithmetic == Arithmetic::kScaled ? kGemvTokens : 2 * kGemvTokens;
  choice.gemv_rows = obstacle ? 0 : gemv_rows;
  if (problem.m <= gemv_rows) choice.reason = obstacle ? obstacle : choice.reason;
  return choice;
}

}  // namespace fewbits::gemm::cpu

namespace fewbits::gemm {

CpuDescription describe_cpu(const Problem& problem, CpuPolicy policy) {
  using namespace cpu;
  if (problem.accumulator.codec) return describe_accumulating(problem);
  const Kernels& kernels = active_kernels();
  const Choice choice = choose(kernels, problem, policy);
  Problem with_unit_alpha = problem;
  with_unit_alpha.given_alpha = {1, 0};
  std::string reason = choice.reason ? choice.reason : "";
  if (choice.is_general) return {"general", reason, 0};
  if (reason.empty() && !Writer::has_vector_form(with_unit_alpha)) {
    reason = "the epilogue writes this type of result an element at a time";
  }
  const bool is_gemv = problem.m <= choice.gemv_rows && !choice.is_depthwise;
  const char* sums = choice.is_wide                                         ? "int8 to int64"
                     : choice.arithmetic == Arithmetic::kInteger            ? "int8"
                     : choice.arithmetic == Arithmetic::kScaled && !is_gemv ? "block-scaled int8"
                                                                            : "float32";
  const char* form = choice.is_depthwise ? " depthwise" : is_gemv ? " GEMV" : " panels";
  return {concat(runtime::isa_name(runtime::active_isa()), " ", sums, form), reason,
          choice.gemv_rows};
}

}  // namespace fewbits::gemm
