"""Brings a call's tensors to the device, and gives its result back in the kind that came in."""

from typing import Any

import numpy as np
import torch

from .._quant.packing import Packing, inverse, permuted
from .._runtime.arguments import check_out, check_out_matches, float_dtype
from ._buffers import Buffer, QuantizedBuffer, host_tensor
from ._devices import Device


def as_tensor(x: object, name: str) -> torch.Tensor:
    """What the library's checks are to see: x on the CPU, or a stand-in for a Buffer."""
    return stand_in(x) if isinstance(x, Buffer) else host_tensor(x, name)


def stand_in(x: Any) -> torch.Tensor:
    """A tensor of x's shape and dtype with one element behind it, whose order is row-major."""
    return torch.empty((), dtype=x.dtype, device="cpu").expand(x.shape)


def placed(device: Device, x: object, tensor: torch.Tensor, order: tuple[int, ...]) -> Buffer:
    """x on the device with its axes in this order. `tensor` is `as_tensor(x)`."""
    if isinstance(x, Buffer):
        return x
    return Buffer(device, permuted(tensor.shape, order), tensor.dtype, tensor.permute(order))


def result_dtype(
    function: str, argument: str, dtype: torch.dtype | None, source: Any, like: Any, out: Any
) -> torch.dtype:
    """Checks `dtype` and `out`, for a result of the kind of `source` and the shape of `like`."""
    if out is not None:
        if isinstance(out, Buffer) != isinstance(source, Buffer | QuantizedBuffer):
            raise TypeError(
                f"{function}: out must be a Buffer exactly when the data is on an adapter, but it "
                f"is a {type(out).__name__}"
            )
        if isinstance(out, np.ndarray) and not out.flags.writeable:
            raise ValueError(f"{function}: out is read-only")
        check = check_out_matches if isinstance(out, Buffer) else check_out
        return check(function, as_tensor(out, f"{function}: out"), stand_in(like), dtype)
    dtype = like.dtype if dtype is None else float_dtype(dtype, f"{function}: {argument}")
    if is_array(source) and dtype == torch.bfloat16:
        raise TypeError(f"{function}: {argument} is bfloat16, which NumPy lacks: pass a tensor")
    return dtype


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray | np.floating)


def fetched(y: Buffer, packing: Packing) -> torch.Tensor:
    """On the CPU with its own axes, from a buffer that has them in the packing's order."""
    return y.download().permute(inverse(packing.order))


def delivered(y: torch.Tensor, source: object, out: Any) -> Any:
    if out is None:
        return y.numpy() if is_array(source) else y
    if isinstance(out, np.ndarray):
        np.copyto(out, y.numpy())
        return out
    return out.copy_(y)
