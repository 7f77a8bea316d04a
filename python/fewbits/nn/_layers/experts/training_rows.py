"""Moves the tokens' rows to the experts that train on them, and back.

Both moves are gathers, and each is the other's gradient. Autograd would scatter instead, which
takes a GPU several times as long.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._runtime import whole_or_eager
from .routing import Routing


class TrainingRows(NamedTuple):
    """Lays out the slots of all tokens by expert. Rows of padding may follow each expert's own."""

    offsets: Tensor  # Each expert's rows end here.
    order: Tensor  # Each row has its slot here. Padding has the one after the last.
    places: Tensor  # Each slot has its row here, in the shape (tokens, slots).
    is_padded: bool

    @staticmethod
    def of(routing: Routing, experts: int, multiple: int) -> "TrainingRows":
        """Pads each expert's rows to a multiple, in as many rows as any routing could need."""
        offsets, order, count = routing.offsets(experts), routing.order, routing.order.shape[0]
        rows = torch.arange(count, device=order.device)
        if multiple > 1:
            added = ((F.pad(offsets[:-1], (1, 0)) - offsets) % multiple).cumsum(0)
            rows = rows + F.pad(added, (1, 0))[routing.experts.clamp(max=experts)]
            offsets = (offsets + added).to(offsets.dtype)
            blocks = (count + (experts + 1) * (multiple - 1)) // multiple
            order = order.new_full((blocks * multiple,), count).scatter_(0, rows, order)
        places = torch.empty_like(rows).scatter_(0, routing.order, rows)
        return TrainingRows(
            offsets, order, places.view(routing.tokens, routing.slots), multiple > 1
        )

    def experts(self) -> Tensor:
        """Returns the id of each row's expert. That of the rows after all groups is their count."""
        rows = torch.arange(self.order.shape[0], dtype=self.offsets.dtype, device=self.order.device)
        return torch.searchsorted(self.offsets, rows, right=True)

    def gathered(self, x: Tensor) -> Tensor:
        """Returns each row's token of x, and zeros for padding."""
        return self._moved(x, True)

    def summed(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum of each token's rows, times the weights of their slots."""
        factors = _with_zero_row(weights.reshape(-1, 1)).index_select(0, self.order)
        return self._moved(rows * factors, False)

    def cleared(self, rows: Tensor) -> Tensor:
        """Makes the padding zeros again, as a bias or an activation need not leave it."""
        if not self.is_padded:
            return rows
        return rows.masked_fill((self.order == self.places.numel()).unsqueeze(1), 0)

    def taken_from(self, other: "TrainingRows", rows: Tensor) -> Tensor:
        """Lays out the rows of another padding as these."""
        return _with_zero_row(rows.index_select(0, other.places.flatten()))[self.order]

    def _moved(self, x: Tensor, is_to_rows: bool) -> Tensor:
        moved: Tensor = _Move.apply(x, self.order, self.places, self.is_padded, is_to_rows)
        return moved


def _with_zero_row(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, 1))


def _move(x: Tensor, order: Tensor, places: Tensor, is_padded: bool, is_to_rows: bool) -> Tensor:
    tokens, slots = places.shape
    if is_to_rows:
        return (_with_zero_row(x) if is_padded else x).index_select(0, order // slots)
    return x.index_select(0, places.flatten()).view(tokens, slots, x.shape[1]).sum(1)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, order: Tensor, places: Tensor, is_padded: bool, is_to_rows: bool
    ) -> Tensor:
        ctx.save_for_backward(order, places)
        ctx.is_padded, ctx.is_to_rows = is_padded, is_to_rows
        return _move(x, order, places, is_padded, is_to_rows)

    @staticmethod
    @whole_or_eager
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        order, places = ctx.saved_tensors
        return _move(gradient, order, places, ctx.is_padded, not ctx.is_to_rows), *[None] * 4
