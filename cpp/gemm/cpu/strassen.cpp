// The rows are [a11 a12; a21 a22], the two panels [b11 b12; b21 b22], and the sums likewise c:
//
//   s1 = a21 + a22   t1 = b12 - b11   p1 = a11 b11   c11 = p1 + a12 b21
//   s2 = s1 - a11    t2 = b22 - t1    p2 = s1 t1     c12 = p1 + p3 + p2 + s4 b22
//   s3 = a11 - a21   t3 = b22 - b12   p3 = s2 t2     c21 = p1 + p3 + p4 + a22 t4
//   s4 = a12 - s2    t4 = b21 - t2    p4 = s3 t3     c22 = p1 + p3 + p4 + p2
#include "gemm/cpu/strassen.h"

#include "gemm/cpu/scratch.h"

namespace fewbits::gemm::cpu {

bool Strassen::suits(const Kernels& kernels, const PanelProduct& job) {
  // On smaller jobs, the additions cost more than the product that they save.
  constexpr int kFewestRows = 48, kFewestWords = 128;
  return kernels.integers_per_word == 2 && job.arithmetic == Arithmetic::kInteger &&
         !job.row_params.zeros && !job.lane_params.zeros && job.row_count % (2 * kTileRows) == 0 &&
         job.row_count >= kFewestRows && job.words % 2 == 0 && job.words >= kFewestWords;
}

Strassen::Strassen(const Kernels& kernels, const PanelProduct& job)
    : kernels_(kernels), rows_(job.row_count / 2), words_(job.words / 2) {
  thread_local Scratch scratch;
  s_[0] = scratch.reserve_rows<int32_t>(job.row_count, kRowPitch);
  s_[1] = s_[0].from(0, kRowPitch / 2), s_[2] = s_[0].from(rows_), s_[3] = s_[1].from(rows_);
  const auto a = job.rows;
  kernels.add_row_quarters({a, a.from(0, words_), a.from(rows_), a.from(rows_, words_)}, rows_,
                           words_, s_);
}

void Strassen::multiply(const PanelProduct& left, const PanelProduct& right) const {
  const int lanes = left.lanes, panel_size = words_ * lanes, sum_size = rows_ * lanes;
  thread_local Scratch scratch;
  int32_t* const memory = scratch.reserve<int32_t>(4 * (panel_size + sum_size));
  Quarters<int32_t> t, p;
  for (int i = 0; i < 4; ++i) {
    t[i] = {memory + i * panel_size, lanes};
    p[i] = {memory + 4 * panel_size + i * sum_size, lanes};
  }
  const auto a11 = left.rows, a12 = a11.from(0, words_), a22 = a12.from(rows_);
  const int32_t *b11 = left.panel, *b21 = b11 + panel_size, *b12 = right.panel,
                *b22 = b12 + panel_size;
  const Quarters<int32_t> c = {left.sums, right.sums, left.sums.from(rows_),
                               right.sums.from(rows_)};
  kernels_.add_panel_quarters({{b11, 0}, {b12, 0}, {b21, 0}, {b22, 0}}, panel_size, t);

  PanelProduct half = left;
  half.row_count = rows_;
  half.words = words_;
  int turn = 0;
  const auto multiply = [&](Rows<const int32_t> rows, const int32_t* panel, Rows<int32_t> sums,
                            bool accumulate) {
    half.rows = rows;
    half.panel = panel;
    half.sums = sums;
    half.accumulate = accumulate;
    // The first four products each prefetch half of what one job would.
    for (int i = 0; i < 2; ++i) {
      PrefetchRange& part = half.upcoming[i] =
          turn < 4 ? (turn < 2 ? left : right).upcoming[i] : PrefetchRange{};
      part.row_count = ceil_div(part.row_count, 2);
      part.rows = part.rows.from(turn % 2 * part.row_count);
    }
    ++turn;
    kernels_.multiply_panel(half);
  };
  multiply(a22, t[3].data, c[2], left.accumulate);
  multiply(a12, b21, c[0], left.accumulate);
  multiply(s_[3], b22, c[1], left.accumulate);
  multiply(a11, b11, p[0], false);
  for (int i = 0; i < 3; ++i) multiply(s_[i], t[i].data, p[i + 1], false);
  kernels_.add_quarter_products({p[0], p[1], p[2], p[3]}, rows_, lanes, left.accumulate, c);
}

}  // namespace fewbits::gemm::cpu
