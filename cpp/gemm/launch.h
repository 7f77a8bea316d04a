// Launches the GPU kernels of a GEMM.
#pragma once

#include <string>
#include <vector>

#include "gemm/call.h"
#include "runtime/stream.h"

namespace fewbits::gemm {

// Describes an operand's values to TMA.
struct OperandMap {
  Role operand;
  int sibling;
  runtime::TensorMapShape shape;
};

// Every GEMM kernel takes (Problem, workspace), then its extras if the problem has any, and then
// the tensor maps of A, of each B and of each D.
struct GpuLaunch {
  std::string source;
  runtime::LaunchShape shape;
  std::vector<OperandMap> maps;
};

// There is a Buffers for each sibling, or else one. `follows_quantizing` says that the kernel may
// start while A is still being quantized.
void launch(const GpuLaunch& kernel, OwnedProblem& problem, const Buffers* buffers, void* workspace,
            bool follows_quantizing, runtime::Stream& stream);

}  // namespace fewbits::gemm
