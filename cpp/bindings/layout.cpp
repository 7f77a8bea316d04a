// fewbits/_layout/ adds value semantics to these classes, and derives the named ones from them.
#include "bindings/descriptors.h"
#include "bindings/exchange.h"
#include "layout/element.h"
#include "layout/names.h"
#include "layout/view.h"

namespace fewbits::bindings {
namespace {

using namespace layout;

template <int kRank>
struct RankedCoord : Coord {};

py::tuple as_tuple(const Coord& coord) { return py::cast(std::vector(coord.begin(), coord.end())); }

void bind_enums(py::module_& module) {
  bind_enum<Dtype>(module, "dtype", kDtypeNames, R"(The element type of a tensor ref.

In a name, `b` is a bit, `u` is unsigned, `s` is signed, `f` is a float, and a leading `c` is
complex. Types of under 8 bits are packed into bytes.

Example:
    >>> fb.dtype.s4.bits, fb.dtype.cf16.bits
    (4, 32)
)");
  bind_enum<Layout>(module, "layout", kLayoutNames, R"(How a matrix or a tensor lies in memory.

Call a member with its strides, or call its `packed` with an extent, to get a layout with strides.

Example:
    >>> fb.layout.TensorNCHW.packed((2, 4, 4, 3)).offset((0, 0, 0, 1))
    16
)");
  bind_enum<ComplexTransform>(
      module, "complex_transform",
      {{"none", ComplexTransform::kNone}, {"conj", ComplexTransform::kConj}},
      R"(Whether an operand is used as it is, or conjugated.

Example:
    >>> list(fb.complex_transform)
    [complex_transform.none, complex_transform.conj]
)");
}

void bind_coords(py::module_& module) {
  py::class_<Coord>(module, "Coord")
      .def(
          "at",
          [](const Coord& coord, py::handle dim) { return coord.at(to_integer(dim, "at: dim")); },
          "dim"_a, "Returns the entry of axis `dim`.")
      .def("__len__", &Coord::rank)
      .def("__iter__", [](const Coord& coord) { return py::iter(as_tuple(coord)); });

  using Number = py::handle;
  py::class_<RankedCoord<2>, Coord>(module, "MatrixCoord", R"(A position in a matrix, or its extent.

Args:
    row: the row, or the number of rows.
    column: the column, or the number of columns.

Example:
    >>> fb.MatrixCoord(3, 5).column()
    5
)")
      .def(py::init([](Number row, Number column) {
             return RankedCoord<2>{to_coord(py::make_tuple(row, column), "MatrixCoord")};
           }),
           "row"_a, "column"_a)
      .def("row", [](const RankedCoord<2>& coord) { return coord[0]; })
      .def("column", [](const RankedCoord<2>& coord) { return coord[1]; });
  py::class_<RankedCoord<3>, Coord>(module, "Tensor3DCoord", R"(The strides of a 4-D layout.

Args:
    s0, s1, s2: the strides in elements, from the innermost to the outermost.

Example:
    >>> fb.TensorNHWC.packed((2, 4, 5, 3)).stride()
    Tensor3DCoord(3, 15, 60)
)")
      .def(py::init([](Number s0, Number s1, Number s2) {
             return RankedCoord<3>{to_coord(py::make_tuple(s0, s1, s2), "Tensor3DCoord")};
           }),
           "s0"_a, "s1"_a, "s2"_a);
  py::class_<RankedCoord<4>, Coord>(module, "Tensor4DCoord",
                                    R"(A position in a 4-D tensor, or its extent.

Args:
    n, h, w, c: the image, the row, the column and the channel, or the number of each.

Example:
    >>> fb.Tensor4DCoord(2, 4, 5, 3).size()
    120
)")
      .def(py::init([](Number n, Number h, Number w, Number c) {
             return RankedCoord<4>{to_coord(py::make_tuple(n, h, w, c), "Tensor4DCoord")};
           }),
           "n"_a, "h"_a, "w"_a, "c"_a)
      .def("size", &Coord::product, "Returns the product of the four entries.");
}

void bind_strided_layout(py::module_& module) {
  py::class_<StridedLayout>(module, "StridedLayout")
      .def(py::init([](Layout kind, py::handle strides) {
             return StridedLayout(kind, to_coord(strides, "stride"));
           }),
           "kind"_a, "strides"_a)
      .def_static(
          "packed_strides",
          [](Layout kind, py::handle extent) {
            return as_tuple(
                StridedLayout::packed(kind, to_coord(extent, "packed: extent")).strides());
          },
          "kind"_a, "extent"_a)
      .def_property_readonly("kind", &StridedLayout::kind, "The member of fewbits.layout.")
      .def(
          "stride",
          [](const StridedLayout& self) {
            return is_matrix(self.kind()) ? py::cast(self.strides()[0])
                                          : from_coord(self.strides());
          },
          "Returns a matrix's leading dimension, or a tensor's strides from the innermost out.")
      .def(
          "offset",
          [](const StridedLayout& self, py::handle coord) {
            return self.offset(to_coord(coord, "offset: coord"));
          },
          "coord"_a, "Returns how many elements after the first one the element at `coord` lies.")
      .def(
          "capacity",
          [](const StridedLayout& self, py::handle extent) {
            return self.capacity(to_coord(extent, "capacity: extent"));
          },
          "extent"_a, "Returns how many elements to allocate for a tensor of that `extent`.");
}

void bind_elements(py::module_& module) {
  py::module_ element = module.def_submodule("element");
  element.def("bits_of", [](Dtype type) { return bits_of(type); }, "type"_a);
  element.def("part_of", [](Dtype type) { return part_of(type); }, "type"_a);
  element.def("is_integer", [](Dtype type) { return is_integer(type); }, "type"_a);
  element.def("is_signed", [](Dtype type) { return is_signed(type); }, "type"_a);
  element.def(
      "decode", [](Dtype type, uint64_t bits) { return decode(part_of(type), bits); }, "type"_a,
      "bits"_a);
  element.def(
      "encode",
      [](Dtype type, double value, bool ties_away) {
        return encode(part_of(type), value, Excess::kWrap, ties_away ? Ties::kAway : Ties::kEven);
      },
      "type"_a, "value"_a, "ties_away"_a);
}

// The view is made afresh for each call, since a tensor's memory can move.
void bind_view(py::module_& module) {
  module.def(
      "bytes_reached",
      [](Dtype type, const StridedLayout& layout, py::handle extent) {
        return bytes_reached(type, layout, to_coord(extent, "extent"));
      },
      "type"_a, "layout"_a, "extent"_a);
  py::class_<TensorView>(module, "HostView")
      .def(py::init(
               [](py::handle memory, Dtype type, const StridedLayout& layout, py::handle extent) {
                 const runtime::Tensor tensor = borrow(memory);
                 const int64_t bytes = tensor.elements() * tensor.element_bytes();
                 auto* data = static_cast<uint8_t*>(tensor.buffer("memory", {}, bytes));
                 return TensorView({data, bytes, type, layout}, to_coord(extent, "extent"));
               }),
           "memory"_a, "type"_a, "layout"_a, "extent"_a, py::keep_alive<1, 2>());
}

}  // namespace

int64_t to_integer(py::handle number, const char* name, int64_t lowest, int64_t highest) {
  require<TypeError>(PyIndex_Check(number.ptr()), name, ": expected an integer, got ",
                     Py_TYPE(number.ptr())->tp_name);
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (PyErr_Occurred()) throw py::error_already_set();
  require(!overflow, name, ": the integer does not fit in 64 bits");
  require(value >= lowest && value <= highest, name, " is ", value, "; it must be from ", lowest,
          " to ", highest);
  return value;
}

Coord to_coord(py::handle entries, const char* name) {
  require<TypeError>(py::isinstance<py::iterable>(entries), name,
                     ": expected a coordinate or a tuple of integers, got ",
                     Py_TYPE(entries.ptr())->tp_name);
  Coord coord;
  for (py::handle entry : entries) coord.push_back(to_integer(entry, name));
  return coord;
}

py::object from_coord(const Coord& coord) {
  if (coord.rank() == 2) return py::cast(RankedCoord<2>{coord});
  if (coord.rank() == 3) return py::cast(RankedCoord<3>{coord});
  if (coord.rank() == 4) return py::cast(RankedCoord<4>{coord});
  return as_tuple(coord);
}

void bind_layout(py::module_& module) {
  bind_enums(module);
  bind_coords(module);
  bind_strided_layout(module);
  bind_elements(module);
  bind_view(module);
}

}  // namespace fewbits::bindings
