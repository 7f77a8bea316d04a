// Writes one piece of an operand in a form that the tensor cores read.
//
// Layouts: the source is A, in any format and layout, or the patches of a weight's gradient.
//          The copy is D, whose rows lie along K and end
//          in zeros. If an element has several planes, 128 bytes of each plane follow one another.
// Tile:    a thread takes 8 of K in 4 rows, or in 8 or 16 where the source lies along them. Eight
//          lanes lie side by side in the source.
// Speed:   memory is the limit.
#pragma once

#include "gemm/cuda/reader.cuh"

namespace fewbits::gemm {

enum class StagedAs {
  kCodes,     // the same codes
  kDigits,    // a centred integer in base 128, as int8, with the least digit first
  kFloat16,   // the value, rounded if need be
  kBfloat16,  // parts that add up to the value, with the least first
};

template <class Config>
class Staging {
 public:
  static FB_INLINE void run(const Problem& problem, void*) {
    Reader<Config, true>::fill_tables();
    __syncthreads();
    start_after_previous_kernel<Config>();
    const Piece& piece = problem.piece;
    // A tile of the product may be this much deeper than what is left of K.
    const int32_t depth = lesser(round_up(piece.end_k - piece.first_k, 256), problem.n);
    const uint32_t along = ceil_div(depth, 8 * kLanesAlongK);
    const uint32_t down = ceil_div(piece.end_m - piece.first_m, kRows * kLanesDown);
    const uint32_t warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32,
                   lane = threadIdx.x % 32;
    const uint32_t row_of_warps = warp / along, part = row_of_warps / down;
    const int32_t k = 8 * (warp % along * kLanesAlongK + (kAlongK ? lane % 8 : lane / 8));
    const int32_t row =
        kRows * (row_of_warps % down * kLanesDown + (kAlongK ? lane / 8 : lane % 8));
    const int32_t m = piece.first_m + row;
    if (part >= piece.end_part - piece.first_part || m >= piece.end_m || k >= depth) return;
    if (!is_needed(problem, piece.first_part + part, m)) return;

    Real values[kRows][8] = {};
    if (k < piece.end_k - piece.first_k) {
      const BatchIndex batch = problem.part(piece.first_part + part, 0).batch;
      const int32_t first_k = piece.first_k + k;
      if constexpr (kGathered<Config> == Gathered::kStagedB) {
        read_patches(problem, batch, m, first_k, values);
      } else {
        with_ends<kRows, 8>(m, piece.end_m, first_k, piece.end_k,
                            [&](int32_t end_m, int32_t end_k) __attribute__((always_inline)) {
                              Reader<Config, true>::read(problem, batch, m, end_m, first_k, end_k,
                                                         values);
                            });
      }
    }
    const Matrix& d = problem.d.values;
    const int32_t column = k / kPanel * kPanel * kPlanes + k % kPanel;
    uint8_t* first = d.data + ((part * d.batch[2].stride + int64_t{column} * kBits) >> 3);
    FB_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (m + i < piece.end_m) write(values[i], first + (row + i) * (d.row.stride >> 3));
    }
  }

 private:
  static constexpr StagedAs kForm = Config::kStagedAs;
  static constexpr bool kAlongK = Config::kAlongKA;
  static constexpr bool kIsFloat = kForm == StagedAs::kFloat16 || kForm == StagedAs::kBfloat16;
  static constexpr int kRows = Config::kOwnRows;
  static constexpr int kLanesAlongK = kAlongK ? 8 : 4, kLanesDown = 32 / kLanesAlongK;
  static constexpr int kBits = formats_of<Config>().d.values.element.bits;
  static constexpr int kParts = Config::kParts, kPlanes = kParts + Config::kHasFinitePlane;
  static constexpr int kPanel = kIsFloat ? 64 : 128;
  using Real = typename quant::cuda::Choose<kIsFloat, float, int32_t>::Type;
  using Words = quant::cuda::Words<kBits>;

  // Reads eight channels of one tap, as bytes, at eight pixels. Padding has the code 0.
  static FB_INLINE void read_patches(const Problem& problem, const BatchIndex& batch,
                                     int32_t first_element, int32_t first_pixel,
                                     Real (&values)[kRows][8]) {
    const Gather& gather = problem.gather;
    const PatchElement element = gather.patch_element(first_element);
    const uint8_t* source = problem.a.values.data + (problem.a.values.offset(batch, 0, 0) >> 3);
    FB_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int64_t bit = gather.offset(gather.pixel(first_pixel + i), element, 8);
      Words codes;
      if (bit != kPadding && first_pixel + i < problem.piece.end_k) codes.load(source + (bit >> 3));
      FB_UNROLL
      for (int row = 0; row < kRows; ++row) values[row][i] = codes.field(row, 8);
    }
  }

  // A grouped product reads neither an empty group's B, nor the rows of A of other pieces' groups.
  static FB_INLINE bool is_needed(const Problem& problem, int32_t group, int32_t m) {
    if (!problem.group_ends) return true;
    const auto end_before = [&](int32_t index) {
      return index ? problem.group_ends[index - 1] : 0;
    };
    if constexpr (!Config::kSharedByGroups) return end_before(group) < end_before(group + 1);
    return group == problem.piece.first_part && m + kRows > end_before(group) &&
           m < end_before(problem.piece.end_part);
  }

  static FB_INLINE void write(Real (&values)[8], uint8_t* to) {
    if constexpr (kIsFloat) {
      write_parts(values, to);
    } else {
      FB_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        const uint32_t mask = plane + 1 < kPlanes ? 127 : ~0u >> (32 - kBits);
        Words words;
        FB_UNROLL
        for (int i = 0; i < 8; ++i) words.insert(i, kBits, values[i] >> 7 * plane & mask);
        words.store(to + 128 * plane);
      }
    }
  }

  // Only the leading part has an infinity or a NaN. An infinity times another operand's lesser part
  // could be a NaN, so the finite plane is the leading part with zeros in their places.
  static FB_INLINE void write_parts(float (&values)[8], uint8_t* to) {
    constexpr bool kIsHalf = kForm == StagedAs::kFloat16;
    Words planes[kPlanes];
    FB_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const float* given = values + 2 * pair;
      const auto is_finite = [&](int i) { return fabsf(given[i]) <= 3.4028235e38f; };
      if constexpr (kPlanes == 1 && !Config::kMayBeInfinite) {
        planes[0].words[pair] = ptx::finite_pair<kIsHalf>(given[0], given[1]);
        continue;
      }
      float rest[2] = {is_finite(0) ? given[0] : 0, is_finite(1) ? given[1] : 0};
      FB_UNROLL
      for (int part = kParts - 1; part >= 0; --part) {
        const uint32_t taken = planes[part].words[pair] =
            ptx::finite_pair<kIsHalf>(rest[0], rest[1]);
        rest[0] = (rest[0] - bit_cast<float>(taken << 16)) * Config::kPartGain;
        rest[1] = (rest[1] - bit_cast<float>(taken & 0xffff0000)) * Config::kPartGain;
      }
      uint32_t& leading = planes[kParts - 1].words[pair];
      planes[kPlanes - 1].words[pair] = leading;
      const auto type = kIsHalf ? numeric::FloatType::kFloat16 : numeric::FloatType::kBfloat16;
      const uint32_t specials = (is_finite(0) ? 0 : 0xffff) | (is_finite(1) ? 0 : 0xffff0000);
      leading |= numeric::narrow_pair(type, given[0], given[1]) & specials;
    }
    FB_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) planes[plane].store(to + 128 * plane);
  }
};

}  // namespace fewbits::gemm
