"""Describes a running sum in any format. cpp/gemm/accumulate.h has its arithmetic."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._formats import Fixed, Float, Format, HiFloat8, Int, SchemeLike, traced_text
from .._formats.grammar import element_format
from .._native import gemm_call, quant
from .._runtime import choice, constant_when_traced, integer, is_compiling
from .codecs import (
    RANDOM_BITS,
    ROUNDINGS,
    checked_overflow,
    codec_of,
    joined_rounding,
    native_codec,
    own_rounding,
    split_rounding,
)
from .given import checked_random_bits, checked_seed
from .operators import seed_tensor
from .tensor_core import TensorCore, is_tensor_core

_CPU = torch.device("cpu")
_DIGITS_OF_DOUBLE = 53
# No sum has more products than this, and kernels count them in 32 bits.
_LONGEST_CHUNK = 2**31 - 2**12


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Accumulator:
    """Rounds the running sum of a product to `format`, after every `chunk` products.

    The sum starts at zero and takes the products in rising order of K. They are exact, and those
    of a chunk are added in float64. Adding a chunk to the sum rounds once.

    Args:
        format: an element format or its name, such as "e5m10", "bf16" or "fixed24.12".
        rounding, seed, random_bits: as in `quantize`. With no seed, each call draws one.
        chunk: how many products are added up before each rounding.
        overflow: by default, or with "special", a sum that is too large becomes infinity, or NaN
            where the format has only that, and saturates where it has neither. With "saturate"
            it always saturates. With "wrap", integers and fixed point keep their low bits.

    >>> ones = torch.ones(1, 64)
    >>> fb.linear(ones, ones, accumulator=fb.Accumulator("e5m2")).item()
    8.0
    """

    __module__ = "fewbits"

    format: Format
    rounding: str
    chunk: int
    overflow: str
    seed: int | torch.Tensor | None
    random_bits: int
    if TYPE_CHECKING:
        _text: str = dataclasses.field(init=False)

    def __init__(
        self,
        format: SchemeLike,
        rounding: str | None = None,
        chunk: int = 1,
        *,
        overflow: str | None = None,
        seed: int | torch.Tensor | None = None,
        random_bits: int = RANDOM_BITS,
    ) -> None:
        if is_compiling():
            name = traced_text(format).split(":")[0] if not isinstance(format, str) else format
            chunk, random_bits = operator.index(chunk), operator.index(random_bits)
            fields = _fields(name, rounding, chunk, overflow, random_bits)
        else:
            fields = _fields(format, rounding, chunk, overflow, random_bits)
            if seed is not None:
                checked_seed("Accumulator", seed, getattr(seed, "device", _CPU))
        for name in ("format", "rounding", "chunk", "overflow", "random_bits", "_text"):
            object.__setattr__(self, name, getattr(fields, name))
        object.__setattr__(self, "seed", seed)

    def __repr__(self) -> str:
        keywords = f", overflow={self.overflow!r}"
        keywords += f", seed={self.seed!r}" * (self.seed is not None)
        keywords += f", random_bits={self.random_bits}" * (self.random_bits != RANDOM_BITS)
        return f"Accumulator({str(self.format)!r}, {self.rounding!r}, {self.chunk}{keywords})"

    def __reduce__(self) -> tuple[Callable[..., "Accumulator"], tuple[Format, str, int]]:
        keywords = {name: getattr(self, name) for name in ("overflow", "seed", "random_bits")}
        return functools.partial(Accumulator, **keywords), (self.format, self.rounding, self.chunk)


SimulatedSum = Accumulator | TensorCore


@dataclasses.dataclass(frozen=True)
class _Fields:
    format: Format
    rounding: str
    chunk: int
    overflow: str
    random_bits: int
    _text: str


@constant_when_traced
def _fields(
    format: SchemeLike, rounding: str | None, chunk: int, overflow: str | None, random_bits: int
) -> _Fields:
    try:
        element = element_format(format)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Accumulator: format must be an element format: {error}") from None
    rounding = own_rounding(element) if rounding is None else rounding
    rounding = choice(rounding, "Accumulator: rounding", ROUNDINGS)
    chunk = integer(chunk, "Accumulator: chunk", 1, 2**63 - 1)
    overflow = "special" if overflow is None else overflow
    overflow = checked_overflow(overflow, element, "Accumulator: overflow")
    count = checked_random_bits("Accumulator", random_bits, rounding == "stochastic")
    mode = joined_rounding(rounding, count)
    return _Fields(
        element, rounding, chunk, overflow, count, f"{mode} {overflow} {chunk} {element}"
    )


def as_text(accumulator: object, function: str) -> str | None:
    """Returns all but the seed, in a form that an operator can take."""
    if accumulator is None or isinstance(accumulator, (Accumulator, TensorCore)):
        return None if accumulator is None else accumulator._text
    raise TypeError(
        f"{function}: accumulator is {accumulator!r}; it must be like "
        "fewbits.Accumulator('e5m10') or fewbits.TensorCore('h100')"
    )


def seed_of(accumulator: object, x: object) -> torch.Tensor | None:
    """Returns a seed on x's device if the rounding is stochastic. Call it outside any operator."""
    if not isinstance(accumulator, Accumulator) or accumulator.rounding != "stochastic":
        return None
    device = x.device if isinstance(x, torch.Tensor) else _CPU
    return seed_tensor(checked_seed("Accumulator", accumulator.seed, device), device)


def saturates(text: str) -> bool:
    """Says whether the accumulator that `as_text` names makes an infinite sum finite."""
    if is_tensor_core(text):
        return False
    _, overflow, _, name = text.split(" ", 3)
    return codec_of(element_format(name), None, overflow).overflow in ("saturate", "wrap")


class TensorCoreSum(NamedTuple):
    """The fields of gemm::TensorCoreSum, which explains them."""

    vendor: gemm_call.Vendor
    intake: gemm_call.Intake
    scales: gemm_call.Scales
    period: int
    group: int
    fraction: int
    mantissa: int
    least_exponent: int
    min_exponent_a: int
    min_exponent_b: int


class RunningSum(NamedTuple):
    """This is what kernels know of an accumulator."""

    codec: quant.Codec
    chunk: int
    digits: int
    needs_double: bool
    is_stochastic: bool
    tensor_core: TensorCoreSum | None = None


def running_sum(text: str | None) -> RunningSum | None:
    """Returns what kernels need to know of the accumulator that `as_text` names."""
    if text is None:
        return None
    mode, overflow, chunk, name = text.split(" ", 3)
    rounding, random_bits = split_rounding(mode)
    element = element_format(name)
    needs_double = codec_of(element).needs_double
    digits = _DIGITS_OF_DOUBLE
    # A sum that wraps keeps its low bits, however many digits it had above them.
    if rounding != "stochastic" and overflow != "wrap" and not needs_double:
        if isinstance(element, Int | Fixed):
            digits = element.bits
        elif isinstance(element, Float | HiFloat8):
            digits = 1 + (element.man if isinstance(element, Float) else 3)
    return RunningSum(
        native_codec(element, rounding, overflow, random_bits),
        min(int(chunk), _LONGEST_CHUNK),
        digits,
        needs_double,
        rounding == "stochastic",
    )
