"""Hands the fused step this rank's part of a DTensor parameter, its gradient and its state."""

from typing import TYPE_CHECKING

import torch

from .._tensor import QuantizedTensor, dequantized, is_dtensor
from .._tensor.quantize import quantize
from .._tensor.sharded import first_element, packed_like
from ._plans import Plan, State
from ._settings import Group

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Shards:
    """Holds the local tensors. As in `quantize`, they are gathered if a shard would cut a block."""

    def __init__(self, plan: Plan, p: "DTensor", gradient: "DTensor", state: Group) -> None:
        from torch.distributed.tensor import Replicate

        firsts = {first_element(p, form.recipe.scheme) for form in plan.results if form.recipe}
        is_gathered = None in firsts
        self.first_element = 0 if is_gathered else firsts.pop() or 0
        self._placements = (Replicate(),) * p.device_mesh.ndim if is_gathered else p.placements
        self._plan, self._p, self._state = plan, p, state
        self._placed_p = self._placed(p)
        self._placed_state = {each.name: self._placed(state[each.name]) for each in plan.states}
        self.p, self.gradient = self._placed_p._local_tensor, self._placed(gradient)._local_tensor
        self.state = state | {name: x._local_tensor for name, x in self._placed_state.items()}
        self.are_copies = self._placed_p is not p or any(
            x is not state[name] for name, x in self._placed_state.items()
        )

    @staticmethod
    def of(plan: Plan, p: "DTensor", gradient: torch.Tensor, state: Group) -> "Shards | None":
        """Returns None for state of another kind. Every rank comes to the same answer."""
        if is_dtensor(gradient) and all(_suits(state.get(x.name), x) for x in plan.states):
            return Shards(plan, p, gradient, state)
        return None

    def _placed(self, x: "DTensor") -> "DTensor":
        if x.placements == self._placements:
            return x
        return dequantized(x).redistribute(x.device_mesh, self._placements)  # type: ignore[attr-defined]

    def write_back(self) -> None:
        """Takes over the state that the step has packed, and what it has written to copies."""
        _copy(self._p, self._placed_p)
        for name, _, packing in self._plan.states:
            placed, local = self._placed_state[name], self.state[name]
            if packing is None:
                _copy(self._state[name], placed)
            elif not isinstance(placed._local_tensor, QuantizedTensor):
                # An empty shard has had no step to pack it.
                if not isinstance(local, QuantizedTensor):
                    local = quantize(local, packing.scheme)
                self._state[name] = packed_like(placed, local)


def _suits(x: object, wanted: State) -> bool:
    if not is_dtensor(x):
        return False
    if isinstance(local := x._local_tensor, QuantizedTensor):
        return wanted.packing is not None and local.scheme == wanted.packing.scheme
    return local.dtype is wanted.form.dtype


def _copy(x: "DTensor", placed: "DTensor") -> None:
    if placed is not x:
        x.copy_(placed.redistribute(x.device_mesh, x.placements))
