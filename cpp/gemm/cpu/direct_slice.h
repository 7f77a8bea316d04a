// The direct kernel takes the filters of all the groups a slice at a time.
#pragma once

#include <algorithm>

#include "gemm/cpu/direct_job.h"

namespace fewbits::gemm::cpu {

// A group of the direct kernel has at most this many channels.
inline constexpr int kMostChannels = 64;

// A slice's filters are taken a vector at a time. A vector takes fewer if its groups' words would
// not fit one plane, and a lone group may have several planes.
struct Slice {
  struct Vector {
    int first, count, plane;
  };

  Slice(int64_t index, int32_t n, int filters, int group_words, int lanes)
      : first(static_cast<int32_t>(index) * kSliceFilters),
        count(std::min(kSliceFilters, n - first)) {
    int32_t words[kSliceFilters];  // Each filter's group starts at this word of a pixel.
    for (int i = 0, word = first / filters * group_words, left = filters - first % filters;
         i < count; ++i) {
      words[i] = word;
      if (--left == 0) left = filters, word += group_words;
    }
    const int room = std::max(lanes, group_words);
    for (int i = 0, end, plane = 0; i < count; i = end) {
      end = std::min(i + lanes, count);
      while (words[end - 1] + group_words - words[i] > room) --end;
      if (i == 0 || words[end - 1] + group_words - plane_words[plane] > room) {
        plane = planes;
        for (int word = 0; word < group_words; word += lanes)
          plane_words[planes++] = words[i] + word;
      }
      for (int j = i; j < end; ++j) picks[j] = words[j] - plane_words[plane];
      vectors[vector_count++] = {i, end - i, plane};
    }
  }

  const int32_t first, count;
  int vector_count = 0, planes = 0;
  Vector vectors[kSliceFilters];
  int32_t picks[kSliceFilters + kSpareWords] = {};
  // Each plane starts at this word of a pixel.
  int32_t plane_words[kSliceFilters * kMostChannels / 4];
};

}  // namespace fewbits::gemm::cpu
