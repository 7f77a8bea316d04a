#include "gemm/cpu/bfloat16_form.h"

#include <algorithm>
#include <cmath>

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
  if (format.decoder == Format::Decoder::kWide && format.codec && !format.is_integer)
    return format.codec->mantissa + 1;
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
    if (may_defer) return Bfloat16Form::kSplitsGlobalScale;
  }
  return may_defer && digits <= kBfloat16Digits && scales.column.is_constant()
             ? Bfloat16Form::kSplitsScales
             : Bfloat16Form::kRounded;
}

SplitOperand::SplitOperand(const Kernels& kernels, const Factor& operand, Bfloat16Form form)
    : multiplied_(with_part(operand, form, ScalePart::kPower)),
      deferred_(with_part(operand, form, ScalePart::kMantissa)),
      multiplied(kernels, multiplied_,
                 form == Bfloat16Form::kSplitsScales ? ScalePart::kPower : ScalePart::kWhole),
      deferred(kernels, deferred_,
               form == Bfloat16Form::kSplitsScales ? ScalePart::kMantissa : ScalePart::kWhole) {}

Factor SplitOperand::with_part(const Factor& operand, Bfloat16Form form, ScalePart part) {
  if (form == Bfloat16Form::kSplitsScales) return operand;
  const bool is_power = part == ScalePart::kPower;
  Factor found = is_power ? operand : Factor{{{}, {}, {}, nullptr}, {}, {}};
  if (form == Bfloat16Form::kSplitsGlobalScale) {
    float& own = is_power ? global_power_ : global_mantissa_;
    own = part_of(*operand.global_scale, part);
    found.global_scale = &own;
  }
  return found;
}

}  // namespace fewbits::gemm::cpu
