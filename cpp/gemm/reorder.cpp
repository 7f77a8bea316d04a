#include "gemm/reorder.h"

#include <vector>

#include "layout/names.h"

namespace fewbits::gemm {

using layout::Coord;

void reorder_axis(const layout::TensorView& dest, const layout::TensorView& src, int axis) {
  std::vector<uint8_t> saved;
  for_each_coord(src.extent(), [&](const Coord& at) { saved.push_back(src.load(at)); });
  auto next = saved.begin();
  for_each_coord(src.extent(), [&](Coord at) {
    at[axis] = reordered_column(at[axis]);
    dest.store(at, *next++);
  });
}

void reorder_column(const layout::TensorView& dest, const layout::TensorView& src) {
  const layout::Layout kind = src.layout().kind();
  require<TypeError>(dest.type() == layout::Dtype::kS8 && src.type() == layout::Dtype::kS8,
                     "reorder_column: dest is ", name_of(dest.type()), " and src is ",
                     name_of(src.type()), "; both must be s8");
  require<TypeError>(dest.layout().kind() == kind && is_matrix(kind) && interleave_of(kind) == 32,
                     "reorder_column: dest is ", name_of(dest.layout().kind()), " and src is ",
                     name_of(kind),
                     "; both must be RowMajorInterleaved32, or both ColumnMajorInterleaved32");
  require(dest.extent() == src.extent(), "reorder_column: dest is ", dest.extent(), " but src is ",
          src.extent());
  require(src.extent()[1] % 32 == 0, "reorder_column: problem_size has n = ", src.extent()[1],
          "; it must be a multiple of 32");
  reorder_axis(dest, src, 1);
}

}  // namespace fewbits::gemm
