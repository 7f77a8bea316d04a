"""Checks where tensors lie in memory, for kernels that read one while they write another."""

from collections.abc import Iterable
from typing import TypeVar

import torch

from .. import _native
from .._runtime import is_compiling

_Plain = TypeVar("_Plain")

# From this size on, malloc maps new pages for each tensor.
ALWAYS_MAPPED_BYTES = 32 << 20


def about_to_fill(x: torch.Tensor) -> torch.Tensor:
    """Makes a new, dense tensor quicker to write for the first time, and returns it."""
    if x.nbytes >= ALWAYS_MAPPED_BYTES and x.is_cpu:
        _native.runtime.prefer_huge_pages(x)
    return x


def is_aligned(x: torch.Tensor) -> bool:
    """Returns whether x is aligned for its dtype. torch.frombuffer can start it at any byte."""
    return not x.is_cpu or x.data_ptr() % x.itemsize == 0


def is_readable(x: torch.Tensor) -> bool:
    """Returns whether x's values lie in memory as a kernel would read them.

    Torch can negate a tensor by a flag, and has a tensor of zeros with no memory.
    """
    return not (x.is_neg() or x._is_zerotensor()) and is_aligned(x)


def materialized(x: torch.Tensor, name: str) -> torch.Tensor:
    """Returns x, or a copy if its values are not in its memory. It may be traced."""
    if is_compiling() or not (with_storage(x, name).is_neg() or x._is_zerotensor()):
        return x
    return x.clone()


def readable(x: torch.Tensor, name: str) -> torch.Tensor:
    """Returns x, or a copy that a kernel can read."""
    return x if is_readable(with_storage(x, name)) else x.clone()


def with_storage(x: torch.Tensor, name: str) -> torch.Tensor:
    """Returns x, unless its storage was freed or shrunk, as FSDP does.

    The native module makes this check itself. Torch's own operators do not, and would crash.
    """
    if is_compiling() or type(x) not in (torch.Tensor, torch.nn.Parameter):
        return x
    has_address = (x.is_cpu or x.is_cuda) and torch._C._has_storage(x) and not x._is_zerotensor()
    if not has_address or torch._C._get_tracing_state() is not None or not x.numel():
        return x
    last = sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])
    needed, held = (x.storage_offset() + last + 1) * x.itemsize, x.untyped_storage().nbytes()
    if held < needed:
        raise ValueError(
            f"{name} needs {needed} bytes of its storage, which holds {held}: it was freed or "
            "resized"
        )
    return x


def overlaps_any(x: torch.Tensor, others: Iterable[torch.Tensor | float | None]) -> bool:
    """Returns whether x shares memory with a tensor among `others`. All of them must be dense."""
    start = x.data_ptr()
    end = start + x.nbytes
    for other in others:
        if isinstance(other, torch.Tensor) and start - other.nbytes < other.data_ptr() < end:
            return True
    return False


def apart_from(
    written: Iterable[torch.Tensor | None], value: torch.Tensor | _Plain
) -> torch.Tensor | _Plain:
    """Returns `value`, or a copy if it is a dense tensor that writing those others would change."""
    if isinstance(value, torch.Tensor) and overlaps_any(value, written):
        return value.clone()
    return value
