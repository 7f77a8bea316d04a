#include "gemm/cpu/isa/dequantize.h"
#include "gemm/cpu/isa/finish.h"
#include "gemm/cpu/isa/gemv_levels.h"
#include "gemm/cpu/isa/tile.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {
namespace {

void decode(const Format& format, Rows<const uint8_t> codes, int rows, int count, Rows<float> out) {
  if (format.decoder != Format::Decoder::kWide) {
    return with_decoder<DecodeRows>(format, codes, rows, count, out);
  }
  (format.codec ? DecodeRows<WideDecoder<false>>::run : DecodeRows<WideDecoder<true>>::run)(
      format, codes, rows, count, out);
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
const VectorLoops kVectorLoops = {
    kLanes, kPanelVectors * kLanes, /*takes_packed_zeros=*/kLanes == 16,
    prepare_format, decode, combine, decode_under,
#if defined(__AVX512F__)
    dequantize_to_floats, dequantize_to_bfloat16,
#elif defined(__AVX2__)
    dequantize_to_floats, nullptr,
#else
    nullptr, nullptr,
#endif
    to_bfloat16, to_halfwords, least_size, find_tiny,
    unpack, interleave_bytes, transpose,
    multiply_floats<>, multiply_row<>, multiply_row_exactly, add_to_wide, wide_to_floats,
    codes_per_lane, permute_tokens<>, are_moderate, gemv_any_floats, gemv_any_microscaled,
    add_dot_products,
    finish, finish_in_place,
};
// clang-format on

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
