"""A scheme is an element format together with the way that it is scaled."""

import dataclasses
import functools
import numbers
import re
from typing import TYPE_CHECKING

import numpy as np

from .._runtime import choice, constant_when_traced, integer, is_compiling
from .elements import BF16, E4M3, E8M0, F16, F32, NF4, Float, Format, Int, scale_target, shortest
from .names import WHOLE_SCHEMES, FormatLike, element_format, traced_format_text

Block = None | str | int | tuple[int, int]

MAX_AXIS = 63
MAX_BLOCK = 2**62
SCALE_FORMATS = {"f32": F32, "f16": F16, "bf16": BF16, "e4m3": E4M3, "e8m0": E8M0}
RULES = ("nearest", "rceil", "floor", "ceil", "even", "mse")


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Scheme:
    """An element format and how it is scaled.

    Args:
        element: A format, its name, or a dtype.
        block: Which elements share a scale: "tensor", "row", "axisN", the length of a run, or the
            (rows, columns) of a tile over the last two axes. None makes a plain cast.
        along: The axis that rows and runs follow.
        scale_format: The format of the scales: "f32", "f16", "bf16", "e4m3" or "e8m0".
        zero_point: Whether integers have a zero point. With True it is added before rounding, and
            with "after" it is added after rounding.
        global_scale: Whether there is a float32 scale above those of the blocks.
        rule: How a scale is chosen: "nearest", "rceil", "floor", "ceil", "even" or "mse". The
            default is "floor" for e8m0 scales, and "nearest" for the others.
        target: The value that a derived scale maps a block's largest magnitude to. By default it
            is the format's largest value, except in HiF8 and posits, which are coarse there.

    >>> fb.Scheme("int4", 128, scale_format="f16", zero_point=True)
    fewbits.scheme('int4:128:f16:zp')
    """

    __module__ = "fewbits"

    element: Format
    block: Block
    along: int
    scale_format: Float
    zero_point: bool | str
    global_scale: bool
    rule: str | None
    target: float | None
    if TYPE_CHECKING:
        _text: str = dataclasses.field(init=False)

    def __init__(
        self,
        element: FormatLike,
        block: Block = None,
        *,
        along: int = -1,
        scale_format: FormatLike = "f32",
        zero_point: bool | str = False,
        global_scale: bool | FormatLike = False,
        rule: str | None = None,
        target: float | None = None,
    ) -> None:
        if is_compiling():
            names = traced_format_text(element), traced_format_text(scale_format)
            twin = _constant_scheme(*names, block, along, zero_point, global_scale, rule, target)
            for name in (*self.__match_args__, "_text"):
                object.__setattr__(self, name, getattr(twin, name))
            return
        fields = vars(self)
        fields["element"] = element_format(element)
        fields["block"] = _checked_block(block)
        fields["along"] = integer(along, "Scheme: along", -MAX_AXIS - 1, MAX_AXIS)
        fields["scale_format"] = element_format(scale_format)
        fields["zero_point"] = (
            bool(zero_point)
            if zero_point in (True, False)
            else choice(zero_point, "Scheme: zero_point, if not True or False,", ("after",))
        )
        if global_scale not in (True, False) and element_format(global_scale) != F32:
            raise ValueError(f"Scheme: global_scale is {global_scale}, but only float32 is allowed")
        fields["global_scale"] = bool(global_scale)
        fields["rule"] = None if rule is None else choice(rule, "Scheme: rule", RULES)
        fields["target"] = None if target is None else _checked_target(target, self.element)
        scaling = (self.scale_format != F32, self.zero_point, self.global_scale, self.rule, target)
        if self.block is None and any(scaling):
            fields["block"] = "tensor"
        self._check()
        if self.rule == self._default_rule:
            fields["rule"] = None
        if self.target == scale_target(self.element):
            fields["target"] = None
        fields["_text"] = _text_of(self)

    def _check(self) -> None:
        if self.scale_format not in SCALE_FORMATS.values():
            raise ValueError(
                f"Scheme: scale_format is {self.scale_format}, but must be one of: "
                + ", ".join(SCALE_FORMATS)
            )
        if self.along != -1 and not self._follows_an_axis:
            raise ValueError(f"Scheme: along is for rows and runs, but block is {self.block!r}")
        if self.zero_point and not isinstance(self.element, Int):
            raise ValueError(f"Scheme: zero_point needs an integer element, not {self.element}")
        if self.zero_point and self.target is not None:
            raise ValueError(
                "Scheme: target is for scales with no zero point, since a zero point maps a "
                "block's range to the whole of the format's"
            )
        if self.block is not None and not 2.0**-126 <= scale_target(self.element) <= F32.max:
            raise ValueError(
                f"Scheme: {self.element} cannot be scaled: scales are worked out in float32, so "
                "its largest value must be a normal float32"
            )
        if self.scale_format != E8M0:
            rules, case = ["nearest"], f"{self.scale_format} scales"
        elif self.zero_point:
            rules, case = [], "e8m0 scales with a zero point"
        else:
            rules = ["floor", "ceil", *["even"] * isinstance(self.element, Float)]
            case = f"e8m0 scales over {self.element}"
        if self.rule is not None:
            choice(self.rule, f"Scheme: rule, for {case},", [*rules, "rceil", "mse"])

    @property
    def _scale_target(self) -> float:
        return self.target or scale_target(self.element)

    @property
    def _default_rule(self) -> str:
        if self.scale_format != E8M0:
            return "nearest"
        return "rceil" if self.zero_point else "floor"

    @property
    def _follows_an_axis(self) -> bool:
        return self.block == "row" or isinstance(self.block, int)

    @property
    def _channel_axis(self) -> int | None:
        is_per_channel = isinstance(self.block, str) and self.block.startswith("axis")
        return int(str(self.block).removeprefix("axis")) if is_per_channel else None

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"fewbits.scheme({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scheme) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


SchemeLike = Scheme | FormatLike


@constant_when_traced
def _constant_scheme(
    element: str,
    scale_format: str,
    block: Block,
    along: int,
    zero_point: bool | str,
    global_scale: bool | FormatLike,
    rule: str | None,
    target: float | None,
) -> Scheme:
    return Scheme(
        element,
        block,
        along=along,
        scale_format=scale_format,
        zero_point=zero_point,
        global_scale=global_scale,
        rule=rule,
        target=target,
    )


@functools.lru_cache(maxsize=1024)
def changed(scheme: Scheme, **fields: Block | FormatLike | float) -> Scheme:
    """Returns the scheme with some of its fields replaced."""
    keywords = {field.name: getattr(scheme, field.name) for field in dataclasses.fields(scheme)}
    keywords.update(fields)
    return Scheme(**keywords)


def bare_block(element: Format) -> Block:
    """Returns the block of a scheme whose text names only its element."""
    return "tensor" if isinstance(element, Int) else 64 if element == NF4 else None


def _text_of(scheme: Scheme) -> str:
    block = scheme.block
    parts = [str(scheme.element)]
    if block != bare_block(scheme.element):
        parts.append(f"{block[0]}x{block[1]}" if isinstance(block, tuple) else str(block).lower())
    if scheme.scale_format != F32:
        parts.append(str(scheme.scale_format))
    if scheme.zero_point:
        parts.append("zpafter" if scheme.zero_point == "after" else "zp")
    if scheme.global_scale:
        parts.append("global")
    if scheme.rule:
        parts.append(scheme.rule)
    if scheme.target:
        parts.append(f"target{shortest(scheme.target)}")
    if scheme.along != -1:
        parts.append(f"along{scheme.along}")
    text = ":".join(parts)
    for name, spelt_out in WHOLE_SCHEMES.items():
        if f"{text}:".startswith(f"{spelt_out}:"):
            return name + text.removeprefix(spelt_out)
    return text


def _checked_target(target: object, element: Format) -> float:
    """Returns the target as a float32, in which scales are worked out."""
    if not isinstance(target, numbers.Real) or isinstance(target, bool):
        raise TypeError(f"Scheme: target must be a number, not {target!r:.40}")
    least, most = 2.0**-126, min(max(element.max, -element.min), F32.max)
    if not least <= target <= most:  # type: ignore[operator]
        raise ValueError(
            f"Scheme: target is {target}, but must be from 2^-126 to {most:g}, the largest "
            f"magnitude of {element}"
        )
    return float(np.float32(float(target)))


def _checked_block(block: object) -> Block:
    if block is None:
        return None
    if isinstance(block, tuple | list):
        if len(block) != 2:
            raise ValueError(f"Scheme: block is {block!r}, but a tile is (rows, columns)")
        rows, columns = (integer(side, "Scheme: a side of block", 1, MAX_BLOCK) for side in block)
        return rows, columns
    if not isinstance(block, str):
        return integer(block, "Scheme: block", 1, MAX_BLOCK)
    text = block.strip().lower()
    if text in ("tensor", "row", "none"):
        return None if text == "none" else text
    if axis := re.fullmatch(r"axis(-?[0-9]{1,20})", text):
        return f"axis{integer(int(axis[1]), 'Scheme: the axis of block', -MAX_AXIS - 1, MAX_AXIS)}"
    if sides := re.fullmatch(r"([0-9]{1,20})(?:x([0-9]{1,20}))?", text):
        return _checked_block((int(sides[1]), int(sides[2])) if sides[2] else int(sides[1]))
    raise ValueError(
        f"Scheme: block is {block!r:.40}, but must be tensor, row, axisN, a length such as 32, a "
        "tile such as 128x128, or none"
    )
