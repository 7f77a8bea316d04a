"""torch's grouped product on stacked quantized weights, which is how experts run."""

from typing import Any

import torch

from .._runtime.dispatch import define
from .._tensor import QuantizedTensor
from ._calls import multiply
from ._operator import _schema_of, parts_of, recipe_for, whole


def grouped_product(
    rows: torch.Tensor,
    weights: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    if isinstance(rows, QuantizedTensor) or (rows.dim(), weights.dim()) != (2, 3):
        raise NotImplementedError(
            "grouped_mm takes plain rows (M, K) and quantized weights (groups, K, N): call "
            ".dequantize() for anything else"
        )
    if offs is None or bias is not None:
        raise ValueError("grouped_mm: quantized weights need offs, and take no bias")
    return _grouped(rows, offs.contiguous(), out_dtype or rows.dtype, *parts_of(weights))


def _real(rows: torch.Tensor, offsets: torch.Tensor, dtype: torch.dtype, *parts: Any) -> Any:
    recipe = recipe_for("matmul", None, dtype, False, False)
    return multiply(recipe, rows, whole(parts), None, None, offsets)


def _fake(rows: torch.Tensor, offsets: torch.Tensor, dtype: torch.dtype, *parts: Any) -> Any:
    *_, shape, _ = parts
    return rows.new_empty((rows.shape[0], shape[-1]), dtype=dtype)


_grouped = define(
    f"_grouped(Tensor rows, Tensor offsets, ScalarType dtype, {_schema_of('b', 'Tensor')})"
    " -> Tensor",
    _real,
    _fake,
)
