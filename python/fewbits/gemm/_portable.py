"""Products on a device that has no kernels, such as an AMD GPU: torch's operators multiply the
decoded values. A call that they cannot express is copied to the CPU's kernels instead."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._native import layout
from .._ops.activations import ACTIVATIONS
from .._ops.kernel import Kernel
from .._ops.problem import (
    A_BUFFER,
    B_BUFFER,
    BIAS_BUFFER,
    C_BUFFER,
    D_BUFFER,
    OFFSETS_BUFFER,
    Problem,
    Storage,
    Sum,
)
from .._quant.packing import Buffers, Packing
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from ._gpu.running import Runner
from ._offsets import checked_ends

if TYPE_CHECKING:
    from ._calls import Arguments, Recipe

Tensor = torch.Tensor
# It takes the decoded A and B and the bias, and alpha. It returns alpha A B + bias.
Product = Callable[[Tensor, Tensor, Tensor | None, float], Tensor]

KERNEL = Kernel(
    "portable",
    (
        "fewbits has no kernels for this device, so torch's operators multiply the decoded values",
        "a call that they cannot express, such as one with an accumulator, is copied to the CPU",
    ),
    place="in torch's operators",
)
_FLOATS = (Storage.Float32, Storage.Float16, Storage.Bfloat16, Storage.Float64)


def has_kernels(device: torch.device) -> bool:
    # To torch, an AMD GPU is a "cuda" device too.
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


def applies(
    recipe: "Recipe", problem: Problem, device: torch.device, arguments: "Arguments"
) -> bool:
    """Whether the device has no kernels, and torch's operators can express the call."""
    d = problem.d.values.element
    is_quantized = isinstance(arguments.out, QuantizedTensor)
    return (
        not has_kernels(device)
        and all(x is None or isinstance(x, Tensor) for x in arguments)
        and recipe.result.order in (layout.RowMajor, layout.ColumnMajor)
        and (not problem.grouped if is_quantized else d.storage in _FLOATS and not d.is_complex)
        and all(x.values.element.storage is not Storage.Tfloat32 for x in (problem.a, problem.b))
        and not (problem.accumulator or recipe.constraints.batch_invariant or problem.k == 0)
    )


def runner(
    recipe: "Recipe", problem: Problem, arguments: "Arguments", product: Product | None = None
) -> Runner:
    """`product` replaces the matrix product, for a convolution."""
    a_packing, b_packing, c_packing, _, _, d_packing = (
        getattr(x, "_packing", None) for x in arguments
    )
    # float64 stands in for the kernels' exact sums of integers.
    real = torch.float32 if problem.sum is Sum.Float32 else torch.float64

    def decoded(packing: Packing | None, buffers: Sequence[Any]) -> Tensor:
        if packing is None:
            return buffers[0].to(real)
        return QuantizedTensor(packing, Buffers(*buffers[:3]), real).dequantize()

    def run(buffers: tuple[Any, ...], alpha: complex, beta: complex) -> None:
        d, bias = buffers[D_BUFFER], buffers[BIAS_BUFFER]
        with torch.no_grad(), torch.autocast(d.device.type, enabled=False):
            a, b = decoded(a_packing, buffers[A_BUFFER:]), decoded(b_packing, buffers[B_BUFFER:])
            bias = None if bias is None else bias.to(real)
            rows: Any = ...
            if product is not None:
                y = product(a, b, bias, alpha.real)
            elif problem.grouped:
                ends = checked_ends(buffers[OFFSETS_BUFFER], len(a), recipe.names.function)
                y, rows = _grouped_product(a, b, bias, alpha.real, ends), slice(ends[-1])
            else:
                b = b.mT if recipe.b_is_weight and b.dim() > 1 else b
                y = _matrix_product(a, b, bias, alpha.real)
            if buffers[C_BUFFER] is not None:
                c = decoded(c_packing, buffers[C_BUFFER:])
                y = y + beta.real * (c.broadcast_to(d.shape)[rows] if problem.grouped else c)
            if recipe.activation:
                y = ACTIVATIONS[recipe.activation.name](y)
            if d_packing is None:
                d[rows] = y
            else:
                _encode(y, d_packing, Buffers(*buffers[D_BUFFER:BIAS_BUFFER]))

    return run


def _matrix_product(a: Tensor, b: Tensor, bias: Tensor | None, alpha: float) -> Tensor:
    y = alpha * (a @ b)
    if bias is None:
        return y
    # The bias has a row for each matrix, and a vector operand leaves the result without its axis.
    bias = torch.atleast_1d(bias)
    bias = bias.unsqueeze(-2) if a.dim() > 1 else bias
    return y + (bias if b.dim() > 1 else bias.squeeze(-1))


def _grouped_product(
    a: Tensor, b: Tensor, bias: Tensor | None, alpha: float, ends: list[int]
) -> Tensor:
    """Returns the rows up to the last group's end."""
    biases = [None] * len(b) if bias is None else bias.broadcast_to(len(b), b.shape[-1])
    return torch.cat(
        [
            _matrix_product(a[first:end], b[group], biases[group], alpha)
            for group, (first, end) in enumerate(itertools.pairwise([0, *ends]))
        ]
    )


def _encode(y: Tensor, packing: Packing, buffers: Buffers) -> None:
    """Writes the codes under the scales that the buffers hold."""
    out = QuantizedTensor(packing, buffers, torch.float32)
    kept = {name: getattr(out, name) for name in ("scale", "zero_point", "global_scale")}
    quantize(y.float(), packing.scheme, **kept, out=out)
