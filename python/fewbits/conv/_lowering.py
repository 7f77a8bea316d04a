"""Describes a convolution's tensors as the matrices of a GEMM, whose batch is the groups."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._ops import (
    BATCH_AXES,
    CONSTANT,
    Axis,
    Gather,
    GatherAxis,
    Matrix,
    Operand,
    Shape,
    merged_axis,
)
from ._geometry import Task

SPATIAL_AXES = 3


class Form(NamedTuple):
    """Names the tensor's axes that count a matrix's rows and columns, the outermost first."""

    rows: Shape
    columns: Shape
    grouped: int  # The groups share this axis out.
    is_gathered: bool = False


def forms_of(operator: str, rank: int) -> tuple[Form, Form, Form]:
    """Returns those of A, B and D. A gathered tensor's axes for the taps follow its own."""
    spatial, taps = range(2, rank), range(rank, 2 * rank - 2)
    pixels, patch = (0, *spatial), (*taps, 1)
    image, filters = Form(pixels, (1,), 1), Form((0,), (*spatial, 1), 0)
    if operator == "fprop":
        return Form(pixels, patch, 1, True), filters, image
    if operator == "dgrad":
        return Form(pixels, patch, 1, True), Form((1,), (*spatial, 0), 0), image
    return Form((1,), pixels, 1), Form(patch, pixels, 1, True), filters


def gather_axes(task: Task, a: Shape, b: Shape) -> list[GatherAxis]:
    """Returns them without the source's strides. cpp/gemm/gather.h explains the numbers."""
    source, positions, taps = (b, a, task.shape) if task.operator == "wgrad" else (a, task.shape, b)
    geometry, axes = task.geometry, []
    for axis, (stride, pad, _, gap) in enumerate(zip(*geometry[:4], strict=True), 2):
        origin = -pad
        if geometry.mirrored:
            origin, gap = origin + gap * (taps[axis] - 1), -gap
        steps = (1, -gap, -origin, stride) if task.operator == "dgrad" else (stride, gap, origin, 1)
        axes.append(GatherAxis(positions[axis], taps[axis], *steps, source[axis]))
    return axes


def is_pointwise(axes: Sequence[GatherAxis]) -> bool:
    """Says whether the patches are the source's own pixels."""
    return all(
        (axis.taps, axis.origin, axis.positions) == (1, 0, axis.extent)
        and (axis.step == axis.divisor == 1 or axis.extent == 1)
        for axis in axes
    )


def ungathered(form: Form, rank: int) -> Form:
    """Returns the form of a tensor whose patches are its pixels."""
    rows, columns = (tuple(axis for axis in each if axis < rank) for each in form[:2])
    return Form(rows, columns, form.grouped)


def gather_of(source: Operand, axes: Sequence[GatherAxis], is_a: bool, groups: int) -> Gather:
    image, _, *spatial = (axis.stride for axis in source.values.axes)
    own = [axis._replace(stride=stride) for axis, stride in zip(axes, spatial, strict=True)]
    spare = [GatherAxis()] * (SPATIAL_AXES - len(own))
    return Gather(is_a, source.shape[1] // groups, image, (*spare, *own))


def as_matrices(
    operand: Operand, form: Form, groups: int, axes: Sequence[GatherAxis] = ()
) -> Operand | None:
    """Returns None if its strides or its blocks do not allow that. A gathered one needs `axes`."""
    shape, rank = list(operand.shape), len(operand.shape)
    shape[form.grouped] //= groups
    if form.is_gathered:
        shape[2:] = [axis.positions for axis in axes] + [axis.taps for axis in axes]
    sizes = (math.prod(shape[axis] for axis in each) for each in form[:2])
    whole = (*(1,) * (BATCH_AXES - 1), groups, *sizes)
    if 0 in whole:
        return Operand(
            operand.label, whole, Matrix(operand.values.element, (CONSTANT,) * len(whole))
        )
    if form.is_gathered and operand.is_nested:
        return None
    matrices: list[Matrix] = []
    for matrix in operand.matrices:
        is_values = not matrices
        pairs = zip(matrix.axes, operand.shape, strict=True)
        own = [CONSTANT if size == 1 else axis for axis, size in pairs]
        shared = _shared_out(own[form.grouped], groups, shape[form.grouped])
        if shared is None:
            return None
        across, own[form.grouped] = shared
        if form.is_gathered and is_values:
            own = [CONSTANT] * rank
        if form.is_gathered and set(own[2:]) != {CONSTANT}:
            return None
        own += [CONSTANT] * (len(shape) - rank)
        row, column = (_joined([(own[i], shape[i]) for i in each]) for each in form[:2])
        # Kernels take a scale's axis for blocks, and so one that comes round again will not do.
        if row is None or column is None or (not is_values and (row.step or column.step)):
            return None
        batch = (*(CONSTANT,) * (BATCH_AXES - 1), across)
        matrices.append(Matrix(matrix.element, (*batch, row, column)))
    return operand.with_matrices(matrices, whole)


def _shared_out(axis: Axis, groups: int, each: int) -> tuple[Axis, Axis] | None:
    """Returns the axis across the groups, and the axis within one."""
    if groups == 1 or axis == CONSTANT:
        return CONSTANT, axis
    if each % axis.run:
        return None
    return Axis(axis.stride * (each // axis.run)), CONSTANT if each == axis.run else axis


def _joined(axes: Sequence[tuple[Axis, int]]) -> Axis | None:
    """Returns the one axis that walks these pairs of an axis and its extent, if there is one."""
    joined, length = CONSTANT, 1
    for outer, extent in reversed(axes):
        if extent == 1:
            continue
        found = merged_axis(outer, joined, length)
        if found is None:
            if outer.run > 1 or joined.run > 1 or max(joined.stride, length) >= 2**31:
                return None
            found = Axis(outer.stride, length, joined.stride)
        joined, length = found, length * extent
    return joined
