"""Kernels that first write an operand in the form that a product reads."""

import math

import torch

from .._problem import CONSTANT, Activation, Matrix, Operand, Problem, Shape
from .family import Config, Launch, Staging, ceil_div, round_up, schedule_constants
from .source import kernel_source

_WIDENING_THREADS = 256
_TRANSPOSED_TILE = (256, 128, 1)


def own_batch(operand: Operand) -> Shape:
    """Less the axes that it is broadcast along."""
    return tuple(
        size if any(each.axes[axis] != CONSTANT for each in operand.matrices) else 1
        for axis, size in enumerate(operand.shape[:3])
    )


def widening(buffer: int, source: Operand, target: Operand, planes: int) -> Staging:
    """cpp/gemm/cuda/widen.cuh."""
    problem = _problem(source, target, target.shape[-1])
    text = kernel_source(
        problem,
        name="fewbits_gemm_widen",
        header="widen.cuh",
        runner="Widen<Config>",
        threads=_WIDENING_THREADS,
        constants={"Planes": planes, "Scaled": source.scales_change_along_k},
    )
    blocks = ceil_div(math.prod(problem.d.shape) // (8 * planes), _WIDENING_THREADS)
    return Staging(buffer, torch.bfloat16, problem, Launch(text, blocks, _WIDENING_THREADS))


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
