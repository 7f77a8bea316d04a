#include "quant/host_codec.h"

#include <type_traits>

#include "runtime/errors.h"

namespace fewbits::quant {
namespace {

// Writes the entries as bit patterns, since NaN and infinity have no literals. Returns the
// expression for the array.
template <class Entry>
std::string define_array(std::string& text, const std::string& name, const char* type,
                         const std::vector<Entry>& entries) {
  using Bits = std::conditional_t<sizeof(Entry) == 8, uint64_t, uint32_t>;
  // The entries are written as bits. nvcc would refuse a cast of their address in an initializer.
  text += concat("static __device__ const union { uint", 8 * sizeof(Entry), "_t bits[",
                 entries.size(), "]; ", type, " values[", entries.size(), "]; } ", name, " = {{");
  for (Entry entry : entries) text += std::to_string(bit_cast<Bits>(entry)) + "u,";
  text += "}};\n";
  return concat(name, ".values,");
}

}  // namespace

std::string literal(double value) { return concat(std::hexfloat, value); }

HostCodec::HostCodec(const numeric::Codec& fields, TableData tables)
    : codec(fields), tables_(std::move(tables)) {
  require(codec.bits >= 1 && codec.bits <= 32, "a codec has 1 to 32 bits, not ", codec.bits);
  require(codec.rounding != numeric::Rounding::kStochastic ||
              (codec.random_bits >= 1 && codec.random_bits <= 32),
          "stochastic rounding has 1 to 32 random bits, not ", codec.random_bits);
  if (codec.kind != numeric::Kind::kTable) return;
  for (size_t size :
       {tables_.value_of_code.size(), tables_.code_of_rank.size(), tables_.value_of_rank.size(),
        tables_.float_thresholds.size(), tables_.double_thresholds.size()}) {
    require(size == uint64_t{1} << codec.bits, "a table's arrays have an entry for each code");
  }
  codec.table = {tables_.value_of_code.data(), tables_.code_of_rank.data(),
                 tables_.value_of_rank.data(), tables_.float_thresholds.data(),
                 tables_.double_thresholds.data()};
}

std::string HostCodec::source(const std::string& name) const {
  std::string text;
  const std::string fields = initializer(name, text);
  return concat(text, "FB_INLINE fewbits::numeric::Codec ", name, "() {\n  return ", fields,
                ";\n}\n");
}

std::string HostCodec::constant(const std::string& name) const {
  std::string text;
  const std::string fields = initializer(name, text);
  return concat(text, "static __device__ const fewbits::numeric::Codec ", name, " = ", fields,
                ";\n");
}

std::string HostCodec::initializer(const std::string& name, std::string& text) const {
  std::string table;
  if (codec.kind == numeric::Kind::kTable) {
    table += define_array(text, name + "_value_of_code", "float", tables_.value_of_code);
    table += define_array(text, name + "_code_of_rank", "int32_t", tables_.code_of_rank);
    table += define_array(text, name + "_value_of_rank", "float", tables_.value_of_rank);
    table += define_array(text, name + "_float_thresholds", "float", tables_.float_thresholds);
    table += define_array(text, name + "_double_thresholds", "double", tables_.double_thresholds);
  }
  const numeric::Codec& c = codec;
  return concat("{fewbits::numeric::Kind(", int(c.kind), "), fewbits::numeric::Rounding(",
                int(c.rounding), "), ", c.random_bits, ", fewbits::numeric::Overflow(",
                int(c.overflow), "), ", c.bits, ", ", c.is_signed, ", ", c.needs_double, ", ",
                literal(c.lowest), ", ", literal(c.highest), ", ", c.nan_code, ", ",
                c.infinity_code, ", ", c.mantissa, ", ", c.min_exponent, ", ", c.max_exponent, ", ",
                c.has_subnormals, ", ", c.has_zero, ", ", c.has_negative_zero, ", ", c.fraction,
                ", ", c.negative_infinity_code, ", ", literal(c.least_input), ", ",
                literal(c.most_input), ", {", table, "}}");
}

}  // namespace fewbits::quant
