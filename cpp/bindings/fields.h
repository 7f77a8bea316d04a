// The one way in which a description crosses from Python. Python builds a named tuple, and the
// binding reads each field by its name. An enum is declared in C++, and bound with py::native_enum.
#pragma once

#include "bindings/bindings.h"

namespace fewbits::bindings {

template <class T>
T field(py::handle description, const char* name) {
  return description.attr(name).cast<T>();
}

}  // namespace fewbits::bindings
