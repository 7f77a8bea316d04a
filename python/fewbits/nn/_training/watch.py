"""Warns of a training layer that a model passes by, as when it hands the weight to a kernel."""

import re
import warnings

import torch
from torch.utils.hooks import RemovableHandle

from ..._runtime import constant_when_traced, is_compiling, with_side_effects


class Watch:
    """Waits for the first gradient of a layer's weight, by when the layer must have been called."""

    is_blind = False

    def __init__(self, name: str) -> None:
        # The blocks of a model then share one warning.
        self.name = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
        self.is_called = False
        self._handles: list[RemovableHandle] = []

    def follow(self, weight: torch.Tensor | None) -> None:
        """Watches this parameter too. Sharding replaces a layer's own."""
        if self.is_called or weight is None or not weight.requires_grad:
            return
        if self._check not in (weight._post_accumulate_grad_hooks or {}).values():
            self._handles.append(weight.register_post_accumulate_grad_hook(self._check))

    def note_call(self) -> None:
        if not is_compiling():
            self.is_called = True
        elif _replays_assignments():
            # Compiled code repeats the assignment, for whichever layer it then runs.
            with_side_effects(_set_called, self)

    def close(self) -> None:
        self.is_called = True
        while self._handles:
            self._handles.pop().remove()

    def _check(self, weight: torch.Tensor) -> None:
        was_called = self.is_called or self.is_blind
        self.close()
        if not was_called:
            warnings.warn(
                f"the weight of {self.name!r} got a gradient that none of its layer's products "
                "made, so it trains in floats, whatever convert reported: call the layer, or "
                f"convert with skip=[{self.name!r}]",
                stacklevel=2,
            )


@constant_when_traced
def _replays_assignments() -> bool:
    """Runs outside Dynamo, which in torch 2.11 would take any tracing for an export."""
    # An older Dynamo forgets what a checkpoint assigns, so no call can be ruled out any more.
    Watch.is_blind = torch.__version__ < "2.11"
    return not (Watch.is_blind or torch.compiler.is_exporting())


def _set_called(watch: Watch) -> None:
    watch.is_called = True
