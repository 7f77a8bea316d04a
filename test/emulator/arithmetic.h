// Emulates the instructions that one lane does on its own registers.
#pragma once

#include <cfenv>

#include "machine.h"

// Sets the result to compute(a, b, c, d), with the sources extended as `type` says.
template <class Compute>
bool on_words(Instruction& op, Type type, Compute compute) {
  int from[4];
  for (size_t i = 0; i < 4; ++i) from[i] = op.operands[std::min(i + 1, op.operands.size() - 1)][0];
  return op.for_each_lane([=, to = op.operands[0][0]](Warp& warp, int lane) {
    const auto source = [&](int i) { return type.whole(warp.registers[from[i]][lane]); };
    warp.registers[to][lane] = compute(source(0), source(1), source(2), source(3));
  });
}

#define WORDS(name, result) \
  if (op.starts(name))      \
  return on_words(op, type, [=](Word a, Word b, Word c, Word d) { return Word(result); })

inline Word permute(Word a, Word b, Word selectors) {
  Word result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const uint8_t byte = (b << 32 | a) >> (selectors & 7) * 8;
    result |= Word(selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

inline Word look_up_logic(Word a, Word b, Word c, Word table) {
  Word result = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return result;
}

inline Word ones(Word count) { return count >= 64 ? ~Word{0} : (Word{1} << count) - 1; }

inline Word reversed_bits(Word a) {
  Word result = 0;
  for (int i = 0; i < 32; ++i) result |= (a >> i & 1) << (31 - i);
  return result;
}

inline Word dot_bytes(Word a, Word b, Type of_a, Type of_b) {
  Word sum = 0;
  for (int i = 0; i < 32; i += 8)
    sum += Type{of_a.kind, 8}.whole(a >> i) * Type{of_b.kind, 8}.whole(b >> i);
  return sum;
}

inline bool decode_integer(Instruction& op) {
  const Type type = op.types[0], last = op.types.back();
  const bool is_signed = type.kind == 's';
  const auto wide = [=](Word x) { return is_signed ? __int128{int64_t(x)} : __int128{x}; };
  const auto amount = [=](Word x) { return std::min<Word>(uint32_t(x), 64); };
  if (op.has("cc") || op.has("sat")) return false;
  if (op.starts("mad.wide")) {
    return op.for_each_lane([&op, type](Warp& w, int l) {
      op.at(w, l, 0) = type.whole(op.at(w, l, 1)) * type.whole(op.at(w, l, 2)) + op.at(w, l, 3);
    });
  }
  WORDS("add.", a + b);
  WORDS("sub.", a - b);
  WORDS("mul.hi", wide(a) * wide(b) >> type.bits);
  WORDS("mul.", a * b);
  WORDS("mad.lo", a * b + c);
  WORDS("div.", b ? wide(a) / wide(b) : -1);
  WORDS("rem.", b ? wide(a) % wide(b) : -1);
  WORDS("neg.", -a);
  WORDS("abs.", wide(a) < 0 ? -a : a);
  WORDS("min.s32.relu", std::max(std::min(int32_t(a), int32_t(b)), 0));
  WORDS("min.", std::min(wide(a), wide(b)));
  WORDS("max.", std::max(wide(a), wide(b)));
  WORDS("and.", a & b);
  WORDS("or.", a | b);
  WORDS("xor.", a ^ b);
  WORDS("not.", type.whole(~a));
  WORDS("shl.", wide(a) << amount(b));
  WORDS("shr.", wide(a) >> amount(b));
  WORDS("shf.l.wrap", (b << 32 | a) << c % 32 >> 32);
  WORDS("shf.r.wrap", (b << 32 | a) >> c % 32);
  WORDS("lop3.", look_up_logic(a, b, c, d));
  WORDS("brev.b32", reversed_bits(a));
  WORDS("bfind.shiftamt.u32", a ? __builtin_clz(a) : -1);
  WORDS("popc.", __builtin_popcountll(a));
  WORDS("clz.", a ? __builtin_clzll(a) - (64 - type.bits) : type.bits);
  WORDS("bfe.", c ? (Type{type.kind, int(c)}.whole(wide(a) >> amount(b))) : 0);
  WORDS("bfi.", (b & ~(ones(d) << c)) | (a & ones(d)) << c);
  WORDS("dp4a.", c + dot_bytes(a, b, type, last));
  if (op.words.size() == 2) WORDS("prmt.", permute(a, b, c));
  return false;
}

// A double holds the result closely enough that rounding it again changes nothing.
template <class Compute>
bool on_reals(Instruction& op, Compute compute) {
  const Type type = op.types[0];
  return on_words(op, {'u', 64}, [=](Word a, Word b, Word c, Word) {
    Word result = 0;
    for (int at = 0; at < type.count * type.bits; at += type.bits) {
      const auto real = [&](Word word) { return type.real(word >> at); };
      result |= type.rounded(compute(real(a), real(b), real(c))) << at;
    }
    return result;
  });
}

#define REALS(name, result) \
  if (op.starts(name))      \
  return on_reals(op, [=](double a, double b, double c) { return double(result); })

// The values are volatile, so that the compiler leaves the arithmetic between the changes of mode.
inline float directed_fma(int mode, float a, float b, float c) {
  volatile float first = a, result;
  std::fesetround(mode);
  result = std::fmaf(first, b, c);
  std::fesetround(FE_TONEAREST);
  return result;
}

inline bool decode_float(Instruction& op) {
  const bool keeps_nan = op.has("NaN"), is_single = op.types[0].bits == 32;
  if (op.has("sat")) return false;
  if (op.has("rz") || op.has("rm") || op.has("rp")) {
    const int mode = op.has("rz") ? FE_TOWARDZERO : op.has("rm") ? FE_DOWNWARD : FE_UPWARD;
    if (is_single) REALS("fma.", directed_fma(mode, a, b, c));
    if (is_single) REALS("add.", directed_fma(mode, a, 1, b));
    return false;
  }
  REALS("add.", a + b);
  REALS("sub.", a - b);
  REALS("mul.", a * b);
  REALS("fma.", is_single ? std::fmaf(a, b, c) : std::fma(a, b, c));
  REALS("div.", a / b);
  REALS("rcp.approx.ftz", std::fabs(a) > 0x1p126 ? 0 * (1 / a) : 1 / a);
  REALS("rcp.", 1 / a);
  REALS("rsqrt.approx", 1 / std::sqrt(a));
  REALS("sqrt.", std::sqrt(a));
  REALS("ex2.", std::exp2(a));
  REALS("neg.", -a);
  REALS("abs.", std::fabs(a));
  REALS("copysign.", std::copysign(b, a));
  if (op.has("xorsign")) {
    REALS("max.NaN", std::isunordered(a, b)
                         ? NAN
                         : std::copysign(std::fmax(std::fabs(a), std::fabs(b)), a * b));
    REALS("min.NaN", std::isunordered(a, b)
                         ? NAN
                         : std::copysign(std::fmin(std::fabs(a), std::fabs(b)), a * b));
    return false;
  }
  REALS("min.", keeps_nan && std::isunordered(a, b) ? NAN : std::fmin(a, b));
  REALS("max.", keeps_nan && std::isunordered(a, b) ? NAN : std::fmax(a, b));
  return false;
}

inline bool decode_comparison(Instruction& op) {
  // Each comparison has a bit for less, equal, greater and unordered.
  static const std::map<std::string, int> kOutcomes = {
      {"lt", 1},   {"eq", 2},   {"le", 3},  {"gt", 4},   {"ne", 5},   {"ge", 6},
      {"num", 7},  {"nan", 8},  {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12},
      {"neu", 13}, {"geu", 14}, {"lo", 1},  {"ls", 3},   {"hi", 4},   {"hs", 6}};
  if (op.operands.size() != 3 || op.operands[0].size() != 1) return false;
  const Type type = op.types[0];
  const int wanted = kOutcomes.at(op.words[1]);
  const auto compare = [](auto a, auto b) { return a < b ? 1 : a == b ? 2 : a > b ? 4 : 8; };
  WORDS("setp.", 0 != (wanted & (type.kind == 'f'   ? compare(type.real(a), type.real(b))
                                 : type.kind == 's' ? compare(int64_t(a), int64_t(b))
                                                    : compare(a, b))));
  return false;
}

inline bool decode_conversion(Instruction& op) {
  const Type to = op.types[0], from = op.types[1], type{'u', 64};
  const bool saturates = op.has("satfinite");
  const auto byte = [low = to.kind == 's' ? -128 : 0](Word word) -> Word {
    return uint8_t(std::clamp(int32_t(word), low, low + 255));
  };
  REALS("cvt.sat.f32.f32", a > 0 ? std::fmin(a, 1) : 0);
  if (to.bits == 8) WORDS("cvt.pack.sat", c << 16 | byte(a) << 8 | byte(b));
  if (op.has("rz") || op.has("rm") || op.has("rp") || op.has("sat") || op.has("relu")) return false;
  if (to.kind != 'f' && from.kind != 'f') WORDS("cvt.", to.whole(from.whole(a)));
  double (*whole)(double) = [](double x) { return x; };
  if (op.has("rni")) whole = std::nearbyint;
  if (op.has("rzi")) whole = std::trunc;
  if (op.has("rmi")) whole = std::floor;
  if (op.has("rpi")) whole = std::ceil;
  const auto convert = [=](Word word) -> Word {
    const double value = whole(from.real(word));
    if (to.kind == 'f') return to.rounded(value, saturates);
    const __int128 top = ones(to.bits - (to.kind == 's'));
    const __int128 whole_value = std::isnan(value) ? 0 : std::clamp(value, -1e30, 1e30);
    return std::clamp<__int128>(whole_value, to.kind == 's' ? -top - 1 : 0, top);
  };
  if (from.count == 2) WORDS("cvt.", convert(a >> from.bits) << to.bits | convert(a));
  WORDS("cvt.", to.count == 2 ? convert(a) << to.bits | convert(b) : convert(a));
  return false;
}

// It may also join registers into one, or split one.
inline bool decode_move(Instruction& op) {
  return op.for_each_lane([&op](Warp& warp, int lane) {
    const int bits = op.types[0].bits, sources = op.operands[1].size(),
              results = op.operands[0].size();
    Word word = 0;
    for (int i = 0; i < sources; ++i) {
      word |= (op.at(warp, lane, 1, i) & ones(bits / sources)) << i * bits / sources;
    }
    for (int i = 0; i < results; ++i) {
      op.at(warp, lane, 0, i) = word >> i * bits / results & ones(bits / results);
    }
  });
}

inline bool decode_arithmetic(Instruction& op) {
  if (op.types.empty()) return false;
  const Type type{'u', 64};
  WORDS("selp.", c & 1 ? a : b);
  WORDS("cvta.to.shared", uint32_t(a));
  WORDS("cvta.to.local", uint32_t(a));
  WORDS("cvta.shared", kSharedWindow | uint32_t(a));
  WORDS("cvta.local", kLocalWindow | uint32_t(a));
  WORDS("cvta.", a);
  WORDS("mapa.", (a & 0xffffff) | b << 24);
  if (op.starts("mov.")) return decode_move(op);
  if (op.starts("cvt.")) return decode_conversion(op);
  if (op.starts("setp.")) return decode_comparison(op);
  return op.types[0].kind == 'f' ? decode_float(op) : decode_integer(op);
}
