"""Where tensors lie, for kernels that read one while they write another."""

from collections.abc import Iterable
from typing import Any

import torch

from .. import _native

# From this size on, malloc maps new pages for each tensor.
_ALWAYS_MAPPED_BYTES = 32 << 20


def about_to_fill(x: torch.Tensor) -> torch.Tensor:
    """`x`, which is new and dense, made quicker to write for the first time."""
    if x.is_cpu and x.nbytes >= _ALWAYS_MAPPED_BYTES:
        _native.runtime.prefer_huge_pages(x)
    return x


def is_aligned(x: torch.Tensor) -> bool:
    """torch.frombuffer can start an element at any byte."""
    return not x.is_cpu or x.data_ptr() % x.element_size() == 0


def aligned(x: torch.Tensor) -> torch.Tensor:
    return x if is_aligned(x) else x.clone()


def overlaps_any(x: torch.Tensor, others: Iterable[Any]) -> bool:
    """Of dense tensors. Whatever else is among `others` overlaps nothing."""
    start = x.data_ptr()
    end = start + x.nbytes
    for other in others:
        is_tensor = other is not None and isinstance(other, torch.Tensor)
        if is_tensor and start - other.nbytes < other.data_ptr() < end:
            return True
    return False


def apart_from(written: Iterable[torch.Tensor | None], value: Any) -> Any:
    """`value`, or a copy if it is a dense tensor that the writing would change."""
    is_shared = isinstance(value, torch.Tensor) and overlaps_any(value, written)
    return value.clone() if is_shared else value


def repeats_elements(x: torch.Tensor) -> bool:
    """Whether two of its indices might name one element, as after expand or unfold."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return x.numel() > 0
        reach += (size - 1) * stride
    return False
