#include "test/products.h"

#include <cmath>

#include "layout/names.h"

namespace fewbits::test {
namespace {

using namespace layout;

template <class Number>
using Elements = std::vector<Element<Number>>;

// Wide wraps at 128 bits (-fwrapv), which leaves the accumulator's own bits right.
Wide narrowed(Dtype type, Wide value) {
  return decode_integer(type, encode_integer(type, value, Excess::kWrap));
}

double narrowed(Dtype type, double value) {
  return type == Dtype::kF32 ? static_cast<float>(value) : round_to(type, value);
}

template <class To, class From>
Element<To> as(Element<From> element) {
  return {static_cast<To>(element.real), static_cast<To>(element.imaginary)};
}

// Adds x * y to the sum, one real product at a time. A real factor's imaginary part is left out,
// since its zero would turn an infinity into NaN.
template <class Number, class Narrow>
void add_product(Element<Number>& sum, Element<Number> x, bool x_is_complex, Element<Number> y,
                 bool y_is_complex, Narrow narrow) {
  const auto add = [&](Number& part, Number product) { part = narrow(part + narrow(product)); };
  add(sum.real, x.real * y.real);
  if (x_is_complex && y_is_complex) add(sum.real, -x.imaginary * y.imaginary);
  if (y_is_complex) add(sum.imaginary, x.real * y.imaginary);
  if (x_is_complex) add(sum.imaginary, x.imaginary * y.real);
}

template <class Number>
Elements<Number> read_operand(const TensorView& view, ComplexTransform transform) {
  Elements<Number> elements = read_all<Number>(view);
  if (transform == ComplexTransform::kConj) {
    for (auto& element : elements) element.imaginary = -element.imaginary;
  }
  return elements;
}

template <class Number>
Elements<Number> multiply(const TensorView& a_view, const TensorView& b_view, int64_t sum_count,
                          const SumOptions& options, const Walk& walk) {
  const Elements<Number> a = read_operand<Number>(a_view, options.transform_a);
  const Elements<Number> b = read_operand<Number>(b_view, options.transform_b);
  const auto narrow = [&](Number value) { return narrowed(options.accumulator, value); };
  const Element<Number> initial = as<Number>(options.initial_sum);
  Elements<Number> sums(sum_count, {narrow(initial.real), narrow(initial.imaginary)});
  walk([&](int64_t count, Run in_sums, Run in_a, Run in_b) {
    for (int64_t i = 0; i < count; ++i) {
      add_product(sums[in_sums[i]], a[in_a[i]], is_complex(a_view.type()), b[in_b[i]],
                  is_complex(b_view.type()), narrow);
    }
  });
  return sums;
}

template <class Number, class Sum>
void finish(const Elements<Sum>& sums, const std::optional<TensorView>& c_view, const TensorView& d,
            const SumOptions& options) {
  const Elements<Number> c = c_view ? read_all<Number>(*c_view) : Elements<Number>();
  Elements<Number> results(sums.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    const auto add = [&](Element<double> factor, Element<Number> term) {
      add_product(results[i], as<Number>(factor), factor.imaginary != 0, term, is_complex(d.type()),
                  [](Number value) { return value; });
    };
    add(options.alpha, as<Number>(sums[i]));
    if (c_view) add(options.beta, c[i]);
  }
  write_all(d, results, options.excess);
}

// Returns whether it is an integer so small that a few products with 64-bit integers stay inside
// Wide.
bool is_whole(Element<double> number) {
  const auto is_whole_part = [](double part) {
    return std::fabs(part) <= 0x1p53 && part == std::trunc(part);
  };
  return is_whole_part(number.real) && is_whole_part(number.imaginary);
}

void validate(const char* name, const TensorView& a, const TensorView& b,
              const std::optional<TensorView>& c, const TensorView& d, const SumOptions& options) {
  const bool has_imaginary = is_complex(a.type()) || is_complex(b.type()) ||
                             (c && is_complex(c->type())) || options.alpha.imaginary != 0 ||
                             options.beta.imaginary != 0 || options.initial_sum.imaginary != 0;
  require<TypeError>(is_complex(d.type()) || !has_imaginary, name, ": D is ", name_of(d.type()),
                     ", but the result is complex");
  require<TypeError>(options.accumulator < Dtype::kCf16, name,
                     ": the accumulator must be a real type");
  if (!is_integer(options.accumulator)) return;
  require<TypeError>(is_integer(a.type()) && is_integer(b.type()), name, ": accumulator is ",
                     name_of(options.accumulator), ", which cannot add products of ",
                     name_of(a.type()), " and ", name_of(b.type()));
  require(is_whole(options.initial_sum), name,
          ": initial_accum must be a whole number of at most 2^53 for accumulator ",
          name_of(options.accumulator));
}

}  // namespace

void sum_products(const char* name, const TensorView& a, const TensorView& b,
                  const std::optional<TensorView>& c, const TensorView& d,
                  const SumOptions& options, const Walk& walk) {
  validate(name, a, b, c, d, options);
  const int64_t count = d.extent().product();
  if (count == 0) return;
  if (!is_integer(options.accumulator))
    return finish<double>(multiply<double>(a, b, count, options, walk), c, d, options);
  const Elements<Wide> sums = multiply<Wide>(a, b, count, options, walk);
  const bool is_exact =
      is_whole(options.alpha) && (!c || (is_whole(options.beta) && is_integer(c->type())));
  is_exact ? finish<Wide>(sums, c, d, options) : finish<double>(sums, c, d, options);
}

}  // namespace fewbits::test
