"""What every family of kernels answers: can it do a problem, in which forms, and how fast."""

import abc
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import torch

from ... import _native
from ..._ops.problem import Problem, Sum
from ..._quant.packing import ceil_div
from .source import kernel_source

Tile = tuple[int, int, int]


class Chip(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int
    largest_cluster: int = 8  # A green context may allow fewer blocks.


class Constraints(NamedTuple):
    """What a plan fixes. None leaves the choice to the cost model."""

    op_class: _native.OpClass | None = None
    tile: Tile | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    swizzle: str | None = None
    split_k: int | None = None
    parallel: bool | None = None
    arch: int | None = None
    fast_accum: bool = False
    batch_invariant: bool = False


class Config(NamedTuple):
    tile: Tile
    stages: int
    cluster: tuple[int, int]
    swizzle: str
    split_k: int
    parallel: bool  # the slices meet in a workspace, not in a cluster
    residents: int = 1  # blocks that share a multiprocessor


class TensorMap(NamedTuple):
    buffer: int
    element_bytes: int
    sizes: list[int]
    byte_strides: list[int]
    box: list[int]
    swizzle_bytes: int
    walk: Sequence[tuple[int, int, int]] = ()  # of patches: cpp/gemm/call.h


class Launch(NamedTuple):
    source: str
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    programmatic_launch: bool = False
    maps: Sequence[TensorMap] = ()


class Staging(NamedTuple):
    """A kernel whose D, a dense tensor, takes the place of one of the product's buffers."""

    buffer: int
    dtype: torch.dtype
    problem: Problem
    launch: Launch


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def schedule_constants(config: Config, grouped: bool) -> dict[str, int | str]:
    """What cpp/gemm/cuda/schedule.cuh reads."""
    return {
        **dict(zip(("TileM", "TileN", "TileK"), config.tile, strict=True)),
        "ClusterM": config.cluster[0],
        "ClusterN": config.cluster[1],
        "ClusterSlices": 1 if config.parallel else config.split_k,
        "WorkspaceSlices": config.split_k if config.parallel else 1,
        "Grouped": grouped,
        "Order": _native.gemm.Swizzle(config.swizzle).tag(),
    }


SUM_TYPES = {Sum.Integer: "int64_t", Sum.Float32: "float", Sum.Float64: "double"}
_TYPE_BYTES = {"int32_t": 4, "float": 4, "int64_t": 8, "double": 8}


class Family(abc.ABC):
    """One family of kernels, for one problem on one chip."""

    name: ClassVar[str]
    op_classes: ClassVar[tuple[_native.OpClass, ...]]
    clusters: ClassVar[tuple[tuple[int, int], ...]] = ((1, 1),)
    residents: ClassVar[tuple[int, ...]] = (1,)
    most_slices_in_cluster: ClassVar[int] = 1
    # Whether choices that it cannot take go on to the next family, and are not refused.
    gives_way: ClassVar[bool] = False
    # Whether a slice's sums are still without the scales that are constant along K.
    is_unscaled: bool
    partial_type: str

    def __init__(self, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        self.problem, self.chip, self.constraints = problem, chip, constraints

    def applies(self) -> bool:
        """False for a special family that explain() need not mention."""
        return True

    def refusal(self) -> str | None:
        """Why no kernel of the family can do the problem."""
        return None

    @abc.abstractmethod
    def tiles(self) -> Iterable[Tile]:
        """Those worth trying."""

    @abc.abstractmethod
    def default_stages(self, config: Config) -> int: ...

    @abc.abstractmethod
    def objection(self, config: Config) -> str | None:
        """Why the configuration cannot work. It sees stages of 0 before they are chosen."""

    @abc.abstractmethod
    def shared_bytes(self, config: Config) -> int: ...

    @abc.abstractmethod
    def microseconds(self, config: Config) -> float:
        """The cost model. It need only rank the family's configurations."""

    @abc.abstractmethod
    def launch(self, config: Config) -> Launch: ...

    def fewest_slices(self, tile: Tile) -> int:
        """More than 1 where one sum over all of K could overflow."""
        return 1

    def notes(self, config: Config) -> list[str]:
        """What explain() should say besides."""
        return []

    def restaged(self) -> list[int]:
        """The buffers to copy into the layout that self.problem has for them."""
        return []

    def stagings(self) -> list[Staging]:
        """A buffer that has one is not copied as well."""
        return []

    def steps(self, config: Config) -> int:
        """Of one slice, in tiles along K."""
        return ceil_div(ceil_div(self.problem.k, config.tile[2]), config.split_k)

    def tile_count(self, tile_m: int, tile_n: int) -> int:
        """With groups, the most that there can be."""
        problem = self.problem
        if problem.grouped:
            rows = min(problem.m, problem.m // tile_m + problem.parts)
        else:
            rows = ceil_div(problem.m, tile_m) * problem.parts
        return rows * ceil_div(problem.n, tile_n)

    def likely_tile_count(self, tile_m: int, tile_n: int) -> int:
        problem = self.problem
        if not problem.grouped:
            return self.tile_count(tile_m, tile_n)
        rows = max(min(problem.m, problem.parts), problem.m // tile_m + problem.parts // 2)
        return rows * ceil_div(problem.n, tile_n)

    def schedule_constants(self, config: Config) -> dict[str, int | str]:
        return schedule_constants(config, self.problem.grouped)

    def workspace_bytes(self, config: Config) -> int:
        problem = self.problem
        planes = (1 if problem.grouped else problem.parts) * (2 if problem.is_complex else 1)
        sums = config.split_k * planes * problem.m * problem.n
        return sums * _TYPE_BYTES[self.partial_type] if config.parallel else 0

    def reduction_microseconds(self, config: Config) -> float:
        return 3 + self.workspace_bytes(config) / 0.8e6 if config.parallel else 0

    def launches(self, config: Config) -> list[Launch]:
        check = [self._offsets_check()] if self.problem.grouped else []
        return [
            *check,
            self.launch(config),
            *([self._reduction(config)] if config.parallel else []),
        ]

    def _offsets_check(self) -> Launch:
        threads, overlaps = 128, self.chip.capability == 90
        source = kernel_source(
            self.problem,
            name="fewbits_gemm_check_offsets",
            header="check_offsets.cuh",
            runner="CheckOffsets<Config>",
            threads=threads,
            constants={"Overlaps": overlaps},
        )
        return Launch(source, 1, threads, programmatic_launch=overlaps)

    def _reduction(self, config: Config) -> Launch:
        tile_m, tile_n = 4, 64
        plain = Config((tile_m, tile_n, 1), 1, (1, 1), "HorizontalSwizzle", 1, False)
        source = kernel_source(
            self.problem,
            name="fewbits_gemm_reduce",
            header="reduce.cuh",
            runner="Reduce<Config>",
            threads=tile_m * tile_n,
            constants={
                **self.schedule_constants(plain),
                "SlicesToAdd": config.split_k,
                "Complex": self.problem.is_complex,
                "Unscaled": self.is_unscaled,
                "Partial": self.partial_type,
                "Sum": SUM_TYPES[self.problem.sum],
            },
        )
        blocks = min(self.tile_count(tile_m, tile_n), 16 * self.chip.multiprocessors)
        return Launch(source, blocks, tile_m * tile_n)
