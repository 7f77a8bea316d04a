// Implements PTX's types as bits in a 64-bit register. Nothing here is shared with the library.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>

using Word = uint64_t;

inline void expect(bool holds, const char* fault) {
  if (!holds) throw std::runtime_error(fault);
}

template <class To, class From>
To same_bits(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

struct Type {
  char kind = 0;  // 's', 'u' or 'f'
  int bits = 0, mantissa = 0;
  int count = 1;  // 2 for a packed pair

  Word whole(Word word) const {
    const int spare = 64 - bits;
    return kind == 's' ? static_cast<int64_t>(word << spare) >> spare : word << spare >> spare;
  }

  int bias() const { return (1 << (bits - mantissa - 2)) - 1; }
  bool has_infinity() const { return !(bits == 8 && mantissa == 3); }

  double real(Word word) const {
    if (kind != 'f') return kind == 's' ? double(int64_t(whole(word))) : double(whole(word));
    if (bits == 64) return same_bits<double>(word);
    if (bits == 32) return same_bits<float>(word >> (23 - mantissa) << (23 - mantissa));
    const int ones = (1 << (bits - 1)) - 1, size = word & ones, exponent = size >> mantissa;
    const int fraction = size % (1 << mantissa);
    double value = std::ldexp(fraction + ((exponent > 0) << mantissa),
                              std::max(exponent, 1) - bias() - mantissa);
    if (has_infinity() && exponent == ones >> mantissa) value = fraction ? NAN : INFINITY;
    if (size == ones) value = NAN;
    return word >> (bits - 1) & 1 ? -value : value;
  }

  // Rounds to nearest even.
  Word rounded(double value, bool saturate = false) const {
    if (bits == 64) return same_bits<Word>(value);
    const Word ones = (Word{1} << (bits - 1)) - 1;
    if (std::isnan(value)) return ones;
    if (bits == 32) return same_bits<Word>(static_cast<float>(value));
    const double size = std::min(std::fabs(value), 1e60);
    const int exponent = std::max(size ? std::ilogb(size) : -bias(), 1 - bias());
    const Word steps = std::nearbyint(std::ldexp(size, mantissa - exponent));
    const Word past_finite = has_infinity() ? ones >> mantissa << mantissa : ones;
    const Word code = steps + (Word(exponent + bias() - 1) << mantissa);
    return std::min(code, past_finite - saturate) | Word(std::signbit(value)) << (bits - 1);
  }
};

// `kind` is 0 where the text names no type.
inline Type type_named(std::string text) {
  static const std::map<std::string, Type> kOthers = {
      {"pred", {'u', 1}},     {"e4m3", {'f', 8, 3}},  {"e5m2", {'f', 8, 2}},
      {"f16", {'f', 16, 10}}, {"bf16", {'f', 16, 7}}, {"f32", {'f', 32, 23}},
      {"f64", {'f', 64, 52}}, {"tf32", {'f', 32, 10}}};
  const bool is_pair = text.size() > 2 && text.substr(text.size() - 2) == "x2";
  if (is_pair) text.resize(text.size() - 2);
  Type type;
  if (kOthers.count(text)) type = kOthers.at(text);
  for (int bits : {8, 16, 32, 64}) {
    for (char letter : {'s', 'u', 'b'}) {
      if (text == letter + std::to_string(bits)) type = {letter == 's' ? 's' : 'u', bits};
    }
  }
  type.count = 1 + is_pair;
  return type;
}
