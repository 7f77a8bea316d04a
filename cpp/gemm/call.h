// A GEMM whose formats, extents and strides are settled, and which waits for its memory. All that
// depends on them alone is checked once, so that a repeated call only compares sizes and fills in
// addresses.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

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
  T bias{}, group_ends{}, seed{}, alpha{};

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

struct Buffers : PerBuffer<Buffer> {
  std::vector<PerOperand<Buffer>> inputs, more_results;
};

// The numbers of a call that are not in memory.
struct Numbers {
  Complex<double> alpha{1, 0}, beta{};
  std::vector<double> inputs;
  quant::Given given_global{};
};

// A problem, with the arrays that it points to.
struct OwnedProblem : Problem {
  OwnedProblem() : Problem{} {}
  OwnedProblem(const OwnedProblem& other);
  OwnedProblem& operator=(const OwnedProblem&) = delete;

  // Makes the problem point to the arrays again, after their sizes have changed.
  void point_to_arrays();

  std::vector<Input> own_inputs;
  std::vector<Result> own_results;
  std::vector<Sibling> own_siblings;
};

// What messages call each buffer.
inline constexpr PerBuffer<const char*> kBufferNames{{"a", "a's scale", "a's zero point"},
                                                     {"b", "b's scale", "b's zero point"},
                                                     {"c", "c's scale", "c's zero point"},
                                                     {"out", "out's scale", "out's zero point"},
                                                     "bias",
                                                     "offsets",
                                                     "the accumulator's seed",
                                                     "alpha"};

// Has a matrix's rows and columns, and then its batch shape.
using Extents = std::array<int32_t, 2 + kBatchAxes>;

// The values of a staged operand hold one piece at a time, so they have extents of their own.
using StagedExtents = std::map<Role, Extents>;

class Call {
 public:
  // `problem` holds no addresses, but the global scales, the stored alpha and the ends along K
  // that it has are not null.
  Call(const OwnedProblem& problem, bool grouped, const StagedExtents& staged);

  // Returns the same call with another M. No stride changes.
  Call with_rows(int32_t m) const;

  // This has no addresses, alpha or beta.
  const Problem& unbound() const { return problem_; }

  // Throws unless the buffers hold every element.
  OwnedProblem bind(const Buffers& buffers, const Numbers& numbers) const;

 private:
  struct Need {
    int64_t bytes = 0;
    int alignment = 1;
  };

  OwnedProblem problem_;
  bool grouped_;
  StagedExtents staged_;
  PerBuffer<Need> needs_;
  std::vector<PerOperand<Need>> input_needs_, result_needs_;
};

}  // namespace fewbits::gemm
