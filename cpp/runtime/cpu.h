// This file chooses the instruction set that the CPU kernels use.
//
// A file named *.isa.cpp is compiled once for each set, with FEWBITS_ISA naming the namespace that
// it must put everything in. It may use no inline function that is not always inlined (so no
// standard containers or algorithms): the linker could keep the AVX-512 copy for everyone.
#pragma once

#include <string>
#include <vector>

namespace fewbits::runtime {

enum class Isa { kBaseline, kAvx2, kAvx512, kNeon };

// Returns the best set that this CPU has, unless FEWBITS_CPU_ISA or force_isa chose another.
Isa active_isa();
void force_isa(const std::string& name);
std::string isa_name(Isa isa);
std::vector<Isa> supported_isas();

}  // namespace fewbits::runtime

// FB_FOR_EACH_ISA(declaration) declares something in every set's namespace, and FB_ACTIVE_ISA(name)
// is the active set's definition of it.
// clang-format off
#if defined(__x86_64__)
#define FB_FOR_EACH_ISA(...) \
  namespace baseline { __VA_ARGS__; } namespace avx2 { __VA_ARGS__; } namespace avx512 { __VA_ARGS__; }
#define FB_ACTIVE_ISA(name) \
  (::fewbits::runtime::active_isa() == ::fewbits::runtime::Isa::kAvx512 ? avx512::name : \
   ::fewbits::runtime::active_isa() == ::fewbits::runtime::Isa::kAvx2 ? avx2::name : baseline::name)
#elif defined(__aarch64__)
#define FB_FOR_EACH_ISA(...) namespace baseline { __VA_ARGS__; } namespace neon { __VA_ARGS__; }
#define FB_ACTIVE_ISA(name) \
  (::fewbits::runtime::active_isa() == ::fewbits::runtime::Isa::kNeon ? neon::name : baseline::name)
#else
#define FB_FOR_EACH_ISA(...) namespace baseline { __VA_ARGS__; }
#define FB_ACTIVE_ISA(name) (baseline::name)
#endif
// clang-format on
