// A gemm::Call that takes its memory from Python's tensors.
#pragma once

#include "bindings/exchange.h"
#include "gemm/call.h"

namespace fewbits::bindings {

class GemmCall {
 public:
  // `problem` is a fewbits.gemm._problem.Problem.
  GemmCall(const py::object& problem, int cuda_index);

  // `tensors` has an entry for each buffer of gemm/call.h: a tensor on this device, or None.
  gemm::Buffers borrow_all(const py::tuple& tensors) const;

  const gemm::Call& call() const { return call_; }
  runtime::Device device() const { return device_; }

 private:
  py::object description_;  // owns the codecs
  runtime::Device device_;
  gemm::Call call_;
};

}  // namespace fewbits::bindings
