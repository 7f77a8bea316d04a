"""The tensors and numbers of one call of a product."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, NoReturn

import torch

from .._layout import StridedLayout, TensorView
from .._native import bytes_reached, dtype
from .._quant import Buffers, NumbersLike, Shape
from .._tensor import Contents, QuantizedTensor

OPERANDS = ("a", "b", "c", "bias")
IN_SCALES = ("in_scale", "in_zero_point", "in_global_scale")
OUT_SCALES = ("out_scale", "out_zero_point", "out_global_scale")


class Call(NamedTuple):
    """These are the arguments of D = activation(alpha A B + beta C + bias) that vary."""

    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    offsets: torch.Tensor | None = None  # A grouped product has the end row of each group here.
    seed: torch.Tensor | None = None  # A stochastic accumulator draws its bits from this.
    in_scale: NumbersLike = None
    in_zero_point: NumbersLike = None
    in_global_scale: NumbersLike = None
    out_scale: NumbersLike = None
    out_zero_point: NumbersLike = None
    out_global_scale: NumbersLike = None
    shape: Shape | None = None  # This is the result's, where the operands do not decide it.
    alpha: complex = 1
    beta: complex = 1
    out: torch.Tensor | None = None

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        pairs = zip(self._fields, self, strict=True)
        return ((name, x) for name, x in pairs if isinstance(x, torch.Tensor))

    def changed(self, fields: Mapping[str, object]) -> "Call":
        """Does what `_replace` does, in half the time."""
        return tuple.__new__(Call, map(fields.get, self._fields, self))


class ViewFormat(NamedTuple):
    dtype: dtype
    layout: StridedLayout
    shape: Shape


# The plan cache tells formats apart by identity, so equal ones must be one object.
_view_format = functools.lru_cache(maxsize=1024)(ViewFormat)


class Raw(torch.Tensor):
    """Hands buffers to the kernels that torch cannot read, such as those of a tensor view.

    The native module reads it as it does a QuantizedTensor. It supports no operator.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _contents: Contents
    format: ViewFormat
    source: TensorView

    @staticmethod
    def of(buffers: Buffers, format: ViewFormat | None = None) -> "Raw":
        raw = Raw._make_wrapper_subclass(
            Raw, format.shape if format else (), dtype=torch.float32, device=buffers.codes.device
        )
        raw._contents, raw.format = Contents(format, buffers), format  # type: ignore[arg-type, assignment]
        return raw

    @staticmethod
    def of_view(view: TensorView) -> "Raw":
        memory, format = (
            view.ref()._memory,
            _view_format(view.dtype, view.ref().layout(), view.extent()),
        )
        memory.require_bytes(bytes_reached(*format), "a tensor view")
        raw = Raw.of(Buffers(memory.tensor), format)
        raw.source = view
        return raw

    @classmethod
    def __torch_dispatch__(cls, operator: object, *_: object, **__: object) -> NoReturn:  # type: ignore[override]
        raise TypeError(
            "a tensor view cannot be traced or differentiated, so the other tensors of its product "
            f"must be plain ones, but {operator} was asked of it"
        )


def buffers_of(x: torch.Tensor) -> Buffers:
    # A plain tensor is its own buffer of values.
    if isinstance(x, QuantizedTensor | Raw):
        return x._contents.buffers
    return Buffers(x)


def plain_values(x: torch.Tensor) -> torch.Tensor:
    return x.dequantize(torch.float32) if isinstance(x, QuantizedTensor) else x
