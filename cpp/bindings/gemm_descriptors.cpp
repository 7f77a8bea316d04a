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
  py::class_<GemmCoord>(module, "GemmCoord",
                        "The sizes of a product: A is (m, k), B is (k, n), C and D are (m, n).")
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
  py::class_<Dim3> bound(module, "dim3", "A grid of thread blocks, or a block's place in one.");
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
      .def("tag", &tag, "The C++ type that stands for it in generated source.")
      .def(
          "get_tiled_shape",
          [](Swizzle, GemmCoord problem, GemmCoord tile, int64_t slices) {
            return checked_tiled_shape(problem, tile, slices);
          },
          "problem_size"_a, "tile_size"_a, "split_k_slices"_a,
          "The count of tiles along M and N, and of slices.")
      .def("get_grid_shape", &checked_grid_shape, "tiled_shape"_a, "The launch grid.")
      .def("get_tile", &checked_tile_of_block, "tiled_shape"_a, "block"_a,
           "The (row, column, slice) that a block of the grid computes; None if it is idle.")
      .def("get_tile_at", &checked_tile_at, "tiled_shape"_a, "index"_a,
           "The tile that a persistent kernel takes in that turn.");
}

}  // namespace

void bind_gemm_descriptors(py::module_& module) {
  py::module_ gemm = module.def_submodule("gemm");
  bind_enum<OpClass>(module, "OpClass", {"Simt", "TensorOp", "WmmaTensorOp", "SparseTensorOp"},
                     "Which units do the arithmetic.");
  bind_enum<Mode>(gemm, "Mode", {"Gemm", "GemmSplitKParallel", "Batched", "Array", "Invalid"},
                  "What a launch's batch count counts.");
  bind_dim3(module);
  bind_gemm_coord(gemm);
  bind_swizzle(gemm);
  gemm.def("reorder_column", &reorder_column, "dest"_a, "src"_a);
}

}  // namespace fewbits::bindings
