"""Kernels that first write an operand in the form that a product reads."""

import math

import torch

from ..._ops.operands import describe_strided, element_of
from ..._ops.problem import CONSTANT, Activation, Axis, Matrix, Operand, Problem, Shape
from .family import Config, Launch, Staging, ceil_div, round_up, schedule_constants
from .source import kernel_source

_WIDENING_THREADS = 256
_PANEL_ELEMENTS = 64
_TRANSPOSED_TILE = (256, 128, 1)


def own_batch(operand: Operand) -> Shape:
    """Less the axes that it is broadcast along."""
    return tuple(
        size if any(each.axes[axis] != CONSTANT for each in operand.matrices) else 1
        for axis, size in enumerate(operand.shape[:3])
    )


def as_bfloat16(operand: Operand, planes: int) -> Operand:
    """What `widening` writes."""
    depth = round_up(operand.shape[-1], _PANEL_ELEMENTS) * planes
    shape = (*own_batch(operand), operand.shape[-2], depth)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    wide = describe_strided(element_of(torch.bfloat16, ""), shape, strides)
    return wide.broadcast((*operand.shape[:3], *shape[3:]))._replace(
        scales=None if operand.scales_change_along_k else operand.scales,
        global_scale_at=operand.global_scale_at,
    )


def _lies_in_eights(operand: Operand) -> bool:
    """Whether every 8 codes along K are an aligned word, with one scale and one zero point."""
    values, bits = operand.values, operand.values.element.bits
    return (
        operand.is_aligned
        and bits in (1, 2, 4, 8)
        and operand.shape[-1] % 8 == 0
        and values.column == Axis(bits)
        and all(axis.stride % (8 * bits) == 0 for axis in values.axes[:-1])
        and all(x.column == CONSTANT or x.column.run % 8 == 0 for x in operand.matrices[1:])
    )


def widening(buffer: int, source: Operand, target: Operand, planes: int) -> Staging:
    """cpp/gemm/cuda/widen.cuh."""
    problem = _problem(source, target, target.shape[-1])
    blocks = ceil_div(math.prod(problem.d.shape) // (8 * planes), _WIDENING_THREADS)
    text = kernel_source(
        problem,
        name="fewbits_gemm_widen",
        header="widen.cuh",
        runner="Widen<Config>",
        threads=_WIDENING_THREADS,
        constants={
            "Planes": planes,
            "Scaled": source.scales_change_along_k,
            "InEights": _lies_in_eights(source),
            "Index": "uint32_t" if blocks * _WIDENING_THREADS < 2**32 else "uint64_t",
        },
    )
    launch = Launch(text, blocks, _WIDENING_THREADS, shared_bytes=4 * _WIDENING_THREADS)
    return Staging(buffer, torch.bfloat16, problem, launch)


def transposition(buffer: int, source: Operand, target: Operand) -> Staging:
    """cpp/gemm/cuda/transpose.cuh."""
    codes = Operand(source.label, source.shape, source.values)
    problem = _problem(codes, target, round_up(source.shape[-1], 16))
    m, n, _ = _TRANSPOSED_TILE
    config = Config(_TRANSPOSED_TILE, 1, (1, 1), "IdentitySwizzle8", 1, False)
    text = kernel_source(
        problem,
        name="fewbits_gemm_transpose",
        header="transpose.cuh",
        runner="Transpose<Config>",
        threads=m * n // 256,
        constants=schedule_constants(config, grouped=False),
    )
    blocks = problem.parts * ceil_div(problem.m, m) * ceil_div(problem.n, n)
    return Staging(buffer, torch.uint8, problem, Launch(text, blocks, m * n // 256))


def _problem(source: Operand, target: Operand, n: int) -> Problem:
    """The source is its A, and the target, `n` wide, its D."""
    batch, (m, k) = own_batch(source), source.shape[-2:]
    a = source._replace(shape=(*batch, m, k))
    # The kernels have no use for B, so it is A's first element over and over.
    b = Operand(a.label, (*batch, n, k), Matrix(a.values.element, (CONSTANT,) * 5))
    d = Operand(target.label, (*batch, m, n), target.values)
    return Problem(m, n, k, batch, False, a, b, None, None, d, Activation.none, True)
