// Launches the GPU kernels of a GEMM.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "gemm/call.h"
#include "runtime/stream.h"

namespace fewbits::gemm {

// Describes an operand's values to TMA. Its axes run from the innermost outwards.
struct TensorMapShape {
  Role operand;
  int sibling;
  int element_bytes;
  std::vector<uint64_t> sizes;
  std::vector<uint64_t> byte_strides;  // The first axis has none.
  std::vector<uint32_t> box;
  int swizzle_bytes;  // This is 0, 32, 64 or 128.
  // An im2col map has three numbers for each of the width, height and depth: how far the first
  // filter starts from the first pixel, how far the last starts from the last pixel, and the step.
  // Its box is channels by pixels.
  std::vector<std::array<int, 3>> walk;
};

// Every GEMM kernel takes (Problem, workspace), then its extras if the problem has any, and then
// the tensor maps of A, of each B and of each D.
struct GpuLaunch {
  std::string source;
  runtime::LaunchShape shape;
  std::vector<TensorMapShape> maps;
};

// Returns the problem's inputs, further results and siblings, end to end.
std::vector<uint8_t> extras_of(const OwnedProblem& problem);

// There is a Buffers for each sibling, or else one.
void launch(const GpuLaunch& kernel, OwnedProblem& problem, const Buffers* buffers, void* workspace,
            runtime::Stream& stream);

}  // namespace fewbits::gemm
