"""Describes the sums of GPUs' tensor cores. cpp/gemm/tensor_core_sum.h has their arithmetic."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from .._formats import F16, F32, Format, SchemeLike, traced_text
from .._formats.grammar import element_format
from .._runtime import choice, constant_when_traced, is_compiling

PREFIX = "tensor_core"


class Instruction(NamedTuple):
    """An instruction adds `products` products at once, aligned to `fraction` bits."""

    products: int
    fraction: int
    mantissa: int = 23  # A float32 sum keeps this many bits.


class Chip(NamedTuple):
    # A tuple of types stands for any two of them.
    instructions: dict[tuple[str, ...], Instruction]
    # A sum of zero counts as having these exponents, in float32 and in float16. AMD's has none.
    least_exponents: tuple[int, int] | None


def _wide(products: int, fraction: int) -> dict[tuple[str, ...], Instruction]:
    half = Instruction(products, fraction)
    return {("f16",): half, ("bf16",): half, ("tf32",): Instruction(products // 2, fraction)}


_FP8 = ("e4m3", "e5m2")
CHIPS = {
    "v100": Chip({("f16",): Instruction(4, 23)}, (-131, -19)),
    "a100": Chip(_wide(8, 24), (-132, -20)),
    "h100": Chip(_wide(16, 25) | {_FP8: Instruction(32, 13, 13)}, (-133, -21)),
    "b200": Chip(
        _wide(16, 25) | {(*_FP8, "e3m2", "e2m3", "e2m1"): Instruction(32, 25)}, (-133, -21)
    ),
    "mi300": Chip(_wide(8, 24) | {("e4m3fnuz", "e5m2fnuz"): Instruction(16, 24)}, None),
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class TensorCore:
    """An accumulator that gives a product the bits of one GPU's tensor cores, on any device.

    The operands' types choose the instruction. The manual's page on training lists them.

    Args:
        name: "v100", "a100", "h100", "b200" or "mi300".
        format: that of the running sum. It is "f32", or on NVIDIA's chips also "f16".

    >>> x = torch.tensor([[256.0, 0.125]]).to(torch.float8_e4m3fn)
    >>> for name in ("h100", "b200"):
    ...     print(fb.linear(x, x, out_dtype=torch.float32, accumulator=fb.TensorCore(name)).item())
    65536.0
    65536.015625
    """

    __module__ = "fewbits"

    name: str
    format: Format
    if TYPE_CHECKING:
        _text: str = dataclasses.field(init=False)

    def __init__(self, name: str, format: SchemeLike = "f32") -> None:
        fields = _fields(name, traced_text(format) if is_compiling() else format)
        for field in ("name", "format", "_text"):
            object.__setattr__(self, field, getattr(fields, field))

    def __repr__(self) -> str:
        return f"TensorCore({self.name!r}{', ' + repr('f16') if self.format == F16 else ''})"

    def __reduce__(self) -> tuple[type["TensorCore"], tuple[str, Format]]:
        return TensorCore, (self.name, self.format)


@dataclasses.dataclass(frozen=True)
class _Fields:
    name: str
    format: Format
    _text: str


@constant_when_traced
def _fields(name: str, format: SchemeLike) -> _Fields:
    name = choice(name, "TensorCore: name", tuple(CHIPS))
    try:
        element = element_format(format)
    except (TypeError, ValueError) as error:
        raise type(error)(f"TensorCore: format must be an element format: {error}") from None
    formats = (F32, F16) if CHIPS[name].least_exponents else (F32,)
    if element not in formats:
        raise ValueError(
            f"TensorCore: format is {element}, but {name} sums in {' or '.join(map(str, formats))}"
        )
    return _Fields(name, element, f"{PREFIX} {name} {element}")


def is_tensor_core(text: str | None) -> bool:
    """Says whether the accumulator that `as_text` names is a TensorCore."""
    return text is not None and text.startswith(PREFIX)
