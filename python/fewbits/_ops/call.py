"""The tensors and numbers of one call of a product."""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from .._layout import StridedLayout, TensorView
from .._native import bytes_reached, dtype
from .._quant import Buffers, NumbersLike, Shape
from .._tensor import Contents, QuantizedTensor

OPERANDS = ("a", "b", "c", "bias")
IN_SCALES = ("in_scale", "in_zero_point", "in_global_scale")
OUT_SCALES = ("out_scale", "out_zero_point", "out_global_scale")
_TUPLES = {"inputs": "c", "more_b": "b", "more_biases": "bias"}

Results = torch.Tensor | tuple[torch.Tensor, ...]


class Call(NamedTuple):
    """These are the arguments of D = expression(alpha A B + beta C + bias, inputs) that vary.

    An entry of one of the last three fields has a name such as "inputs.0".
    """

    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    offsets: torch.Tensor | None = None  # A grouped product has the end of each group here.
    seed: torch.Tensor | None = None  # A stochastic accumulator draws its bits from this.
    in_scale: NumbersLike = None
    in_zero_point: NumbersLike = None
    in_global_scale: NumbersLike = None
    out_scale: NumbersLike = None
    out_zero_point: NumbersLike = None
    out_global_scale: NumbersLike = None
    shape: Shape | None = None  # This is the result's, where the operands do not decide it.
    alpha: complex | torch.Tensor = 1
    beta: complex = 1
    out: torch.Tensor | None = None
    inputs: tuple[torch.Tensor | float, ...] = ()
    # A tuple of weights has its first in `b`, and its siblings here.
    more_b: tuple[torch.Tensor, ...] = ()
    more_biases: tuple[torch.Tensor | None, ...] = ()

    def leaves(self) -> dict[str, Any]:
        """Returns the fields by name, with the tuples taken apart."""
        found = dict(zip(self._fields[: -len(_TUPLES)], self, strict=False))
        for field in _TUPLES:
            for index, x in enumerate(getattr(self, field)):
                found[f"{field}.{index}"] = x
        return found

    @staticmethod
    def of_leaves(leaves: Mapping[str, Any]) -> "Call":
        """A bias that is left out is None."""
        plain = {name: x for name, x in leaves.items() if "." not in name}
        counts = collections.Counter(name.partition(".")[0] for name in leaves)
        counts["more_biases"] = counts["more_b"]
        for field in _TUPLES:
            plain[field] = tuple(leaves.get(f"{field}.{i}") for i in range(counts[field]))
        return Call(**plain)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, x) for name, x in self.leaves().items() if isinstance(x, torch.Tensor))

    def changed(self, fields: Mapping[str, object]) -> "Call":
        """Does what `_replace` does, in half the time. It also takes the names of leaves."""
        if self.inputs or self.more_b:
            return Call.of_leaves(self.leaves() | dict(fields))
        return tuple.__new__(Call, map(fields.get, self._fields, self))

    def groups_rows(self, result_rank: int) -> bool:
        """Says whether offsets divide the rows, and so may leave some out. Others divide K."""
        return self.offsets is not None and result_rank == 2

    def members(self) -> list["Call"]:
        """Returns a call for each weight."""
        pairs = zip((self.b, *self.more_b), (self.bias, *self.more_biases), strict=True)
        return [self._replace(b=b, bias=bias, more_b=(), more_biases=()) for b, bias in pairs]


def role_of(name: str) -> str:
    """Returns the field whose rules a leaf follows. An expression's input is read as C is."""
    return _TUPLES.get(name.partition(".")[0], name)


def leaf_of(member: int, name: str) -> str:
    """Returns the name that a field of one of a call's members has in the whole call."""
    own = {"b": "more_b", "bias": "more_biases"}.get(name)
    return f"{own}.{member - 1}" if member and own else name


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
