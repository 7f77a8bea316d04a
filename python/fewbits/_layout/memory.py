"""The buffer behind a tensor ref, and the check that a torch tensor has memory behind it."""

import array
import mmap
import types
from typing import TypeAlias

import numpy as np
import torch

from .._native import dtype, element
from .values import TORCH_DTYPES

# Every other object with the buffer protocol works too, but typing has no name for it before 3.12.
PythonBuffer: TypeAlias = bytes | bytearray | memoryview | array.array | mmap.mmap
BufferLike: TypeAlias = torch.Tensor | np.ndarray | PythonBuffer


class Memory:
    """A torch tensor, a NumPy array or a Python buffer, whose elements leave no gaps.

    `tensor` is a flat alias of it. The owner of a torch tensor can shrink or free its storage at
    any time, so the size is checked again at each use.
    """

    def __init__(self, buffer: BufferLike, element_type: dtype, name: str) -> None:
        self._buffer, self.is_writable = buffer, True
        if isinstance(buffer, torch.Tensor):
            self.tensor, held = _from_torch(buffer, name), str(buffer.dtype).removeprefix("torch.")
        else:
            self._array = _in_memory_order(_as_array(buffer, name), name)
            self.is_writable = self._array.flags.writeable
            self.tensor, held = _from_array(self._array), self._array.dtype.name
        # Under a fake mode, even the alias of a real buffer is fake.
        require_memory(self.tensor, name)
        accepted = _accepted_types(element_type)
        if held not in accepted and not isinstance(buffer, bytes | bytearray):
            raise TypeError(
                f"{name}: the buffer holds {held}, but {element_type} is kept in "
                + " or ".join(accepted)
            )

    def require_bytes(self, needed: int, name: str) -> None:
        start = self.tensor.storage_offset() * self.tensor.element_size()
        held = max(min(self.tensor.nbytes, self.tensor.untyped_storage().nbytes() - start), 0)
        if held < needed:
            raise ValueError(f"{name}: the buffer holds {held} bytes, but {needed} are needed")

    def require_host(self, name: str) -> None:
        if self.tensor.device.type != "cpu":
            raise ValueError(f"{name} is on {self.tensor.device}; it must be in host memory")

    def before_writing(self, name: str) -> None:
        """Refuses a write that is not allowed, and otherwise tells autograd about it.

        Everything that writes through a ref or a view calls this first. `name` is for the error.
        """
        if not self.is_writable:
            raise ValueError(f"{name} is read-only")
        if not isinstance(self._buffer, torch.Tensor):
            return
        if self._buffer.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} lies in a tensor that requires a gradient, but a write through a ref "
                "records none: write under torch.no_grad(), or make the ref from a copy"
            )
        torch.autograd.graph.increment_version(self._buffer)

    def to_pickle(self, name: str) -> BufferLike:
        """Returns a buffer over this memory whose pickle keeps the order of its bytes.

        That is the caller's own buffer where possible, so that what shares it in a pickle still
        shares it afterwards.
        """
        self.require_bytes(self.tensor.nbytes, name)
        buffer = self._buffer
        # Torch pickles tensors of these dtypes, but only torch.load can read them back.
        if self.tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) and self.tensor.is_cpu:
            return self.tensor.numpy()
        if self.tensor.dtype == torch.complex32:
            return self.tensor.view(torch.float16)
        if isinstance(buffer, torch.Tensor):
            # `set_`, `resize_` or an assignment to `data` may have changed the caller's tensor.
            is_same = _is_dense(buffer) and _place_of(buffer) == _place_of(self.tensor)
            return buffer if is_same and buffer.is_leaf else self.tensor
        if isinstance(buffer, np.ndarray):
            # NumPy pickles only these two orders as they are.
            return buffer if buffer.flags.c_contiguous or buffer.flags.f_contiguous else self._array
        return buffer if isinstance(buffer, bytes | bytearray | array.array) else self._array


def require_memory(tensor: torch.Tensor, name: str) -> None:
    """Refuses a tensor unless each of its elements lies in real memory of its own."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise _not_plain(name)
    try:
        storage = tensor.untyped_storage()
        has_address = storage.data_ptr() != 0
    except RuntimeError:
        # The tensors inside torch.func's transforms have no storage to give.
        raise _not_plain(name) from None
    if tensor.numel() == 0:
        return
    if tensor._is_zerotensor() or (storage.nbytes() and not has_address):
        raise _not_plain(name)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    if storage.nbytes() < needed:
        raise ValueError(
            f"{name}: the tensor needs {needed} bytes of its storage, which holds "
            f"{storage.nbytes()}: it was freed or resized"
        )


def storage_type(element_type: dtype) -> torch.dtype:
    """Returns the torch dtype that holds its parts. Those under 8 bits are packed into bytes."""
    part = element.part_of(element_type)
    return torch.float32 if part is dtype.tf32 else TORCH_DTYPES.get(part, torch.uint8)


def _accepted_types(element_type: dtype) -> list[str]:
    own = TORCH_DTYPES.get(dtype.cf32 if element_type is dtype.ctf32 else element_type)
    known = dict.fromkeys((own, storage_type(element_type)))
    return [str(each).removeprefix("torch.") for each in known if each]


def _from_torch(tensor: torch.Tensor, name: str) -> torch.Tensor:
    require_memory(tensor, name)
    if tensor.is_conj() or tensor.is_neg():
        raise _not_plain(name)
    if not _is_dense(tensor):
        raise _has_gaps(name)
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def _is_dense(tensor: torch.Tensor) -> bool:
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(by_stride).is_contiguous()


def _place_of(tensor: torch.Tensor) -> tuple[int, int, torch.dtype]:
    return tensor.data_ptr(), tensor.numel(), tensor.dtype


def _as_array(buffer: np.ndarray | PythonBuffer, name: str) -> np.ndarray:
    if isinstance(buffer, int):
        raise TypeError(
            f"{name}: a bare address cannot be checked; pass the tensor or array itself"
        )
    if isinstance(buffer, np.ndarray):
        return buffer
    try:
        # For as long as the memoryview lives, the buffer cannot be resized or closed.
        return np.asarray(memoryview(buffer))
    except TypeError:
        raise TypeError(
            f"{name}: expected a tensor, an array or a buffer, got {type(buffer).__name__}"
        ) from None


def _in_memory_order(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.hasobject or not values.dtype.isnative:
        raise TypeError(
            f"{name}: the buffer holds {values.dtype}, not numbers in this machine's byte order"
        )
    ordered = values.transpose(np.argsort(values.strides)[::-1])
    if not ordered.flags.c_contiguous:
        raise _has_gaps(name)
    return ordered


def _from_array(values: np.ndarray) -> torch.Tensor:
    data = values.reshape(-1).view(np.uint8)
    if not data.flags.writeable:
        # Torch warns about a read-only array, and silencing a warning is not thread-safe. So it
        # gets a writable alias, which Memory.before_writing guards.
        interface = {**data.__array_interface__, "data": (data.ctypes.data, False)}
        data = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=data))
    return torch.from_numpy(data)


def _not_plain(name: str) -> TypeError:
    return TypeError(
        f"{name}: expected a plain tensor that holds its own values in memory, and not a meta, "
        "fake, sparse, wrapped or lazily computed one"
    )


def _has_gaps(name: str) -> ValueError:
    return ValueError(
        f"{name}: the buffer has gaps or overlaps in memory; pass the whole of it, and give any "
        "padding as the layout's stride"
    )
