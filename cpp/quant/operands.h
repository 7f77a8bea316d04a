// Both back ends take one call's tensors and geometry in this form.
#pragma once

#include "numeric/storage.h"
#include "quant/scaling.h"

namespace fewbits::quant {

enum class Operation : int32_t { kFakeQuantize, kQuantize, kDequantize };

// Any dense tensor under any scheme is a row-major array of three axes, cut into equal boxes whose
// last ones may be short. Blocks are numbered row-major too.
struct Blocking {
  int64_t sizes[3];
  int64_t block[3];
  int64_t grid[3];
  // The codes are padded to a whole byte after each `row_length` of them, which divides sizes[2].
  // Where that pads nothing, it is the count of all the elements.
  int64_t row_length;

  FB_INLINE int64_t elements() const { return sizes[0] * sizes[1] * sizes[2]; }
  FB_INLINE int64_t blocks() const { return grid[0] * grid[1] * grid[2]; }
};

// Says whether the blocks are runs of one length, one after another in memory.
FB_INLINE bool is_equal_runs(const Blocking& b) {
  return b.block[0] == 1 && b.block[1] == 1 && b.sizes[2] % b.block[2] == 0;
}

// A Box holds the elements of one block.
struct Box {
  int64_t first;
  int64_t sizes[3];
};

FB_INLINE Box box_of(const Blocking& blocking, int64_t block) {
  Box box{};
  int64_t stride = 1;
  FB_UNROLL
  for (int axis = 2; axis >= 0; --axis) {
    const int64_t start = block % blocking.grid[axis] * blocking.block[axis];
    box.first += start * stride;
    box.sizes[axis] = lesser(blocking.block[axis], blocking.sizes[axis] - start);
    block /= blocking.grid[axis];
    stride *= blocking.sizes[axis];
  }
  return box;
}

// The caller gives a number for each block, as a constant or as an array with a stride of 0 or 1.
struct Given {
  bool is_present;
  float constant;
  const float* values;
  int64_t stride;

  FB_INLINE float at(int64_t block) const { return values ? values[block * stride] : constant; }
};

struct Operands {
  Blocking blocking;
  FloatType input_type;
  FloatType output_type;
  const void* input;
  void* output;
  uint8_t* mask;  // optional: 1 where an element was clamped

  uint8_t* codes;
  uint8_t* scales;
  float* global;
  uint8_t* zero_points;
  bool float_zero_points;

  Given given_scale;
  Given given_zero;
  Given given_global;

  const uint64_t* stored_seed;  // if there is one, it replaces `seed`
  uint64_t seed;
  uint64_t offset;
};

// Returns whether the blocks' ranges are needed.
FB_INLINE bool measures_blocks(const Scaling& scaling, const Operands& operands) {
  const bool derives_zero =
      scaling.zero_point != ZeroPoint::kNone && !operands.given_zero.is_present;
  return scaling.is_scaled && (!operands.given_scale.is_present || derives_zero);
}

// Returns whether a block that holds NaN or infinity gets a NaN scale in place of the given one,
// because no code can say so. Its codes are then arbitrary.
FB_INLINE bool marks_blocks(const Scaling& scaling, const Codec& element,
                            const Operands& operands) {
  return scaling.infinities == Infinities::kPropagate && element.nan_code == kNoCode &&
         operands.codes;
}

FB_INLINE float accept_global(float given) {
  return given >= 0 && is_finite(given) ? magnitude(given) : not_a_number<float>();
}

FB_INLINE int64_t zero_point_bytes(const Codec& element, const Operands& operands) {
  const int bits = operands.float_zero_points ? 32 : element.bits;
  return round_up(packed_bytes(operands.blocking.blocks(), bits), 4);
}

FB_INLINE void store_global(int scale_bits, const Operands& operands, float global) {
  // The padding before it is written too, so that equal tensors have equal bytes.
  uint8_t* padding = operands.scales + packed_bytes(operands.blocking.blocks(), scale_bits);
  while (padding < reinterpret_cast<uint8_t*>(operands.global)) *padding++ = 0;
  *operands.global = global;
}

// Stores the result of min_max. Both ends are NaN if either is.
FB_INLINE void store_range(FloatType type, void* output, Range<float> range) {
  const bool is_nan = range.lowest != range.lowest || range.highest != range.highest;
  store_float(type, output, 0, is_nan ? not_a_number<float>() : range.lowest);
  store_float(type, output, 1, is_nan ? not_a_number<float>() : range.highest);
}

// Packed zero points share bytes, so their buffer must start as zeros.
FB_INLINE void store_zero(const Codec& element, const Operands& operands, bool is_float,
                          int64_t block, float zero) {
  if (is_float) {
    reinterpret_cast<float*>(operands.zero_points)[block] = zero;
    return;
  }
  const uint32_t code = integer::code_of(element, zero);
  if (element.bits == 8) {
    operands.zero_points[block] = static_cast<uint8_t>(code);
    return;
  }
#ifdef __CUDACC__
  using Unit = uint32_t;
#else
  using Unit = uint8_t;
#endif
  constexpr int kUnitBits = 8 * sizeof(Unit);
  Unit* unit = reinterpret_cast<Unit*>(operands.zero_points) + block * element.bits / kUnitBits;
  uint64_t window = uint64_t{code} << (block * element.bits % kUnitBits);
  for (; window != 0; window >>= kUnitBits, ++unit) {
#ifdef __CUDACC__
    asm volatile("red.global.or.b32 [%0], %1;" ::"l"(unit), "r"(static_cast<Unit>(window)));
#else
    __atomic_fetch_or(unit, static_cast<Unit>(window), __ATOMIC_RELAXED);
#endif
  }
}

FB_INLINE float load_zero(const Codec& element, const Operands& operands, bool is_float,
                          int64_t block) {
  if (is_float) return reinterpret_cast<float*>(operands.zero_points)[block];
  return integer::value_of<float>(element, read_code(operands.zero_points, block, element.bits));
}

// Returns a block's stored scale and its zero point, each of which is given or derived.
template <class F>
FB_INLINE Affine<F> choose_affine(const Scaling& scaling, const Codec& element,
                                  const Operands& operands, Range<F> range, Affine<F> given,
                                  F global) {
  F scale = operands.given_scale.is_present ? accept_scale(scaling, given.scale)
                                            : derive_scale(scaling, element, range, global);
  if (marks_blocks(scaling, element, operands)) {
    scale = is_finite(scaling, range) ? scale : not_a_number<F>();
  }
  if (scaling.zero_point == ZeroPoint::kNone) return {scale, splat<F>(0)};
  if (!operands.given_zero.is_present)
    return {scale, derive_zero(element, range, full_scale(scaling, global, scale))};
  // Likewise NaN marks a block whose given zero point cannot be stored.
  const F least = splat<F>(element.is_signed ? -(1 << (element.bits - 1)) : 0);
  const auto fits =
      operands.float_zero_points
          ? is_finite(given.zero)
          : (given.zero >= least) & (given.zero < least + splat<F>(1 << element.bits));
  return {fits ? scale : not_a_number<F>(), fits ? given.zero : splat<F>(0)};
}

}  // namespace fewbits::quant
