"""The keywords of linear and matmul that take several steps: a wide bias, a quantized result."""

from collections.abc import Sequence
from typing import Any

import torch

from .._formats.grammar import scheme as parse
from .._ops.accumulator import as_text
from .._ops.kernel import Kernel
from .._ops.results import quantized_result
from .._ops.sum_type import names_float32
from .._quant.packing import Buffers, Packing
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from . import _gradients  # noqa: F401 (it registers itself)
from ._calls import Arguments, analyse, kernel_for
from ._operator import (
    Options,
    plain_values,
    product,
    recipe_for,
    result_dtype,
    shape_of_product,
)


def run(
    function: str,
    a: Any,
    b: Any,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    out_dtype: torch.dtype | None = None,
    out_scheme: object = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    accumulator: str | None = None,
    seed: torch.Tensor | None = None,
) -> Any:
    if bias is not None and _needs_sorting(bias):
        bias, residual = _sort_addends(bias, residual)
    options = (function, activation, out_dtype, fast_accum, batch_invariant, accumulator)
    if out_scheme is None and out_scale is None and out_zero_point is None:
        return product(options, a, b, bias, residual, None, seed)
    dtype = result_dtype(options, a, b)
    target = _quantized_target(function, a, b, out_scheme, out_scale, out_zero_point)
    if target is not None:
        codes = product(options, a, b, bias, residual, target, seed)
        return QuantizedTensor(target[0], target[1]._replace(codes=codes), dtype)
    wide = product(_widened(options), a, b, bias, residual, None, seed)
    result = quantize(wide, out_scheme, scale=out_scale, zero_point=out_zero_point)
    return QuantizedTensor(result._packing, result._buffers, dtype)


def kernel(
    function: str,
    a: Any,
    b: Any,
    bias: Any,
    *,
    activation: str | None = None,
    residual: Any = None,
    out_dtype: torch.dtype | None = None,
    out_scheme: object = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    accumulator: object = None,
) -> Kernel:
    if _needs_sorting(bias):
        bias, residual = _sort_addends(bias, residual)
    accumulator = None if names_float32(accumulator) else accumulator
    sums = fast_accum, batch_invariant, as_text(accumulator, function)
    options, out = (function, activation, out_dtype, *sums), None
    if out_scheme is not None or out_scale is not None or out_zero_point is not None:
        dtype = result_dtype(options, a, b)
        target = _quantized_target(function, a, b, out_scheme, out_scale, out_zero_point)
        options, out = _widened(options), target and QuantizedTensor(*target, dtype)
    recipe = recipe_for(*options)
    device, _, problem = analyse(recipe, Arguments(a, b, residual, bias, None, out))
    return kernel_for(recipe, problem, device)


def _needs_sorting(bias: Any) -> bool:
    return type(bias) is QuantizedTensor or getattr(bias, "ndim", 1) > 1


def _sort_addends(bias: torch.Tensor, residual: Any) -> tuple[Any, Any]:
    """A kernel's bias is one plain row. A bias with more rows joins the residual."""
    bias = plain_values(bias)
    if all(size == 1 for size in bias.shape[:-1]):
        return bias.flatten(), residual
    if residual is None:
        return None, bias
    return None, bias + plain_values(residual).to(torch.promote_types(bias.dtype, torch.float32))


def _widened(options: Sequence[Any]) -> Options:
    return Options(*options)._replace(dtype=torch.float32)


def _quantized_target(
    function: str, a: Any, b: Any, scheme: object, scale: Any, zero_point: Any
) -> tuple[Packing, Buffers] | None:
    if scheme is None:
        raise ValueError(f"{function}: out_scale and out_zero_point need an out_scheme")
    shape = shape_of_product(function, a.shape, b.shape)
    return quantized_result(function, parse(scheme), scale, zero_point, shape, a.device)
