"""Keeps what was planned for each kind of call, so that a repeated call only launches."""

from typing import NamedTuple

from torch._C import DisableTorchFunction

from .._native.gemm_call import signature
from .call import Call, Tensorlike
from .planning import Planned, Prepared
from .product import Product

_MOST_PLANS = 4096


class _Entry(NamedTuple):
    run: Prepared
    # The key holds the ids of the product and of the operands' packings, so they must stay alive.
    kept: tuple[object, ...]


plans: dict[bytes | None, _Entry] = {}


def key_of(product: Product, call: Call) -> bytes | None:
    """Returns None unless kernels can take the call's arguments as they are."""
    with DisableTorchFunction():
        return signature(product, call)


def launch(product: Product, call: Call) -> Tensorlike:
    """Runs a checked call on real tensors, and plans it if it is the first of its kind."""
    key = key_of(product, call)
    if (entry := plans.get(key)) is None:
        contents = [getattr(x, "_contents", None) for _, x in call.tensors()]
        kept = (product, *(each.packing for each in contents if each is not None))
        entry = _Entry(Planned(product, call, call.a.device).prepared(), kept)
        if key is not None:
            for oldest in list(plans)[: _MOST_PLANS // 8] if len(plans) >= _MOST_PLANS else ():
                plans.pop(oldest, None)
            plans[key] = entry
    return entry.run(call)
