"""Describes tensors, quantized tensors and tensor views to the kernels."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._formats import Format, Int, scheme
from .._layout import TORCH_DTYPES, StridedLayout
from .._native import dtype, element
from .._quant import Grid, Packing, codec_of, native_codec
from .._tensor import QuantizedTensor
from .call import Raw, buffers_of
from .problem import CONSTANT, Axis, Element, Matrix, Operand, Shape, Storage

_FLOAT_STORAGES = {
    "f32": Storage.Float32,
    "f16": Storage.Float16,
    "bf16": Storage.Bfloat16,
    "f64": Storage.Float64,
    "tf32": Storage.Tfloat32,
}
_DTYPES_OF_TORCH = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


class Operands(NamedTuple):
    """These describe the tensors of a call, each on its own axes. D is what the kernel writes."""

    a: Operand
    b: Operand
    c: Operand | None
    bias: Operand | None
    d: Operand
    inputs: tuple[Operand | None, ...] = ()  # A number has None.
    more_results: tuple[Operand, ...] = ()


def describe(x: torch.Tensor, name: str, takes_masks: bool = False) -> Operand:
    """`name` is what messages call it, with the function's name in front."""
    if isinstance(x, QuantizedTensor):
        operand = describe_packing(x._packing)._replace(is_float16=x.dtype is torch.float16)
    elif isinstance(x, Raw):
        operand = describe_layout(*x.format, name)
    else:
        kind = torch.uint8 if x.dtype is torch.bool and takes_masks else x.dtype
        operand = describe_strided(element_of(kind, name), x.shape, x.stride())
    addresses = [each.data_ptr() for each in buffers_of(x).present()]
    return operand._replace(is_aligned=not any(address % 16 for address in addresses))


def describe_strided(element: Element, shape: Sequence[int], strides: Sequence[int]) -> Operand:
    axes = tuple(Axis(stride * element.width) for stride in strides)
    return Operand(element.name, tuple(shape), Matrix(element, axes))


def describe_layout(kind: dtype, layout: StridedLayout, extent: Shape, name: str) -> Operand:
    if len(extent) != 2:
        raise ValueError(f"{name} has the layout {layout.kind.name}; it must have a matrix layout")
    found = element_of(kind, name)
    width = found.width
    order, _, interleave = layout.kind.name.partition("Interleaved")
    run = int(interleave or 1)
    axes = Axis(layout.stride() * width, run, width if run > 1 else 0), Axis(run * width)
    return Operand(found.name, extent, Matrix(found, axes if order == "RowMajor" else axes[::-1]))


def describe_packing(packing: Packing) -> Operand:
    given = packing.scheme
    found = _element_of_format(given.element)
    row_bits = 8 * packing.codes_shape[-1]
    values = Matrix(found, _dense_axes(packing.shape, packing.order, found.bits, row_bits))

    def per_block(grid: Grid) -> Matrix:
        entry = _element_of_format(grid.format)
        dense = _dense_axes(grid.shape, packing.order, entry.bits)
        triples = zip(dense, grid.extents, grid.shape, strict=True)
        return Matrix(
            entry,
            tuple(
                Axis(axis.stride, extent) if extent and (count > 1 or extent == 1) else CONSTANT
                for axis, extent, count in triples
            ),
        )

    scales = [per_block(grid) for grid in packing.scale_grids]
    return Operand(
        str(given),
        packing.shape,
        values,
        scales[0] if scales else None,
        packing.zero_point_grid and per_block(packing.zero_point_grid),
        given.global_scale,
        given.zero_point == "after",
        upper_scales=tuple(scales[1:]),
        biases=tuple(map(per_block, packing.bias_grids)),
    )


def _dense_axes(shape: Shape, order: Shape, bits: int, row_bits: int = 0) -> tuple[Axis, ...]:
    strides, step = {}, bits
    for axis in reversed(order):
        strides[axis] = step
        step = row_bits if row_bits and axis == order[-1] else step * shape[axis]
    return tuple(Axis(strides[axis]) for axis in range(len(shape)))


def element_of(kind: dtype | torch.dtype, name: str) -> Element:
    ours = _DTYPES_OF_TORCH.get(kind, kind) if isinstance(kind, torch.dtype) else kind
    if isinstance(ours, torch.dtype):
        if not (ours.is_floating_point and ours.itemsize == 1) or "x2" in str(ours):
            advice = (
                "wrap it with fewbits.from_codes"
                if ours in (torch.qint8, torch.quint8)
                else "convert it first"
            )
            raise TypeError(f"{name} holds {ours}, which a GEMM cannot read; {advice}")
        return _element_of_format(scheme(ours).element)
    part = element.part_of(ours)
    whole = Storage.Signed if element.is_signed(part) else Storage.Unsigned
    return Element(ours.name, _FLOAT_STORAGES.get(part.name, whole), part.bits, part is not ours)


@functools.lru_cache(maxsize=1024)
def _element_of_format(given: Format) -> Element:
    codec = native_codec(given)
    if isinstance(given, Int):
        storage = Storage.Signed if given.signed else Storage.Unsigned
        return Element(
            f"{'s' if given.signed else 'u'}{given.bits}",
            storage,
            given.bits,
            codec=codec,
            format=given,
        )
    name = str(given)
    # A tf32 format is packed in 19 bits, unlike the dtype.
    storage = _FLOAT_STORAGES[name] if name in ("f32", "f16", "bf16") else Storage.Codes
    return Element(
        name,
        storage,
        given.bits,
        codec=codec,
        needs_double=codec_of(given).needs_double,
        format=given,
    )


def require_distinct_elements(operand: Operand, name: str) -> None:
    """Refuses a result in which two indices might name one element, as after expand or unfold."""
    walks = []
    for axis, size in zip(operand.values.axes, operand.shape, strict=True):
        walks += [(axis.stride, -(-size // axis.run)), (axis.step, min(axis.run, size))]
    reach = 0
    for stride, count in sorted(walks):
        if count > 1 and stride <= reach and 0 not in operand.shape:
            raise ValueError(f"{name} has elements that share memory; pass one without overlaps")
        reach += (count - 1) * stride
