// A task decodes both operands for one block of D, a slice of K at a time, and hands them to the
// loops of accumulate.isa.cpp.
#include "gemm/cpu/accumulate.h"

#include <algorithm>

#include "gemm/accumulate.h"
#include "gemm/cpu/accumulate_loops.h"
#include "gemm/cpu/scratch.h"
#include "runtime/errors.h"
#include "runtime/threads.h"

namespace fewbits::gemm::cpu {
namespace {

constexpr int kRows = 64, kColumns = kAccumulatedColumns, kDepth = 32;
// With more digits, too many float32 sums land where they must be worked out again.
constexpr int kMostDigitsInFloats = 15;

const AccumulateLoops& active_loops() { return FB_ACTIVE_ISA(kAccumulateLoops); }

// Returns the reason why the sums cannot be kept in float32, or null if they can.
const char* obstacle_to_floats(const Problem& problem) {
  if (!active_loops().in_floats) return "the float32 loop needs AVX2";
  if (problem.accumulator.chunk > 1) return "a chunk is added up in float64";
  if (problem.sum == Sum::kFloat64) return "float32 cannot hold the operands or the result";
  if (problem.accumulator.digits > kMostDigitsInFloats) {
    return "float32 has too few digits to decide this rounding";
  }
  return nullptr;
}

template <class Real>
struct Workspace {
  alignas(64) float decoded[kColumns][kDepth], transposed[kDepth][kColumns];
  alignas(64) Real a[kRows][kDepth], b[kDepth][kColumns];
  alignas(64) Real sums[kRows][kColumns], partials[kRows][kColumns];
  alignas(64) int32_t results[kRows][kColumns + kSpareWords];
};

template <class Real>
class Block {
 public:
  Block(const Kernels& kernels, const Problem& problem, const Window& block, Workspace<Real>& room)
      : kernels_(kernels), problem_(problem), block_(block), room_(room) {}

  void multiply(const Source& a, const Source& b) {
    std::fill_n(&room_.sums[0][0], block_.rows * kColumns, Real{0});
    if (kIsDouble<Real>) std::fill_n(&room_.partials[0][0], block_.rows * kColumns, kEmptyPartial);
    for (int32_t k = 0, depth; k < problem_.k; k += depth) {
      depth = lesser(kDepth, problem_.k - k);
      read_a(a, {block_.batch, block_.first_row, block_.rows, k, depth});
      read_b(b, {block_.batch, block_.first_column, block_.columns, k, depth});
      const AccumulatedSlice<Real> slice{problem_,
                                         block_,
                                         k,
                                         depth,
                                         {room_.a[0], kDepth},
                                         {room_.b[0], kColumns},
                                         {room_.sums[0], kColumns}};
      if constexpr (kIsDouble<Real>) {
        active_loops().in_doubles(slice, {room_.partials[0], kColumns});
      } else {
        active_loops().in_floats(slice);
      }
    }
  }

  void write(const Writer& writer) {
    const bool is_wide = problem_.sum == Sum::kFloat64;
    for (int i = 0; i < block_.rows; ++i) {
      for (int j = 0; j < block_.columns; ++j) {
        room_.results[i][j] = bit_cast<int32_t>(static_cast<float>(room_.sums[i][j]));
        if (!is_wide) continue;
        write_result<double>(problem_, block_.batch, block_.first_row + i, block_.first_column + j,
                             {room_.sums[i][j], 0}, false);
      }
    }
    if (!is_wide) writer.write(block_, {room_.results[0], kColumns + kSpareWords});
  }

 private:
  // Zeros surround a window that is not full, so that spare lanes take no slow path.
  void decode(const Source& source, const Window& window) {
    source.floats(window, {room_.decoded[0], kDepth});
    for (int i = 0; i < round_up(window.rows, kSpareWords); ++i) {
      std::fill(room_.decoded[i] + (i < window.rows ? window.columns : 0),
                room_.decoded[i] + kDepth, 0.0f);
    }
  }

  template <class Place>
  void read_wide(const Factor& operand, Gathered side, const Window& window, Place place) const {
    const auto term = [&](int32_t row, int32_t k) {
      return problem_.gather.operand == side
                 ? problem_.gathered_term<Real>(operand, window.batch, row, k)
                 : accumulated_term<Real>(operand, window.batch, row, k);
    };
    for (int i = 0; i < round_up(window.rows, kSpareWords); ++i) {
      for (int k = 0; k < window.columns; ++k) {
        place(i, k) = i >= window.rows ? 0 : term(window.first_row + i, window.first_column + k);
      }
    }
  }

  void read_a(const Source& a, const Window& window) {
    if (has_wide_terms(problem_.a)) {
      return read_wide(problem_.a, Gathered::kA, window,
                       [&](int i, int k) -> Real& { return room_.a[i][k]; });
    }
    decode(a, window);
    std::copy_n(&room_.decoded[0][0], window.rows * kDepth, &room_.a[0][0]);
  }

  void read_b(const Source& b, const Window& window) {
    if (has_wide_terms(problem_.b)) {
      return read_wide(problem_.b, Gathered::kB, window,
                       [&](int j, int k) -> Real& { return room_.b[k][j]; });
    }
    decode(b, window);
    float* floats = kIsDouble<Real> ? room_.transposed[0] : reinterpret_cast<float*>(room_.b[0]);
    const int columns = round_up(window.rows, kSpareWords);
    kernels_.transpose(view_as<int32_t>(Rows<float>{room_.decoded[0], kDepth}), columns,
                       window.columns, view_as<int32_t>(Rows<float>{floats, kColumns}));
    for (int k = 0; kIsDouble<Real> && k < window.columns; ++k) {
      std::copy_n(room_.transposed[k], columns, room_.b[k]);
    }
  }

  const Kernels& kernels_;
  const Problem& problem_;
  const Window block_;
  Workspace<Real>& room_;
};

template <class Real>
void multiply_block(const Kernels& kernels, const Problem& problem, const Source& a,
                    const Source& b, const Writer& writer, const Window& window) {
  thread_local Scratch scratch;
  Block<Real> block(kernels, problem, window, *scratch.reserve<Workspace<Real>>(1));
  block.multiply(a, b);
  block.write(writer);
}

}  // namespace

void multiply_accumulating(const Kernels& kernels, const Problem& problem, const Source& a,
                           const Source& b, const Writer& writer, const Part& part, int threads) {
  const int64_t across = ceil_div(int64_t{problem.n}, kColumns);
  const int64_t down = ceil_div(int64_t{part.end_row} - part.first_row, kRows);
  const auto multiply =
      obstacle_to_floats(problem) ? multiply_block<double> : multiply_block<float>;
  runtime::parallel_for(threads, down * across, [&](int64_t task, int) {
    const auto m = static_cast<int32_t>(part.first_row + task / across * kRows);
    const auto n = static_cast<int32_t>(task % across * kColumns);
    multiply(kernels, problem, a, b, writer,
             {part.batch, m, lesser(kRows, part.end_row - m), n, lesser(kColumns, problem.n - n)});
  });
}

CpuDescription describe_accumulating(const Problem& problem) {
  const std::string isa = runtime::isa_name(runtime::active_isa());
  if (problem.accumulator.tensor_core.vendor != Vendor::kNone) {
    return {concat(isa, " simulated tensor-core"), "", 0, false};
  }
  const char* obstacle = obstacle_to_floats(problem);
  return {concat(isa, obstacle ? " float64" : " float32", " accumulator"), obstacle ? obstacle : "",
          0, false};
}

}  // namespace fewbits::gemm::cpu
