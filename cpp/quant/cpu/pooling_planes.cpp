// Pools 8-bit codes that have no inner axis, under windows that no vector can follow along the
// width. A group of planes is transposed in cache, and its planes then serve as channels.
#include <vector>

#include "layout/square.h"
#include "quant/cpu/pooling.h"

namespace fewbits::quant::cpu {
namespace {

using Square = layout::Square<uint8_t>;
constexpr int64_t kSide = Square::kSide, kPlaneGroup = 4 * kSide;
static_assert(kSide == kLeastPlanes);

// `count` is a multiple of kSide. Planes that are shorter than that are read with what follows.
void transpose_planes(const uint8_t* from, int64_t plane, int64_t count, uint8_t* to) {
  const int64_t columns = lesser(plane, kSide);
  for (int64_t i = 0; i < count; i += kSide) {
    for (int64_t done = 0; done < plane; done += kSide) {
      const int64_t j = lesser(done, plane - columns);
      Square::transpose(from + i * plane + j, plane, to + j * count + i, count, columns);
    }
  }
}

template <int kBytes>
void transpose_results(const char* from, int64_t results, int64_t count, char* to) {
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < results; ++j, to += kBytes) {
      std::memcpy(to, from + (j * count + i) * kBytes, kBytes);
    }
  }
}

}  // namespace

void pool_across_planes(const PoolingJob& job, int64_t first, int64_t end) {
  const Pooling& p = job.pooling;
  const PoolLines loop = FB_ACTIVE_ISA(kPoolAlongChannels);
  const int64_t plane = p.elements() / p.outer, results = p.results() / p.outer;
  const int64_t lines = results / p.pooled_sizes[2],
                bytes = p.averages ? bytes_of(job.output_type) : 1;
  // A group of large planes is small, so that it stays in L2.
  const int64_t most = plane <= 4096 ? kPlaneGroup : kSide;
  const int64_t readable = lesser(end, p.outer - (kSide - 1) / plane);
  std::vector<uint8_t> codes(readable - first >= kSide ? most * plane : 0);
  std::vector<char> pooled(codes.empty() ? 0 : most * results * bytes);
  float scales[kPlaneGroup] = {job.scales[0]}, zeros[kPlaneGroup] = {job.zeros[0]};
  uint8_t flips[kPlaneGroup] = {job.flips[0]};
  PoolingJob group = job;
  group.codes = codes.data(), group.pooling.outer = 1, group.period = 1;
  group.scales = scales, group.zeros = zeros, group.flips = flips;
  const int64_t run = greater<int64_t>(job.period / results, 1);
  int64_t channel = first / run % job.channels, left = run - first % run;
  for (int64_t count; readable - first >= kSide; first += count) {
    count = group.pooling.inner = lesser(most, (readable - first) / kSide * kSide);
    for (int64_t i = 0; i < count && job.channels > 1; ++i) {
      scales[i] = job.scales[channel], zeros[i] = job.zeros[channel], flips[i] = job.flips[channel];
      if (--left > 0) continue;
      left = run, channel = channel + 1 == job.channels ? 0 : channel + 1;
    }
    if (job.channels > 1) group.channels = count;
    const uint8_t* const from = job.codes + first * plane;
    char* const out = static_cast<char*>(job.output) + first * results * bytes;
    transpose_planes(from, plane, count, codes.data());
    // While the loop reads this copy, it fetches the planes that come next.
    group.lead = reinterpret_cast<uintptr_t>(from) - reinterpret_cast<uintptr_t>(group.codes) +
                 greater(count * plane, kPoolingLead);
    group.output = results == 1 ? out : pooled.data();
    loop(group, 0, lines);
    if (results == 1) continue;
    (bytes == 1   ? transpose_results<1>
     : bytes == 2 ? transpose_results<2>
                  : transpose_results<4>)(pooled.data(), results, count, out);
  }
  loop(job, first * lines, end * lines);
}

}  // namespace fewbits::quant::cpu
