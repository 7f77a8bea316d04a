"""What the two main loops have in common: their operands, their sums and their epilogue."""

import functools
import math
from typing import TypeVar

from ...._ops import Constraints, Role
from ...._quant import ceil_div
from ..constants import INT32, Constants, MainLoopConstants, TermConstants
from ..family import Chip, Config, Family, Finish, Tile, Unsupported
from ..shared_memory import Struct, epilogue_operands, of_mma_sync, of_wgmma, stage
from .epilogue import (
    element_instructions,
    may_stash,
    needs_stash,
    operand_constants,
    store_constants,
    tile_epilogue_constants,
)
from .operands import Operands

# A math takes the kind of operands that its main loop was told to read.
Read = TypeVar("Read", bound=Operands)
_NOMINAL_ROWS = 4096
# The kernel counts the steps of all its streamed tiles in 32 bits.
_LONGEST_STREAMED_K = 2**24
_L2_BYTES = 50 * 2**20
NO_REGISTERS_TO_STREAM = "the sums of so large a tile leave stream-K no registers"


class MainLoop(Family):
    has_tile_epilogue = True

    def __init__(self, name: str, operands: Operands, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, operands.problem, chip, constraints)
        self.operands = operands
        self.partial_type = operands.total_type
        self.is_unscaled = True
        self.staged, terms = operands.staged, len(operands.terms)
        is_whole = operands.total_type == INT32
        self.steps_per_tile, self.launched_terms = (1, terms) if is_whole else (terms, 1)
        if self.staged:
            # A cut along K changes the order of a sum, so there it must not depend on M.
            problem = self.problem
            if constraints.batch_invariant and not is_whole:
                problem = problem._replace(m=_NOMINAL_ROWS, batch_shape=(1, 1, 1))
            self.depth = self.cutter(problem).depth(always_carries=self.launched_terms > 1)
        if needs_stash(self.problem) and not may_stash(self.problem):
            raise Unsupported("the results or the inputs are too wide for a fused epilogue")
        # The planner asks for these many times while it ranks configurations.
        self.store = functools.cache(functools.partial(store_constants, operands, chip))
        self.instructions = functools.cache(functools.partial(element_instructions, operands, chip))
        self._epilogue = functools.cache(functools.partial(operand_constants, operands, chip))
        self.layout = functools.cache(self._layout)

    def _layout(
        self, tile: Tile, stages: int, warps: int, slot_bytes: int, stashes: bool
    ) -> Struct:
        return (of_wgmma if self.operands.has_tma else of_mma_sync)(
            stages=stages,
            stage=stage(*self.operands.stage_bytes(tile)),
            scales=self.operands.stage_scales(tile),
            tables=self.operands.tables,
            operands=epilogue_operands(self._epilogue(stashes), *tile[:2], self.phases > 1),
            warps=warps,
            slot_bytes=slot_bytes,
            stashed_sums=tile[0] * tile[1] * stashes,
        )

    def finishes(self) -> tuple[Finish, ...]:
        if not may_stash(self.problem) or self.phases > 1:
            return (Finish.IN_FRAGMENTS,)
        return tuple(Finish) if self.operands.has_tma else (Finish.IN_FRAGMENTS, Finish.IN_ROWS)

    def tile_epilogue(self) -> list[Constants]:
        return [tile_epilogue_constants(self.problem)]

    def phase_objection(self, config: Config) -> str | None:
        gather = self.problem.gather
        if gather and gather.is_phased and (config.split_k > 1 or gather.channels % config.tile[2]):
            return "the phases of a strided data gradient take whole taps, and no slices of K"
        return None

    def finish_objection(self, config: Config) -> str | None:
        if config.finish == Finish.IN_FRAGMENTS:
            is_possible = config.parallel or not needs_stash(self.problem)
            return None if is_possible else "this epilogue needs room for its sums in shared memory"
        unit = max(32, *(each.derived_block for each in self.problem.results))
        return (
            f"n must be a multiple of {unit} for this epilogue" if config.tile[1] % unit else None
        )

    def stream_objection(self, config: Config) -> str | None:
        problem = self.problem
        if problem.has_offsets or problem.gather or problem.list_length:
            return "stream-K takes no groups, convolutions or lists"
        if self.staged:
            name = next(iter(self.staged)).name.lower()
            return (
                f"{name} is copied first, for its format or because its rows are not aligned runs "
                "of 16 bytes along K, and that leaves stream-K no scratch memory"
            )
        if problem.k >= _LONGEST_STREAMED_K or config.parallel:
            return "K is too long for stream-K"
        return "stream-K has no room for this epilogue's sums" if config.finish else None

    def streamed_steps(self, config: Config) -> tuple[int, int]:
        """Returns the steps of the busiest block, and the most other blocks that share its tile."""
        m, n = (config.tile[i] * config.cluster[i] for i in range(2))
        tiles, steps = self.tile_count(m, n), self.steps(config)
        each = ceil_div(tiles * steps, config.streams)
        return each, steps // each - 1 if steps % each == 0 else ceil_div(steps, each)

    @functools.cached_property
    def is_deep(self) -> bool:
        # D is small and the operands overflow L2, as in a weight's gradient.
        problem = self.problem
        return problem.k > 8 * max(problem.m, problem.n) and self._moved_bytes > _L2_BYTES

    @property
    def memory_microseconds(self) -> float:
        """Returns the time to move each operand and result once, at an H200's 3.8 TB/s."""
        return self._moved_bytes / 3.8e6

    @functools.cached_property
    def _moved_bytes(self) -> float:
        problem = self.problem
        rows = problem.m * (1 if problem.grouped else problem.parts)
        extents = rows, sum(self.widths) * problem.parts, problem.k // problem.k_shares
        read = list(self.operands.stage_bytes(extents))
        if patches := self.operands.patches:
            read[patches.side] //= patches.taps
        bits = sum(each.values.element.bits for each in (*problem.results, problem.c) if each)
        return sum(read) + rows * sum(self.widths) / self.in_turn * bits / 8

    def fewest_slices(self, tile: Tile) -> int:
        """Returns the count of slices of K that keeps each one's sum within int32."""
        if self.partial_type != INT32:
            return 1
        largest_product = math.prod(
            128 if name == "s8" and not x.zero_points else 255
            for name, x in zip(self.operands.types, (self.problem.a, self.problem.b), strict=True)
        )
        longest = (2**31 - 1) // largest_product
        if self.depth <= longest:
            return 1
        return ceil_div(ceil_div(self.depth, tile[2]), max(longest // tile[2], 1))

    def notes(self, config: Config) -> list[str]:
        notes = list(self.operands.notes)
        if self.operands.patches and not self.operands.patches.has_vectors:
            notes.append(
                "patches are read element by element: channels are not in runs of 16 bytes"
            )
        if self.operands.kind == "fp8" and self.operands.is_promoted:
            has_scales = any(x.scales_change_along_k for x in (self.problem.a, self.problem.b))
            hint = "" if has_scales else "; fast_accum=True is faster and less exact"
            notes.append(f"sums move to float32 after every {config.tile[2]} of K{hint}")
        if self.phases > 1:
            notes.append(f"the pixels make {self.phases} phases, each with only its own taps")
        if count := len(self.problem.siblings):
            notes.append(f"{1 + count} weights share the launch")
        if config.finish == Finish.OVERLAPPED:
            notes.append("warps of their own run the epilogue, while the next tile is multiplied")
        if config.streams:
            notes.append("the blocks take equal shares of all the tiles' steps (stream-K)")
        if self.problem.derives_scales:
            notes.append("the epilogue derives the scales of the result's blocks")
        if len(self.operands.terms) > 1:
            notes.append(f"the operands' parts make {len(self.operands.terms)} products")
        if (extents := self.extents(config)) != self.cutter(self.problem).whole:
            notes.append(f"scratch memory holds pieces of {' x '.join(map(str, extents[1:]))}")
        if self.fewest_slices(config.tile) > 1:
            notes.append("the sum could pass int32, so slices of K are added in int64")
        return notes

    def constants(
        self, config: Config, swapped: bool, consumers_along_k: int = 1, has_room: bool = False
    ) -> list[Constants]:
        """Returns the groups of constants that either main loop fills in the same way.

        `has_room` says that the threads which fetch block scales have registers to spare.
        """
        operands = self.operands
        return [
            self.schedule(config),
            self._term_constants(),
            MainLoopConstants(
                stages=config.stages,
                swapped=swapped,
                element_bytes=operands.element_bytes,
                signed_a=operands.types[0] == "s8",
                signed_b=operands.types[1] == "s8",
                across_k=operands.is_across_k,
                gathers_vectors=operands.patches is not None and operands.patches.has_vectors,
                promoted=operands.is_promoted,
                sum=operands.sum_type,
                total=operands.total_type,
            ),
            *operands.constants(config.tile, consumers_along_k, has_room),
            self._epilogue(bool(config.finish)),
            *(self.tile_epilogue() if config.finish else ()),
        ]

    def _term_constants(self) -> TermConstants:
        roles, operands = (Role.A, Role.B), self.operands
        planes = [self.staged[x].form.planes if x in self.staged else 1 for x in roles]
        of_a, of_b, ranks = (
            sum(each << 4 * index for index, each in enumerate(entries)).to_bytes(8, "little")
            for entries in zip(*operands.terms, strict=True)
        )
        return TermConstants(
            staged_a=Role.A in self.staged,
            staged_b=Role.B in self.staged,
            # A stage of a decoding kernel holds all the planes of A.
            term_planes_a=planes[0] // operands.planes,
            term_planes_b=planes[1],
            plane_of_term_a=of_a,
            plane_of_term_b=of_b,
            term_ranks=ranks,
            carries=self.carries,
        )
