// Reads a fewbits._ops.call.Call, which holds the tensors and numbers of one product.
#pragma once

#include "bindings/exchange.h"
#include "gemm/call.h"

namespace fewbits::bindings {

// The name of a field that every call reads. Python looks an interned name up much sooner.
class Name {
 public:
  explicit Name(const char* text) : text_(text), interned_(PyUnicode_InternFromString(text)) {}

  const char* text() const { return text_; }

  py::object of(py::handle object) const {
    PyObject* found = PyObject_GetAttr(object.ptr(), interned_);
    if (!found) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(found);
  }

  // Calls the object's method of this name, and says whether it returns True.
  bool holds_for(py::handle object) const {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), interned_);
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result).is(py::handle(Py_True));
  }

 private:
  const char* text_;
  PyObject* interned_;  // It is never freed, since Python may end before static destructors run.
};

// The fields that give a quantization its scales.
struct ScaleNames {
  Name scale, zero_point, global_scale;
};

struct CallNames {
  Name a{"a"}, b{"b"}, c{"c"}, bias{"bias"}, offsets{"offsets"}, seed{"seed"}, out{"out"};
  Name shape{"shape"}, alpha{"alpha"}, beta{"beta"};
  Name inputs{"inputs"}, more_b{"more_b"}, more_biases{"more_biases"};
  ScaleNames input{Name("in_scale"), Name("in_zero_point"), Name("in_global_scale")};
  ScaleNames result{Name("out_scale"), Name("out_zero_point"), Name("out_global_scale")};
};
const CallNames& call_names();

// Borrows the memory of the call's tensors. `d` is the tensor that the kernel writes, or a tuple of
// the results that an expression gives.
gemm::Buffers buffers_of(py::handle call, py::handle d, runtime::Device device);

// Puts another weight of the call, with its bias and any result of its own, in the first's place.
void take_sibling(py::handle call, int index, py::handle d, runtime::Device device,
                  gemm::Buffers& buffers);

// The global scale of the results is read only if `derives_scales` says that the kernel needs it.
gemm::Numbers numbers_of(py::handle call, bool derives_scales, runtime::Device device);

// Reads a field that gives `count` blocks their scales or zero points. A number must lie in
// `range`.
quant::Given given_from(const Name& name, py::handle call, int64_t count,
                        std::pair<double, double> range, const std::string& function,
                        runtime::Device device);

// Returns bytes that are equal for two calls only if one plan serves both. It returns None where
// kernels cannot take the arguments as they are, as when one of them needs a gradient.
//
// With `any_rows`, they leave out the sizes of all but the last axis of A, and of the tensors that
// share those axes. It returns None unless these axes merge into one of several rows.
py::object signature(py::handle product, py::handle call, bool any_rows);

// Does the same for an operator's arguments, which are plain tensors, texts, dtypes, numbers and
// lists of those. It returns a tuple, which is also equal only for equal texts and numbers.
py::object arguments_key(const py::tuple& arguments);

}  // namespace fewbits::bindings
