"""Rewrites the operands that no kernel reads as they are: rotated ones, and nested inputs.

A rotation is orthogonal, so a product of two operands with the same rotation along the summed axis
needs no change. Otherwise one operand is brought into the other's basis.
"""

import functools

import torch

from .._formats import Scheme
from .._layout import TORCH_DTYPES
from .._quant import eager, is_tensor_core
from .._tensor import QuantizedTensor
from .call import Call, Raw, plain_values, role_of
from .product import Copy, Product

_ROTATABLE = (torch.float32, torch.float16, torch.bfloat16)


def rewrites_for(product: Product, call: Call, result: torch.dtype) -> dict[str, Copy]:
    """Returns what must become of each field of the call. The sums are rounded to `result`."""

    # A GPU's tensor cores need 16 bits, and float16 might overflow.
    is_narrow = result == torch.bfloat16 and not (call.a.is_cpu or product.accumulator)

    def decoded(field: str, reason: str) -> Copy:
        # A GPU's tensor cores would take a float32 copy in three parts.
        is_exact = field not in ("a", "b") or product.batch_invariant or not is_narrow
        make, how = (plain_values, "") if is_exact else (_rounded, " and rounded to bfloat16")
        return Copy(make, f"{product.name_of(field)} is decoded{how}, since {reason}")

    found = {}
    for name, x in call.tensors():
        if role_of(name) != "c" or not isinstance(x, QuantizedTensor):
            continue
        if x.scheme._is_nested or x.scheme.rotation:
            found[name] = decoded(name, "an epilogue reads one level of scales, with no rotation")
    summed, rotations = product.summed_axes(call), {}
    for field in "ab":
        x = getattr(call, field)
        if not (isinstance(x, QuantizedTensor) and x.scheme.rotation):
            continue
        if summed and x._packing.rotated_axis == summed[field] % x.dim():
            rotations[field] = x.scheme.rotation, x.scheme.rotation_seed
        else:
            found[field] = decoded(field, "it is not rotated along an axis that is summed whole")
    if not summed or not rotations:
        return found
    kept = "b" if "b" in rotations else "a"
    other = "a" if kept == "b" else "b"
    x, name = getattr(call, other), product.name_of(other)
    if rotations.get(other) == rotations[kept]:
        return found | dict.fromkeys("ab", Copy(unrotated, ""))
    # Decoding a small input is less work than rotating a large weight.
    if not _can_rotate(x) or (kept == "a" and call.a.numel() <= x.numel()):
        return found | {kept: decoded(kept, f"{name} does not have its rotation")}
    dtype = torch.bfloat16 if is_narrow and x.dtype == result else torch.float32
    if is_tensor_core(product.accumulator) and not isinstance(x, QuantizedTensor | Raw):
        dtype = x.dtype
    rotate = functools.partial(_rotated, getattr(call, kept).scheme, summed[other], dtype)
    note = (
        f"{name} is rotated as {product.name_of(kept)} is, to {str(dtype).removeprefix('torch.')}"
    )
    return found | {kept: Copy(unrotated, ""), other: Copy(rotate, note)}


def weighs_sizes(call: Call) -> bool:
    """Says whether the rewrites depend on which operand is the larger."""
    a, b = (isinstance(x, QuantizedTensor) and x.scheme.rotation for x in (call.a, call.b))
    return bool(a and not b)


def _can_rotate(x: torch.Tensor) -> bool:
    if isinstance(x, Raw):
        return x.is_meta and TORCH_DTYPES.get(x.format.dtype) in _ROTATABLE
    return isinstance(x, QuantizedTensor) or x.dtype in _ROTATABLE


def _rounded(q: torch.Tensor) -> torch.Tensor:
    assert isinstance(q, QuantizedTensor)
    return q.dequantize(torch.bfloat16)


def unrotated(q: torch.Tensor) -> torch.Tensor:
    assert isinstance(q, QuantizedTensor)
    return QuantizedTensor(q._packing.unrotated, q._buffers, q.dtype)


def _rotated(scheme: Scheme, axis: int, dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    # A plan's stand-in has only a shape.
    values = torch.empty(x.shape, device="meta") if isinstance(x, Raw) else plain_values(x)
    return eager.rotated(values, scheme, axis, dtype)
