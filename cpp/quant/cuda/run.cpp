// Picks the kernels of a quantization, writes their constants, and launches them.
#include <algorithm>
#include <optional>

#include "quant/cuda/launch.h"
#include "quant/search.h"

namespace fewbits::quant::cuda {
namespace {

Source converting_source(Operation operation, const Recipe& recipe, const Arguments& arguments,
                         runtime::Stream& stream) {
  Source source("convert.cuh", arguments, stream);
  source.describe_conversion(operation, recipe, arguments.operands);
  return source;
}

bool writes_float32(Operation operation, const Operands& operands) {
  return operation != Operation::kQuantize && operands.output_type == FloatType::kFloat32;
}

void convert_elements(Operation operation, const Recipe& recipe, Arguments& arguments,
                      runtime::Stream& stream) {
  const Operands& operands = arguments.operands;
  const Blocking& blocking = operands.blocking;
  const bool pads = pads_rows(blocking);
  const Lookup lookup = lookup_for(blocking);
  const int64_t groups_per_row = ceil_div(blocking.row_length, 8);
  if (pads) arguments.groups_per_row = divisor(groups_per_row);
  const bool is_vector = is_aligned(operands) && !pads;
  // The count of groups for each thread was chosen on an H200 with 2^28 elements.
  const int best =
      operation == Operation::kDequantize || bytes_of(operands.input_type) == 2 ? 4 : 1;
  const int steps = is_vector && lookup < Lookup::kByColumn ? best : 1;
  const bool trades =
      is_vector && writes_float32(operation, operands) && arguments.elements % (32 * 8) == 0;
  converting_source(operation, recipe, arguments, stream)
      .set("kLookup", "cuda::Lookup", lookup)
      .set("kIsVector", is_vector)
      .set("kTradesHalves", trades)
      .set("kPadsRows", pads)
      .set("kMarksBlocks", marks_blocks(recipe.scaling, recipe.element->codec, operands))
      .set("kHasTail", arguments.elements % 8 != 0)
      .set("kSteps", steps)
      .launch("convert_elements",
              ceil_div(arguments.elements / blocking.row_length * groups_per_row, steps * kThreads),
              kThreads, arguments);
}

// This says how convert_blocks lays threads over a block.
struct Team {
  int span, threads, steps, rounds, spans_per_row;
  bool is_full;
};

std::optional<Team> plan_team(Operation operation, const Recipe& recipe, const Operands& operands) {
  const Blocking& blocking = operands.blocking;
  const int bytes = bytes_of(operands.input_type);
  const int64_t elements = blocking.block[1] * blocking.block[2];
  constexpr int kLargestBlockBytes = 64 * 1024;
  const bool derives_all = !operands.given_scale.is_present && !operands.given_zero.is_present;
  // Given scales need no team, but one then stores them in the same launch as the codes.
  const bool stores_given = operation == Operation::kQuantize && !operands.float_zero_points &&
                            !measures_blocks(recipe.scaling, operands);
  if (!(derives_all || stores_given) || recipe.scaling.searches ||
      recipe.element->codec.needs_double || bytes == 8 || !is_aligned(operands) ||
      pads_rows(blocking) || !spans_fit(blocking, 8) || blocking.block[0] != 1 ||
      elements * bytes > kLargestBlockBytes) {
    return std::nullopt;
  }
  Team team;
  // Codes are narrow, so longer spans store them in fewer, wider pieces.
  const bool is_long = operation == Operation::kQuantize && bytes == 2;
  team.span = is_long && spans_fit(blocking, 16) ? 16 : 8;
  // These were chosen on an H200 at 16384 x 16384. Small teams keep more blocks in flight around a
  // barrier.
  int bytes_per_thread = elements * bytes > 4096 ? 128 : 64;
  // With few long blocks, such as a layer's input rows, only the time of one block counts.
  constexpr int kFewBlocks = 1024, kMostThreads = 512;
  if (elements * bytes > 1024 && blocking.block[1] == 1 && blocking.blocks() <= kFewBlocks) {
    bytes_per_thread = std::max<int>(32, next_power_of_two(elements * bytes) / kMostThreads);
  }
  const int spans = elements / team.span, most_steps = bytes_per_thread / (team.span * bytes);
  // Two threads fill the sectors that they store to. Narrow codes are bound by arithmetic instead,
  // and one thread to a block does less of that.
  const bool is_narrow = operation == Operation::kQuantize && recipe.element->codec.bits < 8;
  const int fewest = std::min(spans, is_narrow && team.span * bytes >= 32 ? 1 : 2);
  team.threads = next_power_of_two(std::max(fewest, ceil_div(spans, most_steps)));
  team.steps = ceil_div(spans, team.threads);
  team.rounds = team.threads > 32 ? 1 : std::max(1, most_steps / team.steps);
  team.spans_per_row =
      blocking.block[1] > 1 ? blocking.block[2] / team.span : team.threads * team.steps;
  team.is_full = team.threads * team.steps == spans && blocking.sizes[1] % blocking.block[1] == 0 &&
                 blocking.sizes[2] % blocking.block[2] == 0;
  return team;
}

void convert_blocks(Operation operation, const Recipe& recipe, const Team& team,
                    Arguments& arguments, runtime::Stream& stream) {
  const int threads = team.threads > 32 ? team.threads : kThreads;
  const bool fills_warps = team.is_full && team.threads > 1 && team.spans_per_row % 2 == 0 &&
                           arguments.blocks * team.threads % 32 == 0;
  const bool trades = fills_warps && writes_float32(operation, arguments.operands);
  const bool by_run = is_equal_runs(arguments.operands.blocking);
  converting_source(operation, recipe, arguments, stream)
      .set("kLookup", "cuda::Lookup", by_run ? Lookup::kByRun : Lookup::kByGroup)
      .set("kStoresScales", operation == Operation::kQuantize)
      .set("kTradesHalves", trades)
      .set("kSpan", team.span)
      .set("kTeam", team.threads)
      .set("kSteps", team.steps)
      .set("kRounds", team.rounds)
      .set("kSpansPerRow", team.spans_per_row)
      .set("kFillsTeam", team.is_full)
      .launch("convert_blocks", ceil_div(arguments.blocks, threads / team.threads * team.rounds),
              threads, arguments);
}

void choose_scales(const Recipe& recipe, Arguments& arguments, runtime::Stream& stream) {
  const bool searches = recipe.scaling.searches && !arguments.operands.given_scale.is_present;
  Source("scales.cuh", arguments, stream)
      .describe(recipe, recipe.own_source, arguments.operands)
      .set("kSearches", searches)
      .set("kStoresScales", true)
      .launch("choose_scales", ceil_div(arguments.blocks * (searches ? kCandidates : 1), kThreads),
              kThreads, arguments);
}

// Returns whether search.cuh can bound the error of its estimates for this format.
bool has_error_estimate(const Codec& c, bool has_zeros) {
  if (c.bits > 8 || c.rounding != Rounding::kNearestEven || c.overflow != Overflow::kSaturate) {
    return false;
  }
  if (c.kind == Kind::kInteger) return c.fraction >= 0 && c.fraction <= (has_zeros ? 0 : 8);
  return minifloat::is_common(c) && c.min_exponent >= -30 && c.min_exponent <= 0 &&
         c.max_exponent >= c.min_exponent && c.highest >= 1 && c.highest <= 0x1p32;
}

// Beyond this, an SM lacks the registers to hold a block.
constexpr int kMostSearchThreads = 512;

bool searches_in_registers(const Recipe& recipe, const Operands& operands) {
  const Blocking& blocking = operands.blocking;
  const bool has_zeros = recipe.scaling.zero_point != ZeroPoint::kNone;
  return recipe.scaling.searches && !operands.given_scale.is_present &&
         !operands.given_zero.is_present &&
         has_error_estimate(recipe.own_element->codec, has_zeros) &&
         operands.input_type != FloatType::kFloat64 && is_aligned(operands.input) &&
         spans_fit(blocking, 8) && blocking.block[0] == 1 &&
         blocking.block[1] * blocking.block[2] <= kMostSearchThreads * kTermsPerSum;
}

void search_scales(const Recipe& recipe, Arguments& arguments, runtime::Stream& stream) {
  const Blocking& blocking = arguments.operands.blocking;
  const int elements = blocking.block[1] * blocking.block[2];
  const int held = std::min(elements, kTermsPerSum), needed = ceil_div(elements, held);
  const int team = needed > 32 ? round_up(needed, 32) : next_power_of_two(needed);
  const int threads = team > 32 ? team : kThreads;
  const bool is_full = team * held == elements && blocking.sizes[1] % blocking.block[1] == 0 &&
                       blocking.sizes[2] % blocking.block[2] == 0;
  Source("search.cuh", arguments, stream)
      .describe(recipe, recipe.own_source, arguments.operands)
      .set("kLookup", "cuda::Lookup", is_equal_runs(blocking) ? Lookup::kByRun : Lookup::kByGroup)
      .set("kStoresScales", true)
      .set("kTeam", team)
      .set("kHeld", held)
      .set("kFillsTeam", is_full)
      .set("kIsOneRow", blocking.block[1] == 1)
      .launch("search_scales", ceil_div(arguments.blocks, threads / team), threads, arguments);
}

}  // namespace

void run(Operation operation, const Recipe& recipe, Operands operands, runtime::Stream& stream) {
  const Scaling& scaling = recipe.scaling;
  const bool chooses = scaling.is_scaled && operation != Operation::kDequantize;
  const std::optional<Team> team = chooses ? plan_team(operation, recipe, operands) : std::nullopt;
  if (chooses && !team && operation == Operation::kFakeQuantize) {
    place_scratch(recipe, stream.scratch(scratch_bytes(recipe, operands)), operands);
  }
  Arguments arguments = arguments_for(operands);
  if (!chooses) return convert_elements(operation, recipe, arguments, stream);

  const bool has_zeros = scaling.zero_point != ZeroPoint::kNone;
  if (has_zeros && operands.zero_points) {
    stream.zero(operands.zero_points, zero_point_bytes(recipe.element->codec, operands));
  }
  if (scaling.has_global && !operands.given_global.is_present) {
    arguments.tensor_keys = measure(
        as_one_block(operands.input_type, operands.input, arguments.elements), false, stream);
  }
  if (team) return convert_blocks(operation, recipe, *team, arguments, stream);
  if (searches_in_registers(recipe, operands)) {
    search_scales(recipe, arguments, stream);
  } else {
    if (measures_blocks(scaling, operands))
      arguments.block_keys = measure(operands, has_zeros, stream);
    choose_scales(recipe, arguments, stream);
  }
  convert_elements(operation, recipe, arguments, stream);
}

void store_scales(const Recipe& recipe, const Operands& operands, runtime::Stream& stream) {
  Arguments arguments = arguments_for(operands);
  const int64_t thread_blocks = ceil_div(arguments.blocks, kThreads);
  if (recipe.scaling.zero_point != ZeroPoint::kNone && thread_blocks > 1) {
    stream.zero(operands.zero_points, zero_point_bytes(recipe.element->codec, operands));
  }
  Source("given_scales.cuh", arguments, stream)
      .describe(recipe, recipe.own_source, operands)
      .set("kSearches", false)
      .set("kStoresScales", true)
      .brief()
      .launch("store_given_scales", thread_blocks, kThreads, arguments);
}

void min_max(FloatType type, const void* input, int64_t count, void* output,
             runtime::Stream& stream) {
  Arguments arguments = arguments_for(as_one_block(type, input, count));
  arguments.block_keys = measure(arguments.operands, true, stream);
  arguments.operands.output = output;
  Source("scales.cuh", arguments, stream).launch("finish_min_max", 1, 1, arguments);
}

}  // namespace fewbits::quant::cuda
