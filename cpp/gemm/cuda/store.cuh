// The epilogue of the tensor-core kernels. Each warp works alone. It finishes a chunk of a fragment
// in registers, lays it out in a slot of shared memory as a row-major piece of D, and stores that
// by one of the paths below. The tensor cores are idle meanwhile, so a long epilogue is better left
// to tile_epilogue.cuh.
#pragma once

#include "gemm/cuda/addends.cuh"
#include "gemm/cuda/staged.cuh"
#include "gemm/epilogue.h"

namespace fewbits::gemm {

enum class StorePath {
  // On these paths the slot holds finished elements of 1, 2 or 4 bytes.
  kTma,       // stores asynchronously, so that the next tile's products start at once
  kVectors,   // stores 16 bytes a lane
  kElements,  // takes any strides
  // On these it holds sums.
  kGeneral,    // goes through write_result, which takes inputs, and any results
  kWorkspace,  // leaves them for reduce.cuh
  // This one has no slots.
  kStash,  // leaves the sums in shared memory, for tile_epilogue.cuh
};

// Returns a TMA box's coordinates. A batch axis that the matrix is constant along has one entry.
template <int kRank>
FB_INLINE ptx::BoxCoord<kRank> box_coord(const Matrix& matrix, const BatchIndex& batch,
                                         int32_t inner, int32_t outer) {
  if constexpr (kRank == 2) {
    return {{inner, outer}};
  } else {
    const auto on = [&](int axis) { return matrix.batch[axis].is_constant() ? 0 : batch.at[axis]; };
    return {{inner, outer, on(2), on(1), on(0)}};
  }
}

template <class Config>
class Store {
 public:
  // `slots` is this warp's own Config::kSlots slots, aligned to 1024 bytes. Each sibling has a map.
  FB_INLINE Store(uint8_t* slots, void* workspace, const ptx::TensorMap* maps)
      : slots_(slots), workspace_(workspace), maps_(maps) {}

  template <class Sum, int kCount>
  FB_INLINE void fragment(const Problem& problem, const Work& work,
                          EpilogueOperands<Config> operands, int first_row, int first_column,
                          const Sum (&sums)[kCount]) {
    constexpr int kPerChunk = kChunkColumns / 2;
    static_assert(kCount % kPerChunk == 0, "chunks must divide a fragment");
    const Requantizer<Config> requantizer = operands.requantizer();
#pragma unroll(Config::kRolledChunks ? 1 : kCount)
    for (int first = 0; first < kCount; first += kPerChunk) {
      const int column = first_column + 2 * first;
      const TileCoord origin =
          Config::kSwapped ? TileCoord{column, first_row} : TileCoord{first_row, column};
      if (work.first_m + origin.m >= work.end_m || work.first_n + origin.n >= problem.n) return;
      Sum chunk[kPerChunk];
      pick(sums, first, chunk);
      uint32_t patterns[kPerChunk], second[kPerChunk];
      finish_chunk(problem, work, operands, requantizer, first_row, column, chunk, patterns,
                   second);
      uint8_t* slot = take_slot();
      if constexpr (kHasSecond) store_second(problem, work, operands, slot, origin, second);
      fill<kBytes, kStorePath == StorePath::kTma>(slot, patterns);
      store_slot<Sum>(problem, work, operands, slot, origin.m, work.first_n + origin.n);
    }
  }

  // Shared memory must outlive TMA's reads.
  FB_INLINE void flush() const {
    if constexpr (kStorePath == StorePath::kTma) ptx::wait_for_stored_boxes<0>();
  }

 private:
  static constexpr StorePath kStorePath = Config::kStorePath;
  static constexpr int kBytes = Config::kSlotElementBytes, kChunkColumns = Config::kChunkColumns;
  static constexpr int kChunkM = Config::kSwapped ? kChunkColumns : 16;
  static constexpr int kChunkN = Config::kSwapped ? 16 : kChunkColumns;
  static constexpr int kRowBytes = kChunkN * kBytes, kBits = 8 * kBytes;
  static constexpr bool kHoldsSums =
      kStorePath == StorePath::kGeneral || kStorePath == StorePath::kWorkspace;
  static constexpr bool kWidensSums = Config::kCarries && sizeof(typename Config::WideSum) == 8;
  static constexpr bool kStoresVectors =
      kStorePath == StorePath::kVectors || (kStorePath == StorePath::kWorkspace && !kWidensSums);
  static constexpr bool kPaired = kBytes < 4;
  // Where slots hold finished elements, a second result is 16-bit floats in aligned rows.
  static constexpr int kResults = kHoldsSums ? 1 : Config::Expression::kResults;
  static constexpr bool kHasSecond = kResults > 1 && kStorePath != StorePath::kStash;
  static constexpr uint32_t kMask = ~0u >> (32 - kBits);
  static_assert(kChunkM * greater(kRowBytes, 2 * kChunkN * kHasSecond) <= Config::kSlotBytes &&
                    kRowBytes <= 128,
                "a chunk fits a slot");

  // Copies out one chunk's sums. A long epilogue has one copy of its code for all chunks, and
  // registers cannot be indexed at run time, so this tests each chunk in turn.
  template <class Sum, int kCount, int kPerChunk>
  static FB_INLINE void pick(const Sum (&sums)[kCount], int wanted, Sum (&chunk)[kPerChunk]) {
    FB_UNROLL
    for (int first = 0; first < kCount; first += kPerChunk) {
      if (first != wanted) continue;
      FB_UNROLL
      for (int index = 0; index < kPerChunk; ++index) chunk[index] = sums[first + index];
      if constexpr (Config::kRolledChunks) ptx::hold(chunk);
    }
  }

  static FB_INLINE void evaluate(const Problem& problem, EpilogueOperands<Config> operands,
                                 TileCoord at, float sum, float c, float (&results)[kResults][1]) {
    const float y[1][1] = {{finish(kFormats<Config>, sum, operands.a_factor(problem, at.m),
                                   operands.b_factor(at.n), c, operands.bias(at.n))}};
    if constexpr (kRectifiesCodes<Config>) {
      results[0][0] = y[0][0];
    } else {
      Config::Expression::evaluate(y, results);
    }
  }

  static FB_INLINE uint32_t narrowed(const Element& element, float first, float second) {
    using numeric::FloatType;
    const bool is_half = element.storage == Storage::kFloat16;
    return numeric::narrow_pair(is_half ? FloatType::kFloat16 : FloatType::kBfloat16, first,
                                second);
  }

  static FB_INLINE uint32_t pattern(const Problem& problem, const Work& work,
                                    EpilogueOperands<Config> operands, TileCoord at, float y) {
    const Operand& format = kFormats<Config>.d;
    if constexpr (NeedsOf<Config>::kCodes) {
      const int32_t m = operands.read_row(work, at.m), n = column_of_b(problem, work, at.n);
      return code_of_result(
          kFormats<Config>.d, y, scale_as(format, problem.d, work.batch, m, n),
          load_as(format.zero_points, 0.0f, problem.d.zero_points, work.batch, m, n));
    } else {
      return pattern_of(format.values.element, y);
    }
  }

  // Where kPaired, the first half of `patterns` gets two elements in each word, as `second` does.
  template <class Sum, int kCount>
  static FB_INLINE void finish_chunk(const Problem& problem, const Work& work,
                                     EpilogueOperands<Config> operands,
                                     const Requantizer<Config>& requantizer, int row, int column,
                                     const Sum (&sums)[kCount], uint32_t (&patterns)[kCount],
                                     uint32_t (&second)[kCount]) {
    constexpr Element kElement = kFormats<Config>.d.values.element;
    constexpr bool kIsPlain = kElement.codec == nullptr;
    if constexpr (kHoldsSums || (kIsPlain && kElement.storage == Storage::kSigned)) {
      FB_UNROLL
      for (int i = 0; i < kCount; ++i) patterns[i] = bit_cast<uint32_t>(sums[i]);
    } else {
      const auto at = [&](int i) { return coord_of<Config>(row, column, i); };
      const Addends<Config, kCount> c(problem, work, operands, row, column);
      FB_UNROLL
      for (int i = 0; i < kCount; i += 2) {
        float xs[kResults][1], ys[kResults][1];
        evaluate(problem, operands, at(i), sums[i], c.value(problem, work, operands, at(i), i), xs);
        evaluate(problem, operands, at(i + 1), sums[i + 1],
                 c.value(problem, work, operands, at(i + 1), i + 1), ys);
        const float x = xs[0][0], y = ys[0][0];
        if constexpr (kHasSecond)
          second[i / 2] =
              narrowed(format_of_result<Config, 1>().values.element, xs[1][0], ys[1][0]);
        if constexpr (Config::kRequantization != Requantization::kGeneral) {
          patterns[i / 2] = requantizer.codes(x, y);
        } else if constexpr (kIsPlain && kBytes == 2) {
          patterns[i / 2] = narrowed(kElement, x, y);
        } else if constexpr (kPaired) {
          patterns[i / 2] = (pattern(problem, work, operands, at(i), x) & kMask) |
                            pattern(problem, work, operands, at(i + 1), y) << kBits;
        } else {
          patterns[i] = pattern(problem, work, operands, at(i), x);
          patterns[i + 1] = pattern(problem, work, operands, at(i + 1), y);
        }
      }
    }
  }

  FB_INLINE uint8_t* take_slot() {
    if constexpr (kStorePath == StorePath::kTma) ptx::wait_for_stored_boxes<Config::kSlots - 1>();
    __syncwarp();
    next_slot_ = next_slot_ + 1 == Config::kSlots ? 0 : next_slot_ + 1;
    return slots_ + next_slot_ * Config::kSlotBytes;
  }

  // Lays out elements of kSize bytes.
  template <int kSize, bool kMayUseMatrices, int kCount>
  static FB_INLINE void fill(uint8_t* slot, const uint32_t (&patterns)[kCount]) {
    if constexpr (kMayUseMatrices && kSize == 2 && kCount % 8 == 0)
      return fill_by_matrices(slot, patterns);
    // Unless the operands are swapped, a lane's two columns are neighbours in D.
    constexpr int kTogether = Config::kSwapped ? 1 : 2;
    FB_UNROLL
    for (int index = 0; index < kCount; index += kTogether) {
      const TileCoord at = coord_of<Config>(0, 0, index);
      uint8_t* to = slot + swizzled<kChunkN * kSize>(at.m, at.n * kSize);
      if constexpr (kTogether * kSize == 8) {
        *reinterpret_cast<uint2*>(to) = {patterns[index], patterns[index + 1]};
      } else if constexpr (kSize < 4) {
        store_bits(to, 0, kTogether * 8 * kSize, patterns[index / 2] >> index % 2 * 8 * kSize);
      } else {
        store_bits(to, 0, 32, patterns[index]);
      }
    }
  }

  // One stmatrix instruction stores 16 rows by 16 columns.
  template <int kCount>
  static FB_INLINE void fill_by_matrices(uint8_t* slot, const uint32_t (&patterns)[kCount]) {
    const int lane = ptx::lane_index();
    FB_UNROLL
    for (int first = 0; first < kCount; first += 8) {
      const int column = 2 * first + lane / 16 * 8;
      const TileCoord at =
          Config::kSwapped ? TileCoord{column + lane % 8, lane & 8} : TileCoord{lane % 16, column};
      const auto pair = [&](int i) { return patterns[first / 2 + i]; };
      ptx::store_matrices<Config::kSwapped>(
          ptx::shared_address(slot) + swizzled<2 * kChunkN>(at.m, at.n * 2), pair(0), pair(1),
          pair(2), pair(3));
    }
  }

  // It passes through the slot before the first result does.
  template <int kCount>
  static FB_INLINE void store_second(const Problem& problem, const Work& work,
                                     EpilogueOperands<Config> operands, uint8_t* slot,
                                     TileCoord origin, const uint32_t (&pairs)[kCount]) {
    fill<2, kStorePath == StorePath::kTma>(slot, pairs);
    __syncwarp();
    const Matrix& d = problem.more_results[0].values;
    share_out<kChunkM * kChunkN / 8, 32>(ptx::lane_index(), [&](int, int index) {
      const int row = index / (kChunkN / 8), column = index % (kChunkN / 8) * 8;
      const uint4 eight = *reinterpret_cast<uint4*>(slot + swizzled<2 * kChunkN>(row, 2 * column));
      const int32_t m = operands.stored_row(work, origin.m + row);
      const int32_t n = work.first_n + origin.n + column;
      if (m >= 0 && n < problem.n)
        *reinterpret_cast<uint4*>(d.data + (d.offset(work.batch, m, n) >> 3)) = eight;
    });
    __syncwarp();
  }

  template <class Sum>
  FB_INLINE void store_slot(const Problem& problem, const Work& work,
                            EpilogueOperands<Config> operands, const uint8_t* slot, int first_row,
                            int32_t first_n) const {
    const Matrix& d = problem.d.values;
    if constexpr (kStorePath == StorePath::kTma) {
      ptx::fence_async_proxy();
      __syncwarp();
      if (ptx::lane_index() == 0) {
        ptx::store_box(
            maps_[work.sibling],
            box_coord<Config::kMapRank>(d, work.batch, first_n, work.first_m + first_row),
            ptx::shared_address(slot));
      }
    } else {
      __syncwarp();
      constexpr int kEach = kStoresVectors ? 16 / kBytes : 1, kPerRow = kChunkN / kEach;
#pragma unroll(kStorePath == StorePath::kGeneral ? 1 : 4)
      for (int index = ptx::lane_index(); index < kChunkM * kPerRow; index += 32) {
        const int row = Config::kColumnMajorD ? index % kChunkM : index / kPerRow;
        const int column = Config::kColumnMajorD ? index / kChunkM : index % kPerRow * kEach;
        const uint8_t* from = slot + swizzled<kRowBytes>(row, column * kBytes);
        const int32_t m = operands.stored_row(work, first_row + row), n = first_n + column;
        if (m < 0 || n >= problem.n) continue;
        const int64_t bit = d.offset(work.batch, m, n);
        const Sum& sum = *reinterpret_cast<const Sum*>(from);
        if constexpr (kStorePath == StorePath::kVectors) {
          *reinterpret_cast<uint4*>(d.data + (bit >> 3)) = *reinterpret_cast<const uint4*>(from);
        } else if constexpr (kStorePath == StorePath::kElements) {
          store_bits(d.data, bit, 8 * kBytes, load_bits(from, 0, 8 * kBytes));
        } else if constexpr (kStorePath == StorePath::kGeneral) {
          write_result<typename Config::WideSum, NeedsOf<Config>>(problem, work.batch, m, n,
                                                                  {sum, 0}, true);
        } else {
          leave(problem, workspace_index<Config>(problem, work, work.slice, m, n), from);
        }
      }
    }
  }

  // Only one thread of a launch adds to each sum, so the order of the additions is fixed.
  FB_INLINE void leave(const Problem& problem, int64_t index, const uint8_t* from) const {
    if constexpr (kWidensSums) {
      const int shift = 7 * of_term<Config>(Config::kTermRanks, problem, 0);
      const int64_t sum = *reinterpret_cast<const int32_t*>(from) * (int64_t{1} << shift);
      int64_t* to = static_cast<int64_t*>(workspace_) + index;
      if (problem.piece.adds) return ptx::add_to(to, sum);
      *to = sum;
    } else {
      const uint4 four = *reinterpret_cast<const uint4*>(from);
      float* to = static_cast<float*>(workspace_) + index;
      if (Config::kCarries && problem.piece.adds) return ptx::add_to(to, four);
      *reinterpret_cast<uint4*>(to) = four;
    }
  }

  uint8_t* slots_;
  void* workspace_;
  const ptx::TensorMap* maps_;
  int next_slot_ = 0;
};

}  // namespace fewbits::gemm
