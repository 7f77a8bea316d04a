"""Tensors that stay on a device between calls."""

import math
from typing import NoReturn, TypeAlias, TypeVar, overload

import numpy as np
import torch

from .._formats import Scheme
from .._layout import require_memory
from .._quant import Buffers, Packing
from .._runtime import float_tensor
from .._tensor import QuantizedTensor, repacked
from ._devices import Adapter, AdapterLike, Device, device_of, find_adapter
from ._geometry import MAX_ELEMENTS
from ._memory import Memory
from ._passes import Floats

HostArray: TypeAlias = torch.Tensor | np.ndarray | np.floating
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


class _Resident:
    shape: torch.Size
    dtype: torch.dtype
    _device: Device

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"make a {type(self).__name__} with fewbits.webgpu.upload")
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(
                f"fewbits.webgpu takes up to {MAX_ELEMENTS} elements, not the shape "
                f"{tuple(shape)}: cut the tensor along its first axis"
            )
        self._device, self.shape, self.dtype = device, torch.Size(shape), dtype

    @property
    def adapter(self) -> Adapter:
        """The adapter that holds the data."""
        return self._device.adapter

    def _describe(self) -> str:
        return f"shape={tuple(self.shape)}, dtype={self.dtype}, adapter={str(self.adapter)!r}"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be copied or saved: call .download() first"
        )


class Buffer(_Resident):
    """A tensor of floats, in row-major order, that stays on an adapter. `upload` makes one.

    Example:
        >>> x = fb.webgpu.upload(torch.ones(2, 3))
        >>> x.shape, x.nbytes
        (torch.Size([2, 3]), 24)
    """

    __module__ = "fewbits.webgpu"

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        source: torch.Tensor | None = None,
    ) -> None:
        super().__init__(device, shape, dtype)
        self._memory = (
            Memory(device, self.nbytes) if source is None else Memory.holding(device, source)
        )

    @property
    def nbytes(self) -> int:
        """The size of the elements, in bytes."""
        return self.shape.numel() * self.dtype.itemsize

    @property
    def _floats(self) -> Floats:
        return Floats(self._memory, self.dtype)

    def download(self) -> torch.Tensor:
        """Returns a copy on the CPU, once the calls that write this buffer have finished."""
        return self._memory.read(self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"Buffer({self._describe()})"


class QuantizedBuffer(_Resident):
    """A QuantizedTensor's bytes on an adapter. `upload` and `quantize` make one.

    Example:
        >>> q = fb.webgpu.upload(fb.quantize(torch.ones(2, 32), "int4:32"))
        >>> q.download().dequantize().shape
        torch.Size([2, 32])
    """

    __module__ = "fewbits.webgpu"

    def __init__(self, device: Device, packing: Packing, dtype: torch.dtype) -> None:
        super().__init__(device, packing.shape, dtype)
        self._packing = packing
        self._parts: dict[str, Memory] = {}

    @property
    def scheme(self) -> Scheme:
        """The scheme that the values are quantized with."""
        return self._packing.scheme

    @property
    def nbytes(self) -> int:
        """The size of the codes and all their levels together, in bytes."""
        return self._packing.nbytes

    def download(self) -> QuantizedTensor:
        """Returns a copy on the CPU, once the calls that write this buffer have finished."""
        buffers = self._packing.allocate(torch.device("cpu"))
        if buffers.scales is not None:
            buffers.scales.zero_()
        for name, part in _parts_of(self._packing, buffers).items():
            part.copy_(self._parts[name].read(part.shape, part.dtype))
        return QuantizedTensor(self._packing, buffers, self.dtype)

    def __repr__(self) -> str:
        return f"QuantizedBuffer({str(self.scheme)!r}, {self._describe()})"


def _parts_of(packing: Packing, buffers: Buffers) -> dict[str, torch.Tensor]:
    """Returns views of the buffers by the names of their bindings. The global scale has its own."""
    parts = {"codes": buffers.codes}
    for grid in (*packing.scale_grids, *packing.bias_grids):
        parts[grid.buffer] = grid.stream_in(buffers)
    if buffers.scales is not None and packing.scheme.global_scale:
        parts["global_scale"] = buffers.scales[-4:]
    if buffers.zero_points is not None:
        parts["zero_points"] = buffers.zero_points
    return parts


@overload
def upload(x: QuantizedTensor, adapter: AdapterLike = None) -> QuantizedBuffer: ...  # type: ignore[overload-overlap]
@overload
def upload(x: HostArray, adapter: AdapterLike = None) -> Buffer: ...
def upload(x: HostArray, adapter: AdapterLike = None) -> Buffer | QuantizedBuffer:
    """Returns a copy that stays on an adapter, so that many calls can use it without a transfer.

    Args:
        x: a float tensor or a QuantizedTensor on the CPU, or a NumPy array of floats.
        adapter: an Adapter, its index in `adapters()`, or a part of its name or back end. The
            default is the one that FEWBITS_WEBGPU_ADAPTER names, or else the first.

    Example:
        >>> fb.webgpu.upload(torch.tensor([1.0, 2.0])).download()
        tensor([1., 2.])
    """
    if isinstance(x, _Resident):
        raise TypeError(f"upload: x is on {x.adapter} already")
    device = device_for("upload", adapter)
    if isinstance(x, QuantizedTensor):
        return place_quantized(device, row_major(on_cpu(x, "upload: x")))
    x = host_tensor(x, "upload: x")
    return Buffer(device, x.shape, x.dtype, x)


def row_major(q: QuantizedTensor) -> QuantizedTensor:
    order = tuple(range(q.dim()))
    return q if q._packing.order == order else repacked(q, order)


def place_quantized(device: Device, q: QuantizedTensor) -> QuantizedBuffer:
    """Uploads the buffers, keeping the order of q's axes in memory."""
    placed = QuantizedBuffer(device, q._packing, q.dtype)
    for name, part in _parts_of(q._packing, q._own_buffers).items():
        placed._parts[name] = Memory.holding(device, part)
    return placed


def on_cpu(x: _Tensor, name: str) -> _Tensor:
    """Returns `x`, once it is known to lie in real memory on the CPU."""
    if x.device.type != "cpu":
        raise ValueError(f"{name} is on {x.device}, but fewbits.webgpu takes CPU tensors")
    for tensor in x._buffers if isinstance(x, QuantizedTensor) else [x]:
        if tensor is not None:
            require_memory(tensor, name)
    return x


def host_tensor(x: object, name: str) -> torch.Tensor:
    """Returns a float tensor on the CPU, which shares an array's memory where torch can."""
    if isinstance(x, QuantizedTensor | QuantizedBuffer):
        raise TypeError(f"{name} is quantized already: dequantize it first")
    if isinstance(x, np.ndarray | np.floating):
        if x.dtype.kind != "f" or x.dtype.itemsize not in (2, 4, 8):
            raise TypeError(
                f"{name} is {x.dtype}, but an array must be float16, float32 or float64"
            )
        array = np.require(x, x.dtype.newbyteorder("="), ["ALIGNED", "WRITEABLE"])
        is_viewable = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
        return torch.from_numpy(array if is_viewable else array.copy())
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, an array or a Buffer, not {type(x).__name__}")
    return on_cpu(float_tensor(x, name), name)


def device_for(function: str, adapter: AdapterLike, *operands: object) -> Device:
    """Returns the device that the resident operands are on, or else the one that was asked for."""
    found = {operand.adapter for operand in operands if isinstance(operand, _Resident)}
    if adapter is not None or not found:
        found.add(find_adapter(adapter, function))
    if len(found) > 1:
        raise ValueError(f"{function}: one call cannot use {' and '.join(sorted(map(str, found)))}")
    return device_of(found.pop())
