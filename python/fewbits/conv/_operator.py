"""The three operators of a convolution: called directly, or as one torch operator if need be."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ops.problem import require_broadcast
from .._ops.results import new_codes
from .._quant.packing import Buffers, Packing
from .._runtime.dispatch import define, needs_dispatcher
from .._tensor import QuantizedTensor
from ..gemm._operator import (
    ARGUMENTS_SCHEMA,
    Options,
    packing_of_parts,
    parts_of,
    parts_of_target,
    recipe_for,
    shape_of_parts,
    split,
    whole,
)
from ._analysis import result_strides
from ._calls import convolve
from ._geometry import Geometry, Task

# The operator takes the GEMM's arguments, and then these many for the task.
TASK_FIELDS = 2 + len(Geometry._fields)


def convolution(
    options: Sequence[Any],
    task: Task,
    a: Any,
    b: Any,
    bias: Any = None,
    c: Any = None,
    target: tuple[Packing, Buffers] | None = None,
    seed: torch.Tensor | None = None,
) -> torch.Tensor:
    """The result with its channels last, or with a target its codes. `options` names a dtype."""
    if needs_dispatcher(
        a._codes if type(a) is QuantizedTensor else a,
        b._codes if type(b) is QuantizedTensor else b,
        c._codes if type(c) is QuantizedTensor else c,
        bias,
    ):
        operands = (*parts_of(a), *parts_of(b), *parts_of(c), *parts_of_target(target), bias)
        fields = (task.operator, *task.geometry, task.shape)
        return operator(*operands, *Options(*options), seed, *fields)
    out = target and QuantizedTensor(*target, torch.float32)
    result = convolve(recipe_for(*options), task, a, b, c, bias, out, 1, 1, seed)
    return target[1].codes if target else result


def task_of(arguments: Sequence[Any]) -> Task:
    name, *lists, groups, mirrored, shape = arguments[-TASK_FIELDS:]
    stride, before, after, dilation = map(tuple, lists)
    return Task(name, Geometry(stride, before, after, dilation, groups, mirrored), tuple(shape))


def _real(*arguments: Any) -> torch.Tensor:
    (a, b, c, d), bias, options = split(arguments[:-TASK_FIELDS])
    out = None
    if packing := packing_of_parts(d):
        out = whole((new_codes(packing, a[0].device), *d[1:]))
    operands, seed = (whole(a), whole(b), whole(c), bias, out), arguments[-TASK_FIELDS - 1]
    result = convolve(recipe_for(*options), task_of(arguments), *operands, seed=seed)
    return result if out is None else out._codes


def _fake(*arguments: Any) -> torch.Tensor:
    (a, _, c, d), _, options = split(arguments[:-TASK_FIELDS])
    recipe_for(*options)
    shape = task_of(arguments).shape
    if c[0] is not None:
        require_broadcast(options.function, "residual", shape_of_parts(c), shape)
    if packing := packing_of_parts(d):
        return a[0].new_empty(packing.codes_shape, dtype=torch.uint8)
    return a[0].new_empty_strided(shape, result_strides(shape), dtype=options.dtype)


operator = define(
    f"_convolution({ARGUMENTS_SCHEMA}, str operator, int[] stride, int[] before, "
    "int[] after, int[] dilation, int groups, bool mirrored, SymInt[] shape) -> Tensor",
    _real,
    _fake,
)
