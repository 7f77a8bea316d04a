"""Cuts a product into pieces, so that its staged operands fit in a bounded scratch memory.

A cut along K has the pieces add up their sums in a workspace, which is scratch memory too.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..._ops import Problem, Role
from ..._quant import ceil_div, round_up
from .sizes import lesser
from .staging import Staged

SCRATCH_BYTES = 60 << 20
# A cut along K is at a multiple of this, and so of every tile's k.
_DEPTH_UNIT = 256
_COUNTS = sorted({base << power for base in (1, 3) for power in range(24)})

Span = tuple[int, int]


class Extents(NamedTuple):
    parts: int
    m: int
    n: int
    k: int


class Piece(NamedTuple):
    """cpp/gemm/problem.h describes the fields."""

    first_part: int
    end_part: int
    first_m: int
    end_m: int
    first_n: int
    end_n: int
    first_k: int
    end_k: int
    slices: int = 1
    stretch: int = 1
    term: int = 0
    adds: bool = False
    is_streamed: bool = False


class Step(NamedTuple):
    """Is one launch. Stagings and the other kernels are counted together, the stagings first."""

    kernel: int
    piece: Piece


def scratch_room(problem: Problem) -> int:
    return problem.scratch_bytes or SCRATCH_BYTES


class Cutter(NamedTuple):
    """Finds the largest extents of a piece that make the product quickest."""

    problem: Problem
    staged: Mapping[Role, Staged]
    multiprocessors: int
    terms: int
    sum_bytes: int  # One sum takes this much of a workspace.

    @property
    def whole(self) -> Extents:
        return Extents(self.problem.parts, self.problem.m, self.problem.n, self.problem.k)

    def depth(self, always_carries: bool) -> int:
        """Returns the K of a piece. It is chosen before the tile, so it supposes a large one."""
        whole = self.whole
        if self._bytes(whole, always_carries) <= scratch_room(self.problem):
            return whole.k
        depths = {min(round_up(ceil_div(whole.k, x), _DEPTH_UNIT), whole.k) for x in _COUNTS}
        ranked = (self._best(k, (128, 256), always_carries or k < whole.k) for k in depths)
        return min(ranked)[1].k

    def extents(self, depth: int, unit: tuple[int, int], slices: int) -> Extents:
        """M and N are cut at multiples of `unit`, and `slices` of K lie in the workspace."""
        whole = self.whole._replace(k=depth)
        fits = not self.staged or self._bytes(whole, slices) <= scratch_room(self.problem)
        return whole if fits else self._best(depth, unit, slices)[1]

    def pieces(self, extents: Extents) -> Iterator[Piece]:
        """Yields them in the order that stages the fewest bytes. K changes fastest."""
        parts, ms, ns, ks = (_spans(*pair) for pair in zip(self.whole, extents, strict=True))
        pairs = list(itertools.product(ms, ns))
        if self._staged_bytes(extents, Role.B) < self._staged_bytes(extents, Role.A):
            pairs.sort(key=lambda pair: pair[1])
        for part, (m, n), k in itertools.product(parts, pairs, ks):
            yield Piece(*part, *m, *n, *k)

    def piece_of(self, role: Role, piece: Piece) -> Piece:
        """Returns what must be staged of one operand, whose rows are the staging kernel's M."""
        parts = (0, 1) if self._is_kept(role) else piece[0:2]
        rows = piece[2:4] if role == Role.A else piece[4:6]
        return Piece(*parts, *rows, 0, 0, piece.first_k, piece.end_k)

    def _is_kept(self, role: Role) -> bool:
        return self.staged[role].is_shared and not self.problem.grouped

    def _bytes(self, extents: Extents, slices: int) -> int:
        parts, m, n, k = extents
        width = n + sum(each.n for each in self.problem.siblings)
        total = slices * self.sum_bytes * (1 if self.problem.grouped else parts) * m * width
        for role, each in self.staged.items():
            total += (
                (1 if each.is_shared else parts) * (m if role == Role.A else n) * each.row_bytes(k)
            )
        return total

    def _best(self, depth: int, unit: tuple[int, int], slices: int) -> tuple[float, Extents]:
        whole, least = (
            self.whole,
            Extents(1, min(unit[0], self.whole.m), min(unit[1], self.whole.n), depth),
        )
        if self.problem.siblings:
            least = least._replace(n=whole.n)

        def most(base: Extents, field: str, unit: int) -> int:
            """Returns the largest extent that fits. The bytes are linear in each."""
            fixed = self._bytes(base._replace(**{field: 0}), slices)
            each = self._bytes(base._replace(**{field: 1}), slices) - fixed
            end: int = getattr(whole, field)
            fitting = max(scratch_room(self.problem) - fixed, 0) // each if each else end
            return end if fitting >= end else fitting // unit * unit

        def near(largest: int, end: int, unit: int) -> set[int]:
            """Returns extents that may waste less of the last wave, or of the last piece."""
            if largest in (0, end):
                return {largest} - {0}
            even = round_up(ceil_div(end, ceil_div(end, largest)), unit)
            return {even, *range(largest, max(largest - 8 * unit, 0), -unit)}

        tallest = most(least, "m", unit[0])
        heights = {min(round_up(ceil_div(whole.m, count), unit[0]), tallest) for count in _COUNTS}
        heights |= near(most(least._replace(n=whole.n), "m", unit[0]), whole.m, unit[0])
        found = []
        for m in heights - {0}:
            widest = most(least._replace(m=m), "n", unit[1])
            for n in near(widest, whole.n, unit[1]):
                each = least._replace(m=m, n=n)
                parts = ceil_div(whole.parts, ceil_div(whole.parts, max(most(each, "parts", 1), 1)))
                if n >= least.n:
                    found.append(each._replace(parts=parts))
        ranked = ((self._microseconds(each, unit, slices), each) for each in found)
        return min(ranked, default=(float("inf"), least))

    def _staged_bytes(self, extents: Extents, outer: Role) -> int:
        """Counts what is written, where the loop over the rows of `outer` is outermost."""
        whole, total = self.whole, 0
        across = {Role.A: ceil_div(whole.m, extents.m), Role.B: ceil_div(whole.n, extents.n)}
        for role, each in self.staged.items():
            rows, other = (whole.m, Role.B) if role == Role.A else (whole.n, Role.A)
            stays = extents.k == whole.k and (role == outer or across[role] == 1)
            copies = 1 if each.is_shared else whole.parts
            total += copies * rows * each.row_bytes(whole.k) * (1 if stays else across[other])
        return total

    def _microseconds(self, extents: Extents, unit: tuple[int, int], slices: int) -> float:
        """The figures are those of an H100: 3 TB/s, and 5 million bytes of products an SM."""
        whole, (tile_m, tile_n) = self.whole, unit
        element_bytes = max(each.element.bits // 8 for each in self.staged.values()) or 1
        cuts = ceil_div(whole.k, extents.k)
        depth = whole.k / self.problem.k_shares
        wave = tile_m * tile_n * (depth * self.terms * element_bytes / 5.4e6 + slices * cuts / 5e3)
        total = min(self._staged_bytes(extents, role) for role in (Role.A, Role.B)) / 2.5e6
        for (ms, m), (ns, n) in itertools.product(*map(_sizes, whole[1:3], extents[1:3])):
            parts = 1 if self.problem.grouped else extents.parts
            waves = ceil_div(
                parts * ceil_div(m, tile_m) * ceil_div(n, tile_n), self.multiprocessors
            )
            total += ms * ns * ceil_div(whole.parts, extents.parts) * (waves * wave + 8 * cuts)
        return total


def _spans(end: int, size: int) -> list[Span]:
    return [(first, lesser(first + size, end)) for first in range(0, end, size or 1)] or [(0, 0)]


def _sizes(end: int, size: int) -> list[tuple[int, int]]:
    """Returns how many pieces there are of each size."""
    return [(end // size, size), *[(1, end % size)] * bool(end % size)]
