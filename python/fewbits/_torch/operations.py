"""Which of torch's functions and operators take a QuantizedTensor, and what each does."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from .._quant.packing import inverse, memory_order
from .._runtime.arguments import FLOAT_DTYPES
from .._tensor import structure
from .._tensor.tensor import FUNCTIONS, OPERATORS, NeedsValues, QuantizedTensor, values_of
from .._tensor.torch_dtypes import holds_codes

aten = torch.ops.aten
Handler = TypeVar("Handler", bound=Callable[..., Any])


def _handles(table: dict[Any, Any], *keys: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(keys, handler))
        return handler

    return register


def _axis(q: torch.Tensor, dim: int) -> int:
    if not -q.dim() <= dim < q.dim():
        raise IndexError(f"dim is {dim}, but the tensor has {q.dim()} axes")
    return dim % q.dim()


# Products. The functions are looked up at the call, since GEMM is built on this tensor.


@_handles(FUNCTIONS, F.linear)
def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    import fewbits

    return fewbits.gemm._functional.weight_only_linear(input, weight, bias)


@_handles(FUNCTIONS, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
@_handles(OPERATORS, aten.mm.default, aten.bmm.default, aten.mv.default)
def _matmul(input: torch.Tensor, other: torch.Tensor, *, out: torch.Tensor | None = None) -> Any:
    import fewbits

    product = fewbits.matmul(input, other)
    return product if out is None else out.copy_(product)


def _convolving(name: str) -> Callable[..., Any]:
    def convolve(*arguments: Any, **keywords: Any) -> Any:
        import fewbits

        return getattr(fewbits, name)(*arguments, **keywords)

    return convolve


FUNCTIONS.update({getattr(F, name): _convolving(name) for name in ("conv1d", "conv2d", "conv3d")})


@_handles(OPERATORS, aten.convolution.default)
def _convolution(input: Any, weight: Any, bias: Any, *steps: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = steps
    if transposed:
        raise NotImplementedError(
            "a transposed convolution takes no QuantizedTensor: call .dequantize(), or use "
            "fewbits.conv.Conv with Operator.dgrad"
        )
    convolve = _convolving(f"conv{weight.dim() - 2}d")
    return convolve(input, weight, bias, stride, padding, dilation, groups)


@_handles(OPERATORS, aten.addmm.default)
def _addmm(c: Any, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> torch.Tensor:
    product = _matmul(a, b) * alpha
    return product if beta == 0 else product.add(c, alpha=beta)


@_handles(FUNCTIONS, torch.addmm)
def _addmm_as_bias(input: Any, mat1: Any, mat2: Any, **options: Any) -> Any:
    """As transformers' Conv1D calls it, it takes one kernel and rounds once."""
    import fewbits

    if options or mat1.dim() != 2 or mat2.dim() != 2:
        with torch._C.DisableTorchFunctionSubclass():
            return torch.addmm(input, mat1, mat2, **options)
    return fewbits.matmul(mat1, mat2, residual=input)


@_handles(FUNCTIONS, F.multi_head_attention_forward)
def _attention(query: Any, key: Any, value: Any, *arguments: Any, **options: Any) -> Any:
    """Given strided inputs, torch would expand the weights over the batch."""
    dense_query = query.contiguous()
    dense_key = dense_query if key is query else key.contiguous()
    dense_value = dense_key if value is key else value.contiguous()
    with torch._C.DisableTorchFunctionSubclass():
        return F.multi_head_attention_forward(
            dense_query, dense_key, dense_value, *arguments, **options
        )


def grouped_mm(*arguments: Any, **options: Any) -> torch.Tensor:
    from ..gemm._grouped import grouped_product

    return grouped_product(*arguments, **options)


if hasattr(aten, "_grouped_mm"):
    OPERATORS[aten._grouped_mm.default] = grouped_mm


@_handles(OPERATORS, aten.embedding.default)
def _embedding(weight: QuantizedTensor, indices: torch.Tensor, *_: object) -> torch.Tensor:
    if weight.dim() != 2:
        raise ValueError(f"embedding: weight has {weight.dim()} axes, not 2")
    rows = values_of(structure.take_indices(weight, 0, indices))
    return rows.contiguous().view(*indices.shape, weight.shape[1])


# Copies.


@_handles(OPERATORS, aten.alias.default)
def _alias(q: QuantizedTensor) -> QuantizedTensor:
    return structure.alias(q, q._packing)


@_handles(OPERATORS, aten.detach.default)
def _detach(q: QuantizedTensor) -> QuantizedTensor:
    detached = _alias(q)
    detached._is_detached = True
    return detached


@_handles(OPERATORS, aten._to_copy.default, aten.clone.default)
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
    buffers = structure.each_buffer(
        q, lambda buffer: buffer.to(device, non_blocking=non_blocking, copy=not is_fresh)
    )
    twin = QuantizedTensor(q._packing, buffers, dtype)
    twin._global_divisor = q._global_divisor
    return twin


@_handles(OPERATORS, aten.empty_like.default)
def _empty_like(
    q: QuantizedTensor, *, dtype: Any = None, device: Any = None, **_: object
) -> QuantizedTensor:
    if dtype not in (None, *FLOAT_DTYPES):
        raise TypeError(f"empty_like: {q!r} cannot become {dtype}: call torch.empty")
    return QuantizedTensor(q._packing, q._packing.allocate(device or q.device), dtype or q.dtype)


OPERATORS[aten.dequantize.self] = values_of


@_handles(FUNCTIONS, torch.Tensor.data_ptr)
def _data_ptr(q: QuantizedTensor) -> int:
    """That of the codes, by which libraries tell which weights are tied."""
    return q._codes.data_ptr()


@_handles(OPERATORS, aten.is_pinned.default)
def _is_pinned(q: QuantizedTensor, *_: object) -> bool:
    return q._codes.is_pinned()


@_handles(OPERATORS, aten._pin_memory.default)
def _pin_memory(q: QuantizedTensor, *_: object) -> QuantizedTensor:
    return QuantizedTensor(q._packing, structure.each_buffer(q, torch.Tensor.pin_memory), q.dtype)


@_handles(FUNCTIONS, torch.Tensor.share_memory_)
def _share_memory(q: QuantizedTensor) -> QuantizedTensor:
    structure.each_buffer(q, torch.Tensor.share_memory_)
    return q


def _comparing(compare: Any) -> Callable[..., Any]:
    def compare_values(*arguments: Any, **options: Any) -> Any:
        values = (values_of(x) if isinstance(x, QuantizedTensor) else x for x in arguments)
        return compare(*values, **options)

    return compare_values


# Comparisons are of values, which is what torch.testing needs.
FUNCTIONS.update({compare: _comparing(compare) for compare in (torch.isclose, torch.allclose)})
OPERATORS.update({compare: _comparing(compare) for compare in (aten.equal.default, aten.eq.Tensor)})


@_handles(FUNCTIONS, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)
@_handles(FUNCTIONS, torch.Tensor.__dlpack__)
def _refuse_export(q: QuantizedTensor, *_: object, **__: object) -> None:
    raise TypeError(f"{q!r} holds packed codes: call .dequantize() or .codes() first")


@_handles(OPERATORS, aten.view.dtype)
def _view_codes(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """The codes as one of torch's dtypes, with no copy. uint8 gives the bytes of any format."""
    if dtype != torch.uint8 and not holds_codes(dtype, q.scheme.element):
        raise TypeError(
            f"view: {dtype} does not hold the codes of {q.scheme}: call .view(torch.uint8) for "
            "the packed bytes, or .codes()"
        )
    if dtype != torch.uint8 and q._packing.pads_rows:
        raise ValueError(f"view: {dtype} holds pairs, but {q!r} has rows of an odd length")
    viewed = q._codes.view(dtype)
    return q._guarded(viewed.permute(inverse(q._packing.order)) if q.dim() else viewed[0])


@_handles(FUNCTIONS, torch.Tensor.view)
def _view(q: QuantizedTensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """A view of the codes is taken above autograd, which then notices a write to it."""
    wanted = [*arguments, *keywords.values()]
    if len(wanted) == 1 and isinstance(wanted[0], torch.dtype):
        return _view_codes(q, wanted[0])
    with torch._C.DisableTorchFunctionSubclass():
        return q.view(*arguments, **keywords)


# Shapes.

OPERATORS[aten.permute.default] = structure.permute


@_handles(OPERATORS, aten.transpose.int)
def _transpose(q: QuantizedTensor, first: int, second: int) -> QuantizedTensor:
    axes = list(range(q.dim()))
    if axes:
        axes[_axis(q, first)], axes[_axis(q, second)] = _axis(q, second), _axis(q, first)
    return structure.permute(q, axes)


@_handles(OPERATORS, aten.t.default)
def _t(q: QuantizedTensor) -> QuantizedTensor:
    if q.dim() > 2:
        raise ValueError(f"t: the tensor has {q.dim()} axes: call .transpose")
    return _transpose(q, 0, -1)


def _reshaping(operator: Any) -> Callable[..., QuantizedTensor]:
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


@_handles(OPERATORS, aten._reshape_alias.default)
def _reshape_alias(q: QuantizedTensor, shape: Sequence[int], _: object) -> QuantizedTensor:
    return structure.reshape(q, lambda outline: outline.view(tuple(shape)))


# Parts.


@_handles(OPERATORS, aten.slice.Tensor)
def _slice(
    q: QuantizedTensor, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1
) -> QuantizedTensor:
    axis = _axis(q, dim)
    return structure.take_range(q, axis, *slice(start, stop, step).indices(q.shape[axis]))


@_handles(OPERATORS, aten.select.int)
def _select(q: QuantizedTensor, dim: int, index: int) -> QuantizedTensor:
    axis = _axis(q, dim)
    if not -q.shape[axis] <= index < q.shape[axis]:
        raise IndexError(f"index {index} is outside axis {axis}, of size {q.shape[axis]}")
    index %= q.shape[axis]
    return structure.reshape(_slice(q, axis, index, index + 1), lambda part: part.squeeze(axis))


@_handles(OPERATORS, aten.split_with_sizes.default)
def _split_with_sizes(q: QuantizedTensor, sizes: Sequence[int], dim: int = 0) -> list[Any]:
    if sum(sizes) != q.shape[dim] or min(sizes, default=0) < 0:
        raise ValueError(f"split: the sizes {list(sizes)} do not add up to {q.shape[dim]}")
    ends = accumulate(sizes)
    return [_slice(q, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


@_handles(OPERATORS, aten.split.Tensor)
def _split(q: QuantizedTensor, size: int, dim: int = 0) -> list[QuantizedTensor]:
    return [_slice(q, dim, start, start + size) for start in range(0, q.shape[dim] or 1, size)]


@_handles(OPERATORS, aten.unbind.int)
def _unbind(q: QuantizedTensor, dim: int = 0) -> list[QuantizedTensor]:
    return [_select(q, dim, index) for index in range(q.shape[dim])]


@_handles(OPERATORS, aten.index_select.default)
def _index_select(q: QuantizedTensor, dim: int, indices: torch.Tensor) -> QuantizedTensor:
    return structure.take_indices(q, _axis(q, dim), indices)


@_handles(OPERATORS, aten.index.Tensor)
def _index(q: QuantizedTensor, indices: Sequence[torch.Tensor | None]) -> QuantizedTensor:
    used = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, index = used[0]
    if len(used) != 1 or index.dim() != 1 or index.dtype in (torch.bool, torch.uint8):
        raise NotImplementedError(
            "a QuantizedTensor takes one list of integers as an index: call .dequantize() first"
        )
    index = index.to(q.device)
    return structure.take_indices(q, axis, torch.where(index < 0, index + q.shape[axis], index))


@_handles(OPERATORS, aten.cat.default)
def _cat(tensors: Sequence[QuantizedTensor], dim: int = 0) -> QuantizedTensor:
    return structure.join(tensors, dim)


@_handles(OPERATORS, aten.stack.default)
def _stack(tensors: Sequence[Any], dim: int = 0) -> QuantizedTensor:
    return structure.join([q.unsqueeze(dim) for q in tensors], dim)
