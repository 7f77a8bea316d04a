"""What every way of reading A and B gives to a main loop, and the layouts that loops can read."""

import abc
import math
from typing import NamedTuple

from ...._native.gemm_call import Role
from ...._ops import CONSTANT, Axis, Matrix, Operand, Problem, Sum
from ...._quant import ceil_div
from .. import staging
from ..constants import FLOAT, INT32, OperandConstants
from ..family import Staging, Tile, Unsupported, round_up
from ..shared_memory import Field, Struct
from .patches import Patches

# Tensor cores multiply two types only if they are of the same kind.
KINDS = {"s8": "int8", "u8": "int8", "e4m3": "fp8", "e5m2": "fp8", "bf16": "bf16", "f16": "f16"}
VECTOR_BITS = 128
FIRST_WITH_FP8 = 89


class Loads(NamedTuple):
    """What a main loop's loads from global memory can do."""

    reads_across_k: bool  # whether 16-bit operands may be dense along M or N
    reads_whole_vectors: bool  # whether it touches a row's last 16 bytes even where K ends sooner


class Input(NamedTuple):
    """One operand as the main loop finds it in memory, and how it got there."""

    role: Role
    operand: Operand
    is_copied: bool = False  # whether its codes are first copied into another layout
    staging: Staging | None = None  # the kernel that writes it first, if it is one of ours


class Operands(abc.ABC):
    """A and B on their way to the tensor cores.

    Args:
        given: the problem as the caller has it.
        inputs: A and B in memory.
        types: the types that the tensor cores multiply, of A and of B.
        is_promoted: whether the tensor cores' sums are added to float32 totals as they go.
        patches: the operand that is gathered, in a convolution.
    """

    # These are the tables that the kernel keeps in shared memory.
    tables: tuple[Field, ...] = ()

    def __init__(
        self,
        given: Problem,
        inputs: tuple[Input, Input],
        types: tuple[str, str],
        is_promoted: bool,
        patches: Patches | None,
    ) -> None:
        self.given, self.inputs, self.types = given, inputs, types
        self.is_promoted, self.patches = is_promoted, patches
        a, b = (each.operand for each in inputs)
        self.problem = given._replace(a=a, b=b)
        self.kind = KINDS[types[0]]
        self.element_bytes = 1 if self.kind in ("int8", "fp8") else 2
        self.sum_type = INT32 if self.kind == "int8" else FLOAT
        self.total_type = FLOAT if is_promoted else self.sum_type
        self.instruction_type = "s32" if self.kind == "int8" else "f32"
        self.along_k = [has_dense_rows(a, -1), has_dense_rows(b, -1)]
        if patches:
            self.along_k[patches.side] = patches.is_a

    @abc.abstractmethod
    def default_depth(self) -> int:
        """Returns the k of the tiles that are worth trying."""

    @abc.abstractmethod
    def depth_objection(self, depth: int) -> str | None:
        """Says why a tile cannot have this k."""

    @abc.abstractmethod
    def stage_bytes(self, tile: Tile) -> tuple[int, int]:
        """Returns the bytes of A and of B in one stage."""

    @abc.abstractmethod
    def stage_scales(self, tile: Tile) -> Struct:
        """Returns the layout of the scales that go with one stage."""

    def epilogue_zero_points(self) -> tuple[bool, bool]:
        """Returns whether the epilogue must correct the sums for A's and for B's zero points."""
        return self.problem.a.zero_points is not None, self.problem.b.zero_points is not None

    def constants(self) -> OperandConstants:
        return OperandConstants(
            element_bytes=self.element_bytes,
            signed_a=self.types[0] == "s8",
            signed_b=self.types[1] == "s8",
            gathers_vectors=self.patches is not None and self.patches.has_vectors,
            promoted=self.is_promoted,
            sum=self.sum_type,
            total=self.total_type,
        )

    def fewest_slices(self, tile: Tile) -> int:
        """Returns the count of slices of K that keeps each one's sum within int32."""
        if self.total_type != INT32:
            return 1
        problem = self.problem
        largest_product = math.prod(
            128 if name == "s8" and not operand.zero_points else 255
            for name, operand in zip(self.types, (problem.a, problem.b), strict=True)
        )
        longest = (2**31 - 1) // largest_product
        if problem.k <= longest:
            return 1
        return ceil_div(ceil_div(problem.k, tile[2]), max(longest // tile[2], 1))

    def memory_microseconds(self) -> float:
        """Returns the time to move A, B and D once, at the 3.8 TB/s that an H200 gives them."""
        problem = self.problem
        rows = problem.m * (1 if problem.grouped else problem.parts)
        read = list(self.stage_bytes((rows, problem.n * problem.parts, problem.k)))
        if self.patches:
            read[self.patches.side] //= self.patches.taps
        return (sum(read) + rows * problem.n * problem.d.values.element.bits / 8) / 3.8e6

    def notes(self, tile: Tile) -> list[str]:
        notes = [
            f"the codes of {staging.name_of(each.role)} are copied at each call, since they do "
            "not lie along K in rows that are aligned to 16 bytes"
            for each in self.inputs
            if each.is_copied
        ]
        if self.patches and not self.patches.has_vectors:
            notes.append(
                "patches are read element by element: channels are not in runs of 16 bytes"
            )
        if self.kind == "fp8" and self.is_promoted:
            has_block_scales = any(each.operand.scales_change_along_k for each in self.inputs)
            hint = "" if has_block_scales else "; fast_accum=True is faster and less exact"
            notes.append(f"sums move to float32 after every {tile[2]} of K{hint}")
        if self.fewest_slices(tile) > 1:
            notes.append("the sum could pass int32, so slices of K are added in int64")
        return notes


def require_tensor_cores(problem: Problem) -> None:
    """Raises `Unsupported` for a problem that no way of reading brings to the tensor cores."""
    if problem.is_complex:
        raise Unsupported("fewbits has no kernel that multiplies complex numbers on tensor cores")
    if problem.k == 0:
        raise Unsupported("K is 0")
    if problem.sum == Sum.Float64:
        raise Unsupported(
            "this needs float64 sums, and fewbits has no kernel for those on tensor cores"
        )
    if any(axis.run > 1 for each in (problem.a, problem.b) for axis in each.values.axes):
        raise Unsupported("fewbits has no kernel that feeds an interleaved layout to tensor cores")


def patches_of(problem: Problem, loads: Loads) -> Patches | None:
    return Patches(problem, problem.gather, loads.reads_across_k) if problem.gather else None


def stored_input(problem: Problem, role: Role, loads: Loads) -> Input:
    """Returns an operand in its own format: in place if the loads can read it, or else a copy."""
    is_a = role == Role.A
    operand = problem.a if is_a else problem.b
    bits = operand.values.element.bits
    is_gathered = problem.gather is not None and problem.gather.is_a == is_a
    across = loads.reads_across_k and bits == 16 and has_dense_rows(operand, -2)
    # A group may start at any row, and a TMA box only at a multiple of 16 bytes.
    across &= not (problem.grouped and is_a)
    along = has_dense_rows(operand, -1)
    if loads.reads_whole_vectors:
        along &= problem.k * bits % VECTOR_BITS == 0
    if is_gathered or across or along:
        return Input(role, operand)
    copy = _in_padded_rows(operand)
    can_transpose = bits == 8 and operand.shape[-2] % 16 == 0 and has_dense_rows(operand, -2)
    kernel = staging.transposition(role, operand, copy) if can_transpose else None
    return Input(role, copy, is_copied=True, staging=kernel)


def widened_input(problem: Problem, role: Role, planes: int) -> Input:
    """Returns an operand that a kernel first writes as `planes` bfloat16 parts."""
    operand = problem.a if role == Role.A else problem.b
    wide = staging.as_bfloat16(operand, planes)
    return Input(role, wide, staging=staging.widening(role, operand, wide, planes))


def has_dense_rows(operand: Operand, inner: int) -> bool:
    """Returns whether it is dense along axis `inner` (-1 or -2), in rows aligned to 16 bytes."""
    axes, shape = operand.values.axes, operand.shape
    outer = -3 - inner
    others = [axes[i] for i in (0, 1, 2, outer) if shape[i] > 1]
    return (
        operand.is_aligned
        and (axes[inner] == Axis(operand.values.element.bits) or shape[inner] == 1)
        and (axes[outer] != CONSTANT or shape[outer] == 1)
        and all(a.run == 1 and a.stride % VECTOR_BITS == 0 and a.stride < 2**42 for a in others)
    )


def _in_padded_rows(operand: Operand) -> Operand:
    """Describes a K-major copy of the operand. A batch axis that is broadcast stays so."""
    values, shape = operand.values, operand.shape
    axes = [Axis(values.element.bits)]
    stride = round_up(shape[-1] * values.element.bits, VECTOR_BITS)
    for index in (3, 2, 1, 0):
        is_broadcast = index < 3 and values.axes[index] == CONSTANT
        axes.insert(0, CONSTANT if is_broadcast else Axis(stride))
        stride *= 1 if is_broadcast else shape[index]
    return operand._replace(values=Matrix(values.element, tuple(axes)), is_aligned=True)
