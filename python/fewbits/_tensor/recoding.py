"""Takes 8-bit activations through an elementwise expression, with no copy in floats."""

import functools
from collections.abc import Sequence

import torch

from .._expressions import Graph, Ref, Step, lowered
from .._formats import Int, storable_range, to_text
from .._native.quant import MOST_RECODED_ARGUMENTS
from .._quant import Buffers, Given, Packing, Recipe, inverse
from .._quant.activations import (
    Activation,
    Target,
    is_activation,
    recode,
    recode_in_place,
    writes_activations,
)
from .reordering import in_order
from .tensor import QuantizedTensor, check_writable, values_of

Tensor = torch.Tensor
UNCHANGED = to_text(Graph(1, (), (Ref(0),)))


@functools.lru_cache(maxsize=256)
def _text_of_method(name: str, count: int, *numbers: float) -> str:
    step = Step("method", name, (*map(Ref, range(count)), *numbers))
    return to_text(Graph(count, (step,), (Ref(count),)))


def activation_of(q: QuantizedTensor) -> Activation:
    return Activation(q._packing, q._buffers)


def has_elements(packing: Packing) -> bool:
    """The kernels take neither an empty tensor nor one with no axes."""
    return len(packing.shape) > 0 and all(size != 0 for size in packing.shape)


def holds_zero(packing: Packing) -> bool:
    """Says whether some code stands for zero, whatever the scales and zero points are."""
    element = packing.scheme.element
    if not isinstance(element, Int):
        return True
    if not packing.scheme.zero_point:
        return element.range[0] <= 0 <= element.range[1]
    is_whole = element.range == tuple(storable_range(element.bits, element.signed))
    return is_whole and not packing.float_zero_points


def with_codes(q: QuantizedTensor, packing: Packing, codes: Tensor) -> QuantizedTensor:
    """Returns a tensor of these codes, with its own copy of the scales and zero points of q."""
    others = [buffer.clone() for buffer in q._own_buffers.present()[1:]]
    return QuantizedTensor(packing, packing.buffers_from([codes, *others]), q.dtype)


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is torch.float64 else dtype


def _arguments(tensors: Sequence[object]) -> list[Activation] | None:
    """Returns the tensors in the first one's order, if one kernel can read them all."""
    packed = [q for q in tensors if isinstance(q, QuantizedTensor)]
    if not len(tensors) == len(packed) <= MOST_RECODED_ARGUMENTS:
        return None
    first, device = packed[0]._packing, packed[0]._codes.device
    are_alike = all(
        is_activation(q._packing.scheme)
        and q._packing.shape == first.shape
        and q._codes.device == device
        for q in packed
    )
    if not (are_alike and has_elements(first)):
        return None
    return [activation_of(in_order(q, first.order)) for q in packed]  # type: ignore[arg-type]


def requantized(
    text: str, tensors: Sequence[object], recipe: Recipe, given: Given
) -> tuple[Packing, Buffers] | None:
    """Quantizes an expression's values in one pass, or returns None if no kernel can."""
    program = lowered(text)
    is_elementwise = len(program.results) == 1 and not program.reads_rows
    if not (is_elementwise and writes_activations(recipe, given)):
        return None
    if (arguments := _arguments(tensors)) is None:
        return None
    target = Target(None, recipe.scheme, recipe.overflow, given)
    packing = target.packing(arguments[0].packing)
    return packing, packing.buffers_from(recode(text, arguments, target))


def floats_of(
    method: str, tensors: Sequence[Tensor], *numbers: float, dtype: torch.dtype
) -> Tensor:
    """Applies one of a tensor's methods to float32 values, and rounds the result to `dtype`."""
    if (arguments := _arguments(tensors)) is None:
        values = [
            values_of(x, torch.float32) if isinstance(x, QuantizedTensor) else x for x in tensors
        ]
        return getattr(torch, method)(*values, *numbers).to(dtype)
    text = _text_of_method(method, len(tensors), *numbers)
    (y,) = recode(text, arguments, Target(kernel_dtype(dtype)))
    return y.permute(inverse(arguments[0].packing.order)).to(dtype)


def relu(q: QuantizedTensor) -> Tensor:
    """Every value that comes out has a code under the same scales, so encoding it is exact."""
    packing = q._packing
    if not holds_zero(packing):
        return floats_of("relu", [q], dtype=q.dtype)
    if not packing.shape:
        return relu(q.unsqueeze(0)).squeeze(0)  # type: ignore[arg-type]
    if not has_elements(packing):
        return with_codes(q, packing, q._codes.clone())
    (codes,) = recode(_text_of_method("relu", 1), [activation_of(q)], Target())
    return with_codes(q, packing, codes)


def relu_(q: QuantizedTensor) -> QuantizedTensor:
    if not holds_zero(q._packing):
        raise ValueError(
            f"relu_: {q!r} may have no code for zero, so the result cannot be written to it: "
            "call relu with inplace=False, which gives floats"
        )
    check_writable(q, "relu_")
    whole = q if q._packing.shape else q.unsqueeze(0)
    assert isinstance(whole, QuantizedTensor)
    if has_elements(whole._packing):
        recode_in_place(_text_of_method("relu", 1), activation_of(whole))
    return q
