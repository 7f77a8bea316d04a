"""What every way of reading A and B gives to a main loop, and the layouts that loops can read."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

from ...._ops import CONSTANT, Axis, Constraints, Operand, Problem, Role
from ..constants import FLOAT, INT32, Constants
from ..family import VECTOR_BITS, Tile, Unsupported
from ..gemv import long_operand
from ..shared_memory import Field, Struct
from ..staging import Form, Staged
from .patches import Patches

# Tensor cores multiply two types only if they are of the same kind.
KINDS = {"s8": "int8", "u8": "int8", "e4m3": "fp8", "e5m2": "fp8"}
KINDS |= {name: name for name in ("bf16", "f16", "tf32")}
ELEMENT_BYTES = {"int8": 1, "fp8": 1, "bf16": 2, "f16": 2, "tf32": 4}


class Term(NamedTuple):
    """Multiplies one plane of A by one of B. The rank says how their product is weighted."""

    plane_of_a: int = 0
    plane_of_b: int = 0
    rank: int = 0


class Operands(abc.ABC):
    """Describes A and B on their way to the tensor cores.

    Args:
        given: the problem as the caller has it.
        constraints: those of the plan.
        types: the types that the tensor cores multiply, of A and of B.
        forms: what A and B are staged as. One with None keeps its format.
        is_promoted: whether the tensor cores' sums are added to float32 totals as they go.
        has_tma: whether the main loop loads with TMA, and not with cp.async.
        terms: what adds up to the product.
    """

    is_decoded = False  # If B is, it reaches the tensor cores from registers.
    tables: tuple[Field, ...] = ()  # The kernel keeps these in shared memory.

    def __init__(
        self,
        given: Problem,
        constraints: Constraints,
        types: tuple[str, str],
        forms: tuple[Form | None, Form | None],
        is_promoted: bool,
        has_tma: bool,
        terms: Sequence[Term] = (Term(),),
    ) -> None:
        self.given, self.types, self.terms = given, types, terms
        self.is_promoted, self.has_tma = is_promoted, has_tma
        self.kind = KINDS[types[0]]
        self.element_bytes = ELEMENT_BYTES[self.kind]
        self.planes = (
            forms[0].parts if forms[0] and self.is_decoded else 1
        )  # A stage holds this many parts of A.
        self.sum_type = INT32 if self.kind == "int8" else FLOAT
        self.total_type = FLOAT if is_promoted else self.sum_type
        # wgmma reads either 16-bit operand across K, and mma.sync reads both so or neither.
        is_plain = not self.is_decoded and forms == (None, None)
        self.is_across_k = is_plain and not has_tma and lie_across_k(given)
        self._reads_across_k = has_tma and not self.is_decoded and self.element_bytes == 2
        self.patches = Patches(given, given.gather) if given.gather else None
        if self.patches and not (self.patches.is_a or self._reads_across_k or self.is_across_k):
            if not (is_plain and can_stage_patches(given)):
                raise Unsupported(
                    "fewbits has no such kernel for a weight's gradient of these types and channels"
                )
            self.patches, forms = None, (None, Form())
        has_whole_boxes = not (constraints.tile and constraints.tile[1] % 64)
        self.b_has_taps = self._reads_across_k and has_whole_boxes and lies_in_taps(given)
        self.staged: dict[Role, Staged] = {}
        self.notes: list[str] = []
        a = self._readable(Role.A, given.a, forms[0], constraints)
        b = self._readable(Role.B, given.b, forms[1], constraints)
        if given.siblings and b.is_staged:
            raise Unsupported("the weights must be copied first")
        self.problem = given._replace(a=a, b=b, gather=given.gather if self.patches else None)
        self.along_k = [has_dense_rows(a, -1), has_dense_rows(b, -1)]
        if self.is_across_k:
            self.along_k = [False, False]
        if self.patches:
            self.along_k[self.patches.side] = self.patches.is_a

    @abc.abstractmethod
    def default_depth(self) -> int:
        """Returns the k of the tiles that are worth trying."""

    @abc.abstractmethod
    def depth_objection(self, depth: int) -> str | None:
        """Says why a tile cannot have this k."""

    @abc.abstractmethod
    def stage_scales(self, tile: Tile) -> Struct:
        """Returns the layout of the scales that go with one stage."""

    @abc.abstractmethod
    def constants(self, tile: Tile, consumers_along_k: int, has_room: bool) -> list[Constants]:
        """Returns its own constants, for a kernel that splits a stage's K among some consumers."""

    def stage_bytes(self, tile: Tile) -> tuple[int, int]:
        """Returns the bytes of A and of B in one stage."""
        m, n, k = tile
        b_bits = self.problem.b.values.element.bits
        return m * k * self.element_bytes * self.planes, n * k * b_bits // 8

    def _readable(
        self, role: Role, operand: Operand, form: Form | None, constraints: Constraints
    ) -> Operand:
        """Returns the operand as the main loop finds it, and records whether it is staged."""
        if form is None and self._can_read_in_place(operand, is_a=role == Role.A):
            return operand
        name = role.name.lower()
        if long_operand(self.given, constraints) == role:
            raise Unsupported(f"{name} would be written out first, to be read only once")
        if form is None:
            self.notes.append(
                f"the codes of {name} are copied at each call, since they do not lie along K in "
                "rows that are aligned to 16 bytes"
            )
        self.staged[role] = staged = Staged(self.given, role, form or Form())
        return staged.operand(self.given.parts, *operand.shape[-2:])

    def _can_read_in_place(self, operand: Operand, is_a: bool) -> bool:
        bits = operand.values.element.bits
        is_gathered = self.patches is not None and self.patches.is_a == is_a
        across = self._reads_across_k and bits == 16 and has_dense_rows(operand, -2)
        # A group may start at any row, and a TMA box only at a multiple of 16 bytes.
        across &= not (self.given.grouped and is_a)
        # cp.async touches all of a row's last 16 bytes, even where K ends sooner.
        stays_within_rows = self.has_tma or self.given.k * bits % VECTOR_BITS == 0
        is_special = is_gathered or self.is_across_k or (self.b_has_taps and not is_a)
        return is_special or across or (has_dense_rows(operand, -1) and stays_within_rows)


def lie_across_k(problem: Problem) -> bool:
    """Says whether both operands' rows lie side by side, in whole vectors of 8 or 16-bit codes."""
    gather = problem.gather
    if problem.has_offsets or problem.siblings or (gather and gather.is_a):
        return False
    plain = (problem.a,) if gather else (problem.a, problem.b)
    return not (problem.a.scales_change_along_k or problem.b.scales_change_along_k) and all(
        x.values.element.bits in (8, 16)
        and has_dense_rows(x, -2)
        and x.shape[-2] * x.values.element.bits % VECTOR_BITS == 0
        for x in plain
    )


def can_stage_patches(problem: Problem) -> bool:
    """Says whether the staging kernel can write out the patches of a weight's gradient."""
    b = problem.b
    is_simple = b.values.element.bits == 8 and not (b.zero_points or b.scales_change_along_k)
    return is_simple and bool(problem.gather and Patches(problem, problem.gather).has_vectors)


def lies_in_taps(problem: Problem) -> bool:
    """Says whether B is a channels-last filter that a data gradient can read across K."""
    gather, b = problem.gather, problem.b.values
    if not (gather and gather.is_a and problem.parts == 1 and problem.b.is_aligned):
        return False
    tap = problem.n * b.element.bits
    column = Axis(tap, gather.channels, problem.k // gather.channels * tap)
    return (b.element.bits, b.row, b.column) == (
        16,
        Axis(16),
        column,
    ) and gather.channels % 64 == tap % VECTOR_BITS == 0


def has_dense_rows(operand: Operand, inner: int) -> bool:
    """Returns whether it is dense along axis `inner` (-1 or -2), in rows aligned to 16 bytes."""
    axes, shape = operand.values.axes, operand.shape
    outer = -3 - inner
    others = [axes[i] for i in (0, 1, 2, outer) if shape[i] > 1]
    return (
        (operand.is_aligned or operand.is_staged)
        and (axes[inner] == Axis(operand.values.element.bits) or shape[inner] == 1)
        and (axes[outer] != CONSTANT or shape[outer] == 1)
        and all(a.run == 1 and a.stride % VECTOR_BITS == 0 and a.stride < 2**42 for a in others)
    )
