"""What a QuantizedTensor holds, and which other tensors hold the same memory."""

import weakref
from typing import Any

import torch

from .._quant import Buffers, Packing

# This has a tensor's buffers by their numbers, and under "text" all that describes it. It is a dict
# because Dynamo skips the guards of an unchanged dict's tensors, as it does for float parameters.
Parts = dict[str | int, Any]


class Contents:
    """The packing and the buffers of one tensor.

    A write that changes the scheme needs new buffers, so it must find every view of the old ones.
    They are found through this object, since torch refuses to move a module whose parameters are
    themselves weakly referenced.
    """

    __slots__ = ("__weakref__", "buffers", "family", "packing", "parts", "shared")

    def __init__(self, packing: Packing, buffers: Buffers) -> None:
        self.packing, self.buffers = packing, buffers
        self.family: weakref.WeakSet[Contents] | None = None
        # A slice names the buffers that also serve elements outside it. A whole tensor has None.
        self.shared: tuple[str, ...] | None = None
        # The tensor's `_parts` are kept here once they are known.
        self.parts: Parts | None = None

    def replace(self, packing: Packing, buffers: Buffers) -> None:
        self.packing, self.buffers, self.parts = packing, buffers, None

    def join(self, other: "Contents") -> None:
        """Records that this is a view of the memory that `other` holds."""
        if other.family is None:
            other.family = weakref.WeakSet([other])
        self.family = other.family
        self.family.add(self)

    def with_views(self) -> list["Contents"]:
        return list(self.family or [self])

    def mark_written(self) -> None:
        """Makes autograd refuse a backward pass that saved the old values."""
        for each in self.with_views():
            torch.autograd.graph.increment_version(each.buffers.codes)
