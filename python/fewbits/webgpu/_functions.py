"""The functions quantize, dequantize, fake_quantize and min_max on an adapter."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .._formats import SchemeLike
from .._layout import require_memory
from .._quant import (
    RANDOM_BITS,
    Given,
    Numbers,
    Packing,
    Recipe,
    check_cast,
    for_kernels,
    inverse,
    memory_order,
    packing_for,
    permuted,
)
from .._runtime import flag, whole_or_eager
from .._tensor import QuantizedTensor, check_writable, quantize as _quantize
from .._tensor.arguments import checked_call
from . import _passes
from ._buffers import Buffer, QuantizedBuffer, device_for, on_cpu, place_quantized
from ._devices import AdapterLike
from ._memory import Memory
from ._operands import (
    Operand,
    Result,
    as_tensor,
    delivered,
    fetched,
    is_array,
    placed,
    result_dtype,
)
from ._passes import Floats
from ._rotation import rotate_as_packed, scratch_like


def quantize(
    x: Operand,
    scheme: SchemeLike,
    *,
    scale: Numbers | Operand = None,
    zero_point: Numbers | Operand = None,
    global_scale: Numbers | Operand = None,
    rounding: str | None = None,
    overflow: str | None = None,
    seed: int | torch.Tensor | None = None,
    offset: int = 0,
    random_bits: int = RANDOM_BITS,
    out: QuantizedTensor | QuantizedBuffer | None = None,
    adapter: AdapterLike = None,
) -> QuantizedTensor | QuantizedBuffer:
    """Runs `fewbits.quantize` on an adapter, with the same bits.

    The result is a QuantizedBuffer if `x` is a Buffer, and otherwise a QuantizedTensor on the CPU.

    Args:
        x: a float tensor on the CPU, a NumPy array or a Buffer.
        scheme, scale, zero_point, global_scale, rounding, overflow, seed, offset, random_bits: as
            for `fewbits.quantize`.
        out: a result of the same kind, scheme and shape to overwrite.
        adapter: as for `upload`. It defaults to the adapter that the operands are on.

    Example:
        >>> fb.webgpu.quantize(torch.tensor([0.9, -2.0]), "int8", scale=0.1).codes().tolist()
        [9, -20]
    """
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
        source = _in_its_basis(packing, placed(device, x, tensor, packing.order)._floats)
        given = for_kernels("quantize", packing, given)
        _passes.quantize(recipe.unrotated, packing.unrotated, source, q._parts, given)
    else:
        # With no elements there is nothing to compute, but there may be scales to fill in.
        empty = _quantize.quantize(
            tensor,
            recipe.scheme,
            scale=given.scale,
            zero_point=given.zero_point,
            global_scale=given.global_scale,
        )
        q._parts = place_quantized(device, empty)._parts
    if isinstance(x, Buffer):
        return q
    if isinstance(out, QuantizedTensor):
        out.copy_(q.download())
        return out
    return q.download()


def fake_quantize(
    x: Operand,
    scheme: SchemeLike,
    *,
    scale: Numbers | Operand = None,
    zero_point: Numbers | Operand = None,
    global_scale: Numbers | Operand = None,
    rounding: str | None = None,
    overflow: str | None = None,
    seed: int | torch.Tensor | None = None,
    offset: int = 0,
    random_bits: int = RANDOM_BITS,
    out: Result | None = None,
    out_dtype: torch.dtype | None = None,
    clip_grad: bool = False,
    adapter: AdapterLike = None,
) -> Result:
    """Runs `fewbits.fake_quantize` on an adapter, with the same bits.

    The result is a tensor, an array or a Buffer, as `x` is.

    Args:
        x: a float tensor on the CPU, a NumPy array or a Buffer.
        scheme, rounding, overflow, seed, offset, random_bits, out_dtype, clip_grad: as for
            `fewbits.fake_quantize`.
        scale, zero_point, global_scale: as there too, but none may require a gradient.
        out: where to write the result, which may be `x`. It is a Buffer exactly when `x` is.
        adapter: as for `upload`. It defaults to the adapter that the operands are on.

    Example:
        >>> fb.webgpu.fake_quantize(torch.tensor([0.9, -2.2]), "e2m1")
        tensor([ 1., -2.])
    """
    options = (scale, zero_point, global_scale, rounding, overflow, seed, offset, random_bits)
    for name, value in (
        ("scale", scale),
        ("zero_point", zero_point),
        ("global_scale", global_scale),
    ):
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"fake_quantize: {name} requires a gradient, but fewbits.webgpu gives it none: "
                "detach it, or use fewbits.fake_quantize"
            )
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
    if clip_grad and recipe.scheme.rotation:
        raise ValueError(
            f"fake_quantize: {recipe.scheme} clips rotated values, so it takes no clip_grad"
        )
    device = device_for("fake_quantize", adapter, x, out)

    source = placed(device, x, tensor, packing.order)
    # A dispatch may not read and write one buffer, so in place x is given a new one.
    y = out if isinstance(out, Buffer) and out is not x else Buffer(device, source.shape, dtype)
    mask = Memory(device, tensor.numel()) if masks else None
    if tensor.numel():
        values = _in_its_basis(packing, source._floats)
        with _rotated_back_into(packing, y._floats) as result:
            _passes.fake_quantize(recipe.unrotated, packing.unrotated, values, result, mask, given)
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
    out: Result | None = None,
    *,
    adapter: AdapterLike = None,
) -> Result:
    """Runs `q.dequantize` on an adapter, with the same bits.

    The result is a Buffer if `q` is a QuantizedBuffer, and otherwise a tensor on the CPU.

    Args:
        q: a QuantizedTensor on the CPU, or a QuantizedBuffer.
        dtype: the result's dtype. The default is that of `out`, or else of `q`.
        out: where to write the result. It is a Buffer exactly when `q` is a QuantizedBuffer.
        adapter: as for `upload`. It defaults to the adapter that the operands are on.

    Example:
        >>> fb.webgpu.dequantize(fb.quantize(torch.tensor([0.9, -2.2]), "e2m1"))
        tensor([ 1., -2.])
    """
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
        with _rotated_back_into(packing, y._floats) as result:
            _passes.dequantize(packing.unrotated, source._parts, result)
    return y if source is q else delivered(fetched(y, packing), q, out)


def min_max(
    x: Operand, *, adapter: AdapterLike = None
) -> tuple[torch.Tensor | np.floating, torch.Tensor | np.floating]:
    """Runs `fewbits.min_max` on an adapter, and returns the least and the greatest element.

    They are NumPy numbers if `x` is an array, and otherwise tensors on the CPU.

    Args:
        x: a float tensor on the CPU, a NumPy array or a Buffer, with at least one element.
        adapter: as for `upload`. It defaults to the adapter that `x` is on.

    Example:
        >>> fb.webgpu.min_max(torch.tensor([3.0, -1.0, 2.0]))
        (tensor(-1.), tensor(3.))
    """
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
    for value in options:
        if isinstance(value, torch.Tensor):
            require_memory(value, f"{function}: a given scale, zero point or seed")
    recipe, given = checked_call(function, x, *options)
    if not recipe.scheme._is_simple:
        raise ValueError(
            f"{function}: fewbits.webgpu decodes and multiplies {recipe.scheme}, but does not "
            f"choose its scales: call fewbits.{function}, and upload the result"
        )
    return recipe, packing_for(x, recipe, given), given


def _in_its_basis(packing: Packing, x: Floats) -> Floats:
    return rotate_as_packed(packing, False, x, scratch_like(x)) if packing.scheme.rotation else x


@contextlib.contextmanager
def _rotated_back_into(packing: Packing, out: Floats) -> Iterator[Floats]:
    """Yields where to write values in the scheme's basis, which `out` then gets in the first."""
    values = scratch_like(out) if packing.scheme.rotation else out
    yield values
    if packing.scheme.rotation:
        rotate_as_packed(packing, True, values, out)


def _check_quantized_out(
    out: QuantizedTensor | QuantizedBuffer,
    kind: type[QuantizedTensor | QuantizedBuffer],
    packing: Packing,
) -> None:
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
    def forward(
        context: torch.autograd.function.FunctionCtx,
        _: torch.Tensor,
        result: Callable[[], torch.Tensor],
        clamped: torch.Tensor | None,
    ) -> torch.Tensor:
        if clamped is not None:
            context.save_for_backward(clamped)
        return result()

    @staticmethod
    @whole_or_eager
    def backward(
        context: torch.autograd.function.BackwardCFunction, gradient: torch.Tensor
    ) -> tuple[torch.Tensor, None, None]:
        for clamped in context.saved_tensors:
            gradient = gradient.masked_fill(clamped, 0)
        return gradient, None, None
