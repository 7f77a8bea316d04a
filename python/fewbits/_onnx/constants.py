"""Works out the parts of an exported graph that depend only on the model's own tensors."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

# These run a subgraph once, on their last arguments.
_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


class Constants:
    def __init__(self, module: GraphModule, state: Mapping[Node, torch.Tensor]) -> None:
        self._state = state
        # A subgraph's placeholder stands for a node of the graph around it.
        self._outer: dict[Node, Node] = {}
        nodes = list(self._walk(module))
        written = {each for node in nodes for each in self._written_by(node)}
        self._known: set[Node] = set()
        for node in nodes:
            if node not in written and self._follows_from_known(node):
                self._known.add(node)

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node in self._known

    def value(self, node: Node) -> Any:
        """Nothing is kept, so that only one weight's floats exist at a time."""
        found: dict[Node, Any] = {}

        def visit(node: Any) -> Any:
            if node in self._state:
                return self._state[node]
            if node in self._outer:
                return visit(self._outer[node])
            if node not in found:
                found[node] = node.target(*map_arg(node.args, visit), **map_arg(node.kwargs, visit))
            return found[node]

        with torch.no_grad():
            return visit(node)

    def source(self, node: Node) -> Node | None:
        """Returns the model's tensor from which a constant is made, by way of first arguments."""
        while node not in self._state:
            if node not in self._outer and not node.all_input_nodes:
                return None
            node = self._outer.get(node) or node.all_input_nodes[0]
        return node

    def _walk(self, module: GraphModule) -> Iterator[Node]:
        for node in module.graph.nodes:
            yield node
            if getattr(node.target, "__name__", None) in _WRAPPERS:
                (name,) = [x.target for x in node.all_input_nodes if x.op == "get_attr"]
                inner: Any = module.get_submodule(name)
                placeholders = inner.graph.find_nodes(op="placeholder")
                self._outer.update(zip(placeholders[::-1], node.args[::-1], strict=False))
                yield from self._walk(inner)

    def _follows_from_known(self, node: Node) -> bool:
        if node.op == "placeholder":
            return node in self._state or self._outer.get(node) in self._known
        target = node.target
        is_pure = target is operator.getitem or (
            isinstance(target, torch._ops.OpOverload)
            and torch.Tag.nondeterministic_seeded not in target.tags
        )
        return is_pure and all(each in self._known for each in node.all_input_nodes)

    def _written_by(self, node: Node) -> Iterator[Node]:
        """Yields what the node writes to, and all that this may be a view of."""
        if not isinstance(node.target, torch._ops.OpOverload):
            return
        for index, argument in enumerate(node.target._schema.arguments):
            if not (argument.alias_info and argument.alias_info.is_write):
                continue
            x = node.args[index] if index < len(node.args) else node.kwargs.get(argument.name)
            while isinstance(x, Node):
                yield x
                is_view = x.target is operator.getitem or getattr(x.target, "is_view", False)
                x = x.args[0] if is_view else self._outer.get(x)
