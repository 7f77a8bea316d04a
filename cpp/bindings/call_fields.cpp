#include "bindings/call_fields.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cfloat>
#include <optional>
#include <string_view>

#include "runtime/errors.h"

namespace fewbits::bindings {
namespace {

using namespace std::string_view_literals;

// These are read from an operand. One that is no plain tensor has `_contents`.
struct OperandNames {
  Name contents{"_contents"}, packing{"packing"}, buffers{"buffers"};
  Name shape{"shape"}, of_any_rows{"of_any_rows"};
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

bool is_number(py::handle object) {
  return PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr());
}

bool is_scalar(py::handle object) {
  return PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr()) || PyComplex_Check(object.ptr());
}

gemm::Complex<double> complex_from(py::handle number) {
  if (PyLong_CheckExact(number.ptr())) return {number.cast<double>(), 0};
  const Py_complex value = PyComplex_AsCComplex(number.ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  return {value.real, value.imag};
}

// Each method adds one argument to the bytes, and returns whether kernels can take it.
class Signature {
 public:
  Signature(py::handle product, bool any_rows) : any_rows_(any_rows) {
    words_.reserve(96);
    add_identity(product);
  }

  // A must be the first operand that may have rows.
  bool add_operand(py::handle operand, bool may_have_rows) {
    may_have_rows &= any_rows_;
    if (operand.is_none() || is_plain_tensor(operand)) return add_tensor(operand, may_have_rows);
    const py::object contents = names_.contents.of(operand);
    py::object packing = names_.packing.of(contents);
    const bool has_rows =
        may_have_rows && shares_rows(names_.shape.of(packing).cast<std::vector<int64_t>>());
    if (has_rows) packing = names_.of_any_rows.of(packing);
    words_.push_back(kPacked);
    // The plan keeps the packing alive, and dtypes live for good.
    add_identity(packing);
    add_identity(names_.dtype.of(operand));
    // The packing says which buffers are absent.
    for (py::handle buffer : py::tuple(names_.buffers.of(contents))) {
      if (!buffer.is_none() && !add_buffer(buffer, has_rows ? Sizes::kNone : Sizes::kAll)) {
        return false;
      }
    }
    return !needs_gradient(operand);
  }

  bool add_tensor(py::handle tensor, bool may_have_rows = false) {
    if (!add_buffer(tensor, may_have_rows ? Sizes::kAllButRows : Sizes::kAll)) return false;
    if (tensor.is_none()) return true;
    return !needs_gradient(tensor) && !names_.is_neg.holds_for(tensor) &&
           !(is_complex_ && names_.is_conj.holds_for(tensor));
  }

  bool add_numbers(py::handle given) {
    if (!is_number(given)) return add_tensor(given);
    words_.push_back(PyFloat_CheckExact(given.ptr()) ? kFloat : kInteger);
    return true;
  }

  // Only the inputs of an expression may be numbers, or have rows.
  bool add_tuple(py::handle operands, bool are_inputs) {
    if (!PyTuple_CheckExact(operands.ptr())) return false;
    words_.push_back(PyTuple_GET_SIZE(operands.ptr()));
    for (py::handle each : py::reinterpret_borrow<py::tuple>(operands)) {
      if (!(are_inputs && is_number(each) ? add_numbers(each) : add_operand(each, are_inputs))) {
        return false;
      }
    }
    return true;
  }

  // Texts and dtypes go to `objects`, for Python to compare.
  bool add_argument(py::handle argument, py::list& objects) {
    PyObject* object = argument.ptr();
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
      const Py_ssize_t count = PySequence_Fast_GET_SIZE(object);
      words_.insert(words_.end(), {kList, count});
      for (Py_ssize_t i = 0; i < count; ++i) {
        if (!add_argument(PySequence_Fast_GET_ITEM(object, i), objects)) return false;
      }
    } else if (PyLong_CheckExact(object) || PyBool_Check(object)) {
      words_.insert(words_.end(), {kInteger, argument.cast<int64_t>()});
    } else if (PyFloat_CheckExact(object)) {
      words_.insert(words_.end(), {kFloat, bit_cast<int64_t>(PyFloat_AS_DOUBLE(object))});
    } else if (PyUnicode_CheckExact(object) || Py_TYPE(object)->tp_name == "torch.dtype"sv) {
      words_.push_back(kObject);
      objects.append(argument);
    } else {
      return add_tensor(argument);
    }
    return true;
  }

  py::object finish(py::handle shape, bool is_alpha_one) {
    if (!rows_merge_) return py::none();
    words_.push_back(is_alpha_one);
    if (device_.is_cuda()) {
      // A green context has only a share of the GPU.
      const runtime::Gpu gpu = current_gpu(device_.cuda_index);
      words_.insert(words_.end(), {gpu.multiprocessors, gpu.largest_cluster});
    }
    if (!shape.is_none()) {
      for (py::handle size : shape) words_.push_back(size.cast<int64_t>());
    }
    return py::bytes(reinterpret_cast<const char*>(words_.data()),
                     words_.size() * sizeof words_[0]);
  }

 private:
  enum Tag : int64_t { kAbsent, kTensor, kPacked, kInteger, kFloat, kRows, kList, kObject };
  enum class Sizes { kAll, kAllButRows, kNone };

  // Says whether a shape has A's leading axes. Any other must be one row that broadcasts.
  bool shares_rows(std::vector<int64_t> shape) {
    if (!shape.empty()) shape.pop_back();
    const bool is_one_row = std::all_of(shape.begin(), shape.end(), [](auto x) { return x == 1; });
    if (!leading_) leading_ = shape, rows_merge_ = !is_one_row;
    rows_merge_ &= is_one_row || shape == *leading_;
    return !is_one_row;
  }

  // Returns the stride of the one axis that walks all the leading ones.
  int64_t row_stride(const runtime::Tensor& tensor) {
    int64_t stride = 0, rows = 1;
    for (int axis = tensor.rank() - 2; axis >= 0; rows *= tensor.shape[axis--]) {
      if (rows == 1) stride = tensor.strides[axis];
      rows_merge_ &= tensor.shape[axis] == 1 || tensor.strides[axis] == rows * stride;
    }
    return stride;
  }

  void add_identity(py::handle object) {
    words_.push_back(reinterpret_cast<intptr_t>(object.ptr()));
  }

  bool needs_gradient(py::handle tensor) const {
    return is_grad_enabled_ && names_.requires_grad.of(tensor).is(py::handle(Py_True));
  }

  bool add_buffer(py::handle object, Sizes sizes) {
    if (object.is_none()) return words_.push_back(kAbsent), true;
    if (!is_plain_tensor(object)) return false;
    const runtime::Tensor tensor = outline_of(object);
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data);
    const int alignment =
        (address % 16 == 0) + (address % greater<int>(tensor.element_bytes(), 1) == 0);
    words_.insert(words_.end(), {kTensor, bit_cast<uint32_t>(tensor.type), tensor.device_type,
                                 tensor.device_index, alignment, tensor.rank()});
    if (sizes == Sizes::kAllButRows && shares_rows(tensor.shape)) {
      words_.insert(words_.end(),
                    {-kRows, row_stride(tensor), tensor.shape.back(), tensor.strides.back()});
    } else if (sizes != Sizes::kNone) {
      words_.insert(words_.end(), tensor.shape.begin(), tensor.shape.end());
      words_.insert(words_.end(), tensor.strides.begin(), tensor.strides.end());
    }
    device_ = tensor.device;
    is_complex_ = tensor.type.code == dlpack::kComplex;
    return true;
  }

  const OperandNames& names_ = operand_names();
  const bool is_grad_enabled_ = is_grad_enabled();
  const bool any_rows_;
  std::optional<std::vector<int64_t>> leading_;
  bool rows_merge_ = true;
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
  const bool is_tuple = PyTuple_CheckExact(d.ptr());
  const py::object alpha = names.alpha.of(call);
  gemm::Buffers found{
      {buffers_from(names.a.of(call), kBufferNames.a, device),
       buffers_from(names.b.of(call), kBufferNames.b, device),
       buffers_from(names.c.of(call), kBufferNames.c, device),
       buffers_from(is_tuple ? PyTuple_GET_ITEM(d.ptr(), 0) : d.ptr(), kBufferNames.d, device),
       buffers_from(names.bias.of(call), {kBufferNames.bias, "", ""}, device).values,
       buffer_from(names.offsets.of(call), kBufferNames.group_ends, device),
       buffer_from(names.seed.of(call), kBufferNames.seed, device),
       is_scalar(alpha) ? gemm::Buffer{} : buffer_from(alpha, kBufferNames.alpha, device)},
      {},
      {}};
  for (py::handle input : py::tuple(names.inputs.of(call))) {
    found.inputs.push_back(
        buffers_from(is_number(input) ? Py_None : input.ptr(), {"an input", "", ""}, device));
  }
  for (ssize_t i = 1; is_tuple && i < PyTuple_GET_SIZE(d.ptr()); ++i) {
    found.more_results.push_back(
        buffers_from(PyTuple_GET_ITEM(d.ptr(), i), kBufferNames.d, device));
  }
  return found;
}

void take_sibling(py::handle call, int index, py::handle d, runtime::Device device,
                  gemm::Buffers& buffers) {
  using gemm::kBufferNames;
  const CallNames& names = call_names();
  const auto entry = [&](const Name& name) { return py::object(py::tuple(name.of(call))[index]); };
  buffers.b = buffers_from(entry(names.more_b), kBufferNames.b, device);
  buffers.bias = buffers_from(entry(names.more_biases), {kBufferNames.bias, "", ""}, device).values;
  if (!d.is_none()) buffers.d = buffers_from(d, kBufferNames.d, device);
}

gemm::Numbers numbers_of(py::handle call, bool derives_scales, runtime::Device device) {
  const CallNames& names = call_names();
  gemm::Numbers found;
  if (const py::object alpha = names.alpha.of(call); is_scalar(alpha)) {
    found.alpha = complex_from(alpha);
  }
  found.beta = complex_from(names.beta.of(call));
  for (py::handle input : py::tuple(names.inputs.of(call))) {
    found.inputs.push_back(is_number(input) ? input.cast<double>() : 0);
  }
  if (derives_scales) {
    found.given_global =
        given_from(names.result.global_scale, call, 1, {0, FLT_MAX}, "the product", device);
  }
  return found;
}

quant::Given given_from(const Name& name, py::handle call, int64_t count,
                        std::pair<double, double> range, const std::string& function,
                        runtime::Device device) {
  const py::object value = name.of(call);
  if (value.is_none()) return {};
  if (!is_plain_tensor(value)) {
    const double number = value.cast<double>();
    require(range.first <= number && number <= range.second, function, ": ", name.text(), " is ",
            number, ", but must be finite and from ", range.first, " to ", range.second);
    return {true, static_cast<float>(number), nullptr, 0};
  }
  const runtime::Tensor tensor = borrow(value, name.text());
  require<TypeError>(tensor.type == runtime::kFloat32, name.text(), " must be float32");
  const int64_t stride = tensor.elements() != 1;
  const void* values = tensor.buffer(name.text(), device, 4 * (stride ? count : 1), 4);
  return {true, 0, static_cast<const float*>(values), stride};
}

py::object signature(py::handle product, py::handle call, bool any_rows) {
  const CallNames& names = call_names();
  Signature found(product, any_rows);
  const py::object alpha = names.alpha.of(call);
  try {
    for (const Name* name : {&names.a, &names.b, &names.c, &names.bias, &names.out}) {
      const bool may_have_rows = name != &names.b && name != &names.bias;
      if (!found.add_operand(name->of(call), may_have_rows)) return py::none();
    }
    if (!found.add_tensor(is_scalar(alpha) ? Py_None : alpha.ptr()) ||
        !found.add_tuple(names.inputs.of(call), true) ||
        !found.add_tuple(names.more_b.of(call), false) ||
        !found.add_tuple(names.more_biases.of(call), false)) {
      return py::none();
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
  const auto number = is_scalar(alpha) ? complex_from(alpha) : gemm::Complex<double>{};
  return found.finish(names.shape.of(call), number.real == 1 && number.imaginary == 0);
}

py::object arguments_key(const py::tuple& arguments) {
  Signature found(Py_None, false);
  py::list parts;
  try {
    if (!found.add_argument(arguments, parts)) return py::none();
  } catch (const std::exception&) {
    // DLPack cannot describe a tensor. The dispatcher then serves it, or says why not.
    return py::none();
  }
  parts.append(found.finish(Py_None, true));
  return py::tuple(parts);
}

}  // namespace fewbits::bindings
