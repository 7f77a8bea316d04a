// This is the host's side of gemm/swizzle.h: names for generated source, and the same functions
// with checks.
#pragma once

#include <string>

#include "gemm/swizzle.h"

namespace fewbits::gemm {

inline constexpr Swizzle kSwizzles[] = {IdentitySwizzle<1>::kValue, IdentitySwizzle<2>::kValue,
                                        IdentitySwizzle<4>::kValue, IdentitySwizzle<8>::kValue,
                                        HorizontalSwizzle::kValue,  BatchedIdentitySwizzle::kValue};

// Returns a C++ type whose kValue is the swizzle, such as "fewbits::gemm::IdentitySwizzle<4>".
std::string tag(Swizzle swizzle);

// Returns the name of its Python class, such as "IdentitySwizzle4".
std::string name_of(Swizzle swizzle);

GemmCoord checked_tiled_shape(GemmCoord problem, GemmCoord tile, int64_t slices);

// Refuses a grid that CUDA cannot launch.
Dim3 checked_grid_shape(Swizzle swizzle, GemmCoord tiled);

// Refuses more tiles than tile_at can number.
int32_t checked_tile_count(GemmCoord tiled);

}  // namespace fewbits::gemm
