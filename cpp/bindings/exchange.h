// How torch's tensors, streams and memory reach code that does not link torch. All of it needs the
// GIL.
#pragma once

#include <optional>
#include <vector>

#include "bindings/bindings.h"
#include "numeric/storage.h"
#include "runtime/compile_cache.h"
#include "runtime/stream.h"
#include "runtime/tensor.h"

namespace fewbits::bindings {

// Takes anything that speaks DLPack, and refuses a tensor that has no memory behind it. The caller
// keeps `object` alive.
runtime::Tensor borrow(py::handle object, const char* name = "a tensor");

// Returns a tensor for its type, device and shape alone. It may be on any device.
runtime::Tensor outline_of(py::handle object, const char* name = "a tensor");

numeric::FloatType float_type(const runtime::Tensor& tensor, const char* name);

// Says whether it is a torch.Tensor or a Parameter, and of no subclass.
bool is_plain_tensor(py::handle object);

bool is_grad_enabled();
int torch_threads();

// The library's own cache maps "<target> <source>" to a compiled kernel, as a user's does. It also
// maps "<device index> <source>" to a runtime::Kernel, so that a launch need not ask Python.
runtime::CompileCache<py::object>& kernel_cache();

// Describes a GPU as the context of torch's current stream sees it.
runtime::Gpu current_gpu(int index);

// This is torch's current stream on a GPU. The stream's context is current for as long as this
// lives.
class TorchStream final : public runtime::Stream {
 public:
  // A caller that launches the same kernels in the same order at each call may keep them in
  // `known`, which saves looking their sources up. `cache` is None, or a CompileCache of the
  // user's.
  explicit TorchStream(runtime::Device device, std::vector<runtime::Kernel>* known = nullptr,
                       py::handle cache = Py_None);
  ~TorchStream() override;

  const runtime::Gpu& gpu() const override { return gpu_; }
  void launch(const std::string& source, const runtime::LaunchShape& shape,
              void** arguments) override;
  void* scratch(int64_t bytes) override;
  void zero(void* data, int64_t bytes) override;

  bool knows_next_kernel() const override { return known_ && launches_ < known_->size(); }

  void* handle() const { return handle_; }

 private:
  runtime::Kernel load(const std::string& source) const;

  int index_;
  void* handle_;
  runtime::Gpu gpu_;
  runtime::ContextGuard guard_;
  std::vector<runtime::Kernel>* known_;
  py::handle cache_;
  size_t launches_ = 0;
  std::vector<py::object> addresses_to_free_, tensors_;
};

// This runs nothing, and notes the sources that would run, so that they can be compiled with no
// GPU.
class RecordingStream final : public runtime::Stream {
 public:
  const runtime::Gpu& gpu() const override { return kHopper; }
  void launch(const std::string& source, const runtime::LaunchShape&, void**) override {
    sources.push_back(source);
  }
  void* scratch(int64_t) override { return reinterpret_cast<void*>(256); }
  void zero(void*, int64_t) override {}

  std::vector<std::string> sources;

 private:
  static constexpr runtime::Gpu kHopper{90, 132, 232448, 8, 0, nullptr};
};

}  // namespace fewbits::bindings
