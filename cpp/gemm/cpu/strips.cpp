// This kernel takes a few rows of A by a B whose memory runs along N, as a weight's does in a
// backward pass. A strip of B's memory already has the order of a panel, so it is decoded and
// multiplied with no transposition. Each sum has the bits that the panel kernel would give it.
#include <algorithm>
#include <cstring>

#include "gemm/cpu/scratch.h"
#include "gemm/cpu/tuned.h"
#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

// Narrower strips would use only part of each cache line of 4-bit codes.
constexpr int kFewestColumns = 128;
// Waking the other threads takes as long as decoding this many elements.
constexpr int64_t kWorthThreads = 1 << 16;

// The rows of a strip are too short and too far apart for the hardware prefetcher.
void prefetch(const Reader& reader, const Window& strip) {
  const Matrix& matrix = reader.matrix();
  if (!matrix.is_present() || matrix.row.run != 1 || matrix.column.is_constant()) return;
  const Rows<const uint8_t> rows = reader.bytes(strip);
  const int bytes = reader.entry_count(strip) * matrix.element.bits / 8;
  for (int row = 0; row < strip.rows; ++row) {
    for (int at = 0; at <= bytes; at += 64) __builtin_prefetch(rows[row] + at, 0, 2);
  }
}

// Writes sums of integers that are held as float64.
void write_whole(const Writer& writer, const Window& results, Rows<int32_t> doubles) {
  thread_local Scratch scratch;
  const auto sums = scratch.reserve_rows<int64_t>(results.rows, doubles.pitch / 2);
  for (int i = 0; i < results.rows; ++i) {
    for (int j = 0; j < results.columns; ++j) {
      double sum;
      std::memcpy(&sum, doubles[i] + 2 * j, sizeof sum);
      sums[i][j] = static_cast<int64_t>(sum);
    }
  }
  ColumnOperands operands;
  writer.read_column_operands(results, operands);
  writer.write_wide(results, sums, doubles, operands);
}

void multiply_columns(const Product& product, Rows<const int32_t> tokens, const Window& results) {
  const Kernels& kernels = product.kernels;
  const Source& by_k = *product.b.transposed();
  thread_local Scratch strip_scratch, sum_scratch;
  const bool is_exact = product.choice.arithmetic == Arithmetic::kHalfwords;
  const int pitch = round_up(results.columns, kSpareWords) + kSpareWords;
  // One tile of rows wants its strip in L1, and more want fewer passes over their sums.
  const int depth = results.rows <= kTileRows ? 12 : 64;
  const auto strip = strip_scratch.reserve_rows<float>(depth, pitch);
  PanelProduct job{};
  job.row_count = round_up(results.rows, kTileRows);
  const auto sums = sum_scratch.reserve_rows<int32_t>(job.row_count, pitch << is_exact);
  const auto strip_at = [&](int64_t k) {
    const int rows = static_cast<int>(std::min<int64_t>(depth, product.k - k));
    return Window{results.batch, static_cast<int32_t>(k), rows, results.first_column,
                  results.columns};
  };
  for (int64_t k = 0; k < product.k; k += depth) {
    if (k + depth < product.k) {
      for (const Reader* each : {&by_k.values, &by_k.scales}) prefetch(*each, strip_at(k + depth));
    }
    is_exact ? by_k.centred(strip_at(k), strip) : by_k.floats(strip_at(k), strip);
    job.words = strip_at(k).rows, job.accumulate = k > 0;
    // A tile would be mostly padding for so few rows.
    const bool by_row = results.rows <= kTileRows / 3 || is_exact;
    for (int row = 0; row < (by_row ? results.rows : 1); ++row) {
      for (int lane = 0; lane < results.columns; lane += job.lanes) {
        job.lanes = round_up(results.columns - lane, kernels.lanes);
        if (!by_row) job.lanes = std::min(job.lanes, kernels.panel_lanes);
        job.rows = tokens.from(row, k), job.sums = sums.from(row, lane);
        job.panel = view_as<int32_t>(strip).from(0, lane);
        (is_exact ? kernels.multiply_row_exactly
         : by_row ? kernels.multiply_row
                  : kernels.multiply_floats)(job);
      }
    }
  }
  is_exact ? write_whole(product.writer, results, sums) : product.writer.write(results, sums);
}

}  // namespace

void multiply_strips(const Product& product, const Part& part, int threads) {
  thread_local Scratch scratch;
  const int rows = part.end_row - part.first_row, padded = round_up(rows, kTileRows);
  const auto tokens = scratch.reserve_rows<int32_t>(round_up(padded, kSpareWords),
                                                    round_up(product.k, kSpareWords) + kSpareWords);
  const Window a{part.batch, part.first_row, rows, 0, product.k};
  product.choice.arithmetic == Arithmetic::kHalfwords ? product.a.centred(a, view_as<float>(tokens))
                                                      : product.a.floats(a, view_as<float>(tokens));
  std::fill(tokens[rows], tokens[padded], 0);

  const int64_t n = product.n;
  if (n * product.k * ceil_div(rows, kTileRows) < kWorthThreads) threads = 1;
  const int64_t tasks = round_up(ceil_div(n, kMostBlockColumns), threads);
  const int64_t width = round_up(ceil_div(n, tasks), kFewestColumns);
  runtime::parallel_for(threads, ceil_div(n, width), [&](int64_t task, int) {
    multiply_columns(product, tokens,
                     {part.batch, part.first_row, rows, static_cast<int32_t>(task * width),
                      static_cast<int>(std::min(width, n - task * width))});
  });
  scratch.release_if_large();
}

}  // namespace fewbits::gemm::cpu
