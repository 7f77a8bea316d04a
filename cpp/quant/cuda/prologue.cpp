// Lays teams of threads over a prologue's rows, writes its kernel's constants, and launches it.
#include "quant/cuda/launch.h"
#include "quant/cuda/prologue_arguments.h"
#include "quant/prologue_backends.h"

namespace fewbits::quant::cuda {
namespace {

using expression::Op, expression::Program;

constexpr int kWarp = 32, kFewestThreads = 128, kMostThreads = 1024, kShortestSpan = 16;

// This says how blocks lie in rows.
struct Runs {
  bool are_measured = false;
  bool share_rows = true;  // All of a row lies in one block.
  int64_t length = 0;
};

Runs runs_of(const Prologue& prologue, const Conversion& conversion) {
  const int64_t run = conversion.operands.blocking.block[2];
  return {conversion.measures(), run % prologue.length == 0, run};
}

// Adds up the sizes of the elements of some arguments, leaving out those that are one for a row.
int bytes_per_column(const Prologue& prologue, bool are_same_in_all_rows) {
  int bytes = 0;
  for (int i = 0; i < prologue.argument_count; ++i) {
    const Prologue::Argument& x = prologue.arguments[i];
    if (x.column_stride != 0 && x.is_same_in_all_rows() == are_same_in_all_rows) {
      bytes += bytes_of(x.type);
    }
  }
  return bytes;
}

struct Team {
  int span, threads, steps;
  int64_t per_row;
  bool is_resident, holds_all, prefetches;
};

// The choices here were timed on an H200, with 8192 rows of 4096 and of 14336 bfloat16.
Team plan_team(const Prologue& prologue, bool reduces, const Conversion* conversion, Runs runs) {
  constexpr int kElementsPerThread = 32;
  const int64_t length = prologue.length;
  // A longer span chooses fewer scales, but makes more work for L1. That pays where the arithmetic
  // is the limit.
  const bool only_packs =
      conversion && conversion->operation == Operation::kQuantize && prologue.result_count == 1;
  const bool is_long = only_packs && (!reduces || conversion->recipe.element->codec.bits < 8) &&
                       bytes_of(prologue.arguments[0].type) == 2 &&
                       (length | runs.length) % kElementsPerThread == 0;
  Team team;
  team.span = is_long ? kElementsPerThread : kShortestSpan;
  const int64_t spans = ceil_div(length, team.span), best_steps = kElementsPerThread / team.span;
  const bool owns_row = reduces || (runs.are_measured && runs.share_rows);
  const int64_t fewest = runs.are_measured && !runs.share_rows ? runs.length / team.span : 1;
  const int64_t wanted = std::max(ceil_div(spans, best_steps), fewest);
  team.threads = wanted <= kWarp ? next_power_of_two(wanted)
                 : owns_row      ? std::min<int64_t>(round_up(wanted, kWarp), kMostThreads)
                                 : kWarp;
  const int64_t all_steps = ceil_div(spans, team.threads);
  team.steps = owns_row ? all_steps : std::min(all_steps, best_steps);
  team.per_row = ceil_div(all_steps, team.steps);
  team.is_resident = team.steps <= best_steps;
  // There are registers enough to load a norm's gain before its sum, but no more.
  team.holds_all = team.is_resident && reduces && bytes_per_column(prologue, false) <= 2 &&
                   bytes_per_column(prologue, true) <= 2;
  // Memory would idle while a large team, of which an SM has few, does its arithmetic.
  team.prefetches = team.is_resident && (is_long || (only_packs && team.threads > 256));
  return team;
}

// Returns the arguments of __launch_bounds__. Left to itself, ptxas takes more registers than a
// prologue of a few arguments needs.
std::string bounds_for(const Prologue& prologue, int threads) {
  const int registers = bytes_per_column(prologue, false) <= 4 ? 64 : 128;
  return std::to_string(threads) + ", " + std::to_string(std::max(1, 65536 / registers / threads));
}

Access access_to(const Prologue::Argument& x, int64_t length) {
  if (!x.data) return Access::kNumber;
  if (x.column_stride == 0) return Access::kBroadcast;
  bool is_vector =
      x.column_stride == 1 && !x.is_bool && is_aligned(x.data) && length % kShortestSpan == 0;
  for (int64_t stride : x.strides) is_vector &= stride * bytes_of(x.type) % 16 == 0;
  return is_vector ? Access::kVector : Access::kStrided;
}

// Writes the members of the Config that have an entry for each argument, result or reduction.
std::string lists_of(const Program& program, const Prologue& prologue) {
  const auto digit = [](auto value) { return static_cast<char>('0' + static_cast<int>(value)); };
  std::string text =
      "  using Program = ::Expression;\n  static constexpr cuda::ArgumentForm kForms[] = {";
  for (int i = 0; i < prologue.argument_count; ++i) {
    const Prologue::Argument& x = prologue.arguments[i];
    ((text += "{cuda::Access(") += digit(access_to(x, prologue.length))) += "), FloatType(";
    (((text += digit(x.type)) += "), ") += digit(x.is_bool)) += ", ";
    (text += digit(x.is_same_in_all_rows())) += "}, ";
  }
  text += "};\n  static constexpr FloatType kResultTypes[] = {";
  for (int i = 0; i < prologue.result_count; ++i) {
    ((text += "FloatType(") += digit(prologue.results[i].type)) += "), ";
  }
  text += "};\n  static constexpr bool kIsSum[] = {";
  for (int i = 0; i < program.size; ++i) {
    const Op op = program.instructions[i].op;
    if (is_reduction(op)) text += op == Op::kRowSum ? "true, " : "false, ";
  }
  // An array may not be empty.
  return text += "false};\n";
}

}  // namespace

bool fuses(const Prologue& prologue, const Conversion& conversion) {
  const Operands& operands = conversion.operands;
  const Blocking& blocking = operands.blocking;
  const int64_t length = prologue.length, run = blocking.block[2];
  if (length % kShortestSpan != 0 || run % kShortestSpan != 0 || !is_equal_runs(blocking) ||
      !is_aligned(operands) || conversion.derives_global() || conversion.recipe.scaling.searches) {
    return false;
  }
  const Runs runs = runs_of(prologue, conversion);
  if (runs.share_rows) {
    return !runs.are_measured || (run == length && length <= Prologue::kLongestReducedRow);
  }
  return length % run == 0 && (!runs.are_measured || kWarp * kShortestSpan % run == 0);
}

void run(const Program& program, const std::string& expression, const Prologue& prologue,
         const Conversion* conversion, runtime::Stream& stream) {
  const int64_t length = prologue.length;
  const int reductions = std::count_if(program.instructions, program.instructions + program.size,
                                       [](const auto& step) { return is_reduction(step.op); });
  const Runs runs = conversion ? runs_of(prologue, *conversion) : Runs{};
  const Team team = plan_team(prologue, reductions > 0, conversion, runs);
  const int teams = team.threads > kWarp ? 1 : kFewestThreads / team.threads;

  PrologueArguments arguments{};
  arguments.conversion = arguments_for(
      conversion ? conversion->operands
                 : as_one_block(FloatType::kFloat32, nullptr, prologue.rows * length));
  arguments.prologue = prologue;
  for (int axis = 0; axis < prologue.axes; ++axis) {
    arguments.sizes[axis] = divisor(prologue.sizes[axis]);
  }
  arguments.teams_per_row = divisor(team.per_row);
  // This is about as far as the threads that are running reach.
  arguments.rows_ahead = ceil_div(int64_t{32 * 1024} * stream.gpu().multiprocessors, length);

  Source source("prologue.cuh", arguments.conversion, stream);
  if (conversion) {
    const Recipe& recipe = conversion->recipe;
    const Operands& operands = conversion->operands;
    if (operands.zero_points) {
      stream.zero(operands.zero_points, zero_point_bytes(recipe.element->codec, operands));
    }
    const int64_t run_spans = runs.length / team.span;
    source.describe_conversion(conversion->operation, recipe, operands)
        .set("kEncoder", "cuda::Encoder",
             conversion->operation == Operation::kQuantize
                 ? encoder_for(recipe, conversion->operands)
                 : Encoder::kGeneral)
        .set("kIsScaled", recipe.scaling.is_scaled)
        .set("kStoresScales", conversion->operation == Operation::kQuantize)
        .set("kMeasures", runs.are_measured)
        .set("kSharesRow", runs.share_rows)
        .set("kLanesPerBlock", runs.are_measured && !runs.share_rows ? int(run_spans) : 0);
  }
  const bool fills_warps = team.threads >= kWarp && length % (kWarp * team.span) == 0;
  const bool writes_floats =
      !conversion || prologue.result_count > 1 || conversion->operation == Operation::kFakeQuantize;
  const int threads = teams * team.threads;
  source.define(expression, lists_of(program, prologue))
      .set("kConverts", conversion != nullptr)
      .set("kInstructions", program.size)
      .set("kReadsRows", reads_rows(program))
      .set("kReductions", reductions)
      .set("kSpan", team.span)
      .set("kHoldsAll", team.holds_all)
      .set("kAxes", prologue.axes)
      .set("kTeam", team.threads)
      .set("kTeams", teams)
      .set("kSteps", team.steps)
      .set("kIsResident", team.is_resident)
      .set("kPrefetches", team.prefetches)
      .set("kCutsRows", team.per_row > 1)
      .set("kFillsTeams", length == team.per_row * team.threads * team.steps * team.span)
      .set("kHasTail", length % kShortestSpan != 0)
      .set("kTradesHalves", fills_warps && writes_floats)
      .launch(conversion ? "convert_prologue" : "evaluate_prologue",
              ceil_div<int64_t>(prologue.rows * team.per_row, teams), threads, arguments,
              bounds_for(prologue, threads));
}

}  // namespace fewbits::quant::cuda
