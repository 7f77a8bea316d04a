"""Takes 8-bit activations through an elementwise expression, with no copy in floats."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import DisableTorchFunctionSubclass

from .._expressions import Graph, Ref, Step, check_types, lowered
from .._formats import Int, Scheme, SchemeLike, storable_range, to_text
from .._native.quant import MOST_RECODED_ARGUMENTS
from .._quant import (
    Buffers,
    Given,
    Options,
    Packing,
    Recipe,
    checked_numbers,
    checked_offset,
    checked_recipe,
    is_float,
    packing_of,
)
from .._quant.activations import (
    Activation,
    Recoder,
    Target,
    is_activation,
    is_direct,
    recode,
    recode_in_place,
    recoder_of,
    writes_activations,
)
from .._runtime import needs_dispatcher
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
    return len(packing.shape) > 0 and 0 not in packing.shape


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
    others = [None if buffer is None else buffer.clone() for buffer in q._own_buffers[1:]]
    with DisableTorchFunctionSubclass():
        return QuantizedTensor(packing, Buffers(codes, *others), q.dtype)


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is torch.float64 else dtype


def _suit_one_kernel(packings: Sequence[Packing], devices: Sequence[torch.device]) -> bool:
    first = packings[0]
    if not all(is_activation(each.scheme) and each.shape == first.shape for each in packings):
        return False
    return len(packings) <= MOST_RECODED_ARGUMENTS and len({*devices}) == 1 and has_elements(first)


def _arguments(tensors: Sequence[object]) -> list[Activation] | None:
    """Returns the tensors in the first one's order, if one kernel can read them all."""
    packed = [q for q in tensors if isinstance(q, QuantizedTensor)]
    packings, devices = [q._packing for q in packed], [q._codes.device for q in packed]
    if len(packed) < len(tensors) or not _suit_one_kernel(packings, devices):
        return None
    return [activation_of(in_order(q, packings[0].order)) for q in packed]  # type: ignore[arg-type]


def _target(
    text: str, x: Packing, recipe: Recipe, has_scale: bool, float_zero_points: bool | None
) -> Target | None:
    """Returns None unless one pass can quantize so. `_kinds_of` gives the last two arguments."""
    program = lowered(text)
    is_elementwise = len(program.results) == 1 and not program.reads_rows
    has_zero_point = float_zero_points is not None
    if not (is_elementwise and writes_activations(recipe, has_scale, has_zero_point)):
        return None
    packing = packing_of(recipe.scheme, x.shape, x.order, bool(float_zero_points))
    return Target(None, packing, recipe.overflow)


def _kinds_of(given: Given) -> tuple[bool, bool | None]:
    """Says whether a scale is given, and whether the zero points are floats, if any are given."""
    return given.scale is not None, None if given.zero_point is None else is_float(given.zero_point)


def requantized(
    text: str, q: QuantizedTensor, inputs: Sequence[object], recipe: Recipe, given: Given
) -> tuple[Packing, Buffers] | None:
    """Quantizes an expression's values in one pass, or returns None if no kernel can."""
    target = _target(text, q._packing, recipe, *_kinds_of(given))
    if target is None or (arguments := _arguments((q, *inputs))) is None:
        return None
    assert target.packing is not None
    return target.packing, target.packing.buffers_from(recode(text, arguments, target, given))


def requantized_directly(
    text: str, tensors: Sequence[Any], scheme: SchemeLike, options: Options
) -> QuantizedTensor | None:
    """Does the same for a call of `quantize` that needs no dispatcher, and no copy.

    What its cached plan covers is checked only once. It returns None for any other call.
    """
    scale, zero_point = options["scale"], options["zero_point"]
    if needs_dispatcher(scale, zero_point) or options["global_scale"] is not None:
        return None
    outlines, buffers = [], []
    with DisableTorchFunctionSubclass():
        for q in tensors:
            if type(q) is not QuantizedTensor or (q.requires_grad and torch.is_grad_enabled()):
                return None
            codes = q._codes
            if not is_direct(codes):
                return None
            outlines.append((q._packing, q.dtype, codes.device))
            buffers.append(q._buffers)
    (_, dtype, device), overflow = outlines[0], options["overflow"]
    scheme, given = checked_numbers("quantize", scheme, scale, zero_point, None, overflow, device)
    rest = options["rounding"], overflow, options["random_bits"], options["offset"]
    try:
        recoder = _planned(text, tuple(outlines), scheme, *_kinds_of(given), *rest)
    except TypeError:
        # A wrong option may have no hash. The full checks say more.
        return None
    if recoder is None:
        return None
    assert recoder.target.packing is not None
    return QuantizedTensor(recoder.target.packing, recoder.to_buffers(buffers, given), dtype)


@functools.lru_cache(maxsize=1024, typed=True)
def _planned(
    text: str,
    outlines: Sequence[tuple[Packing, torch.dtype, torch.device]],
    scheme: Scheme,
    has_scale: bool,
    float_zero_points: bool | None,
    rounding: str | None,
    overflow: str | None,
    random_bits: int,
    offset: int,
) -> Recoder | None:
    recipe = checked_recipe("quantize", scheme, rounding, overflow, random_bits, has_scale)
    checked_offset("quantize", offset)
    packings, dtypes, devices = zip(*outlines, strict=True)
    inputs = [torch.empty(0, dtype=each, device="meta") for each in dtypes[1:]]
    check_types(text, inputs, "quantize: prologue")
    target = _target(text, packings[0], recipe, has_scale, float_zero_points)
    lie_alike = all(each.order == packings[0].order for each in packings)
    if target is None or not (lie_alike and _suit_one_kernel(packings, devices)):
        return None
    return recoder_of(text, packings, target, devices[0])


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
    y = y.permute(arguments[0].packing.places)
    return y if y.dtype is dtype else y.to(dtype)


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
