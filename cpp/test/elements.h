// These functions read and write whole views as plain arrays of numbers. The references read all
// their inputs before they write, so any of their operands may share memory.
#pragma once

#include <vector>

#include "layout/element.h"
#include "layout/view.h"

namespace fewbits::test {

// Number is double, or layout::Wide for integer types. A real element has no imaginary part.
template <class Number>
struct Element {
  Number real = 0;
  Number imaginary = 0;

  bool operator==(const Element& other) const {
    return real == other.real && imaginary == other.imaginary;
  }
};

// Returns the elements in the order of for_each_coord.
template <class Number>
std::vector<Element<Number>> read_all(const layout::TensorView& view);

// Rounds to nearest, with ties to even.
template <class Number>
void write_all(const layout::TensorView& view, const std::vector<Element<Number>>& elements,
               layout::Excess excess);

// Copies between any layouts and types. Integers saturate, and floats overflow to infinity.
void copy(const layout::TensorView& dest, const layout::TensorView& src);

}  // namespace fewbits::test
