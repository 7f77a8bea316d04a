"""Runs an expression that rewrites many sets of tensors in one pass, as an optimizer's step does.

cpp/quant/update.h describes it.
"""

import functools
from typing import NamedTuple

import torch

from .._native import quant
from . import native
from .expressions import compiled
from .packing import Buffers, Packing
from .recipe import Recipe

Number = float | torch.Tensor


class Form(NamedTuple):
    """Says how a tensor is held. One that has a recipe and is not packed is fake-quantized."""

    dtype: torch.dtype
    recipe: Recipe | None = None
    is_packed: bool = False
    run: int = 0  # This many elements along a row share a scale.
    least: float = 0.0  # A result that must stay above zero has its least positive element here.

    @property
    def native_recipe(self) -> quant.Recipe | None:
        return self.recipe.native if self.recipe else None

    @property
    def sample(self) -> torch.Tensor:
        """Gives a tensor of the dtype, which is how the native module learns of one."""
        return torch.empty(1, dtype=self.dtype, device="cpu")


# Making a named tuple for each of a model's parameters would take a tenth of the host's time. So an
# entry is a plain one, of the rows, their length, the offset of the random bits, the count, the
# arguments and the results. All of its tensors are row-major, and have one shape.
Held = list[torch.Tensor | Buffers]
Entry = tuple[int, int, int, Number, Held, Held]


def run_in(packing: Packing) -> int | None:
    """Returns the `run` of a Form for this packing, or None if an update cannot take it."""
    scheme = packing.scheme
    if not scheme._is_elementwise or scheme.zero_point or scheme.global_scale:
        return None
    if scheme.block is None:
        return 0
    *outer, run = packing.extents
    if run is None or scheme.rule == "mse" or any(extent != 1 for extent in outer):
        return None
    fits = quant.SHORTEST_UPDATED_RUN <= run <= quant.LONGEST_UPDATED_RUN
    return run if fits and run.bit_count() == 1 else None


class Update:
    """Takes the texts of the two expressions, and the forms of the arguments and the results."""

    def __init__(
        self, text: str, coefficients: str, arguments: tuple[Form, ...], results: tuple[Form, ...]
    ) -> None:
        self._native = quant.Update(compiled(text), compiled(coefficients), arguments, results)

    def run(self, entries: list[Entry], numbers: tuple[Number, ...], seed: torch.Tensor) -> None:
        """The tensors must lie on the device of `seed`. A number may also lie on the CPU."""
        self._native.run(entries, numbers, seed, native.recording)


update_of = functools.lru_cache(maxsize=256)(Update)


def count_up(counts: list[torch.Tensor]) -> None:
    """Adds 1 to each of many tensors that have one element."""
    torch.autograd.graph.increment_version(counts)
    if others := quant.count_up(counts):
        torch._foreach_add_(others, 1)
