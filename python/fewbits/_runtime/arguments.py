"""Checks on arguments that many functions share."""

import math
import operator
from collections.abc import Collection

import torch

from .dispatch import is_compiling

MAX_RANK = 64
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def integer(value: object, name: str, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not lowest <= number <= highest:
        raise ValueError(f"{name} is {number}, but must be from {lowest} to {highest}")
    return number


def is_list_of_sizes(value: object) -> bool:
    """Whether something read from a file could be a shape."""
    if not isinstance(value, list | tuple) or len(value) > MAX_RANK:
        return False
    are_sizes = all(type(size) is int and size >= 0 for size in value)
    return are_sizes and math.prod(max(size, 1) for size in value) < 2**56


def flag(value: object, name: str) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(value: object, name: str, choices: Collection[str]) -> str:
    """One of `choices`, given in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} is {value!r}, but must be one of: {', '.join(choices)}")


def float_dtype(dtype: object, name: str) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} is {dtype}, but must be float32, float16, bfloat16 or float64")
    return dtype


def float_tensor(x: object, name: str) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} is {x.dtype}, but must be float32, float16, bfloat16 or float64: convert it "
            "with .float(), or wrap ready-made codes with fewbits.from_codes"
        )
    # Dynamo may not ask a gradient for its layout.
    if not is_compiling() and (x.layout != torch.strided or x.is_nested):
        raise TypeError(f"{name} is sparse or nested, but must be an ordinary dense tensor")
    return x


def check_out(
    function: str, out: object, like: torch.Tensor, dtype: torch.dtype | None
) -> torch.dtype:
    """The dtype of `out`, once it is known to suit a result with the shape and device of `like`."""
    out = float_tensor(out, f"{function}: out")
    if out.shape != like.shape or out.device != like.device:
        raise ValueError(
            f"{function}: out has the shape {tuple(out.shape)} on {out.device}, but the result has "
            f"{tuple(like.shape)} on {like.device}"
        )
    if dtype is not None and dtype != out.dtype:
        raise TypeError(f"{function}: out is {out.dtype}, but {dtype} was asked for")
    return out.dtype
