"""Sorts the tokens' rows by expert, and adds the results up again. The host never waits for it.

Each token has a slot for each of its experts. Slots whose id is past the last expert, as under
expert parallelism, are sorted after all the groups, where a grouped product gives zeros.
"""

from typing import NamedTuple

import torch

from ...._runtime import is_compiling, is_intercepted

# From here on, the time of moving rows counts for more than that of a few more launches.
MANY_TOKENS = 256
# Nothing is ever dropped from this, since a CUDA graph may read it.
_kept: dict[tuple[int, bool, torch.dtype, torch.device], torch.Tensor] = {}


class Routing(NamedTuple):
    tokens: int
    slots: int  # Each token has this many.
    experts: torch.Tensor  # Each sorted row has its expert's id here,
    order: torch.Tensor  # and here its place among the slots of all the tokens.

    @staticmethod
    def of(index: torch.Tensor) -> "Routing":
        """Sorts the ids, which have the shape (tokens, slots)."""
        tokens, slots = index.shape
        if index.is_cuda and not is_compiling() and tokens == 1:
            # One token's rows are all alike, and this costs the host half of what a sort does.
            experts, order = index.reshape(-1).topk(slots, largest=False)
        else:
            experts, order = index.reshape(-1).sort(stable=True)
        return Routing(tokens, slots, experts, order)

    def offsets(self, count: int) -> torch.Tensor:
        """Returns the end row of each of `count` experts."""
        return self._ends(count, False)

    def offsets_with_halves(self, count: int) -> tuple[torch.Tensor, ...]:
        """Returns `offsets`, and then the same with an empty group between any two experts."""
        return self._ends(count, True).split_with_sizes((count, 2 * count - 1))

    def _ends(self, count: int, with_halves: bool) -> torch.Tensor:
        experts, make = self.experts, _ids if is_intercepted() else _kept_ids
        ids = make(count, with_halves, experts.dtype, experts.device)
        return torch.searchsorted(experts, ids, right=True, out_int32=True)

    def sources(self) -> torch.Tensor:
        """Returns the token of each sorted row."""
        return self.order.floor_divide(self.slots)

    def gathered(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the row of x for each sorted row, in the fewest launches."""
        if self.tokens == 1:
            # Without the copy, these rows would need a kernel of their own.
            return x.expand(self.slots, -1).contiguous()
        return x.index_select(0, self.sources())

    def permuted(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the same. No row is read twice, so its gradient is added in a fixed order."""
        repeated = x.unsqueeze(1).expand(-1, self.slots, -1).flatten(0, 1)
        if repeated.requires_grad:
            return _scattered(repeated, self.places())
        return repeated.index_select(0, self.order)

    def by_token(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns sorted rows in the shape (tokens, slots, width)."""
        if rows.requires_grad:
            placed = _scattered(rows, self.order)
        else:
            placed = rows.index_select(0, self.places())
        return placed.view(self.tokens, self.slots, rows.shape[1])

    def places(self) -> torch.Tensor:
        """Returns the sorted row of each slot."""
        rows = torch.arange(self.order.shape[0], device=self.order.device)
        return torch.empty_like(self.order).scatter_(0, self.order, rows)

    def summed(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Adds up each token's sorted rows, in the fewest launches."""
        if self.tokens == 1:
            return rows.sum(0, keepdim=True, dtype=dtype)
        if self.tokens >= MANY_TOKENS:
            return self.by_token(rows).sum(1, dtype=dtype)
        # Each place is written once.
        placed = torch.empty_like(rows).index_copy_(0, self.order, rows)
        return placed.view(self.tokens, self.slots, rows.shape[1]).sum(1, dtype=dtype)


def _scattered(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Permutes the rows. Its gradient is a gather, where a gather's would add with slow atomics."""
    # index_copy_ would keep the rows for the backward pass.
    return rows.new_empty(rows.shape).index_put_((places,), rows)


def _ids(count: int, with_halves: bool, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    ids = torch.arange(count, dtype=dtype, device=device)
    return torch.cat([ids, ids.repeat_interleave(2)[:-1]]) if with_halves else ids


def _kept_ids(
    count: int, with_halves: bool, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    key = count, with_halves, dtype, device
    if (ids := _kept.get(key)) is not None:
        return ids
    ids = _ids(*key)
    # A tensor that is made during a capture has no values until its graph runs.
    is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return ids if is_captured else _kept.setdefault(key, ids)
