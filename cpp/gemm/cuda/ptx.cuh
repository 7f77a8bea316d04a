// Each PTX instruction that the GEMM kernels use has one small wrapper here. Shared memory is
// addressed by 32-bit offsets.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::ptx {

FB_INLINE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The shuffle tells the compiler that the index is the same in every lane.
FB_INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
FB_INLINE int lane_index() { return threadIdx.x % 32; }

// Waits at a named barrier for some of a block's warps. __syncthreads uses barrier 0.
FB_INLINE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Prefetches into L2. That stays coherent, so it is safe even while another kernel writes there.
FB_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Loads 16 bytes that will not be read again, so they leave L1 to the other operand.
FB_INLINE void load_once(uint32_t (&words)[4], const void* from) {
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

// Loads 16 bytes of shared memory if they are wanted, and otherwise gives any words. Each quarter
// of a warp that has such a lane takes a cycle.
FB_INLINE void load_if(bool is_wanted, uint32_t* words, uint32_t address) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "setp.ne.u32 wanted, %5, 0;\n"
      "@wanted ld.shared.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
      : "r"(address), "r"(uint32_t{is_wanted}));
}

// Starts one thread's asynchronous copy (sm_80). Bytes past `valid_bytes` are filled with zeros.
// If none is valid, `from` may be anything.
FB_INLINE void copy_16_bytes(uint32_t to, const void* from, int valid_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid_bytes)
               : "memory");
}

// Copies one element of 4 or 8 bytes, or writes a zero without reading it.
template <class T>
FB_INLINE void copy_element(T& to, const void* from, bool is_read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(&to)),
               "l"(from), "n"(sizeof(T)), "r"(is_read ? static_cast<int>(sizeof(T)) : 0)
               : "memory");
}

// Multiplies 16 rows by 8 columns by 8 of K, in float64. With g = lane / 4 and t = lane % 4, a lane
// gives (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4) of A, and (g, t) and (g, t + 4) of B.
FB_INLINE void multiply_doubles(double* sums, const double (&a)[4], const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
  FB_UNROLL
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(b[i / 2]));
  }
#endif
}

FB_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
FB_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four blocks of 8 rows by 16 bytes. Lane l names row l % 8 of block l / 8.
FB_INLINE void load_matrices(uint32_t (&words)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// Does the same, but transposes each block as 8 x 8 pairs of bytes.
FB_INLINE void load_transposed_matrices(uint32_t (&words)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// Adds x y to `sum`, modulo 2^32. From C++, the compiler would work out many products first, and
// spill them.
FB_INLINE void add_product(int32_t& sum, uint32_t x, uint32_t y) {
  asm volatile("mad.lo.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(y));
}

// Byte i of the result is the one of `high` and `low` that nibble i of `selectors` names.
FB_INLINE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// Returns one half of a word, in both halves. Written so, it becomes part of the instruction that
// uses it.
FB_INLINE uint32_t half_twice(uint32_t word, bool is_high) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(is_high ? high : low));
  return word;
}

// Returns (x & mask) ^ y. From C++ with two constants, the compiler would take two instructions.
FB_INLINE uint32_t and_xor(uint32_t x, uint32_t mask, uint32_t y) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(x), "r"(mask), "r"(y));
  return result;
}

// Returns x y + z, on two float16 or two bfloat16 numbers.
template <bool kHalf>
FB_INLINE uint32_t fma_pairs(uint32_t x, uint32_t y, uint32_t z) {
  uint32_t result;
  if constexpr (kHalf) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  }
  return result;
}

// Packs two saturated bytes, with the first in the low one. ptxas fuses this with two conversions
// from float into one instruction.
template <bool kSigned>
FB_INLINE uint32_t saturated_bytes(int32_t first, int32_t second) {
  uint32_t pair;
  if constexpr (kSigned) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(second), "r"(first));
  } else {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(second), "r"(first));
  }
  return pair;
}

// Rounds two floats to float16 or bfloat16, with the first in the low half. An infinity becomes the
// largest finite value, and a NaN stays.
template <bool kHalf>
FB_INLINE uint32_t finite_pair(float first, float second) {
  uint32_t pair;
  if constexpr (kHalf) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// These two add to global memory, and do not wait for it. The first takes the bits of four floats,
// and flushes subnormal numbers.
FB_INLINE void add_to(float* totals, uint4 four) {
  const float x[] = {bit_cast<float>(four.x), bit_cast<float>(four.y), bit_cast<float>(four.z),
                     bit_cast<float>(four.w)};
#if __CUDA_ARCH__ == 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(totals), "f"(x[0]), "f"(x[1]),
               "f"(x[2]), "f"(x[3])
               : "memory");
#else
  for (int i = 0; i < 4; ++i)
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(totals + i), "f"(x[i]) : "memory");
#endif
}
FB_INLINE void add_to(int64_t* total, int64_t x) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(total), "l"(x) : "memory");
}

// What a thread wrote before it stored a value is visible to one that has waited for that value.
// A whole warp waits together, or else the compiler would stop using its uniform registers.
FB_INLINE void store_releasing(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
FB_INLINE void wait_for_value(const uint64_t* flag, uint64_t value) {
  uint64_t found;
  do {
    asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(found) : "l"(flag) : "memory");
  } while (__any_sync(~0u, found != value));
}

// Clamps x to [-1, 1], and keeps a NaN.
FB_INLINE float within_one(float x) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, 0f3F800000;" : "+f"(x));
#else
  asm("min.NaN.f32 %0, %0, 0f3F800000; max.NaN.f32 %0, %0, 0fBF800000;" : "+f"(x));
#endif
  return x;
}

// The rest needs sm_90.

// Does the reverse of load_matrices for 16-bit elements, and transposes each block if asked.
template <bool kTransposed>
FB_INLINE void store_matrices(uint32_t row, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
#define FB_STORE(form)                                           \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form              \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), \
               "r"(a), "r"(b), "r"(c), "r"(d)                    \
               : "memory")
  if constexpr (kTransposed) {
    FB_STORE(".trans");
  } else {
    FB_STORE("");
  }
#undef FB_STORE
}

// Returns the address of the same place in another block of the cluster.
FB_INLINE uint32_t address_in_block(uint32_t rank, const void* own) {
  uint32_t twin;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(shared_address(own)), "r"(rank));
  return twin;
}

// An mbarrier in shared memory. A phase ends once its arrivals and its expected bytes are all in.
struct Barrier {
  uint64_t state;

  FB_INLINE void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  // Waits for the phase of that parity to end. On a fresh barrier, parity 1 has ended already.
  FB_INLINE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

  FB_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives once the cp.async copies that this thread has started have landed.
  FB_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  FB_INLINE void arrive_expecting(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Arrives at the barrier with the same address in another block of the cluster.
  FB_INLINE void arrive_in_block(uint32_t rank) {
    const uint32_t twin = address_in_block(rank, this);
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin) : "memory");
  }
};

FB_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FB_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// This orders no memory, so it need not wait for this thread's stores to land.
FB_INLINE void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Stores to an address_in_block without waiting. The bytes count towards a barrier of that block.
FB_INLINE void store_in_block(uint32_t address, uint4 words, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(address),
      "r"(barrier), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

// These two are programmatic dependent launch. Until the wait returns, the previous kernel in the
// stream may still be running.
FB_INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
FB_INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Every thread of a warpgroup must call the same one of these.
template <int kRegisters>
FB_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FB_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes a tensor to TMA, which reads zeros outside the tensor and does not store there.
struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

template <int kCount>
struct TensorMaps {
  TensorMap at[kCount];
};

// Names a box's first element, with the innermost axis first. A map has rank 2 or 5.
template <int kRank>
struct BoxCoord {
  int32_t at[kRank];
};

#define FB_COORD_2(coord) "r"(coord.at[0]), "r"(coord.at[1])
#define FB_COORD_5(coord) FB_COORD_2(coord), "r"(coord.at[2]), "r"(coord.at[3]), "r"(coord.at[4])

FB_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Like prefetch, this is safe while another kernel writes the tensor.
template <int kRank>
FB_INLINE void prefetch_box(const TensorMap& map, BoxCoord<kRank> coord) {
  if constexpr (kRank == 2) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
                 FB_COORD_2(coord));
  } else {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
        FB_COORD_5(coord));
  }
}

#define FB_LOAD_BOX(rank) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"

// Starts a TMA load. With kMulticast, it goes to each block of the cluster that `blocks` names.
template <bool kMulticast, int kRank>
FB_INLINE void load_box(uint32_t to, const TensorMap& map, BoxCoord<kRank> coord, Barrier& barrier,
                        uint16_t blocks) {
#define FB_LOAD(text, COORD)                                                                      \
  asm volatile(text::"r"(to), "l"(&map), "r"(shared_address(&barrier)), "h"(blocks), COORD(coord) \
               : "memory")
  if constexpr (kRank == 2 && kMulticast) {
    FB_LOAD(FB_LOAD_BOX("2d") ".multicast::cluster [%0], [%1, {%4, %5}], [%2], %3;", FB_COORD_2);
  } else if constexpr (kRank == 2) {
    FB_LOAD(FB_LOAD_BOX("2d") " [%0], [%1, {%4, %5}], [%2];", FB_COORD_2);
  } else if constexpr (kMulticast) {
    FB_LOAD(FB_LOAD_BOX("5d") ".multicast::cluster [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;",
            FB_COORD_5);
  } else {
    FB_LOAD(FB_LOAD_BOX("5d") " [%0], [%1, {%4, %5, %6, %7, %8}], [%2];", FB_COORD_5);
  }
}

// Names the start of a box of patches. `at` has its channel, the corner of the first pixel's filter
// (width first), and its image. Each pixel is read `shifts` further on.
struct Im2colCoord {
  int32_t at[5];
  uint16_t shifts[3];
};

template <bool kMulticast>
FB_INLINE void load_box(uint32_t to, const TensorMap& map, Im2colCoord coord, Barrier& barrier,
                        uint16_t blocks) {
#define FB_PATCHES(coord) \
  FB_COORD_5(coord), "h"(coord.shifts[0]), "h"(coord.shifts[1]), "h"(coord.shifts[2])
#define FB_OPERANDS " [%0], [%1, {%4, %5, %6, %7, %8}], [%2], {%9, %10, %11}"
  if constexpr (kMulticast) {
    FB_LOAD(FB_LOAD_BOX("5d") ".im2col.multicast::cluster" FB_OPERANDS ", %3;", FB_PATCHES);
  } else {
    FB_LOAD(FB_LOAD_BOX("5d") ".im2col" FB_OPERANDS ";", FB_PATCHES);
  }
#undef FB_OPERANDS
#undef FB_PATCHES
#undef FB_LOAD
}

template <int kRank>
FB_INLINE void store_box(const TensorMap& map, BoxCoord<kRank> coord, uint32_t from) {
  if constexpr (kRank == 2) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map),
        "r"(from), FB_COORD_2(coord)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
            "l"(&map),
        "r"(from), FB_COORD_5(coord)
        : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

#undef FB_LOAD_BOX
#undef FB_COORD_5
#undef FB_COORD_2

// Waits until all but the last kPending of this thread's boxes have left shared memory.
template <int kPending>
FB_INLINE void wait_for_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Orders ordinary accesses to shared memory before those of TMA and wgmma, which a barrier alone
// does not. It is needed both after stores that they will read, and after loads of what they will
// overwrite.
FB_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FB_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FB_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
FB_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the use of a sum across a wgmma fence or wait.
FB_INLINE void hold(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
FB_INLINE void hold(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }
FB_INLINE void hold(int32_t& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// Keeps the compiler from working an offset out again wherever it is used.
FB_INLINE void hold(uint64_t& offset) { asm("" : "+l"(offset)); }

template <class Sum, int kCount>
FB_INLINE void hold(Sum (&sums)[kCount]) {
  FB_UNROLL
  for (int index = 0; index < kCount; ++index) hold(sums[index]);
}

}  // namespace fewbits::ptx
