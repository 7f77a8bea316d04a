#include "gemm/cpu/isa/gemv_integers.h"
#include "gemm/cpu/isa/sliding.h"
#include "gemm/cpu/isa/tile.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// clang-format off
extern const DotLoops kDotLoops = {
    kIntegersPerWord, kSigns, /*fills_short_runs=*/kLanes == 16 && kIntegersPerWord == 4,
    fill_words, add_up,
    multiply_integers<>, multiply_and_finish<>,
    gemv_integers<>,
#if defined(FB_HAS_BYTE_SHUFFLES)
    prepare_whole_token, gemv_any_wholes,
#else
    nullptr, nullptr,
#endif
    {copy_line, join_rows, add_any_taps, slide},
};
// clang-format on

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
