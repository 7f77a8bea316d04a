#include "gemm/cpu/writer.h"

#include <algorithm>

#include "gemm/cpu/evaluator.h"
#include "gemm/cpu/phase.h"
#include "gemm/cpu/scratch.h"
#include "gemm/epilogue.h"

namespace fewbits::gemm::cpu {
namespace {

// Returns whether D is simply the int32 sums.
bool keeps_sums(const Problem& problem) {
  const Element& d = problem.d.values.element;
  return d.storage == Storage::kSigned && d.bits == 32 && !d.is_complex && stays_integer(problem) &&
         problem.alpha().real == 1 && !problem.c.values.is_present() &&
         !problem.bias.is_present() && problem.function == Function::kIdentity;
}

bool has_dense_rows(const Matrix& d) {
  return d.column.run == 1 && d.column.stride == d.element.bits &&
         (!d.element.codec || d.element.bits == 8);
}

bool is_stored_by_vectors(const Result& result) {
  const Element& d = result.values.element;
  if (d.is_complex) return false;
  if (d.codec) return !d.codec->needs_double;
  return d.storage == Storage::kFloat32 || d.storage == Storage::kBfloat16 ||
         d.storage == Storage::kFloat16;
}

}  // namespace

bool has_whole_rows(const Problem& problem) {
  const auto is_whole = [](const Result& d) {
    return (d.values.row.stride | d.values.row.step) % 8 == 0;
  };
  const Result* more = problem.more_results;
  return is_whole(problem.d) && std::all_of(more, more + problem.more_result_count, is_whole);
}

bool Writer::has_vector_form(const Problem& problem) {
  const Result* more = problem.more_results;
  return keeps_sums(problem) ||
         (is_stored_by_vectors(problem.d) &&
          std::all_of(more, more + problem.more_result_count, is_stored_by_vectors));
}

Writer::Writer(const Kernels& kernels, const Problem& problem, const Source& a, const Source& b,
               const Phase* phase, bool applies_scales)
    : kernels_(kernels),
      problem_(problem),
      phase_(phase),
      a_(a),
      b_(b),
      c_(kernels, problem.c),
      d_(kernels, problem.d),
      bias_(kernels, problem.bias, -0.0f),
      keeps_sums_(keeps_sums(problem)),
      has_vector_form_(has_vector_form(problem)),
      are_integers_(problem.sum == Sum::kInteger),
      applies_scales_(applies_scales || are_integers_),
      rows_share_factor_(!applies_scales_ || a.scales.rows_are_equal()),
      has_planes_(c_.values.has_effect() || !d_.scales.rows_are_equal() ||
                  !d_.zero_points.rows_are_equal()),
      // The places of a convolution's rows count strides, and so cannot follow runs.
      is_direct_(has_dense_rows(problem.d.values) &&
                 (problem.d.values.row.run == 1 || problem.gather.operand == Gathered::kNone)),
      evaluator_(problem.function == Function::kOther && has_vector_form_
                     ? std::make_unique<Evaluator>(kernels, problem)
                     : nullptr) {}

Writer::~Writer() = default;

Window Writer::placed(const Window& block, Places& places) const {
  if (!phase_) return block;
  for (int i = 0; i < block.rows;) {
    const Phase::Line line = phase_->line_from(block.first_row + i);
    const int count = std::min(line.count, block.rows - i);
    for (int j = 0; j < count; ++j) places[i++] = line.first + j * line.step;
  }
  return {block.batch, 0, block.rows, block.first_column, block.columns, places};
}

// Of a phase's rows, only the first line is a range.
PrefetchRange Writer::upcoming(const Window& block) const {
  if (!phase_) return d_.upcoming(block);
  const Phase::Line line = phase_->line_from(block.first_row);
  PrefetchRange range = d_.upcoming({block.batch, line.first, std::min(line.count, block.rows),
                                     block.first_column, block.columns});
  range.rows.pitch *= line.step;
  return range;
}

void Writer::write_wide(const Window& given, Rows<const int64_t> sums, Rows<int32_t> room,
                        const ColumnOperands& operands) const {
  Places places;
  const Window block = placed(given, places);
  const bool takes_floats = has_vector_form_ && !keeps_sums_;
  for (int i = 0; i < block.rows; ++i) {
    if (takes_floats) kernels_.wide_to_floats(sums[i], block.columns, view_as<float>(room)[i]);
    for (int j = 0; !takes_floats && j < block.columns; ++j) {
      write_result<int64_t>(problem_, block.batch, block.row(i), block.first_column + j,
                            {sums[i][j], 0}, true);
    }
  }
  if (takes_floats) finish(block, room, true, operands);
}

void Writer::read_row_factors(const Window& block, float* out) const {
  *out = 1;
  if (applies_scales_)
    a_.scales.read_entries({block.batch, block.first_row, block.rows, 0, 1, block.places},
                           {out, 1});
  const float alpha = static_cast<float>(problem_.alpha().real);
  for (int i = 0; alpha != 1 && i < block.rows; ++i) out[i] *= alpha;
}

void Writer::read_column_operands(const Window& columns, ColumnOperands& operands) const {
  operands.first_column = columns.first_column;
  if (keeps_sums_ || !has_vector_form_) return;
  Window row = columns;
  row.rows = 1;
  if (rows_share_factor_) {
    float factor[kSpareWords];
    read_row_factors(row, factor);
    operands.row_factor = *factor;
  }
  if (applies_scales_) {
    b_.scales.read_entries({row.batch, row.first_column, row.columns, 0, 1}, {operands.factors, 1});
  } else {
    std::fill_n(operands.factors, row.columns, 1.0f);
  }
  bias_.read(row, {operands.bias, ColumnOperands::kPitch});
  const auto read_if_shared = [&](const Reader& reader, ColumnOperands::Entries& entries) {
    if (!reader.matrix().is_present() || !reader.rows_are_equal()) return;
    reader.combine(Combine::kAssign, row, {entries, ColumnOperands::kPitch});
  };
  read_if_shared(d_.scales, operands.d_scales);
  read_if_shared(d_.zero_points, operands.d_zero_points);
}

void Writer::write(const Window& block, Rows<int32_t> sums) const {
  ColumnOperands operands;
  read_column_operands(block, operands);
  write(block, sums, operands);
}

void Writer::write(const Window& given, Rows<int32_t> sums, const ColumnOperands& operands) const {
  Places places;
  const Window block = placed(given, places);
  if (keeps_sums_) return store_patterns(block, sums);
  if (has_vector_form_) return finish(block, sums, !are_integers_, operands);
  for (int i = 0; i < block.rows; ++i) {
    for (int j = 0; j < block.columns; ++j) {
      const int32_t m = block.row(i), n = block.first_column + j;
      if (are_integers_) {
        write_result<int64_t>(problem_, block.batch, m, n, {sums[i][j], 0}, true);
      } else {
        write_result<float>(problem_, block.batch, m, n, {bit_cast<float>(sums[i][j]), 0}, false);
      }
    }
  }
}

void Writer::store_patterns(const Window& block, Rows<const int32_t> patterns) const {
  const Matrix& d = problem_.d.values;
  const bool is_plain_copy = d.element.bits == 32 && is_k_major(d);
  for (int i = 0; i < block.rows; ++i) {
    const int64_t start = d.offset(block.batch, block.row(i), 0);
    if (is_plain_copy) {
      std::copy_n(patterns[i], block.columns,
                  reinterpret_cast<int32_t*>(d.data + start / 8) + block.first_column);
      continue;
    }
    for (int j = 0; j < block.columns; ++j) {
      store_bits(d.data, start + d.column.offset(block.first_column + j), d.element.bits,
                 static_cast<uint32_t>(patterns[i][j]));
    }
  }
}

Results Writer::results_of(const Window& block, const ColumnOperands& operands,
                           float* row_factors) const {
  const int skipped = block.first_column - operands.first_column;
  const Matrix& d = problem_.d.values;
  Results results{};
  results.are_integers = are_integers_;
  results.rows = block.rows;
  results.columns = block.columns;
  results.row_factors = {&operands.row_factor, 0};
  if (!rows_share_factor_) {
    read_row_factors(block, row_factors);
    results.row_factors = {row_factors, 1};
  }
  results.column_factors = operands.factors + skipped;
  results.bias = operands.bias + skipped;
  if (d_.scales.matrix().is_present()) results.d_scales = {operands.d_scales + skipped, 0};
  if (d_.zero_points.matrix().is_present())
    results.d_zero_points = {operands.d_zero_points + skipped, 0};
  if (is_direct_) {
    results.destination = {d.data + d.offset(block.batch, block.first_row, block.first_column) / 8,
                           (d.row.run > 1 ? d.row.step : d.row.stride) / 8};
    results.places = block.places;
  }
  return results;
}

bool Writer::multiply_and_write(const PanelProduct& job, const Window& block,
                                const ColumnOperands& operands) const {
  if (keeps_sums_ || !has_vector_form_ || evaluator_ || has_planes_ ||
      problem_.d.values.row.run > 1)
    return false;
  alignas(64) ColumnOperands::Entries row_factors;
  Places places;
  return kernels_.multiply_and_finish(job, problem_,
                                      results_of(placed(block, places), operands, row_factors));
}

void Writer::finish(const Window& block, Rows<int32_t> sums, bool are_floats,
                    const ColumnOperands& operands) const {
  constexpr int kPlaneRows = 2 * kSpareWords;
  thread_local Scratch scratch;
  Rows<float> planes{};
  if (has_planes_) {
    planes = scratch.reserve_rows<float>(3 * kPlaneRows, round_up(block.columns, kSpareWords));
  }
  const int32_t run = problem_.d.values.row.run;
  Window some = block;
  for (int row = 0; row < block.rows; row += some.rows) {
    some = block.some_rows(row, has_planes_ ? kPlaneRows : kMostBlockColumns);
    // Rows are evenly spaced only within a run.
    if (is_direct_ && run > 1) some.rows = std::min(some.rows, run - some.first_row % run);
    alignas(64) ColumnOperands::Entries row_factors;
    Results results = results_of(some, operands, row_factors);
    results.sums = sums.from(row), results.are_integers = !are_floats;
    if (c_.values.has_effect()) {
      c_.floats(some, planes);
      results.c = planes;
    }
    if (evaluator_) {
      kernels_.finish_in_place(problem_, results);
      evaluator_->write(some, view_as<float>(results.sums));
      continue;
    }
    const auto read_plane = [&](const Reader& reader, int place, Rows<const float>& plane) {
      if (reader.rows_are_equal()) return;
      reader.combine(Combine::kAssign, some, planes.from(place * kPlaneRows));
      plane = planes.from(place * kPlaneRows);
    };
    read_plane(d_.scales, 1, results.d_scales);
    read_plane(d_.zero_points, 2, results.d_zero_points);
    kernels_.finish(problem_, results);
    if (!is_direct_) store_patterns(some, results.sums);
  }
}

}  // namespace fewbits::gemm::cpu
