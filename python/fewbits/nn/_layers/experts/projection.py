"""Describes one of the experts' two grouped products to the front end."""

import functools
from typing import NamedTuple

import torch

from ...._expressions import traced
from ...._ops import Call, Constraints, Planned, Product, Request, planned
from ...._quant import Numbers, Packing
from ...._tensor import QuantizedTensor
from ....gemm._matmul import LINEAR
from .. import kinds
from ..inputs import InputQuantizer
from . import halves
from .gates import Columns, Gate

_HOPPER = Constraints(arch=90)
_Scales = tuple[Numbers, Numbers, Numbers]


class Projection(NamedTuple):
    weight: torch.Tensor  # It is packed, or has the floats that the product reads.
    bias: torch.Tensor | None
    is_transposed: bool
    quantizer: InputQuantizer | None  # The product's own call quantizes plain rows with this.

    def whole(
        self,
        rows: torch.Tensor,
        offsets: torch.Tensor,
        epilogue: str | None = None,
        inputs: tuple[torch.Tensor, ...] = (),
    ) -> Request:
        """Returns the product with all of the weight."""
        product, rows, scales = self._input(rows)
        fields: dict[str, object] = {"b_is_weight": False} if self.is_transposed else {}
        if epilogue is not None:
            fields["epilogue"] = epilogue
        call = Call(rows, self.weight, None, self.bias, offsets, None, *scales, inputs=inputs)
        return product, call, fields

    def weighted(self, rows: torch.Tensor, offsets: torch.Tensor, factors: torch.Tensor) -> Request:
        """Returns the product in which a column of factors scales the result's rows."""
        return self.whole(rows, offsets, _weighting(), (factors,))

    def paired(self, rows: torch.Tensor, offsets: torch.Tensor, gate: str) -> Request:
        """Returns the gate of the products with both halves. `can_pair` must hold."""
        assert isinstance(self.weight, QuantizedTensor)
        weights = halves.of_weight(self.weight, self.is_transposed)
        assert weights is not None
        first, second = (None, None) if self.bias is None else halves.of_bias(self.bias)
        product, rows, scales = self._input(rows)
        gates, ups = weights
        call = Call(
            rows, gates, None, first, offsets, None, *scales, more_b=(ups,), more_biases=(second,)
        )
        return product, call, {"epilogue": gate}

    def can_pair(self, x: torch.Tensor, gate: Gate) -> bool:
        """Says whether the halves are views, and share a launch on a GPU for rows like x's."""
        weight = self.weight
        if gate.columns is not Columns.HALVES or type(weight) is not QuantizedTensor:
            return False
        if halves.of_weight(weight, self.is_transposed) is None:
            return False
        product = LINEAR if self.quantizer is None else self.quantizer.product_for(x, None)
        bias = None if self.bias is None else self.bias.dtype
        return _share_a_launch(
            weight._packing, self.is_transposed, bias, product, x.dtype, gate.text
        )

    def _input(self, rows: torch.Tensor) -> tuple[Product, torch.Tensor, _Scales]:
        quantizer = self.quantizer
        if quantizer is None or type(rows) is QuantizedTensor:
            return LINEAR, rows, (None, None, None)
        if quantizer.meter is not None:
            return LINEAR, quantizer.codes(rows, None), (None, None, None)
        scale, zero_point, global_scale = quantizer.scales_for(rows)
        return quantizer.product_for(rows, None), rows, (scale, zero_point, global_scale)


@functools.cache
def _weighting() -> str:
    return traced(lambda y, factor: y * factor, 2)


@functools.lru_cache(maxsize=256)
def _share_a_launch(
    packing: Packing,
    is_transposed: bool,
    bias_dtype: torch.dtype | None,
    product: Product,
    dtype: torch.dtype,
    gate: str,
) -> bool:
    """Plans the pair once. Two launches would be slower than one product and a pass."""
    count, outputs, inputs = (packing.shape[i] for i in ((0, 2, 1) if is_transposed else (0, 1, 2)))
    empty = functools.partial(torch.empty, device="meta")
    bias = None if bias_dtype is None else empty(count, outputs, dtype=bias_dtype)
    outline = Projection(kinds.empty(packing, dtype, "meta"), bias, is_transposed, None)
    rows, offsets = empty(count, inputs, dtype=dtype), empty(2 * count - 1, dtype=torch.int32)
    _, call, fields = outline.paired(rows, offsets, gate)
    request = product, call, {**fields, "choices": _HOPPER}
    return isinstance(planned(request, has_stand_ins=True)[0], Planned)
