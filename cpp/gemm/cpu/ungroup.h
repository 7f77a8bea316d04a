// A convolution's groups are the last axis of its batch. This file puts them side by side instead.
#pragma once

#include <optional>

#include "gemm/call.h"

namespace fewbits::gemm::cpu {

// Returns the problem whose N counts the filters of all the groups, unless some matrix has no one
// axis for that. A and K stay as they are, so only B, C, the bias and the results make sense in it.
std::optional<OwnedProblem> ungrouped(const Problem& grouped);

}  // namespace fewbits::gemm::cpu
