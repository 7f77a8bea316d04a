"""Times fused products at the sizes of Llama-3-8B's layers, beside the same products bare."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from .._expressions import Expression
from .._runtime.timing import Side
from .._tensor.quantize import quantize
from ..gemm import Gemm
from ..gemm._functional import linear
from .harness import Result, cold_copies, compare
from .launch import host_time, start_up

DEVICES = ("cpu", "cuda")
_HIDDEN, _INNER, _HEADS = 4096, 14336, (4096, 1024, 1024)
_BF16 = torch.bfloat16


def run(device: str) -> Iterator[Result]:
    m, scheme = (4096, "e4m3:row") if device == "cuda" else (512, "int8:row")
    shapes = [(_INNER, _HIDDEN), (_HIDDEN, _HIDDEN), (_HIDDEN, _INNER)]
    capped = Expression(lambda y, column: 30 * torch.tanh(y / 30) * column)
    gelu = Expression(lambda y, residual: F.gelu(y) + residual)
    for n, k in shapes if device == "cuda" else shapes[:1]:
        x, w = _operands(scheme, device, m, n, k)
        yield _row("30 tanh(y / 30) column", x, [w], capped, [_random(device, n)])
        yield _row("GELU and a residual", x, [w], gelu, [_random(device, m, n)])
    swiglu = Expression(lambda gate, up: F.silu(gate) * up)
    (x, gate), (_, up) = (_operands(scheme, device, m, *shapes[0]) for _ in range(2))
    yield _row("SwiGLU to e4m3:128", x, [gate, up], swiglu, [], "e4m3:128")
    yield _heads(device)
    yield from _host(device, scheme, gelu)


def _random(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=_BF16, device=device)


def _operands(scheme: str, device: str, m: int, n: int, k: int) -> list[torch.Tensor]:
    return [quantize(x, scheme) for x in (_random(device, m, k), _random(device, n, k) / k**0.5)]


def _row(
    name: str,
    x: torch.Tensor,
    weights: list[torch.Tensor],
    epilogue: Expression,
    inputs: list[torch.Tensor],
    out_scheme: str | None = None,
) -> Result:
    copies = cold_copies(x.numel() + sum(w.numel() for w in weights)) if x.is_cuda else 1
    sets = [copy.deepcopy((x, weights, inputs)) for _ in range(copies)]

    def fused(index: int) -> torch.Tensor:
        x, weights, inputs = sets[index]
        return linear(x, weights, epilogue=epilogue, inputs=inputs, out_scheme=out_scheme)

    def bare(index: int) -> list[torch.Tensor]:
        x, weights, _ = sets[index]
        return [linear(x, w) for w in weights]

    def check() -> bool:
        products = [linear(x, w, out_dtype=torch.float32) for w in weights]
        expected, found = epilogue(*products, *inputs), fused(0).dequantize()
        return bool((found - expected).norm() < (0.04 if out_scheme else 0.004) * expected.norm())

    work = f"{name}, {len(x)} x {len(weights[0])} x {x.shape[1]}"
    peers = [Side("bare", bare)]
    return compare(work, Side("", fused), peers, device=x.device.type, check=check, copies=copies)


def _heads(device: str) -> Result:
    x, whole = _random(device, 1, _HIDDEN), _random(device, sum(_HEADS), _HIDDEN)
    copies = cold_copies(whole.numel() // 2)
    joined = [quantize(whole, "int4:128") for _ in range(copies)]
    apart = [tuple(quantize(w, "int4:128") for w in whole.split(_HEADS)) for _ in range(copies)]

    def check() -> bool:
        expected = linear(x, joined[0]).float()
        return bool((torch.cat(linear(x, apart[0]), 1) - expected).norm() < 0.004 * expected.norm())

    return compare(
        "q, k and v as a tuple, int4:128, M = 1",
        Side("", lambda index: linear(x, apart[index])),
        [Side("joined", lambda index: linear(x, joined[index]))],
        device=device,
        check=check,
        copies=copies,
    )


def _host(device: str, scheme: str, gelu: Expression) -> Iterator[Result]:
    # The epilogue changes the product so little that the two calls can check each other.
    (x, w), residual = _operands(scheme, device, 16, 256, 256), _random(device, 16, 256) / 100
    add = Expression(lambda y, residual: y + residual)
    for name, epilogue in (("an Expression", add), ("a bare function", lambda y, r: y + r)):
        yield host_time(
            name,
            lambda epilogue=epilogue: linear(x, w, epilogue=epilogue, inputs=(residual,)),  # type: ignore[misc]
            lambda: linear(x, w),
            "bare",
        )
    if device == "cuda":
        (x, w), residual = _operands(scheme, device, 4096, 4096, 4096), _random(device, 4096, 4096)
        kernel = Gemm(scheme, scheme, _BF16, epilogue=gelu).kernel(x, w.t(), inputs=(residual,))
        yield from start_up("GELU and a residual", str(kernel.source))
