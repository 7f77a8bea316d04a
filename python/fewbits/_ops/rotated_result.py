"""Multiplies by a matrix that is rotated along the result's last axis, as in a backward pass.

The product of the stored values is the result in the rotated basis. Rotating that back is far less
work than decoding the matrix.
"""

import dataclasses

import torch

from .._quant import eager
from .._tensor import QuantizedTensor
from .call import Call, Results
from .kernel import Kernel
from .planning import Planned, Prepared, Visitor
from .product import Product
from .results import result_dtype
from .rewrites import unrotated


def has_rotated_result(product: Product, call: Call, device: torch.device | None) -> bool:
    """Says whether it is such a product on the CPU, with nothing to do after its sums."""
    b, summed = call.b, product.summed_axes(call)
    if not (summed and isinstance(b, QuantizedTensor) and b.scheme.rotation and b.dim() == 2):
        return False
    return (
        device == torch.device("cpu")
        and b._packing.rotated_axis != summed["b"] % 2
        and not (product.kinds or product.accumulator or product.quantizes or call.more_b)
        and product.expression(call) is None
        and all(x is None for x in (call.c, call.bias, call.out))
        and result_dtype(product, call.a) != torch.float64
    )


class PlannedRotatedResult:
    """Has the methods of `Planned`."""

    def __init__(self, product: Product, call: Call, device: torch.device | None) -> None:
        assert isinstance(call.b, QuantizedTensor)
        self.scheme, self.dtype = call.b.scheme, result_dtype(product, call.a)
        wide = product.configured(out_dtype=torch.float32)
        self.plan = Planned(wide, call._replace(b=unrotated(call.b)), device)
        self.implementation = self.plan.implementation

    def kernel(self) -> Kernel:
        kernel = self.plan.kernel()
        return dataclasses.replace(
            kernel, launches=(*kernel.launches, "the result is rotated back")
        )

    def rivals(self) -> list["PlannedRotatedResult"]:
        return [self]

    def visit(self, call: Call, visitor: Visitor) -> None:
        self.plan.visit(call._replace(b=unrotated(call.b)), visitor)

    def prepared(self) -> Prepared:
        run = self.plan.prepared()

        def run_and_rotate(call: Call) -> Results:
            sums = run(call._replace(b=unrotated(call.b)))
            assert isinstance(sums, torch.Tensor)
            return eager.rotated(sums, self.scheme, -1, self.dtype, is_inverse=True)

        return run_and_rotate
