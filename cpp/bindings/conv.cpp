// This file binds the convolution descriptors. fewbits/conv/ adds their constructors and value
// semantics.
#include "bindings/descriptors.h"
#include "bindings/exchange.h"
#include "bindings/fields.h"
#include "conv/problem_host.h"
#include "conv/rearrange.h"
#include "conv/transpose.h"
#include "gemm/swizzle_host.h"

namespace fewbits::bindings {
namespace {

using namespace conv;
using gemm::GemmCoord;
using Problem = Conv2dProblemSize;

void bind_enums(py::module_& module) {
  bind_enum<Operator>(module, "Operator", kOperatorNames, R"(What a convolution computes.

`fprop` gives the output, `dgrad` the gradient of the input, and `wgrad` that of the filter.

Example:
    >>> fb.conv.Operator["dgrad"]
    Operator.dgrad
)");
  bind_enum<Mode>(
      module, "Mode",
      {{"cross_correlation", Mode::kCrossCorrelation}, {"convolution", Mode::kConvolution}},
      R"(Whether the filter is mirrored.

`cross_correlation` is what torch's conv2d computes, and `convolution` mirrors the filter.

Example:
    >>> fb.conv.Conv2dProblemSize((1, 8, 8, 4), (16, 3, 3, 4)).mode
    Mode.cross_correlation
)");
  bind_enum<IteratorAlgorithm>(module, "IteratorAlgorithm",
                               {{"analytic", IteratorAlgorithm::kAnalytic},
                                {"optimized", IteratorAlgorithm::kOptimized},
                                {"fixed_channels", IteratorAlgorithm::kFixedChannels},
                                {"few_channels", IteratorAlgorithm::kFewChannels}},
                               R"(A hint at how a kernel should walk its input.

Example:
    >>> fb.conv.IteratorAlgorithm["few_channels"]
    IteratorAlgorithm.few_channels
)");
  bind_enum<StrideSupport>(module, "StrideSupport",
                           {{"strided", StrideSupport::kStrided}, {"unity", StrideSupport::kUnity}},
                           R"(Whether a kernel takes any stride, or only (1, 1).

Example:
    >>> list(fb.conv.StrideSupport)
    [StrideSupport.strided, StrideSupport.unity]
)");
  bind_enum<SplitKMode>(module, "SplitKMode",
                        {{"NoSplit", SplitKMode::kNoSplit},
                         {"Serial", SplitKMode::kSerial},
                         {"Parallel", SplitKMode::kParallel}},
                        R"(How the slices of a split-K sum are added up.

`Serial` slices add to the result in turn, and a second kernel adds up `Parallel` ones.

Example:
    >>> fb.conv.SplitKMode["Parallel"]
    SplitKMode.Parallel
)");
}

void set_field(Problem& problem, const Field& field, py::handle value) {
  const std::string name = concat("Conv2dProblemSize: ", field.name);
  problem.*field.member = to_integer(value, name.c_str(), field.least, INT32_MAX);
}

void bind_problem(py::module_& module) {
  py::class_<Problem> bound(module, "ProblemSize");
  bound
      .def(py::init([](py::handle fields) {
             Problem problem;
             problem.mode = field<Mode>(fields, "mode");
             for (const Field& each : kFields) {
               set_field(problem, each, field<py::object>(fields, each.name));
             }
             validate(problem);
             return problem;
           }),
           "fields"_a)
      .def_readwrite("mode", &Problem::mode)
      .def_property_readonly(
          "P", [](const Problem& self) { return self.P(); }, "The output's height.")
      .def_property_readonly(
          "Q", [](const Problem& self) { return self.Q(); }, "The output's width.");
  for (const Field& field : kFields) {
    bound.def_property(
        field.name, [&field](const Problem& self) { return self.*field.member; },
        [&field](Problem& self, py::handle value) {
          Problem changed = self;
          set_field(changed, field, value);
          validate(changed);
          self = changed;
        });
  }
  for (const auto& [name, tensor] : {std::pair{"activation_extent", Tensor::kActivation},
                                     {"filter_extent", Tensor::kFilter},
                                     {"output_extent", Tensor::kOutput}}) {
    bound.def(
        name, [which = tensor](const Problem& self) { return from_coord(extent_of(self, which)); },
        "Returns that tensor's extent as a Tensor4DCoord, with the channels last.");
  }
}

void bind_implicit_gemm(py::module_& module) {
  module.def(
      "implicit_gemm_problem_size",
      [](Operator op, const Problem& problem) { return implicit_gemm_problem_size(op, problem); },
      "operator"_a, "problem"_a);
  module.def(
      "operand_extents",
      [](Operator op, const Problem& problem) {
        const auto extent = [&](Tensor tensor) { return from_coord(extent_of(problem, tensor)); };
        const Operands operands = operands_of(op);
        return py::make_tuple(extent(operands.a), extent(operands.b), extent(operands.c));
      },
      "operator"_a, "problem"_a);
}

void bind_swizzles(py::module_& module) {
  using gemm::Swizzle;
  py::reinterpret_borrow<py::class_<Swizzle>>(py::type::of<Swizzle>())
      .def(
          "get_tiled_shape",
          [](Swizzle swizzle, Operator op, const Problem& problem, GemmCoord tile, int64_t slices) {
            require<TypeError>(swizzle.kind == gemm::SwizzleKind::kIdentity,
                               "get_tiled_shape: ", name_of(swizzle),
                               " takes no convolution; an IdentitySwizzle does");
            return checked_tiled_shape(implicit_gemm_problem_size(op, problem), tile, slices);
          },
          "conv_operator"_a, "problem_size"_a, "tile_size"_a, "split_k_slices"_a,
          "Returns the same for the implicit GEMM of a convolution's operator and problem.");
  module.def("strided_dgrad_tiled_shape", &strided_dgrad_tiled_shape, "conv_operator"_a,
             "problem_size"_a, "tile_size"_a, "split_k_slices"_a);
}

}  // namespace

void bind_conv(py::module_& module) {
  py::module_ bound = module.def_submodule("conv");
  bind_enums(bound);
  bind_problem(bound);
  bind_implicit_gemm(bound);
  bind_swizzles(bound);
  bound.def("convert_layout", &convert_layout, "dest"_a, "src"_a);
  bound.def("reorder_filters", &reorder_filters, "dest"_a, "src"_a, "operator"_a);
  bound.def(
      "transpose_into",
      [](py::handle dest, py::handle source) {
        const runtime::Tensor to = borrow(dest), from = borrow(source);
        const int threads = torch_threads();
        const py::gil_scoped_release released;
        return transpose_into(to, from, threads);
      },
      "dest"_a, "source"_a);
}

}  // namespace fewbits::bindings
