"""The kernel that writes an operand in a form that tensor cores read (staging.cuh)."""

import math
from typing import NamedTuple

import torch

from ..._ops import CONSTANT, Axis, Element, Matrix, Operand, Problem, Role, Storage, element_of
from ..._quant import ceil_div, round_up
from .constants import DependentLaunchConstants, StagedAs, StagingConstants
from .reader import Runs, lies_along_k, reader_constants, runs_of
from .shared_memory import of_readers
from .source import Launch, make_launch

_THREADS = 256
_DTYPES = {
    StagedAs.DIGITS: torch.int8,
    StagedAs.FLOAT16: torch.float16,
    StagedAs.BFLOAT16: torch.bfloat16,
}


class Form(NamedTuple):
    """Says what an operand is staged as. `StagingConstants` describes the first five fields."""

    staged_as: StagedAs = StagedAs.CODES
    parts: int = 1
    has_finite_plane: bool = False
    part_gain: int = 1
    may_be_infinite: bool = False
    # The copy leaves any other scale to the product.
    has_scales: bool = False
    has_global_scale: bool = False
    is_rounded: bool = False

    @property
    def planes(self) -> int:
        return self.parts + self.has_finite_plane


class Staging(NamedTuple):
    """Holds a kernel whose D takes the place of an operand's values, and has so many bytes."""

    role: Role
    problem: Problem
    launch: Launch
    bytes: int


class Staged:
    """Describes the copy of one operand of a problem, which holds one piece at a time."""

    def __init__(self, problem: Problem, role: Role, form: Form) -> None:
        self.role, self.form, self._grouped = role, form, problem.grouped
        self._list_length = problem.list_length
        self.source = source = problem.a if role == Role.A else problem.b
        self.element = source.values.element
        gather = problem.gather
        self._gather = gather if gather and role == Role.B and not gather.is_a else None
        if form.staged_as != StagedAs.CODES:
            self.element = element_of(_DTYPES[form.staged_as], "")
        # If this is True, all the matrices of a batch share one copy.
        self.is_shared = problem.parts == 1 or all(
            axis == CONSTANT for each in source.matrices for axis in each.axes[:3]
        )

    def row_bytes(self, depth: int) -> int:
        return self._padded(depth) * self.form.planes * self.element.bits // 8

    def operand(self, parts: int, rows: int, depth: int) -> Operand:
        """Describes a copy with room for so much, as the product reads it."""
        source, form, row_bits = self.source, self.form, 8 * self.row_bytes(depth)
        part = CONSTANT if self.is_shared else Axis(rows * row_bits)
        axes = (CONSTANT, CONSTANT, part, Axis(row_bits), Axis(self.element.bits))
        shape = (1, 1, 1 if self.is_shared else parts, rows, self._padded(depth) * form.planes)
        if form.staged_as == StagedAs.CODES:
            return source._replace(shape=shape, values=Matrix(self.element, axes), is_staged=True)
        return Operand(
            source.label,
            shape,
            Matrix(self.element, axes),
            scales=None if form.has_scales else source.scales,
            has_global_scale=source.has_global_scale and not form.has_global_scale,
            is_staged=True,
        )

    def staging(self, parts: int, rows: int, depth: int, is_hopper: bool) -> Staging:
        a, d, depth = self._applied(), self.operand(parts, rows, depth), self._padded(depth)
        batch, (m, k) = a.shape[:3], a.shape[-2:]
        d = Operand(d.label, d.shape, d.values._replace(element=_raw(self.element)), is_staged=True)
        # The kernel has no use for B, so it is A's first element over and over.
        b = Operand(a.label, (*batch, depth, k), Matrix(a.values.element, (CONSTANT,) * 5))
        problem = Problem(m, depth, k, batch, self._grouped, a, b, c=None, bias=None, d=d)
        problem = problem._replace(list_length=self._list_length)
        if self._gather:
            problem = problem._replace(gather=self._gather._replace(is_staged=True))
        along_k = lies_along_k(a) and not self._gather
        # A longer run shares the work on its levels among more codes, but takes more registers.
        own_rows = 4 if along_k else 16 if a.is_nested and self.form.planes == 1 else 8
        warp_rows, warp_depth = (4 * own_rows, 64) if along_k else (8 * own_rows, 32)
        warps = d.shape[2] * ceil_div(rows, warp_rows) * ceil_div(depth, warp_depth)
        launch = make_launch(
            problem,
            name="fewbits_gemm_staging",
            purpose=self._purpose(),
            header="staging.cuh",
            template="Staging<Config>",
            constants=[
                reader_constants(runs_of(a, 8 if along_k else own_rows, along_k), Runs()),
                StagingConstants(*self.form[:5], own_rows, self.is_shared and self._grouped),
                DependentLaunchConstants(is_hopper),
            ],
            blocks=ceil_div(32 * warps, _THREADS),
            threads=_THREADS,
            shared_memory=of_readers(),
            blocks_per_sm=2,
            programmatic_launch=is_hopper,
        )
        return Staging(self.role, problem, launch, math.prod(d.shape) * self.element.bits // 8)

    def _padded(self, depth: int) -> int:
        is_float = self.form.staged_as in (StagedAs.FLOAT16, StagedAs.BFLOAT16)
        return round_up(depth, 64 if is_float else 128)

    def _applied(self) -> Operand:
        """Returns the source, with only those of its scales that go into the copy."""
        source, form = self.source, self.form
        if form.staged_as == StagedAs.CODES:
            values = source.values._replace(element=_raw(self.element))
            return Operand(source.label, source.shape, values, is_aligned=source.is_aligned)
        return source._replace(
            scales=source.scales if form.has_scales else None,
            has_global_scale=source.has_global_scale and form.has_global_scale,
        )

    def _purpose(self) -> str:
        form, name = self.form, self.role.name.lower()
        if self._gather:
            return f"writes out the patches of {name}, transposed"
        if form.staged_as == StagedAs.CODES:
            return f"{'copies' if lies_along_k(self.source) else 'transposes'} the codes of {name}"
        kind = str(_DTYPES[form.staged_as]).removeprefix("torch.")
        kind = f"{form.parts} {kind} parts" if form.parts > 1 else kind
        return f"writes {name}, {'rounded' if form.is_rounded else 'exactly'}, as {kind}"


def _raw(element: Element) -> Element:
    return Element(f"u{element.bits}", Storage.Unsigned, element.bits)
