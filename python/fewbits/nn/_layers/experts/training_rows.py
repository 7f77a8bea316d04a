"""Moves the tokens' rows to the experts that train on them, and back.

Each move is a gather, and so is its gradient. Autograd would scatter instead, which takes a GPU
several times as long.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._runtime import whole_or_eager
from .routing import Routing


class TrainingRows(NamedTuple):
    """Lays out the slots of all tokens by expert. Zeros pad each expert's rows to a multiple."""

    multiple: int
    offsets: Tensor  # Each expert's rows end here.
    order: Tensor  # Each row has its slot here. Padding has the one after the last.
    places: Tensor  # Each slot has its row here, in the shape (tokens, slots).

    @staticmethod
    def of(routing: Routing, experts: int) -> "TrainingRows":
        places = routing.places().view(routing.tokens, routing.slots)
        return TrainingRows(1, routing.offsets(experts), routing.order, places)

    def padded(self, routing: Routing, multiple: int) -> "TrainingRows":
        """Pads rows that have no padding yet, to as many as any routing could need."""
        if multiple == 1:
            return self
        (_, offsets, order, places), experts, count = self, self.offsets.shape[0], self.own_rows
        added = ((F.pad(offsets[:-1], (1, 0)) - offsets) % multiple).cumsum(0)
        shifts = F.pad(added, (1, 0))[routing.experts.clamp(max=experts)]
        rows = torch.arange(count, device=order.device) + shifts
        blocks = (count + (experts + 1) * (multiple - 1)) // multiple
        order = order.new_full((blocks * multiple,), count).scatter_(0, rows, order)
        return TrainingRows(multiple, (offsets + added).to(offsets.dtype), order, rows[places])

    @property
    def own_rows(self) -> int:
        """Counts the rows that are not padding."""
        return self.places.numel()

    def gathered(self, x: Tensor) -> Tensor:
        """Returns each row's token of x."""
        return _moved(x, self._tokens(), self.places, self.multiple > 1, False)

    def summed(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum of each token's rows, times the weights of their slots."""
        factors = _gather(weights.reshape(-1, 1), self.order, self.multiple > 1)
        return _moved(rows * factors, self.places, self._tokens(), False, self.multiple > 1)

    def taken_from(self, other: "TrainingRows", rows: Tensor) -> Tensor:
        """Gives this padding to rows that have the other."""
        if self.multiple == other.multiple:
            return rows
        sources, readers = other._rows_of(self.order), self._rows_of(other.order)
        return _moved(rows, sources, readers, self.multiple > 1, other.multiple > 1)

    def _tokens(self) -> Tensor:
        return self.order // self.places.shape[1]

    def _rows_of(self, slots: Tensor) -> Tensor:
        after_last = self.order.new_full((1,), self.order.shape[0])
        return torch.cat([self.places.flatten(), after_last])[slots]


def _gather(x: Tensor, sources: Tensor, pads: bool) -> Tensor:
    """Sums the rows that a line of `sources` names. With `pads`, that after the last is zeros."""
    rows = (F.pad(x, (0, 0, 0, 1)) if pads else x).index_select(0, sources.flatten())
    return rows if sources.dim() == 1 else rows.view(*sources.shape, x.shape[1]).sum(1)


def _moved(x: Tensor, sources: Tensor, readers: Tensor, pads: bool, is_padded: bool) -> Tensor:
    """Gathers from x, which may be padded. `readers` names the results that take each row."""
    moved: Tensor = _Move.apply(x, sources, readers, pads, is_padded)
    return moved


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, sources: Tensor, readers: Tensor, pads: bool, is_padded: bool
    ) -> Tensor:
        ctx.save_for_backward(readers)
        ctx.is_padded = is_padded
        return _gather(x, sources, pads)

    @staticmethod
    @whole_or_eager
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (readers,) = ctx.saved_tensors
        return _gather(gradient, readers, ctx.is_padded), None, None, None, None
