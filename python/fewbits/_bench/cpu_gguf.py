"""Times one token by GGUF's weights, with int8 inputs, beside llama.cpp's matrix product.

Both sides quantize the token within the call. Without ggml's libraries, the peer is bfloat16.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from .._runtime.timing import Side
from .._tensor.quantize import quantize
from ..gemm._functional import linear
from .gemm import SHAPES, is_product
from .ggml import TYPES, Ggml
from .harness import Result, cold_clones, compare, geometric_mean, in_turn, require

DEVICES = ("cpu",)
_INPUT = "int8:32"


def run(device: str) -> Iterator[Result]:
    ggml = None
    with contextlib.suppress(OSError):
        ggml = Ggml()
    for scheme in TYPES:
        results = []
        for n, k in SHAPES:
            results.append(_row(torch.randn(1, k), torch.randn(n, k), scheme, ggml))
            yield results[-1]
        yield geometric_mean(f"{scheme} by {_INPUT}", results)


def _row(x: torch.Tensor, weight: torch.Tensor, scheme: str, ggml: Ggml | None) -> Result:
    packed, multiply = quantize(weight, scheme), functools.partial(linear, x, in_scheme=_INPUT)
    clones = cold_clones(packed)
    ours = Side("fewbits", in_turn(multiply, clones))
    if ggml:
        peers = list(_llama_sides(ggml, x, weight, scheme, len(clones)))
    else:
        halves = cold_clones(weight.bfloat16())
        peers = [Side("bfloat16", in_turn(functools.partial(F.linear, x.bfloat16()), halves))]
    return compare(
        f"{scheme}, 1 x {len(weight)} x {x.shape[1]}",
        ours,
        peers,
        device="cpu",
        check=lambda: is_product(multiply(packed), quantize(x, _INPUT), packed, 2.0**-12),
    )


def _llama_sides(
    ggml: Ggml, x: torch.Tensor, weight: torch.Tensor, scheme: str, count: int
) -> Iterator[Side]:
    ggml.free_products()
    data, exact = ggml.quantized(weight, scheme), F.linear(x, weight)
    for name, layout in ggml.layouts():
        products = [ggml.product(x, data, scheme, len(weight), layout) for _ in range(count)]
        # Four bits lose about a tenth.
        require(bool((products[0][1] - exact).norm() < 0.15 * exact.norm()), f"llama.cpp's {name}")
        yield Side(f"llama.cpp, {name}", in_turn(lambda product: product[0](), products))
