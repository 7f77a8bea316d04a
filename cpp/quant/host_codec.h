// A HostCodec is a numeric::Codec that owns its tables, and can be written out for NVRTC.
#pragma once

#include <string>
#include <vector>

#include "numeric/codec.h"

namespace fewbits::quant {

struct TableData {
  std::vector<float> value_of_code;
  std::vector<int32_t> code_of_rank;
  std::vector<float> value_of_rank;
  std::vector<float> float_thresholds;
  std::vector<double> double_thresholds;
};

class HostCodec {
 public:
  HostCodec(const numeric::Codec& fields, TableData tables);
  HostCodec(const HostCodec&) = delete;

  // Defines `numeric::Codec name()` at global scope, after numeric/codec.h.
  std::string source(const std::string& name) const;
  // Defines it as a constant called `name`, which other constants can point to.
  std::string constant(const std::string& name) const;
  // Returns the fields in braces, and appends the arrays that they name to `text`.
  std::string initializer(const std::string& name, std::string& text) const;

  numeric::Codec codec;

 private:
  TableData tables_;
};

// Writes a finite number as an exact C++ literal.
std::string literal(double value);

}  // namespace fewbits::quant
