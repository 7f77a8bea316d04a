"""Bytes on a device, however many."""

from collections.abc import Iterator
from typing import Any

import torch

from .._quant.packing import ceil_div
from ._devices import Device

# Shaders move up to this many bytes at once, so every buffer's size is a multiple of it.
VECTOR_BYTES = 16
_USAGE = 0x80 | 0x08 | 0x04  # STORAGE, COPY_DST and COPY_SRC


def whole_vectors(nbytes: int) -> int:
    return VECTOR_BYTES * ceil_div(nbytes, VECTOR_BYTES)


class Memory:
    """It starts as zeros, and lies in as many buffers (pages) as the device's limits ask for."""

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
        """With a CPU tensor's elements in row-major order."""
        memory = cls(device, tensor.numel() * tensor.element_size())
        data = _bytes_of(tensor.detach().resolve_neg().contiguous())
        for page, _, start, size in memory.parts(0, memory.nbytes):
            part = data[start : start + size]
            if size % 4:
                part = torch.nn.functional.pad(part, (0, -size % 4))
            device.handle.queue.write_buffer(page, 0, part.numpy())
        return memory

    def read(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Waits for the work before it."""
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        data = _bytes_of(tensor)
        for page, _, start, size in self.parts(0, len(data)):
            part = self.device.handle.queue.read_buffer(page, 0, whole_vectors(size))
            data[start : start + size] = torch.frombuffer(part, dtype=torch.uint8)[:size]
        return tensor

    def parts(self, start: int, stop: int) -> Iterator[tuple[Any, int, int, int]]:
        """Each page under these bytes, the offset in it, the offset from `start`, and the size."""
        position = start
        while position < stop:
            page, offset = divmod(position, self.page_bytes)
            size = min(stop - position, self.page_bytes - offset)
            yield self.pages[page], offset, position - start, size
            position += size


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
