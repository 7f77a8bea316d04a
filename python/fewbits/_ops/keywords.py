"""Reads the keywords that `linear`, `matmul` and the convolutions share."""

import torch

from .._quant.given import NumbersLike
from .._runtime.arguments import DTypeLike
from .accumulator import Accumulator, as_text, seed_of
from .call import Call
from .product import Product, Request
from .sum_type import names_float32


def request_of(
    product: Product,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    residual: torch.Tensor | None = None,
    in_scale: NumbersLike = None,
    in_zero_point: NumbersLike = None,
    in_global_scale: NumbersLike = None,
    out_scale: NumbersLike = None,
    out_zero_point: NumbersLike = None,
    out_global_scale: NumbersLike = None,
    accumulator: Accumulator | DTypeLike | None = None,
    **fields: object,
) -> Request:
    """`fields` are the keywords that are fields of the product too."""
    seed = None
    if accumulator is not None and not names_float32(accumulator):
        fields["accumulator"] = as_text(accumulator, product.function)
        seed = seed_of(accumulator, input)
    call = Call(
        input,
        weight,
        residual,
        bias,
        seed=seed,
        in_scale=in_scale,
        in_zero_point=in_zero_point,
        in_global_scale=in_global_scale,
        out_scale=out_scale,
        out_zero_point=out_zero_point,
        out_global_scale=out_global_scale,
    )
    return Request(product, call, fields)
