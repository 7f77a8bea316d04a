#include "bindings/quantizer.h"

#include <cfloat>

#include "bindings/fields.h"
#include "runtime/errors.h"

namespace fewbits::bindings {

Quantizer::Quantizer(py::handle described, const ScaleNames& names)
    : recipe_(&field<const quant::Recipe&>(described.attr("recipe"), "native")),
      names_(&names),
      function_(field<std::string>(described, "function")),
      zero_point_range_(field<std::pair<double, double>>(described, "zero_point_range")) {
  const py::object packing = described.attr("packing"), given = described.attr("given");
  for (py::handle size : packing.attr("codes_shape")) {
    rows_ = code_bytes_;
    code_bytes_ *= size.cast<int64_t>();
  }
  operands_.blocking = field<quant::Blocking>(packing, "blocking");
  operands_.float_zero_points = field<bool>(packing, "float_zero_points");
  operands_.input_type = float_type(outline_of(py::object(described.attr("sample"))), "the input");
  operands_.given_scale.is_present = !given.attr("scale").is_none();
  operands_.given_zero.is_present = !given.attr("zero_point").is_none();
  operands_.given_global.is_present = !given.attr("global_scale").is_none();
}

void Quantizer::set_rows(int64_t rows) {
  const quant::Blocking old = operands_.blocking;
  const auto scaled = [&](int64_t count) { return count / rows_ * rows; };
  // The rows are the middle axis, unless they have been merged into the last.
  const int axis = old.sizes[1] > 1 ? 1 : 2;
  int64_t sizes[3] = {1, old.sizes[1], old.sizes[2]}, block[3] = {1, old.block[1], old.block[2]};
  if (block[axis] == sizes[axis]) block[axis] = scaled(block[axis]);
  sizes[axis] = scaled(sizes[axis]);
  const bool pads_rows = old.row_length < old.elements();
  operands_.blocking =
      quant::make_blocking(sizes, block, pads_rows ? old.row_length : scaled(old.row_length));
  code_bytes_ = scaled(code_bytes_);
  rows_ = rows;
}

Quantizer::Buffers Quantizer::sizes() const {
  const quant::Scaling& scaling = recipe_->scaling;
  const bool has_zero_points = scaling.zero_point != quant::ZeroPoint::kNone;
  return {{nullptr, code_bytes_},
          {nullptr, scaling.is_scaled ? scale_bytes(scaling, operands_.blocking) : 0},
          {nullptr, has_zero_points ? zero_point_bytes(recipe_->element->codec, operands_) : 0}};
}

quant::Operands Quantizer::operands(py::handle call, const gemm::Buffer* x, const Buffers& out,
                                    runtime::Device device) const {
  quant::Operands operands = operands_;
  const quant::Blocking& blocking = operands.blocking;
  const Buffers needed = sizes();
  require(out.values.bytes >= needed.values.bytes && out.scales.bytes >= needed.scales.bytes &&
              out.zero_points.bytes >= needed.zero_points.bytes &&
              (!x || x->bytes == blocking.elements() * bytes_of(operands.input_type)),
          function_, ": the tensors do not have the sizes that were planned");
  operands.input = x ? x->data : nullptr;
  operands.codes = out.values.data;
  operands.zero_points = out.zero_points.data;
  if (recipe_->scaling.is_scaled) place_scales(recipe_->scaling, out.scales.data, operands);
  const auto given = [&](const Name& name, int64_t count, std::pair<double, double> range) {
    return given_from(name, call, count, range, function_, device);
  };
  operands.given_scale = given(names_->scale, blocking.blocks(), {0, FLT_MAX});
  operands.given_zero = given(names_->zero_point, blocking.blocks(), zero_point_range_);
  operands.given_global = given(names_->global_scale, 1, {0, FLT_MAX});
  return operands;
}

std::vector<std::string> Quantizer::sources(bool only_scales) const {
  RecordingStream stream;
  quant::Operands operands = operands_;
  // Kernels are chosen by which buffers there are, so any aligned address will do.
  operands.codes = static_cast<uint8_t*>(stream.scratch(code_bytes_));
  if (only_scales) {
    quant::cuda::store_scales(*recipe_, operands, stream);
  } else {
    quant::cuda::run(quant::Operation::kQuantize, *recipe_, operands, stream);
  }
  return stream.sources;
}

}  // namespace fewbits::bindings
