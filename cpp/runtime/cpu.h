// This file chooses the instruction set that the CPU kernels use.
//
// A file named *.isa.cpp is compiled once for each width of vector, and one named *.dot.cpp once
// for each integer dot product as well. FEWBITS_ISA names the namespace that it must put everything
// in. It may use no inline function that is not always inlined (so no standard containers or
// algorithms): the linker could keep the AVX-512 copy for everyone.
#pragma once

#include <string>
#include <vector>

namespace fewbits::runtime {

enum class Isa {
  kBaseline,
  kAvx2,
  kAvxVnni,
  kAvx512Bw,
  kAvx512,  // This has VNNI.
  kAmx,
  kAmxModel,  // Plain code stands in for the tile instructions, so that any x86 CPU can test AMX.
  kNeon,
};

// Returns the best set that this CPU has, unless FEWBITS_CPU_ISA or force_isa chose another.
Isa active_isa();
void force_isa(const std::string& name);
std::string isa_name(Isa isa);
// Returns them from the slowest to the fastest, without the model.
const std::vector<Isa>& supported_isas();

// Returns the set whose vector instructions `isa` uses, beside any tile instructions.
Isa without_tiles(Isa isa);
// Returns the plainest set whose vectors are as wide as those of `isa`.
Isa width_of(Isa isa);

}  // namespace fewbits::runtime

// FB_FOR_EACH_ISA(declaration) declares something in every width's namespace. FB_OF_WIDTH(width,
// name) is one width's definition of it, and FB_ACTIVE_ISA(name) is the active one's.
// clang-format off
#if defined(__x86_64__)
#define FB_FOR_EACH_ISA(...) \
  namespace baseline { __VA_ARGS__; } namespace avx2 { __VA_ARGS__; } namespace avx512bw { __VA_ARGS__; }
#define FB_OF_WIDTH(width, name) \
  (width == ::fewbits::runtime::Isa::kAvx512Bw ? avx512bw::name : \
   width == ::fewbits::runtime::Isa::kAvx2 ? avx2::name : baseline::name)
#elif defined(__aarch64__)
#define FB_FOR_EACH_ISA(...) namespace baseline { __VA_ARGS__; } namespace neon { __VA_ARGS__; }
#define FB_OF_WIDTH(width, name) (width == ::fewbits::runtime::Isa::kNeon ? neon::name : baseline::name)
#else
#define FB_FOR_EACH_ISA(...) namespace baseline { __VA_ARGS__; }
#define FB_OF_WIDTH(width, name) (baseline::name)
#endif
#define FB_ACTIVE_ISA(name) \
  FB_OF_WIDTH(::fewbits::runtime::width_of(::fewbits::runtime::active_isa()), name)
// clang-format on
