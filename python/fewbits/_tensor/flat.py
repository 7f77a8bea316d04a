"""Takes named tensors apart into plain ones, which torch's operators and autograd can hold."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .._formats import has_text, scheme as parse
from .._quant import Shape, packing_of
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
    sizes: Sequence[
        int
    ]  # The shapes of the quantized tensors lie end to end. They may be symbolic.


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


def unflatten(flat: Flat) -> dict[str, torch.Tensor]:
    tensors, sizes = iter(flat.tensors), iter(flat.sizes)
    named = {}
    for form in flat.forms:
        if form.scheme is None:
            named[form.name] = next(tensors)
            continue
        shape = [next(sizes) for _ in form.order]
        packing = packing_of(parse(form.scheme), shape, form.order, form.float_zero_points)
        buffers = packing.buffers_from(each.contiguous() for each in tensors)
        if buffers.codes.shape != packing.codes_shape:
            raise ValueError(
                f"a graph was traced for a quantized {form.name} of the shape {packing.shape}, and "
                "now has another: trace it again"
            )
        named[form.name] = QuantizedTensor(packing, buffers, form.dtype)
    return named
