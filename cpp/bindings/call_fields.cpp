#include "bindings/call_fields.h"

#include "runtime/errors.h"

namespace fewbits::bindings {
namespace {

// These are read from an operand. One that is no plain tensor has `_contents`.
struct OperandNames {
  Name contents{"_contents"}, packing{"packing"}, buffers{"buffers"};
  Name codes{"codes"}, scales{"scales"}, zero_points{"zero_points"};
  Name upper_scales[gemm::kUpperLevels]{Name("scales_2"), Name("scales_3")};
  Name biases[gemm::kBiasLevels]{Name("biases"), Name("biases_2"), Name("biases_3")};
  Name dtype{"dtype"}, requires_grad{"requires_grad"}, is_neg{"is_neg"}, is_conj{"is_conj"};
};

const OperandNames& operand_names() {
  static const OperandNames names;
  return names;
}

// A strided tensor's storage holds everything from its first element to its last.
gemm::Buffer buffer_from(py::handle object, const char* name, runtime::Device device) {
  if (object.is_none()) return {};
  const runtime::Tensor tensor = borrow(object, name);
  if (!(tensor.device == device)) {
    throw ValueError(concat(name, " is on ", tensor.device.name(), ", not on ", device.name()));
  }
  int64_t span = 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    require(tensor.strides[axis] >= 0, name, " has a negative stride");
    span += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return {static_cast<uint8_t*>(tensor.data),
          tensor.elements() == 0 ? 0 : span * tensor.element_bytes()};
}

gemm::PerOperand<gemm::Buffer> buffers_from(py::handle operand,
                                            const gemm::PerOperand<const char*>& labels,
                                            runtime::Device device) {
  if (operand.is_none() || is_plain_tensor(operand)) {
    return {buffer_from(operand, labels.values, device)};
  }
  const OperandNames& names = operand_names();
  const py::object buffers = names.buffers.of(names.contents.of(operand));
  gemm::PerOperand<gemm::Buffer> found{
      buffer_from(names.codes.of(buffers), labels.values, device),
      buffer_from(names.scales.of(buffers), labels.scales, device),
      buffer_from(names.zero_points.of(buffers), labels.zero_points, device)};
  // The first level that is absent ends its chain.
  const auto read_levels = [&](const auto& levels, gemm::Buffer* out) {
    for (const Name& name : levels) {
      const py::object level = name.of(buffers);
      if (level.is_none()) return;
      *out++ = buffer_from(level, labels.scales, device);
    }
  };
  read_levels(names.upper_scales, found.upper_scales);
  read_levels(names.biases, found.biases);
  return found;
}

// Each method adds one argument to the bytes, and returns whether kernels can take it.
class Signature {
 public:
  explicit Signature(py::handle product) {
    words_.reserve(96);
    add_identity(product);
  }

  bool add_operand(py::handle operand) {
    if (operand.is_none() || is_plain_tensor(operand)) return add_tensor(operand);
    const py::object contents = names_.contents.of(operand);
    words_.push_back(kPacked);
    // The plan keeps the packing alive, and dtypes live for good.
    add_identity(names_.packing.of(contents));
    add_identity(names_.dtype.of(operand));
    // The packing says which buffers are absent.
    for (py::handle buffer : py::tuple(names_.buffers.of(contents))) {
      if (!buffer.is_none() && !add_buffer(buffer)) return false;
    }
    return !needs_gradient(operand);
  }

  bool add_tensor(py::handle tensor) {
    if (!add_buffer(tensor)) return false;
    if (tensor.is_none()) return true;
    return !needs_gradient(tensor) && !names_.is_neg.holds_for(tensor) &&
           !(is_complex_ && names_.is_conj.holds_for(tensor));
  }

  bool add_numbers(py::handle given) {
    const bool is_float = PyFloat_CheckExact(given.ptr());
    if (!is_float && !PyLong_CheckExact(given.ptr())) return add_tensor(given);
    words_.push_back(is_float ? kFloat : kInteger);
    return true;
  }

  py::bytes finish(py::handle shape, bool is_alpha_one) {
    words_.push_back(is_alpha_one);
    if (device_.is_cuda()) {
      // A green context has only a share of the GPU.
      const runtime::Gpu gpu = current_gpu(device_.cuda_index);
      words_.insert(words_.end(), {gpu.multiprocessors, gpu.largest_cluster});
    }
    if (!shape.is_none()) {
      for (py::handle size : shape) words_.push_back(size.cast<int64_t>());
    }
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof words_[0]};
  }

 private:
  enum Tag : int64_t { kAbsent, kTensor, kPacked, kInteger, kFloat };

  void add_identity(py::handle object) {
    words_.push_back(reinterpret_cast<intptr_t>(object.ptr()));
  }

  bool needs_gradient(py::handle tensor) const {
    return is_grad_enabled_ && names_.requires_grad.of(tensor).is(py::handle(Py_True));
  }

  bool add_buffer(py::handle object) {
    if (object.is_none()) return words_.push_back(kAbsent), true;
    if (!is_plain_tensor(object)) return false;
    const runtime::Tensor tensor = outline_of(object);
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data);
    const int alignment =
        (address % 16 == 0) + (address % greater<int>(tensor.element_bytes(), 1) == 0);
    words_.insert(words_.end(), {kTensor, bit_cast<uint32_t>(tensor.type), tensor.device_type,
                                 tensor.device_index, alignment, tensor.rank()});
    words_.insert(words_.end(), tensor.shape.begin(), tensor.shape.end());
    words_.insert(words_.end(), tensor.strides.begin(), tensor.strides.end());
    device_ = tensor.device;
    is_complex_ = tensor.type.code == dlpack::kComplex;
    return true;
  }

  const OperandNames& names_ = operand_names();
  const bool is_grad_enabled_ = is_grad_enabled();
  std::vector<int64_t> words_;
  // These two describe the last buffer that was added.
  runtime::Device device_;
  bool is_complex_ = false;
};

}  // namespace

const CallNames& call_names() {
  static const CallNames names;
  return names;
}

gemm::Buffers buffers_of(py::handle call, py::handle d, runtime::Device device) {
  using gemm::kBufferNames;
  const CallNames& names = call_names();
  return {buffers_from(names.a.of(call), kBufferNames.a, device),
          buffers_from(names.b.of(call), kBufferNames.b, device),
          buffers_from(names.c.of(call), kBufferNames.c, device),
          buffers_from(d, kBufferNames.d, device),
          buffers_from(names.bias.of(call), {kBufferNames.bias, "", ""}, device).values,
          buffer_from(names.offsets.of(call), kBufferNames.group_ends, device),
          buffer_from(names.seed.of(call), kBufferNames.seed, device)};
}

gemm::Complex<double> complex_from(py::handle number) {
  if (PyLong_CheckExact(number.ptr())) return {number.cast<double>(), 0};
  const Py_complex value = PyComplex_AsCComplex(number.ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  return {value.real, value.imag};
}

py::object signature(py::handle product, py::handle call) {
  const CallNames& names = call_names();
  Signature found(product);
  try {
    for (const Name* name : {&names.a, &names.b, &names.c, &names.bias, &names.out}) {
      if (!found.add_operand(name->of(call))) return py::none();
    }
    for (const Name* name : {&names.offsets, &names.seed}) {
      if (!found.add_tensor(name->of(call))) return py::none();
    }
    for (const ScaleNames* scales : {&names.input, &names.result}) {
      for (const Name* name : {&scales->scale, &scales->zero_point, &scales->global_scale}) {
        if (!found.add_numbers(name->of(call))) return py::none();
      }
    }
  } catch (const std::exception&) {
    // It is no tensor, or DLPack cannot describe it. Python's checks then say which.
    return py::none();
  }
  const gemm::Complex<double> alpha = complex_from(names.alpha.of(call));
  return found.finish(names.shape.of(call), alpha.real == 1 && alpha.imaginary == 0);
}

}  // namespace fewbits::bindings
