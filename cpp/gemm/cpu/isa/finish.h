// The epilogue of gemm/epilogue.h, on whole vectors.
#pragma once

#include "gemm/cpu/isa/words.h"
#include "gemm/epilogue.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// Stores the first `count` lanes, or all.
template <class Pattern>
FB_INLINE void store_patterns(Pattern* to, Ints patterns, int count) {
  const auto put = [&](auto narrow) __attribute__((always_inline)) {
    if (count >= kLanes) return store(to, narrow);
    const auto part = narrow;
    __builtin_memcpy(to, &part, count * sizeof(Pattern));
  };
  if constexpr (sizeof(Pattern) == 1) put(numeric::to_bytes(patterns));
  if constexpr (sizeof(Pattern) == 2) put(numeric::to_halves(patterns));
  if constexpr (sizeof(Pattern) == 4) put(patterns);
}

// Out of line: the curves are long, and would crowd the registers of the usual epilogues.
__attribute__((noinline)) inline void activate_row(Activation activation, int32_t* row, int count) {
  for (int j = 0; j < count; j += kLanes)
    store(row + j, activate(activation, load<Floats>(row + j)));
}

// `encode` gives the patterns of the results at (row, column).
template <class Pattern, class Encode>
FB_INLINE void finish_rows(const Problem& shared, const Results& shared_results, Encode encode) {
  // Copies, which the stores cannot touch, stay in registers.
  const Results results = shared_results;
  Problem problem;
  problem.c.values.element.storage = shared.c.values.element.storage;
  problem.bias.element.storage = shared.bias.element.storage;
  problem.beta = shared.beta;
  problem.activation = Activation::kNone;
  const bool is_relu = shared.activation == Activation::kRelu;
  const bool has_curve = !is_relu && shared.activation != Activation::kNone;
  for (int row = 0; row < results.rows; ++row) {
    int32_t* sums = results.sums[row];
    const Floats row_factor = broadcast(results.row_factors[row]);
    const auto linear = [&](int j) __attribute__((always_inline)) {
      const Ints sum = load<Ints>(sums + j);
      return gemm::finish(problem, results.are_integers ? to_floats(sum) : Floats(sum), row_factor,
                          load<Floats>(results.column_factors + j),
                          results.c.data ? load<Floats>(results.c[row] + j) : Floats{},
                          results.bias ? load<Floats>(results.bias + j) : Floats{});
    };
    if (has_curve) {
      for (int j = 0; j < results.columns; j += kLanes) store(sums + j, linear(j));
      activate_row(shared.activation, sums, results.columns);
    }
    auto* to =
        results.destinations ? reinterpret_cast<Pattern*>(results.destinations[row]) : nullptr;
    for (int j = 0; j < results.columns; j += kLanes) {
      Floats y = has_curve ? load<Floats>(sums + j) : linear(j);
      if (is_relu) y = activate(Activation::kRelu, y);
      const Ints patterns = encode(y, row, j);
      to ? store_patterns(to + j, patterns, results.columns - j) : store(sums + j, patterns);
    }
  }
}

// D is float32, bfloat16, float16 or quantized without need of doubles.
inline void finish(const Problem& problem, const Results& results) {
  const Element& d = problem.d.values.element;
  if (d.codec) {
    const Rows<const float> scales = results.d_scales, zeros = results.d_zero_points;
    return finish_rows<uint8_t>(problem, results, [&](Floats y, int row, int j) {
      return code_of_result(problem, y, scales.data ? load<Floats>(scales[row] + j) : Floats{},
                            zeros.data ? load<Floats>(zeros[row] + j) : Floats{});
    });
  }
  if (d.storage == Storage::kFloat32) {
    return finish_rows<int32_t>(problem, results, [](Floats y, int, int) { return Ints(y); });
  }
  const bool is_half = d.storage == Storage::kFloat16;
  finish_rows<uint16_t>(problem, results, [is_half](Floats y, int, int) {
    return is_half ? numeric::to_float16(y) : numeric::to_bfloat16(y);
  });
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
