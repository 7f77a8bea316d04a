"""Times the CPU's least favoured formats and layouts, beside torch's float32."""

import functools
import itertools
from collections.abc import Iterator

import torch

from .._runtime.timing import Side, time_sides
from .._tensor.quantize import quantize
from ..gemm._functional import matmul
from .gemm import is_product
from .harness import Result, against, cold_clones, in_turn, require

DEVICES = ("cpu",)
SIDE = 2048
EVERY_M = (1, 16, 256)
_WEIGHTS = (
    *("int8:row", "hif8:row", "mxfp6", "nvfp4", "int4:20", "int3:32", "int2:32", "int4:128:had128"),
    *("q4_k", "q6_k", "hif4", "mx6", "int12:row", "e5m6"),
)
# Each pair has the scheme of the input, or None for float32, and that of the weight.
PAIRS = (
    *((None, each) for each in _WEIGHTS),
    *((each, each) for each in ("int8:tensor", "int8:8", "mxfp4", "int12:tensor", "int16:tensor")),
)


def run(device: str) -> Iterator[Result]:
    weight = torch.randn(SIDE, SIDE)
    floats = cold_clones(weight)
    for input_scheme, scheme in PAIRS:
        packed = cold_clones(quantize(weight, scheme))
        for is_backward, m in itertools.product((False, True), EVERY_M):
            x = torch.randn(m, SIDE)
            a = quantize(x, input_scheme) if input_scheme else x
            ours, theirs = ([w if is_backward else w.t() for w in ws] for ws in (packed, floats))
            work = f"{input_scheme or 'float32'} by {scheme}, {'g @ w, ' * is_backward}M = {m}"
            require(is_product(matmul(a, ours[0]), a, ours[0].t(), 2.0**-12), work)
            sides = [
                Side("fewbits", in_turn(functools.partial(matmul, a), ours)),
                Side("float32", in_turn(x.matmul, theirs)),
            ]
            seconds, peer_seconds = time_sides(sides, device)
            yield against(work, seconds, "float32", peer_seconds)
