"""quantize, dequantize, fake_quantize and min_max on an adapter."""

from typing import Any

import torch

from .._quant.codecs import RANDOM_BITS
from .._quant.eager import packing_for
from .._quant.exactness import check_cast
from .._quant.given import for_kernels
from .._quant.packing import Packing, inverse, memory_order, permuted
from .._quant.recipe import Given, Recipe
from .._runtime.arguments import flag
from .._tensor import QuantizedTensor
from .._tensor import quantize as _quantize
from .._tensor.tensor import check_writable
from . import _passes
from ._buffers import Buffer, QuantizedBuffer, device_for, on_cpu, place_quantized
from ._devices import Adapter
from ._memory import Memory
from ._operands import as_tensor, delivered, fetched, is_array, placed, result_dtype


def quantize(
    x: Any,
    scheme: object,
    *,
    scale: Any = None,
    zero_point: Any = None,
    global_scale: Any = None,
    rounding: str | None = None,
    overflow: str | None = None,
    seed: int | torch.Tensor | None = None,
    offset: int = 0,
    random_bits: int = RANDOM_BITS,
    out: QuantizedTensor | QuantizedBuffer | None = None,
    adapter: Adapter | int | str | None = None,
) -> Any:
    """`fewbits.quantize` on an adapter: a QuantizedBuffer for a Buffer, else a QuantizedTensor."""
    options = (scale, zero_point, global_scale, rounding, overflow, seed, offset, random_bits)
    tensor = as_tensor(x, "quantize: x")
    recipe, packing, given = _checked("quantize", tensor, scheme, *options)
    device = device_for("quantize", adapter, x, out)
    if out is not None:
        _check_quantized_out(
            out, QuantizedBuffer if isinstance(x, Buffer) else QuantizedTensor, packing
        )

    q = out if isinstance(out, QuantizedBuffer) else QuantizedBuffer(device, packing, tensor.dtype)
    if tensor.numel():
        q._parts = q._parts or _passes.allocate(device, packing)
        source = placed(device, x, tensor, packing.order)
        _passes.quantize(
            recipe, packing, source._floats, q._parts, for_kernels("quantize", packing, given)
        )
    else:
        # With no elements there is nothing to compute, but there may be scales to fill in.
        scales: dict[str, Any] = dict(zip(Given._fields[:3], given, strict=False))
        q._parts = place_quantized(
            device, _quantize.quantize(tensor, recipe.scheme, **scales)
        )._parts
    if isinstance(x, Buffer):
        return q
    return q.download() if out is None else out.copy_(q.download())  # type: ignore[union-attr]


def fake_quantize(
    x: Any,
    scheme: object,
    *,
    scale: Any = None,
    zero_point: Any = None,
    global_scale: Any = None,
    rounding: str | None = None,
    overflow: str | None = None,
    seed: int | torch.Tensor | None = None,
    offset: int = 0,
    random_bits: int = RANDOM_BITS,
    out: Any = None,
    out_dtype: torch.dtype | None = None,
    clip_grad: bool = False,
    adapter: Adapter | int | str | None = None,
) -> Any:
    """`fewbits.fake_quantize` on an adapter. The result is of x's kind."""
    options = (scale, zero_point, global_scale, rounding, overflow, seed, offset, random_bits)
    tensor = as_tensor(x, "fake_quantize: x")
    recipe, packing, given = _checked("fake_quantize", tensor, scheme, *options)
    given = for_kernels("fake_quantize", packing, given)
    dtype = result_dtype("fake_quantize", "out_dtype", out_dtype, x, tensor, out)
    if recipe.scheme.block is None:
        cast = (recipe.scheme.element, tensor.dtype, recipe.rounding, recipe.overflow)
        check_cast("fake_quantize", "out_dtype", dtype, *cast)
    records = torch.is_grad_enabled() and tensor.requires_grad
    if (
        torch.is_grad_enabled()
        and out is not None
        and (records or getattr(out, "requires_grad", False))
    ):
        raise ValueError("fake_quantize: out= records no gradient, but a tensor requires one")
    masks = flag(clip_grad, "fake_quantize: clip_grad") and records
    device = device_for("fake_quantize", adapter, x, out)

    source = placed(device, x, tensor, packing.order)
    # A dispatch may not read and write one buffer, so in place x is given a new one.
    y = out if isinstance(out, Buffer) and out is not x else Buffer(device, source.shape, dtype)
    mask = Memory(device, tensor.numel()) if masks else None
    if tensor.numel():
        _passes.fake_quantize(recipe, packing, source._floats, y._floats, mask, given)
    if isinstance(x, Buffer):
        if out is x:
            x._memory = y._memory
        return y if out is None else out
    if not records:
        return delivered(fetched(y, packing), x, out)
    clamped = mask and mask.read(source.shape, torch.bool).permute(inverse(packing.order))
    return _StraightThrough.apply(tensor, lambda: fetched(y, packing).clone(), clamped)


def dequantize(
    q: QuantizedTensor | QuantizedBuffer,
    dtype: torch.dtype | None = None,
    out: Any = None,
    *,
    adapter: Adapter | int | str | None = None,
) -> Any:
    """`q.dequantize` on an adapter: a Buffer for a QuantizedBuffer, else a CPU tensor."""
    if not isinstance(q, QuantizedTensor | QuantizedBuffer):
        raise TypeError(
            f"dequantize: q must be a QuantizedTensor or a QuantizedBuffer, not {type(q).__name__}"
        )
    dtype, packing = result_dtype("dequantize", "dtype", dtype, q, q, out), q._packing
    if packing.scheme.block is None:
        check_cast("dequantize", "dtype", dtype, packing.scheme.element, q.dtype)
    device = device_for("dequantize", adapter, q, out)
    source = (
        q if isinstance(q, QuantizedBuffer) else place_quantized(device, on_cpu(q, "dequantize: q"))
    )
    y = (
        out
        if isinstance(out, Buffer)
        else Buffer(device, permuted(packing.shape, packing.order), dtype)
    )
    if y.nbytes:
        _passes.dequantize(packing, source._parts, y._floats)
    return y if source is q else delivered(fetched(y, packing), q, out)


def min_max(x: Any, *, adapter: Adapter | int | str | None = None) -> tuple[Any, Any]:
    """`fewbits.min_max` on an adapter: NumPy numbers for an array, else tensors on the CPU."""
    tensor = as_tensor(x, "min_max: x")
    if tensor.numel() == 0:
        raise ValueError(f"min_max: x has the shape {tuple(tensor.shape)}, and so no elements")
    source = placed(device_for("min_max", adapter, x), x, tensor, memory_order(tensor))
    ends = _passes.min_max(source._floats, tensor.numel())
    lowest, highest = ends.numpy() if is_array(x) else ends
    return lowest, highest


def _checked(function: str, x: torch.Tensor, *options: Any) -> tuple[Recipe, Packing, Given]:
    # Given scales are checked on the host, wherever they are.
    options = tuple(value.download() if isinstance(value, Buffer) else value for value in options)
    recipe, given = _quantize.checked_call(function, x, *options)
    return recipe, packing_for(x, recipe, given), given


def _check_quantized_out(out: Any, kind: Any, packing: Packing) -> None:
    if not isinstance(out, kind):
        raise TypeError(f"quantize: out must be a {kind.__name__}, not {type(out).__name__}")
    found, wanted = (
        (one.scheme, one.shape, one.float_zero_points) for one in (out._packing, packing)
    )
    if found != wanted:
        raise ValueError(
            f"quantize: out is {out!r}, but the result is {packing.scheme} with the shape "
            f"{packing.shape}{', with float zero points' * packing.float_zero_points}"
        )
    if isinstance(out, QuantizedTensor):
        check_writable(on_cpu(out, "quantize: out"), "quantize")


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: torch.Tensor, result: Any, clamped: torch.Tensor | None) -> Any:
        context.clamped = clamped
        return result()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        passed = gradient if context.clamped is None else gradient.masked_fill(context.clamped, 0)
        return passed, None, None
