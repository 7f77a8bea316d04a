// This kernel evaluates a prologue and quantizes its first result, reading each argument once.
//
// A team of kTeam threads owns a row, or a piece of one if nothing is reduced along it. Each thread
// has kSteps spans of kSpan elements:
//
//   | lane 0 | lane 1 | ... | lane kTeam - 1 | lane 0 | lane 1 | ... |
//   |<-------------- step 0 --------------->|<------ step 1 ------>|
//
// Each reduction is a pass that evaluates the expression up to that point. Under kIsResident the
// spans stay in registers, and the compiler shares the passes' common work. A longer row is read
// again in each pass, from L2.
#pragma once

#include "expression/operations.h"
#include "quant/cuda/fast_path.cuh"
#include "quant/cuda/prologue_arguments.h"

namespace fewbits::quant::cuda {

template <class Config>
using Evaluated = EvaluatedSpan<Config::kSpan>;

template <bool kIsSum>
struct Reduction {
  static FB_INLINE float identity() { return kIsSum ? -0.f : -infinity<float>(); }
  static FB_INLINE float combine(float a, float b) {
    return kIsSum ? a + b : expression::maximum(a, b);
  }

  // Combines neighbours, then neighbouring pairs, and so on. That is the order of every sum.
  template <int kCount, class Term>
  static FB_INLINE float of_terms(Term term, int first = 0) {
    if constexpr (kCount == 1) {
      return term(first);
    } else {
      constexpr int kHalf = power_of_two_from(kCount) / 2;
      return combine(of_terms<kHalf>(term, first), of_terms<kCount - kHalf>(term, first + kHalf));
    }
  }

  template <int kLanes>
  static FB_INLINE float of_lanes(float x) {
    FB_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      x = combine(x, __shfl_xor_sync(~0u, x, distance));
    }
    return x;
  }

  static constexpr int power_of_two_from(int n) {
    return n == 1 ? 1 : 2 * power_of_two_from((n + 1) / 2);
  }
};

// Given a count to unroll by, NVRTC 12 unrolls too late to keep the loop's arrays in registers.
template <class Config, class Body>
FB_INLINE void for_each_step(Body body) {
  if constexpr (Config::kIsResident) {
    FB_UNROLL
    for (int step = 0; step < Config::kSteps; ++step) body(step);
  } else {
    FB_NO_UNROLL
    for (int step = 0; step < Config::kSteps; ++step) body(step);
  }
}

// Reductions take turns with two of these, so that each needs only one barrier.
template <int kCount, int kParity>
FB_INLINE float* shared_terms() {
  __shared__ __align__(16) float terms[kCount];
  return terms;
}

// Reduces term(step) over a team's steps and threads. kTurn counts the reductions before this one.
template <class Config, bool kIsSum, int kTurn, class Term>
FB_INLINE float reduce_row(Term term) {
  using Reduce = Reduction<kIsSum>;
  constexpr int kTeam = Config::kTeam, kSteps = Config::kSteps, kWarps = kTeam / 32;
  if constexpr (kTeam <= 32) {
    return Reduce::template of_terms<kSteps>(
        [&](int step) { return Reduce::template of_lanes<kTeam>(term(step)); });
  } else {
    float* terms = shared_terms<kSteps * kWarps, kTurn % 2>();
    const auto share = [&](int step, float x) {
      x = Reduce::template of_lanes<32>(x);
      if (threadIdx.x % 32 == 0) terms[step * kWarps + threadIdx.x / 32] = x;
    };
    // A maximum has no order, so a thread may first take that of all its steps.
    float most = Reduce::identity();
    for_each_step<Config>([&](int step) {
      if constexpr (kIsSum) {
        share(step, term(step));
      } else {
        most = Reduce::combine(most, term(step));
      }
    });
    if constexpr (!kIsSum) share(0, most);
    __syncthreads();
    constexpr int kCount = kIsSum ? kSteps * kWarps : kWarps;
    constexpr int kPadded = Reduce::power_of_two_from(kCount);
    constexpr int kLanes = lesser(greater(kPadded / 4, 1), 32), kEach = kPadded / kLanes;
    return Reduce::template of_lanes<kLanes>(Reduce::template of_terms<kEach>(
        [&](int i) { return i < kCount ? terms[i] : Reduce::identity(); },
        threadIdx.x % kLanes * kEach));
  }
}

// An expression sees its row as this. It returns at reduction kPass, with the span's share of it.
template <int kOwnPass>
struct RowInPass {
  static constexpr int kPass = kOwnPass;
  const float* values;  // what follows from the earlier passes
  int count;            // of the span's elements that exist
  float* share;

  template <bool kIsSum, int kSpan>
  FB_INLINE void reduce(const float (&x)[kSpan]) const {
    using Reduce = Reduction<kIsSum>;
    *share = Reduce::template of_terms<kSpan>(
        [&](int i) { return i < count ? x[i] : Reduce::identity(); });
  }
};

// This says where a span lies. One that does not exist names one that does, so that no load needs a
// branch.
struct Position {
  int64_t offsets[Prologue::kMostArguments];  // of each argument's row
  int64_t column;
  int count;
};

// Holds a span of each argument from kIndex on, as it lies in memory.
template <class Config, int kIndex = 0, bool kIsEnd = kIndex == Config::Program::kArguments>
struct ArgumentSpans {
  static constexpr ArgumentForm kForm = Config::kForms[kIndex];
  static constexpr bool kIsVector = kForm.access == Access::kVector;
  static constexpr FloatType kType = kForm.type;

  Span<kIsVector ? kType : FloatType::kFloat32, Config::kSpan> own;
  ArgumentSpans<Config, kIndex + 1> rest;

  // Reads either the arguments that are the same in all rows, or the others.
  template <bool kSameInAllRows>
  FB_INLINE void read(const Prologue& prologue, const Position& at) {
    if constexpr (kForm.is_same_in_all_rows == kSameInAllRows) {
      const Prologue::Argument& x = prologue.arguments[kIndex];
      const int64_t row = kSameInAllRows ? 0 : at.offsets[kIndex];
      if constexpr (kIsVector) {
        own.read(x.data, row + at.column, true);
      } else {
        float values[Config::kSpan];
        FB_UNROLL
        for (int i = 0; i < Config::kSpan; ++i) {
          if constexpr (kForm.access == Access::kStrided) {
            values[i] = element(x, row + (at.column + (i < at.count ? i : 0)) * x.column_stride);
          } else {
            values[i] = i == 0 ? element(x, row) : values[0];
          }
        }
        own.assign(values);
      }
    }
    rest.template read<kSameInAllRows>(prologue, at);
  }

  static FB_INLINE void prefetch(const Prologue& prologue, const Position& at) {
    if constexpr (kIsVector && !kForm.is_same_in_all_rows) {
      const char* data = static_cast<const char*>(prologue.arguments[kIndex].data);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(data + (at.offsets[kIndex] + at.column) *
                                                               bytes_of(kType)));
    }
    decltype(rest)::prefetch(prologue, at);
  }

  FB_INLINE void widen(float (*values)[Config::kSpan]) const {
    FB_UNROLL
    for (int i = 0; i < Config::kSpan; ++i) values[kIndex][i] = own[i];
    rest.widen(values);
  }

 private:
  static FB_INLINE float element(const Prologue::Argument& x, int64_t index) {
    if constexpr (kForm.access == Access::kNumber) {
      return x.number;
    } else if constexpr (kForm.is_bool) {
      return static_cast<const uint8_t*>(x.data)[index] != 0 ? 1.f : 0.f;
    } else {
      return load_float<float>(kType, x.data, index);
    }
  }
};

template <class Config, int kIndex>
struct ArgumentSpans<Config, kIndex, true> {
  template <bool>
  FB_INLINE void read(const Prologue&, const Position&) {}
  static FB_INLINE void prefetch(const Prologue&, const Position&) {}
  FB_INLINE void widen(float (*)[Config::kSpan]) const {}
};

// Does one thread's share of evaluating a prologue.
template <class Config>
class RowEvaluator {
 public:
  using Index = typename Config::Index;
  using Program = typename Config::Program;
  static constexpr int kTeam = Config::kTeam, kSteps = Config::kSteps;

  FB_INLINE explicit RowEvaluator(const PrologueArguments& arguments)
      : arguments_(arguments), prologue_(arguments.prologue) {
    row_ = kTeam > 32 ? blockIdx.x : Index(blockIdx.x) * Config::kTeams + threadIdx.x / kTeam;
    const Index piece = Config::kCutsRows ? arguments.teams_per_row.take_remainder(row_) : 0;
    column_ = (piece * kSteps * kTeam + threadIdx.x % kTeam) * Config::kSpan;
    is_real_ = kTeam > 32 || row_ < Index(prologue_.rows);
    if (!is_real_) row_ = 0;
    if constexpr (Config::kIsResident) {
      FB_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        held_[step].template read<false>(prologue_, position(row_, step));
        if constexpr (Config::kHoldsAll)
          held_[step].template read<true>(prologue_, position(row_, step));
      }
    }
    if constexpr (Config::kPrefetches) {
      const Index later = row_ + Index(arguments.rows_ahead);
      FB_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (later < Index(prologue_.rows)) Spans::prefetch(prologue_, position(later, step));
      }
    }
    if constexpr (Config::kReadsRows) reduce_from<0>(0);
  }

  // Says where a step's span lies among the results. Its count is 0 if it does not exist.
  FB_INLINE Place place(int step) const {
    const Position at = position(row_, step);
    return {row_ * Index(prologue_.length) + Index(at.column), 0, is_real_ ? at.count : 0,
            !Config::kHasTail};
  }

  // Returns the first result, and stores those that have memory if `stores` says so.
  FB_INLINE Evaluated<Config> evaluate(int step, bool stores) const {
    float results[Program::kResults][Config::kSpan];
    run_pass<Config::kReductions>(step, results, nullptr);
    if (stores && place(step).count > 0) store<Config::kConverts ? 1 : 0>(results, place(step));
    Evaluated<Config> first;
    first.assign(results[0]);
    return first;
  }

 private:
  using Spans = ArgumentSpans<Config>;
  using Results = float[Program::kResults][Config::kSpan];

  FB_INLINE Position position(Index row, int step) const {
    Position at{};
    FB_UNROLL
    for (int axis = 0; axis < Config::kAxes; ++axis) {
      const Index place =
          axis + 1 < Config::kAxes ? arguments_.sizes[axis].take_remainder(row) : row;
      FB_UNROLL
      for (int i = 0; i < Program::kArguments; ++i) {
        at.offsets[i] += place * prologue_.arguments[i].strides[axis];
      }
    }
    const Index column = column_ + step * kTeam * Config::kSpan, length = prologue_.length;
    const bool exists = Config::kFillsTeams || column < length;
    at.column = exists ? column : 0;
    at.count = !exists            ? 0
               : Config::kHasTail ? lesser<Index>(length - column, Config::kSpan)
                                  : Config::kSpan;
    return at;
  }

  template <int kPass>
  FB_INLINE void run_pass(int step, Results& results, float* share) const {
    const Position at = position(row_, step);
    Spans spans;
    if constexpr (Config::kIsResident) {
      spans = held_[step];
    } else {
      spans.template read<false>(prologue_, at);
    }
    // These come from L1, so they need take no registers until they are used.
    if constexpr (!Config::kHoldsAll) spans.template read<true>(prologue_, at);
    float values[Program::kArguments][Config::kSpan];
    spans.widen(values);
    const int count = Config::kHasTail ? at.count : Config::kSpan;
    Program::evaluate(values, results, RowInPass<kPass>{of_row_, count, share});
  }

  // `reduced` is the result of the pass before.
  template <int kPass>
  FB_INLINE void reduce_from(float reduced) {
    Program::template settle<kPass>(of_row_, float(Index(prologue_.length)), reduced);
    if constexpr (kPass < Config::kReductions) {
      constexpr bool kIsSum = Config::kIsSum[kPass];
      reduce_from<kPass + 1>(reduce_row<Config, kIsSum, kPass>([&](int step) {
        Results unused;
        float share;
        run_pass<kPass>(step, unused, &share);
        return position(row_, step).count > 0 ? share : Reduction<kIsSum>::identity();
      }));
    }
  }

  template <int kIndex>
  FB_INLINE void store(const Results& results, Place place) const {
    if constexpr (kIndex < Program::kResults) {
      constexpr FloatType kType = Config::kResultTypes[kIndex];
      Span<kType, Config::kSpan> y;
      y.assign(results[kIndex]);
      if constexpr (Config::kTradesHalves) {
        y.write_with_neighbour(prologue_.results[kIndex].data, place.element);
      } else {
        y.write(prologue_.results[kIndex].data, place.element, place.is_vector, place.count);
      }
      store<kIndex + 1>(results, place);
    }
  }

  const PrologueArguments& arguments_;
  const Prologue& prologue_;
  Index row_, column_;
  bool is_real_;
  Spans held_[Config::kIsResident ? kSteps : 1];
  float of_row_[Config::kInstructions];  // Only the first few are used, and take registers.
};

template <class Config>
FB_INLINE void evaluate_prologue(const PrologueArguments& arguments) {
  const RowEvaluator<Config> row(arguments);
  for_each_step<Config>([&](int step) { row.evaluate(step, true); });
}

// A block holds the team's whole row under kSharesRow, and otherwise a run of spans. If such runs
// are measured, they have kLanesPerBlock spans.
template <class Config>
FB_INLINE void convert_prologue(const PrologueArguments& all) {
  using Index = typename Config::Index;
  constexpr int kHeld = Config::kIsResident ? Config::kSteps : 1;
  constexpr bool kMeasuresRow = Config::kMeasures && Config::kSharesRow;
  const Arguments& arguments = all.conversion;
  const Scaling scaling = Config::scaling();
  const bool has_zero = scaling.zero_point != ZeroPoint::kNone;
  const RowEvaluator<Config> row(all);
  const float global = choose_global<Config>(arguments);

  const auto choose = [&](Place place, Range<float> range) {
    constexpr int kRun = Config::kLanesPerBlock * Config::kSpan;
    const Index element = place.element;
    Index block = element / greater(kRun, 1);
    bool is_first = threadIdx.x % greater(Config::kLanesPerBlock, 1) == 0;
    if constexpr (kRun == 0) {
      block = element;
      is_first = arguments.block[2].take_remainder(block) == 0;
    }
    const BlockScale chosen = choose_block<Config>(arguments, block, range, global);
    if (Config::kStoresScales && is_first && place.count > 0) {
      store_scale<Config>(arguments.operands, block, chosen.stored);
      if (has_zero) {
        store_zero(Config::element(), arguments.operands, Config::kFloatZeros, block,
                   chosen.affine.zero);
      }
    }
    return chosen.affine;
  };

  Evaluated<Config> held[kHeld];
  Range<float> range{};
  Affine<float> chosen{1, 0};
  if constexpr (kMeasuresRow) {
    float lowest = 0;
    range.highest = reduce_row<Config, false, Config::kReductions>([&](int step) {
      const Evaluated<Config> y = held[step % kHeld] = row.evaluate(step, Config::kIsResident);
      // A range always includes zero.
      const Range<float> own = row.place(step).count > 0 ? y.range(has_zero) : Range<float>{};
      lowest = Lanes<float>::at_most(lowest, own.lowest);
      return own.highest;
    });
    if (has_zero) {
      range.lowest =
          -reduce_row<Config, false, Config::kReductions + 1>([&](int) { return -lowest; });
    }
  }
  if constexpr (Config::kIsScaled && Config::kSharesRow) chosen = choose(row.place(0), range);

  for_each_step<Config>([&](int step) {
    Evaluated<Config> y;
    if constexpr (kMeasuresRow && Config::kIsResident) {
      y = held[step];
    } else {
      y = row.evaluate(step, true);
    }
    Place place = row.place(step);
    if constexpr (Config::kIsScaled && !Config::kSharesRow) {
      if (Config::kMeasures)
        range = reduce_lanes(y.range(has_zero), Config::kLanesPerBlock, has_zero);
      chosen = choose(place, range);
    }
    if (place.count == 0) return;
    place.count = Config::kSpan,
    place.code_byte = uint64_t{Index(place.element) / 8} * Config::kBits;
    if (!quantize_quickly<Config>(arguments.operands, place, y, bound_of<Config>(y, range),
                                  chosen.scale)) {
      convert_in_block<Config>(arguments.operands, place, y, range, chosen);
    }
  });
}

}  // namespace fewbits::quant::cuda
