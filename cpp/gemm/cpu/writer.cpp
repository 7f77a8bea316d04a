#include "gemm/cpu/writer.h"

#include <algorithm>

#include "gemm/cpu/scratch.h"
#include "gemm/epilogue.h"

namespace fewbits::gemm::cpu {
namespace {

// Whether D is the int32 sums themselves.
bool keeps_sums(const Problem& problem) {
  const Element& d = problem.d.values.element;
  return d.storage == Storage::kSigned && d.bits == 32 && !d.is_complex && stays_integer(problem) &&
         problem.alpha.real == 1 && !problem.c.values.is_present() && !problem.bias.is_present() &&
         problem.activation == Activation::kNone;
}

}  // namespace

bool Writer::has_vector_form(const Problem& problem) {
  const Element& d = problem.d.values.element;
  if (d.is_complex) return false;
  if (d.codec) return !d.codec->needs_double;
  return d.storage == Storage::kFloat32 || d.storage == Storage::kBfloat16 ||
         d.storage == Storage::kFloat16 || keeps_sums(problem);
}

Writer::Writer(const Kernels& kernels, const Problem& problem, const Source& a, const Source& b)
    : kernels_(kernels),
      problem_(problem),
      a_(a),
      b_(b),
      c_(kernels, problem.c),
      d_(kernels, problem.d),
      bias_(kernels, problem.bias, -0.0f),
      keeps_sums_(keeps_sums(problem)),
      has_vector_form_(has_vector_form(problem)) {}

void Writer::write_wide(const BatchIndex& batch, int32_t m, int32_t n, int64_t sum) const {
  write_result<int64_t>(problem_, batch, m, n, {sum, 0}, true);
}

void Writer::write(const Window& block, Rows<int32_t> sums) const {
  if (keeps_sums_) return store_patterns(block, sums);
  if (has_vector_form_) return finish(block, sums);
  for (int i = 0; i < block.rows; ++i) {
    for (int j = 0; j < block.columns; ++j) {
      const int32_t m = block.first_row + i, n = block.first_column + j;
      if (problem_.sum == Sum::kInteger) {
        write_wide(block.batch, m, n, sums[i][j]);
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
    const int64_t start = d.offset(block.batch, block.first_row + i, 0);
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

void Writer::finish(const Window& block, Rows<int32_t> sums) const {
  constexpr int kLine = kMostBlockColumns + kSpareWords, kRowsAtOnce = 2 * kSpareWords;
  alignas(64) float row_factors[kLine], column_factors[kLine], bias[kLine];
  const bool are_integers = problem_.sum == Sum::kInteger;
  const auto read_scales = [&](const Source& source, int32_t first, int count, float* out) {
    if (!are_integers) return static_cast<void>(std::fill_n(out, count, 1.0f));
    source.scales.read_entries({block.batch, first, count, 0, 1}, {out, 1});
  };
  const bool factors_are_equal = !are_integers || a_.scales.rows_are_equal();
  const int factor_count = factors_are_equal ? 1 : block.rows;
  read_scales(a_, block.first_row, factor_count, row_factors);
  read_scales(b_, block.first_column, block.columns, column_factors);
  const float alpha = static_cast<float>(problem_.alpha.real);
  for (int i = 0; alpha != 1 && i < factor_count; ++i) row_factors[i] *= alpha;
  Window some = block;
  some.rows = 1;
  bias_.read(some, {bias, kLine});

  // C and D's scales, each either one row for all or read kRowsAtOnce rows at a time.
  thread_local Scratch scratch;
  const auto planes =
      scratch.reserve_rows<float>(3 * kRowsAtOnce, round_up(block.columns, kSpareWords));
  const auto read_plane = [&](const Reader& reader, int place) -> Rows<const float> {
    if (!reader.matrix().is_present()) return {};
    const Rows<float> plane = planes.from(place * kRowsAtOnce);
    if (reader.rows_are_equal() && some.first_row != block.first_row) return {plane.data, 0};
    Window distinct = some;
    if (reader.rows_are_equal()) distinct.rows = 1;
    reader.combine(Combine::kAssign, distinct, plane);
    return {plane.data, reader.rows_are_equal() ? 0 : plane.pitch};
  };

  const Matrix& d = problem_.d.values;
  const bool is_direct = d.column.run == 1 && d.column.stride == d.element.bits &&
                         (!d.element.codec || d.element.bits == 8);
  const bool has_planes =
      c_.values.has_effect() || !d_.scales.rows_are_equal() || !d_.zero_points.rows_are_equal();
  const int at_once = has_planes ? kRowsAtOnce : kMostBlockColumns;
  Results results{};
  results.are_integers = are_integers;
  results.columns = block.columns;
  results.column_factors = column_factors;
  results.bias = bias;
  for (int row = 0; row < block.rows; row += some.rows) {
    some.first_row = block.first_row + row;
    some.rows = std::min(at_once, block.rows - row);
    if (is_direct) {
      // Rows are evenly spaced only within a run.
      if (d.row.run > 1) some.rows = std::min(some.rows, d.row.run - some.first_row % d.row.run);
      results.destination = {d.data + d.offset(block.batch, some.first_row, block.first_column) / 8,
                             (d.row.run > 1 ? d.row.step : d.row.stride) / 8};
    }
    results.rows = some.rows;
    results.sums = sums.from(row);
    results.row_factors = Rows<float>{row_factors, factors_are_equal ? 0 : 1}.from(row);
    if (c_.values.has_effect()) {
      c_.floats(some, planes);
      results.c = planes;
    }
    results.d_scales = read_plane(d_.scales, 1);
    results.d_zero_points = read_plane(d_.zero_points, 2);
    kernels_.finish(problem_, results);
    if (!is_direct) store_patterns(some, results.sums);
  }
}

}  // namespace fewbits::gemm::cpu
