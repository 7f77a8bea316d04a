// How torch's tensors, streams and memory reach code that does not link torch. All of it needs the
// GIL.
#pragma once

#include <optional>
#include <vector>

#include "bindings/bindings.h"
#include "runtime/compile_cache.h"
#include "runtime/stream.h"
#include "runtime/tensor.h"

namespace fewbits::bindings {

// Takes anything that speaks DLPack. The caller keeps `object` alive.
runtime::Tensor borrow(py::handle object);

// The same, for its type, device and shape alone: its memory may be gone, or on any device.
runtime::Tensor outline_of(py::handle object);

// torch.get_num_threads()
int torch_threads();

// The library's own cache: "<device index> <source>" to a runtime::Kernel.
runtime::CompileCache<py::object>& kernel_cache();

// A GPU as the context of torch's current stream sees it.
runtime::Gpu current_gpu(int index);

// Torch's current stream on a GPU. The stream's context is current for as long as this lives.
class TorchStream final : public runtime::Stream {
 public:
  explicit TorchStream(runtime::Device device);

  const runtime::Gpu& gpu() const override { return gpu_; }
  void launch(const std::string& source, const runtime::LaunchShape& shape,
              void** arguments) override;
  void* scratch(int64_t bytes) override;
  void zero(void* data, int64_t bytes) override;

  void* handle() const { return handle_; }

 private:
  int index_;
  void* handle_;
  runtime::Gpu gpu_;
  runtime::ContextGuard guard_;
  std::vector<py::object> scratch_;
};

// Runs nothing, and notes the sources that would run: kernels can be compiled with no GPU.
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
