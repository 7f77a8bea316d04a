// A GEMM whose formats, extents and strides are settled, waiting for its memory. All that depends
// on them alone is checked once, so that a repeated call only compares sizes and fills in
// addresses.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "gemm/problem.h"
#include "runtime/stream.h"

namespace fewbits::gemm {

// A call's buffers, in order: the values, scales and zero points of A, B, C and D, then these
// three. A global scale lies in its operand's buffer of scales. The seed may be left off.
inline constexpr int kBuffersPerOperand = 3, kBiasBuffer = 12, kGroupEndsBuffer = 13;
inline constexpr int kSeedBuffer = 14, kBuffers = 15;

// Memory that may be used from `data` on.
struct Buffer {
  uint8_t* data = nullptr;
  int64_t bytes = 0;
};
using Buffers = std::array<Buffer, kBuffers>;

const char* buffer_name(int index);

class Call {
 public:
  // `problem` holds no addresses. `global_scale_at` has, for A, B, C and D, the global scale's
  // offset in bytes among the scales, or -1.
  Call(const Problem& problem, const std::array<int64_t, 4>& global_scale_at, bool grouped);

  // With no addresses, alpha or beta.
  const Problem& unbound() const { return problem_; }

  // Throws unless the buffers hold every element.
  Problem bind(const Buffers& buffers, Complex<double> alpha, Complex<double> beta) const;

 private:
  Problem problem_;
  std::array<int64_t, 4> global_scale_at_;
  bool grouped_;
  std::array<int64_t, kBuffers> needed_bytes_{};
  std::array<int, kBuffers> alignment_{};
};

// How the copy engine of a Hopper GPU sees one buffer. Axes run from the innermost outwards.
struct TensorMapShape {
  int buffer;
  int element_bytes;
  std::vector<uint64_t> sizes;
  std::vector<uint64_t> byte_strides;  // of every axis but the first
  std::vector<uint32_t> box;
  int swizzle_bytes;  // 0, 32, 64 or 128
  // In a map of patches, for the width, height and depth: how far the first filter starts from the
  // first pixel, how far the last starts from the last pixel, and the step. Its box is channels by
  // pixels.
  std::vector<std::array<int, 3>> walk;
};

// Every GEMM kernel takes (Problem, workspace) and then its tensor maps.
struct GpuLaunch {
  std::string source;
  runtime::LaunchShape shape;
  std::vector<TensorMapShape> maps;
};

// The launches share the workspace.
void run_gpu(Problem problem, const Buffers& buffers, const std::vector<GpuLaunch>& launches,
             int64_t workspace_bytes, runtime::Stream& stream);

}  // namespace fewbits::gemm
