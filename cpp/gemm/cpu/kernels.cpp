#include "gemm/cpu/kernels.h"

#include <array>

namespace fewbits::gemm::cpu {

// clang-format off
FB_FOR_EACH_ISA(extern const DotLoops kDotLoops)
namespace avxvnni { extern const DotLoops kDotLoops; }
namespace avx512 { extern const DotLoops kDotLoops; }
namespace amx { extern const TileLoops kTileLoops; }
namespace amx_model { extern const DotLoops kDotLoops; extern const TileLoops kTileLoops; }
// clang-format on

namespace {

using runtime::Isa;

const DotLoops& dot_loops(Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::kAvx512) return avx512::kDotLoops;
  if (isa == Isa::kAmxModel) return amx_model::kDotLoops;
#endif
#if defined(FEWBITS_HAS_AMX)
  if (isa == Isa::kAvxVnni) return avxvnni::kDotLoops;
#endif
  return FB_OF_WIDTH(isa, kDotLoops);
}

const TileLoops* tile_loops([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::kAmxModel) return &amx_model::kTileLoops;
#endif
#if defined(FEWBITS_HAS_AMX)
  if (isa == Isa::kAmx) return &amx::kTileLoops;
#endif
  return nullptr;
}

auto kernels_of_every_isa() {
  std::array<Kernels, static_cast<int>(Isa::kNeon) + 1> all;
  for (size_t index = 0; index < all.size(); ++index) {
    const Isa isa = static_cast<Isa>(index);
    all[index] = {FB_OF_WIDTH(runtime::width_of(isa), kVectorLoops),
                  dot_loops(runtime::without_tiles(isa)), tile_loops(isa)};
  }
  return all;
}

}  // namespace

const Kernels& active_kernels() {
  static const auto all = kernels_of_every_isa();
  return all[static_cast<int>(runtime::active_isa())];
}

}  // namespace fewbits::gemm::cpu
