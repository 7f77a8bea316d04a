"""Memory of any size on a device."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from .._layout import require_memory
from .._quant import ceil_div
from ._devices import Device

if TYPE_CHECKING:
    import wgpu
# Shaders move up to this many bytes at once, so every buffer's size is a multiple of it.
VECTOR_BYTES = 16
_USAGE = 0x80 | 0x08 | 0x04  # STORAGE, COPY_DST and COPY_SRC


def whole_vectors(nbytes: int) -> int:
    return VECTOR_BYTES * ceil_div(nbytes, VECTOR_BYTES)


class Memory:
    """Bytes that start as zeros, in as many buffers (pages) as the device's limits require."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.device, self.nbytes, self.page_bytes = device, nbytes, device.page_bytes
        sizes = (
            min(nbytes - start, self.page_bytes) for start in range(0, nbytes, self.page_bytes)
        )
        try:
            self.pages = [
                device.handle.create_buffer(size=whole_vectors(size), usage=_USAGE)
                for size in sizes
            ]
        except Exception as error:
            raise MemoryError(
                f"{device.adapter} has no room for {nbytes} bytes: {error}"
            ) from error

    @classmethod
    def holding(cls, device: Device, tensor: torch.Tensor) -> "Memory":
        """Returns new memory that holds a CPU tensor's elements in row-major order."""
        require_memory(tensor, "fewbits.webgpu: an operand")
        memory = cls(device, tensor.numel() * tensor.element_size())
        data = _bytes_of(tensor.detach().resolve_neg().contiguous())
        for page, _, start, size in memory.parts(0, memory.nbytes):
            part = data[start : start + size]
            if size % 4:
                part = torch.nn.functional.pad(part, (0, -size % 4))
            device.handle.queue.write_buffer(page, 0, part.numpy())
        return memory

    def read(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns the contents as a CPU tensor, once the work submitted so far has finished."""
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        data = _bytes_of(tensor)
        for page, _, start, size in self.parts(0, len(data)):
            part = self.device.handle.queue.read_buffer(page, 0, whole_vectors(size))
            data[start : start + size] = torch.frombuffer(part, dtype=torch.uint8)[:size]
        return tensor

    def parts(self, start: int, stop: int) -> Iterator[tuple["wgpu.GPUBuffer", int, int, int]]:
        """Yields (page, offset in it, offset from `start`, size) for each page of this range."""
        position = start
        while position < stop:
            page, offset = divmod(position, self.page_bytes)
            size = min(stop - position, self.page_bytes - offset)
            yield self.pages[page], offset, position - start, size
            position += size


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
