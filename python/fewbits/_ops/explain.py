"""Says what a call would run."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar

import torch

from .apart import AnyPlanned, plan
from .arguments import checked, under_autocast
from .call import Call
from .product import Request

# While `explain` calls a compiled function, each of our back end's graphs leaves its reports here.
graph_reports: ContextVar[dict[int, list[str]] | None] = ContextVar("graph_reports", default=None)


def explain(function: Callable[..., object], *arguments: object, **keywords: object) -> str:
    """Says which kernels `function(*arguments, **keywords)` runs, and why no faster one does.

    It lists every kernel and copy of the call in order, and multiplies nothing. A model that was
    compiled with the back end "fewbits" is called once instead. The text then says what was fused,
    why no more was, and where a whole weight is decoded.

    Args:
        function: `linear`, `matmul`, a convolution such as `conv2d`, or a plan. It may also be a
            compiled model, or a function that calls one.
        arguments, keywords: those of the call.

    >>> x, w = torch.randn(16, 64), fb.quantize(torch.randn(32, 64), "int8:row")
    >>> "quantizes input to int8:row" in fb.explain(fb.linear, x, w, in_scheme="int8:row")
    True
    """
    if hasattr(function, "can_implement") and hasattr(function, "kernel"):
        return str(function.kernel(*arguments, **keywords))
    describe = getattr(function, "_describe", None)
    if describe is None:
        return _explain_compiled(function, arguments, keywords)
    named = inspect.signature(function).bind(*arguments, **keywords).arguments
    return str(planned(describe(**named))[0].kernel())


def _explain_compiled(
    function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object]
) -> str:
    seen: dict[int, list[str]] = {}
    lacks_inputs = isinstance(function, torch.nn.Module) and not (arguments or keywords)
    # One of torch's own operators cannot be calling a compiled model, so it is not run.
    if callable(function) and not (lacks_inputs or inspect.isbuiltin(function)):
        token = graph_reports.set(seen)
        try:
            function(*arguments, **keywords)
        finally:
            graph_reports.reset(token)
    if not seen:
        name = getattr(function, "__name__", type(function).__name__)
        raise TypeError(
            f"explain: function is {name}; it must be linear, matmul, a convolution or a plan, or "
            "else be compiled with backend='fewbits' and come with the arguments of a call"
        )
    return "\n".join(text for reports in seen.values() for text in reports)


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
