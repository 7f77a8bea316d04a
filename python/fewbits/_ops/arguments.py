"""Checks a call's arguments, and brings them to the forms that kernels and operators take."""

import numbers

import torch

from .._expressions import check_types
from .._quant import as_numbers, materialized, with_storage
from .._runtime import FLOAT_DTYPES
from .._tensor import QuantizedTensor
from .call import IN_SCALES, OPERANDS, OUT_SCALES, Call, Raw, buffers_of, plain_values, role_of
from .product import AnyProduct, Product


def checked(product: Product, call: Call, has_stand_ins: bool = False) -> Call:
    # Every change that this makes is one that autograd and tracers can follow.
    function, changes = product.function, dict[str, object]()
    for field, x in call.leaves().items():
        name, role, is_input = (
            f"{function}: {product.name_of(field)}",
            role_of(field),
            "inputs." in field,
        )
        if role not in (*OPERANDS, "offsets", "out") and not isinstance(x, torch.Tensor):
            continue
        if role in (*IN_SCALES, *OUT_SCALES, "seed") or (
            x is None and role not in ("a", "b") and not is_input
        ):
            continue
        if is_input and isinstance(x, numbers.Real):
            changes[field] = float(x)
            continue
        if not isinstance(x, torch.Tensor):
            wanted = "a number or a tensor" if is_input else "a tensor"
            raise TypeError(f"{name} is a {type(x).__name__}; it must be {wanted}")
        if x.is_nested or x.layout != torch.strided:
            raise TypeError(f"{name} is sparse or nested; it must be dense")
        if is_input or field == "alpha":
            x = changes[field] = _as_input(
                x, name, None if has_stand_ins else call.a.device, not is_input
            )
        if not has_stand_ins and x.device != call.a.device:
            raise ValueError(
                f"{function}: {product.name_of('a')} is on {call.a.device} but "
                f"{product.name_of(field)} is on {x.device}; move one with .to()"
            )
        for buffer in buffers_of(x).present():
            with_storage(buffer, name)
        if field != "out" and is_lazy(x):
            changes[field] = x.clone()
        if role == "bias" and isinstance(x, QuantizedTensor):
            changes[field] = plain_values(x)
    _check_input(product, call)
    if product.epilogue:
        check_types(product.epilogue, call.inputs, f"{function}: epilogue")
    for field in (*IN_SCALES, *OUT_SCALES):
        if (value := getattr(call, field)) is not None:
            device = getattr(value, "device", call.a.device) if has_stand_ins else call.a.device
            value = as_numbers(
                value, f"{function}: {field}", torch.device(device), keeps_graph=True
            )
            changes[field] = (
                materialized(value, f"{function}: {field}")
                if isinstance(value, torch.Tensor)
                else value
            )
    return product.normalized(call.changed(changes))


def _as_input(
    x: torch.Tensor, name: str, device: torch.device | None, is_alpha: bool
) -> torch.Tensor:
    if x.is_complex():
        raise TypeError(f"{name} is a complex tensor; it must be real")
    if is_alpha:
        if x.numel() != 1:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but must be one number; an epilogue takes more"
            )
        x = plain_values(x).float()
        x = x.reshape(()) if x.dim() else x
    # As in torch, a CPU's scalar goes with tensors on any device.
    return x.to(device) if device and x.is_cpu and x.dim() == 0 else x


def is_lazy(x: torch.Tensor | None) -> bool:
    """Says whether the memory of x does not hold its values: torch negates or zeroes them later."""
    with torch._C.DisableTorchFunction():
        return x is not None and (x.is_neg() or x.is_conj() or x._is_zerotensor())


def _check_input(product: Product, call: Call) -> None:
    function, a = product.function, call.a
    if product.in_scheme is None:
        if any(getattr(call, field) is not None for field in IN_SCALES):
            raise ValueError(
                f"{function}: in_scale, in_zero_point and in_global_scale need an in_scheme"
            )
    elif isinstance(a, QuantizedTensor | Raw) or a.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{function}: in_scheme quantizes plain floats, but {product.name_of('a')} is "
            f"{getattr(a, 'scheme', getattr(a, 'format', a.dtype))}"
        )


def under_autocast(product: AnyProduct, call: Call) -> tuple[AnyProduct, Call]:
    """Casts the plain operands as torch does. A plan is exempt, as is a given out_dtype."""
    a = call.a
    if product.out_dtype is not None or product.kinds or not isinstance(a, torch.Tensor):
        return product, call
    place = a.device.type
    is_on = torch.amp.is_autocast_available(place) and torch.is_autocast_enabled(place)
    if not is_on or a.dtype == torch.float64:
        return product, call
    narrow, casts = torch.get_autocast_dtype(place), {}
    # An input that is about to be quantized is rounded only once.
    weights = {"b": call.b, **{f"more_b.{i}": x for i, x in enumerate(call.more_b)}}
    for field, x in (weights if product.in_scheme else {"a": a, **weights}).items():
        is_plain = isinstance(x, torch.Tensor) and not isinstance(x, QuantizedTensor)
        if is_plain and x.dtype in (torch.float32, torch.float16, torch.bfloat16):
            casts[field] = x.to(narrow)
    return product.configured(out_dtype=narrow), call.changed(casts)
