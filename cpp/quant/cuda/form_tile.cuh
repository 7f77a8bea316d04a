// Holds 128 x 128 elements of a matrix in shared memory, and hands them out along rows or columns.
//
// A warp owns 16 lines of each form, and takes four at a step. Eight lanes share a line, each with
// a span of 16 elements, so their codes fill whole sectors in either form.
#pragma once

#include "quant/cuda/form_arguments.h"
#include "quant/cuda/rotation.cuh"
#include "quant/cuda/scales.cuh"

namespace fewbits::quant::cuda {

inline constexpr int kSpansPerLine = kFormTile / kFormSpan;
inline constexpr int kLinesPerStep = 32 / kSpansPerLine, kFormSteps = kFormSpan / kLinesPerStep;

template <FloatType kInput, bool kIsStack>
class FormTile {
 public:
  // Starts to load the tile with that number. Elements beyond the matrix become zeros.
  FB_INLINE FormTile(const Forms& forms, uint32_t number)
      : sizes_{forms.rows, forms.columns}, padded_rows_(forms.padded_rows) {
    extern __shared__ __align__(16) uint8_t memory[];
    memory_ = memory;
    // Tiles go down a band before they go across. The scales and the codes that neighbours write
    // to the transpose then meet in L2.
    constexpr uint32_t kBand = 8;
    const uint32_t down = ceil_div(forms.rows, kFormTile);
    const uint32_t across = ceil_div(forms.columns, kFormTile), per_band = kBand * across;
    if constexpr (kIsStack) matrix_ = number / (down * across), number %= down * across;
    const uint32_t top = number / per_band * kBand, height = lesser(kBand, down - top);
    first_[0] = (top + number % per_band % height) * kFormTile;
    first_[1] = number % per_band / height * kFormTile;

    constexpr int kPerCopy = 16 / kBytes, kCopiesPerRow = kFormTile / kPerCopy;
    constexpr int kRowsPerPass = kThreads / kCopiesPerRow;
    const int row = threadIdx.x / kCopiesPerRow, column = threadIdx.x % kCopiesPerRow * kPerCopy;
    const int64_t pitch = int64_t{forms.columns} * kBytes;
    const char* from = static_cast<const char*>(forms.input) +
                       (lines_before(0) + first_[0] + row) * pitch +
                       int64_t{first_[1] + column} * kBytes;
    const uint32_t to = __cvta_generic_to_shared(memory) + tile_offset(row, column, kBytes);
    const int rows_left = first_[1] + column < forms.columns ? forms.rows - first_[0] - row : 0;
    FB_UNROLL
    for (int pass = 0; pass < kFormTile; pass += kRowsPerPass, from += kRowsPerPass * pitch) {
      asm volatile(
          "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + tile_offset(pass, 0, kBytes)),
          "l"(from), "r"(pass < rows_left ? 16 : 0)
          : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Every thread must call it. What they wrote to the tables is then visible too.
  FB_INLINE void wait() const {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
    __syncthreads();
  }

  FB_INLINE FormTables& tables() const {
    return *reinterpret_cast<FormTables*>(memory_ + tile_offset(kFormTile, 0, kBytes));
  }

  FB_INLINE int64_t matrix() const { return kIsStack ? matrix_ : 0; }
  FB_INLINE int64_t lines_before(int side) const { return matrix() * lines(side); }

  // These describe form `side` of the tile's matrix, and say where the tile starts in it.
  FB_INLINE int32_t lines(int side) const { return sizes_[side]; }
  FB_INLINE int32_t length(int side) const { return sizes_[1 - side]; }
  FB_INLINE int32_t padded_length(int side) const { return side ? padded_rows_ : length(0); }
  FB_INLINE int32_t first_line(int side) const { return first_[side]; }
  FB_INLINE int32_t first_place(int side) const { return first_[1 - side]; }

  // These say where the thread's span lies within the tile.
  static FB_INLINE int line_at(int step) {
    return threadIdx.x / 32 * kFormSpan + step * kLinesPerStep + threadIdx.x % 32 / kSpansPerLine;
  }
  static FB_INLINE int place() { return threadIdx.x % kSpansPerLine * kFormSpan; }

  FB_INLINE EvaluatedSpan<kFormSpan, kInput> row_span(int step) const {
    EvaluatedSpan<kFormSpan, kInput> x;
    x.load(memory_ + tile_offset(line_at(step), place(), kBytes));
    return x;
  }

  // Returns the thread's span of a form, after any rotation. The whole warp must call it.
  template <class Config>
  FB_INLINE auto span(const Form& form, int step) const {
    if constexpr (Config::kSide == 0 && Config::kRotation == 0) {
      return row_span(step);
    } else {
      const uint8_t* first =
          memory_ + (Config::kSide ? tile_offset(place(), line_at(step), kBytes)
                                   : tile_offset(line_at(step), place(), kBytes));
      float values[kFormSpan];
      FB_UNROLL
      for (int i = 0; i < kFormSpan; ++i) {
        values[i] = load_float<float>(kInput, first, Config::kSide ? i * kFormTile : i);
      }
      if constexpr (Config::kRotation > 0) {
        constexpr int kRun = Config::kRotation;
        const int32_t first = first_place(Config::kSide), end = length(Config::kSide);
        if (Config::kIsRagged && first + kFormTile > end) {
          // The shuffle keeps each element's run from being worked out ahead, and held in
          // registers.
          const int32_t own = __shfl_sync(~0u, first, 0) + place();
          const auto run_of = [&](int i) { return run_at(own + i, end, kRun); };
          rotate_span<kRun, false>(form.rotation, place(), run_of, values);
        } else {
          rotate_span<kRun, false>(form.rotation, place(), [](int) { return kRun; }, values);
        }
      }
      EvaluatedSpan<kFormSpan> x;
      x.assign(values);
      return x;
    }
  }

 private:
  static constexpr int kBytes = bytes_of(kInput);

  uint8_t* memory_;
  int32_t sizes_[2], padded_rows_, first_[2], matrix_;
};

// Returns the largest among lanes whose numbers differ only in the bits from kFirst up to kEnd.
template <int kFirst, int kEnd>
FB_INLINE float largest_of_lanes(float size) {
  FB_UNROLL
  for (int distance = kFirst; distance < kEnd; distance *= 2) {
    size = Lanes<float>::at_least(size, __shfl_xor_sync(~0u, size, distance));
  }
  return size;
}

}  // namespace fewbits::quant::cuda
