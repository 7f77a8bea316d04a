"""Takes named tensors apart into plain ones, which torch's operators and autograd can hold."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from .._formats import has_text, scheme as parse
from .._quant import Buffers, Packing, Shape, packing_of
from .tensor import QuantizedTensor


@has_text
class Form(NamedTuple):
    """Says how to put one tensor together again. Only a quantized one has more than a name."""

    name: str
    scheme: str | None = None
    order: Shape = ()
    dtype: torch.dtype | None = None
    float_zero_points: bool = False


class Flat(NamedTuple):
    forms: tuple[Form, ...]
    tensors: Sequence[torch.Tensor]
    # The shapes of the quantized tensors lie end to end. They may be symbolic.
    sizes: Sequence[int]


def flatten(named: Iterable[tuple[str, torch.Tensor]]) -> Flat:
    forms: list[Form] = []
    tensors: list[torch.Tensor] = []
    sizes: list[int] = []
    for name, x in named:
        # Autograd knows a quantized tensor that carries a gradient only as a whole.
        if not isinstance(x, QuantizedTensor) or (x.requires_grad and torch.is_grad_enabled()):
            forms.append(Form(name))
            tensors.append(x)
            continue
        packing = x._packing
        scheme, floats = str(packing.scheme), packing.float_zero_points
        forms.append(Form(name, scheme, packing.order, x.dtype, floats))
        tensors += x._buffers.present()
        sizes += packing.shape
    return Flat(tuple(forms), tensors, sizes)


def packings_of(forms: Sequence[Form], sizes: Sequence[int]) -> list[Packing | None]:
    """Returns the packing of each form, or None for a plain tensor."""
    rest = iter(sizes)
    return [
        None
        if form.scheme is None
        else packing_of(
            parse(form.scheme),
            [next(rest) for _ in form.order],
            form.order,
            form.float_zero_points,
        )
        for form in forms
    ]


def unflatten(flat: Flat) -> dict[str, torch.Tensor]:
    tensors = iter(flat.tensors)
    return {
        form.name: next(tensors) if packing is None else assembled(form, packing, tensors)
        for form, packing in zip(flat.forms, packings_of(flat.forms, flat.sizes), strict=True)
    }


def assembled(form: Form, packing: Packing, tensors: Iterator[torch.Tensor]) -> QuantizedTensor:
    """Takes as many of the tensors as the packing has buffers."""
    buffers = [None] * len(Buffers._fields)
    for place in packing.buffer_places:
        buffers[place] = next(tensors).contiguous()  # type: ignore[call-overload]
    found = tuple.__new__(Buffers, buffers)
    if found.scales is not None and found.scales.dtype is torch.float32:
        # A graph that works out scales passes them as they are, since a view costs it a call.
        found = found._replace(scales=found.scales.view(torch.uint8))
    if found.codes.shape != packing.codes_shape:
        raise ValueError(
            f"a graph was traced for a quantized {form.name} of the shape {packing.shape}, and "
            "now has another: trace it again"
        )
    return QuantizedTensor(packing, found, form.dtype)
