// This is the epilogue of gemm/epilogue.h, on whole vectors.
#pragma once

#include "gemm/cpu/isa/requantize.h"
#include "gemm/epilogue.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

template <class Pattern>
FB_INLINE auto narrow(Ints patterns) {
  if constexpr (sizeof(Pattern) == 1) return numeric::to_bytes(patterns);
  if constexpr (sizeof(Pattern) == 2) return numeric::to_halves(patterns);
  if constexpr (sizeof(Pattern) == 4) return patterns;
}

// Stores make(j) at each whole vector of a row, and as much of the last as belongs to the row.
template <class Pattern, class Make>
FB_INLINE void fill_row(void* row, int64_t count, Make make) {
  Pattern* to = static_cast<Pattern*>(row);
  int64_t j = 0;
  for (; j + kLanes <= count; j += kLanes) store(to + j, narrow<Pattern>(make(j)));
  if (j == count) return;
  const auto last = narrow<Pattern>(make(j));
  __builtin_memcpy(to + j, &last, (count - j) * sizeof(Pattern));
}

// Returns a problem with a bias, with only the fields that gemm::finish reads.
FB_INLINE Problem linear_part(bool has_c, double beta) {
  Problem problem;
  problem.c.values.element.storage = has_c ? Storage::kFloat32 : Storage::kAbsent;
  problem.bias.element.storage = Storage::kFloat32;
  problem.beta.real = beta;
  return problem;
}

// Applies the linear part, ReLU and encode(y, row, column), in one pass with no branch.
template <class Pattern, bool kAreIntegers, bool kHasC, class Encode>
void finish_at_once(const Problem& shared, const Results& shared_results, const Encode encode) {
  // The stores cannot alias these copies, so they stay in registers or become constants.
  const Results results = shared_results;
  const Problem problem = linear_part(kHasC, shared.beta.real);
  const Floats floor = shared.function == Function::kRelu ? Floats{} : -numeric::infinity<Floats>();
  for (int row = 0; row < results.rows; ++row) {
    int32_t* sums = results.sums[row];
    const Floats row_factor = broadcast(*results.row_factors[row]);
    void* to = results.destination.data ? static_cast<void*>(results.destination_of(row)) : sums;
    fill_row<Pattern>(to, results.columns, [&](int64_t j) __attribute__((always_inline)) {
      const Ints sum = load<Ints>(sums + j);
      const Floats y = gemm::finish(problem, kAreIntegers ? to_floats(sum) : Floats(sum),
                                    row_factor, load<Floats>(results.column_factors + j),
                                    kHasC ? load<Floats>(results.c[row] + j) : Floats{},
                                    load<Floats>(results.bias + j));
      return encode(numeric::Lanes<Floats>::at_least(y, floor), row, j);
    });
  }
}

template <class Pattern, class Encode>
void finish_at_once(const Problem& problem, const Results& results, Encode encode) {
  constexpr void (*kForms[2][2])(const Problem&, const Results&, Encode) = {
      {finish_at_once<Pattern, false, false, Encode>, finish_at_once<Pattern, false, true, Encode>},
      {finish_at_once<Pattern, true, false, Encode>, finish_at_once<Pattern, true, true, Encode>}};
  kForms[results.are_integers][results.c.data != nullptr](problem, results, encode);
}

template <Storage kStorage>
struct EncodeFloat {
  FB_INLINE Ints operator()(Floats y, int, int64_t) const {
    return kStorage == Storage::kFloat32 ? Ints(y) : numeric::to_bfloat16(y);
  }
};

// Encodes scaled 8-bit integers that round to nearest. The constant codec removes the other
// branches.
struct EncodeByte {
  double lowest, highest;
  bool zero_point_after;
  Rows<const float> scales, zeros;

  FB_INLINE Ints operator()(Floats y, int row, int64_t j) const {
    numeric::Codec codec{};
    codec.kind = numeric::Kind::kInteger;
    codec.bits = 8;
    codec.lowest = lowest;
    codec.highest = highest;
    codec.nan_code = numeric::kNoCode;
    Result d;
    d.values.element.codec = &codec;
    d.scales.element.storage = Storage::kFloat32;
    d.zero_points.element.storage = zeros.data ? Storage::kFloat32 : Storage::kAbsent;
    d.zero_point_after = zero_point_after;
    return code_of_result(d, y, load<Floats>(scales[row] + j),
                          zeros.data ? load<Floats>(zeros[row] + j) : Floats{});
  }
};

inline void finish_in_place(const Problem& problem, const Results& results) {
  Results in_place = results;
  in_place.destination = {};
  finish_at_once<int32_t>(problem, in_place, EncodeFloat<Storage::kFloat32>{});
}

// Handles any format, with one pass over the sums for each step.
inline void finish_in_steps(const Problem& problem, const Results& results) {
  const Element& d = problem.d.values.element;
  finish_in_place(problem, results);
  for (int row = 0; row < results.rows; ++row) {
    int32_t* values = results.sums[row];
    const auto load_operand = [row](Rows<const float> operand, int j) {
      return operand.data ? load<Floats>(operand[row] + j) : Floats{};
    };
    for (int j = 0; j < results.columns; j += kLanes) {
      const Floats y = load<Floats>(values + j);
      store(values + j, d.codec ? code_of_result(problem.d, y, load_operand(results.d_scales, j),
                                                 load_operand(results.d_zero_points, j))
                        : d.storage == Storage::kFloat32 ? Ints(y)
                        : d.storage == Storage::kFloat16 ? numeric::to_float16(y)
                                                         : numeric::to_bfloat16(y));
    }
    if (!results.destination.data) continue;
    const auto pattern = [values](int64_t j) { return load<Ints>(values + j); };
    if (d.bits == 8) fill_row<uint8_t>(results.destination_of(row), results.columns, pattern);
    if (d.bits == 16) fill_row<uint16_t>(results.destination_of(row), results.columns, pattern);
    if (d.bits == 32) fill_row<int32_t>(results.destination_of(row), results.columns, pattern);
  }
}

// These types of result have a fast path.
enum class FastPath { kNone, kFloat32, kBfloat16, kBytes };

inline FastPath fast_path(const Problem& problem, const Results& results) {
  const Element& d = problem.d.values.element;
  if (!results.destination.data) return FastPath::kNone;
  if (!d.codec && d.storage == Storage::kFloat32) return FastPath::kFloat32;
  if (!d.codec && d.storage == Storage::kBfloat16) return FastPath::kBfloat16;
  const bool is_bytes = d.codec && d.is_integer() && d.bits == 8 && results.d_scales.data &&
                        d.codec->rounding == numeric::Rounding::kNearestEven;
  return is_bytes ? FastPath::kBytes : FastPath::kNone;
}

// It applies no expression but ReLU. D must be float32, bfloat16, float16, or quantized with a
// codec that needs no doubles.
inline void finish(const Problem& problem, const Results& results) {
  const numeric::Codec* codec = problem.d.values.element.codec;
  switch (fast_path(problem, results)) {
    case FastPath::kFloat32:
      return finish_at_once<int32_t>(problem, results, EncodeFloat<Storage::kFloat32>{});
    case FastPath::kBfloat16:
      return finish_at_once<uint16_t>(problem, results, EncodeFloat<Storage::kBfloat16>{});
    case FastPath::kBytes:
#if defined(__AVX2__)
      if (has_alike_rows(problem, results)) return requantize(problem, results);
#endif
      return finish_at_once<uint8_t>(
          problem, results,
          EncodeByte{codec->lowest, codec->highest, problem.d.zero_point_after, results.d_scales,
                     results.d_zero_points});
    case FastPath::kNone:
      return finish_in_steps(problem, results);
  }
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
