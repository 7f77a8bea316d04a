"""Says what a call would run."""

import inspect
from collections.abc import Callable

import torch

from .apart import AnyPlanned, plan
from .arguments import checked, under_autocast
from .call import Call
from .product import Request


def explain(function: Callable[..., object], *arguments: object, **keywords: object) -> str:
    """Says which kernels `function(*arguments, **keywords)` runs, and why no faster one does.

    It lists every kernel and copy of the call in order, and multiplies nothing.

    Args:
        function: `linear`, `matmul`, a convolution such as `conv2d`, or a plan.
        arguments, keywords: those of the call.

    >>> x, w = torch.randn(16, 64), fb.quantize(torch.randn(32, 64), "int8:row")
    >>> "quantizes input to int8:row" in fb.explain(fb.linear, x, w, in_scheme="int8:row")
    True
    """
    if hasattr(function, "can_implement") and hasattr(function, "kernel"):
        return str(function.kernel(*arguments, **keywords))
    describe = getattr(function, "_describe", None)
    if describe is None:
        raise TypeError(
            f"explain: function is {function!r}; it must be linear, matmul, a convolution or a plan"
        )
    named = inspect.signature(function).bind(*arguments, **keywords).arguments
    return str(planned(describe(**named))[0].kernel())


def planned(request: Request, has_stand_ins: bool = False) -> tuple[AnyPlanned, Call]:
    """Returns a request's plan and its checked call. Stand-ins have no memory and no device."""
    product, given, fields = request
    product, call = under_autocast(product.configured(**fields), given)
    casts = [name for name in "ab" if getattr(call, name) is not getattr(given, name)]
    with torch.no_grad():
        call = checked(product, call, has_stand_ins)
        if call.a.device.type == "meta" and not has_stand_ins:
            raise ValueError(
                f"{product.function}: {product.name_of('a')} is on meta, so no kernel would run"
            )
        return plan(product, call, None if has_stand_ins else call.a.device, casts), call
