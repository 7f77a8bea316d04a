#include "bindings/exchange.h"

#include "runtime/errors.h"

namespace fewbits::bindings {
namespace {

// It is held for good, since Python may be gone by the time static destructors run.
py::handle torch_attribute(const char* module, const char* name) {
  return py::object(py::module_::import(module).attr(name)).release();
}

struct Torch {
  py::handle tensor = torch_attribute("torch", "Tensor");
  py::handle parameter = torch_attribute("torch.nn", "Parameter");
  py::handle is_grad_enabled = torch_attribute("torch", "is_grad_enabled");
  py::handle empty = torch_attribute("torch", "empty");
  py::handle uint8 = torch_attribute("torch", "uint8");
  std::pair<py::handle, dlpack::Float8Code> float8_codes[5] = {
      {torch_attribute("torch", "float8_e4m3fn"), dlpack::kE4m3fn},
      {torch_attribute("torch", "float8_e4m3fnuz"), dlpack::kE4m3fnuz},
      {torch_attribute("torch", "float8_e5m2"), dlpack::kE5m2},
      {torch_attribute("torch", "float8_e5m2fnuz"), dlpack::kE5m2fnuz},
      {torch_attribute("torch", "float8_e8m0fnu"), dlpack::kE8m0fnu}};
  py::handle dtype_name = py::str("dtype").release();
  py::handle get_num_threads = torch_attribute("torch", "get_num_threads");
  py::handle to_dlpack = torch_attribute("torch.utils.dlpack", "to_dlpack");
  py::handle storage = py::object(tensor.attr("untyped_storage")).release();
  py::handle storage_offset = py::object(tensor.attr("storage_offset")).release();
  py::handle storage_bytes =
      py::object(torch_attribute("torch", "UntypedStorage").attr("nbytes")).release();
  py::handle raw_stream = cuda_function("_cuda_getCurrentRawStream");
  py::handle current_device = cuda_function("_cuda_getDevice");
  py::handle raw_allocate = cuda_function("_cuda_cudaCachingAllocator_raw_alloc");
  py::handle raw_free = cuda_function("_cuda_cudaCachingAllocator_raw_delete");
  const dlpack::ExchangeApi* exchange = find_exchange(tensor);  // It is null before torch 2.10.

  // Returns None in a build without CUDA.
  static py::handle cuda_function(const char* name) {
    return py::getattr(py::module_::import("torch._C"), name, py::none()).release();
  }

  static const dlpack::ExchangeApi* find_exchange(py::handle type) {
    const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
    const auto* api = capsule.cast<py::capsule>().get_pointer<dlpack::ExchangeApi>();
    return api->major_version == 1 && api->borrow ? api : nullptr;
  }
};

const Torch& torch() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> storage;
  return storage.call_once_and_store_result([] { return Torch{}; }).get_stored();
}

void* current_stream(int index) {
  // After a fork this gives a clearer error than torch's streams would.
  runtime::driver();
  if (!torch().exchange) {
    return reinterpret_cast<void*>(torch().raw_stream(index).cast<uintptr_t>());
  }
  void* stream;
  if (torch().exchange->current_stream(dlpack::kCuda, index, &stream)) {
    throw py::error_already_set();
  }
  return stream;
}

bool is_torch_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch().tensor.ptr()));
}

runtime::Tensor from_capsule(const py::object& capsule) {
  const void* exported = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
  if (!exported) throw py::error_already_set();
  return runtime::Tensor(*static_cast<const dlpack::Tensor*>(exported));
}

// Torch 2.9 exports no float8 tensor, so one crosses as bytes and is given its type on this side.
runtime::Tensor exported_by_torch(py::handle object) {
  const py::object dtype = object.attr(torch().dtype_name);
  for (const auto& [float8, code] : torch().float8_codes) {
    if (!dtype.is(float8)) continue;
    runtime::Tensor tensor = from_capsule(torch().to_dlpack(object.attr("view")(torch().uint8)));
    tensor.type.code = code;
    return tensor;
  }
  return from_capsule(torch().to_dlpack(object));
}

runtime::Tensor exchanged(py::handle object, bool is_torch) {
  if (is_torch && torch().exchange) {
    dlpack::Tensor borrowed;
    if (torch().exchange->borrow(object.ptr(), &borrowed)) throw py::error_already_set();
    return runtime::Tensor(borrowed);
  }
  if (is_torch) return exported_by_torch(object);
  require<TypeError>(py::hasattr(object, "__dlpack__"), "expected a tensor, got ",
                     Py_TYPE(object.ptr())->tp_name);
  return from_capsule(object.attr("__dlpack__")());
}

// Says whether the tensor is a view of no memory at all. Torch gives such a view the address of its
// offset from null, as it does to a slice of a fake tensor, of a zero tensor or of a freed one.
bool has_null_storage(py::handle object, const runtime::Tensor& tensor) {
  // No offset reaches this far, so most tensors are spared the call to Python.
  constexpr uintptr_t kLargestOffset = uintptr_t{1} << 44;
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  return address < kLargestOffset &&
         address == torch().storage_offset(object).cast<uintptr_t>() * tensor.element_bytes();
}

// A tensor keeps its shape when its storage is shrunk under it.
void require_storage(py::handle object, const runtime::Tensor& tensor, const char* name) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 0) return;
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  const int64_t first = torch().storage_offset(object).cast<int64_t>();
  const int64_t needed = (first + last + 1) * tensor.element_bytes();
  const int64_t held = torch().storage_bytes(torch().storage(object)).cast<int64_t>();
  require(held >= needed, name, " needs ", needed, " bytes of its storage, which holds ", held,
          ": it was freed or resized");
}

}  // namespace

runtime::Tensor outline_of(py::handle object, const char* name) {
  const bool is_torch = is_torch_tensor(object);
  runtime::Tensor tensor = exchanged(object, is_torch);
  require(
      tensor.elements() == 0 || (tensor.data && !(is_torch && has_null_storage(object, tensor))),
      name, " has no memory behind it: it is fake, or its storage was freed or resized");
  return tensor;
}

runtime::Tensor borrow(py::handle object, const char* name) {
  runtime::Tensor tensor = outline_of(object, name);
  require(tensor.device.is_cuda() || tensor.device_type == dlpack::kCpu ||
              tensor.device_type == dlpack::kPinnedCpu,
          "native kernels take CPU and CUDA tensors, not DLPack device type ", tensor.device_type);
  // A GPU's launches are short enough to feel the three calls that this makes.
  if (!tensor.device.is_cuda() && is_torch_tensor(object)) require_storage(object, tensor, name);
  return tensor;
}

numeric::FloatType float_type(const runtime::Tensor& tensor, const char* name) {
  using numeric::FloatType;
  if (tensor.type == runtime::kFloat32) return FloatType::kFloat32;
  if (tensor.type == runtime::kFloat16) return FloatType::kFloat16;
  if (tensor.type == runtime::kBfloat16) return FloatType::kBfloat16;
  require<TypeError>(tensor.type == runtime::kFloat64, name, " must be a float tensor");
  return FloatType::kFloat64;
}

bool is_plain_tensor(py::handle object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(torch().tensor) || type.is(torch().parameter);
}

bool is_grad_enabled() { return torch().is_grad_enabled().cast<bool>(); }

int torch_threads() { return torch().get_num_threads().cast<int>(); }

runtime::CompileCache<py::object>& kernel_cache() {
  static auto* cache = new runtime::CompileCache<py::object>;
  return *cache;
}

runtime::Gpu current_gpu(int index) { return runtime::gpu_of_stream(index, current_stream(index)); }

TorchStream::TorchStream(runtime::Device device, std::vector<runtime::Kernel>* known,
                         py::handle cache)
    : index_(device.cuda_index),
      handle_(current_stream(index_)),
      gpu_(runtime::gpu_of_stream(index_, handle_)),
      guard_(gpu_),
      known_(known),
      cache_(cache) {}

// Torch's allocator reuses memory in stream order, so it may be freed once the work is queued.
TorchStream::~TorchStream() {
  for (const py::object& address : addresses_to_free_) {
    PyObject* result = PyObject_CallOneArg(torch().raw_free.ptr(), address.ptr());
    if (!result) PyErr_WriteUnraisable(address.ptr());
    Py_XDECREF(result);
  }
}

runtime::Kernel TorchStream::load(const std::string& source) const {
  const std::string key = std::to_string(index_) + ' ' + source;
  const py::object* cached = cache_.is_none() ? kernel_cache().at(key) : nullptr;
  if (cached) return cached->cast<runtime::Kernel>();
  const py::object kernel =
      py::module_::import("fewbits._runtime.compiler").attr("load_kernel")(source, index_, cache_);
  if (cache_.is_none()) kernel_cache().insert(key, kernel);
  return kernel.cast<runtime::Kernel>();
}

void TorchStream::launch(const std::string& source, const runtime::LaunchShape& shape,
                         void** arguments) {
  const size_t index = launches_++;
  const runtime::Kernel kernel = known_ && index < known_->size() ? (*known_)[index] : load(source);
  // Loading lets other threads run, and one of them may have added the kernel by now.
  if (known_ && index == known_->size()) known_->push_back(kernel);
  kernel.launch(shape, handle_, arguments);
}

void* TorchStream::scratch(int64_t bytes) {
  // Asking the allocator is far quicker than making a tensor, but serves only the current device.
  if (torch().current_device().cast<int>() == index_) {
    addresses_to_free_.push_back(torch().raw_allocate(bytes, reinterpret_cast<uintptr_t>(handle_)));
    return reinterpret_cast<void*>(addresses_to_free_.back().cast<uintptr_t>());
  }
  tensors_.push_back(torch().empty(bytes, "dtype"_a = torch().uint8, "device"_a = index_));
  return borrow(tensors_.back()).data;
}

void TorchStream::zero(void* data, int64_t bytes) {
  runtime::check_cuda(runtime::driver().cuMemsetD8Async(data, 0, bytes, handle_),
                      "clearing memory");
}

}  // namespace fewbits::bindings
