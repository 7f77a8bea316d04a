// Binds the quantizing of a matrix and its transpose together.
#include "quant/forms.h"

#include <pybind11/native_enum.h>

#include <array>
#include <map>

#include "bindings/quant_call.h"
#include "runtime/floats.h"

namespace fewbits::bindings {
namespace {

using namespace quant;

// It serves stacks of one shape. A matrix is a stack of one.
class FormsQuantizer {
 public:
  // Each of `described` is None, or a Form of python/fewbits/_quant/forms.py.
  FormsQuantizer(int32_t matrices, int32_t rows, int32_t columns, int32_t padded_rows,
                 std::array<py::object, 2> described)
      : described_(std::move(described)) {
    require(rows > 0 && columns > 0 && std::max(rows, columns) <= INT32_MAX - kFormTile,
            "the sides of a matrix must be positive, and under 2^31");
    require(padded_rows >= rows && padded_rows <= round_up(rows, kFormTile),
            "the padding must end within the last tile");
    require(matrices > 0, "a stack must have a matrix");
    forms_.matrices = matrices, forms_.rows = rows, forms_.columns = columns,
    forms_.padded_rows = padded_rows;
    for (int side = 0; side < 2; ++side) {
      if (!described_[side].is_none()) describe(side);
    }
  }

  // Each pair has an entry for each form. `largest`, a seed or a tally is a tensor, or None.
  void run(py::handle x, py::handle largest, std::array<py::handle, 2> buffers,
           std::array<py::handle, 2> seeds, std::array<py::handle, 2> tallies,
           Recording recording) {
    const runtime::Tensor input = borrow(x);
    Forms forms = forms_;
    forms.input_type = float_type(input, "x");
    const int size = bytes_of(forms.input_type);
    require<TypeError>(size < 8, "x cannot be float64");
    const int64_t elements = int64_t{forms.matrices} * forms.rows * forms.columns;
    forms.input = input.buffer("x", input.device, elements * size, 16);
    if (!largest.is_none()) {
      const runtime::Tensor given = borrow(largest);
      require<TypeError>(float_type(given, "largest") == forms.input_type,
                         "largest must have the dtype of x");
      require(!forms.of[0].rotation.length && !forms.of[1].rotation.length,
              "largest cannot serve a rotated form");
      require(forms.matrices == 1, "largest cannot serve a stack");
      forms.largest = given.buffer("largest", input.device, size, size);
    }
    // These decide which kernels run.
    int variant = 2 * int(forms.input_type) + (forms.largest != nullptr);
    for (int side = 0; side < 2; ++side) {
      if (!recipes_[side]) continue;
      Form& form = forms.of[side];
      QuantCall call(*recipes_[side], form.operands.blocking, input.device);
      if (form.is_widened) {
        use_widened(buffers[side], *recipes_[side], call, form);
      } else {
        call.use_packed(buffers[side], /*is_fresh=*/true, /*is_written=*/true);
      }
      require(reinterpret_cast<uintptr_t>(call.operands.codes) % 16 == 0, "codes is not aligned");
      if (recipes_[side]->element->codec.rounding == Rounding::kStochastic) {
        call.operands.stored_seed =
            reinterpret_cast<uint64_t*>(call.bytes(borrow(seeds[side]), "seed", 8, 8));
      }
      if (!tallies[side].is_none()) {
        form.tally = reinterpret_cast<double*>(
            call.bytes(borrow(tallies[side]), "tally", 8 * kTallyLength, 8));
      }
      form.operands = call.operands;
      variant = 2 * variant + (form.tally != nullptr);
    }
    if (recording) return cuda::quantize_forms(recipes_, forms, **recording);
    require(input.device.is_cuda(), "x must be on a GPU");
    TorchStream stream(input.device, &kernels_[{input.device.cuda_index, variant}]);
    cuda::quantize_forms(recipes_, forms, stream);
  }

 private:
  static void use_widened(py::handle buffers, const Recipe& recipe, QuantCall& call, Form& form) {
    const auto buffer = [&](const char* name, int64_t bytes) {
      return call.bytes(outline_of(field<py::object>(buffers, name)), name, bytes, 4);
    };
    call.operands.codes = buffer("codes", 2 * form.operands.blocking.elements());
    if (form.block == FormBlock::kTensor || recipe.scaling.has_global) {
      form.wide_scale = reinterpret_cast<float*>(buffer("scales", 4));
    }
  }

  void describe(int side) {
    const py::handle given = described_[side];
    Form& form = forms_.of[side];
    recipes_[side] = &field<const Recipe&>(given, "recipe");
    form.operands.blocking = field<Blocking>(given, "blocking");
    form.block = field<FormBlock>(given, "block");
    form.run = field<int32_t>(given, "run");
    form.rotation = field<Rotation>(given, "rotation");
    form.is_widened = field<bool>(given, "is_widened");
    require(!form.is_widened || (forms_.matrices == 1 && form.block != FormBlock::kLine),
            "a widened form has one scale at most");
    const auto [lowest, highest] = field<std::pair<float, float>>(given, "unclipped");
    form.unclipped = {lowest, highest};
    require(form.run >= kFormSpan && kFormTile % form.run == 0, "a run must divide a tile");
    const int64_t lines = side ? forms_.columns : forms_.rows;
    const int64_t length = side ? forms_.padded_rows : forms_.columns;
    require(length % kFormSpan == 0 && forms_.columns % kFormSpan == 0,
            "a line must be a multiple of ", kFormSpan, " long");
    const int64_t runs = ceil_div<int64_t>(length, form.run);
    const int64_t blocks[] = {lines * runs, ceil_div<int64_t>(lines, form.run) * runs, lines, 1};
    const Blocking& blocking = form.operands.blocking;
    require(blocking.elements() == forms_.matrices * lines * length &&
                blocking.blocks() == forms_.matrices * blocks[int(form.block)],
            "the blocking is not that of the form");
    require(forms_.matrices == 1 || form.block != FormBlock::kTensor ||
                !recipes_[side]->scaling.has_global,
            "a stack cannot have both a scale for each matrix and a global one");
  }

  std::array<py::object, 2> described_;
  const Recipe* recipes_[2] = {};
  Forms forms_{};
  std::map<std::pair<int, int>, std::vector<runtime::Kernel>> kernels_;
};

}  // namespace

void bind_forms(py::module_& module) {
  module.attr("FORM_SPAN") = kFormSpan;
  module.attr("FORM_TILE") = kFormTile;
  py::native_enum<FormBlock>(module, "FormBlock", "enum.Enum")
      .value("run", FormBlock::kRun)
      .value("square", FormBlock::kSquare)
      .value("line", FormBlock::kLine)
      .value("tensor", FormBlock::kTensor)
      .finalize();
  py::class_<FormsQuantizer>(module, "FormsQuantizer")
      .def(py::init<int32_t, int32_t, int32_t, int32_t, std::array<py::object, 2>>(), "matrices"_a,
           "rows"_a, "columns"_a, "padded_rows"_a, "described"_a)
      .def("run", &FormsQuantizer::run, "x"_a, "largest"_a, "buffers"_a, "seeds"_a, "tallies"_a,
           "recording"_a, py::call_guard<runtime::DefaultFloats>());
}

}  // namespace fewbits::bindings
