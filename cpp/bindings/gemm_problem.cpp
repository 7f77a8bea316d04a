#include "bindings/gemm_problem.h"

#include <pybind11/native_enum.h>

#include "bindings/fields.h"
#include "gemm/run_cpu.h"
#include "quant/host_codec.h"
#include "runtime/errors.h"

namespace fewbits::bindings {
namespace {

// A problem points to this for a number that it has, until it is bound to memory.
constexpr float kUnbound = 1;
constexpr int32_t kUnboundEnd = 0;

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
  matrix.element = {field<gemm::Storage>(element, "storage"), field<int32_t>(element, "bits"),
                    field<bool>(element, "is_complex"), field<bool>(element, "conjugate"),
                    codec.is_none() ? nullptr : &codec.cast<const quant::HostCodec&>().codec};
  const py::tuple axes = described.attr("axes");
  for (int axis = 0; axis < gemm::kBatchAxes; ++axis) matrix.batch[axis] = axis_from(axes[axis]);
  matrix.row = axis_from(axes[gemm::kBatchAxes]);
  matrix.column = axis_from(axes[gemm::kBatchAxes + 1]);
  return matrix;
}

gemm::TensorCoreSum tensor_core_from(py::handle core) {
  if (core.is_none()) return {};
  return {field<gemm::Vendor>(core, "vendor"),    field<gemm::Intake>(core, "intake"),
          field<gemm::Scales>(core, "scales"),    field<int32_t>(core, "period"),
          field<int8_t>(core, "group"),           field<int8_t>(core, "fraction"),
          field<int8_t>(core, "mantissa"),        field<int16_t>(core, "least_exponent"),
          field<int16_t>(core, "min_exponent_a"), field<int16_t>(core, "min_exponent_b")};
}

gemm::Gather gather_from(const py::object& described) {
  gemm::Gather gather{};
  if (described.is_none()) return gather;
  gather.operand = field<bool>(described, "is_a") ? gemm::Gathered::kA : gemm::Gathered::kB;
  if (field<bool>(described, "is_staged")) gather.operand = gemm::Gathered::kStagedB;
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

gemm::Operand operand_from(const py::object& described) {
  const auto part = [&](const char* name) {
    return matrix_from(described.is_none() ? described : py::object(described.attr(name)));
  };
  const bool has_global_scale = !described.is_none() && field<bool>(described, "has_global_scale");
  return {part("values"), part("scales"), part("zero_points"),
          has_global_scale ? &kUnbound : nullptr};
}

gemm::Operand simple_operand_from(const py::object& described) {
  require(described.is_none() || !field<bool>(described, "is_nested"),
          "only A and B may have nested levels");
  return operand_from(described);
}

gemm::Result result_from(const py::object& described) {
  return {simple_operand_from(described), field<bool>(described, "zero_point_after"), 0};
}

gemm::Factor factor_from(const py::object& described) {
  gemm::Factor factor{operand_from(described), {}, {}};
  const auto read_levels = [&](const char* name, gemm::Matrix* levels, size_t most) {
    const py::tuple given = described.attr(name);
    require(given.size() <= most, "an operand has too many ", name);
    for (size_t i = 0; i < most; ++i)
      levels[i] = matrix_from(i < given.size() ? py::object(given[i]) : py::none());
  };
  read_levels("upper_scales", factor.upper_scales, gemm::kUpperLevels);
  read_levels("biases", factor.biases, gemm::kBiasLevels);
  return factor;
}

gemm::Call call_from(py::handle described, const HostProgram* program) {
  gemm::OwnedProblem problem;
  problem.m = field<int32_t>(described, "m");
  problem.n = field<int32_t>(described, "n");
  problem.k = field<int32_t>(described, "k");
  const py::tuple batch_shape = described.attr("batch_shape");
  for (int axis = 0; axis < gemm::kBatchAxes; ++axis) {
    problem.batch_shape[axis] = batch_shape[axis].cast<int32_t>();
  }
  problem.a = factor_from(described.attr("a"));
  problem.b = factor_from(described.attr("b"));
  problem.c = simple_operand_from(described.attr("c"));
  problem.d = result_from(described.attr("d"));
  problem.gather = gather_from(described.attr("gather"));
  problem.bias = matrix_from(described.attr("bias"));
  problem.sum = field<gemm::Sum>(described, "sum");
  if (const py::object sum = described.attr("accumulator"); !sum.is_none()) {
    problem.accumulator = {&field<const quant::HostCodec&>(sum, "codec").codec,
                           field<int32_t>(sum, "chunk"), field<int32_t>(sum, "digits"), nullptr,
                           tensor_core_from(sum.attr("tensor_core"))};
  }
  problem.is_complex = field<bool>(described, "is_complex");
  problem.stored_alpha = field<bool>(described, "has_stored_alpha") ? &kUnbound : nullptr;
  problem.depth_ends = field<bool>(described, "grouped_along_k") ? &kUnboundEnd : nullptr;
  problem.function = field<gemm::Function>(described, "function");
  problem.program = program ? &program->program : nullptr;
  for (py::handle input : described.attr("inputs")) {
    problem.own_inputs.push_back(
        {simple_operand_from(py::reinterpret_borrow<py::object>(input)), 0});
  }
  for (py::handle result : described.attr("more_results")) {
    problem.own_results.push_back(result_from(py::reinterpret_borrow<py::object>(result)));
  }
  problem.point_to_arrays();
  gemm::StagedExtents staged;
  using gemm::Role;
  for (const auto& [role, name] : {std::pair{Role::kA, "a"}, {Role::kB, "b"}, {Role::kD, "d"}}) {
    const py::object operand = described.attr(name);
    if (!field<bool>(operand, "is_staged")) continue;
    const auto shape = field<gemm::Extents>(operand, "shape");
    staged[role] = {shape[3], shape[4], shape[0], shape[1], shape[2]};
  }
  return gemm::Call(problem, field<bool>(described, "grouped"), staged);
}

std::unique_ptr<HostProgram> program_from(const py::object& compiled) {
  return compiled.is_none() ? nullptr : std::make_unique<HostProgram>(compiled);
}

}  // namespace

Binder::Binder(py::handle described)
    : program_(program_from(described.attr("expression"))),
      call_(call_from(described, program_.get())),
      combines_(field<bool>(described, "combines")),
      derives_scales_(field<bool>(described, "derives_scales")) {
  for (py::handle sibling : described.attr("siblings")) {
    siblings_.push_back(call_from(sibling, nullptr));
  }
  const gemm::Problem& problem = call_.unbound();
  const int products = combines_ ? 1 + siblings_.size() : 1;
  require((program_ ? program_->argument_count : 1) == products + problem.input_count &&
              (program_ ? program_->program.result_count : 1) == 1 + problem.more_result_count,
          "an expression does not fit its problem");
}

Binder::Binder(const Binder& other, int32_t m)
    : program_(other.program_),
      call_(other.call_.with_rows(m)),
      combines_(other.combines_),
      derives_scales_(other.derives_scales_) {
  for (const gemm::Call& sibling : other.siblings_) siblings_.push_back(sibling.with_rows(m));
}

Binder::Borrowed Binder::borrow(py::handle call, py::handle d, runtime::Device device) const {
  Borrowed found{{}, numbers_of(call, derives_scales_, device)};
  found.buffers.reserve(1 + siblings_.size());
  const bool has_own_results = !siblings_.empty() && !combines_;
  const auto result = [&](size_t index) { return py::object(d[py::int_(index)]); };
  found.buffers.push_back(buffers_of(call, has_own_results ? result(0).ptr() : d.ptr(), device));
  for (size_t i = 0; i < siblings_.size(); ++i) {
    found.buffers.push_back(found.buffers[0]);
    take_sibling(call, i, has_own_results ? result(1 + i) : py::none(), device,
                 found.buffers.back());
  }
  return found;
}

gemm::OwnedProblem Binder::bind(Borrowed& borrowed) const {
  gemm::OwnedProblem problem = call_.bind(borrowed.buffers[0], borrowed.numbers);
  if (siblings_.empty()) return problem;
  problem.own_siblings.reserve(1 + siblings_.size());
  problem.own_siblings.push_back(gemm::as_sibling(problem));
  for (size_t i = 0; i < siblings_.size(); ++i) {
    // A may have been quantized or staged since it was borrowed.
    gemm::Buffers& own = borrowed.buffers[1 + i];
    own.a = borrowed.buffers[0].a;
    problem.own_siblings.push_back(gemm::as_sibling(siblings_[i].bind(own, borrowed.numbers)));
  }
  problem.point_to_arrays();
  return problem;
}

gemm::GpuLaunch launch_from(py::handle described) {
  gemm::GpuLaunch launch{field<std::string>(described, "source"), {}, {}};
  launch.shape.grid[0] = field<unsigned>(described, "blocks");
  launch.shape.threads = field<unsigned>(described, "threads");
  launch.shape.shared_bytes = field<unsigned>(described, "shared_bytes");
  launch.shape.cluster[0] = field<unsigned>(described, "cluster");
  launch.shape.programmatic_launch = field<bool>(described, "programmatic_launch");
  for (py::handle map : described.attr("maps")) {
    launch.maps.push_back(
        {field<gemm::Role>(map, "role"),
         field<int>(map, "sibling"),
         {field<int>(map, "element_bytes"), field<std::vector<uint64_t>>(map, "sizes"),
          field<std::vector<uint64_t>>(map, "byte_strides"),
          field<std::vector<uint32_t>>(map, "box"), field<int>(map, "swizzle_bytes"),
          field<std::vector<std::array<int, 3>>>(map, "walk")}});
  }
  return launch;
}

gemm::Piece piece_from(py::handle described) {
  const auto count = [&](const char* name) { return field<int32_t>(described, name); };
  return {count("first_part"),
          count("end_part"),
          count("first_m"),
          count("end_m"),
          count("first_n"),
          count("end_n"),
          count("first_k"),
          count("end_k"),
          count("slices"),
          count("stretch"),
          count("term"),
          field<bool>(described, "adds"),
          field<bool>(described, "is_streamed")};
}

void bind_gemm_enums(py::module_& module) {
  using namespace gemm;
  py::native_enum<Role>(module, "Role", "enum.Enum")
      .value("A", Role::kA)
      .value("B", Role::kB)
      .value("C", Role::kC)
      .value("D", Role::kD)
      .finalize();
  py::native_enum<Storage>(module, "Storage", "enum.Enum")
      .value("Absent", Storage::kAbsent)
      .value("Float32", Storage::kFloat32)
      .value("Float16", Storage::kFloat16)
      .value("Bfloat16", Storage::kBfloat16)
      .value("Float64", Storage::kFloat64)
      .value("Tfloat32", Storage::kTfloat32)
      .value("Signed", Storage::kSigned)
      .value("Unsigned", Storage::kUnsigned)
      .value("Codes", Storage::kCodes)
      .finalize();
  py::native_enum<Sum>(module, "Sum", "enum.Enum")
      .value("Integer", Sum::kInteger)
      .value("Float32", Sum::kFloat32)
      .value("Float64", Sum::kFloat64)
      .finalize();
  py::native_enum<gemm::Vendor>(module, "Vendor", "enum.Enum")
      .value("Nvidia", gemm::Vendor::kNvidia)
      .value("Amd", gemm::Vendor::kAmd)
      .finalize();
  py::native_enum<gemm::Intake>(module, "Intake", "enum.Enum")
      .value("Codes", gemm::Intake::kCodes)
      .value("Float16", gemm::Intake::kFloat16)
      .value("Bfloat16", gemm::Intake::kBfloat16)
      .value("Tfloat32", gemm::Intake::kTfloat32)
      .finalize();
  py::native_enum<gemm::Scales>(module, "Scales", "enum.Enum")
      .value("none", gemm::Scales::kNone)
      .value("After", gemm::Scales::kAfter)
      .value("Inside", gemm::Scales::kInside)
      .value("Promoted", gemm::Scales::kPromoted)
      .finalize();
  py::native_enum<Function>(module, "Function", "enum.Enum")
      .value("Identity", Function::kIdentity)
      .value("Relu", Function::kRelu)
      .value("Other", Function::kOther)
      .finalize();
  module.attr("MOST_ARGUMENTS") = kMostArguments;
  module.attr("MOST_RESULTS") = kMostResults;
  py::native_enum<CpuPolicy>(module, "CpuPolicy", "enum.Enum")
      .value("General", CpuPolicy::kGeneral)
      .value("BatchInvariant", CpuPolicy::kBatchInvariant)
      .value("Fastest", CpuPolicy::kFastest)
      .finalize();
}

}  // namespace fewbits::bindings
