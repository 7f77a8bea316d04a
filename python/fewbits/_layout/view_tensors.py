"""Reads and writes tensor views in any tensor layout, as tensors with torch's axes."""

import re

import torch

from .._native import bytes_reached, dtype, element, layout
from .refs import TensorView
from .values import TORCH_DTYPES


def carrier_of(kind: dtype) -> dtype:
    """Returns the narrowest type of torch's that holds its values."""
    if kind.bits >= 8:
        return kind
    return dtype.s8 if element.is_signed(kind) else dtype.u8


def read(view: TensorView, name: str) -> torch.Tensor:
    """Returns a copy on the view's device."""
    offsets, memory, bits = _offsets(view, name), _memory(view, name), view.dtype.bits
    if bits >= 8:
        return memory[offsets].view(TORCH_DTYPES.get(view.dtype, torch.float32))
    topmost = memory[offsets * bits // 8] << (8 - bits - offsets * bits % 8).to(torch.uint8)
    return topmost.view(TORCH_DTYPES[carrier_of(view.dtype)]) >> (8 - bits)


def write(view: TensorView, values: torch.Tensor, name: str) -> None:
    """The values must have the view's shape and its type, which takes whole bytes."""
    memory = _memory(view, name)
    memory[_offsets(view, name)] = values.view(memory.dtype)


def shape_of(view: TensorView, name: str) -> tuple[int, ...]:
    kind, (outer, *inner, channels) = view.ref().layout().kind, view.extent()
    if not kind.name.startswith("Tensor"):
        raise ValueError(f"{name} has the layout {kind.name}; it must have a tensor layout")
    if kind is layout.TensorNGHWC:
        return (outer, inner[0] * channels, *inner[1:])
    return (outer, channels, *inner)


def _memory(view: TensorView, name: str) -> torch.Tensor:
    """Returns it as signed words, which torch can index whatever they stand for."""
    ref = view.ref()
    ref._memory.require_bytes(bytes_reached(ref.dtype, ref.layout(), view.extent()), name)
    data, size = ref._memory.tensor.view(torch.uint8), max(view.dtype.bits // 8, 1)
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[size]
    return data[: len(data) // size * size].view(words)


def _offsets(view: TensorView, name: str) -> torch.Tensor:
    """Returns the offset of each element, which is a sum with a term for each axis."""
    shape, strided, extent = shape_of(view, name), view.ref().layout(), view.extent()
    device = view.ref()._memory.tensor.device
    interleave = int((re.findall(r"\d+", strided.kind.name) or [1])[0])
    offsets = torch.zeros((), dtype=torch.int64, device=device)
    for axis, size in enumerate(extent):
        run = interleave if axis == len(extent) - 1 else 1
        stride = strided.offset([run * (each == axis) for each in range(len(extent))])
        index = torch.arange(size, device=device)
        offsets = offsets[..., None] + (index // run * stride + index % run)
    if strided.kind is layout.TensorNGHWC:
        offsets = offsets.movedim(1, -2).flatten(-2)
    return offsets.movedim(-1, 1).view(shape)
