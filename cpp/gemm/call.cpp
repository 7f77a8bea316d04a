#include "gemm/call.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/errors.h"

namespace fewbits::gemm {
namespace {

constexpr int kAddendBuffer = 2 * kBuffersPerOperand, kResultBuffer = 3 * kBuffersPerOperand;

bool lie_alike(const Matrix& x, const Matrix& y) {
  const auto same = [](const Axis& a, const Axis& b) {
    return a.stride == b.stride && a.run == b.run && a.step == b.step;
  };
  return x.element.width() == y.element.width() && same(x.row, y.row) && same(x.column, y.column) &&
         std::equal(x.batch, x.batch + kBatchAxes, y.batch, same);
}

std::array<Operand*, 4> operands_of(Problem& problem) {
  return {&problem.a, &problem.b, &problem.c, &problem.d};
}

Matrix& matrix_in(Problem& problem, int buffer) {
  if (buffer == kBiasBuffer) return problem.bias;
  Operand& operand = *operands_of(problem)[buffer / kBuffersPerOperand];
  const int kind = buffer % kBuffersPerOperand;
  return kind == 0 ? operand.values : kind == 1 ? operand.scales : operand.zero_points;
}

// How far past its first element a gather reads, after a check that it fits the problem.
__int128 reach_of_gather(const Problem& problem) {
  const Gather& gather = problem.gather;
  const bool is_a = gather.operand == Gathered::kA;
  const Matrix& values = (is_a ? problem.a : problem.b).values;
  const int bits = values.element.bits, unit = bits > 0 && bits % 8 == 0 ? bits : 1;
  const auto is_stride = [&](int64_t stride) { return stride >= 0 && stride % unit == 0; };
  bool is_sound = (is_a || gather.operand == Gathered::kB) && gather.channels > 0 &&
                  is_stride(gather.image_stride) && values.row.is_constant() &&
                  values.column.is_constant() && !problem.is_complex;
  __int128 pixels = 1, patch = gather.channels, end_bit = __int128{gather.channels - 1} * bits;
  for (const GatherAxis& axis : gather.axes) {
    const int64_t farthest = int64_t{axis.positions - 1} * axis.step +
                             std::abs(int64_t{axis.origin}) +
                             (axis.taps - 1) * std::abs(int64_t{axis.tap_step});
    is_sound = is_sound && is_stride(axis.stride) && farthest <= INT32_MAX &&
               std::min({axis.positions, axis.taps, axis.step, axis.divisor, axis.extent}) > 0;
    pixels *= axis.positions;
    patch *= axis.taps;
    end_bit += __int128{axis.extent - 1} * axis.stride;
  }
  const int32_t all_pixels = is_a ? problem.m : problem.k;
  require(is_sound && patch == (is_a ? problem.k : problem.n) && all_pixels % pixels == 0,
          "a GEMM's gather does not fit its operand");
  return end_bit + greater<__int128>(all_pixels / pixels - 1, 0) * gather.image_stride;
}

// The bytes that hold every element, after a check that each can be loaded as matrix.h loads it.
int64_t reach(const char* name, const Matrix& matrix, const int32_t (&extents)[2 + kBatchAxes],
              int alignment, __int128 gathered_bits) {
  const Element& element = matrix.element;
  require(element.bits >= 1 && (element.bits <= 32 || element.bits == 64), name,
          " has elements of ", element.bits, " bits");
  require(element.codec ? element.codec->bits == element.bits : element.storage != Storage::kCodes,
          name, " lacks a codec of its width");
  __int128 end_bit = element.width() + gathered_bits;
  bool is_empty = false;
  for (int index = 0; index < 2 + kBatchAxes; ++index) {
    const Axis& axis = index == 0   ? matrix.row
                       : index == 1 ? matrix.column
                                    : matrix.batch[index - 2];
    require(axis.run >= 1 && axis.stride >= 0 && axis.step >= 0, name, " has a negative stride");
    const bool is_whole = element.bits == 8 * alignment;
    require(!is_whole || (axis.stride % element.bits == 0 && axis.step % element.bits == 0), name,
            " has a stride that is no whole number of elements");
    is_empty |= extents[index] == 0;
    const int32_t last = greater(extents[index] - 1, 0);
    const __int128 last_run = __int128{last / axis.run} * axis.stride;
    const __int128 in_last_run = last_run + __int128{last % axis.run} * axis.step;
    const __int128 in_run_before = last_run - axis.stride + __int128{axis.run - 1} * axis.step;
    end_bit += last < axis.run ? in_last_run : greater(in_last_run, in_run_before);
  }
  require(end_bit < __int128{1} << 62, name, " is too large");
  return is_empty ? 0 : ceil_div(static_cast<int64_t>(end_bit), 8);
}

struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

void encode(const TensorMapShape& shape, const Buffers& buffers, TensorMap& map) {
  const size_t rank = shape.sizes.size();
  require(
      rank >= 1 && rank <= 5 && shape.box.size() == rank && shape.byte_strides.size() == rank - 1,
      "a tensor map's axes do not agree");
  require(shape.walk.empty() || shape.walk.size() + 2 == rank,
          "a tensor map's walk has other axes");
  const Buffer& buffer = buffers.at(shape.buffer);
  unsigned __int128 bytes = shape.sizes[0];
  bytes *= shape.element_bytes;
  for (size_t axis = 1; axis < rank; ++axis) {
    bytes += static_cast<unsigned __int128>(shape.sizes[axis] - 1) * shape.byte_strides[axis - 1];
  }
  require(bytes <= static_cast<uint64_t>(buffer.bytes), buffer_name(shape.buffer),
          " is smaller than its tensor map");
  // The driver's numbers for unsigned types, swizzles and fetches of 256 bytes into L2.
  const int type = shape.element_bytes / 2, swizzle = lesser(shape.swizzle_bytes / 32, 3);
  constexpr int kWideFetches = 3;
  uint32_t steps[5] = {1, 1, 1, 1, 1};
  int lower[3], upper[3];
  for (size_t axis = 0; axis < shape.walk.size(); ++axis) {
    lower[axis] = shape.walk[axis][0], upper[axis] = shape.walk[axis][1];
    steps[axis + 1] = shape.walk[axis][2];
  }
  const uint64_t *sizes = shape.sizes.data(), *strides = shape.byte_strides.data();
  const runtime::Driver& driver = runtime::driver();
  const int result =
      shape.walk.empty()
          ? driver.cuTensorMapEncodeTiled(&map, type, rank, buffer.data, sizes, strides,
                                          shape.box.data(), steps, /*interleave=*/0, swizzle,
                                          kWideFetches, /*fill=*/0)
          : driver.cuTensorMapEncodeIm2col(&map, type, rank, buffer.data, sizes, strides, lower,
                                           upper, shape.box[0], shape.box[1], steps,
                                           /*interleave=*/0, swizzle, kWideFetches, /*fill=*/0);
  runtime::check_cuda(result, "describing a matrix to the copy engine");
}

}  // namespace

const char* buffer_name(int index) {
  static constexpr const char* kNames[kBuffers] = {
      "a",    "a's scale", "a's zero point",        "b",   "b's scale",   "b's zero point",
      "c",    "c's scale", "c's zero point",        "out", "out's scale", "out's zero point",
      "bias", "offsets",   "the accumulator's seed"};
  return kNames[index];
}

Call::Call(const Problem& problem, const std::array<int64_t, 4>& global_scale_at, bool grouped)
    : problem_(problem), global_scale_at_(global_scale_at), grouped_(grouped) {
  const int32_t* batch = problem.batch_shape;
  require(problem.m > 0 && problem.n > 0 && problem.k >= 0 && batch[0] > 0 && batch[1] > 0 &&
              batch[2] > 0 && __int128{batch[0]} * batch[1] * batch[2] <= INT32_MAX,
          "a GEMM needs a result that is not empty, and fewer than 2^31 matrices");
  require(problem.a.values.is_present() && problem.b.values.is_present() &&
              problem.d.values.is_present() && (!grouped || problem.parts() == batch[2]),
          "a GEMM needs A, B and D, and groups take the last batch axis alone");
  alignment_.fill(1);
  const Gathered gathered = problem.gather.operand;
  const int gathered_buffer = gathered == Gathered::kNone ? -1
                              : gathered == Gathered::kA  ? 0
                                                          : kBuffersPerOperand;
  for (int buffer = 0; buffer <= kBiasBuffer; ++buffer) {
    const Matrix& matrix = matrix_in(problem_, buffer);
    if (!matrix.is_present()) continue;
    const int operand = buffer / kBuffersPerOperand, bits = matrix.element.bits;
    if (bits == 16 || bits == 32 || bits == 64) alignment_[buffer] = bits / 8;
    // An epilogue reads a row's scale even when the row is empty.
    const int32_t k = buffer % kBuffersPerOperand == 0 ? problem.k : greater(problem.k, 1);
    needed_bytes_[buffer] =
        reach(buffer_name(buffer), matrix,
              {operand == 1 ? problem.n : problem.m, operand <= 1 ? k : problem.n, batch[0],
               batch[1], batch[2]},
              alignment_[buffer], buffer == gathered_buffer ? reach_of_gather(problem) : 0);
  }
  for (int operand = 0; operand < 4; ++operand) {
    const int64_t at = global_scale_at[operand];
    if (at < 0) continue;
    const int buffer = operand * kBuffersPerOperand + 1;
    require(at % 4 == 0 && at < int64_t{1} << 60, "a global scale is not aligned");
    needed_bytes_[buffer] = greater(needed_bytes_[buffer], at + 4);
    alignment_[buffer] = greater(alignment_[buffer], 4);
  }
  if (grouped) {
    needed_bytes_[kGroupEndsBuffer] = int64_t{4} * batch[2];
    alignment_[kGroupEndsBuffer] = 4;
  }
  if (const Accumulator& sum = problem.accumulator; sum.codec) {
    require(
        sum.chunk >= 1 && sum.digits >= 1 && !problem.is_complex && problem.sum != Sum::kInteger,
        "an accumulator takes chunks of real products, as floats");
    if (sum.codec->rounding == numeric::Rounding::kStochastic) {
      needed_bytes_[kSeedBuffer] = alignment_[kSeedBuffer] = sizeof *sum.seed;
    }
  }
}

Problem Call::bind(const Buffers& buffers, Complex<double> alpha, Complex<double> beta) const {
  Problem problem = problem_;
  problem.alpha = alpha;
  problem.beta = beta;
  const uint8_t* result = buffers[kResultBuffer].data;
  for (int index = 0; index < kBuffers; ++index) {
    const Buffer& buffer = buffers[index];
    const int64_t needed = needed_bytes_[index];
    if (needed == 0) continue;
    require(buffer.bytes >= needed, buffer_name(index), " holds ", buffer.bytes, " bytes, but ",
            needed, " are needed");
    require(reinterpret_cast<uintptr_t>(buffer.data) % alignment_[index] == 0, buffer_name(index),
            " is not aligned to ", alignment_[index], " bytes");
    const bool is_apart =
        buffer.data >= result + needed_bytes_[kResultBuffer] || buffer.data + needed <= result;
    const bool may_share =
        index == kResultBuffer ||
        (index == kAddendBuffer && lie_alike(problem.c.values, problem.d.values));
    require(is_apart || (may_share && buffer.data == result), "out overlaps ", buffer_name(index),
            " in memory: pass another tensor as out");
    if (index <= kBiasBuffer) matrix_in(problem, index).data = buffer.data;
  }
  for (int operand = 0; operand < 4; ++operand) {
    if (global_scale_at_[operand] < 0) continue;
    operands_of(problem)[operand]->global_scale = reinterpret_cast<const float*>(
        buffers[operand * kBuffersPerOperand + 1].data + global_scale_at_[operand]);
  }
  if (grouped_) problem.group_ends = reinterpret_cast<int32_t*>(buffers[kGroupEndsBuffer].data);
  problem.accumulator.seed = reinterpret_cast<const uint64_t*>(buffers[kSeedBuffer].data);
  return problem;
}

void run_gpu(Problem problem, const Buffers& buffers, const std::vector<GpuLaunch>& launches,
             int64_t workspace_bytes, runtime::Stream& stream) {
  constexpr size_t kMostMaps = 3;
  void* workspace = workspace_bytes > 0 ? stream.scratch(workspace_bytes) : nullptr;
  TensorMap maps[kMostMaps] = {};
  void* arguments[] = {&problem, &workspace, &maps[0], &maps[1], &maps[2]};
  for (const GpuLaunch& launch : launches) {
    require(launch.maps.size() <= kMostMaps, "a GEMM kernel takes three tensor maps at most");
    for (size_t index = 0; index < launch.maps.size(); ++index) {
      encode(launch.maps[index], buffers, maps[index]);
    }
    stream.launch(launch.source, launch.shape, arguments);
  }
}

}  // namespace fewbits::gemm
