#include "gemm/call.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/errors.h"

namespace fewbits::gemm {
namespace {

constexpr Role kRoles[] = {Role::kA, Role::kB, Role::kC, Role::kD};
constexpr PerOperand<const char*> kInputNames{"an input", "an input's scale",
                                              "an input's zero point"};

bool lie_alike(const Matrix& x, const Matrix& y) {
  const auto same = [](const Axis& a, const Axis& b) {
    return a.stride == b.stride && a.run == b.run && a.step == b.step;
  };
  return x.element.width() == y.element.width() && same(x.row, y.row) && same(x.column, y.column) &&
         std::equal(x.batch, x.batch + kBatchAxes, y.batch, same);
}

Factor& factor_in(Problem& problem, Role role) { return role == Role::kA ? problem.a : problem.b; }

Operand& operand_in(Problem& problem, Role role) {
  if (role == Role::kD) return problem.d;
  return role == Role::kC ? problem.c : factor_in(problem, role);
}

// Checks that the gather fits the problem, and returns how many bits past its start it reads.
__int128 reach_of_gather(const Problem& problem) {
  const Gather& gather = problem.gather;
  const bool is_a = gather.operand == Gathered::kA;
  const bool is_b = gather.operand == Gathered::kB;
  const Matrix& values = (is_b ? problem.b : problem.a).values;
  const int bits = values.element.bits, unit = bits > 0 && bits % 8 == 0 ? bits : 1;
  const auto is_stride = [&](int64_t stride) { return stride >= 0 && stride % unit == 0; };
  bool is_sound = gather.channels > 0 && is_stride(gather.image_stride) &&
                  values.row.is_constant() && values.column.is_constant() && !problem.is_complex;
  __int128 pixels = 1, patch = gather.channels, end_bit = __int128{gather.channels - 1} * bits;
  for (const GatherAxis& axis : gather.axes) {
    const int64_t farthest = int64_t{axis.positions - 1} * axis.step +
                             std::abs(int64_t{axis.origin}) +
                             (axis.taps - 1) * std::abs(int64_t{axis.tap_step});
    is_sound = is_sound && is_stride(axis.stride) && farthest <= INT32_MAX &&
               std::min({axis.positions, axis.taps, axis.step, axis.divisor, axis.extent}) > 0;
    pixels *= axis.positions;
    patch *= axis.taps;
    end_bit += __int128{axis.extent - 1} * axis.stride;
  }
  const int32_t all_pixels = is_a ? problem.m : problem.k;
  const int32_t length = is_a ? problem.k : is_b ? problem.n : problem.m;
  require(is_sound && patch == length && all_pixels % pixels == 0,
          "a GEMM's gather does not fit its operand");
  return end_bit + greater<__int128>(all_pixels / pixels - 1, 0) * gather.image_stride;
}

// Checks that matrix.h can load each element, and returns how many bytes hold them all.
int64_t reach(const char* name, const Matrix& matrix, const Extents& extents, int alignment,
              __int128 gathered_bits) {
  const Element& element = matrix.element;
  require(element.bits >= 1 && (element.bits <= 32 || element.bits == 64), name,
          " has elements of ", element.bits, " bits");
  require(element.codec ? element.codec->bits == element.bits : element.storage != Storage::kCodes,
          name, " lacks a codec of its width");
  __int128 end_bit = element.width() + gathered_bits;
  bool is_empty = false;
  for (int index = 0; index < 2 + kBatchAxes; ++index) {
    const Axis& axis = index == 0   ? matrix.row
                       : index == 1 ? matrix.column
                                    : matrix.batch[index - 2];
    require(axis.run >= 1 && axis.stride >= 0 && axis.step >= 0, name, " has a negative stride");
    const bool is_whole = element.bits == 8 * alignment;
    require(!is_whole || (axis.stride % element.bits == 0 && axis.step % element.bits == 0), name,
            " has a stride that is no whole number of elements");
    is_empty |= extents[index] == 0;
    const int32_t last = greater(extents[index] - 1, 0);
    const __int128 last_run = __int128{last / axis.run} * axis.stride;
    const __int128 in_last_run = last_run + __int128{last % axis.run} * axis.step;
    const __int128 in_run_before = last_run - axis.stride + __int128{axis.run - 1} * axis.step;
    end_bit += last < axis.run ? in_last_run : greater(in_last_run, in_run_before);
  }
  require(end_bit < __int128{1} << 62, name, " is too large");
  return is_empty ? 0 : ceil_div(static_cast<int64_t>(end_bit), 8);
}

}  // namespace

OwnedProblem::OwnedProblem(const OwnedProblem& other)
    : Problem(other),
      own_inputs(other.own_inputs),
      own_results(other.own_results),
      own_siblings(other.own_siblings) {
  point_to_arrays();
}

void OwnedProblem::point_to_arrays() {
  inputs = own_inputs.data(), input_count = own_inputs.size();
  more_results = own_results.data(), more_result_count = own_results.size();
  siblings = own_siblings.data(), sibling_count = own_siblings.size();
}

Call::Call(const OwnedProblem& problem, bool grouped, const StagedExtents& staged)
    : problem_(problem), grouped_(grouped), staged_(staged) {
  const int32_t* batch = problem.batch_shape;
  require(problem.m > 0 && problem.n > 0 && problem.k >= 0 && batch[0] > 0 && batch[1] > 0 &&
              batch[2] > 0 && __int128{batch[0]} * batch[1] * batch[2] <= INT32_MAX,
          "a GEMM needs a result that is not empty, and fewer than 2^31 matrices");
  require(problem.a.values.is_present() && problem.b.values.is_present() &&
              problem.d.values.is_present() &&
              (!(grouped || problem.depth_ends) || problem.parts() == batch[2]),
          "a GEMM needs A, B and D, and groups take the last batch axis alone");
  const auto need_within = [](const char* name, const Matrix& matrix, const Extents& extents,
                              __int128 gathered_bits = 0) -> Need {
    if (!matrix.is_present()) return {};
    const int bits = matrix.element.bits;
    const int alignment = bits == 16 || bits == 32 || bits == 64 ? bits / 8 : 1;
    return {reach(name, matrix, extents, alignment, gathered_bits), alignment};
  };
  const auto need = [&](const char* name, const Matrix& matrix, int32_t rows, int32_t columns,
                        __int128 gathered_bits = 0) {
    return need_within(name, matrix, {rows, columns, batch[0], batch[1], batch[2]}, gathered_bits);
  };
  // An epilogue reads a row's scale even when the row is empty.
  const auto needs_of = [&](const PerOperand<const char*>& names, const Operand& operand,
                            int32_t rows, int32_t columns, __int128 gathered_bits = 0) {
    PerOperand<Need> found{need(names.values, operand.values, rows, columns, gathered_bits),
                           need(names.scales, operand.scales, rows, greater(columns, 1)),
                           need(names.zero_points, operand.zero_points, rows, greater(columns, 1))};
    if (operand.global_scale) found.scales.bytes += 4;
    return found;
  };
  require(problem.input_count < kMostArguments && problem.more_result_count < kMostResults,
          "an expression has too many inputs or results");
  for (const Input& input : problem.own_inputs) {
    input_needs_.push_back(needs_of(kInputNames, input, problem.m, problem.n));
  }
  for (const Result& result : problem.own_results) {
    result_needs_.push_back(needs_of(kBufferNames.d, result, problem.m, problem.n));
  }
  if (problem.stored_alpha) needs_.alpha = {4, 4};
  for (Role role : kRoles) {
    const Operand& operand = operand_in(problem_, role);
    const auto& names = kBufferNames[role];
    const bool is_factor = role == Role::kA || role == Role::kB;
    const bool is_gathered = is_factor && problem.gather.operand != Gathered::kNone &&
                             (problem.gather.operand == Gathered::kB) == (role == Role::kB);
    const int32_t rows = role == Role::kB ? problem.n : problem.m;
    const int32_t columns = is_factor ? problem.k : problem.n;
    needs_[role] =
        needs_of(names, operand, rows, columns, is_gathered ? reach_of_gather(problem) : 0);
    if (const auto found = staged.find(role); found != staged.end()) {
      needs_[role].values = need_within(names.values, operand.values, found->second);
    }
    if (!is_factor) continue;
    const Factor& factor = factor_in(problem_, role);
    require(!factor.is_nested() ||
                (factor.scales.is_present() && !is_gathered && problem.sum != Sum::kInteger),
            names.values, " has nested levels, so it cannot be gathered or summed as integers");
    for (int i = 0; i < kUpperLevels; ++i) {
      needs_[role].upper_scales[i] = need(names.scales, factor.upper_scales[i], rows, columns);
    }
    for (int i = 0; i < kBiasLevels; ++i) {
      needs_[role].biases[i] = need(names.scales, factor.biases[i], rows, columns);
    }
  }
  needs_.bias = need(kBufferNames.bias, problem.bias, problem.m, problem.n);
  if (grouped || problem.depth_ends) needs_.group_ends = {int64_t{4} * batch[2], 4};
  if (const Accumulator& sum = problem.accumulator; sum.codec) {
    require(sum.chunk >= 1 && sum.digits >= 1 && !problem.is_complex &&
                problem.sum != Sum::kInteger && !problem.depth_ends,
            "an accumulator takes chunks of all of K's real products, as floats");
    if (sum.codec->rounding == numeric::Rounding::kStochastic) {
      needs_.seed = {sizeof *sum.seed, sizeof *sum.seed};
    }
  }
}

Call Call::with_rows(int32_t m) const {
  OwnedProblem problem = problem_;
  problem.m = m;
  return Call(problem, grouped_, staged_);
}

OwnedProblem Call::bind(const Buffers& buffers, const Numbers& numbers) const {
  OwnedProblem problem = problem_;
  problem.given_alpha = numbers.alpha;
  problem.beta = numbers.beta;
  problem.given_global = numbers.given_global;
  const uint8_t* result = buffers.d.values.data;
  const auto checked = [&](const char* name, const Buffer& buffer, const Need& need,
                           bool may_be_result = false) -> uint8_t* {
    if (need.bytes == 0) return nullptr;
    require(buffer.bytes >= need.bytes, name, " holds ", buffer.bytes, " bytes, but ", need.bytes,
            " are needed");
    require(reinterpret_cast<uintptr_t>(buffer.data) % need.alignment == 0, name,
            " is not aligned to ", need.alignment, " bytes");
    const bool is_apart =
        buffer.data >= result + needs_.d.values.bytes || buffer.data + need.bytes <= result;
    require(is_apart || (may_be_result && buffer.data == result), "out overlaps ", name,
            " in memory: pass another tensor as out");
    return buffer.data;
  };
  // An addend or an input may be D's own memory, in D's layout.
  const auto bind_operand = [&](Operand& operand, const PerOperand<const char*>& names,
                                const PerOperand<Buffer>& given, const PerOperand<Need>& needs,
                                bool is_elementwise) {
    operand.values.data = checked(names.values, given.values, needs.values,
                                  is_elementwise && lie_alike(operand.values, problem.d.values));
    operand.scales.data = checked(names.scales, given.scales, needs.scales);
    operand.zero_points.data = checked(names.zero_points, given.zero_points, needs.zero_points);
    if (!operand.global_scale) return;
    const Buffer last{given.scales.data + given.scales.bytes - 4, 4};
    operand.global_scale = reinterpret_cast<const float*>(checked(names.scales, last, {4, 4}));
  };
  const auto find_padding = [](Result& d, const PerOperand<Need>& needs) {
    d.padding_bytes = d.global_scale ? -needs.scales.bytes & 3 : 0;
  };
  require(buffers.inputs.size() >= input_needs_.size() &&
              buffers.more_results.size() >= result_needs_.size(),
          "a call lacks inputs or results that were planned");
  for (size_t i = 0; i < input_needs_.size(); ++i) {
    bind_operand(problem.own_inputs[i], kInputNames, buffers.inputs[i], input_needs_[i], true);
    problem.own_inputs[i].number = numbers.inputs.at(i);
  }
  for (size_t i = 0; i < result_needs_.size(); ++i) {
    bind_operand(problem.own_results[i], kBufferNames.d, buffers.more_results[i], result_needs_[i],
                 false);
    find_padding(problem.own_results[i], result_needs_[i]);
  }
  find_padding(problem.d, needs_.d);
  problem.stored_alpha =
      reinterpret_cast<const float*>(checked(kBufferNames.alpha, buffers.alpha, needs_.alpha));
  for (Role role : kRoles) {
    const auto& names = kBufferNames[role];
    const auto& given = buffers[role];
    const auto& needs = needs_[role];
    bind_operand(operand_in(problem, role), names, given, needs,
                 role == Role::kC || role == Role::kD);
    if (role == Role::kC || role == Role::kD || !factor_in(problem, role).is_nested()) continue;
    Factor& factor = factor_in(problem, role);
    for (int i = 0; i < kUpperLevels; ++i) {
      factor.upper_scales[i].data =
          checked(names.scales, given.upper_scales[i], needs.upper_scales[i]);
    }
    for (int i = 0; i < kBiasLevels; ++i) {
      factor.biases[i].data = checked(names.scales, given.biases[i], needs.biases[i]);
    }
  }
  problem.bias.data = checked(kBufferNames.bias, buffers.bias, needs_.bias);
  (grouped_ ? problem.group_ends : problem.depth_ends) = reinterpret_cast<const int32_t*>(
      checked(kBufferNames.group_ends, buffers.group_ends, needs_.group_ends));
  problem.accumulator.seed =
      reinterpret_cast<const uint64_t*>(checked(kBufferNames.seed, buffers.seed, needs_.seed));
  return problem;
}

}  // namespace fewbits::gemm
