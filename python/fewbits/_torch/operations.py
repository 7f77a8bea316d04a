"""Which of torch's functions and operators take a QuantizedTensor, and what each does."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import torch

from .._quant import inverse, memory_order, narrowing_scale
from .._runtime import FLOAT_DTYPES
from .._tensor import (
    FUNCTIONS,
    OPERATORS,
    NeedsValues,
    QuantizedTensor,
    holds_codes,
    structure,
    values_of,
)

aten = torch.ops.aten
Handler = TypeVar("Handler", bound=Callable[..., Any])


def handles(table: dict[Any, Any], *keys: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(keys, handler))
        return handler

    return register


def _axis(q: torch.Tensor, dim: int) -> int:
    if not -q.dim() <= dim < q.dim():
        raise IndexError(f"dim is {dim}, but the tensor has {q.dim()} axes")
    return dim % q.dim()


@handles(OPERATORS, aten.embedding.default)
def _embedding(weight: QuantizedTensor, indices: torch.Tensor, *_: object) -> torch.Tensor:
    if weight.dim() != 2:
        raise ValueError(f"embedding: weight has {weight.dim()} axes, not 2")
    # The result must have the weight's dtype, even if that lacks some of the format's values.
    is_narrowed = narrowing_scale(str(weight.scheme), weight.dtype) is not None
    taken = structure.take_indices(weight, 0, indices)
    rows = values_of(taken, torch.float64).to(weight.dtype) if is_narrowed else values_of(taken)
    return rows.contiguous().view(*indices.shape, weight.shape[1])


# Copies.


@handles(OPERATORS, aten.alias.default)
def _alias(q: QuantizedTensor) -> QuantizedTensor:
    return structure.alias(q, q._packing)


@handles(OPERATORS, aten.detach.default)
def _detach(q: QuantizedTensor) -> QuantizedTensor:
    detached = _alias(q)
    detached._is_detached = True
    return detached


@handles(OPERATORS, aten._to_copy.default, aten.clone.default)
def _copy(
    q: QuantizedTensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **_: object,
) -> torch.Tensor:
    dtype = dtype or q.dtype
    if (
        q.scheme.block is None
        and q.scheme.element.bits == 8
        and holds_codes(dtype, q.scheme.element)
    ):
        return _view_codes(q, dtype).to(device, non_blocking=non_blocking, copy=True)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{q!r} cannot become {dtype}: call .view(dtype) or .codes() for its codes, or "
            ".dequantize() for its values"
        )
    is_fresh = False
    if memory_format not in (None, torch.preserve_format):
        order = memory_order(torch.empty(q.shape, device="meta", memory_format=memory_format))
        if order != q._packing.order:
            q, is_fresh = structure.repacked(q, order), True
    buffers = q._own_buffers.mapped(
        lambda buffer: buffer.to(device, non_blocking=non_blocking, copy=not is_fresh)
    )
    twin = QuantizedTensor(q._packing, buffers, dtype)
    twin._global_divisor = q._global_divisor
    return twin


@handles(OPERATORS, aten.empty_like.default)
def _empty_like(
    q: QuantizedTensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> QuantizedTensor:
    if dtype not in (None, *FLOAT_DTYPES):
        raise TypeError(f"empty_like: {q!r} cannot become {dtype}: call torch.empty")
    return QuantizedTensor(q._packing, q._packing.allocate(device or q.device), dtype or q.dtype)


OPERATORS[aten.dequantize.self] = values_of


@handles(FUNCTIONS, torch.Tensor.data_ptr)
def _data_ptr(q: QuantizedTensor) -> int:
    """Answers for the codes, since libraries tell from this which weights are tied."""
    return q._codes.data_ptr()


@handles(OPERATORS, aten.record_stream.default)
def _record_stream(q: QuantizedTensor, stream: torch.Stream) -> None:
    for buffer in q._buffers.present():
        buffer.record_stream(stream)


@handles(OPERATORS, aten.is_pinned.default)
def _is_pinned(q: QuantizedTensor, *_: object) -> bool:
    return q._codes.is_pinned()


@handles(OPERATORS, aten._pin_memory.default)
def _pin_memory(q: QuantizedTensor, *_: object) -> QuantizedTensor:
    return QuantizedTensor(q._packing, q._own_buffers.mapped(torch.Tensor.pin_memory), q.dtype)


@handles(FUNCTIONS, torch.Tensor.share_memory_)
def _share_memory(q: QuantizedTensor) -> QuantizedTensor:
    q._buffers.mapped(torch.Tensor.share_memory_)
    return q


def on_values(function: Callable[..., object]) -> Callable[..., object]:
    def call_on_values(*arguments: object, **options: object) -> object:
        values = (values_of(x) if isinstance(x, QuantizedTensor) else x for x in arguments)
        return function(*values, **options)

    return call_on_values


# Comparisons are of values, which is what torch.testing needs.
FUNCTIONS.update({compare: on_values(compare) for compare in (torch.isclose, torch.allclose)})
OPERATORS.update({compare: on_values(compare) for compare in (aten.equal.default, aten.eq.Tensor)})


@handles(FUNCTIONS, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)
@handles(FUNCTIONS, torch.Tensor.__dlpack__)
def _refuse_export(q: QuantizedTensor, *_: object, **__: object) -> None:
    raise TypeError(f"{q!r} holds packed codes: call .dequantize() or .codes() first")


@handles(OPERATORS, aten.view.dtype)
def _view_codes(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """Views the codes as one of torch's dtypes. uint8 gives the bytes of any format."""
    if dtype != torch.uint8 and not holds_codes(dtype, q.scheme.element):
        raise TypeError(
            f"view: {dtype} does not hold the codes of {q.scheme}: call .view(torch.uint8) for "
            "the packed bytes, or .codes()"
        )
    if dtype != torch.uint8 and q._packing.pads_rows:
        raise ValueError(f"view: {dtype} holds pairs, but {q!r} has rows of an odd length")
    viewed = q._codes.view(dtype)
    return q._guarded(viewed.permute(inverse(q._packing.order)) if q.dim() else viewed[0])


@handles(FUNCTIONS, torch.Tensor.view)
def _view(q: QuantizedTensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """A view of the codes is taken above autograd, which then notices a write to it."""
    wanted = [*arguments, *keywords.values()]
    if len(wanted) == 1 and isinstance(wanted[0], torch.dtype):
        return _view_codes(q, wanted[0])
    with torch._C.DisableTorchFunctionSubclass():
        return q.view(*arguments, **keywords)


# Shapes.

OPERATORS[aten.permute.default] = structure.permute


@handles(OPERATORS, aten.transpose.int)
def _transpose(q: QuantizedTensor, first: int, second: int) -> QuantizedTensor:
    axes = list(range(q.dim()))
    if axes:
        axes[_axis(q, first)], axes[_axis(q, second)] = _axis(q, second), _axis(q, first)
    return structure.permute(q, axes)


@handles(OPERATORS, aten.t.default)
def _t(q: QuantizedTensor) -> QuantizedTensor:
    if q.dim() > 2:
        raise ValueError(f"t: the tensor has {q.dim()} axes: call .transpose")
    return _transpose(q, 0, -1)


def _reshaping(operator: torch._ops.OpOverload) -> Callable[..., QuantizedTensor]:
    def reshape(q: QuantizedTensor, *arguments: Any) -> QuantizedTensor:
        try:
            return structure.reshape(q, lambda outline: operator(outline, *arguments))
        except RuntimeError as error:
            if not q._is_weight:
                raise
            # The model's code expects the strides that its float weight had.
            raise NeedsValues(str(error)) from error

    return reshape


for _operator in (
    *(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
):
    OPERATORS[_operator] = _reshaping(_operator)


@handles(OPERATORS, aten._reshape_alias.default)
def _reshape_alias(q: QuantizedTensor, shape: Sequence[int], _: object) -> QuantizedTensor:
    return structure.reshape(q, lambda outline: outline.view(tuple(shape)))


# Parts.


@handles(OPERATORS, aten.slice.Tensor)
def _slice(
    q: QuantizedTensor,
    dim: int = 0,
    start: int | None = None,
    stop: int | None = None,
    step: int = 1,
) -> QuantizedTensor:
    axis = _axis(q, dim)
    return structure.take_range(q, axis, *slice(start, stop, step).indices(q.shape[axis]))


@handles(OPERATORS, aten.select.int)
def _select(q: QuantizedTensor, dim: int, index: int) -> QuantizedTensor:
    axis = _axis(q, dim)
    if not -q.shape[axis] <= index < q.shape[axis]:
        raise IndexError(f"index {index} is outside axis {axis}, of size {q.shape[axis]}")
    index %= q.shape[axis]
    return structure.reshape(_slice(q, axis, index, index + 1), lambda part: part.squeeze(axis))


@handles(OPERATORS, aten.split_with_sizes.default)
def _split_with_sizes(
    q: QuantizedTensor, sizes: Sequence[int], dim: int = 0
) -> list[QuantizedTensor]:
    if sum(sizes) != q.shape[dim] or min(sizes, default=0) < 0:
        raise ValueError(f"split: the sizes {list(sizes)} do not add up to {q.shape[dim]}")
    ends = accumulate(sizes)
    return [_slice(q, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


@handles(OPERATORS, aten.split.Tensor)
def _split(q: QuantizedTensor, size: int, dim: int = 0) -> list[QuantizedTensor]:
    return [_slice(q, dim, start, start + size) for start in range(0, q.shape[dim] or 1, size)]


@handles(OPERATORS, aten.unbind.int)
def _unbind(q: QuantizedTensor, dim: int = 0) -> list[QuantizedTensor]:
    return [_select(q, dim, index) for index in range(q.shape[dim])]


@handles(OPERATORS, aten.index_select.default)
def _index_select(q: QuantizedTensor, dim: int, indices: torch.Tensor) -> QuantizedTensor:
    return structure.take_indices(q, _axis(q, dim), indices)


@handles(OPERATORS, aten.index.Tensor)
def _index(q: QuantizedTensor, indices: Sequence[torch.Tensor | None]) -> QuantizedTensor:
    used = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, index = used[0]
    if len(used) != 1 or index.dim() != 1 or index.dtype in (torch.bool, torch.uint8):
        raise NotImplementedError(
            "a QuantizedTensor takes one list of integers as an index: call .dequantize() first"
        )
    index = index.to(q.device)
    return structure.take_indices(q, axis, torch.where(index < 0, index + q.shape[axis], index))


@handles(OPERATORS, aten.cat.default)
def _cat(tensors: Sequence[QuantizedTensor], dim: int = 0) -> QuantizedTensor:
    return structure.join(tensors, dim)


@handles(OPERATORS, aten.stack.default)
def _stack(tensors: Sequence[Any], dim: int = 0) -> QuantizedTensor:
    return structure.join([q.unsqueeze(dim) for q in tensors], dim)


@handles(OPERATORS, aten.cat.out)
def _cat_into(
    tensors: Sequence[QuantizedTensor], dim: int = 0, *, out: torch.Tensor
) -> torch.Tensor:
    return _joined_into(torch.cat(list(tensors), dim), out)


@handles(OPERATORS, aten.stack.out)
def _stack_into(
    tensors: Sequence[QuantizedTensor], dim: int = 0, *, out: torch.Tensor
) -> torch.Tensor:
    return _joined_into(torch.stack(list(tensors), dim), out)


def _joined_into(joined: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """A DataLoader's workers stack into plain shared memory, which then gets the values."""
    return (out if isinstance(out, QuantizedTensor) else out.resize_(joined.shape)).copy_(joined)
