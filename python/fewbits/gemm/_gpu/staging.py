"""Kernels that run before a product, and write an operand in the form that the product reads."""

import math

import torch

from ..._ops import (
    CONSTANT,
    Axis,
    Matrix,
    Operand,
    Problem,
    Role,
    Shape,
    describe_strided,
    element_of,
)
from ..._quant import ceil_div, round_up
from .constants import UINT32, UINT64, WidenConstants
from .family import Config, Staging
from .shared_memory import OF_WIDENING
from .source import make_launch

_WIDENING_THREADS = 256
_PANEL_ELEMENTS = 64


def _own_batch(operand: Operand) -> Shape:
    """Returns the operand's batch shape, with 1 for each axis that it is broadcast along."""
    return tuple(
        size if any(each.axes[axis] != CONSTANT for each in operand.matrices) else 1
        for axis, size in enumerate(operand.shape[:3])
    )


def as_bfloat16(operand: Operand, planes: int) -> Operand:
    """Describes the operand that `widening` writes."""
    depth = round_up(operand.shape[-1], _PANEL_ELEMENTS) * planes
    shape = (*_own_batch(operand), operand.shape[-2], depth)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    wide = describe_strided(element_of(torch.bfloat16, ""), shape, strides)
    return wide.broadcast((*operand.shape[:3], *shape[3:]))._replace(
        scales=None if operand.scales_change_along_k else operand.scales,
        has_global_scale=operand.has_global_scale and not operand.is_nested,
    )


def _lies_in_eights(operand: Operand) -> bool:
    """Returns whether every 8 codes along K are an aligned word."""
    values, bits = operand.values, operand.values.element.bits
    return (
        operand.is_aligned
        and bits in (1, 2, 4, 8)
        and operand.shape[-1] % 8 == 0
        and values.column == Axis(bits)
        and all(axis.stride % (8 * bits) == 0 for axis in values.axes[:-1])
    )


def _shared(operand: Operand) -> int:
    """Returns how many of those 8 codes share every scale and their zero point."""
    runs = [each.column.run for each in operand.matrices[1:] if each.column != CONSTANT]
    return math.gcd(8, *runs) if _lies_in_eights(operand) else 1


def widening(role: Role, source: Operand, target: Operand, planes: int) -> Staging:
    """Returns the kernel that writes `source` as `planes` bfloat16 parts (widen.cuh)."""
    problem = _problem(source, target, target.shape[-1])
    blocks = ceil_div(math.prod(problem.d.shape) // (8 * planes), _WIDENING_THREADS)
    parts = "bfloat16" if planes == 1 else "three bfloat16 parts, each multiplied"
    launch = make_launch(
        problem,
        name="fewbits_gemm_widen",
        purpose=f"writes {role.name.lower()}, exactly, as {parts}",
        header="widen.cuh",
        template="Widen<Config>",
        constants=[
            WidenConstants(
                planes=planes,
                scaled=source.scales_change_along_k,
                nested=source.is_nested,
                shared=_shared(source),
                in_eights=_lies_in_eights(source),
                thread_index=UINT32 if blocks * _WIDENING_THREADS < 2**32 else UINT64,
            )
        ],
        blocks=blocks,
        threads=_WIDENING_THREADS,
        shared_memory=OF_WIDENING,
    )
    return Staging(role, torch.bfloat16, problem, launch)


def transposition(role: Role, source: Operand, target: Operand) -> Staging:
    """Returns the kernel that copies 8-bit codes so that they lie along K (transpose.cuh)."""
    codes = Operand(source.label, source.shape, source.values)
    problem = _problem(codes, target, round_up(source.shape[-1], 16))
    tile_m, tile_n = 256, 128
    launch = make_launch(
        problem,
        name="fewbits_gemm_transpose",
        purpose=f"transposes the codes of {role.name.lower()}",
        header="transpose.cuh",
        template="Transpose<Config>",
        constants=[Config((tile_m, tile_n, 1)).schedule(grouped=False)],
        blocks=problem.parts * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n),
        threads=tile_m * tile_n // (16 * 16),
    )
    return Staging(role, torch.uint8, problem, launch)


def _problem(source: Operand, target: Operand, n: int) -> Problem:
    """Returns a problem whose A is the source, and whose D is the target, `n` wide."""
    batch, (m, k) = _own_batch(source), source.shape[-2:]
    a = source._replace(shape=(*batch, m, k))
    # The kernels have no use for B, so it is A's first element over and over.
    b = Operand(a.label, (*batch, n, k), Matrix(a.values.element, (CONSTANT,) * 5))
    d = Operand(target.label, (*batch, m, n), target.values)
    return Problem(m, n, k, batch, grouped=False, a=a, b=b, c=None, bias=None, d=d)
