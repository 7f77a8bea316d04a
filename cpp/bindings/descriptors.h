// The bindings of the descriptors share these helpers.
#pragma once

#include <pybind11/native_enum.h>

#include "bindings/bindings.h"
#include "layout/coord.h"
#include "layout/names.h"

namespace fewbits::bindings {

// Binds an enum.Enum with these members. They answer int(), but equal no integer and no member of
// another enum.
template <class Enum, size_t kCount>
void bind_enum(py::module_& module, const char* name, const Named<Enum> (&members)[kCount],
               const char* doc) {
  py::native_enum<Enum> bound(module, name, "enum.Enum", doc);
  for (const Named<Enum>& member : members) bound.value(member.name, member.value);
  bound.finalize();
  const py::object type = module.attr(name);
  type.attr("__int__") = py::cpp_function(
      [](py::handle member) { return member.attr("value").cast<int>(); }, py::is_method(type));
}

// Converts anything with __index__, which must be from `lowest` to `highest`. `name` is for the
// error.
int64_t to_integer(py::handle number, const char* name, int64_t lowest = INT64_MIN,
                   int64_t highest = INT64_MAX);

// Converts a coordinate object or any sequence of integers.
layout::Coord to_coord(py::handle entries, const char* name);

// Returns a MatrixCoord, Tensor3DCoord or Tensor4DCoord, by rank, and a tuple for other ranks.
py::object from_coord(const layout::Coord& coord);

}  // namespace fewbits::bindings
