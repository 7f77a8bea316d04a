"""What a family of kernels must answer: which configurations work, how fast, and their launches."""

import abc
import enum
from typing import NamedTuple

import torch

from ..._native.gemm import Swizzle
from ..._ops import Constraints, Problem, Role, Sum
from ..._quant import ceil_div, round_up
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
from .source import Launch, make_launch

Tile = tuple[int, int, int]

SUM_TYPES = {Sum.Integer: INT64, Sum.Float32: FLOAT, Sum.Float64: DOUBLE}
VECTOR_BITS = 128
FIRST_WITH_FP8 = 89


class Chip(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int  # One block may use this many.
    largest_cluster: int = 8  # A green context may allow fewer blocks.


class Finish(enum.IntEnum):
    """Says where a tensor-core kernel runs its epilogue."""

    IN_FRAGMENTS = 0  # The consumers run it on the sums in their registers (store.cuh).
    IN_ROWS = 1  # They run it on a stash of the sums in shared memory (tile_epilogue.cuh).
    OVERLAPPED = 2  # A warpgroup of its own does that, while they start the next tile.


class Config(NamedTuple):
    """These choices pick one kernel of a family. Its constants follow from them."""

    tile: Tile
    stages: int = 1
    cluster: tuple[int, int] = (1, 1)
    swizzle: str = "IdentitySwizzle8"
    split_k: int = 1
    parallel: bool = False  # If it is True, the slices of K meet in a workspace, not in a cluster.
    blocks_per_sm: int = 1
    finish: Finish = Finish.IN_FRAGMENTS

    @property
    def cluster_slices(self) -> int:
        return 1 if self.parallel else self.split_k

    def schedule(self, grouped: bool, products_in_turn: int = 1) -> ScheduleConstants:
        return ScheduleConstants(
            *self.tile,
            *self.cluster,
            cluster_slices=self.cluster_slices,
            workspace_slices=self.split_k if self.parallel else 1,
            products_in_turn=products_in_turn,
            grouped=grouped,
            order=CppType(Swizzle(self.swizzle).tag()),
        )


class Staging(NamedTuple):
    """Holds a kernel whose D, a dense tensor, takes the place of an operand's values."""

    role: Role
    dtype: torch.dtype
    problem: Problem
    launch: Launch


class Unsupported(Exception):
    """Says why no kernel of a family can do a problem, whatever its configuration."""


class Family(abc.ABC):
    """Plans one family of kernels, for one problem on one chip.

    A constructor raises `Unsupported` for a problem that the family cannot do.
    """

    # With `tiles`, these say what is worth trying. An occupancy counts blocks per SM.
    clusters: tuple[tuple[int, int], ...] = ((1, 1),)
    occupancies: tuple[int, ...] = (1,)
    most_slices_in_cluster = 1
    # If this is True, it can take siblings and derive its results' scales.
    has_tile_epilogue = False

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        """`problem` is as the kernel reads it, after any operand has been restaged."""
        if (problem.siblings or problem.derives_scales) and not self.has_tile_epilogue:
            raise Unsupported("only tensor-core kernels take several weights")
        self.name, self.problem, self.chip, self.constraints = name, problem, chip, constraints
        # A block computes each tile for this many products, or else their tiles lie side by side.
        self.in_turn = 1 + len(problem.siblings) if problem.combines else 1
        self.widths = [problem.n, *(each.n for each in problem.siblings)]
        # These describe a slice's sums: their type, and whether they still lack the scales that
        # are constant along K. A complex sum has two planes.
        self.partial_type = SUM_TYPES[problem.sum]
        self.is_unscaled = problem.sum == Sum.Integer
        self.planes = 2 if problem.is_complex else 1
        # An operand that is rewritten first has the kernel that does so, or None if torch does.
        self.rewritten: dict[Role, Staging | None] = {}

    @abc.abstractmethod
    def tiles(self) -> list[Tile]:
        """Returns the tiles that are worth trying."""

    @abc.abstractmethod
    def objection(self, config: Config) -> str | None:
        """Says why a configuration cannot work. Its stages are 0 until they have been chosen."""

    @abc.abstractmethod
    def microseconds(self, config: Config) -> float:
        """Estimates the kernel's time. It need only rank the family's own configurations."""

    @abc.abstractmethod
    def launch(self, config: Config) -> Launch:
        """Returns the kernel that computes the product."""

    def shared_memory(self, config: Config) -> Struct | None:
        return None

    def finishes(self) -> tuple[Finish, ...]:
        """Returns the places for the epilogue that are worth trying."""
        return (Finish.IN_FRAGMENTS,)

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
        return [role for role, staging in self.rewritten.items() if not staging]

    def stagings(self) -> list[Staging]:
        """Returns the kernels that rewrite operands first. Their buffers need no other copy."""
        return [staging for staging in self.rewritten.values() if staging]

    def launches(self, config: Config) -> list[Launch]:
        """Returns the kernels that run after the stagings, in order."""
        check = [self._offsets_check()] if self.problem.grouped else []
        reduction = [self._reduction(config)] if config.parallel else []
        return [*check, self.launch(config), *reduction]

    def shared_bytes(self, config: Config) -> int:
        layout = self.shared_memory(config)
        return layout.size if layout else 0

    def workspace_bytes(self, config: Config) -> int:
        parts = 1 if self.problem.grouped else self.problem.parts
        sums = config.split_k * parts * self.planes * self.problem.m * sum(self.widths)
        if not config.parallel:
            return (
                self._held_bytes(config.tile, self.launch(config).blocks) if self.in_turn > 1 else 0
            )
        held = self._held_bytes(self._reduced_tile, self._reducing_blocks)
        return round_up(sums * self.partial_type.size, 16) + held

    def _held_bytes(self, tile: Tile, blocks: int) -> int:
        """Returns the room for the products that wait for their siblings."""
        return 4 * (self.in_turn - 1) * tile[0] * tile[1] * blocks

    @property
    def _reduces_spans(self) -> bool:
        return self.problem.combines or self.problem.derives_scales

    @property
    def _reduced_tile(self) -> Tile:
        return (8, 128, 1) if self._reduces_spans else (4, 64, 1)

    @property
    def _reducing_blocks(self) -> int:
        return min(self.tile_count(*self._reduced_tile[:2]), 16 * self.chip.multiprocessors)

    def tile_epilogue(self) -> list[Constants]:
        """Returns the constants of tile_epilogue.cuh, for a family that has it."""
        return []

    def _tiles_across(self, tile_n: int) -> int:
        return sum(ceil_div(n, tile_n) for n in self.widths) // self.in_turn

    def reduction_microseconds(self, config: Config) -> float:
        return 3 + self.workspace_bytes(config) / 0.8e6 if config.parallel else 0

    def steps(self, config: Config) -> int:
        """Returns the count of tiles along K in one slice."""
        return ceil_div(ceil_div(self.problem.k, config.tile[2]), config.split_k)

    def waves(self, config: Config) -> int:
        """Returns the blocks that the busiest SM runs, where each takes one slice of one tile."""
        blocks = self.likely_tile_count(*config.tile[:2]) * config.split_k
        return ceil_div(blocks, self.chip.multiprocessors) * self.in_turn

    def tile_count(self, tile_m: int, tile_n: int) -> int:
        """Returns the count of D's tiles. With groups, it is the most that there can be."""
        m, parts = self.problem.m, self.problem.parts
        rows = min(m, m // tile_m + parts) if self.problem.grouped else ceil_div(m, tile_m) * parts
        return rows * self._tiles_across(tile_n)

    def likely_tile_count(self, tile_m: int, tile_n: int) -> int:
        """Returns the count of D's tiles. With groups, it is a guess for the cost model."""
        if not self.problem.grouped:
            return self.tile_count(tile_m, tile_n)
        m, parts = self.problem.m, self.problem.parts
        return max(min(m, parts), m // tile_m + parts // 2) * self._tiles_across(tile_n)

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
        problem, tile, has_spans = self.problem, self._reduced_tile, self._reduces_spans
        return make_launch(
            problem,
            name="fewbits_gemm_reduce",
            purpose="adds the slices of K",
            header="reduce.cuh",
            template="ReduceSpans<Config>" if has_spans else "Reduce<Config>",
            constants=[
                Config(tile, swizzle="HorizontalSwizzle").schedule(problem.grouped, self.in_turn),
                *(self.tile_epilogue() if has_spans else ()),
                ReduceConstants(
                    slices_to_add=config.split_k,
                    complex=problem.is_complex,
                    unscaled=self.is_unscaled,
                    partial=self.partial_type,
                    sum=SUM_TYPES[problem.sum],
                ),
            ],
            blocks=self._reducing_blocks,
            threads=tile[0] * tile[1] // (8 if has_spans else 1),
        )
