// A task decodes the terms for one block of D, a slice of K at a time, and hands them to the loops
// of tensor_core_sum.isa.cpp.
#include "gemm/cpu/tensor_core_sum.h"

#include <cmath>
#include <cstring>

#include "gemm/cpu/scratch.h"
#include "gemm/tensor_core_sum.h"
#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

struct Workspace {
  SummedTile tile;
  float totals[kSummedRows][kSummedColumns];
};

class Block {
 public:
  Block(const Problem& problem, const Window& block, Workspace& room)
      : problem_(problem), block_(block), tile_(room.tile), totals_(room.totals) {
    // Spare lanes hold zeros, so that they take no slow path.
    std::memset(tile_.b, 0, sizeof tile_.b);
    std::memset(tile_.sums, 0, block.rows * sizeof tile_.sums[0]);
    std::memset(totals_, 0, block.rows * sizeof totals_[0]);
  }

  void multiply() {
    const int products = problem_.accumulator.chunk;
    for (int32_t k = 0; k < problem_.k; k += kSummedDepth) {
      decode(k);
      for (int first = 0; first < lesser(kSummedDepth, problem_.k - k); first += products) {
        FB_ACTIVE_ISA(kTensorCoreLoops).add_instruction(problem_.accumulator, block_, first, tile_);
        if (promotes_at(problem_, core_, k + first + products)) promote(k + first);
      }
    }
  }

  void write() const {
    for (int i = 0; i < block_.rows; ++i) {
      const int32_t m = block_.first_row + i;
      for (int j = 0; j < block_.columns; ++j) {
        const int32_t n = block_.first_column + j;
        const float sum =
            core_.scales == Scales::kPromoted ? totals_[i][j] : float(tile_.sums[i][j]);
        write_scaled<float>(problem_, block_.batch, m, n, {sum, 0},
                            scale_after(core_, problem_.a, block_.batch, m),
                            scale_after(core_, problem_.b, block_.batch, n));
      }
    }
  }

 private:
  Term<double> term(Gathered side, int32_t row, int32_t k) const {
    if (k >= problem_.k) return {0, 0};
    const bool is_b = side == Gathered::kB;
    const auto load = problem_.gather.operand == side ? term_of<true> : term_of<false>;
    return load(problem_, core_, is_b ? problem_.b : problem_.a,
                is_b ? core_.min_exponent_b : core_.min_exponent_a, block_.batch, row, k);
  }

  void decode(int32_t first_k) {
    for (int i = 0; i < block_.rows; ++i) {
      for (int k = 0; k < kSummedDepth; ++k) {
        const Term<double> found = term(Gathered::kA, block_.first_row + i, first_k + k);
        tile_.a[0][i][k] = found.value, tile_.a[1][i][k] = found.unit;
      }
    }
    for (int j = 0; j < block_.columns; ++j) {
      for (int k = 0; k < kSummedDepth; ++k) {
        const Term<double> found = term(Gathered::kB, block_.first_column + j, first_k + k);
        tile_.b[0][k][j] = found.value, tile_.b[1][k][j] = found.unit;
      }
    }
  }

  void promote(int32_t k) {
    float b_scales[kSummedColumns];
    for (int j = 0; j < block_.columns; ++j) {
      b_scales[j] = problem_.b.scale(block_.batch, block_.first_column + j, k);
    }
    for (int i = 0; i < block_.rows; ++i) {
      const float a_scale = problem_.a.scale(block_.batch, block_.first_row + i, k);
      for (int j = 0; j < block_.columns; ++j) {
        totals_[i][j] = std::fmaf(float(tile_.sums[i][j]), a_scale * b_scales[j], totals_[i][j]);
        tile_.sums[i][j] = 0;
      }
    }
  }

  const Problem& problem_;
  const TensorCoreSum& core_ = problem_.accumulator.tensor_core;
  const Window block_;
  SummedTile& tile_;
  float (&totals_)[kSummedRows][kSummedColumns];
};

}  // namespace

void multiply_as_tensor_cores(const Problem& problem, const Part& part, int threads) {
  const int64_t across = ceil_div(int64_t{problem.n}, kSummedColumns);
  const int64_t down = ceil_div(int64_t{part.end_row} - part.first_row, kSummedRows);
  runtime::parallel_for(threads, down * across, [&](int64_t task, int) {
    const auto m = static_cast<int32_t>(part.first_row + task / across * kSummedRows);
    const auto n = static_cast<int32_t>(task % across * kSummedColumns);
    thread_local Scratch scratch;
    Block block(problem,
                {part.batch, m, lesser(kSummedRows, part.end_row - m), n,
                 lesser(kSummedColumns, problem.n - n)},
                *scratch.reserve<Workspace>(1));
    block.multiply();
    block.write();
  });
}

}  // namespace fewbits::gemm::cpu
