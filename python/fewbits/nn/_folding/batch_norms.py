"""Splits a batch norm into a scale and a shift for each channel, and whatever follows them.

Subclasses and frozen batch norms have forwards of their own, so a copy is run and watched.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ..._tensor import tensors_among
from .._extras import first_line
from .._layers.kinds import Unsuitable
from .._layers.products import CASTS, Function, asks_about_layout, forms_of
from .._layers.weight_tensor import Arguments, Keywords

# A folded batch norm has this buffer, by which a checkpoint says that it is folded.
RANK = "folded_rank"
# With an input this large, the shift costs the scale none of its digits.
_LARGE = 2.0**30
_AFFINE_IN_EITHER = {*forms_of("add", "add_", "sub", "sub_", "mul", "mul_")}
_AFFINE_IN_FIRST = {*forms_of("div", "div_"), *CASTS, F.batch_norm}
_ACTIVATIONS = {
    *forms_of("relu", "relu_", "relu6", "leaky_relu", "leaky_relu_", "elu", "selu", "celu", "gelu"),
    *forms_of("silu", "mish", "hardswish", "hardsigmoid", "hardtanh", "sigmoid", "tanh", "clamp"),
}
_IS_NOT_AFFINE = "its forward does not begin with a fixed scale and shift for each channel"


class FoldedNorm(nn.Module):
    """What is left of a batch norm: its children, such as a fused activation, called in turn."""

    rank: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # With another rank, axis 1 is not the layer's channels. A tracer gives no integer.
        if isinstance(rank := input.dim(), int) and rank != self.rank:
            raise ValueError(
                f"a batch norm was folded for inputs with {self.rank} axes, but this one has "
                f"{rank}: give fewbits.nn.fold an example of the model's input"
            )
        for step in self.children():
            input = step(input)
        return input


class Activation(nn.Module):
    """One of torch's functions that a batch norm applied to its result."""

    def __init__(self, function: Function, args: Arguments, kwargs: Keywords) -> None:
        super().__init__()
        self.function, self.args, self.kwargs = function, tuple(args), kwargs

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.function(input, *self.args, **self.kwargs)

    def extra_repr(self) -> str:
        return self.function.__name__


class Split(NamedTuple):
    """A batch norm computes `rest` of x * scale + shift. The vectors are in float64."""

    rank: int
    scale: torch.Tensor
    shift: torch.Tensor
    rest: dict[str, nn.Module]


def is_batch_norm(module: nn.Module) -> bool:
    """Frozen ones share no class with torch's, but have the same statistics."""
    held = {**module._buffers, **module._parameters}
    has_statistics = all(held.get(name) is not None for name in ("running_mean", "running_var"))
    return has_statistics or isinstance(module, _BatchNorm)


def split(norm: nn.Module, rank: int) -> Split:
    """Returns what the norm does to inputs of this rank in evaluation mode, or raises Unsuitable.

    On the meta device, only the result's `rest` means anything.
    """
    statistics = getattr(norm, "running_var", None)
    if statistics is None:
        raise Unsuitable("it has no running statistics")
    shape = (2, statistics.numel(), *[2] * (rank - 2))
    try:
        twin = copy.deepcopy(norm).eval()
        twin = (twin.to_empty(device="cpu") if statistics.is_meta else twin.cpu()).double()
        (low, rest), (high, _) = (_watched(twin, norm, shape, value) for value in (0.0, _LARGE))
    except Unsuitable:
        raise
    except Exception as error:
        raise Unsuitable(f"it fails on its layer's {rank} axes: {first_line(error)}") from error
    if low.shape != shape:
        raise Unsuitable(_IS_NOT_AFFINE)
    # These are (scale or shift, channels, places).
    both = torch.stack([(high - low) / _LARGE, low]).transpose(1, 2).flatten(2)
    if not statistics.is_meta and not both.isfinite().all():
        raise Unsuitable("its statistics give NaN or infinity")
    if not statistics.is_meta and not torch.allclose(both, both[..., :1], rtol=1e-9, atol=1e-12):
        raise Unsuitable(_IS_NOT_AFFINE)
    return Split(rank, both[0, :, 0], both[1, :, 0], rest)


def hollow(norm: nn.Module, found: Split, device: torch.device) -> None:
    """Turns the norm itself into a FoldedNorm, since a model may hold it in any place."""
    is_training = norm.training
    settings = {
        name: value
        for name, value in vars(norm).items()
        if not isinstance(value, torch.Tensor) and not name.startswith("_") and name != "forward"
    }
    vars(norm).clear()
    norm.__class__ = FoldedNorm
    nn.Module.__init__(norm)
    vars(norm).update(settings, rank=found.rank, training=is_training)
    norm.register_buffer(RANK, torch.tensor(found.rank, dtype=torch.uint8, device=device))
    norm._modules.update(found.rest)


def _watched(
    twin: nn.Module, norm: nn.Module, shape: Sequence[int], value: float
) -> tuple[torch.Tensor, dict[str, nn.Module]]:
    """Returns the affine part's result for an input full of `value`, and the steps after it."""
    x = torch.full(shape, value, dtype=torch.float64, device="cpu")
    chain = _Chain(x)
    for name, child in twin.named_children():
        child._forward_pre_hooks.clear()
        child._forward_hooks.clear()
        vars(child)["forward"] = functools.partial(chain.defer, name, norm.get_submodule(name))
    with torch.no_grad(), chain:
        y = twin.forward(x)
    if y is not chain.values[-1]:
        raise Unsuitable(_IS_NOT_AFFINE)
    return y.double(), chain.rest


class _Chain(TorchFunctionMode):
    """Checks that each step reads only the one before it. Only the affine steps are run."""

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        self.values = [x]
        self.rest: dict[str, nn.Module] = {}

    def defer(self, name: str, step: nn.Module, x: object) -> torch.Tensor:
        if x is not self.values[-1] or name in self.rest:
            raise Unsuitable(_IS_NOT_AFFINE)
        self.rest[name] = step
        with torch._C.DisableTorchFunction():
            self.values.append(self.values[-1].clone())
        return self.values[-1]

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_among(args, kwargs)
        read = [x for x in tensors if any(x is each for each in self.values)]
        if not read or asks_about_layout(func):
            return func(*args, **kwargs)
        is_first = bool(args) and args[0] is read[0]
        if func in _ACTIVATIONS and is_first and len(tensors) == 1:
            step = Activation(func, args[1:], kwargs)
            return self.defer(f"{func.__name__}{len(self.rest)}", step, read[0])
        if func is F.batch_norm and (args[5] if len(args) > 5 else kwargs.get("training")):
            raise Unsuitable("it uses the statistics of each batch")
        is_affine = func in _AFFINE_IN_EITHER or (is_first and func in _AFFINE_IN_FIRST)
        is_next = len(read) == 1 and read[0] is self.values[-1] and not self.rest
        if not is_affine or not is_next or kwargs.get("rounding_mode"):
            raise Unsuitable(_IS_NOT_AFFINE)
        self.values.append(func(*args, **kwargs))
        # A cast to anything narrower rounds.
        if self.values[-1].dtype not in (torch.float32, torch.float64):
            raise Unsuitable(_IS_NOT_AFFINE)
        return self.values[-1]
