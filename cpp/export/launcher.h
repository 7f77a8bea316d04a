// What the launcher of an exported kernel is written with. It needs neither Python nor the rest of
// the library's host code. A kernel has its formats as constants, so only places are filled in.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>

#include "export/runtime.h"
#include "gemm/problem.h"

namespace fewbits::exported {

using namespace gemm;

inline constexpr Axis kConstant{0, 1, 0};

// No size that is divided is negative.
inline int64_t floor_div(int64_t size, int64_t by) { return size / by; }
inline int64_t at_most(int64_t size, int64_t most) { return std::min(size, most); }
inline int64_t at_least(int64_t size, int64_t least) { return std::max(size, least); }

inline uint8_t* bytes(const void* pointer) {
  return static_cast<uint8_t*>(const_cast<void*>(pointer));
}

inline bool are_aligned(std::initializer_list<const void*> buffers) {
  return std::all_of(buffers.begin(), buffers.end(), [](const void* each) {
    return each && reinterpret_cast<uintptr_t>(each) % 16 == 0;
  });
}

inline const float* float_after(const void* scales, int64_t scale_bytes) {
  return reinterpret_cast<const float*>(bytes(scales) + round_up(scale_bytes, 4));
}

inline Axis axis(int64_t stride, int32_t run, int32_t step) { return {stride, run, step}; }

inline Matrix matrix(const void* data, Axis row, Axis column, Axis outer = kConstant,
                     Axis middle = kConstant, Axis inner = kConstant) {
  return {bytes(data), {}, row, column, {outer, middle, inner}};
}

inline Problem problem_of(int32_t m, int32_t n, int32_t k, int32_t outer, int32_t middle,
                          int32_t inner) {
  Problem problem{m, n, k, {outer, middle, inner}};
  problem.given_alpha = {1, 0};
  return problem;
}

inline Piece piece_of(int32_t first_part, int32_t end_part, int32_t first_m, int32_t end_m,
                      int32_t first_n, int32_t end_n, int32_t first_k, int32_t end_k,
                      int32_t slices, int32_t stretch, int32_t term, bool adds, bool is_streamed) {
  return {first_part, end_part, first_m, end_m, first_n, end_n,      first_k,
          end_k,      slices,   stretch, term,  adds,    is_streamed};
}

inline void gather(Gather& gather, int32_t channels, int64_t image_stride) {
  gather.channels = channels, gather.inverse_of_channels = inverse_of(channels);
  gather.image_stride = image_stride;
}

inline GatherAxis gather_axis(int32_t positions, int32_t taps, int32_t step, int32_t tap_step,
                              int32_t origin, int32_t divisor, int32_t extent, int64_t stride) {
  return {positions, taps, step, tap_step, origin, divisor, extent, stride, inverse_of(positions)};
}

// A kernel's inputs, further results and siblings lie end to end in one parameter.
template <int kInputs, int kResults, int kSiblings>
class Extras {
 public:
  Input& input(int index) { return at<Input>(0, index); }
  Result& result(int index) { return at<Result>(kResultsAt, index); }
  Sibling& sibling(int index) { return at<Sibling>(kSiblingsAt, index); }
  void* data() { return kBytes ? bytes_ : nullptr; }

 private:
  static constexpr size_t kResultsAt = kInputs * sizeof(Input);
  static constexpr size_t kSiblingsAt = kResultsAt + kResults * sizeof(Result);
  static constexpr size_t kBytes = kSiblingsAt + kSiblings * sizeof(Sibling);

  template <class T>
  T& at(size_t first, int index) {
    return reinterpret_cast<T*>(bytes_ + first)[index];
  }

  alignas(8) std::byte bytes_[kBytes + 1] = {};
};

class Launch {
 public:
  using Numbers = std::initializer_list<int64_t>;

  Launch(unsigned blocks, unsigned threads, unsigned shared_bytes, unsigned cluster,
         bool is_programmatic)
      : shape_{blocks, threads, shared_bytes, cluster, is_programmatic} {}

  // The maps come in the order of A, each B and each D. Only an im2col map has a walk.
  void add_map(const void* data, int element_bytes, int swizzle_bytes, Numbers sizes,
               Numbers byte_strides, Numbers box, Numbers walk) {
    MapShape shape{element_bytes, swizzle_bytes, static_cast<int>(sizes.size()), walk.size() > 0};
    std::copy(sizes.begin(), sizes.end(), shape.sizes);
    std::copy(byte_strides.begin(), byte_strides.end(), shape.byte_strides);
    std::copy(box.begin(), box.end(), shape.box);
    for (size_t i = 0; i < walk.size(); ++i) {
      (i % 3 == 0   ? shape.lower
       : i % 3 == 1 ? shape.upper
                    : shape.steps + 1)[i / 3] = walk.begin()[i];
    }
    if (!error_) error_ = encode_map(shape, bytes(data), maps_[map_count_++]);
  }

  // `products` counts the weights that share the launch.
  int run(const void* kernel, Problem& problem, void* workspace, void* extras, int products,
          void* stream) {
    void *arguments[6] = {&problem, &workspace, extras}, **next = arguments + (extras ? 3 : 2);
    for (const int first : {0, 1, 1 + products}) *next++ = &maps_[first];
    return error_ ? error_ : launch_kernel(kernel, shape_, arguments, stream);
  }

 private:
  LaunchShape shape_;
  Map maps_[1 + 2 * kMostResults] = {};
  int map_count_ = 0, error_ = 0;
};

}  // namespace fewbits::exported
