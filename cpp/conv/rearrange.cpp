#include "conv/rearrange.h"

#include <vector>

#include "conv/problem_host.h"
#include "gemm/reorder.h"
#include "layout/names.h"

namespace fewbits::conv {
namespace {

using namespace layout;

Coord folded_extent(const TensorView& view) {
  const Coord& own = view.extent();
  if (own.rank() < 5) return own;
  if (view.layout().kind() == Layout::kTensorNGHWC)
    return {own[0], own[2], own[3], checked_product(own[1], own[4])};
  return {checked_product(own[0], own[1]), own[2], own[3], own[4]};
}

// Returns the view's own coordinate for a coordinate inside its folded extent.
Coord unfolded(const TensorView& view, const Coord& at) {
  const Coord& own = view.extent();
  if (own.rank() < 5) return at;
  if (view.layout().kind() == Layout::kTensorNGHWC)
    return {at[0], at[3] / own[4], at[1], at[2], at[3] % own[4]};
  return {at[0] / own[1], at[0] % own[1], at[1], at[2], at[3]};
}

}  // namespace

void convert_layout(const TensorView& dest, const TensorView& src) {
  require<TypeError>(dest.type() == src.type(), "convert_layout: dest is ", name_of(dest.type()),
                     " and src is ", name_of(src.type()), "; they must be of one type");
  const Coord extent = folded_extent(src);
  require(folded_extent(dest) == extent, "convert_layout: dest holds a tensor of extent ",
          folded_extent(dest), ", but src one of ", extent);
  const int parts = is_complex(src.type()) ? 2 : 1;
  std::vector<uint64_t> saved;
  saved.reserve(extent.product() * parts);
  for_each_coord(extent, [&](const Coord& at) {
    for (int part = 0; part < parts; ++part) saved.push_back(src.load(unfolded(src, at), part));
  });
  auto next = saved.begin();
  for_each_coord(extent, [&](const Coord& at) {
    for (int part = 0; part < parts; ++part) dest.store(unfolded(dest, at), *next++, part);
  });
}

void reorder_filters(const TensorView& dest, const TensorView& src, Operator op) {
  require(op == Operator::kFprop, "reorder_convK: operator is ", name_of(op),
          "; only the filters of fprop are reordered");
  for (const auto& [name, view] : {std::pair{"dest", &dest}, {"src", &src}}) {
    require<TypeError>(
        view->type() == Dtype::kS8 && view->layout().kind() == Layout::kTensorC32RSK32,
        "reorder_convK: ", name, " is ", name_of(view->type()), " in ",
        name_of(view->layout().kind()), "; it must be s8 in TensorC32RSK32");
  }
  require(dest.extent() == src.extent(), "reorder_convK: dest is ", dest.extent(), " but src is ",
          src.extent());
  require(src.extent()[0] % 32 == 0, "reorder_convK: problem has K = ", src.extent()[0],
          "; it must be a multiple of 32");
  gemm::reorder_axis(dest, src, 0);
}

}  // namespace fewbits::conv
