// The quantizing that is part of a product: that of its input, or the scales of its result.
#pragma once

#include <string>
#include <vector>

#include "bindings/call_fields.h"
#include "quant/recipe.h"

namespace fewbits::bindings {

class Quantizer {
 public:
  using Buffers = gemm::PerOperand<gemm::Buffer>;

  // Takes a fewbits._ops.quantizing.Quantization, which must outlive this. `names` are the fields
  // of a call that give it its scales.
  Quantizer(py::handle described, const ScaleNames& names);

  // Makes it serve a tensor of `rows` rows. The packing must have free rows, and more than one.
  void set_rows(int64_t rows);

  // Returns the sizes of the three buffers that it fills, with no addresses.
  Buffers sizes() const;

  // Returns a kernel's arguments for reading the dense `x` and filling `out`. With no x, they are
  // for storing the given scales.
  quant::Operands operands(py::handle call, const gemm::Buffer* x, const Buffers& out,
                           runtime::Device device) const;

  const quant::Recipe& recipe() const { return *recipe_; }

  // Returns the sources of the GPU kernels that quantize, or that store the given scales.
  std::vector<std::string> sources(bool only_scales) const;

 private:
  const quant::Recipe* recipe_;
  const ScaleNames* names_;
  std::string function_;
  int64_t code_bytes_ = 1, rows_ = 1;
  std::pair<double, double> zero_point_range_;
  quant::Operands operands_{};
};

}  // namespace fewbits::bindings
