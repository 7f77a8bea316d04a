// These tables give the Python name of each member of the enums, for messages and bindings.
#pragma once

#include <cstddef>

#include "layout/dtype.h"
#include "layout/layout.h"

namespace fewbits {

template <class Enum>
struct Named {
  const char* name;
  Enum value;
};

template <class Enum, size_t kCount>
constexpr const char* name_in(const Named<Enum> (&members)[kCount], Enum value) {
  for (const Named<Enum>& member : members) {
    if (member.value == value) return member.name;
  }
  return "unknown";
}

}  // namespace fewbits

namespace fewbits::layout {

inline constexpr Named<Dtype> kDtypeNames[] = {
    {"b1", Dtype::kB1},       {"u2", Dtype::kU2},       {"u4", Dtype::kU4},
    {"u8", Dtype::kU8},       {"u16", Dtype::kU16},     {"u32", Dtype::kU32},
    {"u64", Dtype::kU64},     {"s2", Dtype::kS2},       {"s4", Dtype::kS4},
    {"s8", Dtype::kS8},       {"s16", Dtype::kS16},     {"s32", Dtype::kS32},
    {"s64", Dtype::kS64},     {"f16", Dtype::kF16},     {"bf16", Dtype::kBf16},
    {"f32", Dtype::kF32},     {"tf32", Dtype::kTf32},   {"f64", Dtype::kF64},
    {"cf16", Dtype::kCf16},   {"cbf16", Dtype::kCbf16}, {"cf32", Dtype::kCf32},
    {"ctf32", Dtype::kCtf32}, {"cf64", Dtype::kCf64},   {"cs2", Dtype::kCs2},
    {"cs4", Dtype::kCs4},     {"cs8", Dtype::kCs8},     {"cs16", Dtype::kCs16},
    {"cs32", Dtype::kCs32},   {"cs64", Dtype::kCs64},   {"cu2", Dtype::kCu2},
    {"cu4", Dtype::kCu4},     {"cu8", Dtype::kCu8},     {"cu16", Dtype::kCu16},
    {"cu32", Dtype::kCu32},   {"cu64", Dtype::kCu64},   {"invalid", Dtype::kInvalid}};

inline constexpr Named<Layout> kLayoutNames[] = {
    {"ColumnMajor", Layout::kColumnMajor},
    {"RowMajor", Layout::kRowMajor},
    {"ColumnMajorInterleaved2", Layout::kColumnMajorInterleaved2},
    {"RowMajorInterleaved2", Layout::kRowMajorInterleaved2},
    {"ColumnMajorInterleaved32", Layout::kColumnMajorInterleaved32},
    {"RowMajorInterleaved32", Layout::kRowMajorInterleaved32},
    {"ColumnMajorInterleaved64", Layout::kColumnMajorInterleaved64},
    {"RowMajorInterleaved64", Layout::kRowMajorInterleaved64},
    {"TensorNHWC", Layout::kTensorNHWC},
    {"TensorNDHWC", Layout::kTensorNDHWC},
    {"TensorNCHW", Layout::kTensorNCHW},
    {"TensorNGHWC", Layout::kTensorNGHWC},
    {"TensorNC32HW32", Layout::kTensorNC32HW32},
    {"TensorNC64HW64", Layout::kTensorNC64HW64},
    {"TensorC32RSK32", Layout::kTensorC32RSK32},
    {"TensorC64RSK64", Layout::kTensorC64RSK64}};

constexpr const char* name_of(Dtype type) { return name_in(kDtypeNames, type); }
constexpr const char* name_of(Layout layout) { return name_in(kLayoutNames, layout); }

}  // namespace fewbits::layout
