"""What a family of kernels must answer: which configurations work, how fast, and their launches."""

import abc
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ... import _native
from ..._native.gemm_call import Role
from ..._ops import Constraints, Problem, Sum
from ..._quant import ceil_div
from .constants import (
    DOUBLE,
    FLOAT,
    INT64,
    CheckOffsetsConstants,
    Constants,
    CppType,
    ReduceConstants,
    ScheduleConstants,
)
from .shared_memory import Struct
from .source import kernel_source

Tile = tuple[int, int, int]

SUM_TYPES = {Sum.Integer: INT64, Sum.Float32: FLOAT, Sum.Float64: DOUBLE}
PRODUCT_PURPOSE = "computes the product"


class Chip(NamedTuple):
    """What the planner knows of a GPU."""

    capability: int
    multiprocessors: int
    shared_bytes: int  # that one block may use
    largest_cluster: int = 8  # A green context may allow fewer blocks.


class Config(NamedTuple):
    """The choices that pick one kernel of a family. Its constants follow from them."""

    tile: Tile
    stages: int
    cluster: tuple[int, int]
    swizzle: str
    split_k: int
    parallel: bool  # whether the slices of K meet in a workspace, and not in a cluster
    blocks_per_sm: int

    @property
    def adds_in_cluster(self) -> bool:
        return self.split_k > 1 and not self.parallel


class TensorMap(NamedTuple):
    """Describes an operand's values to TMA. cpp/gemm/launch.h explains the fields."""

    role: Role
    element_bytes: int
    sizes: list[int]
    byte_strides: list[int]
    box: list[int]
    swizzle_bytes: int
    walk: Sequence[tuple[int, int, int]] = ()  # only in an im2col map


class Launch(NamedTuple):
    """One kernel, and the shape of its launch."""

    name: str  # of its entry point
    purpose: str  # a clause that explain() shows, such as "adds the slices of K"
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int
    programmatic_launch: bool  # whether it may start before the previous kernel ends
    maps: Sequence[TensorMap]


class Staging(NamedTuple):
    """A kernel whose D, a dense tensor, takes the place of an operand's values."""

    role: Role
    dtype: torch.dtype
    problem: Problem
    launch: Launch


class Unsupported(Exception):
    """Says why no kernel of a family can do a problem, whatever its configuration."""


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def make_launch(
    problem: Problem,
    *,
    name: str,
    purpose: str,
    header: str,
    template: str,
    constants: Sequence[Constants],
    blocks: int,
    threads: int,
    shared_memory: Struct | None = None,
    instruction: str = "",
    blocks_per_sm: int = 1,
    cluster: int = 1,
    programmatic_launch: bool = False,
    maps: Sequence[TensorMap] = (),
) -> Launch:
    """Writes a kernel's source, and returns it with a launch that agrees with it.

    Args:
        problem: gives the formats that the kernel is compiled for.
        name: the entry point.
        purpose: what the kernel does, as a clause for a user.
        header: the file of cpp/gemm/cuda/ that has the kernel.
        template: the C++ class whose `run` is the kernel's body.
        constants: the groups that make up its `Config`.
        blocks: the size of the grid.
        threads: the size of a block.
        shared_memory: its layout, which also gives the launch its size.
        instruction: the tensor-core function to put in `Config`.
        blocks_per_sm: the occupancy that the compiler must leave registers for.
        cluster: the blocks in a cluster.
        programmatic_launch: whether it uses programmatic dependent launch.
        maps: the TMA tensor maps of A, B and, if TMA stores it, D.
    """
    source = kernel_source(
        problem,
        name=name,
        header=header,
        template=template,
        constants=constants,
        shared_memory=shared_memory,
        instruction=instruction,
        threads=threads,
        blocks_per_sm=blocks_per_sm,
        takes_tensor_maps=bool(maps),
    )
    size = shared_memory.size if shared_memory else 0
    return Launch(name, purpose, source, blocks, threads, size, cluster, programmatic_launch, maps)


def schedule_constants(config: Config, grouped: bool) -> ScheduleConstants:
    return ScheduleConstants(
        *config.tile,
        *config.cluster,
        cluster_slices=1 if config.parallel else config.split_k,
        workspace_slices=config.split_k if config.parallel else 1,
        grouped=grouped,
        order=CppType(_native.gemm.Swizzle(config.swizzle).tag()),
    )


def plain_schedule(tile: Tile, swizzle: str, grouped: bool) -> ScheduleConstants:
    """Returns the schedule of a kernel that has no clusters and does not split K."""
    return schedule_constants(Config(tile, 1, (1, 1), swizzle, 1, False, 1), grouped)


class Family(abc.ABC):
    """One family of kernels, for one problem on one chip.

    A constructor raises `Unsupported` for a problem that the family cannot do.
    """

    # These say which configurations are worth trying, with `tiles`.
    clusters: tuple[tuple[int, int], ...] = ((1, 1),)
    occupancies: tuple[int, ...] = (1,)  # in blocks per SM
    most_slices_in_cluster = 1

    # These describe a slice's sums: their type, and whether they still lack the scales that are
    # constant along K.
    partial_type: CppType
    is_unscaled: bool

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        """`problem` is as the kernel reads it, after any operand has been restaged."""
        self.name, self.problem, self.chip, self.constraints = name, problem, chip, constraints

    @abc.abstractmethod
    def tiles(self) -> Iterable[Tile]:
        """Returns the tiles that are worth trying."""

    @abc.abstractmethod
    def objection(self, config: Config) -> str | None:
        """Says why a configuration cannot work. Its stages are 0 until they have been chosen."""

    @abc.abstractmethod
    def shared_memory(self, config: Config) -> Struct | None:
        """Returns the kernel's layout in shared memory, if it uses any."""

    @abc.abstractmethod
    def microseconds(self, config: Config) -> float:
        """Estimates the kernel's time. It need only rank the family's own configurations."""

    @abc.abstractmethod
    def launch(self, config: Config) -> Launch:
        """Returns the kernel that computes the product."""

    def default_stages(self, config: Config) -> int:
        return 1

    def fewest_slices(self, tile: Tile) -> int:
        """Returns more than 1 where one sum over all of K could overflow."""
        return 1

    def notes(self, config: Config) -> list[str]:
        """Returns what explain() should say besides the configuration and the launches."""
        return []

    def restaged(self) -> list[Role]:
        """Returns the operands that torch copies into the layout that `self.problem` gives."""
        return []

    def stagings(self) -> list[Staging]:
        """Returns the kernels that rewrite operands first. Their buffers need no other copy."""
        return []

    def launches(self, config: Config) -> list[Launch]:
        """Returns the kernels that run after the stagings, in order."""
        check = [self._offsets_check()] if self.problem.grouped else []
        reduction = [self._reduction(config)] if config.parallel else []
        return [*check, self.launch(config), *reduction]

    def shared_bytes(self, config: Config) -> int:
        layout = self.shared_memory(config)
        return layout.size if layout else 0

    def workspace_bytes(self, config: Config) -> int:
        problem = self.problem
        planes = (1 if problem.grouped else problem.parts) * (2 if problem.is_complex else 1)
        sums = config.split_k * planes * problem.m * problem.n
        return sums * self.partial_type.size if config.parallel else 0

    def reduction_microseconds(self, config: Config) -> float:
        return 3 + self.workspace_bytes(config) / 0.8e6 if config.parallel else 0

    def steps(self, config: Config) -> int:
        """Returns the count of tiles along K in one slice."""
        return ceil_div(ceil_div(self.problem.k, config.tile[2]), config.split_k)

    def tile_count(self, tile_m: int, tile_n: int) -> int:
        """Returns the count of D's tiles. With groups, it is the most that there can be."""
        problem = self.problem
        if problem.grouped:
            rows = min(problem.m, problem.m // tile_m + problem.parts)
        else:
            rows = ceil_div(problem.m, tile_m) * problem.parts
        return rows * ceil_div(problem.n, tile_n)

    def likely_tile_count(self, tile_m: int, tile_n: int) -> int:
        """Returns the count of D's tiles. With groups, it is a guess for the cost model."""
        problem = self.problem
        if not problem.grouped:
            return self.tile_count(tile_m, tile_n)
        rows = max(min(problem.m, problem.parts), problem.m // tile_m + problem.parts // 2)
        return rows * ceil_div(problem.n, tile_n)

    def _offsets_check(self) -> Launch:
        is_hopper = self.chip.capability == 90
        return make_launch(
            self.problem,
            name="fewbits_gemm_check_offsets",
            purpose="checks the offsets of the groups",
            header="check_offsets.cuh",
            template="CheckOffsets<Config>",
            constants=[CheckOffsetsConstants(programmatic_launch=is_hopper)],
            blocks=1,
            threads=128,
            programmatic_launch=is_hopper,
        )

    def _reduction(self, config: Config) -> Launch:
        problem, tile_m, tile_n = self.problem, 4, 64
        return make_launch(
            problem,
            name="fewbits_gemm_reduce",
            purpose="adds the slices of K",
            header="reduce.cuh",
            template="Reduce<Config>",
            constants=[
                plain_schedule((tile_m, tile_n, 1), "HorizontalSwizzle", problem.grouped),
                ReduceConstants(
                    slices_to_add=config.split_k,
                    complex=problem.is_complex,
                    unscaled=self.is_unscaled,
                    partial=self.partial_type,
                    sum=SUM_TYPES[problem.sum],
                ),
            ],
            blocks=min(self.tile_count(tile_m, tile_n), 16 * self.chip.multiprocessors),
            threads=tile_m * tile_n,
        )
