"""Traces a function with torch.fx, or under torch.compile with Dynamo, into a Graph."""

import functools
import inspect
import itertools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from .._formats import to_text
from .._runtime import constant_when_traced
from .graph import Argument, Graph, Ref, Span, Step
from .lowering import lowered

OWNERS = {"operator": operator, "functional": F, "torch": torch, "special": torch.special}
_IN_PLACE = {f"i{name}": name for name in ("add", "sub", "mul", "truediv", "pow", "xor")}
_IN_PLACE |= {"iand": "and_", "ior": "or_"}
# These have no bearing on the values, if a call has them at all.
_IDLE_KEYWORDS = ("inplace", "_stacklevel", "cudnn_enable")
_QUANTIZING = ("x", "scheme", "scale", "zero_point", "global_scale", "rounding", "overflow")
_QUANTIZING_DEFAULTS = {"offset": 0, "random_bits": 32, "clip_grad": False, "out_dtype": None}
_CAPTURED = "it uses a tensor that is not one of its arguments; pass that tensor in `inputs`"
# Each of these may return its argument's own memory.
_ALIASING = {"float", "half", "bfloat16", "bool", "to", "type", "type_as"}
_ALIASING |= {"contiguous", "detach", "pos", "positive"}


class _Proxy(fx.Proxy):
    """Unlike fx's own, it records `x += y` as the write that it is."""

    def __setitem__(self, index: object, value: object) -> None:
        raise ValueError("it assigns to elements of a tensor; use torch.where or masked_fill")

    def __float__(self) -> float:
        raise ValueError(
            "it takes a tensor or a size as a Python number, as math's functions do; use torch's "
            "functions or `**`"
        )


def _writing(function: Callable[..., object]) -> Callable[[_Proxy, object], fx.Proxy]:
    return lambda x, y: x.tracer.create_proxy("call_function", function, (x, y), {})


for _name in _IN_PLACE:
    setattr(_Proxy, f"__{_name}__", _writing(getattr(operator, _name)))


class _Tracer(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            raise ValueError(_CAPTURED)
        if isinstance(a, numbers.Real) and not isinstance(a, int):
            return float(a)
        return super().create_arg(a)

    def to_bool(self, obj: fx.Proxy) -> bool:
        raise ValueError("it branches on a tensor's value; use torch.where")


def traced(function: Callable[..., object], count: int) -> str:
    """Returns the text of a function of `count` tensors. A ValueError says why it has none."""
    tracer = _Tracer(fx.Graph())
    arguments = [tracer.create_proxy("placeholder", f"v{index}", (), {}) for index in range(count)]
    try:
        # Proxies need __torch_function__, which is off within our tensors' own handlers.
        with torch._C._EnableTorchFunction():
            results = tracer.create_arg(function(*arguments))
    except (fx.proxy.TraceError, TypeError, RuntimeError) as error:
        raise ValueError(f"tracing it with {count} tensors failed: {error}") from error
    return _checked(_graph_between([each.node for each in arguments], results))


def _checked(graph: Graph) -> str:
    text = to_text(graph)
    lowered(text)
    return text


def _graph_between(arguments: Sequence[fx.Node], results: Any) -> Graph:
    """Reads the nodes that follow the arguments in their graph."""
    refs: dict[fx.Node, Argument] = {node: Ref(i) for i, node in enumerate(arguments)}
    steps: list[Step] = []
    # A value may share memory with an earlier one. After a write to either, the other is unknown.
    memories: dict[Argument, Argument] = {}
    unknown: set[fx.Node] = set()

    def read(x: Any) -> Argument:
        if isinstance(x, fx.Node) and x in unknown:
            raise ValueError(
                "it reads a tensor after writing in place to a cast or a view of it; write a new "
                "tensor instead"
            )
        if isinstance(x, fx.Node):
            return refs[x] if x in refs else _number_of(x)
        if isinstance(x, slice) and x.step is None:
            return Span(x.start, x.stop)
        if isinstance(x, tuple | list):
            return tuple(map(read, x))
        return x if isinstance(x, int | float | str | torch.dtype | None) else repr(x)

    latest_first = reversed(arguments[-1].graph.nodes)
    for node in list(itertools.takewhile(lambda x: x is not arguments[-1], latest_first))[::-1]:
        if _is_number(node):
            continue
        step, is_in_place = _step_of(node, read)
        steps.append(step)
        made = Ref(len(arguments) + len(steps) - 1)
        source = step.arguments[0] if step.arguments else None
        if is_in_place or step.name in _ALIASING:
            memories[made] = memories.get(source, source)
        for each, ref in refs.items() if is_in_place else ():
            if ref == source:
                refs[each] = made
            elif memories.get(ref, ref) == memories[made]:
                unknown.add(each)
        refs[node] = made
    is_tuple = isinstance(results, tuple | list)
    found = [read(each) for each in (results if is_tuple else [results])]
    tensors = tuple(each for each in found if isinstance(each, Ref))
    if not found or len(tensors) < len(found):
        raise ValueError("it must return a tensor, or a tuple of tensors")
    return Graph(len(arguments), tuple(steps), tensors, is_tuple)


def _step_of(node: fx.Node, read: Callable[[Any], Argument]) -> tuple[Step, bool]:
    """Returns the step, and whether the call changes its first argument."""
    owner, name = ("method", str(node.target)) if node.op == "call_method" else _named(node.target)
    count = _count_before_inplace(node.target)
    arguments = tuple(map(read, node.args[:count]))
    keywords = {key: read(x) for key, x in node.kwargs.items() if key not in _IDLE_KEYWORDS}
    is_in_place = bool(node.kwargs.get("inplace") or (count and any(node.args[count:])))
    if owner == "operator":
        name, is_in_place = _IN_PLACE.get(name, name), name in _IN_PLACE
    elif name.endswith("_") and not name.endswith("__"):
        name, is_in_place = name[:-1], True
    if name == "fake_quantize":
        named = dict(zip(_QUANTIZING, arguments, strict=False)) | keywords
        arguments = named.pop("x"), named.pop("scheme")
        keywords = {key: x for key, x in named.items() if x != _QUANTIZING_DEFAULTS.get(key)}
    return Step(owner, name, arguments, tuple(sorted(keywords.items()))), is_in_place


@functools.lru_cache(maxsize=1024)
def _count_before_inplace(function: Any) -> int | None:
    """Torch's modules pass `inplace` by position, and it is always the last argument."""
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    return names.index("inplace") if "inplace" in names else None


@functools.lru_cache(maxsize=1024)
def _named(function: Any) -> tuple[str, str]:
    name = getattr(function, "__name__", repr(function)).partition(".")[0]
    if function is getattr or name == "fake_quantize":
        return "builtin", name
    name = {"log_sigmoid": "logsigmoid", "_threshold": "threshold"}.get(name, name)
    name = name.removeprefix("special_")
    for owner, module in OWNERS.items():
        if getattr(module, name, None) is function:
            return owner, name
    raise ValueError(f"{name} cannot be fused")


# Dynamo has traced the function into the graph that it is building, and these read it from there.


def _is_number(node: fx.Node) -> bool:
    """Says whether Dynamo made the node for a number, which may be one that it takes to vary."""
    example = node.meta.get("example_value")
    is_filled = node.target is torch.full and node.args[0] == ()
    return is_filled or isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)


def _number_of(node: Any) -> int | float:
    if not isinstance(node, fx.Node):
        return node
    if not _is_number(node):
        raise ValueError(_CAPTURED)
    if node.target is torch.full:
        return _number_of(node.args[1])
    # Asking for the value makes Dynamo guard on it.
    example = node.meta["example_value"]
    return float(example) if isinstance(example, torch.SymFloat) else int(example)


# Dynamo compiles under a lock, and takes each entry out before it lets go.
_outcomes: list[tuple[str, str]] = []


def _read_from_dynamo(context: Any) -> None:
    def nodes(name: str) -> Any:
        proxies = context.get_local(name).as_proxy()
        return fx.node.map_aggregate(proxies, lambda x: getattr(x, "node", x))

    try:
        _outcomes.append((_checked(_graph_between(nodes("arguments"), nodes("results"))), ""))
    except ValueError as error:
        _outcomes.append(("", str(error)))


@constant_when_traced
def _take_outcome() -> tuple[str, str]:
    return _outcomes.pop()


def traced_by_dynamo(function: Callable[..., object], count: int, row_length: int) -> str:
    """Does what `traced` does, in code that Dynamo is reading.

    Dynamo then guards on all that the function reads. The stand-ins have no memory, and a compiler
    drops what was computed from them.
    """
    arguments = [torch.empty(row_length, device="meta") for _ in range(count)]
    results = function(*arguments)
    torch._dynamo.comptime.comptime(_read_from_dynamo)
    text, fault = _take_outcome()
    if fault:
        raise ValueError(fault)
    del results
    return text
