"""Checks the kinds of argument that many functions share.

Each check takes the `name` by which its error calls the argument, and returns the checked value.
"""

import math
import operator
from collections.abc import Collection, Sequence
from typing import ClassVar, Protocol

import torch
from torch._subclasses.fake_tensor import FakeTensor, is_fake

from .. import _native
from .dispatch import is_compiling, is_intercepted

MAX_RANK = 64
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_TORCH_DTYPES = {
    _native.dtype.f32: torch.float32,
    _native.dtype.f16: torch.float16,
    _native.dtype.bf16: torch.bfloat16,
    _native.dtype.f64: torch.float64,
}


class ScalarClass(Protocol):
    """A class such as `fewbits.int8`, which also serves as a name for its dtype."""

    dtype: ClassVar[_native.dtype]


DTypeLike = torch.dtype | _native.dtype | type[ScalarClass]


def without_scalar_class(name: object) -> object:
    """Returns `fewbits.dtype.s8` for `fewbits.int8`, and so on. Other values stay as they are."""
    if isinstance(name, type):
        dtype = getattr(name, "dtype", None)
        if isinstance(dtype, _native.dtype):
            return dtype
    return name


def integer(value: object, name: str, lowest: int, highest: int) -> int:
    if not hasattr(value, "__index__") or type(value) is bool:
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not lowest <= number <= highest:
        raise ValueError(f"{name} is {number}, but must be from {lowest} to {highest}")
    return number


def is_list_of_sizes(value: object) -> bool:
    """Returns whether a value that was read from a file could be a shape."""
    if not isinstance(value, list | tuple) or len(value) > MAX_RANK:
        return False
    are_sizes = all(type(size) is int and size >= 0 for size in value)
    return are_sizes and math.prod(max(size, 1) for size in value) < 2**56


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == full for size, full in pairs)


def flag(value: object, name: str) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(value: object, name: str, choices: Collection[str]) -> str:
    """Returns one of `choices`, which may be given in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} is {value!r}, but must be one of: {', '.join(choices)}")


def float_dtype(dtype: object, name: str) -> torch.dtype:
    """Returns the torch dtype that a `DTypeLike` names, which must be one of `FLOAT_DTYPES`."""
    dtype = without_scalar_class(dtype)
    if isinstance(dtype, _native.dtype):
        dtype = _TORCH_DTYPES.get(dtype, dtype)
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        given = f"the string {dtype!r}" if isinstance(dtype, str) else dtype
        raise TypeError(f"{name} is {given}, but must be float32, float16, bfloat16 or float64")
    return dtype


def float_tensor(x: object, name: str) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in FLOAT_DTYPES:
        method = "dequantize" if x.is_quantized else "float"
        raise TypeError(
            f"{name} is {x.dtype}, but must be float32, float16, bfloat16 or float64: convert it "
            f"with .{method}(), or wrap ready-made codes with fewbits.from_codes"
        )
    return strided_tensor(x, name)


def strided_tensor(x: torch.Tensor, name: str) -> torch.Tensor:
    # Dynamo may not ask a gradient for its layout.
    if x.is_nested or (not is_compiling() and x.layout is not torch.strided):
        raise TypeError(f"{name} is sparse or nested, but must be an ordinary dense tensor")
    return x


def check_not_fake(function: str, data: torch.Tensor, **others: object) -> None:
    """Refuses a fake tensor beside real data. Only a tracer may mix the two."""
    if is_compiling():
        return
    for name, other in others.items():
        if type(other) is FakeTensor and not is_intercepted() and not is_fake(data):
            raise ValueError(
                f"{function}: {name} is a fake tensor, which has no memory, but the data is real"
            )


def repeats_elements(x: torch.Tensor) -> bool:
    """Returns whether two indices of x might name one element, as after expand or unfold."""
    if x.is_contiguous():
        return False
    # Dynamo cannot sort symbolic strides, so each axis is compared with all the others.
    axes = [(stride, size) for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    for index, (stride, _) in enumerate(axes):
        others = axes[:index] + axes[index + 1 :]
        if stride <= sum([(size - 1) * step for step, size in others if step <= stride]):
            return True
    return False


def check_out(
    function: str, out: object, like: torch.Tensor, dtype: DTypeLike | None
) -> torch.dtype:
    """Checks that a result like `like` may be written to `out`, and returns the dtype of `out`."""
    out = float_tensor(out, f"{function}: out")
    check_out_matches(function, out, like, dtype)
    if repeats_elements(out):
        raise ValueError(f"{function}: the elements of out overlap, with strides {out.stride()}")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{function}: out= records no gradient, but out requires one")
    if type(out) is not torch.Tensor:
        check_not_fake(function, like, out=out)
    return out.dtype


def check_out_matches(
    function: str, out: torch.Tensor, like: torch.Tensor, dtype: DTypeLike | None
) -> torch.dtype:
    """Checks only that `out` has the shape and device of `like`, and `dtype` if that is given."""
    if out.shape != like.shape or out.device != like.device:
        raise ValueError(
            f"{function}: out has the shape {tuple(out.shape)} on {out.device}, but the result has "
            f"{tuple(like.shape)} on {like.device}"
        )
    if dtype is not None and float_dtype(dtype, f"{function}: the result's dtype") != out.dtype:
        raise TypeError(f"{function}: out is {out.dtype}, but {dtype} was asked for")
    return out.dtype
