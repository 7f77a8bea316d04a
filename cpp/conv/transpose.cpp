// Squares of 16 bytes a side are transposed in registers, and the caches bound the speed.
#include "conv/transpose.h"

#include <algorithm>

#include "layout/square.h"
#include "runtime/errors.h"
#include "runtime/threads.h"

namespace fewbits::conv {
namespace {

// A task transposes about kTaskBytes, in blocks whose rows stay in L1.
constexpr int64_t kTaskBytes = 64 << 10, kBlockBytes = 64;

struct Extent {
  int64_t size, source_stride, dest_stride;  // in elements
};

// The source is dense along `across`, and the copy along `down`.
struct Transposition {
  Extent batch, down, across;
};

template <class Word>
class Transposer {
 public:
  Transposer(const Transposition& shape, void* dest, const void* source)
      : shape_(shape), dest_(static_cast<Word*>(dest)), source_(static_cast<const Word*>(source)) {}

  void run(int threads) const {
    const auto [batch, down, across] = shape_;
    const int64_t words = kTaskBytes / sizeof(Word);
    const int64_t width = std::max(round_up(words / down.size, kBlock), kBlock);
    const int64_t strips = std::max<int64_t>(across.size / width, 1);
    const int64_t matrices = std::max<int64_t>(words / (down.size * across.size), 1);
    runtime::parallel_for(threads, ceil_div(batch.size, matrices) * strips, [&](int64_t task, int) {
      const int64_t first = task / strips * matrices, strip = task % strips;
      for (int64_t i = first; i < std::min(first + matrices, batch.size); ++i) {
        transpose_strip(i, strip * width, strip + 1 == strips ? across.size : (strip + 1) * width);
      }
    });
  }

 private:
  static constexpr int64_t kSide = layout::Square<Word>::kSide, kBlock = kBlockBytes / sizeof(Word);

  void transpose_strip(int64_t matrix, int64_t first, int64_t end) const {
    const auto [batch, down, across] = shape_;
    const Word* from = source_ + matrix * batch.source_stride;
    Word* to = dest_ + matrix * batch.dest_stride;
    const int64_t from_pitch = down.source_stride, to_pitch = across.dest_stride;
    // A filter's few taps are read with what follows them, if the source goes on that far.
    const bool can_read =
        end - first >= kSide || (batch.size - 1 - matrix) * batch.source_stride >= kSide;
    if (down.size < kSide || !can_read) {
      for (int64_t i = 0; i < down.size; ++i) {
        for (int64_t j = first; j < end; ++j) to[j * to_pitch + i] = from[i * from_pitch + j];
      }
      return;
    }
    // The last square of a row or a column overlaps the one before it.
    const int64_t count = std::min(kSide, end - first);
    for (int64_t block = 0; block < down.size; block += kBlock) {
      for (int64_t column = first; column < end; column += kSide) {
        for (int64_t row = block; row < std::min(block + kBlock, down.size); row += kSide) {
          const int64_t i = std::min(row, down.size - kSide), j = std::min(column, end - count);
          layout::Square<Word>::transpose(from + i * from_pitch + j, from_pitch,
                                          to + j * to_pitch + i, to_pitch, count);
        }
      }
    }
  }

  const Transposition shape_;
  Word* const dest_;
  const Word* const source_;
};

}  // namespace

bool transpose_into(const runtime::Tensor& dest, const runtime::Tensor& source, int threads) {
  const int64_t bytes = source.element_bytes();
  require(dest.shape == source.shape && dest.element_bytes() == bytes && !source.device.is_cuda(),
          "transpose_into: the tensors must be alike, and on the CPU");
  // The axes are listed from the innermost out, and neighbours are merged where they can be.
  std::vector<Extent> axes;
  int64_t elements = 1;
  for (int axis = source.rank() - 1; axis >= 0; elements *= source.shape[axis--]) {
    const Extent extent{source.shape[axis], source.strides[axis], elements};
    if (extent.size == 0 || extent.source_stride < 0) return false;
    if (extent.size == 1) continue;
    require(dest.strides[axis] == elements, "transpose_into: dest must be contiguous");
    if (!axes.empty() && extent.source_stride == axes.back().source_stride * axes.back().size) {
      axes.back().size *= extent.size;
    } else {
      axes.push_back(extent);
    }
  }
  if (axes.size() == 2) axes.push_back({1, 0, 0});
  if (axes.size() != 3) return false;
  if (axes[1].source_stride != 1) std::swap(axes[1], axes[2]);
  const bool is_aligned = reinterpret_cast<uintptr_t>(source.data) % bytes == 0;
  if (axes[1].source_stride != 1 || !is_aligned || (bytes != 1 && bytes != 2 && bytes != 4))
    return false;
  const Transposition shape{axes[2], axes[0], axes[1]};
  void* to =
      dest.buffer("transpose_into: dest", source.device, elements * bytes, static_cast<int>(bytes));
  if (bytes == 1) Transposer<uint8_t>(shape, to, source.data).run(threads);
  if (bytes == 2) Transposer<uint16_t>(shape, to, source.data).run(threads);
  if (bytes == 4) Transposer<uint32_t>(shape, to, source.data).run(threads);
  return true;
}

}  // namespace fewbits::conv
