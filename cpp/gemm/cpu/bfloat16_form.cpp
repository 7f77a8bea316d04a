#include "gemm/cpu/bfloat16_form.h"

#include <algorithm>
#include <cmath>

#include "gemm/cpu/reader.h"

namespace fewbits::gemm::cpu {

namespace {

constexpr int kBfloat16Digits = 8, kFloat32Digits = 24;

// Returns the most significant bits that a value has, or with `is_centred` a difference of two.
int digits_of(const Kernels& kernels, const Element& element, bool is_centred = false) {
  if (is_centred) return element.is_integer() ? element.bits : kFloat32Digits;
  Format format;
  kernels.prepare_format(element, format);
  if (format.decoder == Format::Decoder::kBfloat16) return kBfloat16Digits;
  if (format.decoder == Format::Decoder::kInteger) return format.bits - format.is_signed;
  if (format.decoder != Format::Decoder::kTable) return kFloat32Digits;
  uint32_t mantissas = 1 << (kFloat32Digits - 1);
  for (const float value : format.values) {
    // A subnormal power of two has one digit too.
    if (std::isfinite(value)) mantissas |= bit_cast<uint64_t>(double{value}) >> 29 & 0x7fffff;
  }
  return kFloat32Digits - __builtin_ctz(mantissas);
}

}  // namespace

Bfloat16Form bfloat16_form(const Kernels& kernels, const Factor& operand, bool may_defer) {
  const Matrix &scales = operand.scales, &zeros = operand.zero_points;
  const Element& element = operand.values.element;
  if (operand.is_nested() ||
      (zeros.is_present() && (!zeros.element.is_integer() || zeros.element.bits > element.bits))) {
    return Bfloat16Form::kRounded;
  }
  const int digits = digits_of(kernels, element, zeros.is_present());
  const int of_scales = scales.is_present() ? digits_of(kernels, scales.element) : 1;
  // A power of two adds no digit to a product.
  if (digits + (of_scales > 1 ? of_scales : 0) <= kBfloat16Digits) {
    if (!operand.global_scale) return Bfloat16Form::kExact;
    if (may_defer) return Bfloat16Form::kWithoutGlobalScale;
  }
  return may_defer && digits <= kBfloat16Digits && scales.column.is_constant()
             ? Bfloat16Form::kWithoutScales
             : Bfloat16Form::kRounded;
}

DeferredScales::DeferredScales(const Factor& operand, Bfloat16Form form)
    : multiplied(operand), deferred(operand) {
  deferred.values.element = deferred.zero_points.element = {};
  const bool keeps_global = form == Bfloat16Form::kExact || form == Bfloat16Form::kRounded;
  (keeps_global ? deferred.global_scale : multiplied.global_scale) = nullptr;
  (form == Bfloat16Form::kWithoutScales ? multiplied.scales : deferred.scales).element = {};
}

bool DeferredScales::are_moderate(const Kernels& kernels, const Part& part, int32_t first_row,
                                  int32_t rows) const {
  constexpr int kAtOnce = 512;
  const Reader scales(kernels, deferred.scales, 1, deferred.global_scale);
  if (scales.rows_are_equal()) rows = 1;
  const auto is_moderate = [](float x) {
    return x == 0 || (std::fabs(x) > 0x1p-40f && std::fabs(x) < 0x1p20f);
  };
  float some[kAtOnce + kSpareWords];
  for (int32_t done = 0, count; done < rows; done += count) {
    count = std::min(kAtOnce, rows - done);
    scales.read_entries({part.batch, first_row + done, count, 0, 1}, {some, 1});
    if (!std::all_of(some, some + count, is_moderate)) return false;
  }
  return true;
}

}  // namespace fewbits::gemm::cpu
