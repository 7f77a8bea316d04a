#include <optional>

#include "bindings/exchange.h"
#include "runtime/cpu.h"
#include "runtime/errors.h"
#include "runtime/floats.h"
#include "runtime/pages.h"

namespace fewbits::bindings {
namespace {

using Cache = runtime::CompileCache<py::object>;

// Lets the garbage collector see the stored values, so that cycles through a cache are freed.
void expose_values_to_collector(PyHeapTypeObject* heap_type) {
  PyTypeObject& type = heap_type->ht_type;
  type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!py::detail::is_holder_constructed(self)) return 0;
    for (const auto& entry : py::handle(self).cast<Cache&>()) Py_VISIT(entry.second.ptr());
    return 0;
  };
  type.tp_clear = [](PyObject* self) {
    if (py::detail::is_holder_constructed(self)) py::handle(self).cast<Cache&>().clear();
    return 0;
  };
}

void bind_compile_cache(py::module_& module) {
  py::class_<Cache>(module, "CompileCache", py::custom_type_setup(expose_values_to_collector),
                    R"(A map in memory from a string to any object. It never evicts.

Example:
    >>> cache = fb.CompileCache()
    >>> cache.insert("key", "first"), cache.insert("key", "second")
    (True, False)
    >>> cache.at("key"), cache.at("other")
    ('first', None)
)")
      .def(py::init<>())
      .def(
          "at",
          [](const Cache& cache, const std::string& key) {
            const py::object* found = cache.at(key);
            return found ? *found : py::none();
          },
          "key"_a, "Returns the object stored under the string `key`, or None.")
      .def(
          "insert",
          [](Cache& cache, const std::string& key, py::object value) {
            require(!value.is_none(), "insert: value is None, which at() returns for a miss");
            return cache.insert(key, std::move(value));
          },
          "key"_a, "value"_a,
          "Stores `value` unless `key` has one already, and returns whether it did.")
      .def("size", &Cache::size, "Returns the number of entries.")
      .def("clear", &Cache::clear, "Removes every entry.");
}

void bind_default_floats(py::module_& module) {
  struct Scope {
    std::optional<runtime::DefaultFloats> floats;
  };
  py::class_<Scope>(module, "DefaultFloats", "In its `with` block, subnormals are not flushed.")
      .def(py::init<>())
      .def("__enter__", [](Scope& scope) { scope.floats.emplace(); })
      .def("__exit__",
           [](Scope& scope, py::handle, py::handle, py::handle) { scope.floats.reset(); });
}

}  // namespace

void bind_runtime(py::module_& module) {
  bind_compile_cache(module);
  py::module_ runtime = module.def_submodule("runtime");
  bind_default_floats(runtime);
  runtime.def("kernel_cache", &kernel_cache, py::return_value_policy::reference);

  py::class_<runtime::Kernel>(runtime, "Kernel")
      .def(py::init<const std::string&, const std::string&, int>(), "image"_a, "name"_a,
           "device_index"_a);
  py::class_<runtime::Gpu>(runtime, "Gpu")
      .def_readonly("capability", &runtime::Gpu::capability)
      .def_readonly("multiprocessors", &runtime::Gpu::multiprocessors)
      .def_readonly("shared_bytes", &runtime::Gpu::shared_bytes)
      .def_readonly("largest_cluster", &runtime::Gpu::largest_cluster);
  runtime.def("gpu", &runtime::gpu, "index"_a, py::return_value_policy::reference);
  runtime.def("current_gpu", &current_gpu, "index"_a);
  py::class_<runtime::Stream>(runtime, "Stream");
  py::class_<RecordingStream, runtime::Stream>(runtime, "RecordingStream")
      .def(py::init<>())
      .def_readonly("sources", &RecordingStream::sources);

  runtime.def(
      "prefer_huge_pages",
      [](py::handle object) {
        const runtime::Tensor tensor = borrow(object);
        const int64_t bytes = tensor.elements() * tensor.element_bytes();
        runtime::prefer_huge_pages(tensor.buffer("the tensor", {}, bytes), bytes);
      },
      "tensor"_a);
  runtime.def("active_isa", [] { return runtime::isa_name(runtime::active_isa()); });
  runtime.def("force_isa", &runtime::force_isa, "name"_a);
  runtime.def("supported_isas", [] {
    std::vector<std::string> names;
    for (runtime::Isa isa : runtime::supported_isas()) names.push_back(runtime::isa_name(isa));
    return names;
  });
}

}  // namespace fewbits::bindings
