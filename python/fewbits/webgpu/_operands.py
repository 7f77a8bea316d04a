"""Brings a call's tensors to the device, and gives its result back in the kind that came in."""

from typing import TypeAlias

import numpy as np
import torch

from .._quant import Packing, inverse, permuted
from .._runtime import check_out, check_out_matches, float_dtype
from ._buffers import Buffer, HostArray, QuantizedBuffer, host_tensor
from ._devices import Device

Operand: TypeAlias = HostArray | Buffer
Result: TypeAlias = torch.Tensor | np.ndarray | Buffer
_Shaped: TypeAlias = torch.Tensor | Buffer | QuantizedBuffer


def as_tensor(x: Operand, name: str) -> torch.Tensor:
    """Returns what the library's checks should see: x on the CPU, or a stand-in for a Buffer."""
    return stand_in(x) if isinstance(x, Buffer) else host_tensor(x, name)


def stand_in(x: _Shaped) -> torch.Tensor:
    """Returns a tensor of x's shape and dtype that takes the memory of only one element."""
    return torch.empty((), dtype=x.dtype, device="cpu").expand(x.shape)


def placed(
    device: Device, x: Operand | None, tensor: torch.Tensor, order: tuple[int, ...]
) -> Buffer:
    """Returns x on the device, with its axes in this order. `tensor` is `as_tensor(x)`."""
    if isinstance(x, Buffer):
        return x
    return Buffer(device, permuted(tensor.shape, order), tensor.dtype, tensor.permute(order))


def result_dtype(
    function: str,
    argument: str,
    dtype: torch.dtype | None,
    source: Operand | QuantizedBuffer,
    like: _Shaped,
    out: Result | None,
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
    """Downloads a buffer whose axes are in the packing's order, and restores their own order."""
    return y.download().permute(inverse(packing.order))


def delivered(y: torch.Tensor, source: Operand | QuantizedBuffer, out: Result | None) -> Result:
    """Returns a result on the CPU in `out`, or else as a tensor or an array, as `source` is."""
    if out is None:
        return y.numpy() if is_array(source) else y
    if isinstance(out, np.ndarray):
        np.copyto(out, y.numpy())
        return out
    assert isinstance(out, torch.Tensor), "result_dtype refuses a Buffer here"
    return out.copy_(y)
