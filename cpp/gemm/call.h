// A GEMM whose formats, extents and strides are settled, and which waits for its memory. All that
// depends on them alone is checked once, so that a repeated call only compares sizes and fills in
// addresses.
#pragma once

#include <cstdint>

#include "gemm/problem.h"

namespace fewbits::gemm {

// The operands of D = A B + C.
enum class Role { kA, kB, kC, kD };

// A global scale is the last four bytes of its operand's buffer of scales.
template <class T>
struct PerOperand {
  T values{}, scales{}, zero_points{};
  T upper_scales[kUpperLevels]{}, biases[kBiasLevels]{};
};

// This has one T for each buffer of a call.
template <class T>
struct PerBuffer {
  PerOperand<T> a, b, c, d;
  T bias{}, group_ends{}, seed{};

  PerOperand<T>& operator[](Role role) {
    return role == Role::kA ? a : role == Role::kB ? b : role == Role::kC ? c : d;
  }
  const PerOperand<T>& operator[](Role role) const { return const_cast<PerBuffer&>(*this)[role]; }
};

// Memory that may be used from `data` on.
struct Buffer {
  uint8_t* data = nullptr;
  int64_t bytes = 0;
};
using Buffers = PerBuffer<Buffer>;

// What messages call each buffer.
inline constexpr PerBuffer<const char*> kBufferNames{{"a", "a's scale", "a's zero point"},
                                                     {"b", "b's scale", "b's zero point"},
                                                     {"c", "c's scale", "c's zero point"},
                                                     {"out", "out's scale", "out's zero point"},
                                                     "bias",
                                                     "offsets",
                                                     "the accumulator's seed"};

class Call {
 public:
  // `problem` holds no addresses.
  Call(const Problem& problem, bool grouped);

  // Says that the operand has a global scale.
  void add_global_scale(Role role);

  // This has no addresses, alpha or beta.
  const Problem& unbound() const { return problem_; }

  // Throws unless the buffers hold every element.
  Problem bind(const Buffers& buffers, Complex<double> alpha, Complex<double> beta) const;

 private:
  struct Need {
    int64_t bytes = 0;
    int alignment = 1;
    bool ends_with_global_scale = false;
  };

  Problem problem_;
  PerBuffer<Need> needs_;
};

}  // namespace fewbits::gemm
