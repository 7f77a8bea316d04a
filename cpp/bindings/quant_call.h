// Gathers the operands of a quantization, and checks that the kernels stay inside each of them.
#pragma once

#include <optional>

#include "bindings/exchange.h"
#include "bindings/fields.h"
#include "quant/recipe.h"
#include "runtime/errors.h"

namespace fewbits::bindings {

// As a plain pointer, None would take pybind11 a microsecond to convert.
using Recording = std::optional<runtime::Stream*>;

// The storage of a tensor that was allocated for this call needs no check.
inline runtime::Tensor borrow_result(py::handle tensor, bool is_fresh) {
  return is_fresh ? outline_of(tensor) : borrow(tensor);
}

// Calls on_gpu(stream) or on_cpu(threads).
template <class OnGpu, class OnCpu>
void run_on(runtime::Device device, Recording recording, int64_t elements, OnGpu on_gpu,
            OnCpu on_cpu) {
  // Up to this many elements, a call on the CPU is too short to share out or to release the GIL
  // for.
  constexpr int64_t kFewElements = 1024;
  if (recording) return on_gpu(**recording);
  if (device.is_cuda()) {
    TorchStream stream(device);
    return on_gpu(stream);
  }
  if (elements <= kFewElements) return on_cpu(1);
  const int threads = torch_threads();
  const py::gil_scoped_release release;
  on_cpu(threads);
}

// A tensor has these buffers besides its codes and any further levels.
struct StoredScaling {
  int scale_bits;  // It is 0 for a plain cast.
  bool has_global, has_zero_points;
};

class QuantCall {
 public:
  using Tensor = runtime::Tensor;

  QuantCall(const quant::Codec& element, StoredScaling scaling, const quant::Blocking& blocking,
            runtime::Device device)
      : element_(element), scaling_(scaling), device_(device) {
    operands.blocking = blocking;
  }

  QuantCall(const quant::Recipe& recipe, const quant::Blocking& blocking, runtime::Device device)
      : QuantCall(recipe.element->codec,
                  {recipe.scaling.is_scaled ? recipe.scaling.format.bits : 0,
                   recipe.scaling.has_global, recipe.scaling.zero_point != quant::ZeroPoint::kNone},
                  blocking, device) {}

  void read_from(const Tensor& x) { operands.input = floats(x, "x", operands.input_type); }
  void write_to(const Tensor& out) { operands.output = floats(out, "out", operands.output_type); }

  void use_mask(py::handle mask) {
    if (!mask.is_none())
      operands.mask = bytes(borrow(mask), "mask", operands.blocking.elements(), 1);
  }

  // `buffers` is a Buffers of python/fewbits/_quant/packing.py. Those of a slice can only be read.
  void use_packed(py::handle buffers, bool is_fresh, bool is_written) {
    const auto buffer = [&](const char* name) {
      return borrow_result(field<py::object>(buffers, name), is_fresh);
    };
    const quant::Blocking& blocking = operands.blocking;
    const int64_t rows = blocking.elements() / blocking.row_length;
    const int64_t row_bytes = quant::packed_bytes(blocking.row_length, element_.bits);
    operands.codes = bytes(buffer("codes"), "codes", rows * row_bytes, 1);
    if (!scaling_.scale_bits) return;
    const Tensor scales = buffer("scales");
    const int bits = scaling_.scale_bits;
    const int64_t inner = quant::packed_bytes(blocking.blocks(), bits);
    operands.scales = bytes(scales, "scales", inner + 4 * scaling_.has_global,
                            bits == 16 || bits == 32 ? bits / 8 : 1);
    if (scaling_.has_global) {
      const int64_t end = scales.elements() * scales.element_bytes();
      operands.global = reinterpret_cast<float*>(operands.scales + end - 4);
      require(reinterpret_cast<uintptr_t>(operands.global) % 4 == 0,
              "scales is not aligned to 4 bytes");
      require(!is_written || end == round_up(inner, 4) + 4, "scales holds more than its own");
    }
    if (!scaling_.has_zero_points) return;
    const Tensor zero_points = buffer("zero_points");
    operands.float_zero_points = zero_points.type == runtime::kFloat32;
    const bool is_in_words = is_written || operands.float_zero_points;
    operands.zero_points =
        is_in_words ? bytes(zero_points, "zero points", zero_point_bytes(element_, operands), 4)
                    : bytes(zero_points, "zero points",
                            quant::packed_bytes(blocking.blocks(), element_.bits), 1);
  }

  // `given` is a Given of python/fewbits/_quant/recipe.py.
  void use_given(py::handle given) {
    if (scaling_.scale_bits) {
      const int64_t blocks = operands.blocking.blocks();
      operands.given_scale = numbers(given, "scale", blocks);
      operands.given_zero = numbers(given, "zero_point", blocks);
      operands.given_global = numbers(given, "global_scale", 1);
    }
    const auto seed = field<py::object>(given, "seed");
    if (py::isinstance<py::int_>(seed)) {
      operands.seed = seed.cast<uint64_t>();
    } else {
      operands.stored_seed = reinterpret_cast<uint64_t*>(bytes(borrow(seed), "seed", 8, 8));
    }
    operands.offset = field<uint64_t>(given, "offset");
  }

  uint8_t* bytes(const Tensor& tensor, const char* name, int64_t count, int alignment) const {
    return static_cast<uint8_t*>(tensor.buffer(name, device_, count, alignment));
  }

  runtime::Device device() const { return device_; }

  quant::Operands operands{};

 private:
  void* floats(const Tensor& tensor, const char* name, quant::FloatType& type) const {
    type = float_type(tensor, name);
    return tensor.buffer(name, device_, operands.blocking.elements() * bytes_of(type),
                         bytes_of(type));
  }

  quant::Given numbers(py::handle description, const char* name, int64_t blocks) const {
    const auto given = field<py::object>(description, name);
    if (given.is_none()) return {};
    if (py::isinstance<py::float_>(given)) return {true, given.cast<float>(), nullptr, 0};
    const Tensor tensor = borrow(given);
    require<TypeError>(tensor.type == runtime::kFloat32, name, " must be float32");
    const int64_t stride = tensor.elements() != 1;
    const void* values = tensor.buffer(name, device_, 4 * (stride ? blocks : 1), 4);
    return {true, 0, static_cast<const float*>(values), stride};
  }

  const quant::Codec& element_;
  const StoredScaling scaling_;
  const runtime::Device device_;
};

void bind_activations(py::module_& module);
void bind_forms(py::module_& module);
void bind_levels(py::module_& module);
void bind_prologue(py::module_& module);
void bind_tally(py::module_& module);
void bind_update(py::module_& module);

}  // namespace fewbits::bindings
