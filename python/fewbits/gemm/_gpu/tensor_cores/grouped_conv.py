"""Grouped and depthwise convolutions of 8-bit integers (cpp/gemm/cuda/grouped_conv.cuh).

A tile is (pixels, channels, K): a rectangle of the output, by a slab of the input's channels.
"""

import math

from ...._ops import CONSTANT, Axis, Constraints, Gather, Operand, Problem, Storage, Sum
from ...._quant import ceil_div
from ..constants import INT32, DependentLaunchConstants, GroupedConvConstants, Requantization
from ..family import Chip, Config, Family, Tile, Unsupported
from ..shared_memory import Struct, of_halos
from ..sizes import greater, is_below, lesser
from ..source import Launch, make_launch
from .epilogue import requantization_of
from .instructions import mma_function

# These are the heights and widths of the tiles. Most networks' images are multiples of 7 or of 8.
_RECTANGLES = {h * w: (h, w) for h, w in ((7, 7), (8, 8), (7, 14), (8, 16), (14, 14), (16, 16))}
_WIDEST_SLAB, _MOST_FILTER_REGISTERS = 192, 104
_PLAIN_RESULTS = (Storage.Float32, Storage.Float16, Storage.Bfloat16)


class GroupedConv(Family):
    blocks_to_fill = 0  # K is never split among blocks.

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        gather = problem.gather
        if not (gather and gather.is_a and problem.parts > 1 and problem.sum == Sum.Integer):
            raise Unsupported("this is no grouped convolution of integers")
        if (constraints.tile or (constraints.split_k or 1) > 1) and not constraints.family:
            raise Unsupported("the plan asks for a tile of the implicit GEMM")
        self._gather, self._channels = gather, problem.parts * gather.channels
        self._slice = max(gather.channels, 16)
        self._filters = self._slice // gather.channels * problem.n
        self._instructions = ceil_div(problem.k // gather.channels * self._slice, 32)
        self._filter_registers = self._instructions * self._filters // 4
        if 32 % gather.channels or self._channels % self._slice or self._filters % 16:
            raise Unsupported("the groups do not fill slices of 16 or 32 channels")
        if self._filter_registers > _MOST_FILTER_REGISTERS:
            raise Unsupported("the filters of a slice do not fit in registers")
        _require_layout(problem, gather)

    def tiles(self) -> list[Tile]:
        slabs = range(self._slice, _WIDEST_SLAB + 1, self._slice)
        whole = [each for each in slabs if self._channels % each == 0]
        return [(pixels, slab, self.problem.k) for pixels in _RECTANGLES for slab in whole]

    def objection(self, config: Config) -> str | None:
        pixels, slab, k = config.tile
        if pixels not in _RECTANGLES or k != self.problem.k:
            return f"m must be one of {list(_RECTANGLES)}, and k {self.problem.k}"
        if slab % self._slice or self._channels % slab or slab > _WIDEST_SLAB:
            return f"n must divide the channels: a multiple of {self._slice} up to {_WIDEST_SLAB}"
        if config.split_k > 1 or config.stages > 2:
            return "it does not split K, and has 1 or 2 stages"
        return None

    def default_stages(self, config: Config) -> int:
        return (
            2 if self.shared_bytes(config._replace(stages=2)) <= self.chip.shared_bytes // 2 else 1
        )

    def _rectangle(self, config: Config) -> tuple[int, int]:
        is_a_line = self._gather.axes[1].positions == 1
        return (1, config.tile[0]) if is_a_line else _RECTANGLES[config.tile[0]]

    def _halo(self, config: Config) -> list[int]:
        pairs = zip(self._rectangle(config), self._gather.axes[1:], strict=True)
        return [(side - 1) * x.step + (x.taps - 1) * abs(x.tap_step) + 1 for side, x in pairs]

    def _warps(self, config: Config) -> int:
        """Several warps take a slice if there are few, and share out the tile's pixels."""
        slices = config.tile[1] // self._slice
        return slices * (4 if slices <= 2 else 2 if slices <= 4 else 1)

    def _occupancy(self, config: Config) -> int:
        registers = self._filter_registers + 4 * self._filters
        by_registers = 2**16 // (32 * self._warps(config) * registers)
        return max(
            min(by_registers, self.chip.shared_bytes // (self.shared_bytes(config) + 1024)), 1
        )

    def shared_memory(self, config: Config) -> Struct:
        return of_halos(config.stages, math.prod(self._halo(config)) * _pitch(config))

    def _rectangles(self, config: Config) -> int:
        _, down, across = (axis.positions for axis in self._gather.axes)
        height, width = self._rectangle(config)
        return self.problem.m // (down * across) * ceil_div(down, height) * ceil_div(across, width)

    def _blocks_per_slab(self, config: Config) -> int:
        at_once = self._occupancy(config) * self.chip.multiprocessors
        return lesser(
            greater(at_once // (self._channels // config.tile[1]), 1), self._rectangles(config)
        )

    def microseconds(self, config: Config) -> float:
        pixels, slab, _ = config.tile
        slices, warps, blocks = slab // self._slice, self._warps(config), self._occupancy(config)
        sharing, halo = warps // slices, math.prod(self._halo(config))
        # These are the cycles for which a tile needs its SM.
        each = self._instructions * max(self._filters / 4, 4) + 1.7 * self._filters
        busy = ceil_div(pixels, 16 * sharing) * warps * each + halo * slab / 80
        # In so narrow a tile, the eight rows of ldmatrix meet in the same banks.
        busy *= 1.25 if self._rectangle(config)[1] < 8 else 1
        # A sector of memory has 32 bytes, and few warps do not hide each other's waits.
        memory = (halo + pixels) * ceil_div(slab, 32) * (2.2 + 16 / slab)
        is_hidden = config.stages > 1 or blocks > 2
        cycles = max(busy * max(16 / (warps * blocks), 1) ** 0.5, memory) * (
            1 if is_hidden else 1.3
        )
        turns = ceil_div(self._rectangles(config), self._blocks_per_slab(config))
        sharers = ceil_div(
            self._blocks_per_slab(config) * self._channels // slab, self.chip.multiprocessors
        )
        return turns * sharers * (cycles + 100) / 1750

    def launch(self, config: Config) -> Launch:
        problem, slab = self.problem, config.tile[1]
        requantization = requantization_of(problem, self.chip)
        stores_quads = _stores_quads(problem, requantization)
        (height, width), (halo_height, halo_width) = self._rectangle(config), self._halo(config)
        return make_launch(
            problem,
            name="fewbits_gemm_grouped_conv",
            purpose="computes the convolution",
            header="grouped_conv.cuh",
            template="GroupedConv<Config>",
            constants=[
                GroupedConvConstants(
                    group_channels=self._gather.channels,
                    group_filters=problem.n,
                    slab=slab,
                    pitch=_pitch(config),
                    tile_height=height,
                    tile_width=width,
                    halo_height=halo_height,
                    halo_width=halo_width,
                    warps=self._warps(config),
                    stages=config.stages,
                    filter_has_runs=_has_runs(problem.b, min(self._gather.channels, 4)),
                    stores_quads=stores_quads,
                    requantization=requantization if stores_quads else Requantization.GENERAL,
                    sum=INT32,
                ),
                DependentLaunchConstants(self.chip.is_hopper),
            ],
            blocks=self._blocks_per_slab(config) * (self._channels // slab),
            threads=32 * self._warps(config),
            shared_memory=self.shared_memory(config),
            instruction=mma_function([x.values.element.name for x in (problem.a, problem.b)]),
            blocks_per_sm=self._occupancy(config),
            programmatic_launch=self.chip.is_hopper,
        )


def _pitch(config: Config) -> int:
    """An odd count of 16-byte vectors from pixel to pixel spreads ldmatrix over all banks."""
    return config.tile[1] | 16


def _require_layout(problem: Problem, gather: Gather) -> None:
    a, b = problem.a, problem.b
    if {a.values.element.name, b.values.element.name} - {"s8", "u8"} or b.zero_points:
        raise Unsupported("both operands must have 8 bits, and the filter no zero point")
    has_one_zero_point = not a.zero_points or set(a.zero_points.axes) == {CONSTANT}
    if not has_one_zero_point or (a.scales and a.scales.row != CONSTANT):
        raise Unsupported("the input's zero point or scale changes from pixel to pixel")
    depth, *sides = gather.axes
    if (depth.positions, depth.taps, depth.origin) != (1, 1, 0) or any(
        x.divisor > 1 for x in sides
    ):
        raise Unsupported("it takes neither three dimensions nor a strided data gradient")
    strides = [gather.image_stride, *(axis.stride for axis in sides if axis.extent > 1)]
    has_vectors = a.values.axes[2] == Axis(8 * gather.channels) and not any(
        x % 128 for x in strides
    )
    if not (a.is_aligned and has_vectors):
        raise Unsupported("the channels do not lie in aligned runs")
    # The kernel counts an image's bytes in 32 bits.
    if not is_below(sum(axis.extent * axis.stride for axis in sides), 2**34):
        raise Unsupported("an image spans 2 GiB or more")


def _has_runs(filter: Operand, length: int) -> bool:
    *others, column = filter.values.axes
    is_aligned = all(axis.run == 1 and axis.stride % (8 * length) == 0 for axis in others)
    return filter.is_aligned and is_aligned and column == Axis(8)


def _stores_quads(problem: Problem, requantization: Requantization) -> bool:
    """Says whether the kernel's own short epilogue serves, which stores four channels at once."""
    d = problem.d
    element, (*_, group, row, column) = d.values.element, d.values.axes
    is_plain = element.storage in _PLAIN_RESULTS and not element.codec
    has_one_scale = all(set(each.axes) == {CONSTANT} for each in d.matrices[1:])
    return (
        (is_plain or (requantization != Requantization.GENERAL and has_one_scale))
        and not (problem.c or problem.inputs or problem.more_results)
        and d.is_aligned
        and (column == Axis(element.bits) or problem.n == 1)
        and group == Axis(problem.n * element.bits)
        and row.run == 1
        and row.stride % (4 * element.bits) == 0
    )
