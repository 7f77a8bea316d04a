"""Keeps the plan of each kind of call, and serves a new count of rows from a plan for another."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch._C import DisableTorchFunction

from .._native.gemm_call import signature
from .._quant import Packing
from .._tensor import QuantizedTensor
from .apart import plan
from .call import Call, Raw
from .constraints import Refusal
from .planning import Planned
from .problem import LARGEST_EXTENT
from .product import Product

_MOST_PLANS = 4096

# It takes a call, except in the entries of lists.py and replays.py.
Run = Callable[..., Any]


class Entry(NamedTuple):
    run: Run
    # The key holds the ids of the product and of the operands' packings, so they must stay alive.
    kept: tuple[object, ...]
    # An entry whose key leaves the rows out has this.
    planned: Planned | None = None


plans: dict[Hashable, Entry] = {}


def add(product: Product, call: Call, key: bytes | None) -> Entry:
    """Plans a checked call in full."""
    found = plan(product, call, call.a.device)
    entry = Entry(found.prepared(), (product, *packings(call)))
    if key is None:
        return entry
    if isinstance(found, Planned) and found.takes_any_rows:
        with DisableTorchFunction():
            shared_key = signature(product, call, True)
        if shared_key is not None:
            of_any_rows = [each.of_any_rows for each in packings(call) if isinstance(each, Packing)]
            keep(shared_key, entry.run, (*entry.kept, *of_any_rows), found)
    return keep(key, *entry)


def for_new_rows(product: Product, call: Call, key: bytes) -> Entry | None:
    """Returns None unless a call has been planned that differs only in its count of rows."""
    with DisableTorchFunction():
        other = plans.get(signature(product, call, True))
        if other is None or other.planned is None:
            return None
        leading = tuple(call.a.shape)[:-1]
    if not 1 < math.prod(leading) <= LARGEST_EXTENT:
        return None
    try:
        run = other.planned.prepared_for_rows(leading)
    except Refusal:
        return None
    return keep(key, run, (other.kept, *packings(call)))


def packings(call: Call) -> list[Any]:
    operands = (call.a, call.b, call.c, call.bias, call.out, *call.inputs, *call.more_b)
    return [x._contents.packing for x in operands if isinstance(x, QuantizedTensor | Raw)]


def keep(
    key: Hashable, run: Run, kept: tuple[object, ...], planned: Planned | None = None
) -> Entry:
    # A full cache forgets its oldest eighth.
    for oldest in list(plans)[: _MOST_PLANS // 8] if len(plans) >= _MOST_PLANS else ():
        plans.pop(oldest, None)
    entry = plans[key] = Entry(run, kept, planned)
    return entry
