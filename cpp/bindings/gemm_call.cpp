#include "bindings/gemm_call.h"

#include "gemm/run_cpu.h"
#include "quant/host_codec.h"
#include "runtime/errors.h"

namespace fewbits::bindings {
namespace {

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

gemm::Axis axis_from(py::handle axis) {
  return {field<int64_t>(axis, "stride"), field<int32_t>(axis, "run"),
          field<int32_t>(axis, "step")};
}

gemm::Matrix matrix_from(const py::object& described) {
  gemm::Matrix matrix{};
  matrix.row.run = matrix.column.run = 1;
  for (gemm::Axis& axis : matrix.batch) axis.run = 1;
  if (described.is_none()) return matrix;
  const py::object element = described.attr("element"), codec = element.attr("codec");
  matrix.element = {static_cast<gemm::Storage>(field<int>(element, "storage")),
                    field<int32_t>(element, "bits"), field<bool>(element, "is_complex"),
                    field<bool>(element, "conjugate"),
                    codec.is_none() ? nullptr : &codec.cast<const quant::HostCodec&>().codec};
  const py::tuple axes = described.attr("axes");
  for (int axis = 0; axis < gemm::kBatchAxes; ++axis) matrix.batch[axis] = axis_from(axes[axis]);
  matrix.row = axis_from(axes[gemm::kBatchAxes]);
  matrix.column = axis_from(axes[gemm::kBatchAxes + 1]);
  return matrix;
}

gemm::Gather gather_from(const py::object& described) {
  gemm::Gather gather{};
  if (described.is_none()) return gather;
  gather.operand = field<bool>(described, "is_a") ? gemm::Gathered::kA : gemm::Gathered::kB;
  gather.channels = field<int32_t>(described, "channels");
  gather.inverse_of_channels = gemm::inverse_of(gather.channels);
  gather.image_stride = field<int64_t>(described, "image_stride");
  const py::tuple axes = described.attr("axes");
  for (int index = 0; index < gemm::kSpatialAxes; ++index) {
    const py::object axis = axes[index];
    const auto count = [&](const char* name) { return field<int32_t>(axis, name); };
    gather.axes[index] = {count("positions"),
                          count("taps"),
                          count("step"),
                          count("tap_step"),
                          count("origin"),
                          count("divisor"),
                          count("extent"),
                          field<int64_t>(axis, "stride"),
                          gemm::inverse_of(count("positions"))};
  }
  return gather;
}

gemm::Call call_from(const py::object& described) {
  gemm::Problem problem{};
  std::array<int64_t, 4> global_scale_at;
  gemm::Operand* operands[] = {&problem.a, &problem.b, &problem.c, &problem.d};
  const char* names[] = {"a", "b", "c", "d"};
  for (int index = 0; index < 4; ++index) {
    const py::object operand = described.attr(names[index]);
    const auto part = [&](const char* name) { return py::getattr(operand, name, py::none()); };
    *operands[index] = {matrix_from(part("values")), matrix_from(part("scales")),
                        matrix_from(part("zero_points")), nullptr};
    const py::object at = part("global_scale_at");
    global_scale_at[index] = at.is_none() ? -1 : at.cast<int64_t>();
  }
  problem.m = field<int32_t>(described, "m");
  problem.n = field<int32_t>(described, "n");
  problem.k = field<int32_t>(described, "k");
  const py::tuple batch_shape = described.attr("batch_shape");
  for (int axis = 0; axis < gemm::kBatchAxes; ++axis) {
    problem.batch_shape[axis] = batch_shape[axis].cast<int32_t>();
  }
  problem.gather = gather_from(described.attr("gather"));
  problem.bias = matrix_from(described.attr("bias"));
  problem.zero_point_after = field<bool>(described, "zero_point_after");
  if (const py::object terms = described.attr("inline_terms"); !terms.is_none()) {
    for (int i = 0; i < 2; ++i) problem.inline_terms[i] = terms[py::int_(i)].cast<uint32_t>();
  }
  problem.sum = static_cast<gemm::Sum>(field<int>(described, "sum"));
  if (const py::object sum = described.attr("accumulator"); !sum.is_none()) {
    problem.accumulator = {&sum.attr("codec").cast<const quant::HostCodec&>().codec,
                           field<int32_t>(sum, "chunk"), field<int32_t>(sum, "digits"), nullptr};
  }
  problem.is_complex = field<bool>(described, "is_complex");
  problem.activation = static_cast<gemm::Activation>(field<int>(described, "activation"));
  return gemm::Call(problem, global_scale_at, field<bool>(described, "grouped"));
}

// A strided tensor's storage holds everything from its first element to its last.
gemm::Buffer buffer_from(py::handle object, const char* name, runtime::Device device) {
  const runtime::Tensor tensor = borrow(object);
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

gemm::Complex<double> complex_from(py::handle number) {
  const Py_complex value = PyComplex_AsCComplex(number.ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  return {value.real, value.imag};
}

gemm::GpuLaunch launch_from(py::handle described) {
  gemm::GpuLaunch launch{field<std::string>(described, "source"), {}, {}};
  launch.shape.grid[0] = field<unsigned>(described, "blocks");
  launch.shape.threads = field<unsigned>(described, "threads");
  launch.shape.shared_bytes = field<unsigned>(described, "shared_bytes");
  launch.shape.cluster[0] = field<unsigned>(described, "cluster");
  launch.shape.programmatic_launch = field<bool>(described, "programmatic_launch");
  for (py::handle map : described.attr("maps")) {
    launch.maps.push_back({field<int>(map, "buffer"), field<int>(map, "element_bytes"),
                           field<std::vector<uint64_t>>(map, "sizes"),
                           field<std::vector<uint64_t>>(map, "byte_strides"),
                           field<std::vector<uint32_t>>(map, "box"),
                           field<int>(map, "swizzle_bytes"),
                           field<std::vector<std::array<int, 3>>>(map, "walk")});
  }
  return launch;
}

// Equal for buffers of the same types, devices, shapes, strides and alignments, on the same share
// of a GPU. If DLPack cannot describe one, it equals nothing, so the call is checked afresh.
py::object signature(const py::tuple& tensors) {
  std::vector<int64_t> fields;
  fields.reserve(64);
  runtime::Device device;
  for (size_t index = 0; index < tensors.size(); ++index) {
    PyObject* object = PyTuple_GET_ITEM(tensors.ptr(), index);
    if (object == Py_None) continue;
    try {
      const runtime::Tensor tensor = outline_of(object);
      const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data);
      const int alignment =
          (address % 16 == 0) + (address % greater<int>(tensor.element_bytes(), 1) == 0);
      fields.insert(fields.end(),
                    {static_cast<int64_t>(index), bit_cast<uint32_t>(tensor.type),
                     tensor.device_type, tensor.device_index, alignment, tensor.rank()});
      device = tensor.device;
      fields.insert(fields.end(), tensor.shape.begin(), tensor.shape.end());
      fields.insert(fields.end(), tensor.strides.begin(), tensor.strides.end());
    } catch (const std::exception&) {
      return py::module_::import("builtins").attr("object")();
    }
  }
  if (device.is_cuda()) {
    const runtime::Gpu gpu = current_gpu(device.cuda_index);
    fields.insert(fields.end(), {gpu.multiprocessors, gpu.largest_cluster});
  }
  return py::bytes(reinterpret_cast<const char*>(fields.data()), fields.size() * sizeof fields[0]);
}

struct GpuGemm {
  GemmCall call;
  std::vector<gemm::GpuLaunch> launches;
  int64_t workspace_bytes;

  void run(const py::tuple& tensors, py::handle alpha, py::handle beta) const {
    const gemm::Buffers buffers = call.borrow_all(tensors);
    const gemm::Problem problem =
        call.call().bind(buffers, complex_from(alpha), complex_from(beta));
    TorchStream stream(call.device());
    gemm::run_gpu(problem, buffers, launches, workspace_bytes, stream);
  }
};

void run_on_cpu(const GemmCall& call, int policy, const py::tuple& tensors, py::handle alpha,
                py::handle beta) {
  require(!call.device().is_cuda(), "run_cpu: the call is for ", call.device().name());
  const gemm::Problem problem =
      call.call().bind(call.borrow_all(tensors), complex_from(alpha), complex_from(beta));
  const int threads = torch_threads();
  const py::gil_scoped_release released;
  gemm::run_cpu(problem, gemm::CpuPolicy(policy), threads);
}

// A kernel's first argument, for the tests' emulator.
py::bytes bound(const GemmCall& call, const py::tuple& tensors, py::handle alpha, py::handle beta) {
  const gemm::Problem problem =
      call.call().bind(call.borrow_all(tensors), complex_from(alpha), complex_from(beta));
  return {reinterpret_cast<const char*>(&problem), sizeof problem};
}

py::tuple describe_on_cpu(const GemmCall& call, int policy) {
  const auto [kernel, reason, dot_rows] =
      gemm::describe_cpu(call.call().unbound(), gemm::CpuPolicy(policy));
  return py::make_tuple(kernel, reason, dot_rows);
}

}  // namespace

GemmCall::GemmCall(const py::object& problem, int cuda_index)
    : description_(problem), device_{cuda_index}, call_(call_from(problem)) {}

gemm::Buffers GemmCall::borrow_all(const py::tuple& tensors) const {
  const int count = static_cast<int>(tensors.size());
  require(count == gemm::kBuffers || count == gemm::kSeedBuffer, "a GEMM takes ", gemm::kSeedBuffer,
          " buffers, and perhaps a seed");
  gemm::Buffers buffers;
  for (int index = 0; index < count; ++index) {
    PyObject* tensor = PyTuple_GET_ITEM(tensors.ptr(), index);
    if (tensor != Py_None) buffers[index] = buffer_from(tensor, gemm::buffer_name(index), device_);
  }
  return buffers;
}

void bind_gemm_call(py::module_& module) {
  py::module_ calls = module.def_submodule("gemm_call");
  calls.def("signature", &signature, "tensors"_a);
  py::class_<GemmCall>(calls, "Call")
      .def(py::init<const py::object&, int>(), "problem"_a, "cuda_index"_a = -1)
      .def("run_cpu", &run_on_cpu, "policy"_a, "tensors"_a, "alpha"_a, "beta"_a)
      .def("bound", &bound, "tensors"_a, "alpha"_a, "beta"_a)
      .def("describe_cpu", &describe_on_cpu, "policy"_a);
  py::class_<GpuGemm>(calls, "GpuGemm")
      .def(
          py::init([](const GemmCall& call, const py::iterable& launches, int64_t workspace_bytes) {
            require(call.device().is_cuda(), "GpuGemm: the call is for the CPU");
            GpuGemm gemm{call, {}, workspace_bytes};
            for (py::handle launch : launches) gemm.launches.push_back(launch_from(launch));
            return gemm;
          }),
          "call"_a, "launches"_a, "workspace_bytes"_a)
      .def("run", &GpuGemm::run, "tensors"_a, "alpha"_a, "beta"_a);
}

}  // namespace fewbits::bindings
