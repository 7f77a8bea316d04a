// Reads the descriptions of a GEMM that Python makes.
#pragma once

#include <memory>

#include "bindings/call_fields.h"
#include "bindings/expression.h"
#include "gemm/launch.h"

namespace fewbits::bindings {

// Gives a planned problem the memory and the numbers of each call.
class Binder {
 public:
  // Takes a fewbits._ops.problem.Problem, which must outlive this, since it owns the codecs.
  explicit Binder(py::handle described);

  Binder with_rows(int32_t m) const { return Binder(*this, m); }

  struct Borrowed {
    std::vector<gemm::Buffers> buffers;  // The problem has the first, and each sibling one more.
    gemm::Numbers numbers;
  };

  // `d` is the tensor that the kernel writes, or a tuple of them.
  Borrowed borrow(py::handle call, py::handle d, runtime::Device device) const;
  // This needs no Python.
  gemm::OwnedProblem bind(Borrowed& borrowed) const;

  const gemm::Call& call() const { return call_; }

 private:
  Binder(const Binder& other, int32_t m);

  std::shared_ptr<const HostProgram> program_;
  gemm::Call call_;
  std::vector<gemm::Call> siblings_;
  bool combines_, derives_scales_;
};

gemm::GpuLaunch launch_from(py::handle described);
gemm::Piece piece_from(py::handle described);
void bind_gemm_enums(py::module_& module);

}  // namespace fewbits::bindings
