// A thread keeps its scratch memory from call to call, because fresh pages cost ten times as much
// as a copy.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "gemm/cpu/kernels.h"

namespace fewbits::gemm::cpu {

class Scratch {
 public:
  static constexpr int64_t kKeptBytes = 16 << 20;

  // Returns memory that is aligned to a cache line and has kSpareWords to spare. The earlier
  // contents are lost.
  template <class T>
  T* reserve(int64_t count) {
    const int64_t bytes = round_up(count * int64_t{sizeof(T)} + 4 * kSpareWords, 64);
    if (bytes > bytes_ || (kIsSanitized && bytes < bytes_)) {
      release();
      memory_.reset(std::aligned_alloc(64, bytes));
      if (!memory_) throw std::bad_alloc();
      bytes_ = bytes;
    }
    return static_cast<T*>(memory_.get());
  }

  template <class T>
  Rows<T> reserve_rows(int64_t rows, int64_t pitch) {
    return {reserve<T>(rows * pitch), pitch};
  }

  void release_if_large() {
    if (bytes_ > 2 * kKeptBytes) release();
  }

 private:
// Memory that was kept from a larger call would hide an overrun.
#if defined(__SANITIZE_ADDRESS__)
  static constexpr bool kIsSanitized = true;
#else
  static constexpr bool kIsSanitized = false;
#endif

  void release() {
    memory_.reset();
    bytes_ = 0;
  }

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<void, Free> memory_;
  int64_t bytes_ = 0;
};

// Reinterprets the memory as another type of the same size.
template <class To, class From>
Rows<To> view_as(Rows<From> rows) {
  static_assert(sizeof(To) == sizeof(From), "the pitch counts elements");
  return {reinterpret_cast<To*>(rows.data), rows.pitch};
}

template <class T>
Rows<uint8_t> as_bytes(Rows<T> rows) {
  return {reinterpret_cast<uint8_t*>(rows.data), rows.pitch * int64_t{sizeof(T)}};
}

}  // namespace fewbits::gemm::cpu
