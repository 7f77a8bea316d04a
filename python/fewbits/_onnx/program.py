"""Rewrites an exported program, so that it has none of our tensors or operators.

Each quantized tensor becomes its float32 values, which a DequantizeLinear node gives. The targets
of the new nodes are Python functions. The exporter traces them when it decomposes the program.
"""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram, custom_ops  # noqa: F401 (it defines an operator)
from torch.fx import GraphModule, Node

from .._quant import operators
from .._quant.activations import is_activation
from .._quant.custom_ops import recipe_named
from .._tensor.tensor import LEVEL_DTYPES, QuantizedTensor
from . import weights
from .biases import float_bias
from .constants import Constants
from .elements import Inexpressible
from .graphs import (
    Arguments,
    arguments_of,
    is_linear_weight,
    is_quantized,
    layer_of,
    name_of,
    nodes_of,
)
from .nodes import Nodes
from .operators import TRANSLATIONS, given_in

# A constant that comes from one of these is stored in the file, and not computed by it.
_PACKING = ("_assemble", "quantize", "from_codes", "_fake_quantize")
_READING = ("_level", "_zero_point", "_global_scale_of", "_global_scale", "_codes")


def rewritten(program: ExportedProgram, nodes: Nodes) -> ExportedProgram:
    """Returns a copy, or the program itself if it has nothing of ours."""
    if not any(name_of(x) or is_quantized(x) for x in nodes_of(program.graph_module)):
        return program
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    program._graph_signature = copy.deepcopy(program.graph_signature)
    program._state_dict = {name: _ordinary(x) for name, x in program.state_dict.items()}
    _Rewriter(program, nodes).run()
    return program


def refuse_leftovers(program: ExportedProgram) -> None:
    for node in nodes_of(program.graph_module):
        if name := name_of(node):
            with _in_layer(layer_of(node)):
                raise Inexpressible(
                    f"fewbits::{name} is called where it has no ONNX form, as in an expression"
                )


class _Rewriter:
    def __init__(self, program: ExportedProgram, nodes: Nodes) -> None:
        self.program, self.nodes = program, nodes
        tensors = program.state_dict | program.constants
        placeholders = program.graph.find_nodes(op="placeholder")
        self.specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        self.state = {
            node: x
            for node, spec in self.specs.items()
            if isinstance(x := tensors.get(spec.target or ""), torch.Tensor)
        }
        self.constants = Constants(program.graph_module, self.state)
        # These weights serve more than linear layers, as tied embeddings do.
        self.used_otherwise = {
            self._key_of(node)
            for node in nodes_of(program.graph_module)
            if node in self.constants
            and (name_of(node) in _PACKING or (node in self.state and is_quantized(node)))
            and not is_linear_weight(node)
        }

    def run(self) -> None:
        module = self.program.graph_module
        ends = *self.specs, *module.graph.output_node().all_input_nodes
        if any(is_quantized(node) and node not in self.state for node in ends):
            raise Inexpressible(
                "an input or an output of the model is a QuantizedTensor: call .dequantize() on it"
            )
        # A node's constants come before it, so they are still as they were when it reads them.
        for node in reversed(list(nodes_of(module))):
            if node.op == "call_function" and not node.users and node in self.constants:
                node.graph.erase_node(node)
            elif node.op == "call_function":
                with _in_layer(layer_of(node)):
                    self._rewrite(node)
        for node, q in self.state.items():
            if isinstance(q, QuantizedTensor):
                self._replace_placeholder(node, q)
        self._drop_packed_state()
        for each in module.modules():
            if isinstance(each, GraphModule):
                each.recompile()

    def _rewrite(self, node: Node) -> None:
        name = name_of(node)
        if node in self.constants and _reads_buffers(node):
            key = f"{self._key_of(node)}.{node.name}"
            _retarget(node, weights.plain(self.nodes, key, self._value(node)))
        elif name is None:
            self._narrow_arguments(node)
        elif node in self.constants and name in _PACKING:
            self._store(node, name)
        elif name in TRANSLATIONS:
            self._translate(node, name)
        else:
            advice = ": call fewbits.nn.convert on it first" if name == "_layer" else ""
            raise Inexpressible(f"fewbits::{name} has no ONNX form at run time{advice}")

    def _narrow_arguments(self, node: Node) -> None:
        """One of torch's operators sees a quantized tensor's values in that tensor's dtype."""
        packed = [x for x in node.all_input_nodes if is_quantized(x)]
        if packed and getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            # ReLU does to the values what it does to the codes, but the file's weights are fixed.
            if node.target is torch.ops.aten.relu_.default and not self.constants.source(packed[0]):
                return
            raise Inexpressible(f"{node.target} writes in place with a QuantizedTensor")
        if packed and _adds_activations(node) and not any(x in self.constants for x in packed):
            dtype = node.meta["val"].dtype
            node.target = lambda a, b, alpha=1: (a.float() + b.float() * alpha).to(dtype)
            return
        if is_quantized(node) or not isinstance(node.target, torch._ops.OpOverload):
            return
        for x in packed:
            with node.graph.inserting_before(node):
                narrow = node.graph.call_function(torch.ops.aten.to.dtype, (x, x.meta["val"].dtype))
            narrow.meta = node.meta | {"val": None}
            node.replace_input_with(x, narrow)

    def _store(self, node: Node, name: str) -> None:
        if name != "_fake_quantize":
            _retarget(node, self._packed(node, self._value(node), torch.float32))
        else:
            named = {each: self._value(x) for each, x in arguments_of(node).items()}
            recipe = recipe_named(named["scheme"], named["rounding"], named["overflow"], False)
            packing, buffers = operators.quantize(named["x"], recipe, given_in(named))
            q = QuantizedTensor(packing, buffers, named["dtype"])
            values = self._packed(node, q, named["dtype"])
            _refuse_mask(node)
            _retarget(node, lambda: [values()])

    def _value(self, x: object) -> Any:
        return self.constants.value(x) if isinstance(x, Node) else x

    def _packed(self, node: Node, q: QuantizedTensor, dtype: torch.dtype) -> weights.Tracer:
        # Runtimes have kernels for a packed matrix only where MatMul takes it as it is stored.
        transposes = q.dim() == 2 and self._key_of(node) not in self.used_otherwise
        values = weights.stored(self.nodes, self._key_of(node), q, transposes)
        return lambda: values().to(dtype).t() if transposes else values().to(dtype)

    def _key_of(self, constant: Node) -> str:
        """Returns the name of the model's tensor that a constant comes from."""
        source = self.constants.source(constant)
        return str(self.specs[source].target) if source else constant.name

    def _translate(self, node: Node, name: str) -> None:
        named, layer, like = arguments_of(node), layer_of(node), node.meta.get("val")
        for key, x in named.items():
            if key.endswith("zero_point") and x in self.constants:
                zero = self._value(x)
                named[key] = x if zero.is_floating_point() or zero.any() else 0
        if name in ("multiply", "multiply_fused"):
            self._scale_biases(node, named)
        elif name == "_fake_quantize":
            _refuse_mask(node)
        elif name == "_quantize":
            _bypass_buffers(node)
        elif name == "_assemble" and not _are_fresh(node):
            raise Inexpressible("the codes of a QuantizedTensor are made at run time")
        dtypes = None if name == "_quantize" else _dtypes_of(like)

        def translated(**arguments: Any) -> Any:
            with _in_layer(layer):
                return _narrowed(TRANSLATIONS[name](self.nodes, arguments), dtypes)

        _retarget(node, translated, named)

    def _scale_biases(self, node: Node, named: dict[str, Any]) -> None:
        def scaled(b: Node, bias: Node | None) -> Node | None:
            return float_bias(node, b, bias, self.nodes, self.constants, self._key_of(b))

        named["bias"] = scaled(named["b"], named["bias"])
        if "more_b" in named:
            named["more_biases"] = list(map(scaled, named["more_b"], named["more_biases"]))

    def _replace_placeholder(self, node: Node, q: QuantizedTensor) -> None:
        graph, key = node.graph, str(self.specs[node].target)
        if node.users:
            with _in_layer(key.rpartition(".")[0]):
                values = self._packed(node, q, torch.float32)
            first = min(node.users)
            with graph.inserting_before(first):
                decoded = graph.call_function(values)
            decoded.meta = first.meta | {"val": None}
            node.replace_all_uses_with(decoded)
        graph.erase_node(node)
        self.program.graph_signature.input_specs.remove(self.specs[node])

    def _drop_packed_state(self) -> None:
        program = self.program
        program._state_dict, program._constants = (
            {name: x for name, x in tensors.items() if not isinstance(x, QuantizedTensor)}
            for tensors in (program.state_dict, program.constants)
        )


def _ordinary(x: torch.Tensor) -> torch.Tensor:
    """Returns a converted layer's float weight without its policy, which the graph has applied."""
    if isinstance(x, QuantizedTensor) or not hasattr(x, "_policy"):
        return x
    return torch.nn.Parameter(x.data, x.requires_grad)


def _adds_activations(node: Node) -> bool:
    """Such a sum is taken of float32 values, and narrowed only then."""
    return (
        node.target is torch.ops.aten.add.Tensor
        and node.meta["val"].dtype in (torch.float16, torch.bfloat16)
        and all(isinstance(x, Node) for x in node.args)
        and all(
            is_activation(x.meta["val"].scheme) for x in node.all_input_nodes if is_quantized(x)
        )
    )


def _reads_buffers(node: Any) -> bool:
    """Torch records `q.scale` as our operator, as an attribute, or as a view of bytes."""
    if node.target is torch.ops.aten.view.dtype:
        return node.args[1] in LEVEL_DTYPES.values()
    is_attribute = node.target is torch.ops.export.access_subclass_inner_tensor.default
    return name_of(node) in _READING or (is_attribute and is_quantized(node.args[0]))


def _refuse_mask(node: Node) -> None:
    for user in [each for each in node.users if each.args[1] != 0]:
        if user.users:
            raise Inexpressible("ONNX has no mask of the values that were clamped")
        node.graph.erase_node(user)


def _are_fresh(assemble: Node) -> bool:
    buffers: Any = assemble.args[0]
    return all(x.target is operator.getitem and name_of(x.args[0]) == "_quantize" for x in buffers)


def _bypass_buffers(quantize: Node) -> None:
    for buffer in list(quantize.users):
        if not all("buffers" in user.kwargs for user in buffer.users):
            raise Inexpressible("the model reads the buffers of a QuantizedTensor")
        buffer.replace_all_uses_with(quantize)
        quantize.graph.erase_node(buffer)


def _dtypes_of(like: Any) -> Any:
    """Returns the dtype of each result. That of a quantized one is None."""
    if isinstance(like, (tuple, list)):
        return [_dtypes_of(each) for each in like]
    return None if isinstance(like, QuantizedTensor) else like.dtype


def _narrowed(results: Any, dtypes: Any) -> Any:
    if isinstance(results, list):
        return [_narrowed(*pair) for pair in zip(results, dtypes, strict=False)]
    return results.to(dtypes or torch.float32)


def _retarget(node: Node, function: Callable[..., object], named: Arguments | None = None) -> None:
    node.target, node.args, node.kwargs = function, (), named or {}


@contextlib.contextmanager
def _in_layer(name: str) -> Iterator[None]:
    try:
        yield
    except Inexpressible as error:
        place = f"layer {name!r}" if name else "the model's own forward"
        raise Inexpressible(f"in {place}, {error.reason}") from None
