"""Records where a model's values come from and go to, as a graph of its modules' ports."""

import collections
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ..._tensor import tensors_among
from .._layers.products import PRODUCTS, Function, asks_about_layout
from .._layers.weight_tensor import Arguments, Keywords

# A product is the result of a convolution or of F.linear, on a layer's own weight and bias.
INPUT, OUTPUT, PRODUCT = "input", "output", "product"


class Port(NamedTuple):
    """A module's first argument, its result or its product.

    With no module it stands for any other code, and `role` may then say why that is not known.
    """

    module: nn.Module | None
    role: str


ELSEWHERE = Port(None, "")


class Flow:
    """An edge means that a value may pass unchanged from one port to the other.

    Args:
        layers: those whose products are followed.
        sealed: the modules that are not looked into, such as the batch norms.

    Attributes:
        exposed: the layers and sealed modules whose tensors other code uses.
        ranks: the ranks of the real inputs that each sealed module got.
    """

    def __init__(self, layers: Collection[nn.Module], sealed: Collection[nn.Module]) -> None:
        self.layers, self.sealed = set(layers), set(sealed)
        self.exposed: set[nn.Module] = set()
        self.ranks: dict[nn.Module, set[int]] = collections.defaultdict(set)
        self._next: dict[Port, dict[Port, None]] = collections.defaultdict(dict)
        self._previous: dict[Port, dict[Port, None]] = collections.defaultdict(dict)

    def link(self, source: Port, reader: Port) -> None:
        self._next[source][reader] = self._previous[reader][source] = None

    def tap(self, port: Port, other: Port = ELSEWHERE) -> None:
        """Notes that other code may read what passes this port, or put a value in its place."""
        self.link(port, other)
        self.link(other, port)

    def sources(self, port: Port) -> list[Port]:
        return self._ends(port, self._previous)

    def readers(self, port: Port) -> list[Port]:
        return self._ends(port, self._next)

    def _ends(self, start: Port, edges: Mapping[Port, Collection[Port]]) -> list[Port]:
        ends: list[Port] = []
        seen, waiting = {start}, [start]
        while waiting:
            for port in edges.get(waiting.pop(), ()):
                if port not in seen:
                    seen.add(port)
                    is_end = port.module is None or port.role == PRODUCT
                    (ends if is_end or port.module in self.sealed else waiting).append(port)
        return ends


class Recorder(TorchFunctionMode):
    """Adds to a flow what the code that runs under it does with each value."""

    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow = flow
        self._owners = {
            id(tensor): module
            for module in (*flow.layers, *flow.sealed)
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        }
        # A value is held weakly, so one that is alive after a run has been kept by other code.
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Port]] = {}
        self._passed: set[int] = set()

    def compute(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        return func(*args, **kwargs)

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        layer, is_question = self._layer_of(func, args, kwargs), asks_about_layout(func)
        for x in tensors_among(args, kwargs):
            owner = self._owners.get(id(x))
            # A layer's tensors keep their shapes, but a batch norm loses its own.
            if owner not in (None, layer) and (not is_question or owner in self.flow.sealed):
                assert owner is not None
                self.flow.exposed.add(owner)
            if not is_question:
                self.flow.link(self.port_of(x), ELSEWHERE)
        result = self.compute(func, args, kwargs)
        return result if layer is None else self.named(result, Port(layer, PRODUCT))

    def _layer_of(self, func: Function, args: Arguments, kwargs: Keywords) -> nn.Module | None:
        """Returns the layer whose own product this call is, if any."""
        product = PRODUCTS.get(func)
        if product is None or not (product.window_axes or func is F.linear):
            return None
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        layer = self._owners.get(id(given.get("weight")))
        if layer is None or layer not in self.flow.layers or id(given.get("input")) in self._owners:
            return None
        is_own = all(given.get(name) is layer._parameters[name] for name in ("weight", "bias"))
        return layer if is_own and _runs(layer, product.is_transposed, given, args) else None

    def named(self, x: Any, port: Port) -> Any:
        """Notes that `x` comes from this port, and returns it."""
        if isinstance(x, torch.Tensor):
            self._values[id(x)] = weakref.ref(x), port
            self._passed.discard(id(x))
        return x

    def port_of(self, x: object) -> Port:
        held, port = self._values.get(id(x), (None, ELSEWHERE))
        return port if held is not None and held() is x else ELSEWHERE

    def call(self, module: nn.Module, run: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records a call of a module that is not followed here. `run` gives its result."""
        first = args[0] if args else None
        is_plain = len(args) + len(kwargs) == 1 or module not in self.flow.sealed
        self.flow.link(self.port_of(first) if is_plain else ELSEWHERE, Port(module, INPUT))
        # Two results of a folded norm would share their memory, which either might be written to.
        others = args if id(first) in self._passed or not is_plain else args[1:]
        for x in tensors_among(others, kwargs):
            self.flow.link(self.port_of(x), ELSEWHERE)
        for x in () if isinstance(first, torch.Tensor) else tensors_among([first], {}):
            self.flow.link(self.port_of(x), ELSEWHERE)
        self.flow.exposed.update(
            self._owners[id(x)] for x in tensors_among(args, kwargs) if id(x) in self._owners
        )
        self._passed.add(id(first))
        with torch._C.DisableTorchFunction():
            return self.named(run(), Port(module, OUTPUT))

    def finish(self) -> None:
        """Ends a run. Any value that is still alive may be read by anything."""
        for held, port in self._values.values():
            if held() is not None:
                self.flow.link(port, ELSEWHERE)
        self.forget()

    def forget(self) -> None:
        self._values.clear()
        self._passed.clear()


def _runs(layer: nn.Module, is_transposed: bool, given: Keywords, args: Arguments) -> bool:
    """Says whether a call takes the weight's outputs to lie where the layer has them."""
    if not getattr(layer, "transposed", False):
        return not is_transposed
    return is_transposed and (args[6] if len(args) > 6 else given.get("groups", 1)) == layer.groups
