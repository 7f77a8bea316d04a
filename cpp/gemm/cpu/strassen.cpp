// The rows are [a11 a12; a21 a22], the two panels [b11 b12; b21 b22] and the sums [c11 c12; c21
// c22].
#include "gemm/cpu/strassen.h"

#include <algorithm>

#include "gemm/cpu/scratch.h"

namespace fewbits::gemm::cpu {

bool Strassen::suits(const Kernels& kernels, const PanelProduct& job) {
  // On less, the additions cost more than the product that they save.
  constexpr int kFewestRows = 48, kFewestWords = 128;
  return kernels.integers_per_word == 2 && job.arithmetic == Arithmetic::kInteger &&
         !job.row_terms.zeros && !job.lane_terms.zeros && job.row_count % (2 * kTileRows) == 0 &&
         job.row_count >= kFewestRows && job.words % 2 == 0 && job.words >= kFewestWords;
}

Strassen::Strassen(const Kernels& kernels, const PanelProduct& job)
    : kernels_(kernels), rows_(job.row_count / 2), words_(job.words / 2) {
  thread_local Scratch scratch;
  s1_ = scratch.reserve_rows<int32_t>(job.row_count, kRowPitch);
  s2_ = s1_.from(0, kRowPitch / 2), s3_ = s1_.from(rows_), s4_ = s2_.from(rows_);
  const auto a11 = job.rows, a12 = a11.from(0, words_), a21 = a11.from(rows_),
             a22 = a12.from(rows_);
  kernels.add(Addition::kHalves, a21, a22, rows_, words_, s1_);
  kernels.add(Addition::kLessHalves, s1_, a11, rows_, words_, s2_);
  kernels.add(Addition::kLessHalves, a11, a21, rows_, words_, s3_);
  kernels.add(Addition::kLessHalves, a12, s2_, rows_, words_, s4_);
}

void Strassen::multiply(const PanelProduct& left, const PanelProduct& right) const {
  const int panel_size = words_ * left.lanes, sum_size = rows_ * left.lanes;
  thread_local Scratch scratch;
  int32_t* const t = scratch.reserve<int32_t>(panel_size + sum_size);
  int32_t* const x = t + panel_size;
  const auto a11 = left.rows, a12 = a11.from(0, words_), a22 = a12.from(rows_);
  const int32_t *b11 = left.panel, *b21 = b11 + panel_size, *b12 = right.panel,
                *b22 = b12 + panel_size;
  int32_t *c11 = left.sums.data, *c21 = c11 + sum_size, *c12 = right.sums.data,
          *c22 = c12 + sum_size;
  for (int32_t* sums : {c11, c12}) std::fill_n(sums, left.accumulate ? 0 : 2 * sum_size, 0);

  PanelProduct half = left;
  half.row_count = rows_;
  half.words = words_;
  int turn = 0;
  const auto add_product = [&](Rows<const int32_t> rows, const int32_t* panel, int32_t* sums,
                               bool accumulate = true) {
    half.rows = rows;
    half.panel = panel;
    half.sums.data = sums;
    half.accumulate = accumulate;
    // The first four products each prefetch half of what one job would.
    for (int i = 0; i < 2; ++i) {
      Upcoming& part = half.upcoming[i] =
          turn < 4 ? (turn < 2 ? left : right).upcoming[i] : Upcoming{};
      part.row_count = ceil_div(part.row_count, 2);
      part.rows = part.rows.from(turn % 2 * part.row_count);
    }
    ++turn;
    kernels_.multiply_panel(half);
  };
  const auto difference = [&](const int32_t* first, const int32_t* second) {
    kernels_.add(Addition::kLessHalves, {first, 0}, {second, 0}, 1, panel_size, {t, 0});
    return t;
  };
  const auto add_x = [&](int32_t* sums) {
    kernels_.add(Addition::kWords, {sums, 0}, {x, 0}, 1, sum_size, {sums, 0});
  };

  add_product(s1_, difference(b12, b11), x, false);
  add_x(c12), add_x(c22);
  add_product(a11, b11, x, false);
  add_x(c11);
  add_product(s2_, difference(b22, t), x);
  add_x(c12);
  add_product(a22, difference(b21, t), c21);
  add_product(s3_, difference(b22, b12), x);
  add_x(c21), add_x(c22);
  add_product(a12, b21, c11);
  add_product(s4_, b22, c12);
}

}  // namespace fewbits::gemm::cpu
