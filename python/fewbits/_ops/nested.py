"""Products of nested tensors, such as those that torch's TransformerEncoder makes from a mask."""

from typing import Any

import torch

from .call import Call
from .derivatives import Multiply
from .product import Product


def on_rows(multiply: Multiply, product: Product, call: Call) -> torch.Tensor:
    """Multiplies the rows of all of A's parts at once, and gives the result A's structure."""
    a: Any = call.a  # Torch's stubs lack the methods of a nested tensor.
    has_extras = any(x is not None for x in (call.c, call.offsets, call.out, product.out_scheme))
    has_extras |= bool(call.more_b or call.inputs or product.returns_tuple)
    if product.kinds or has_extras or a.dim() < 3 or getattr(call.b, "ndim", 0) != 2:
        raise TypeError(
            f"{product.function}: {product.name_of('a')} is nested, which only linear and matmul "
            "take, with one matrix, one result and no residual, inputs or out_scheme; "
            "pad it with .to_padded_tensor()"
        )
    if a.layout == torch.jagged:
        # The rows in its holes are no part of it, and must not reach a scale or a gradient.
        a = a if a.lengths() is None else a.contiguous()
        values = multiply(product, call._replace(a=a.values()))
        return torch.nested.nested_tensor_from_jagged(values, a.offsets(), jagged_dim=a._ragged_idx)
    parts = a.unbind()
    rows = multiply(product, call._replace(a=torch.cat([part.flatten(0, -2) for part in parts])))
    results = rows.split([part.shape[:-1].numel() for part in parts])
    pairs = zip(results, parts, strict=True)
    return torch.nested.as_nested_tensor([y.unflatten(0, x.shape[:-1]) for y, x in pairs])
