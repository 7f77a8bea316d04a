"""What a family of kernels must answer: which configurations work, how fast, and their launches."""

import abc
import enum
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._native.gemm import Swizzle
from ..._ops import Constraints, Problem, Role, Sum
from ..._quant import ceil_div, round_up
from .constants import (
    DOUBLE,
    FLOAT,
    INT64,
    Constants,
    CppType,
    DependentLaunchConstants,
    ListGroupsConstants,
    ReduceConstants,
    ScheduleConstants,
    Slicing,
)
from .pieces import Cutter, Extents, Piece, Step
from .shared_memory import Struct
from .sizes import lesser
from .source import Launch, make_launch
from .staging import Staged, Staging

Tile = tuple[int, int, int]

SUM_TYPES = {Sum.Integer: INT64, Sum.Float32: FLOAT, Sum.Float64: DOUBLE}
VECTOR_BITS = 128
FIRST_WITH_FP8 = 89


class Chip(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int  # One block may use this many.
    largest_cluster: int = 8  # A green context may allow fewer blocks.

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


class Finish(enum.IntEnum):
    """Says where a tensor-core kernel runs its epilogue."""

    IN_FRAGMENTS = 0  # The consumers run it on the sums in their registers (store.cuh).
    IN_ROWS = 1  # They run it on a stash of the sums in shared memory (tile_epilogue.cuh).
    OVERLAPPED = 2  # A warpgroup of its own does that, while they start the next tile.

    @property
    def keyword(self) -> str:
        return self.name.removeprefix("IN_").lower()


class Rung(NamedTuple):
    """Names one of the few kernels that cover a pair of formats at every size."""

    tile: Tile
    cluster: tuple[int, int] = (1, 1)
    blocks_per_sm: int = 1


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
    streams: int = 0  # Under stream-K, this many blocks or clusters share out the steps.

    @property
    def cluster_slices(self) -> int:
        return 1 if self.parallel else self.split_k


class Kernels(NamedTuple):
    """Holds all that runs one problem on a GPU. gemm/_cpu.py's `Program` has the same fields."""

    problem: Problem
    stagings: Sequence[Staging]
    launches: Sequence[Launch]
    steps: Sequence[Step]
    workspace_bytes: int
    quantizes_input: bool


class Unsupported(Exception):
    """Says why no kernel of a family can do a problem, whatever its configuration."""


def require_float32(problem: Problem) -> None:
    """Raises `Unsupported` for a problem that the kernels with float32 or int32 sums cannot do."""
    if problem.is_complex:
        raise Unsupported("fewbits has no kernel that multiplies complex numbers on tensor cores")
    if problem.k == 0:
        raise Unsupported("K is 0")
    if problem.sum == Sum.Float64:
        raise Unsupported("this needs float64 sums")
    if (
        problem.sum == Sum.Integer
        and max(x.values.element.bits for x in (problem.a, problem.b)) > 24
    ):
        raise Unsupported("only the general kernel takes integers of over 24 bits")


class Family(abc.ABC):
    """Plans one family of kernels, for one problem on one chip.

    A constructor raises `Unsupported` for a problem that the family cannot do.
    """

    # With `tiles`, these say what is worth trying. An occupancy counts blocks per SM.
    clusters: tuple[tuple[int, int], ...] = ((1, 1),)
    occupancies: tuple[int, ...] = (1,)
    most_slices_in_cluster = 1
    blocks_to_fill = 2  # K is not split into more blocks for each SM.
    # If this is True, it can take siblings and derive its results' scales.
    has_tile_epilogue = False
    has_siblings = False  # If this is True, it can take siblings even so.
    quantizes_input = False  # If this is True, its kernel reads the problem's `input_floats`.

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        """`problem` is as the kernel reads it, after any operand has been staged."""
        is_fused = problem.derives_scales or (problem.siblings and not self.has_siblings)
        if is_fused and not self.has_tile_epilogue:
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
        self.staged: dict[Role, Staged] = {}
        # The terms of staged operands are either steps of one launch, or launches of their own.
        self.steps_per_tile = self.launched_terms = 1
        self.depth = problem.k  # A piece has this much of K.
        self.extents = functools.cache(self._extents)

    @property
    def carries(self) -> bool:
        """Says whether several launches add up their sums in the workspace."""
        return self.depth < self.problem.k or self.launched_terms > 1

    @property
    def phases(self) -> int:
        return self.problem.gather.phases if self.problem.gather else 1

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

    def ladder(self) -> Sequence[Rung]:
        """Returns the only kernels that a free choice takes, or nothing if it may take any."""
        return ()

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

    def stretch(self, config: Config) -> int:
        """Returns how many of the kernel's own tiles make up the configuration's."""
        return 1

    def stream_objection(self, config: Config) -> str | None:
        """Says why the configuration's kernel cannot also run under stream-K."""
        return "only the wgmma and mma.sync kernels have stream-K"

    @functools.cached_property
    def is_deep(self) -> bool:
        """Says whether the tiles share their reads only if they walk through K in step."""
        return False

    def stream_counts(self, config: Config) -> Iterable[int]:
        """Returns the `streams` that are worth trying."""
        return ()

    def slicing(self, config: Config) -> Slicing:
        return Slicing.IN_WORKSPACE if config.parallel else Slicing.NONE

    def schedule(self, config: Config) -> ScheduleConstants:
        return ScheduleConstants(
            *config.tile,
            *config.cluster,
            slicing=self.slicing(config),
            may_stream=not self.stream_objection(config),
            steps_per_tile=self.steps_per_tile,
            products_in_turn=self.in_turn,
            stretches=False,
            listed=self.problem.list_length > 0,
            phased=self.phases > 1,
            grouped=self.problem.grouped,
            grouped_along_k=self.problem.grouped_along_k,
            order=CppType(Swizzle(config.swizzle).tag()),
        )

    def kernels(self, config: Config) -> Kernels:
        stagings = [
            each.staging(*self._room(role, config), self.chip.is_hopper)
            for role, each in self.staged.items()
        ]
        listing = [self._group_list()] if self.problem.has_offsets else []
        reduction = [self._reduction(config)] if config.parallel else []
        return Kernels(
            self.problem_for(config),
            stagings,
            [*listing, self.launch(config), *reduction],
            list(self._steps(config)),
            self._workspace_bytes(config),
            self.quantizes_input,
        )

    def problem_for(self, config: Config) -> Problem:
        """Returns the problem, with staged operands that have room for one piece."""
        staged = {
            x.name.lower(): each.operand(*self._room(x, config)) for x, each in self.staged.items()
        }
        a, b = staged.get("a", self.problem.a), staged.get("b", self.problem.b)
        siblings = tuple(each._replace(a=a) for each in self.problem.siblings)
        return self.problem._replace(a=a, b=b, siblings=siblings)

    def cutter(self, problem: Problem) -> Cutter:
        terms = self.steps_per_tile * self.launched_terms
        return Cutter(
            problem, self.staged, self.chip.multiprocessors, terms, SUM_TYPES[problem.sum].size
        )

    def keep_m_and_n_whole(self) -> None:
        """Lifts the bound on scratch memory, as far as that changes no bit of the result."""
        self.extents = functools.cache(
            lambda _: self.cutter(self.problem).whole._replace(k=self.depth)
        )

    def _extents(self, config: Config) -> Extents:
        m, n = (config.tile[i] * config.cluster[i] for i in range(2))
        # The kernel that adds up the workspace has tiles of its own.
        unit = m, math.lcm(n, self._reduced_tile[1]) if config.parallel else n
        return self.cutter(self.problem).extents(self.depth, unit, config.split_k * config.parallel)

    def _room(self, role: Role, config: Config) -> tuple[int, int, int]:
        parts, m, n, k = self.extents(config)
        return parts, m if role == Role.A else n, k

    def _steps(self, config: Config) -> Iterator[Step]:
        problem, cutter, tile_k = self.problem, self.cutter(self.problem), config.tile[2]
        product = len(self.staged) + self.problem.has_offsets
        if self.problem.has_offsets:
            yield Step(product - 1, next(cutter.pieces(cutter.whole)))
        held: dict[Role, Piece] = {}
        for piece in cutter.pieces(self.extents(config)):
            for kernel, role in enumerate(self.staged):
                if held.get(role) != (wanted := cutter.piece_of(role, piece)):
                    held[role] = wanted
                    yield Step(kernel, wanted)
            slices = working_slices(ceil_div(piece.end_k - piece.first_k, tile_k), config.split_k)
            for term in range(self.launched_terms):
                adds = piece.first_k > 0 or term > 0
                own = piece._replace(slices=slices, stretch=self.stretch(config))
                yield Step(
                    product, own._replace(term=term, adds=adds, is_streamed=config.streams > 0)
                )
            if config.parallel and piece.end_k == problem.k:
                yield Step(product + 1, piece._replace(slices=config.split_k))

    def shared_bytes(self, config: Config) -> int:
        layout = self.shared_memory(config)
        return layout.size if layout else 0

    @property
    def _workspace_type(self) -> CppType:
        return SUM_TYPES[self.problem.sum] if self.carries else self.partial_type

    def _sum_bytes(self, config: Config, extents: Extents) -> int:
        parts = 1 if self.problem.grouped else extents.parts
        width = sum(round_up(n, 4) for n in (extents.n, *self.widths[1:]))
        return config.split_k * parts * self.planes * extents.m * width * self._workspace_type.size

    def _workspace_bytes(self, config: Config) -> int:
        if config.streams:
            # Each of up to 8 warps has a flag, as partial_sums.cuh lays them out.
            blocks = config.streams * math.prod(config.cluster)
            return blocks * (4 * config.tile[0] * config.tile[1] + 8 * 128)
        if config.parallel:
            held = self._held_bytes(self._reduced_tile, self._reducing_blocks(config))
            return self._sum_bytes(config, self.extents(config)) + held
        holds = self.in_turn > 1 and self.has_tile_epilogue
        return self._held_bytes(config.tile, self.launch(config).blocks) if holds else 0

    def _held_bytes(self, tile: Tile, blocks: int) -> int:
        """Returns the room for the products that wait for their siblings."""
        return 4 * (self.in_turn - 1) * tile[0] * tile[1] * blocks

    @property
    def _reduces_spans(self) -> bool:
        return self.problem.combines or self.problem.derives_scales

    @property
    def _reduced_tile(self) -> Tile:
        return (8, 128, 1) if self._reduces_spans else (4, 64, 1)

    def _reducing_blocks(self, config: Config) -> int:
        tiles = self.tile_count(*self._reduced_tile[:2], self.extents(config))
        return lesser(tiles, 16 * self.chip.multiprocessors)

    def tile_epilogue(self) -> list[Constants]:
        """Returns the constants of tile_epilogue.cuh, for a family that has it."""
        return []

    def _tiles_across(self, tile_n: int, n: int) -> int:
        return sum(ceil_div(each, tile_n) for each in (n, *self.widths[1:])) // self.in_turn

    def reduction_microseconds(self, config: Config) -> float:
        if not config.parallel:
            return 0
        return 3 + self._sum_bytes(config, self.cutter(self.problem).whole) / 0.8e6

    def steps(self, config: Config) -> int:
        """Returns the count of steps along K in one slice of a piece."""
        tiles = ceil_div(self.depth, self.problem.k_shares * self.phases * config.tile[2])
        # A group along K shares a tile with the next.
        return ceil_div(tiles + self.problem.grouped_along_k, config.split_k) * self.steps_per_tile

    def waves(self, config: Config) -> int:
        """Returns the blocks that the busiest SM runs, where each takes one slice of one tile."""
        blocks = self.likely_tile_count(*config.tile[:2]) * config.split_k
        return ceil_div(blocks, self.chip.multiprocessors) * self.in_turn

    def tile_count(self, tile_m: int, tile_n: int, piece: Extents | None = None) -> int:
        """Counts the tiles of D, or of a piece. With groups, it is the most that there can be."""
        problem = self.problem
        parts, m, n = piece[:3] if piece else (problem.parts, problem.m, problem.n)
        if (gather := problem.gather) and gather.is_phased:
            in_phase = math.prod(ceil_div(axis.positions, axis.divisor) for axis in gather.axes)
            parts, m = parts * gather.phases, gather.images(problem.m) * in_phase
        rows = lesser(m, m // tile_m + parts) if problem.grouped else ceil_div(m, tile_m) * parts
        return rows * self._tiles_across(tile_n, n)

    def likely_tile_count(self, tile_m: int, tile_n: int) -> int:
        """Returns the count of D's tiles. With groups, it is a guess for the cost model."""
        if not self.problem.grouped:
            return self.tile_count(tile_m, tile_n)
        m, parts = self.problem.m, self.problem.parts
        rows = min(max(parts, m // tile_m + parts // 2), m)
        return rows * self._tiles_across(tile_n, self.problem.n)

    def _group_list(self) -> Launch:
        problem, is_hopper = self.problem, self.chip.is_hopper
        row_bytes = problem.n * problem.d.values.element.width // 8 * problem.d.rest_is_cleared
        return make_launch(
            problem,
            name="fewbits_gemm_list_groups",
            purpose="checks the offsets"
            + ", and lists the groups that have rows" * problem.grouped,
            header="list_groups.cuh",
            template="ListGroups<Config>",
            constants=[
                ListGroupsConstants(
                    cleared_bytes=row_bytes and math.gcd(row_bytes, 16),
                    along_k=problem.grouped_along_k,
                ),
                DependentLaunchConstants(is_hopper),
            ],
            blocks=lesser(1 + problem.m * row_bytes // 2**16, self.chip.multiprocessors),
            threads=256,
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
                self.schedule(Config(tile, swizzle="HorizontalSwizzle"))._replace(
                    slicing=Slicing.NONE, may_stream=False, grouped_along_k=False
                ),
                DependentLaunchConstants(self.chip.is_hopper),
                *(self.tile_epilogue() if has_spans else ()),
                ReduceConstants(
                    complex=problem.is_complex,
                    unscaled=self.is_unscaled,
                    partial=self._workspace_type,
                    sum=SUM_TYPES[problem.sum],
                ),
            ],
            blocks=self._reducing_blocks(config),
            threads=tile[0] * tile[1] // (8 if has_spans else 1),
            programmatic_launch=self.chip.is_hopper,
        )


def working_slices(tiles: int, slices: int) -> int:
    """Returns how many slices have work, where all but the last take equal shares."""
    return ceil_div(tiles, ceil_div(tiles, slices)) if tiles and slices > 1 else 1
