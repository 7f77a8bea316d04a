"""Multiplies a float input by a packed weight on an adapter."""

import math

import torch

from .._formats import F32, Scheme
from .._quant import ceil_div, packing_of, recipe_of
from .._tensor import QuantizedTensor
from ._buffers import Buffer, QuantizedBuffer, device_for, on_cpu, place_quantized, row_major
from ._commands import ALIGNMENT, Window
from ._devices import AdapterLike
from ._functions import dequantize, fake_quantize
from ._geometry import SPAN
from ._operands import Operand, Result, as_tensor, delivered, placed, result_dtype
from ._passes import Job
from ._rotation import rotate

# A workgroup runs through the whole of K, and lavapipe stops an invocation after 65,535 turns of
# its loops.
MAX_DEPTH = 1 << 17
# This many rows of the input share one decoding of the weight.
ROWS = 8


def linear(
    input: Operand,
    weight: QuantizedTensor | QuantizedBuffer,
    bias: Operand | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    adapter: AdapterLike = None,
) -> Result:
    """Returns input @ weight.T + bias, summed in float32 on an adapter.

    The result is a tensor, an array or a Buffer, as `input` is. It records no gradient.

    Args:
        input: floats of the shape (..., K).
        weight: a quantized (N, K) matrix. Upload it once to use it many times.
        bias: floats of the shape (N,).
        out_dtype: the result's dtype. The default is the input's.
        adapter: as for `upload`. It defaults to the adapter that the operands are on.

    Example:
        >>> weight = fb.webgpu.upload(fb.quantize(torch.ones(2, 8), "int4"))
        >>> fb.webgpu.linear(torch.ones(1, 8), weight)
        tensor([[8., 8.]])
    """
    tensor = as_tensor(input, "linear: input")
    offsets = None if bias is None else as_tensor(bias, "linear: bias")
    _check(tensor, weight, offsets)
    dtype = result_dtype("linear", "out_dtype", out_dtype, input, tensor, None)
    device = device_for("linear", adapter, input, weight, bias)
    if isinstance(weight, QuantizedTensor):
        weight = place_quantized(device, row_major(on_cpu(weight, "linear: weight")))
    addend = None if offsets is None else placed(device, bias, offsets, (0,))
    if addend is not None and addend.dtype != torch.float32:
        widened = Buffer(device, addend.shape, torch.float32)
        fake_quantize(addend, "f32", overflow="special", out=widened)
        addend = widened

    shape = (*tensor.shape[:-1], weight.shape[0])
    if tensor.shape[-1] == 0:
        empty_sums = torch.zeros(shape, device="cpu") + (0 if addend is None else addend.download())
        y = Buffer(device, shape, dtype, empty_sums.to(dtype))
    else:
        y = Buffer(device, shape, dtype)
        if y.nbytes:
            _multiply(placed(device, input, tensor, tuple(range(tensor.dim()))), weight, addend, y)
    return y if isinstance(input, Buffer) else delivered(y.download(), input, None)


def _check(input: torch.Tensor, weight: object, bias: torch.Tensor | None) -> None:
    if not isinstance(weight, QuantizedTensor | QuantizedBuffer):
        raise TypeError(
            "linear: weight must be a QuantizedTensor or a QuantizedBuffer, not "
            + type(weight).__name__
        )
    if len(weight.shape) != 2 or input.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"linear: input has the shape {tuple(input.shape)} and weight {tuple(weight.shape)}, "
            "but they must be (..., K) and (N, K)"
        )
    if weight.shape[1] > MAX_DEPTH:
        raise ValueError(f"linear: K is {weight.shape[1]}, but can be at most {MAX_DEPTH}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"linear: bias has the shape {tuple(bias.shape)}, not ({weight.shape[0]},)"
        )
    if torch.is_grad_enabled() and (
        input.requires_grad or (bias is not None and bias.requires_grad)
    ):
        raise ValueError(
            "linear: fewbits.webgpu records no gradient, but a tensor requires one: call it under "
            "torch.no_grad(), or use fewbits.linear"
        )


def _multiply(x: Buffer, weight: QuantizedBuffer, bias: Buffer | None, y: Buffer) -> None:
    (columns, depth), rows = weight.shape, math.prod(x.shape[:-1])
    packing = weight._packing
    if packing.rotated_axis == 0:
        # Only a rotation along the summed axis can move to the input.
        decoded = dequantize(weight, torch.float32)
        assert isinstance(decoded, Buffer)
        packing, parts = packing_of(Scheme(F32), packing.shape, (0, 1)), {"codes": decoded._memory}
    else:
        packing, parts = packing.unrotated, weight._parts
        if weight.scheme.rotation:
            given, x = x._floats, Buffer(x._device, x.shape, torch.float32)
            rotate(weight.scheme, False, (rows, depth), 1, given, x._floats)
    job = Job(x._device, recipe_of(packing.scheme), packing, parts)
    job.variant = job.variant._replace(
        input_dtype=x.dtype,
        output_dtype=y.dtype,
        span=job.variant.span if depth % SPAN == 0 else 1,
        rows=1 if rows == 1 else ROWS,
        has_bias=bias is not None,
    )
    row_bytes = max(depth * x.dtype.itemsize, columns * y.dtype.itemsize)
    batch = max((job.device.binding_bytes - 2 * ALIGNMENT) // row_bytes, 1)
    for start in range(0, rows, batch):
        _multiply_rows(job, x, bias, y, range(start, min(start + batch, rows)))
    job.commands.submit()


def _multiply_rows(job: Job, x: Buffer, bias: Buffer | None, y: Buffer, rows: range) -> None:
    columns, depth = job.packing.shape

    def windows(first: int, end: int) -> dict[str, Window]:
        return {
            **job.element_windows(first * depth, end * depth),
            **({} if bias is None else {"bias": bias._floats.window(first, end)}),
            "input": x._floats.window(rows.start * depth, rows.stop * depth),
            "output": y._floats.window(rows.start * columns + first, rows[-1] * columns + end),
        }

    fields = {"first_row": rows.start, "rows": len(rows), "columns": columns, "depth": depth}
    bands = ceil_div(len(rows), job.variant.rows)
    job.commands.run(
        "linear", job.variant, range(columns), windows, job.parameters | fields, lambda n: n * bands
    )
