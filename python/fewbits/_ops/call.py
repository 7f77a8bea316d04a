"""The tensors and numbers of one call of a product."""

import copy
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._layout.layouts import StridedLayout
from .._layout.refs import TensorView
from .._native import bytes_reached, dtype
from .._quant.given import Numbers
from .._quant.packing import Buffers
from .._tensor import QuantizedTensor
from .problem import Shape


class _Contents(NamedTuple):
    packing: tuple[StridedLayout, Shape] | None
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None


class Raw:
    """Holds buffers that are no tensor. The native module reads it as it does a QuantizedTensor."""

    def __init__(self, buffers: Buffers) -> None:
        self._contents = _Contents(None, *buffers)


class Held(Raw):
    """Holds a tensor view, and answers what the front end asks of a tensor."""

    requires_grad = False

    def __init__(self, view: TensorView) -> None:
        ref = view.ref()
        self.view, self.dtype, self.layout = view, view.dtype, ref.layout()
        self.shape, self.device = view.extent(), ref._memory.tensor.device
        ref._memory.require_bytes(bytes_reached(self.dtype, self.layout, self.shape), "a view")
        self._contents = _Contents(_shared(self.layout, self.shape), ref._memory.tensor)

    @classmethod
    def stand_in(cls, kind: dtype, layout: StridedLayout, shape: Shape) -> "Held":
        """Returns one that has no memory, for planning by size."""
        held = cls.__new__(cls)
        held.dtype, held.layout, held.shape, held.device = kind, layout, shape, torch.device("meta")
        held._contents = _Contents(None, torch.empty(0, device="meta"))
        return held

    def clone(self) -> "Held":
        return Held(copy.deepcopy(self.view))


@functools.lru_cache(maxsize=1024)
def _shared(layout: StridedLayout, shape: Shape) -> tuple[StridedLayout, Shape]:
    """Returns one object for all equal layouts, since the plan cache tells them apart by id."""
    return layout, shape


Tensorlike = torch.Tensor | Held


class Call(NamedTuple):
    """These are the arguments of D = activation(alpha A B + beta C + bias) that vary."""

    a: Tensorlike
    b: Tensorlike
    c: Tensorlike | None = None
    bias: Tensorlike | None = None
    offsets: torch.Tensor | None = None  # A grouped product has the end row of each group here.
    seed: torch.Tensor | None = None  # A stochastic accumulator draws its bits from this.
    in_scale: Numbers = None
    in_zero_point: Numbers = None
    in_global_scale: Numbers = None
    out_scale: Numbers = None
    out_zero_point: Numbers = None
    out_global_scale: Numbers = None
    shape: Shape | None = None  # This is the result's, where the operands do not decide it.
    alpha: complex = 1
    beta: complex = 1
    out: Tensorlike | None = None

    def tensors(self) -> Iterator[tuple[str, Tensorlike]]:
        """Yields each field that holds a tensor or a view, with its name."""
        pairs = zip(self._fields, self, strict=True)
        return ((name, x) for name, x in pairs if isinstance(x, torch.Tensor | Held))

    def changed(self, fields: "dict[str, Field]") -> "Call":
        return self._replace(**fields) if fields else self  # type: ignore[arg-type]


Field = Tensorlike | Raw | Numbers | Shape | complex

OPERANDS = ("a", "b", "c", "bias")
IN_SCALES = ("in_scale", "in_zero_point", "in_global_scale")
OUT_SCALES = ("out_scale", "out_zero_point", "out_global_scale")


def buffers_of(x: Tensorlike | Raw) -> Buffers:
    """A plain tensor is its own buffer of values."""
    if isinstance(x, QuantizedTensor):
        return x._buffers
    if isinstance(x, Raw):
        return Buffers(x._contents.codes, x._contents.scales, x._contents.zero_points)
    return Buffers(x, None, None)


def plain_values(x: torch.Tensor) -> torch.Tensor:
    return x.dequantize(torch.float32) if isinstance(x, QuantizedTensor) else x
