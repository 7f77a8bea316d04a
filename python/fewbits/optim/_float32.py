"""Lets an optimizer work on float32 copies of its 16-bit parameters.

Otherwise it would round each update to nearest, and lose the small ones. The parameters keep their
own dtype throughout, since changing it would cut them off from DistributedDataParallel's hooks.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

Tensor = torch.Tensor
Closure = Callable[[], Tensor | float]

# These are the dtypes that are widened, each with its format.
NARROW_FORMATS = {torch.bfloat16: "bf16", torch.float16: "f16"}


@contextlib.contextmanager
def standing_in(
    optimizer: torch.optim.Optimizer, stand_ins: Mapping[Tensor, Tensor]
) -> Iterator[None]:
    """Gives the optimizer each stand-in in place of its parameter, with that parameter's state."""
    _replace(optimizer, stand_ins)
    try:
        yield
    finally:
        _replace(optimizer, {stand_in: p for p, stand_in in stand_ins.items()})


def _replace(optimizer: torch.optim.Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
    if not replacements:
        return
    for group in optimizer.param_groups:
        # The list is changed in place, because L-BFGS keeps a reference to it.
        group["params"][:] = [replacements.get(p, p) for p in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)


def placeholders(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Returns stand-ins that take no memory, for loading state as float32."""
    narrow = [p for p in parameters if p.dtype in NARROW_FORMATS]
    return {
        p: torch.zeros((), dtype=torch.float32, device=p.device).expand(p.shape) for p in narrow
    }


def step_on_copies(
    optimizer: torch.optim.Optimizer, parameters: list[Tensor], closure: Closure | None
) -> tuple[Tensor | float | None, dict[Tensor, Tensor]]:
    """Takes a step. Returns its loss, and the new float32 values of the 16-bit `parameters`."""
    copies = {
        p: p.detach().float().requires_grad_(p.requires_grad)
        for p in parameters
        if p.dtype in NARROW_FORMATS and (p.grad is not None or (closure and p.requires_grad))
    }
    # Another library's optimizer may keep its own list, and so write to the parameters themselves.
    before = {} if is_from_torch(optimizer) else {p: p.detach().clone() for p in copies}

    def copy_gradients() -> None:
        for p, copy in copies.items():
            copy.grad = None if p.grad is None else p.grad.float()

    def evaluate() -> Tensor | float:
        assert closure is not None
        # A closure that clears the optimizer's gradients must reach those of the parameters.
        with standing_in(optimizer, {copy: p for p, copy in copies.items()}):
            for p, copy in copies.items():
                p.detach().copy_(copy.detach())
                if p in before:
                    before[p].copy_(p.detach())
            loss = closure()
        copy_gradients()
        return loss

    copy_gradients()
    with standing_in(optimizer, copies):
        loss = optimizer.step() if closure is None else optimizer.step(evaluate)  # type: ignore[arg-type]
    values = {p: copy.detach() for p, copy in copies.items()}
    for p, old in before.items():
        values[p] = torch.where(p.detach() == old, values[p], p.detach())
    return loss, values


def is_from_torch(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")
