#include "gemm/cpu/choice.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "gemm/cpu/accumulate.h"
#include "gemm/cpu/direct.h"
#include "gemm/cpu/gemv.h"
#include "gemm/cpu/patches.h"
#include "gemm/cpu/phase.h"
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

bool has_halfwords(const Operand& operand) {
  return operand.values.element.bits <= 16 &&
         (!operand.zero_points.is_present() || operand.zero_points.element.bits <= 16);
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
  // The neighbouring taps of a phase need not be neighbours in B.
  if (segment != 0 && has_phases(problem) && problem.k > problem.gather.channels) {
    segment = std::gcd(segment, problem.gather.channels);
  }
  return segment == 0 || segment > chunk ? std::gcd(segment, chunk) : segment;
}

// Cuts the integers into as few digits as keep the sums of a long enough segment within int32.
void choose_digits(const Problem& problem, Choice& choice) {
  constexpr int kFewestColumns = 128;
  const int64_t reaches[] = {reach_of(problem.a), reach_of(problem.b)};
  for (const auto& [of_a, of_b] : {std::pair{1, 1}, {2, 1}, {1, 2}, {2, 2}}) {
    choice.digits[0] = of_a, choice.digits[1] = of_b;
    int64_t product = 1;
    for (int side = 0; side < 2; ++side) {
      // Only a negative number may have the size 2^15.
      const bool is_centred = (side == 0 ? problem.a : problem.b).zero_points.is_present();
      const bool fits = reaches[side] <= INT16_MAX + !is_centred;
      product *= choice.digits[side] == 2 ? std::max<int64_t>(reaches[side] / 256 + 1, 128)
                 : fits                   ? std::max<int64_t>(reaches[side], 1)
                                          : INT32_MAX;
    }
    choice.segment = std::min<int64_t>(INT32_MAX / product / 32 * 32, 2 * kChunkWords);
    if (choice.segment >= kFewestColumns) return;
  }
}

// A quantized operand may be rounded to the type of a bfloat16 result (docs/gemm.md).
void choose_bfloat16(const Kernels& kernels, const Problem& problem, CpuPolicy policy,
                     Choice& choice) {
  const auto is_bfloat16 = [](const Result& d) {
    return d.values.element.storage == Storage::kBfloat16 && !d.values.element.codec;
  };
  const Result* more = problem.more_results;
  const bool may_round = policy == CpuPolicy::kFastest && is_bfloat16(problem.d) &&
                         std::all_of(more, more + problem.more_result_count, is_bfloat16);
  const bool may_defer = Writer::has_vector_form(problem);
  const Factor* operands[] = {&problem.a, &problem.b};
  Bfloat16Form forms[2];
  for (int side = 0; side < 2; ++side) {
    forms[side] = bfloat16_form(kernels, *operands[side], may_defer);
    if (forms[side] == Bfloat16Form::kRounded &&
        !(may_round && operands[side]->values.element.codec))
      return;
  }
  std::copy_n(forms, 2, choice.forms);
  choice.arithmetic = Arithmetic::kBfloat16;
  choice.takes_tiles = true, choice.reason = nullptr;
}

// Returns whether each lane's codes share their scale and their zero point.
bool has_whole_lanes(const Operand& operand, int per_lane, int32_t k) {
  const int32_t run = run_along_k(operand.scales);
  return (!operand.zero_points.is_present() || run_along_k(operand.zero_points) == run) &&
         (run >= k || run % per_lane == 0);
}

bool suits_wholes(const Kernels& kernels, const Problem& problem, const Format& format) {
  const Element& a = problem.a.values.element;
  const Matrix& zeros = problem.b.zero_points;
  const int per_lane = wholes_per_lane(format.bits);
  if (!kernels.gemv_wholes || !has_small_integers(problem.a) ||
      problem.a.zero_points.is_present() ||
      !(a.codec ? a.codec->is_signed : a.storage == Storage::kSigned) ||
      !has_whole_lanes(problem.a, per_lane, problem.k) ||
      !has_whole_lanes(problem.b, per_lane, problem.k)) {
    return false;
  }
  const std::optional<WholeCodes> codes = whole_codes(format);
  return codes && (!zeros.is_present() || (is_small_integer(zeros.element) && codes->step == 1));
}

GemvForm gemv_form(const Kernels& kernels, const Problem& problem) {
  const Factor& b = problem.b;
  Format format;
  kernels.prepare_format(b.values.element, format);
  const bool ends_on_byte = int64_t{problem.k} * format.bits % 8 == 0;
  const bool has_wholes = ends_on_byte && suits_wholes(kernels, problem, format);
  if (problem.sum == Sum::kInteger) {
    return has_wholes && format.bits < 8 ? GemvForm::kWholes : GemvForm::kIntegers;
  }
  if (has_wholes) return GemvForm::kScaledWholes;
  const bool is_scaled = b.scales.is_present() || b.zero_points.is_present() || b.global_scale;
  // Code 0 pads the last step, and zeros in the tokens must cancel it.
  if (!ends_on_byte || format.decoder == Format::Decoder::kNone ||
      format.decoder == Format::Decoder::kWide || (format.bits > 8 && is_scaled) ||
      (format.decoder == Format::Decoder::kTable && !std::isfinite(format.values[0]))) {
    return GemvForm::kDecoded;
  }
  const int per_lane = kernels.codes_per_lane(format);
  return micro_levels(b, per_lane, problem.k) > 0 || has_whole_lanes(b, per_lane, problem.k)
             ? GemvForm::kFloats
             : GemvForm::kDecoded;
}

// With more rows than this, the panel kernel beats the GEMV kernel.
int most_gemv_rows(const Choice& choice) {
  if (choice.gemv_form == GemvForm::kScaledWholes && !choice.takes_tiles)
    return Gemv::kMostTokens - 1;
  return choice.takes_tiles || choice.arithmetic == Arithmetic::kScaled ? kGemvTokens
                                                                        : 2 * kGemvTokens;
}

void choose_for_few_rows(const Kernels& kernels, const Problem& problem, CpuPolicy policy,
                         Choice& choice) {
  const Matrix& b = problem.b.values;
  const bool is_exact = problem.sum == Sum::kInteger;
  const bool keeps_order = !is_exact && policy == CpuPolicy::kBatchInvariant;
  // Strips have the bits of float32 panels.
  if (!is_exact && has_k_major_transpose(b) &&
      (choice.arithmetic == Arithmetic::kFloat || !keeps_order)) {
    const int most = choice.arithmetic == Arithmetic::kFloat ? kMostStripRows : 3 * kTileRows;
    choice.strip_rows = std::min<int64_t>(most, Scratch::kKeptBytes / 4 / problem.k);
    return;
  }
  const char* obstacle = keeps_order      ? "batch_invariant keeps one order of sums for every M"
                         : choice.is_wide ? "the sums could pass int32"
                         : !is_k_major(b) ? "B's memory does not run along K"
                                          : nullptr;
  if (obstacle) {
    if (problem.m <= kGemvTokens) choice.reason = obstacle;
    return;
  }
  choice.gemv_form = gemv_form(kernels, problem);
  choice.gemv_rows = most_gemv_rows(choice);
  if (is_exact || problem.m > choice.gemv_rows) return;
  const bool misses_wholes = kernels.gemv_wholes && has_small_integers(problem.a) &&
                             choice.gemv_form != GemvForm::kScaledWholes;
  choice.reason =
      misses_wholes
          ? "the integer GEMV kernel takes signed inputs with no zero point, and weights whose "
            "values are small whole multiples of their scales, in blocks of a multiple of 8"
          : nullptr;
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

std::optional<WholeCodes> whole_codes(const Format& format) {
  if (format.decoder != Format::Decoder::kTable && format.decoder != Format::Decoder::kInteger) {
    return std::nullopt;
  }
  WholeCodes codes{format.bits, 0, 1, false, 0, {}};
  if (format.bits > 4) {
    if (!format.is_integer || std::abs(format.fraction) > kLongestFraction) return std::nullopt;
    codes.offset = codes.flip = format.is_signed << (format.bits - 1);
    codes.step = std::ldexp(1.0f, -format.fraction);
    return codes;
  }
  const float* const values = format.values;
  const auto is_whole = [&](float value) { return std::fmod(value, codes.step) == 0; };
  for (int fraction = 0; !std::all_of(values, values + 16, is_whole); ++fraction) {
    if (fraction == kLongestFraction) return std::nullopt;
    codes.step /= 2;
  }
  const auto [least, most] = std::minmax_element(values, values + 16);
  const float lowest = std::min(*least, 0.0f) / codes.step, range = *most / codes.step - lowest;
  if (lowest < -255 || range > 255) return std::nullopt;
  codes.offset = static_cast<int>(-lowest), codes.are_small = range < 64;
  for (int i = 0; i < 16; ++i)
    codes.table[i] = static_cast<uint8_t>(values[i] / codes.step - lowest);
  return codes;
}

Choice choose(const Kernels& kernels, const Problem& problem, CpuPolicy policy) {
  Choice choice{};
  const auto general = [&](const char* reason) {
    choice.is_general = true, choice.reason = reason;
    return choice;
  };
  if (policy == CpuPolicy::kGeneral) return general("the plan asks for it");
  if (problem.is_complex) return general("the tuned kernels take no complex numbers");
  if (problem.sum == Sum::kFloat64) return general("the tuned kernels have no float64 sums");
  if (problem.k == 0) return general("K is 0");

  const bool is_gathered = problem.gather.operand != Gathered::kNone;
  const bool are_integers = has_small_integers(problem.a) && has_small_integers(problem.b);
  const int32_t chunk = kChunkWords * kernels.integers_per_word;
  choice.segment = are_integers ? common_segment(problem, chunk) : 0;
  if (problem.sum == Sum::kInteger && !are_integers) {
    if (!has_halfwords(problem.a) || !has_halfwords(problem.b)) {
      return general("the tuned integer kernels take up to 16 bits");
    }
    if (is_gathered) return general("patches of integers are gathered from 8 bits");
    choice.arithmetic = Arithmetic::kHalfwords, choice.is_wide = true;
    choose_digits(problem, choice);
    // Strips add up these integers in float64, which holds this many of their products.
    if (has_k_major_transpose(problem.b.values) && problem.k <= 1 << 19) choice.strip_rows = 3;
    return choice;
  }
  if (problem.sum == Sum::kInteger) {
    if (lesser(run_along_k(problem.a.zero_points), run_along_k(problem.b.zero_points)) <
        problem.k) {
      return general("a zero point changes along K, and no scale does");
    }
    choice.arithmetic = Arithmetic::kInteger, choice.takes_tiles = kernels.tiles != nullptr;
    choice.is_wide = problem.k * reach_of(problem.a) * reach_of(problem.b) > INT32_MAX;
  } else if (choice.segment >= kShortestSegment && choice.segment % 4 == 0) {
    choice.arithmetic = Arithmetic::kScaled;
  } else if (are_integers) {
    choice.reason = "integer multiplies need blocks along K of 16 or more, in multiples of 4";
  }

  if (is_gathered) {
    if (const char* obstacle = Patches::obstacle(problem, choice.arithmetic))
      return general(obstacle);
    choice.is_direct = !problem.accumulator.codec && suits_direct(problem, choice.arithmetic);
    if (choice.is_direct) choice.takes_tiles = false;
    if (!choice.is_direct && has_narrow_groups(problem) && !choice.reason) {
      choice.reason =
          "the direct kernel takes groups of up to 64 channels and 4096 terms, whose inputs share "
          "their scale and zero point";
    }
  }
  if (kernels.tiles && problem.sum != Sum::kInteger && !choice.is_direct &&
      (!is_gathered || choice.arithmetic == Arithmetic::kFloat)) {
    choose_bfloat16(kernels, problem, policy, choice);
  }
  if (!is_gathered) {
    choose_for_few_rows(kernels, problem, policy, choice);
  } else if (problem.gather.operand == Gathered::kA && !choice.is_direct && !choice.is_wide &&
             problem.sum == Sum::kInteger && is_k_major(problem.b.values)) {
    choice.gemv_rows = most_gemv_rows(choice);
  }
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
  if (choice.is_general) return {"general", reason, 0, false};
  if (reason.empty() && !Writer::has_vector_form(with_unit_alpha)) {
    reason = "the epilogue writes this type of result an element at a time";
  }
  // The first phase has the most rows.
  const int32_t rows =
      has_phases(problem) && problem.m > 0 ? Phase(problem, 0).problem().m : problem.m;
  const bool is_gemv = rows <= choice.gemv_rows, is_strips = rows <= choice.strip_rows;
  const char* sums = "float32";
  if (choice.arithmetic == Arithmetic::kHalfwords) {
    sums = "int16 to int64";
  } else if (problem.sum == Sum::kInteger) {
    sums = choice.is_wide ? "int8 to int64" : "int8";
  } else if (is_gemv ? choice.gemv_form == GemvForm::kScaledWholes
                     : !is_strips && choice.arithmetic == Arithmetic::kScaled) {
    sums = "block-scaled int8";
  } else if (!is_gemv && !is_strips && choice.arithmetic == Arithmetic::kBfloat16) {
    sums = "bfloat16";
  }
  const char* form = choice.is_direct ? " direct"
                     : is_gemv        ? " GEMV"
                     : is_strips      ? " strips"
                                      : " panels";
  return {
      concat(runtime::isa_name(runtime::active_isa()), " ", sums, form), reason, choice.gemv_rows,
      std::count(choice.forms, choice.forms + 2, Bfloat16Form::kRounded) && !is_gemv && !is_strips};
}

}  // namespace fewbits::gemm
