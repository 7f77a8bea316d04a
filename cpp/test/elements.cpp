#include "test/elements.h"

#include <cmath>

#include "layout/names.h"

namespace fewbits::test {

using namespace layout;

namespace {

// Returns a double that any narrower type rounds as it would the integer itself.
double round_to_odd(Wide number) {
  constexpr Wide kExact = Wide{1} << 53;
  int dropped = 0;
  for (; number > kExact || number < -kExact; ++dropped) number = number >> 1 | (number & 1);
  return std::ldexp(static_cast<double>(number), dropped);
}

}  // namespace

template <class Number>
std::vector<Element<Number>> read_all(const TensorView& view) {
  const Dtype part = part_of(view.type());
  const auto number = [part](uint64_t bits) -> Number {
    if (is_integer(part)) return decode_integer(part, bits);
    return decode(part, bits);
  };
  std::vector<Element<Number>> elements;
  elements.reserve(view.extent().product());
  for_each_coord(view.extent(), [&](const Coord& at) {
    elements.push_back(
        {number(view.load(at)), is_complex(view.type()) ? number(view.load(at, 1)) : 0});
  });
  return elements;
}

template <class Number>
void write_all(const TensorView& view, const std::vector<Element<Number>>& elements,
               Excess excess) {
  const Dtype part = part_of(view.type());
  const auto bits = [part, excess](Number number) {
    if (std::is_same_v<Number, Wide> && is_integer(part))
      return encode_integer(part, number, excess);
    if constexpr (std::is_same_v<Number, Wide>) {
      if (part != Dtype::kF64) return encode(part, round_to_odd(number), excess);
    }
    return encode(part, number, excess);
  };
  auto element = elements.begin();
  for_each_coord(view.extent(), [&](const Coord& at) {
    view.store(at, bits(element->real));
    if (is_complex(view.type())) view.store(at, bits(element->imaginary), 1);
    ++element;
  });
}

template std::vector<Element<double>> read_all(const TensorView&);
template std::vector<Element<Wide>> read_all(const TensorView&);
template void write_all(const TensorView&, const std::vector<Element<double>>&, Excess);
template void write_all(const TensorView&, const std::vector<Element<Wide>>&, Excess);

void copy(const TensorView& dest, const TensorView& src) {
  require(dest.extent() == src.extent(), "an extent of ", dest.extent(),
          " cannot take values of extent ", src.extent());
  require<TypeError>(is_complex(dest.type()) || !is_complex(src.type()), name_of(dest.type()),
                     " elements cannot hold complex values");
  const Excess excess = is_integer(dest.type()) ? Excess::kSaturate : Excess::kWrap;
  if (is_integer(src.type())) return write_all(dest, read_all<Wide>(src), excess);
  write_all(dest, read_all<double>(src), excess);
}

}  // namespace fewbits::test
