#include "gemm/cpu/isa/finish.h"
#include "gemm/cpu/isa/gemv_levels.h"
#include "gemm/cpu/isa/quarters.h"
#include "gemm/cpu/isa/tile.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {
namespace {

void decode(const Format& format, Rows<const uint8_t> codes, int rows, int count, Rows<float> out) {
  with_decoder<DecodeRows>(format, codes, rows, count, out);
}

int codes_per_lane(const Format& format) { return with_decoder<CodesPerLane>(format); }

void gemv_any_floats(const GemvJob& job, const Format& format, const BlockScales& blocks) {
  with_decoder<GemvFloats>(format, job, blocks);
}

void gemv_any_microscaled(const GemvJob& job, const Format& format, const MicroScales& scales) {
  with_decoder<GemvMicroscaled>(format, job, scales);
}

}  // namespace

// clang-format off
const Kernels kKernels = {
    kLanes, kPanelVectors * kLanes, kIntegersPerWord, kSigns,
    /*has_masked_loads=*/kLanes == 16, /*takes_packed_zeros=*/kLanes == 16,
    prepare_format, decode, combine, decode_under,
    unpack, fill_words, interleave_bytes, transpose, add_up,
    add_row_quarters, add_panel_quarters, add_quarter_products,
    multiply_panel<>, multiply_and_finish,
    gemv_integers<>, codes_per_lane, permute_tokens<>, are_moderate, gemv_any_floats,
    gemv_any_microscaled, add_dot_products,
    finish, finish_in_place,
};
// clang-format on

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
