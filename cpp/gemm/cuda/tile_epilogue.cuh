// The epilogue that takes a tile's sums row by row, from shared memory or from a workspace, and not
// from the tensor cores' fragments. Any warps can therefore run it, while the consumers start on
// the next tile. A thread takes spans of one column after another, so inputs and results move in
// whole sectors, a block's scale takes a few shuffles, and a long expression is compiled once.
//
// Where the expression combines the products of several siblings, a block computes them in turn.
// Its threads hold each Y but the last in a workspace that is small enough to stay in L2.
#pragma once

#include "gemm/cuda/fragment.cuh"
#include "gemm/cuda/spans.cuh"

namespace fewbits::gemm {

// A tile's sums in shared memory, row-major. Vectors of 16 bytes are swizzled within each 128, so
// that neither a fragment's stores nor a row's loads meet a bank twice.
template <class Config>
class Stash {
 public:
  using Total = typename Config::Total;

  FB_INLINE explicit Stash(void* memory) : sums_(static_cast<Total*>(memory)) {}

  template <int kCount>
  FB_INLINE void put(int first_row, int first_column, const Total (&totals)[kCount]) const {
    FB_UNROLL
    for (int i = 0; i < kCount; i += Config::kSwapped ? 1 : 2) {
      const TileCoord at = coord_of<Config>(first_row, first_column, i);
      if constexpr (Config::kSwapped) {
        *place(at.m, at.n) = totals[i];
      } else {
        *reinterpret_cast<uint2*>(place(at.m, at.n)) = {bit_cast<uint32_t>(totals[i]),
                                                        bit_cast<uint32_t>(totals[i + 1])};
      }
    }
  }

  FB_INLINE void operator()(SpanPlace, int m, int n, float (&sums)[kSpan]) const {
    FB_UNROLL
    for (int first = 0; first < kSpan; first += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(place(m, n + first));
      const uint32_t words[] = {four.x, four.y, four.z, four.w};
      for (int i = 0; i < 4; ++i) sums[first + i] = bit_cast<Total>(words[i]);
    }
  }

 private:
  FB_INLINE Total* place(uint32_t m, uint32_t n) const {
    const uint32_t turn = (Config::kSwapped ? m / 2 : m) % 4 * 8 ^ n / 32 % 2 * 4;
    return sums_ + m * Config::kTileN + (n ^ turn);
  }

  Total* sums_;
};

template <class Config, int kThreads>
class TileEpilogue {
 public:
  // `held` is the launch's room for the products that wait for their siblings.
  FB_INLINE TileEpilogue(void* held, int thread)
      : held_(static_cast<float4*>(held) + int64_t{blockIdx.x} * kHeld * kTileQuads),
        thread_(thread) {}

  // Whole warps call it. wait() returns once the sums are there, and read(place, m, n, sums) gives
  // the span at (m, n) of the tile.
  template <class Wait, class Read>
  FB_INLINE void run(const Problem& problem, const Work& work, Wait wait, Read read) const {
    const int32_t rows = lesser(work.end_m - work.first_m, Config::kTileM);
    if (rows <= 0 || work.first_n >= problem.n) return wait();
#pragma unroll 1
    for (int panel = 0; panel < Config::kTileN && work.first_n + panel < problem.n;
         panel += kPanel) {
      const int column = panel + thread_ % kAcross * kSpan, first_row = thread_ / kAcross;
      const int32_t left = problem.n - work.first_n - column;
      const auto place_of = [&](int row) {
        return SpanPlace{work.batch, work.first_m + lesser(row, rows - 1),
                         work.first_n + (left > 0 ? column : 0),
                         row < rows ? lesser(greater(left, 0), kSpan) : 0};
      };
      const SpanPlace top = place_of(0);
      float factors[kSpan], biases[kSpan];
      FB_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        const int32_t n = top.column(i);
        factors[i] =
            Config::kScalesB ? scale_as(kFormats<Config>.b, problem.b, work.batch, n, 0) : 1;
        biases[i] = load_as(kFormats<Config>.bias, 0.0f, problem.bias, work.batch, 0, n);
      }
      const float alpha = problem.alpha().real;
      Row next;
      load<true>(problem, work, top, next);
      if (panel == 0 && is_last(work)) prefetch(problem, work, rows);
      const auto held_at = [&](int row) {
        return held_ + (lesser(row, Config::kTileM - 1) * Config::kTileN + column) / 4;
      };
      const auto load_row = [&](int row) __attribute__((always_inline)) {
        load<false>(problem, work, place_of(row), next);
        FB_UNROLL
        for (int i = 0; i < 2 * kHeld; ++i) {
          if (is_last(work)) next.held[i] = held_at(row)[i / 2 * kTileQuads + i % 2];
        }
      };
      load_row(first_row);
      if (panel == 0) wait();
      // A warp's lanes stay together, for the shuffles.
#pragma unroll 1
      for (int row = first_row; row - thread_ % 32 / kAcross < rows; row += kDown) {
        const Row now = next;
        load_row(row + kDown);
        const SpanPlace at = place_of(row);
        float arguments[Expression::kArguments][kSpan];
        float (&y)[kSpan] = arguments[kHeld];
        read(at, lesser(row, Config::kTileM - 1), column, y);
        const float row_factor = alpha * now.a_scale, beta = problem.beta.real;
        FB_UNROLL
        for (int i = 0; i < kSpan; ++i) {
          const float c = now.c.dequantized(kFormats<Config>.c, Config::kVectorC, i) * beta;
          y[i] = finish(kFormats<Config>, y[i], row_factor, factors[i], c, biases[i]);
        }
        if (is_last(work)) {
          evaluate(problem, now, at, arguments);
        } else if (row < rows) {
          float4* held = held_at(row) + work.sibling * kTileQuads;
          held[0] = {y[0], y[1], y[2], y[3]}, held[1] = {y[4], y[5], y[6], y[7]};
        }
      }
    }
  }

  // One thread of the grid calls it, whether or not there is any tile.
  static FB_INLINE void store_global_scales(const Problem& problem) {
    const auto store = [&](const Result& d) {
      if (!d.global_scale) return;
      float* global = const_cast<float*>(d.global_scale);
      for (int i = 1; i <= d.padding_bytes; ++i) reinterpret_cast<uint8_t*>(global)[-i] = 0;
      *global = quant::accept_global(problem.given_global.at(0));
    };
    if constexpr (Config::kDerivesGlobal) {
      for_each_result(problem, [&](auto index, const Result& d) {
        if (DerivedScales<decltype(index)::kValue>::kBlock > 0) store(d);
      });
      for (int i = 1; i < kSiblings<Config> && kHeld == 0; ++i) store(problem.siblings[i].d);
    }
  }

 private:
  using Expression = typename Config::Expression;
  static constexpr int kPanel = Config::kTileN % 128 == 0  ? 128
                                : Config::kTileN % 64 == 0 ? 64
                                                           : 32;
  static constexpr int kAcross = kPanel / kSpan, kDown = kThreads / kAcross;
  static constexpr int kHeld = Config::kProductsInTurn - 1;
  static constexpr int kInputs = Expression::kArguments - Config::kProductsInTurn;
  static constexpr int kTileQuads = Config::kTileM * Config::kTileN / 4;
  static_assert(Config::kTileN % 32 == 0, "a row of the stash is a whole number of swizzles");

  // This is loaded one row ahead of its use.
  struct Row {
    float a_scale = 1, global = 1;
    OperandSpan c, inputs[greater(kInputs, 1)];
    float4 held[greater(2 * kHeld, 1)];
  };

  template <int kIndex>
  struct Index {
    static constexpr int kValue = kIndex;
  };

  static FB_INLINE bool is_last(const Work& work) { return kHeld == 0 || work.sibling == kHeld; }

  // Loads either what all rows share, or the rest.
  template <bool kShared>
  static FB_INLINE void load(const Problem& problem, const Work& work, SpanPlace at, Row& row) {
    if constexpr (kShared) {
      if (Config::kDerivesGlobal) row.global = quant::accept_global(problem.given_global.at(0));
    } else {
      if (Config::kScalesA)
        row.a_scale = scale_as(kFormats<Config>.a, problem.a, at.batch, at.m, 0);
      row.c.load(kFormats<Config>.c, problem.c, Config::kVectorC, at);
    }
    if constexpr (kInputs > 0) {
      FB_UNROLL
      for (int i = 0; i < kInputs; ++i) {
        if (kShared != bool(Config::kSharedInputs >> i & 1) || !is_last(work)) continue;
        row.inputs[i].load(kExtraFormats<Config>.inputs[i], problem.inputs[i],
                           Config::kVectorInputs >> i & 1, at);
      }
    }
  }

  // One row ahead is time enough to load from L2, but not from memory.
  FB_INLINE void prefetch(const Problem& problem, const Work& work, int32_t rows) const {
    const auto fetch = [&](const Matrix& format, const Matrix& matrix) {
      const int line = 1024 / format.element.bits, lines = ceil_div(Config::kTileN, line);
#pragma unroll 1
      for (int index = thread_; index < rows * lines; index += kThreads) {
        const int32_t n = column_of_b(problem, work, index % lines * line);
        const int64_t bit = matrix.offset(work.batch, work.first_m + index / lines, n);
        ptx::prefetch(matrix.data + (bit >> 3));
      }
    };
    if constexpr (Config::kVectorC) fetch(kFormats<Config>.c.values, problem.c.values);
    if constexpr (kInputs > 0) {
      FB_UNROLL
      for (int i = 0; i < kInputs; ++i) {
        if (((Config::kVectorInputs & ~Config::kSharedInputs) >> i & 1) == 0) continue;
        fetch(kExtraFormats<Config>.inputs[i].values, problem.inputs[i].values);
      }
    }
  }

  static FB_INLINE void evaluate(const Problem& problem, const Row& row, SpanPlace at,
                                 float (&arguments)[Expression::kArguments][kSpan]) {
    FB_UNROLL
    for (int index = 0; index < 2 * kHeld; ++index) {
      const float4 four = row.held[index];
      float* to = &arguments[index / 2][index % 2 * 4];
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
    if constexpr (kInputs > 0) {
      FB_UNROLL
      for (int index = 0; index < kInputs * kSpan; ++index) {
        const int input = index / kSpan, i = index % kSpan;
        const Operand& format = kExtraFormats<Config>.inputs[input];
        arguments[kHeld + 1 + input][i] =
            format.values.is_present()
                ? row.inputs[input].dequantized(format, Config::kVectorInputs >> input & 1, i)
                : static_cast<float>(problem.inputs[input].number);
      }
    }
    float results[Expression::kResults][kSpan];
    Expression::evaluate(arguments, results);
    for_each_result(problem, [&](auto index, const Result& d) __attribute__((always_inline)) {
      constexpr int kIndex = decltype(index)::kValue;
      constexpr Element kElement = format_of_result<Config, kIndex>().values.element;
      if constexpr (DerivedScales<kIndex>::kBlock > 0) {
        store_blocks<DerivedScales<kIndex>, kElement.bits>(d, row.global, at, results[kIndex]);
      } else {
        constexpr bool kIsVector = Config::kVectorResults >> kIndex & 1;
        store_span<kElement.bits, kIsVector, kElement.codec != nullptr>(
            format_of_result<Config, kIndex>(), d, at, results[kIndex]);
      }
    });
  }

  template <int kIndex = 0, class Visit>
  static FB_INLINE void for_each_result(const Problem& problem, Visit visit) {
    visit(Index<kIndex>(), kIndex == 0 ? problem.d : problem.more_results[kIndex - 1]);
    if constexpr (kIndex + 1 < Expression::kResults) for_each_result<kIndex + 1>(problem, visit);
  }

  float4* held_;
  int thread_;
};

}  // namespace fewbits::gemm
