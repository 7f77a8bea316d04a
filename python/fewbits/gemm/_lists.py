"""Array mode: a list of products, each of which reads its operands as they were before the call."""

from collections.abc import Mapping
from typing import Any

import torch

from .._ops import Call, Raw, buffers_of, spare_copy
from .._runtime import is_intercepted


def entries(arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the arguments of each product. One that is no list serves them all."""
    if not isinstance(arguments["a"], (list, tuple)):
        raise TypeError("Gemm: in Mode.Array, a must be a list of matrices")
    count, lists = (
        len(arguments["a"]),
        {n: x for n, x in arguments.items() if isinstance(x, (list, tuple))},
    )
    for name, value in arguments.items():
        if len(value) != count if name in lists else name == "out" and value is not None:
            raise ValueError(f"Gemm: a is a list of {count}, so {name} must be one too")
    return [{**arguments, **{name: x[i] for name, x in lists.items()}} for i in range(count)]


def kept_apart(calls: list[Call]) -> list[Call]:
    """Copies each operand that another product's `out` might overwrite."""
    if all(call.out is None for call in calls):
        return calls
    # A traced tensor has no address, and a compiler drops the copies that are not needed.
    is_traced = is_intercepted()
    written: dict[int, list[torch.Tensor]] = {}
    places = [None if is_traced else _place(call.out) for call in calls]
    for call, place in zip(calls, places, strict=True):
        if place is not None and isinstance(call.out, torch.Tensor):
            written.setdefault(place, []).append(buffers_of(call.out).codes)
    result = []
    for call, own in zip(calls, places, strict=True):
        spoiled = {
            name: spare_copy(x) if isinstance(x, Raw) else x.clone()
            for name, x in call.tensors()
            if name != "out" and (is_traced or len(written.get(_place(x), ())) > (_place(x) == own))
        }
        result.append(call.changed(spoiled))
    for outs in (each for each in written.values() if len(each) > 1):
        _refuse_overlaps(outs)
    return result


def _place(x: object) -> int:
    """Returns the address of its storage. What is no tensor is refused later."""
    return buffers_of(x).codes.untyped_storage().data_ptr() if isinstance(x, torch.Tensor) else -1


def _refuse_overlaps(outs: list[torch.Tensor]) -> None:
    # Results in one storage may interleave, so this marks the elements of each and counts them.
    marks = torch.zeros(
        outs[0].untyped_storage().nbytes() // outs[0].element_size(), dtype=torch.bool, device="cpu"
    )
    for out in outs:
        marks.as_strided(out.shape, out.stride(), out.storage_offset()).fill_(True)
    if marks.count_nonzero() < sum(out.numel() for out in outs):
        raise ValueError("Gemm: the entries of out share memory; pass ones without overlaps")
