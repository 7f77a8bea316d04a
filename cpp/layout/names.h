// What Python calls each member of the enums, for messages and bindings. Host only.
#pragma once

#include "layout/dtype.h"
#include "layout/layout.h"

namespace fewbits::layout {

inline constexpr const char* kDtypeNames[] = {
    "b1",   "u2",    "u4",   "u8",    "u16",  "u32",  "u64",  "s2",   "s4",
    "s8",   "s16",   "s32",  "s64",   "f16",  "bf16", "f32",  "tf32", "f64",
    "cf16", "cbf16", "cf32", "ctf32", "cf64", "cs2",  "cs4",  "cs8",  "cs16",
    "cs32", "cs64",  "cu2",  "cu4",   "cu8",  "cu16", "cu32", "cu64", "invalid"};

inline constexpr const char* kLayoutNames[] = {"ColumnMajor",
                                               "RowMajor",
                                               "ColumnMajorInterleaved2",
                                               "RowMajorInterleaved2",
                                               "ColumnMajorInterleaved32",
                                               "RowMajorInterleaved32",
                                               "ColumnMajorInterleaved64",
                                               "RowMajorInterleaved64",
                                               "TensorNHWC",
                                               "TensorNDHWC",
                                               "TensorNCHW",
                                               "TensorNGHWC",
                                               "TensorNC32HW32",
                                               "TensorNC64HW64",
                                               "TensorC32RSK32",
                                               "TensorC64RSK64"};

constexpr const char* name_of(Dtype type) { return kDtypeNames[static_cast<int>(type)]; }
constexpr const char* name_of(Layout layout) { return kLayoutNames[static_cast<int>(layout)]; }

}  // namespace fewbits::layout
