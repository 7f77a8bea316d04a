"""Puts ONNX's nodes and constants into a graph that torch is tracing.

Torch lacks most of the narrow types, and fixes the opset before it sees the model. So each node is
traced in a domain of ours with a float32 result, and `finish` makes it a standard one.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from .._formats import Scheme
from .elements import OUTPUT_DTYPE_OPSET, Inexpressible

_DOMAIN = "fewbits"


class Nodes:
    """Holds what one export has gathered."""

    def __init__(self, stated_opset: int | None) -> None:
        self.stated_opset = stated_opset
        # This is the least opset that has all the nodes. It is 0 while there are none.
        self.opset = 0
        self._constants: dict[str, ir.Tensor] = {}

    def require(self, opset: int, scheme: Scheme) -> None:
        if self.stated_opset is not None and self.stated_opset < opset:
            raise Inexpressible(
                f"opset_version is {self.stated_opset}, but the scheme {scheme} needs {opset}"
            )
        self.opset = max(self.opset, opset)

    def add(
        self,
        operator: str,
        inputs: Sequence[torch.Tensor],
        result: ir.DataType,
        attributes: Mapping[str, int] | None = None,
    ) -> torch.Tensor:
        """Adds a node whose result has the shape of its first input."""
        x = inputs[0]
        return self._traced(operator, inputs, {**(attributes or {})}, result, x.shape, x.device)

    def cast(self, x: torch.Tensor, to: ir.DataType) -> torch.Tensor:
        return self.add("Cast", [x], to, {"to": int(to)})

    def pair(
        self,
        x: torch.Tensor,
        scale: torch.Tensor,
        zero: torch.Tensor | None,
        kind: ir.DataType,
        attributes: Mapping[str, int],
    ) -> torch.Tensor:
        """Quantizes and dequantizes."""
        if zero is None:
            attributes, zero = {**attributes, "lacks_zero_point": 1}, torch.zeros_like(scale)
        factors = scale, self.cast(zero, kind)
        codes = self.add("QuantizeLinear", [x, *factors], kind, attributes)
        return self.add("DequantizeLinear", [codes, *factors], ir.DataType.FLOAT, attributes)

    def constant(
        self, name: str, array: np.ndarray, kind: ir.DataType, device: torch.device
    ) -> torch.Tensor:
        """Adds an initializer. `array` has one entry for each element, which may be its bits."""
        array = np.asarray(array, order="C")
        # A weight that is tied, or rounded at each use, is stored once.
        key = f"{kind.name} {array.shape} {hashlib.sha256(array.data).hexdigest()}"
        self._constants.setdefault(key, ir.Tensor(array, kind, name=name))
        return self._traced("Constant", [], {"key": key}, kind, array.shape, device)

    def _traced(
        self,
        operator: str,
        inputs: Sequence[torch.Tensor],
        attributes: Mapping[str, int | str],
        result: ir.DataType,
        shape: Sequence[int],
        device: torch.device,
    ) -> torch.Tensor:
        self.opset = max(self.opset, 1)
        return torch.onnx.ops.symbolic(
            f"{_DOMAIN}::{operator}",
            inputs,
            {**attributes, "result": int(result)},
            dtype=torch.float32,
            shape=shape,
            version=1,
        ).to(device)

    def finish(self, model: ir.Model) -> None:
        """Makes our nodes standard ones. The model must have its final opset, and no functions."""
        graph, opset = model.graph, model.opset_imports[""]
        initializers: dict[str, ir.Value] = {}
        for node in [each for each in graph.all_nodes() if each.domain == _DOMAIN]:
            (result,) = node.outputs
            result.dtype = kind = ir.DataType(node.attributes.pop("result").as_int())
            # An older opset needs a zero point of 0, which tells it the type.
            if node.attributes.pop("lacks_zero_point", None) and opset >= OUTPUT_DTYPE_OPSET:
                node.resize_inputs(2)
                if node.op_type == "QuantizeLinear":
                    node.attributes.add(ir.AttrInt64("output_dtype", int(kind)))
            if node.op_type != "Constant":
                node.domain, node.version = "", opset
                continue
            key = node.attributes["key"].as_string()
            if key not in initializers:
                initializers[key] = _initializer(graph, self._constants[key])
            result.replace_all_uses_with(initializers[key], replace_graph_outputs=True)
            assert node.graph is not None
            node.graph.remove(node, safe=True)
        model.opset_imports.pop(_DOMAIN, None)
        needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
        model.ir_version = max(model.ir_version, needed)
        RemoveUnusedNodesPass()(model)
        NameFixPass()(model)


def _initializer(graph: ir.Graph, tensor: ir.Tensor) -> ir.Value:
    while tensor.name in graph.initializers:
        tensor.name = f"{tensor.name}_"
    value = ir.Value(
        name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor
    )
    graph.register_initializer(value)
    return value
