// The first write to each page of a new tensor is a fault, and with pages of 4 KB those take
// several times as long as the kernel that fills them.
#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace fewbits::runtime {

// From this size on, malloc maps new pages for each allocation.
inline constexpr int64_t kAlwaysMappedBytes = 32 << 20;

// Advises the system to use huge pages for memory that is about to be written in full.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fewbits::runtime
