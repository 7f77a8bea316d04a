// This is the host's side of conv/problem.h and conv/swizzle.h, with names and checks.
#pragma once

#include "conv/problem.h"
#include "layout/coord.h"
#include "layout/names.h"

namespace fewbits::conv {

inline constexpr Named<Operator> kOperatorNames[] = {
    {"fprop", Operator::kFprop}, {"dgrad", Operator::kDgrad}, {"wgrad", Operator::kWgrad}};

constexpr const char* name_of(Operator op) { return name_in(kOperatorNames, op); }

// Refuses an impossible problem, and names the field at fault. If it passes, no size overflows 64
// bits.
void validate(const Conv2dProblemSize& problem);

layout::Coord extent_of(const Conv2dProblemSize& problem, Tensor tensor);

gemm::GemmCoord strided_dgrad_tiled_shape(Operator op, const Conv2dProblemSize& problem,
                                          gemm::GemmCoord tile, int64_t slices);

// This table lists the integer fields, each with its least value.
struct Field {
  const char* name;
  int32_t Conv2dProblemSize::* member;
  int32_t least;
};

inline constexpr Field kFields[] = {{"N", &Conv2dProblemSize::N, 0},
                                    {"H", &Conv2dProblemSize::H, 1},
                                    {"W", &Conv2dProblemSize::W, 1},
                                    {"C", &Conv2dProblemSize::C, 1},
                                    {"K", &Conv2dProblemSize::K, 1},
                                    {"R", &Conv2dProblemSize::R, 1},
                                    {"S", &Conv2dProblemSize::S, 1},
                                    {"pad_h", &Conv2dProblemSize::pad_h, 0},
                                    {"pad_w", &Conv2dProblemSize::pad_w, 0},
                                    {"stride_h", &Conv2dProblemSize::stride_h, 1},
                                    {"stride_w", &Conv2dProblemSize::stride_w, 1},
                                    {"dilation_h", &Conv2dProblemSize::dilation_h, 1},
                                    {"dilation_w", &Conv2dProblemSize::dilation_w, 1},
                                    {"split_k_slices", &Conv2dProblemSize::split_k_slices, 1},
                                    {"groups", &Conv2dProblemSize::groups, 1}};

}  // namespace fewbits::conv
