"""Turns the operands of a matrix product, with any batch axes, into a GEMM's matrices."""

import math

from .._ops import (
    BATCH_AXES,
    CONSTANT,
    LARGEST_EXTENT,
    Axis,
    Matrix,
    Operand,
    Operands,
    Problem,
    merged_axis,
    require_broadcast,
)


def assemble(function: str, operands: Operands, has_offsets: bool) -> Problem:
    """B is [..., N, K] and the bias [..., N], and D has the product's shape."""
    a, b, c, bias, d, inputs, more_results = operands
    grouped, along_k = (has_offsets and len(d.shape) == rank for rank in (2, 3))
    # All of these are read or written element by element.
    named = {"d": d, "c": c} | {str(i): x for i, x in enumerate((*inputs, *more_results))}
    like_d = {name: each.broadcast(d.shape) for name, each in named.items() if each}
    if len(b.shape) == 1:
        b, like_d = b.with_new_axis(-2), {name: x.with_new_axis(-1) for name, x in like_d.items()}
    if len(a.shape) == 1:
        a, like_d = a.with_new_axis(-2), {name: x.with_new_axis(-2) for name, x in like_d.items()}
    d = like_d["d"]
    batch, (m, n), k = b.shape[:1] if grouped else d.shape[:-2], d.shape[-2:], a.shape[-1]
    if bias:
        require_broadcast(function, "bias", bias.shape, (*batch, n))
        bias = bias.broadcast((*batch, n)).with_new_axis(-2)
    if k == 0:
        a, b = (Operand(each.label, each.shape, each.values) for each in (a, b))
    if k <= 1:
        a, b = (each.with_axes([*range(len(each.shape) - 1), None], each.shape) for each in (a, b))

    given = {"a": a, "b": b, "bias": bias, **like_d}
    extents = {"a": (m, k), "b": (n, k)}
    matrices = {
        name: each.broadcast((*batch, *extents.get(name, (m, n))))
        for name, each in given.items()
        if each
    }
    matrices = matrices if has_offsets else _merge_batch_axes(matrices)
    shape = matrices["d"].shape
    batch, m = shape[:-2], shape[-2]
    if len(batch) > BATCH_AXES or max(m, n, k, math.prod(batch)) > LARGEST_EXTENT:
        raise ValueError(
            f"{function}: M = {m}, N = {n}, K = {k} and the batch {batch} pass a limit: "
            f"{LARGEST_EXTENT} each, and {BATCH_AXES} batch axes that strides cannot merge"
        )
    padding = (1,) * (BATCH_AXES - len(batch))
    full = {name: each.broadcast(padding + each.shape) for name, each in matrices.items()}
    row = full["bias"].values if bias else None
    return Problem(
        *(m, n, k, padding + batch, grouped, full["a"], full["b"], full.get("c"), row, full["d"]),
        inputs=tuple(full.get(str(i)) for i in range(len(inputs))),
        more_results=tuple(full[str(len(inputs) + i)] for i in range(len(more_results))),
        grouped_along_k=along_k,
    )


def _merge_batch_axes(operands: dict[str, Operand]) -> dict[str, Operand]:
    """Folds each batch axis into the next where strides allow, and the last one into M."""
    for outer in reversed(range(len(operands["d"].shape) - 2)):
        into_m = outer == len(operands["d"].shape) - 3
        # B has no M axis, and a bias may not change along it.
        merged = {
            name: found
            for name, each in operands.items()
            if (found := _merge_pair(each, outer, into_m and name in ("b", "bias")))
        }
        operands = merged if len(merged) == len(operands) else operands
    return operands


def _merge_pair(operand: Operand, outer: int, must_be_constant: bool) -> Operand | None:
    shape = list(operand.shape)
    outer_extent = shape.pop(outer)
    inner_extent = shape[outer]
    if not must_be_constant:
        shape[outer] *= outer_extent
    merged = []
    for matrix in operand.matrices:
        outer_axis, inner_axis = matrix.axes[outer : outer + 2]
        if outer_extent == 1:
            axis: Axis | None = inner_axis
        elif must_be_constant:
            axis = inner_axis if outer_axis == CONSTANT else None
        else:
            axis = merged_axis(outer_axis, inner_axis, inner_extent)
        if axis is None:
            return None
        merged.append(
            Matrix(matrix.element, (*matrix.axes[:outer], axis, *matrix.axes[outer + 2 :]))
        )
    return operand.with_matrices(merged, tuple(shape))
