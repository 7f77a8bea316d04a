"""Times the drop-in functions on float32, beside a copy on the GPU and `clone` on the CPU."""

from collections.abc import Callable, Iterator

import torch

from .._runtime.timing import Side
from ..compat import quant_cuda, quant_cy
from .harness import Result, compare, copy_sides

DEVICES = ("cpu", "cuda")

# Each has its arguments, the bytes that must move for an element, and its step on data under 4.
_FUNCTIONS = (
    ("fixed_point_quantize_{}", (8, 4, True, False), 8, 2.0**-4),
    ("fixed_point_quantize_{}_mask", (8, 4, False), 9, 2.0**-4),
    ("float_quantize_{}", (2, 5), 8, 2.0**-1),
    ("block_quantize_{}", (8, -1), 12, 2.0**-5),
    ("block_quantize_{}", (8, 0), 8, 2.0**-5),
    ("block_quantize_sim_{}", (8,), 12, 2.0**-5),
)


def run(device: str) -> Iterator[Result]:
    side = 8192 if device == "cuda" else 4096
    x = torch.rand(side, side, device=device) * 7.8 - 3.9
    for name, arguments, moved, step in _FUNCTIONS:
        for rounding in ("nearest", "stochastic"):
            function = getattr(quant_cuda, name.format(rounding))
            error = step if rounding == "stochastic" else step / 2
            yield _row(x, function, arguments, moved, error)
    yield _row(x, quant_cy.quant_dequant_float, (quant_cy.QType("hif8"),), 8, 2.0**-3)


def _row(
    x: torch.Tensor,
    function: Callable[..., torch.Tensor | tuple[torch.Tensor, torch.Tensor]],
    arguments: tuple[int | quant_cy.QType, ...],
    moved: int,
    error: float,
) -> Result:
    def check() -> bool:
        """Checks that the error just reaches its bound, and that rounding again changes nothing."""
        y = rounded(x)
        return bool(0.99 * error < (y - x).abs().max() <= error) and torch.equal(rounded(y), y)

    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        result = function(tensor, *arguments)
        return result[0] if isinstance(result, tuple) else result

    work = function.__name__ + (
        f", dim={arguments[1]}" if len(arguments) == 2 and "block" in function.__name__ else ""
    )
    peers = copy_sides([x], [x.clone()], 8) if x.is_cuda else [Side("clone", lambda _: x.clone())]
    ours = Side("fewbits", lambda _: rounded(x), moved if x.is_cuda else 1)
    return compare(work, ours, peers, device=x.device.type, check=check)
