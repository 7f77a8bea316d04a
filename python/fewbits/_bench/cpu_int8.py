"""Times int8 `linear` on the CPU, beside torch's two int8 paths."""

from collections.abc import Iterator

import torch

from .._runtime.timing import Side
from .._tensor.from_codes import from_codes
from ..gemm._functional import linear
from .harness import Result, cold_copies, compare, geometric_mean

DEVICES = ("cpu",)
SHAPES = ((4096, 4096), (1536, 576))
ROWS = (1, 16, 128, 1024)


def run(device: str) -> Iterator[Result]:
    weights = [_Weights(n, k) for n, k in SHAPES]
    for m in ROWS:
        results = []
        for each in weights:
            results.append(_row(m, each))
            yield results[-1]
        yield geometric_mean(f"int8, M = {m}", results)


def _random_codes(*shape: int) -> torch.Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


class _Weights:
    """Equal copies of one weight, in the form that each side takes."""

    def __init__(self, n: int, k: int) -> None:
        first = _random_codes(n, k)
        self.codes = [first.clone() for _ in range(cold_copies(n * k))]
        self.scale, self.bias = torch.rand(n) + 0.5, torch.randn(n)
        self.ours = [from_codes(each, "int8:row", scale=self.scale) for each in self.codes]
        self.transposed = [each.t() for each in self.codes]

    def for_onednn(self, m: int, copies: int) -> list[torch.Tensor]:
        size = [m, self.codes[0].shape[1]]
        return [torch.ops.onednn.qlinear_prepack(each, size) for each in self.codes[:copies]]


def _row(m: int, weights: _Weights) -> Result:
    n, k = weights.codes[0].shape
    codes, scale = _random_codes(m, k), torch.rand(m, 1) + 0.5
    x = from_codes(codes, "int8:row", scale=scale)
    # With many rows the multiplies hide where the weights came from.
    copies = len(weights.codes) if m < 1024 else len(weights.codes) // 8 + 1

    def ours(i: int) -> torch.Tensor:
        return linear(x, weights.ours[i], weights.bias)

    def check() -> bool:
        sums = (codes.double() @ weights.transposed[0].double()).float()
        return torch.equal(ours(0), sums * (scale * weights.scale) + weights.bias)

    peers = [Side("torch._int_mm", lambda i: torch._int_mm(codes, weights.transposed[i]))]
    if torch.backends.mkldnn.is_available():
        packed, unsigned = weights.for_onednn(m, copies), codes.view(torch.uint8)
        terms = (weights.scale, torch.zeros(n, dtype=torch.int64), weights.bias)
        qlinear, to_float = torch.ops.onednn.qlinear_pointwise, (1.0, 0, torch.float32)

        def onednn(i: int) -> torch.Tensor:
            return qlinear(unsigned, 0.1, 0, packed[i], *terms, *to_float, "none", [], "")

        peers.append(Side("oneDNN qlinear", onednn))
    work, side = f"int8, {m} x {n} x {k}", Side("fewbits", ours)
    return compare(work, side, peers, device="cpu", check=check, copies=copies)
