"""The buffer behind a tensor ref: held, and measured again at each use."""

import warnings
from typing import Any

import numpy as np
import torch

from .._native import dtype, element
from .values import TORCH_DTYPES


class Memory:
    """A torch tensor, a numpy array or a Python buffer, whose elements leave no gaps."""

    def __init__(self, buffer: Any, element_type: dtype, name: str) -> None:
        self.is_writable = True
        if isinstance(buffer, torch.Tensor):
            self.tensor, held = _from_torch(buffer, name), str(buffer.dtype).removeprefix("torch.")
        else:
            array = _as_array(buffer, name)
            self.is_writable = array.flags.writeable
            self.tensor, held = _from_array(array, name), array.dtype.name
        accepted = _accepted_types(element_type)
        if held not in accepted and not isinstance(buffer, bytes | bytearray):
            raise TypeError(
                f"{name}: the buffer holds {held}, but {element_type} is kept in "
                + " or ".join(accepted)
            )

    def require_bytes(self, needed: int, name: str) -> None:
        # The storage is shared with the caller's tensor, and may have been shrunk since.
        start = self.tensor.storage_offset() * self.tensor.element_size()
        held = max(min(self.tensor.nbytes, self.tensor.untyped_storage().nbytes() - start), 0)
        if held < needed:
            raise ValueError(f"{name}: the buffer holds {held} bytes, but {needed} are needed")

    def require_host(self, name: str, *, written: bool) -> None:
        if self.tensor.device.type != "cpu":
            raise ValueError(f"{name} is on {self.tensor.device}; it must be in host memory")
        if written and not self.is_writable:
            raise ValueError(f"{name} is read-only")


def storage_type(element_type: dtype) -> torch.dtype:
    """The torch dtype that holds its parts. Those under 8 bits are packed into bytes."""
    part = element.part_of(element_type)
    return torch.float32 if part is dtype.tf32 else TORCH_DTYPES.get(part, torch.uint8)


def _accepted_types(element_type: dtype) -> list[str]:
    own = TORCH_DTYPES.get(dtype.cf32 if element_type is dtype.ctf32 else element_type)
    known = dict.fromkeys((own, storage_type(element_type)))
    return [str(each).removeprefix("torch.") for each in known if each]


def _from_torch(tensor: torch.Tensor, name: str) -> torch.Tensor:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested
    if is_wrapper or is_special or tensor.is_conj() or tensor.is_neg():
        raise TypeError(f"{name}: the buffer must be a plain tensor that holds its own values")
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    if not tensor.permute(by_stride).is_contiguous():
        raise _has_gaps(name)
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def _as_array(buffer: Any, name: str) -> np.ndarray:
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


def _from_array(array: np.ndarray, name: str) -> torch.Tensor:
    if array.dtype.hasobject or not array.dtype.isnative:
        raise TypeError(
            f"{name}: the buffer holds {array.dtype}, not numbers in this machine's byte order"
        )
    in_memory_order = array.transpose(np.argsort(array.strides)[::-1])
    if not in_memory_order.flags.c_contiguous:
        raise _has_gaps(name)
    with warnings.catch_warnings():
        # Torch warns of read-only memory, which Memory.require_host guards.
        warnings.simplefilter("ignore", UserWarning)
        return torch.from_numpy(in_memory_order.reshape(-1).view(np.uint8))


def _has_gaps(name: str) -> ValueError:
    return ValueError(
        f"{name}: the buffer has gaps or overlaps in memory; pass the whole of it, and give any "
        "padding as the layout's stride"
    )
