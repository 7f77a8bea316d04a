// Each task converts a tile's operands to the sum's type, a slice of K at a time, and adds the
// products in rising order of k. The conversion, one element at a time, bounds its speed.
#include "gemm/cpu/general.h"

#include <vector>

#include "gemm/epilogue.h"
#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

constexpr int kSide = 64;

template <class Real>
struct Square {
  Real real[kSide][kSide], imaginary[kSide][kSide];
};

template <class Real>
struct Tile {
  Square<Real> a, b, sums;  // Their shapes are (m, k), (k, n) and (m, n).
};

template <class Real>
void add_products(const Real (&a)[kSide][kSide], const Real (&b)[kSide][kSide], Real sign, int rows,
                  int columns, int depth, Real (&sums)[kSide][kSide]) {
  constexpr int kAtOnce = 8;
  for (int i = 0; i < rows; ++i) {
    for (int first = 0; first < columns; first += kAtOnce) {
      Real held[kAtOnce];
      __builtin_memcpy(held, &sums[i][first], sizeof held);
      for (int k = 0; k < depth; ++k) {
        const Real factor = sign * a[i][k];
        FB_UNROLL
        for (int j = 0; j < kAtOnce; ++j) held[j] += factor * b[k][first + j];
      }
      __builtin_memcpy(&sums[i][first], held, sizeof held);
    }
  }
}

template <class Real>
void multiply_tile(const Problem& problem, const Part& part, int32_t m, int32_t n,
                   Tile<Real>& tile) {
  const int rows = lesser(kSide, part.end_row - m), columns = lesser(kSide, problem.n - n);
  const bool a_is_complex = problem.a.values.element.is_complex;
  const bool b_is_complex = problem.b.values.element.is_complex;
  auto& [a, b, sums] = tile;
  __builtin_memset(sums.real, 0, rows * sizeof sums.real[0]);
  __builtin_memset(sums.imaginary, 0, rows * sizeof sums.real[0]);
  const Depth terms = problem.depth_of(part.batch);
  for (int32_t first_k = terms.first, depth; first_k < terms.end; first_k += depth) {
    depth = lesser(kSide, terms.end - first_k);
    for (int index = 0; index < rows + columns; ++index) {
      const bool is_a = index < rows;
      const int j = index - rows;
      const int32_t row = is_a ? m + index : n + j;
      const bool is_gathered = problem.gather.operand == (is_a ? Gathered::kA : Gathered::kB);
      for (int k = 0; k < depth; ++k) {
        const Complex<Real> value =
            is_gathered
                ? Complex<Real>{problem.gathered_term<Real>(part.batch, row, first_k + k), 0}
                : load_term<Real>(is_a ? problem.a : problem.b, part.batch, row, first_k + k);
        (is_a ? a.real[index][k] : b.real[k][j]) = value.real;
        (is_a ? a.imaginary[index][k] : b.imaginary[k][j]) = value.imaginary;
      }
    }
    add_products<Real>(a.real, b.real, 1, rows, columns, depth, sums.real);
    if (a_is_complex && b_is_complex) {
      add_products<Real>(a.imaginary, b.imaginary, -1, rows, columns, depth, sums.real);
    }
    if (a_is_complex)
      add_products<Real>(a.imaginary, b.real, 1, rows, columns, depth, sums.imaginary);
    if (b_is_complex)
      add_products<Real>(a.real, b.imaginary, 1, rows, columns, depth, sums.imaginary);
  }
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j) {
      write_result<Real>(problem, part.batch, m + i, n + j, {sums.real[i][j], sums.imaginary[i][j]},
                         problem.sum == Sum::kInteger);
    }
  }
}

template <class Real>
void multiply_tiles(const Problem& problem, const Part& part, int threads) {
  const int64_t across = ceil_div(int64_t{problem.n}, kSide);
  const int64_t down = ceil_div(int64_t{part.end_row} - part.first_row, kSide);
  runtime::parallel_for(threads, down * across, [&](int64_t task, int) {
    thread_local std::vector<Tile<Real>> tile(1);
    multiply_tile(problem, part, static_cast<int32_t>(part.first_row + task / across * kSide),
                  static_cast<int32_t>(task % across * kSide), tile[0]);
  });
}

}  // namespace

void multiply_general(const Problem& problem, const Part& part, int threads) {
  if (problem.sum == Sum::kInteger) return multiply_tiles<int64_t>(problem, part, threads);
  if (problem.sum == Sum::kFloat32) return multiply_tiles<float>(problem, part, threads);
  multiply_tiles<double>(problem, part, threads);
}

}  // namespace fewbits::gemm::cpu
