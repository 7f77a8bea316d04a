"""Writes to a QuantizedTensor. Each one takes effect, in its views too, or raises."""

import torch

from .._quant import Buffers, Given, Packing, inverse, operators, permuted, recipe_of
from .._runtime import float_tensor
from .._tensor import FUNCTIONS, OPERATORS, QuantizedTensor, check_writable, structure, values_of

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_CAN_SET_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, QuantizedTensor):
        raise TypeError(
            "copy_: a plain tensor is never quantized unasked: call "
            "fewbits.quantize(source, target.scheme, out=target)"
        )
    if not isinstance(target, QuantizedTensor):
        return target.copy_(values_of(source), non_blocking)
    check_writable(target, "copy_")
    if source.shape != target.shape:
        raise ValueError(f"copy_: {source!r} does not have the shape of {target!r}")
    if source._packing.order != target._packing.order:
        source = structure.repacked(source, target._packing.order)
    if target._contents.shared is not None:
        return _copy_into_slice(target, source, non_blocking)
    if source._packing != target._packing:
        # The scheme travels with the codes, as load_state_dict needs.
        buffers = source._own_buffers.mapped(lambda each: each.to(target.device, copy=True))
        _change_scheme(target, QuantizedTensor(source._packing, buffers, target.dtype))
    else:
        for buffer, new in zip(
            target._buffers.present(), source._own_buffers.present(), strict=True
        ):
            buffer.copy_(new, non_blocking)
    target._global_divisor = source._global_divisor
    return target


def _copy_into_slice(
    target: QuantizedTensor, source: QuantizedTensor, non_blocking: bool
) -> QuantizedTensor:
    """Writes the slice's own bytes, and changes nothing that other elements depend on."""
    packing, shared = target._packing, target._contents.shared or ()
    if source._packing != packing:
        raise ValueError(
            f"copy_: {target!r} is a slice, which must keep the scheme and the kind of zero points "
            f"of its whole, so it cannot take {source!r}"
        )
    parts = {
        grid.buffer: [grid.stream_in(q._buffers) for q in (target, source)]
        for grid in packing.grids
    }
    if packing.scheme.global_scale:
        parts[structure.GLOBAL_SCALE] = [q._scales[-4:] for q in (target, source)]
    for name in shared:
        old, new = parts.pop(name)
        if not torch.equal(old, new.to(old.device)):
            keyword = {"scales": "scale", "zero_points": "zero_point", "global_scale": name}.get(
                name
            )
            advice = f"quantize with {keyword}=slice.{keyword}" if keyword else "slice whole blocks"
            raise ValueError(
                f"copy_: {target!r} is a slice that shares its {name} with other elements, and the "
                f"new values have their own: {advice}, or write to the whole"
            )
    for old, new in [[target._codes, source._codes], *parts.values()]:
        old.copy_(new, non_blocking)
    return target


def _change_scheme(target: QuantizedTensor, new: QuantizedTensor) -> None:
    """Gives the buffers of `new` to the target and to each of its views, or to none."""
    family = target._contents.with_views()
    if any(each.shared is not None for each in family):
        raise ValueError(
            f"copy_: {target!r} shares its memory with a slice, so it cannot change to the scheme "
            f"{new.scheme}: delete or clone the slice first"
        )
    try:
        views = [_laid_out_as(new, each.packing) for each in family]
    except ValueError:
        raise ValueError(
            f"copy_: {target!r} shares its memory with a view whose shape does not suit "
            f"{new.scheme}, so it cannot change to that scheme: delete the view first"
        ) from None
    for contents, (packing, buffers) in zip(family, views, strict=True):
        contents.replace(packing, buffers)


def _laid_out_as(q: QuantizedTensor, view: Packing) -> tuple[Packing, Buffers]:
    """Returns the view of `q` that has the shape and the order of axes of `view`."""
    own, sizes = q._packing, permuted(view.shape, view.order)
    if permuted(own.shape, own.order) == sizes:
        q = structure.permute(q, [own.order[place] for place in inverse(view.order)])
    else:
        q = structure.reshape(structure.permute(q, own.order), lambda each: each.view(sizes))
        q = structure.permute(q, inverse(view.order))
    if q._is_excerpt:
        raise ValueError("the view would be a copy")
    return q._packing, q._buffers


def _set_data(target: QuantizedTensor, value: torch.Tensor) -> None:
    """Rebinds the target, as in torch. Floats are quantized by the target's own scheme."""
    if not isinstance(value, QuantizedTensor):
        floats = float_tensor(value, "the data assigned to a QuantizedTensor").detach()
        value = QuantizedTensor(
            *operators.quantize(floats, recipe_of(target.scheme), Given()), floats.dtype
        )
        if value.dim() == target.dim() and value._packing.order != target._packing.order:
            value = structure.repacked(value, target._packing.order)
    view = structure.alias(value, value._packing)
    with torch._C.DisableTorchFunctionSubclass():
        _SET_DATA(target, view)
    target._contents, target._global_divisor = view._contents, view._global_divisor
    target._is_excerpt = False


def _can_set_data(target: torch.Tensor, value: torch.Tensor) -> bool:
    """torch would let a plain tensor take a QuantizedTensor's data, and crash at its next use."""
    if isinstance(value, QuantizedTensor) and not isinstance(target, QuantizedTensor):
        raise TypeError(
            f"the data of a plain tensor cannot become {value!r}: assign .dequantize(), or replace "
            "the whole tensor, as in layer.weight = torch.nn.Parameter(q, requires_grad=False)"
        )
    return bool(_CAN_SET_DATA.decompose(target, value))


def _set_requires_grad(q: QuantizedTensor, requires_grad: bool = True) -> QuantizedTensor:
    # nn.Parameter asks this of a detached tensor by default, and load_state_dict needs that to
    # work. The new parameter is frozen.
    if requires_grad and (q._is_param or not q._is_detached):
        raise RuntimeError(
            f"{q!r} holds packed codes, which cannot be trained: call .dequantize() for floats, or "
            f"convert with simulate=True{q._advice}"
        )
    return q


# Assigning to a plain tensor's data asks no subclass, but it calls this operator. The key is set
# only in calls that involve a subclass or a mode.
_aten = torch.library.Library("aten", "IMPL")
_aten.impl(_CAN_SET_DATA, _can_set_data, "PythonTLSSnapshot")
OPERATORS[torch.ops.aten.copy_.default] = _copy
FUNCTIONS[_SET_DATA] = _set_data
FUNCTIONS[torch.Tensor.requires_grad_] = _set_requires_grad
FUNCTIONS[torch.Tensor.requires_grad.__set__] = _set_requires_grad  # type: ignore[attr-defined]
