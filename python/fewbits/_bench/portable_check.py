"""Checks a quantization kernel against the portable path, which shares no code with it."""

import torch

from .._formats import scheme
from .._quant import Given, eager, recipe_of

# The portable path is slow, so it sees this many elements at each end.
SAMPLE = 1 << 21


def matches_portable(
    y: torch.Tensor,
    x: torch.Tensor,
    name: str,
    rounding: str | None = None,
    seed: int = 0,
    global_scale: float | None = None,
) -> bool:
    """Returns whether `y` is `x` fake-quantized, at both ends of the first axis."""
    recipe = recipe_of(scheme(name), rounding, is_portable=True)
    rows = min(len(x), SAMPLE // x[0].numel())
    for start in (0, len(x) - rows):
        given = Given(global_scale=global_scale, seed=seed, offset=start * x[0].numel())
        expected, _ = eager.fake_quantize(x[start : start + rows], recipe, given, y.dtype)
        if not torch.equal(y[start : start + rows], expected):
            return False
    return True
