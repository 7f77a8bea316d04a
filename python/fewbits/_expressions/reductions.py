"""Defines torch's functions that work along the last axis, as definitions.py does the others."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .definitions import DEFINITIONS, defines, exp, log, maximum, minimum, sqrt
from .program import Builder, Instruction, Op, Operand, Value

Tensor = torch.Tensor
Axes = int | Sequence[int] | None


class Shape(NamedTuple):
    """Stands for a tensor's shape, of which only the last size is known."""

    builder: Builder


class Extreme(NamedTuple):
    """Stands for what torch.max returns along an axis, but has no indices."""

    values: Value


def row_length(builder: Builder) -> Value:
    return builder.append(Instruction(Op.RowLength, is_uniform=True))


def _check_axis(dim: Axes, keepdim: bool = True) -> None:
    if dim not in (-1, (-1,)):
        raise ValueError(f"dim is {dim}, but only dim=-1 can be reduced")
    if not keepdim:
        raise ValueError("it needs keepdim=True")


def _check_row(x: Value, normalized_shape: Sequence[Operand]) -> None:
    if isinstance(normalized_shape, Shape):
        raise ValueError("normalized_shape is a whole shape; write x.shape[-1:]")
    size, *others = normalized_shape
    if others or (isinstance(size, Value) and size.index != row_length(x.builder).index):
        raise ValueError("normalized_shape must be the last axis alone")
    if not isinstance(size, Value):
        x.builder.row_lengths.add(int(size))


def _length_of(x: Value) -> Operand:
    # Torch has a single element in each row of what was reduced already.
    return 1 if x.builder.instructions[x.index].is_uniform else row_length(x.builder)


def _reduced(op: Op, x: Value) -> Value:
    return x.apply(op) if isinstance(_length_of(x), Value) else x


def widened(result: object, source: object) -> object:
    """Gives a step's result the whole row of its source, if it has lost that as ones_like does.

    A reduction could not otherwise tell it from a value that was reduced already.
    """
    if not (isinstance(source, Value) and isinstance(result, Value)):
        return result
    if isinstance(_length_of(result), Value) or not isinstance(_length_of(source), Value):
        return result
    return Value(result.builder, source.where(result, result).index, result.is_truth)


@defines("sum")
def row_sum(
    input: Value, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    _check_axis(dim, keepdim)
    if dtype not in (None, torch.float32):
        raise ValueError(f"dtype is {dtype}, but sums are in float32")
    return _reduced(Op.RowSum, input)


@defines("mean")
def mean(
    input: Value, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return row_sum(input, dim, keepdim, dtype=dtype) / _length_of(input)


@defines("amax")
def amax(input: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    _check_axis(dim, keepdim)
    return _reduced(Op.RowMaximum, input)


@defines("amin")
def amin(input: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return -amax(-input, dim, keepdim)


def _pair_or_row(
    of_pair: Callable[[Value, Value], Value], of_row: Callable[[Value, Axes, bool], Value]
) -> Callable[..., Value | Extreme]:
    def extreme(
        input: Value, dim: Axes | Value = None, keepdim: bool = False, *, other: Value | None = None
    ) -> Value | Extreme:
        if isinstance(dim, Value):
            return of_pair(input, dim)
        return Extreme(of_row(input, dim, keepdim)) if other is None else of_pair(input, other)

    return extreme


defines("max")(_pair_or_row(maximum, amax))
defines("min")(_pair_or_row(minimum, amin))


@defines("var")
def variance(
    input: Value,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value:
    centred = input - mean(input, dim, keepdim)
    lost = int(unbiased) if correction is None else correction
    freedom = input.builder.value(_length_of(input)) - lost
    return row_sum(centred * centred, -1, True) / maximum(freedom, 0)


@defines("std")
def deviation(*arguments: Any, **keywords: Any) -> Value:
    return sqrt(variance(*arguments, **keywords))


@defines("rms_norm")
def rms_norm(
    input: Value,
    normalized_shape: Sequence[Operand],
    weight: Value | None = None,
    eps: Operand | None = None,
) -> Value:
    _check_row(input, normalized_shape)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    y = input * (1 / sqrt(mean(input * input, -1, True) + eps))
    return y if weight is None else y * weight


@defines("layer_norm")
def layer_norm(
    input: Value,
    normalized_shape: Sequence[Operand],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: Operand = 1e-5,
) -> Value:
    y = rms_norm(input - mean(input, -1, True), normalized_shape, weight, eps)
    return y if bias is None else y + bias


def _torch_rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | Tensor | None = None,
) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    y = input * torch.rsqrt(input.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * weight


def _torch_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | Tensor = 1e-5,
) -> Tensor:
    y = _torch_rms_norm(input - input.mean(-1, keepdim=True), normalized_shape, weight, eps)
    return y if bias is None else y + bias


# Unlike torch's own norms, these let a weight and a bias broadcast, as the kernels do.
REPLAYED_NORMS: dict[str, Callable[..., Tensor]] = {
    "rms_norm": _torch_rms_norm,
    "layer_norm": _torch_layer_norm,
}


@defines("softmax")
def softmax(input: Value, dim: Axes = None, dtype: torch.dtype | None = None) -> Value:
    weights = exp(input - amax(input, dim, True))
    return weights * (1 / row_sum(weights, dim, True, dtype=dtype))


@defines("log_softmax")
def log_softmax(input: Value, dim: Axes = None, dtype: torch.dtype | None = None) -> Value:
    shifted = input - amax(input, dim, True)
    return shifted - log(row_sum(exp(shifted), dim, True, dtype=dtype))


@defines("size")
def size(input: Value, dim: int | None = None) -> Shape | Operand:
    if not isinstance(_length_of(input), Value):
        raise ValueError("it asks for the shape of what was reduced already")
    return Shape(input.builder) if dim is None else item(Shape(input.builder), dim)  # type: ignore[return-value]


@defines("getattr")
def attribute(x: Value | Extreme, name: str) -> object:
    if isinstance(x, Extreme) and name == "values":
        return x.values
    if isinstance(x, Value) and name in ("shape", "dtype"):
        return size(x) if name == "shape" else torch.bool if x.is_truth else torch.float32
    raise ValueError(f"it reads .{name}")


@defines("getitem")
def item(x: Value | Shape | Extreme, index: object) -> object:
    if isinstance(x, Extreme) and index == 0:
        return x.values
    if isinstance(x, Shape) and index in (-1, slice(-1, None)):
        return row_length(x.builder) if index == -1 else (row_length(x.builder),)
    raise ValueError(
        "only shape[-1] and shape[-1:] are known" if isinstance(x, Shape) else "it indexes a tensor"
    )


ALONG_ROWS = {
    name
    for name, definition in DEFINITIONS.items()
    if definition.__module__ == __name__ and definition not in (attribute, item)
}
