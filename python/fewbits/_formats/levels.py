"""A level has one number for each block of elements. A scale is a product of levels."""

import dataclasses
import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from .._runtime import choice, constant_when_traced, integer, is_compiling
from .elements import E8M0, F32, Fixed, Float, Format, Int, needs_double
from .names import FormatLike, element_format, traced_format_text

Block = None | str | int | tuple[int, int]

MAX_AXIS = 63
MAX_BLOCK = 2**62
MAX_LEVELS = 3
# These say how a level's ideal value is rounded to its format. The last three read an exponent.
ROUNDING_RULES = ("nearest", "rceil", "floor", "ceil", "even")
# These say what the ideal scale is, so only the finest level of scales takes them.
FITTING_RULES = ("mse", "lstsq", "mean", "signed", "fouroversix", "ggml", "hif")
RULES = (*ROUNDING_RULES, *FITTING_RULES)
# A format that reaches this far needs no level above it to bring values into its range.
WIDE_RANGE = 2.0**64


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Level:
    """One level of a scheme's scales, or of its biases.

    Args:
        block: Which elements share one number, as in `Scheme`.
        format: The element format that the numbers are stored in, at its true width.
        rule: How they are chosen. The manual's page on levels lists the rules.

    >>> levels = [fb.Level(16, "uint6"), fb.Level(256, "f16")]
    >>> fb.Scheme(fb.Int(4), levels=levels)
    fewbits.scheme('int4:16:uint6:256:f16')
    """

    __module__ = "fewbits"

    block: str | int | tuple[int, int]
    format: Format
    rule: str | None
    if TYPE_CHECKING:
        _fields: "LevelFields" = dataclasses.field(init=False)

    def __init__(self, block: Block, format: FormatLike, rule: str | None = None) -> None:
        if is_compiling():
            twin = _constant_level(block, traced_format_text(format), rule)
            for name in (*self.__match_args__, "_fields"):
                object.__setattr__(self, name, getattr(twin, name))
            return
        fields = vars(self)
        fields["block"] = checked_block(block, "Level")
        if self.block is None:
            raise ValueError("Level: block is None, but a level needs one, such as 'tensor' or 32")
        fields["format"] = checked_level_format(format, "Level: format")
        fields["rule"] = None if rule is None else choice(rule, "Level: rule", RULES)
        fields["_fields"] = self.block, str(self.format), self.rule

    def __str__(self) -> str:
        return ":".join(filter(None, (block_text(self.block), str(self.format), self.rule)))

    def __repr__(self) -> str:
        rule = f", {self.rule!r}" if self.rule else ""
        return f"fewbits.Level({self.block!r}, {str(self.format)!r}{rule})"


LevelFields = tuple[Block, str, str | None]


@constant_when_traced
def _constant_level(block: Block, format: str, rule: str | None) -> Level:
    return Level(block, format, rule)


def checked_levels(levels: object, name: str) -> tuple[Level, ...]:
    if not isinstance(levels, list | tuple) or not all(isinstance(x, Level) for x in levels):
        raise TypeError(f"Scheme: {name} must be a list of fewbits.Level, not {levels!r:.60}")
    return tuple(levels)


def checked_level_format(given: FormatLike, name: str) -> Format:
    found = element_format(given)
    if found.max <= 0:
        raise ValueError(f"{name} is {found}, which has no positive value")
    if found != E8M0 and needs_double(found):
        raise ValueError(f"{name} is {found}, whose arithmetic float32 cannot do exactly")
    return found


def check_nesting(levels: Sequence[Level], name: str) -> None:
    if len(levels) > MAX_LEVELS:
        raise ValueError(f"Scheme: there are {len(levels)} {name}, and the limit is {MAX_LEVELS}")
    for fine, coarse in pairwise(level.block for level in levels):
        if not _nests(fine, coarse):
            raise ValueError(
                f"Scheme: {name} go from the finest to the coarsest, and each block must hold "
                f"whole blocks of the one before, but {block_text(coarse)} follows "
                f"{block_text(fine)}"
            )


def _nests(fine: Block, coarse: Block) -> bool:
    """Whether a tile holds whole runs depends on the tensor's axes, so its packing checks that."""
    if isinstance(fine, int):
        is_longer_run = isinstance(coarse, int) and coarse % fine == 0
        return is_longer_run or coarse in ("row", "tensor") or isinstance(coarse, tuple)
    if isinstance(fine, tuple) and isinstance(coarse, tuple):
        return coarse[0] % fine[0] == coarse[1] % fine[1] == 0
    return coarse == "tensor"


def has_only_powers_of_two(format: Format) -> bool:
    if isinstance(format, Float | Int | Fixed):
        return isinstance(format, Float) and format.man == 0
    return all(math.frexp(value)[0] == 0.5 for value in format.values if 0 < value < math.inf)


def room_of(format: Format) -> float:
    """Returns where the level above puts this level's largest number."""
    return format.max if format.max < WIDE_RANGE else 1


def least_scale(format: Format) -> float:
    """Returns the least scale that is ever derived in this format."""
    if format == E8M0:
        return E8M0.min
    if isinstance(format, Float):
        least = 2.0 ** (format._min_exponent - format.man * format.subnormals)
    elif isinstance(format, Int | Fixed):
        least = max(format.min, 2.0**-format.frac if isinstance(format, Fixed) else 1)
    else:
        least = min(value for value in format.values if value > 0)
    return max(least, 2.0**F32._min_exponent)


def block_text(block: Block) -> str:
    return f"{block[0]}x{block[1]}" if isinstance(block, tuple) else str(block).lower()


def channel_axis(block: Block) -> int | None:
    is_per_channel = isinstance(block, str) and block.startswith("axis")
    return int(str(block).removeprefix("axis")) if is_per_channel else None


def checked_block(block: object, owner: str) -> Block:
    if block is None:
        return None
    if isinstance(block, tuple | list):
        if len(block) != 2:
            raise ValueError(f"{owner}: block is {block!r}, but a tile is (rows, columns)")
        rows, columns = (integer(side, f"{owner}: a side of block", 1, MAX_BLOCK) for side in block)
        return rows, columns
    if not isinstance(block, str):
        return integer(block, f"{owner}: block", 1, MAX_BLOCK)
    text = block.strip().lower()
    if text in ("tensor", "row", "none"):
        return None if text == "none" else text
    if axis := re.fullmatch(r"axis(-?[0-9]{1,20})", text):
        name = f"{owner}: the axis of block"
        return f"axis{integer(int(axis[1]), name, -MAX_AXIS - 1, MAX_AXIS)}"
    if sides := re.fullmatch(r"([0-9]{1,20})(?:x([0-9]{1,20}))?", text):
        return checked_block((int(sides[1]), int(sides[2])) if sides[2] else int(sides[1]), owner)
    raise ValueError(
        f"{owner}: block is {block!r:.40}, but must be tensor, row, axisN, a length such as 32, a "
        "tile such as 128x128, or none"
    )
