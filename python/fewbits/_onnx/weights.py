"""Stores a packed tensor as initializers, which a DequantizeLinear node decodes."""

from collections.abc import Callable

import numpy as np
import torch
from onnx_ir import DataType

from .._formats import BF16, E8M0, F32, Int
from .._tensor import structure
from .._tensor.tensor import LEVEL_DTYPES, QuantizedTensor
from .blocks import Blocks
from .elements import ELEMENTS, FLOATS, element_of, is_float_cast
from .nodes import Nodes

# It adds the nodes to the graph that is being traced, and returns their float32 result.
Tracer = Callable[[], torch.Tensor]


def stored(nodes: Nodes, name: str, q: QuantizedTensor, transposes: bool) -> Tracer:
    """Reads the buffers at once, since real tensors cannot be used while torch is tracing."""
    scheme, device = q.scheme, q.device
    q = structure.permute(q, (1, 0)) if transposes else q
    if is_float_cast(scheme):
        return _floats(nodes, name, q.dequantize(torch.float32), FLOATS[scheme.element])
    element = element_of(scheme, q._packing.float_zero_points)
    blocks = Blocks.of(tuple(q.shape), q._packing.extents)
    nodes.require(max(element.opset, blocks.opset), scheme)
    is_signed = isinstance(scheme.element, Int) and scheme.element.signed
    carrier = f"{'i' if is_signed else 'u'}{max(scheme.element.bits // 8, 1)}"

    def integers(part: str, values: torch.Tensor) -> Tracer:
        array = values.cpu().numpy().astype(carrier, order="C")
        return lambda: nodes.constant(f"{name}.{part}", array, element.type, device)

    parts = [integers("codes", q.codes()), _scales(nodes, name, q, blocks)]
    if q.zero_point is not None:
        parts.append(integers("zero_points", blocks.for_onnx(q.zero_point)))
    return lambda: nodes.add(
        "DequantizeLinear", [part() for part in parts], DataType.FLOAT, blocks.attributes
    )


def plain(nodes: Nodes, name: str, x: torch.Tensor) -> Tracer:
    """Stores numbers that were read from a packed tensor, such as its scales."""
    values, dtype = _floats(nodes, name, x.float(), DataType.FLOAT), x.dtype
    return lambda: values().to(dtype)


def _scales(nodes: Nodes, name: str, q: QuantizedTensor, blocks: Blocks) -> Tracer:
    """Keeps the scales in their own format, where ONNX has it."""
    one = torch.ones((), device=q.device)
    if q.scale is None:
        return _floats(nodes, f"{name}.scales", one, DataType.FLOAT)
    format, scales = q.scheme.scale_format, blocks.for_onnx(q.scale.float())
    has_global = q.global_scale is not None
    top = one if q.global_scale is None else q.global_scale
    above = _floats(nodes, f"{name}.global_scale", top, DataType.FLOAT)
    if format in ELEMENTS and format in LEVEL_DTYPES and not isinstance(format, Int):
        element, device = ELEMENTS[format], q.device
        nodes.require(element.opset, q.scheme)
        codes = _bits(scales.to(LEVEL_DTYPES[format]))
        return lambda: nodes.add(
            "DequantizeLinear",
            [nodes.constant(f"{name}.scales", codes, element.type, device), above()],
            DataType.FLOAT,
        )
    # ONNX's own e8m0 would need opset 24, and bfloat16 holds all of its values.
    kind = FLOATS.get(BF16 if format == E8M0 else format, FLOATS[F32])
    below = _floats(nodes, f"{name}.scales", scales, kind)
    return (lambda: below() * above()) if has_global else below


def _floats(nodes: Nodes, name: str, x: torch.Tensor, kind: DataType) -> Tracer:
    """`kind` must hold the values exactly."""
    device = x.device
    if kind is DataType.FLOAT:
        array = x.cpu().numpy()
        return lambda: nodes.constant(name, array, kind, device)
    bits = _bits(x.half() if kind is DataType.FLOAT16 else x.bfloat16())
    array = bits.view(np.float16) if kind is DataType.FLOAT16 else bits
    return lambda: nodes.cast(nodes.constant(name, array, kind, device), DataType.FLOAT)


def _bits(x: torch.Tensor) -> np.ndarray:
    return x.cpu().view(torch.uint8 if x.itemsize == 1 else torch.uint16).numpy()
