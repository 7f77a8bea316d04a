import itertools

import pytest
import torch

import fewbits as fb
from fewbits._runtime.compiler import compile_kernel
from fewbits.gemm import GemmCoord

# For 3 x 7 tiles: the grid, the first four blocks' tiles, the block of tile (2, 5), idle blocks.
DOWN, ALONG = [(0, 0), (1, 0), (2, 0), (0, 1)], [(0, 0), (0, 1), (0, 2), (0, 3)]
EXAMPLES = {
    fb.IdentitySwizzle1(): ((3, 7, 1), DOWN, (2, 5, 0), 0),
    fb.BatchedIdentitySwizzle(): ((3, 7, 1), DOWN, (2, 5, 0), 0),
    fb.IdentitySwizzle2(): ((6, 4, 1), [(0, 0), (0, 1), (1, 0), (1, 1)], (5, 2, 0), 3),
    fb.IdentitySwizzle4(): ((12, 2, 1), ALONG, (9, 1, 0), 3),
    fb.IdentitySwizzle8(): ((24, 1, 1), ALONG, (21, 0, 0), 3),
    fb.HorizontalSwizzle(): ((7, 3, 1), ALONG, (5, 2, 0), 0),
}
each_swizzle = pytest.mark.parametrize("swizzle", EXAMPLES, ids=repr)


def tiles_of_blocks(swizzle, tiled):
    grid = swizzle.get_grid_shape(tiled)
    blocks = itertools.product(range(grid.z), range(grid.y), range(grid.x))
    return [swizzle.get_tile(tiled, fb.dim3(x, y, z)) for z, y, x in blocks]


@each_swizzle
def test_worked_example(swizzle):
    grid, first_tiles, block, idle = EXAMPLES[swizzle]
    tiled = swizzle.get_tiled_shape(GemmCoord(300, 800, 64), GemmCoord(128, 128, 32), 1)
    tiles = tiles_of_blocks(swizzle, tiled)
    assert tiled == GemmCoord(3, 7, 1)
    assert swizzle.get_grid_shape(tiled) == fb.dim3(*grid)
    assert [tuple(tile.mn()) for tile in tiles[:4]] == first_tiles
    assert swizzle.get_tile(tiled, block) == GemmCoord(2, 5, 0)
    assert tiles.count(None) == idle


@each_swizzle
def test_each_tile_is_hit_once_and_persistent_kernels_keep_the_order(swizzle):
    for tiled in itertools.product((0, 1, 2, 5), range(19), (1, 3)):
        tiles = [tuple(tile) for tile in tiles_of_blocks(swizzle, tiled) if tile is not None]
        assert sorted(tiles) == list(itertools.product(*map(range, tiled)))
        assert [tuple(swizzle.get_tile_at(tiled, turn)) for turn in range(len(tiles))] == tiles


@each_swizzle
def test_the_last_of_very_many_tiles(swizzle):
    for m, n, k in [
        (2**29, 1, 3),
        (2**29 + 1, 3, 1),
        (2**28 + 1, 7, 1),
        (1, 2**31 - 1, 1),
        (3, 5, 2**27),
    ]:
        assert swizzle.get_tile_at((m, n, k), m * n * k - 1) == GemmCoord(m - 1, n - 1, k - 1)


def test_bands_narrow_with_the_problem():
    widths = [fb.IdentitySwizzle8().get_grid_shape((1, columns, 1)).x for columns in range(1, 8)]
    assert widths == [1, 2, 4, 4, 4, 8, 8]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fb.BatchedIdentitySwizzle().get_grid_shape((1, 1, 65536)), ValueError, "65535"),
        (lambda: fb.IdentitySwizzle1().get_grid_shape((1, 65536, 1)), ValueError, "65535"),
        (lambda: fb.HorizontalSwizzle().get_grid_shape((65536, 1, 1)), ValueError, "65535"),
        (lambda: fb.IdentitySwizzle8().get_grid_shape((2**29, 8, 1)), ValueError, "4294967296"),
        (lambda: fb.IdentitySwizzle1().get_grid_shape((2**32 + 1, 1, 1)), ValueError, "tiles"),
        (
            lambda: fb.IdentitySwizzle1().get_tiled_shape((8, 8, 8), (0, 8, 8), 1),
            ValueError,
            "tile_size",
        ),
        (
            lambda: fb.IdentitySwizzle1().get_tiled_shape((8, 8, 8), (8, 8, 8), 0),
            ValueError,
            "slices",
        ),
        (lambda: fb.IdentitySwizzle1().get_tile((2, 2, 1), (2, 0, 0)), IndexError, "outside"),
        (lambda: fb.IdentitySwizzle1().get_tile_at((2, 0, 1), 0), IndexError, "0 tiles"),
        (lambda: fb.IdentitySwizzle1().get_tile_at((2**16, 2**15, 1), 0), ValueError, "one launch"),
    ],
)
def test_what_cannot_be_launched_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_tags_name_the_same_swizzles_to_the_gpu_compiler():
    claims = []
    for swizzle in EXAMPLES:
        tile = swizzle.get_tile_at((3, 13, 1), 17)
        found = f"fewbits::gemm::tile_at({swizzle.tag()}::kValue, {{3, 13, 1}}, 17)"
        claims.append(f"static_assert({found}.m == {tile.m()} && {found}.n == {tile.n()});")
    source = '#include "gemm/swizzle.h"\nextern "C" __global__ void tags() {%s}'
    assert compile_kernel(source % "\n".join(claims), "sm_80").name == "tags"


INTERLEAVED = [fb.RowMajorInterleaved32, fb.ColumnMajorInterleaved32]


def weights(layout, extent, element=torch.int8):
    packed = layout.packed(extent)
    return fb.get_tensor_ref(torch.zeros(packed.capacity(extent), dtype=element), element, packed)


@pytest.mark.parametrize("layout", INTERLEAVED)
@pytest.mark.parametrize("in_place", [False, True])
def test_reorder_column(layout, in_place):
    size = GemmCoord(1, 96, 37)
    src = weights(layout, size.kn())
    dest = src if in_place else weights(layout, size.kn())
    fb.test.fill_random(src.view(size.kn()))
    before = fb.test.to_tensor(src.view(size.kn()))
    fb.gemm.host.reorder_column(dest, src, size)
    after = fb.test.to_tensor(dest.view(size.kn()))
    assert torch.equal(after[:, [0, 1, 8, 9, 16, 17, 24, 25, 2, 3, 10, 11]], before[:, :12])
    assert torch.equal(after, before.view(37, 3, 4, 4, 2).transpose(2, 3).reshape(37, 96))


def test_reorder_column_refuses_what_it_cannot_shuffle():
    rows, columns = (weights(layout, (32, 64)) for layout in INTERLEAVED)
    with pytest.raises(ValueError, match="n = 40; it must be a multiple of 32"):
        fb.gemm.host.reorder_column(rows, rows, (1, 40, 32))
    with pytest.raises(ValueError, match="dest: the buffer holds 2048 bytes"):
        fb.gemm.host.reorder_column(rows, rows, (1, 64, 33))
    with pytest.raises(TypeError, match="both must be RowMajorInterleaved32"):
        fb.gemm.host.reorder_column(rows, columns, (1, 64, 32))
    with pytest.raises(TypeError, match="both must be s8"):
        fb.gemm.host.reorder_column(
            rows, weights(INTERLEAVED[0], (32, 64), torch.int32), (1, 64, 32)
        )
