// Random GEMMs on every instruction set that the CPU has, against int64 and float64 sums of the
// numbers that the operands were built from. Buffers are no longer than they must be, so a build
// with -fsanitize=address also finds any read past an end.
#include <cmath>
#include <cstdio>
#include <map>
#include <random>
#include <vector>

#include "gemm/run_cpu.h"
#include "runtime/cpu.h"

namespace {

using namespace fewbits;
using namespace fewbits::gemm;

std::mt19937 generator(7);

int below(int limit) { return static_cast<int>(generator() % limit); }
int one_of(std::initializer_list<int> choices) { return choices.begin()[below(choices.size())]; }
float uniform() { return static_cast<float>(below(1 << 20)) / (1 << 19) - 1; }

constexpr Axis kConstant{0, 1, 0};
constexpr Matrix kAbsent{nullptr, {}, kConstant, kConstant, {kConstant, kConstant, kConstant}};

// A matrix with an entry for each block of `height` by `width`.
struct Grid {
  std::vector<uint8_t> bytes;
  std::vector<double> entries;
  Matrix matrix = kAbsent;
  int height = 1, width = 1, across = 0;

  // `draw` returns an entry's bits and its value.
  template <class Draw>
  void fill(Element element, int rows, int columns, bool is_transposed, Draw draw) {
    const int down = ceil_div(rows, height), bits = element.bits;
    across = ceil_div(columns, width);
    const int64_t line = round_up((is_transposed ? down : across) * bits, 8);
    const int64_t row_stride = is_transposed ? bits : line,
                  column_stride = is_transposed ? line : bits;
    bytes = std::vector<uint8_t>((is_transposed ? across : down) * line / 8);
    for (int i = 0; i < down * across; ++i) {
      const auto [pattern, value] = draw();
      const int64_t start = i / across * row_stride + i % across * column_stride;
      for (int bit = 0; bit < bits; ++bit) {
        bytes[(start + bit) / 8] |= (pattern >> bit & 1) << (start + bit) % 8;
      }
      entries.push_back(value);
    }
    const auto axis = [](int count, int64_t stride, int run) {
      return count == 1 && run > 1 ? kConstant : Axis{stride, run, 0};
    };
    matrix = {bytes.data(),
              element,
              axis(down, row_stride, height),
              axis(across, column_stride, width),
              {kConstant, kConstant, kConstant}};
  }

  double at(int i, int j, double if_absent) const {
    return entries.empty() ? if_absent : entries[i / height * across + j / width];
  }
};

using Drawn = std::pair<uint64_t, double>;

Element plain(Storage storage, int bits) { return {storage, bits, false, false, nullptr}; }

struct TestOperand {
  Grid values, scales, zero_points;
  std::vector<float> table;
  numeric::Codec codec{};
  bool is_integer = false;

  void make_integers(int rows, int k, int bits, bool is_extreme) {
    is_integer = true;
    const bool is_signed = below(2);
    const int lowest = is_signed ? -(1 << (bits - 1)) : 0, count = 1 << bits, end = below(2);
    const Element element = plain(is_signed ? Storage::kSigned : Storage::kUnsigned, bits);
    const auto drawn = [&](int rank) { return Drawn(lowest + rank, lowest + rank); };
    values.fill(element, rows, k, below(5) == 0,
                [&] { return drawn(is_extreme ? end * (count - 1) : below(count)); });
    if (below(2)) return;
    zero_points.fill(element, rows, k, false,
                     [&] { return drawn(is_extreme ? (1 - end) * (count - 1) : below(count)); });
  }

  void make_table(int rows, int k) {
    const int bits = 1 + below(8), size = 1 << bits;
    const uint32_t kept_bits = below(2) ? 0xffff0000 : 0xffffffff;
    const bool is_mirrored = below(2);
    for (int code = 0; code < size; ++code) {
      table.push_back(is_mirrored && code >= size / 2
                          ? -table[code - size / 2]
                          : bit_cast<float>(bit_cast<uint32_t>(uniform()) & kept_bits));
    }
    codec.kind = numeric::Kind::kTable;
    codec.bits = bits;
    codec.table.value_of_code = table.data();
    values.fill({Storage::kCodes, bits, false, false, &codec}, rows, k, below(5) == 0, [&] {
      const int code = below(size);
      return Drawn(code, table[code]);
    });
  }

  void make_floats(int rows, int k) {
    const int dropped = one_of({0, 16});
    values.fill(plain(dropped ? Storage::kBfloat16 : Storage::kFloat32, 32 - dropped), rows, k,
                below(5) == 0, [&] {
                  const uint32_t pattern = bit_cast<uint32_t>(uniform()) >> dropped;
                  return Drawn(pattern, bit_cast<float>(pattern << dropped));
                });
  }

  void set_blocks(int rows, int width) {
    scales.height = zero_points.height = one_of({1, 1, 1, 16, rows + 1});
    scales.width = zero_points.width = width;
  }

  void make_scales(int rows, int k) {
    scales.fill(plain(Storage::kFloat32, 32), rows, k, below(5) == 0, [] {
      const float scale = 1.5f + uniform();
      return Drawn(bit_cast<uint32_t>(scale), scale);
    });
  }

  std::vector<double> dequantized(int rows, int k) const {
    std::vector<double> all;
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < k; ++j) {
        all.push_back((values.at(i, j, 0) - zero_points.at(i, j, 0)) * scales.at(i, j, 1));
      }
    }
    return all;
  }

  Factor operand() const {
    return {{values.matrix, scales.matrix, zero_points.matrix, nullptr}, {}, {}};
  }
};

struct Case {
  TestOperand a, b;
  Problem problem{};

  Case() {
    int m = one_of({1, 1, 2, 3, 4, 5, 8, 9, 17, 70, 101}), n = one_of({1, 7, 33, 64, 100});
    int k = one_of({1, 3, 16, 40, 64, 130, 576, 1030, 2112});
    if (below(20) == 0) m = one_of({2, 530}), n = 601, k = one_of({24, 200});
    if (below(25) == 0) m = 275, n = 290, k = 260;
    const bool is_exact = below(2), is_extreme = is_exact && below(4) == 0;
    if (is_extreme && below(3) == 0) m = one_of({1, 9}), n = 7, k = one_of({33025, 33026, 131072});
    const int block = one_of({1, 5, 8, 16, 24, 32, 128, 4096});
    for (auto [operand, rows] : {std::pair(&a, m), std::pair(&b, n)}) {
      operand->set_blocks(rows, is_exact || below(4) == 0 ? k + 1 : block);
      const int kind = is_exact ? 0 : one_of({0, 0, 1, operand == &a ? 2 : 1, 2});
      if (kind == 0)
        operand->make_integers(rows, k, below(3) ? 8 : 1 + below(below(3) ? 8 : 16), is_extreme);
      if (kind == 1) operand->make_table(rows, k);
      if (kind == 2) operand->make_floats(rows, k);
      if (!is_exact && kind != 2) operand->make_scales(rows, k);
    }
    problem.m = m, problem.n = n, problem.k = k;
    for (int32_t& extent : problem.batch_shape) extent = 1;
    problem.a = a.operand(), problem.b = b.operand();
    problem.c = TestOperand().operand(), problem.d = {problem.c, false, 0};
    problem.bias = kAbsent;
    problem.sum = is_exact ? Sum::kInteger : Sum::kFloat32;
    problem.given_alpha = {1, 0};
  }

  // Returns how many runs were wrong, and counts the kernels that ran.
  int check(std::map<std::string, int>& runs) {
    const int m = problem.m, n = problem.n, k = problem.k;
    const bool is_exact = problem.sum == Sum::kInteger;
    const std::vector<double> left = a.dequantized(m, k), right = b.dequantized(n, k);
    std::vector<double> expected(m * n), bounds(m * n);
    for (int i = 0; i < m * n; ++i) {
      int64_t whole = 0;
      for (int j = 0; j < k; ++j) {
        const double product = left[i / n * k + j] * right[i % n * k + j];
        if (is_exact)
          whole += static_cast<int64_t>(product);
        else
          expected[i] += product, bounds[i] += std::fabs(product) * (k + 3) * 0x1p-24;
      }
      expected[i] += static_cast<double>(whole);
    }
    const Element type =
        !is_exact ? plain(Storage::kFloat32, 32)
                  : plain(Storage::kSigned, k > 30000 || a.values.matrix.element.bits > 8 ||
                                                    b.values.matrix.element.bits > 8
                                                ? 64
                                                : 32);
    int failures = 0;
    for (const runtime::Isa isa : runtime::supported_isas()) {
      runtime::force_isa(runtime::isa_name(isa));
      Grid d;
      d.fill(type, m, n, below(5) == 0, [] { return Drawn(0x7f7f7f7f, 0); });
      problem.d.values = d.matrix;
      const auto policy = below(16) == 0 ? CpuPolicy(below(2)) : CpuPolicy::kFastest;
      run_cpu(problem, policy, 1 + below(3));
      const std::string kernel = describe_cpu(problem, policy).kernel;
      ++runs[kernel];
      for (int i = 0; i < m * n; ++i) {
        const double got = load<double>(d.matrix, d.matrix.offset({}, i / n, i % n));
        if (std::fabs(got - expected[i]) <= bounds[i]) continue;
        std::printf("%s, %d x %d x %d, %d by %d bits: D[%d, %d] is %.9g, not %.9g\n",
                    kernel.c_str(), m, n, k, a.values.matrix.element.bits,
                    b.values.matrix.element.bits, i / n, i % n, got, expected[i]);
        ++failures;
        break;
      }
    }
    return failures;
  }
};

// A forward convolution or a filter's gradient along one axis, in groups.
int check_convolution(std::map<std::string, int>& runs) {
  const bool is_direct = below(3) == 0, is_forward = is_direct || below(3), is_exact = below(4);
  const int groups = is_direct ? one_of({3, 19, 70}) : one_of({1, 1, 2});
  const int channels = is_direct ? one_of({1, 1, 4, 6}) : one_of({1, 3, 20, 300});
  const int filters = is_direct ? one_of({1, 1, 2, 8}) : one_of({2, 17, 200});
  const int taps = one_of({1, 3, 8}), step = 1 + below(2), pad = below(3);
  const int positions = one_of({1, 17, 49, 110}), patch = taps * channels;
  const int extent = greater((positions - 1) * step + taps - 2 * pad, 1);
  const int m = is_forward ? positions : filters, n = is_forward ? filters : patch;
  const int k = is_forward ? patch : positions;
  TestOperand image, other;
  const auto make = [&](TestOperand& operand, int rows, int columns) {
    operand.zero_points.height = rows + 1, operand.zero_points.width = columns + 1;
    do {
      operand.values = {}, operand.zero_points.entries = {}, operand.zero_points.matrix = kAbsent;
      is_exact ? operand.make_integers(rows, columns, 8, false)
               : operand.make_floats(rows, columns);
    } while (operand.values.matrix.column.stride != operand.values.matrix.element.bits);
  };
  make(image, extent, groups * channels);
  make(other, groups * filters, k);
  const std::vector<double> x = image.dequantized(extent, groups * channels);
  const std::vector<double> w = other.dequantized(groups * filters, k);

  Problem problem{};
  problem.m = m, problem.n = n, problem.k = k;
  problem.batch_shape[0] = problem.batch_shape[1] = 1, problem.batch_shape[2] = groups;
  Factor source = image.operand(), dense = other.operand();
  const GatherAxis unused{1, 1, 1, 0, 0, 1, 1, 0, inverse_of(1)};
  const GatherAxis width{
      positions, taps, step, 1, -pad, 1, extent, source.values.row.stride, inverse_of(positions)};
  problem.gather = {is_forward ? Gathered::kA : Gathered::kB,
                    channels,
                    inverse_of(channels),
                    0,
                    {unused, unused, width}};
  source.values.batch[2].stride = channels * source.values.element.bits;
  source.values.row = source.values.column = kConstant;
  dense.values.batch[2].stride = filters * dense.values.row.stride;
  problem.a = is_forward ? source : dense, problem.b = is_forward ? dense : source;
  problem.c = TestOperand().operand(), problem.d = {problem.c, false, 0};
  problem.bias = kAbsent;
  problem.sum = is_exact ? Sum::kInteger : Sum::kFloat32;
  problem.given_alpha = {1, 0};
  int failures = 0;
  for (const runtime::Isa isa : runtime::supported_isas()) {
    runtime::force_isa(runtime::isa_name(isa));
    Grid d;
    d.fill(plain(is_exact ? Storage::kSigned : Storage::kFloat32, 32), m, groups * n, false,
           [] { return Drawn(0x7f7f7f7f, 0); });
    problem.d.values = d.matrix;
    problem.d.values.batch[2].stride = 32 * n;
    run_cpu(problem, CpuPolicy::kFastest, 1 + below(3));
    const std::string kernel = describe_cpu(problem, CpuPolicy::kFastest).kernel + ", gathered";
    ++runs[kernel];
    for (int at = 0; at < m * groups * n && failures == 0; ++at) {
      const int i = at / (groups * n), group = at / n % groups, j = at % n;
      double expected = 0;
      for (int term = 0; term < k; ++term) {
        const int element = is_forward ? term : j;
        const int pixel = (is_forward ? i : term) * step + element / channels - pad;
        if (pixel < 0 || pixel >= extent) continue;
        expected += x[(pixel * groups + group) * channels + element % channels] *
                    w[(group * filters + (is_forward ? j : i)) * k + term];
      }
      const double got = load<double>(d.matrix, d.matrix.offset({}, i, at % (groups * n)));
      if (std::fabs(got - expected) <= (is_exact ? 0 : k * (k + 3) * 0x1p-24)) continue;
      std::printf("%s, %d x %d x %d: D[%d, %d] is %.9g, not %.9g\n", kernel.c_str(), m, n, k, i, j,
                  got, expected);
      ++failures;
    }
  }
  return failures;
}

}  // namespace

// usage: check_gemm BEST_INSTRUCTION_SET [CASES]
int main(int count, char** arguments) {
  const std::string best = runtime::isa_name(runtime::supported_isas().back());
  if (count < 2 || best != arguments[1]) {
    std::printf("the first argument must name the best instruction set found, which is %s\n",
                best.c_str());
    return 1;
  }
  const int cases = count > 2 ? std::atoi(arguments[2]) : 250;
  std::map<std::string, int> runs;
  int failures = 0;
  for (int i = 0; i < cases; ++i) failures += Case().check(runs);
  for (int i = 0; i < cases / 2; ++i) failures += check_convolution(runs);
  for (const runtime::Isa isa : runtime::supported_isas()) {
    for (const char* kind :
         {" int8 GEMV", " int8 panels", " int8 to int64 panels", " block-scaled int8 panels",
          " float32 GEMV", " float32 panels", " int8 panels, gathered", " float32 panels, gathered",
          " int8 direct, gathered", " float32 direct, gathered", " float32 strips",
          " int16 to int64 panels", " block-scaled int8 GEMV"}) {
      const std::string kernel = runtime::isa_name(isa) + kind;
      std::printf("%4d runs of %s\n", runs[kernel], kernel.c_str());
      failures += runs[kernel] == 0 && kernel != "baseline block-scaled int8 GEMV";
    }
  }
  std::printf("GEMM: %d failures\n", failures);
  return failures != 0;
}
