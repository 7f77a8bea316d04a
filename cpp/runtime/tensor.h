// Describes someone else's tensor, which is borrowed for the length of one call.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/dlpack.h"

namespace fewbits::runtime {

struct Device {
  int cuda_index = -1;  // It is negative for the CPU.

  bool is_cuda() const { return cuda_index >= 0; }
  bool operator==(Device other) const { return cuda_index == other.cuda_index; }
  std::string name() const { return is_cuda() ? "cuda:" + std::to_string(cuda_index) : "cpu"; }
};

inline constexpr dlpack::DataType kUint8{dlpack::kUint, 8, 1}, kInt8{dlpack::kInt, 8, 1},
    kInt32{dlpack::kInt, 32, 1}, kInt64{dlpack::kInt, 64, 1}, kFloat16{dlpack::kFloat, 16, 1},
    kBfloat16{dlpack::kBfloat, 16, 1}, kFloat32{dlpack::kFloat, 32, 1},
    kFloat64{dlpack::kFloat, 64, 1};

struct Tensor {
  void* data = nullptr;
  Device device;
  // These are DLPack's. They may name a device that has no kernels, and `device` then means
  // nothing.
  int32_t device_type = dlpack::kCpu, device_index = 0;
  dlpack::DataType type{};
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // They count elements.

  Tensor() = default;
  explicit Tensor(const dlpack::Tensor& borrowed);

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t element_bytes() const { return type.bits * type.lanes / 8; }
  int64_t elements() const;

  // Says whether the elements fill the memory from `data` on, in some order of the axes.
  bool is_dense() const;

  // Returns `data`, after checking that it is aligned, lies on that device and holds `bytes`.
  void* buffer(const char* name, Device expected, int64_t bytes, int alignment = 1) const;
};

}  // namespace fewbits::runtime
