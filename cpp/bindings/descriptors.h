// What the bindings of descriptors share.
#pragma once

#include <pybind11/native_enum.h>

#include "bindings/bindings.h"
#include "layout/coord.h"

namespace fewbits::bindings {

// An enum.Enum whose members count from 0. They answer int(), but equal no integer and no member of
// another enum.
template <class Enum, size_t kCount>
void bind_enum(py::module_& module, const char* name, const char* const (&members)[kCount],
               const char* doc) {
  py::native_enum<Enum> bound(module, name, "enum.Enum", doc);
  for (size_t value = 0; value < kCount; ++value) bound.value(members[value], Enum(value));
  bound.finalize();
  const py::object type = module.attr(name);
  type.attr("__int__") = py::cpp_function(
      [](py::handle member) { return member.attr("value").cast<int>(); }, py::is_method(type));
}

// Anything with __index__, from `lowest` to `highest`. `name` is for the error.
int64_t to_integer(py::handle number, const char* name, int64_t lowest = INT64_MIN,
                   int64_t highest = INT64_MAX);

// From a coordinate object or any sequence of integers.
layout::Coord to_coord(py::handle entries, const char* name);

// A MatrixCoord, Tensor3DCoord or Tensor4DCoord, by rank; a tuple for other ranks.
py::object from_coord(const layout::Coord& coord);

}  // namespace fewbits::bindings
