"""Adds and replaces the nodes of a graph, and keeps their fake values right."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ..._quant import Packing, inverse, memory_order
from ..._tensor import Form
from .nodes import CLONE, RESTORES_STRIDES, aten, unrestored, value
from .products import OPERATOR, Packed, ProductNode

# A new node takes these from the one that it stands in for, so that reports and profiles name it.
_ORIGINS = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace")
_FORMATS = {(0, 2, 3, 1): torch.channels_last, (0, 2, 3, 4, 1): torch.channels_last_3d}


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._fake_mode: Any = detect_fake_mode([value(node) for node in graph.nodes])
        self._origin: dict[str, Any] = {}

    def products(self) -> list[Node]:
        """Lists the nodes of our products in order."""
        return sorted(self.graph.find_nodes(op="call_function", target=OPERATOR))

    def layers(self) -> Iterator[ProductNode]:
        """Describes each product as it is when its turn comes, unless it is gone by then."""
        for node in self.products():
            if not node._erased and (found := ProductNode.of(node)).is_layer:
                yield found

    @contextlib.contextmanager
    def before(self, node: Node) -> Iterator[None]:
        outer = self._origin
        self._origin = {key: node.meta[key] for key in _ORIGINS if key in node.meta}
        with self.graph.inserting_before(node):
            yield
        self._origin = outer

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta.update(self._origin)
        self._evaluate(node)
        return node

    def _evaluate(self, node: Node) -> None:
        target: Any = node.target
        args, kwargs = map_arg((node.args, node.kwargs), value)
        with self._fake_mode, enable_python_dispatcher(), torch.no_grad():
            node.meta["val"] = target(*args, **kwargs)
        if getattr(target, "namespace", None) == "fewbits":
            # Inductor gives our operators these very strides.
            node.meta["eager_input_vals"] = args, kwargs

    def call_for_list(self, target: Callable[..., Any], *args: Any) -> list[Node]:
        node = self.call(target, *args)
        return [self.call(operator.getitem, node, i) for i in range(len(value(node)))]

    def add(self, described: ProductNode) -> list[Node]:
        """Adds a product, which takes over the notes of the one that it was made from."""
        outputs = self.call_for_list(OPERATOR, *described.arguments())
        outputs[0].all_input_nodes[0].meta["fewbits"] = described.notes
        return outputs

    def update(self, described: ProductNode) -> None:
        """Changes a product where it stands. Its outputs must stay as they are."""
        unread = described.node.all_input_nodes
        described.node.args = described.arguments()
        self._evaluate(described.node)
        self.erase(unread)

    def replace(self, old: Node, new: Node) -> None:
        """Gives the readers of a result the same values, which lie as the old ones did."""
        restored = self.in_order(new, memory_order(value(old)))
        restored.meta[RESTORES_STRIDES] = restored is not new and restored.target is CLONE
        old.replace_all_uses_with(restored)

    def erase(self, nodes: Sequence[Node]) -> None:
        """Erases those that nothing reads, and then what only they read."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if not (node._erased or node.users or node.op != "call_function" or node.is_impure()):
                pending += node.all_input_nodes
                self.graph.erase_node(node)

    def in_order(self, node: Node, order: Sequence[int]) -> Node:
        """Returns the tensor with its axes dense in that order. Inductor fuses any copy."""
        order = tuple(order)
        for each in (unrestored(node), node):
            if value(each).permute(order).is_contiguous():
                return each
        node = unrestored(node)
        if order == tuple(range(len(order))) or order in _FORMATS:
            format = _FORMATS.get(order, torch.contiguous_format)
            return self.call(CLONE, node, memory_format=format)
        turned = self.call(aten.permute.default, node, list(order))
        dense = self.call(CLONE, turned, memory_format=torch.contiguous_format)
        return self.call(aten.permute.default, dense, list(inverse(order)))

    def packed(self, packing: Packing, buffers: Sequence[Node], like: Node) -> Packed:
        """Describes new buffers that hold the values of a node."""
        form = Form("", str(packing.scheme), packing.order, value(like).dtype)
        sizes = [
            int(size)
            if is_concrete_int(size)
            else self.call(aten.sym_size.int, buffers[0], packing.order.index(axis))
            for axis, size in enumerate(packing.shape)
        ]
        form = form._replace(float_zero_points=packing.float_zero_points)
        return Packed(form, tuple(buffers), tuple(sizes))


def has_known_size(packing: Packing) -> bool:
    """Says whether the shape of its codes gives away every size that may vary."""
    return packing.scheme.element.bits == 8 or is_concrete_int(packing.row_length)
