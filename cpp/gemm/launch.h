// Launches the GPU kernels of a GEMM.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "gemm/call.h"
#include "gemm/list.h"
#include "runtime/stream.h"

namespace fewbits::gemm {

// Describes an operand's values to TMA.
struct OperandMap {
  Role operand;
  int sibling;
  runtime::TensorMapShape shape;
};

// Every GEMM kernel takes (Problem, workspace), then its extras if the problem has any, and then
// the tensor maps of A, of each B and of each D. That of a list takes its entries in their place.
struct GpuLaunch {
  std::string source;
  runtime::LaunchShape shape;
  std::vector<OperandMap> maps;
};

// There is a Buffers for each sibling, or else one. `follows_quantizing` says that the kernel may
// start while A is still being quantized.
void launch(const GpuLaunch& kernel, OwnedProblem& problem, const Buffers* buffers, void* workspace,
            bool follows_quantizing, runtime::Stream& stream);

// Collects the launches of several problems, and makes one of those that have the same kernel.
class List {
 public:
  // `kernel` must outlive this. The launches that are not `is_last` come before all that are.
  void add(const GpuLaunch& kernel, bool is_last, const OwnedProblem& problem,
           const Buffers& buffers, runtime::Stream& stream);
  void launch(runtime::Stream& stream);

 private:
  struct Batch {
    const GpuLaunch& kernel;
    bool is_last;
    OwnedProblem first;
    ListLayout layout;
    runtime::LaunchShape shape;
    std::vector<uint8_t> entries;
  };

  std::deque<Batch> batches_;
};

}  // namespace fewbits::gemm
