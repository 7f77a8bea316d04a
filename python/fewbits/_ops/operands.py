"""Tensors, quantized tensors and tensor views as a GEMM's operands."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._formats.elements import Format, Int
from .._formats.grammar import scheme
from .._layout.layouts import StridedLayout
from .._layout.refs import TensorView
from .._layout.values import TORCH_DTYPES
from .._native import bytes_reached, dtype, element
from .._quant.codecs import codec_of, native_codec
from .._quant.packing import Packing
from .._tensor import QuantizedTensor
from .problem import CONSTANT, Axis, Element, Matrix, Operand, Shape, Storage

# What an operand's buffers do not say of it, and then those: its values, scales and zero points.
Handle = tuple[object, tuple[Any, Any, Any]]
ABSENT: Handle = (None, (None, None, None))

_FLOAT_STORAGES = {
    "f32": Storage.Float32,
    "f16": Storage.Float16,
    "bf16": Storage.Bfloat16,
    "f64": Storage.Float64,
    "tf32": Storage.Tfloat32,
}
_DTYPES_OF_TORCH = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def handle(x: Any) -> Handle:
    """This is on every call's path."""
    if type(x) is not torch.Tensor and isinstance(x, QuantizedTensor):
        # Hashing a packing is slow. Whoever keeps this key keeps the packing too.
        return id(x._packing), (x._codes, x._scales, x._zero_points)
    if isinstance(x, torch.Tensor):
        return None, (
            x.resolve_neg().resolve_conj() if x.is_neg() or x.is_conj() else x,
            None,
            None,
        )
    if isinstance(x, TensorView):
        ref, memory = x.ref(), x.ref()._memory
        memory.require_bytes(bytes_reached(ref.dtype, ref.layout(), x.extent()), "a tensor view")
        return (ref.dtype, ref.layout(), x.extent()), (memory.tensor, None, None)
    return type(x), ABSENT[1]


def describe(x: Any, name: str) -> Operand:
    """`name` is the function's and the argument's."""
    if not isinstance(x, torch.Tensor | TensorView):
        raise TypeError(f"{name} is a {type(x).__name__}; it must be a tensor")
    if isinstance(x, torch.Tensor) and (x.layout != torch.strided or x.is_nested):
        raise TypeError(f"{name} is sparse or nested; it must be dense")
    buffers = handle(x)[1]
    values = buffers[0]
    if isinstance(x, QuantizedTensor):
        operand = describe_packing(x._packing)
    elif isinstance(x, TensorView):
        operand = describe_layout(x.ref().dtype, x.ref().layout(), x.extent(), name)
    else:
        operand = describe_strided(element_of(x.dtype, name), values.shape, values.stride())
    addresses = [each.data_ptr() for each in buffers if each is not None]
    return operand._replace(is_aligned=not any(address % 16 for address in addresses))


def describe_strided(element: Element, shape: Sequence[int], strides: Sequence[int]) -> Operand:
    width = element.bits * (2 if element.is_complex else 1)
    axes = tuple(Axis(stride * width) for stride in strides)
    return Operand(element.name, tuple(shape), Matrix(element, axes))


def describe_layout(kind: Any, layout: StridedLayout, extent: Shape, name: str) -> Operand:
    if len(extent) != 2:
        raise ValueError(f"{name} has the layout {layout.kind.name}; it must have a matrix layout")
    found = element_of(kind, name)
    width = found.bits * (2 if found.is_complex else 1)
    order, _, interleave = layout.kind.name.partition("Interleaved")
    run = int(interleave or 1)
    axes = Axis(layout.stride() * width, run, width if run > 1 else 0), Axis(run * width)
    return Operand(found.name, extent, Matrix(found, axes if order == "RowMajor" else axes[::-1]))


def describe_packing(packing: Packing) -> Operand:
    given = packing.scheme
    found = _element_of_format(given.element)
    row_bits = 8 * packing.codes_shape[-1]
    values = Matrix(found, _dense_axes(packing.shape, packing.order, found.bits, row_bits))

    def per_block(entry: Element) -> Matrix:
        dense = _dense_axes(packing.grid, packing.order, entry.bits)
        triples = zip(dense, packing.extents, packing.grid, strict=True)
        return Matrix(
            entry,
            tuple(
                Axis(axis.stride, extent) if extent and (count > 1 or extent == 1) else CONSTANT
                for axis, extent, count in triples
            ),
        )

    zero_point = element_of(dtype.f32, "") if packing.float_zero_points else found
    return Operand(
        str(given),
        packing.shape,
        values,
        None if given.block is None else per_block(_element_of_format(given.scale_format)),
        per_block(zero_point) if given.zero_point else None,
        packing.scale_bytes - 4 if given.global_scale else None,
        given.zero_point == "after",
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
            raise TypeError(f"{name} holds {ours}, which a GEMM cannot read; convert it first")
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
    """Of a result. Like torch, it refuses only what surely overlaps."""
    pairs = zip(operand.values.axes, operand.shape, strict=True)
    if any(axis == CONSTANT and size > 1 for axis, size in pairs) and 0 not in operand.shape:
        raise ValueError(f"{name} has elements that share memory; pass a tensor without overlaps")
