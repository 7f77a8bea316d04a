"""Rounds a tensor that is known only at run time, by QuantizeLinear and DequantizeLinear."""

import torch
from onnx_ir import DataType

from .._formats import Float, Int
from .._quant import KEEP_INFINITY, PROPAGATE, Given, Recipe, is_float, packing_of
from . import scales
from .blocks import Blocks
from .elements import FLOATS, OUTPUT_DTYPE_OPSET, container_of, element_of, is_float_cast, refusal
from .nodes import Nodes

_SATURATING = ("saturate", KEEP_INFINITY, PROPAGATE)


def rounded(nodes: Nodes, x: torch.Tensor, recipe: Recipe, given: Given) -> torch.Tensor:
    """Returns the float32 values of `fake_quantize`. A zero point known to be 0 is that number."""
    scheme, format = recipe.scheme, recipe.scheme.element
    if is_float_cast(scheme):
        _check_options(recipe, x)
        narrow = nodes.cast(x.float().clamp(format.min, format.max), FLOATS[format])
        return nodes.cast(narrow, DataType.FLOAT)
    element = element_of(scheme, is_float(given.zero_point))
    _check_options(recipe, x)
    x, blocks = x.float(), _blocks_of(x, recipe, given)
    scale, zero = x.new_ones(blocks.grid), None
    if scheme.block is not None:
        scale, zero = scales.chosen(recipe, x, blocks, given)
    zero = None if isinstance(given.zero_point, int) else zero
    # onnxruntime drops a ReLU before a node with a float zero point, so floats must have none.
    opset = OUTPUT_DTYPE_OPSET if isinstance(format, Float) else element.opset
    nodes.require(max(opset, element.opset, blocks.opset), scheme)

    # It also rewrites the layer before a fixed scale, in ways that are sound only for 8 bits.
    is_misread = isinstance(format, Int) and format.bits != 8 and given.scale is not None
    # QuantizeLinear adds the zero point after rounding, and uses every code of its type.
    adds_first = zero is not None and scheme.zero_point is True
    if adds_first or is_misread or container_of(format) != format:
        # The nodes then get values that are rounded already, which they leave as they are.
        step, shift = blocks.spread(scale), 0.0 if zero is None else blocks.spread(zero)
        codes = (x / step + shift).round() if adds_first else (x / step).round() + shift
        x = (codes.clamp(format.min, format.max) - shift) * step

    kind = element.type
    if zero is not None and kind is DataType.INT8:
        # The values are the same. onnxruntime makes this change itself, but wrongly from opset 21.
        kind, zero = DataType.UINT8, zero + 128
    zero = None if zero is None else blocks.for_onnx(zero)
    return nodes.pair(x, blocks.for_onnx(scale), zero, kind, blocks.attributes)


def _check_options(recipe: Recipe, x: torch.Tensor) -> None:
    if recipe.rounding != "nearest_even":
        raise refusal(recipe.scheme, f"it rounds to nearest even, and not by {recipe.rounding!r}")
    if recipe.overflow not in _SATURATING:
        raise refusal(recipe.scheme, f"it saturates, but overflow is {recipe.overflow!r}")
    if x.dtype is torch.float64:
        raise refusal(recipe.scheme, "it cannot quantize float64")


def _blocks_of(x: torch.Tensor, recipe: Recipe, given: Given) -> Blocks:
    """Blocks that are all given the same numbers count as one."""
    scheme, shape = recipe.scheme, tuple(x.shape)
    if scales.is_one(given.scale) and (not scheme.zero_point or scales.is_one(given.zero_point)):
        return Blocks(shape, (None,) * len(shape))
    return Blocks.of(shape, packing_of(scheme, shape, range(len(shape))).extents)
