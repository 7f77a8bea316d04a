#include "bindings/descriptors.h"
#include "gemm/mode.h"
#include "gemm/reorder.h"
#include "gemm/swizzle_host.h"

namespace fewbits::bindings {
namespace {

using namespace gemm;

GemmCoord make_gemm_coord(py::handle m, py::handle n, py::handle k) {
  return {to_integer(m, "GemmCoord: m", 0), to_integer(n, "GemmCoord: n", 0),
          to_integer(k, "GemmCoord: k", 0)};
}

void bind_gemm_coord(py::module_& module) {
  py::class_<GemmCoord>(module, "GemmCoord", R"(The sizes of a matrix product, or of a tile.

Args:
    m: the rows of A, C and D.
    n: the columns of B, C and D.
    k: the columns of A, and the rows of B.
    sizes: the tuple (m, n, k), in place of the three.

Example:
    >>> size = fb.gemm.GemmCoord(128, 64, 32)
    >>> size.k(), size.mk()
    (32, MatrixCoord(128, 32))
)")
      .def(py::init(&make_gemm_coord), "m"_a, "n"_a, "k"_a)
      .def(py::init([](const py::tuple& sizes) {
             require(sizes.size() == 3, "GemmCoord: got ", sizes.size(), " sizes, not m, n and k");
             return make_gemm_coord(sizes[0], sizes[1], sizes[2]);
           }),
           "sizes"_a)
      .def("m", [](GemmCoord self) { return self.m; })
      .def("n", [](GemmCoord self) { return self.n; })
      .def("k", [](GemmCoord self) { return self.k; })
      .def(
          "mk", [](GemmCoord self) { return from_coord({self.m, self.k}); }, "The extent of A.")
      .def(
          "kn", [](GemmCoord self) { return from_coord({self.k, self.n}); }, "The extent of B.")
      .def(
          "mn", [](GemmCoord self) { return from_coord({self.m, self.n}); },
          "The extent of C and D.")
      .def("__iter__",
           [](GemmCoord self) { return py::iter(py::make_tuple(self.m, self.n, self.k)); });
  py::implicitly_convertible<py::tuple, GemmCoord>();
}

uint32_t to_unsigned(py::handle number, const char* name) {
  return to_integer(number, name, 0, UINT32_MAX);
}

void bind_dim3(py::module_& module) {
  py::class_<Dim3> bound(module, "dim3", R"(A grid of thread blocks, or a block's position in one.

Args:
    x, y, z: the three entries, each from 0 to 2**32 - 1.

Example:
    >>> grid = fb.dim3(4, 2, 1)
    >>> grid.x * grid.y
    8
)");
  bound
      .def(py::init([](py::handle x, py::handle y, py::handle z) {
             return Dim3{to_unsigned(x, "dim3: x"), to_unsigned(y, "dim3: y"),
                         to_unsigned(z, "dim3: z")};
           }),
           "x"_a, "y"_a, "z"_a)
      .def("__iter__", [](Dim3 self) { return py::iter(py::make_tuple(self.x, self.y, self.z)); });
  for (const auto& axis : {std::pair{"x", &Dim3::x}, {"y", &Dim3::y}, {"z", &Dim3::z}}) {
    bound.def_property(
        axis.first, [axis](Dim3 self) { return self.*axis.second; },
        [axis](Dim3& self, py::handle value) {
          self.*axis.second = to_unsigned(value, concat("dim3: ", axis.first).c_str());
        });
  }
}

GemmCoord as_coord(TileIndex tile) { return {tile.m, tile.n, tile.slice}; }

std::optional<GemmCoord> checked_tile_of_block(Swizzle swizzle, GemmCoord tiled, py::handle place) {
  const Dim3 grid = checked_grid_shape(swizzle, tiled);
  const layout::Coord block = to_coord(place, "get_tile: block"), extent{grid.x, grid.y, grid.z};
  require(block.rank() == 3, "get_tile: block is ", block, "; it must have x, y and z");
  for (int axis = 0; axis < 3; ++axis) {
    require<IndexError>(block[axis] >= 0 && block[axis] < extent[axis], "get_tile: block ", block,
                        " is outside the grid ", extent);
  }
  const TileIndex tile =
      tile_of_block(swizzle, tiled, {uint32_t(block[0]), uint32_t(block[1]), uint32_t(block[2])});
  return tile.n < tiled.n ? std::optional(as_coord(tile)) : std::nullopt;
}

GemmCoord checked_tile_at(Swizzle swizzle, GemmCoord tiled, int64_t index) {
  const int32_t count = checked_tile_count(tiled);
  require<IndexError>(index >= 0 && index < count, "get_tile_at: index is ", index,
                      ", and there are ", count, " tiles");
  return as_coord(tile_at(swizzle, tiled, index));
}

void bind_swizzle(py::module_& module) {
  py::class_<Swizzle>(module, "Swizzle", "Decides which thread block computes which output tile.")
      .def(py::init([](const std::string& name) {
             for (Swizzle swizzle : kSwizzles) {
               if (name_of(swizzle) == name) return swizzle;
             }
             throw ValueError("no swizzle is called " + name);
           }),
           "name"_a)
      .def_property_readonly("_name", &name_of)
      .def("tag", &tag, "Returns the C++ type that stands for the swizzle in generated source.")
      .def(
          "get_tiled_shape",
          [](Swizzle, GemmCoord problem, GemmCoord tile, int64_t slices) {
            return checked_tiled_shape(problem, tile, slices);
          },
          "problem_size"_a, "tile_size"_a, "split_k_slices"_a,
          R"(Returns the number of tiles along M and N, and the number of slices.

Args:
    problem_size: the product's (m, n, k).
    tile_size: the (m, n, k) that one thread block computes at a time.
    split_k_slices: how many slices K is split into.
)")
      .def("get_grid_shape", &checked_grid_shape, "tiled_shape"_a, R"(Returns the launch grid.

Args:
    tiled_shape: the result of `get_tiled_shape`.
)")
      .def("get_tile", &checked_tile_of_block, "tiled_shape"_a, "block"_a,
           R"(Returns the (row, column, slice) that a block computes, or None if it is idle.

Args:
    tiled_shape: the result of `get_tiled_shape`.
    block: the block's (x, y, z) in the grid.
)")
      .def("get_tile_at", &checked_tile_at, "tiled_shape"_a, "index"_a,
           R"(Returns the (row, column, slice) that a persistent kernel computes at one step.

Args:
    tiled_shape: the result of `get_tiled_shape`.
    index: the tile's number, in the order of the grid's blocks that are not idle.
)");
}

}  // namespace

void bind_gemm_descriptors(py::module_& module) {
  py::module_ gemm = module.def_submodule("gemm");
  bind_enum<OpClass>(module, "OpClass",
                     {{"Simt", OpClass::kSimt},
                      {"TensorOp", OpClass::kTensorOp},
                      {"WmmaTensorOp", OpClass::kWmmaTensorOp},
                      {"SparseTensorOp", OpClass::kSparseTensorOp}},
                     R"(Which of a GPU's units do a plan's arithmetic.

`Simt` means the ordinary cores, and the other members mean tensor cores.

Example:
    >>> fb.gemm.Gemm(torch.float32, torch.float32, op_class=fb.OpClass.Simt).op_class
    OpClass.Simt
)");
  bind_enum<Mode>(gemm, "Mode",
                  {{"Gemm", Mode::kGemm},
                   {"GemmSplitKParallel", Mode::kGemmSplitKParallel},
                   {"Batched", Mode::kBatched},
                   {"Array", Mode::kArray},
                   {"Invalid", Mode::kInvalid}},
                  R"(How a plan treats a batch, or the slices of a split K.

Under `Gemm` the slices of K add to the result in turn, and under `GemmSplitKParallel` a second
kernel adds them up. `Batched` takes tensors with a batch axis, and `Array` lists of matrices.

Example:
    >>> fb.gemm.Gemm(torch.float32, torch.float32, mode=fb.gemm.Mode.Batched).mode
    Mode.Batched
)");
  bind_dim3(module);
  bind_gemm_coord(gemm);
  bind_swizzle(gemm);
  gemm.def("reorder_column", &reorder_column, "dest"_a, "src"_a);
}

}  // namespace fewbits::bindings
