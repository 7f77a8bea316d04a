"""Times an optimizer's step with 8-bit state, beside torch's fused step with plain state."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from .._tensor import dequantized
from ..optim import Quantized
from .harness import Result, compare, step_side
from .models.llama import LLAMA_3_8B, SMOLLM2_135M, Block, Shape

Tensor = torch.Tensor
Make = Callable[..., torch.optim.Optimizer]

DEVICES = ("cpu", "cuda")
_OPTIMIZERS: dict[str, Make] = {
    "AdamW": functools.partial(torch.optim.AdamW, lr=1e-3),
    "SGD": functools.partial(torch.optim.SGD, lr=1.0, momentum=0.9),
}
# A stored value is within this share of its block's largest. That is a step of e4m3's top binade.
_WIDEST_STEP = 2.0**-3


def run(device: str, shape: Shape | None = None, small_count: int = 1000) -> Iterator[Result]:
    shape = shape or (SMOLLM2_135M if device == "cpu" else LLAMA_3_8B._replace(blocks=4))
    with torch.device("meta"):
        blocks = [p.shape for p in Block(shape).parameters()] * shape.blocks
    work = f"{shape.blocks} blocks"
    for dtype in (torch.float32, torch.bfloat16):
        yield _row("AdamW", "e4m3:128", work, blocks, dtype, device)
        yield _row("AdamW", "int8:128", work, blocks, dtype, device)
        yield _row("SGD", "e4m3:128", work, blocks, dtype, device)
    small = [(1024,)] * small_count
    yield _row("AdamW", "e4m3:128", f"{small_count} vectors", small, torch.float32, device)


def _row(
    name: str,
    scheme: str,
    work: str,
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    device: str,
) -> Result:
    parameters = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    for p in parameters:
        p.normal_(std=0.02).grad = torch.empty_like(p).normal_(std=1e-3)
    ours = Quantized(_OPTIMIZERS[name](parameters), state=scheme)
    theirs = _OPTIMIZERS[name](parameters, fused=True)

    return compare(
        f"{name}, {scheme}, {work}, {str(dtype).removeprefix('torch.')}",
        step_side("fewbits", ours.step, device),
        [step_side(f"{name}(fused=True)", theirs.step, device)],
        device="cpu",
        check=lambda: _is_right(ours, _OPTIMIZERS[name]),
    )


def _is_right(ours: Quantized, make: Make) -> bool:
    """Checks the second step against torch's own in float64, on some rows of each parameter."""
    ours.step()
    twins = {p: _rows(p).requires_grad_() for p in ours.param_groups[0]["params"]}
    exact = make(twins.values())
    for p, twin in twins.items():
        twin.grad = _rows(p.grad.normal_(std=1e-3))
        exact.state[twin] = {name: _rows(x) for name, x in ours.state[p].items()}
    ours.step()
    exact.step()
    for p, twin in twins.items():
        bound = twin.abs() * torch.finfo(p.dtype).eps + 1e-7
        if not ((_rows(p) - twin).abs() <= bound).all():
            return False
        for name, x in exact.state[twin].items():
            if not (_rows(ours.state[p][name]) - x).abs().max() <= x.abs().max() * _WIDEST_STEP:
                return False
    return True


def _rows(x: Tensor) -> Tensor:
    """Copies about 16 rows of a matrix to float64, or all of anything else."""
    x = dequantized(x)
    return (x[:: len(x) // 16 | 1] if x.dim() == 2 else x).double()
