"""Lets layers that are called in turn on one input, such as q, k and v, share its quantized forms.

Only an intermediate result that a float layer would have saved for its weight's gradient is shared.
Autograd already counts on its version to show each write, and it lasts for one forward pass. A
compiler merges the equal calls by itself.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._runtime import is_intercepted

Forms = TypeVar("Forms")


class _Entry(NamedTuple):
    source: weakref.ref[Tensor]
    key: Hashable
    forms: Any
    readers: set[int]


# This holds the forms of the latest input, until that is freed.
_latest: _Entry | None = None


def _forget(source: weakref.ref[Tensor]) -> None:
    global _latest
    if (entry := _latest) is not None and entry.source is source:
        _latest = None


def shared_forms(x: Tensor, weight: Tensor, rounding: Hashable, make: Callable[[], Forms]) -> Forms:
    """Returns what `make` does, unless another weight's layer has just rounded x in this way."""
    global _latest
    if is_intercepted() or type(x) is not Tensor:
        return make()
    # Each layer makes its own view of the input.
    source = x if x._base is None else x._base
    if source.grad_fn is None:
        return make()
    stream = torch._C._cuda_getCurrentRawStream(x.device.index) if x.is_cuda else None
    key = rounding, x._version, x.dtype, x.shape, x.stride(), x.storage_offset(), stream
    entry = _latest
    if not (entry and entry.source() is source and entry.key == key) or id(weight) in entry.readers:
        # The old forms go first, so that their memory can serve the new ones.
        entry = _latest = None
        if not weight.requires_grad:
            return make()
        entry = _latest = _Entry(weakref.ref(source, _forget), key, make(), set())
    entry.readers.add(id(weight))
    return entry.forms
