"""Sends torch's products to our kernels when an operand is a QuantizedTensor."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from .._ops import Call, multiply
from .._tensor import FUNCTIONS, OPERATORS
from ..conv._functional import conv1d, conv2d, conv3d
from ..conv._transposed import conv_transpose1d, conv_transpose2d, conv_transpose3d
from ..gemm._matmul import LINEAR, MATMUL
from .operations import handles

aten = torch.ops.aten

FUNCTIONS.update({F.conv1d: conv1d, F.conv2d: conv2d, F.conv3d: conv3d})
_TRANSPOSED = {
    F.conv_transpose1d: conv_transpose1d,
    F.conv_transpose2d: conv_transpose2d,
    F.conv_transpose3d: conv_transpose3d,
}
FUNCTIONS.update(_TRANSPOSED)


@handles(FUNCTIONS, F.linear)
def _linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return multiply(LINEAR, Call(input, weight, None, bias))


@handles(FUNCTIONS, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
@handles(OPERATORS, aten.mm.default, aten.bmm.default, aten.mv.default)
def _matmul(
    input: torch.Tensor, other: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    product = multiply(MATMUL, Call(input, other))
    return product if out is None else out.copy_(product)


@handles(OPERATORS, aten.convolution.default)
def _convolution(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> torch.Tensor:
    if transposed:
        function = [*_TRANSPOSED.values()][weight.dim() - 3]
        return function(input, weight, bias, stride, padding, output_padding, groups, dilation)
    convolve = (conv1d, conv2d, conv3d)[weight.dim() - 3]
    return convolve(input, weight, bias, stride, padding, dilation, groups)


@handles(OPERATORS, aten.addmm.default)
def _addmm(
    c: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    return multiply(MATMUL, Call(a, b, c if beta else None, alpha=alpha, beta=beta))


@handles(FUNCTIONS, torch.addmm)
def _addmm_in_one_step(
    input: torch.Tensor, mat1: torch.Tensor, mat2: torch.Tensor, **options: object
) -> torch.Tensor:
    """Serves transformers' Conv1D without the way through torch's dispatcher."""
    if options or mat1.dim() != 2 or mat2.dim() != 2:
        with torch._C.DisableTorchFunctionSubclass():
            return torch.addmm(input, mat1, mat2, **options)  # type: ignore[call-overload]
    return _addmm(input, mat1, mat2)


@handles(FUNCTIONS, F.multi_head_attention_forward)
def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *arguments: object,
    **options: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Makes the inputs dense, since torch would otherwise expand the weights over the batch."""
    dense_query = query.contiguous()
    dense_key = dense_query if key is query else key.contiguous()
    dense_value = dense_key if value is key else value.contiguous()
    with torch._C.DisableTorchFunctionSubclass():
        return F.multi_head_attention_forward(
            dense_query,
            dense_key,
            dense_value,
            *arguments,  # type: ignore[arg-type]
            **options,  # type: ignore[arg-type]
        )


_GROUPED = MATMUL.configured(function="grouped_mm")


@handles(OPERATORS, aten._grouped_mm.default)
def grouped_mm(
    rows: torch.Tensor,
    weights: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Offsets divide the operand that is one matrix, or else the K of two."""
    if bias is not None:
        raise ValueError("grouped_mm: a product with a quantized operand takes no bias")
    if (offs is None) != (rows.dim() == weights.dim() == 3):
        raise ValueError("grouped_mm: offs must be given unless both operands have 3 axes")
    if (rows.dim(), weights.dim()) == (3, 2):
        return grouped_mm(weights.mT, rows.mT, offs, None, out_dtype or rows.dtype).mT
    return multiply(
        _GROUPED, Call(rows, weights, offsets=offs), {"out_dtype": out_dtype or rows.dtype}
    )
