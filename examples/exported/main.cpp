// Calls an exported fp8 GEMM from C++, at a size that is given on the command line.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "my_gemm.h"

namespace {

void check(int error) {
  if (!error) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(static_cast<cudaError_t>(error)));
  std::exit(1);
}

// Returns an array on the GPU that repeats one value.
template <class T>
void* filled(size_t count, T value) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(T)));
  const std::vector<T> values(count, value);
  check(cudaMemcpy(memory, values.data(), count * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) return std::fprintf(stderr, "usage: %s M N K\n", arguments[0]), 2;
  const int64_t m = std::atoll(arguments[1]), n = std::atoll(arguments[2]),
                k = std::atoll(arguments[3]);
  if (const char* reason = my_gemm_refusal(m, n, k)) return std::fprintf(stderr, "%s\n", reason), 1;

  // The e4m3 code 0x38 stands for 1, so every element of the result is k * 0.5 * 3.
  void *a = filled<uint8_t>(m * k, 0x38), *a_scales = filled(m, 0.5f);
  void *b = filled<uint8_t>(n * k, 0x38), *b_scales = filled(n, 3.0f);
  void* d = filled<uint16_t>(m * n, 0);
  void* workspace = filled<uint8_t>(my_gemm_workspace_bytes(m, n, k), 0);
  check(my_gemm(m, n, k, a, a_scales, b, b_scales, d, workspace, nullptr));

  // A bfloat16 is the upper half of a float.
  float last = 0;
  check(cudaMemcpy(reinterpret_cast<char*>(&last) + 2, static_cast<uint16_t*>(d) + m * n - 1, 2,
                   cudaMemcpyDeviceToHost));
  std::printf("The last element is %g.\n", last);
}
