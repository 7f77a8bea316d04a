"""A scheme is an element format together with the way that it is scaled."""

import dataclasses
import functools
import numbers
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._runtime import choice, constant_when_traced, integer, is_compiling
from .elements import (
    BF16,
    E4M3,
    E8M0,
    F16,
    F32,
    NF4,
    Float,
    Format,
    Int,
    needs_double,
    scale_target,
    shortest,
)
from .levels import (
    MAX_AXIS,
    ROUNDING_RULES,
    RULES,
    Block,
    Level,
    LevelFields,
    block_text,
    channel_axis,
    check_nesting,
    checked_block,
    checked_level_format,
    checked_levels,
)
from .names import WHOLE_SCHEMES, FormatLike, element_format, traced_format_text
from .rules import default_rule, finest_rules, upper_rules

# Torch has a dtype for each of these formats.
SCALE_FORMATS = {"f32": F32, "f16": F16, "bf16": BF16, "e4m3": E4M3, "e8m0": E8M0}
MAX_ROTATION = 1024
_GLOBAL = Level("tensor", F32)


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Scheme:
    """An element format and how it is scaled. A code q stands for (q - z) S + B.

    Args:
        element: A format, its name, or a dtype.
        block: Which elements share a scale: "tensor", "row", "axisN", the length of a run, or the
            (rows, columns) of a tile over the last two axes. None makes a plain cast.
        along: The axis that rows, runs and a rotation follow.
        scale_format: The format of the scales, such as "f32", "f16", "e4m3" or "e8m0".
        zero_point: Whether integers have a zero point z. With True it is added before rounding,
            and with "after" it is added after rounding.
        global_scale: Whether there is a float32 scale above all the others.
        rule: How a scale is chosen, such as "nearest", "rceil", "floor" or "mse". The default is
            "floor" for e8m0 scales, "nearest" for other floats, and "rceil" for the rest.
        target: The value that a derived scale maps a block's largest magnitude to. By default it
            is the format's largest value, except in HiF8 and posits, which are coarse there.
        levels: Up to three levels whose product is S, from the finest to the coarsest. They take
            the place of `block`, `scale_format`, `rule` and `upper_levels`.
        upper_levels: The levels between the finest and the global scale.
        bias_levels: Up to three levels whose product is B. The finest has the scales' block.
        rotation: The length of the runs that a Hadamard transform rotates, as 128 or "had128".
        rotation_seed: The seed of that transform's random signs.

    >>> fb.Scheme("int4", 128, scale_format="f16", zero_point=True)
    fewbits.scheme('int4:128:f16:zp')
    >>> fb.scheme("nvfp4").levels
    (fewbits.Level(16, 'e4m3'), fewbits.Level('tensor', 'f32'))
    """

    __module__ = "fewbits"

    element: Format
    block: Block
    along: int
    scale_format: Format
    zero_point: bool | str
    global_scale: bool
    rule: str | None
    target: float | None
    upper_levels: tuple[Level, ...]
    bias_levels: tuple[Level, ...]
    rotation: int | None
    rotation_seed: int
    if TYPE_CHECKING:
        _text: str = dataclasses.field(init=False)
        # The one-pass kernels choose these scales. Any others take the kernels for levels.
        _is_simple: bool = dataclasses.field(init=False)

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
        levels: Sequence[Level] = (),
        upper_levels: Sequence[Level] = (),
        bias_levels: Sequence[Level] = (),
        rotation: int | str | None = None,
        rotation_seed: int = 0,
    ) -> None:
        if is_compiling():
            twin = _constant_scheme(
                traced_format_text(element),
                block,
                along,
                traced_format_text(scale_format),
                zero_point,
                global_scale,
                rule,
                target,
                rotation,
                rotation_seed,
                *[tuple([x._fields for x in each]) for each in (levels, upper_levels, bias_levels)],
            )
            for name in (*self.__match_args__, "_text", "_is_simple"):
                object.__setattr__(self, name, getattr(twin, name))
            return
        fields = vars(self)
        fields["element"] = element_format(element)
        fields["block"] = checked_block(block, "Scheme")
        fields["along"] = integer(along, "Scheme: along", -MAX_AXIS - 1, MAX_AXIS)
        fields["scale_format"] = checked_level_format(scale_format, "Scheme: scale_format")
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
        fields["upper_levels"] = checked_levels(upper_levels, "upper_levels")
        fields["bias_levels"] = checked_levels(bias_levels, "bias_levels")
        fields["rotation"] = None if rotation is None else _checked_rotation(rotation)
        fields["rotation_seed"] = integer(rotation_seed, "Scheme: rotation_seed", 0, 2**63 - 1)
        self._take_levels(checked_levels(levels, "levels"))
        scaling = (self.scale_format != F32, self.zero_point, self.global_scale, self.rule, target)
        if self.block is None and any((*scaling, self.upper_levels, self.bias_levels)):
            fields["block"] = "tensor"
        self._check_fields()
        self._check_levels()
        self._drop_defaults()
        if self.rule == "lstsq" and not self._has_one_float_level():
            # There mse is that same search.
            fields["rule"] = "mse"
        has_plain_rule = self.rule in (None, *ROUNDING_RULES, "mse")
        fields["_is_simple"] = has_plain_rule and self._has_one_float_level()
        if not self._is_simple and (self.zero_point == "after" or needs_double(self.element)):
            cause = "zpafter" if self.zero_point == "after" else f"the element {self.element}"
            raise ValueError(
                f"Scheme: {cause} needs one level of float scales, with no biases and no rule but "
                f"{', '.join(ROUNDING_RULES)} or mse"
            )
        fields["_text"] = _text_of(self)

    def _take_levels(self, levels: tuple[Level, ...]) -> None:
        fields = vars(self)
        if levels:
            if (self.block, self.scale_format, self.rule, self.upper_levels) != (
                None,
                F32,
                None,
                (),
            ):
                raise ValueError(
                    "Scheme: levels takes the place of block, scale_format, rule and upper_levels, "
                    "so give none of those with it"
                )
            finest = levels[0]
            fields.update(block=finest.block, scale_format=finest.format, rule=finest.rule)
            fields["upper_levels"] = levels[1:]
        if self.upper_levels[-1:] == (_GLOBAL,) and not self.global_scale:
            fields.update(upper_levels=self.upper_levels[:-1], global_scale=True)

    def _check_fields(self) -> None:
        if self.along != -1 and not (self._follows_an_axis or self.rotation):
            raise ValueError(f"Scheme: along is for rows and runs, but block is {self.block!r}")
        if self.rotation_seed and not self.rotation:
            raise ValueError("Scheme: rotation_seed is given, but there is no rotation")
        if self.zero_point and not isinstance(self.element, Int):
            raise ValueError(f"Scheme: zero_point needs an integer element, not {self.element}")
        if self.zero_point and self.bias_levels:
            raise ValueError("Scheme: a zero point and biases both shift a block, so give only one")
        if self._has_offsets and self.target is not None:
            raise ValueError(
                "Scheme: target is for scales with no zero point or bias, since those map a "
                "block's range to the whole of the format's"
            )
        if self.block is not None and not 2.0**-126 <= scale_target(self.element) <= F32.max:
            raise ValueError(
                f"Scheme: {self.element} cannot be scaled: scales are worked out in float32, so "
                "its largest value must be a normal float32"
            )

    def _check_levels(self) -> None:
        check_nesting(self.levels, "levels")
        check_nesting(self.bias_levels, "bias_levels")
        if self.rule is not None:
            offsets = bool(self.zero_point), bool(self.bias_levels)
            over = "with a zero point" if self.zero_point else f"over {self.element}"
            rules = finest_rules(self.element, self.scale_format, *offsets)
            choice(self.rule, f"Scheme: rule, for {self.scale_format} scales {over},", rules)
        if self.rule == "ggml" and (len(self.levels) > 1 or len(self.bias_levels) > 1):
            raise ValueError("Scheme: the rule ggml is for one level of scales and of biases")
        for level in self.upper_levels:
            name = f"Scheme: the rule of an upper level of {level.format}"
            choice(level.rule or "rceil", name, upper_rules(level))
        for level in self.bias_levels:
            choice(level.rule or "rceil", "Scheme: the rule of a bias", ("nearest", "rceil"))
        if not self.bias_levels:
            return
        finest = self.bias_levels[0]
        if finest.block != self.block:
            raise ValueError(
                f"Scheme: the finest bias has the block {block_text(finest.block)}, but must have "
                f"that of the finest scale, {block_text(self.block)}"
            )
        signed = self.bias_levels[: 1 if self.element.min < 0 else None]
        if all(level.format.min >= 0 for level in signed):
            which = "finest level" if self.element.min < 0 else "levels"
            raise ValueError(
                f"Scheme: a bias over {self.element} may be negative, so its {which} cannot be "
                f"only {', '.join(str(level.format) for level in signed)}: use a signed format"
            )

    def _drop_defaults(self) -> None:
        def plain(level: Level, default: str) -> Level:
            return Level(level.block, level.format) if level.rule == default else level

        fields = vars(self)
        if self.rule == self._default_rule:
            fields["rule"] = None
        if self.target == scale_target(self.element) and self.rule not in ("signed", "ggml"):
            fields["target"] = None
        # With no rule, this level would read back as the global scale.
        fields["upper_levels"] = tuple(
            level if level.block == "tensor" and level.format == F32 else plain(level, "rceil")
            for level in self.upper_levels
        )
        fields["bias_levels"] = tuple(
            plain(level, "rceil" if index else "nearest")
            for index, level in enumerate(self.bias_levels)
        )

    def _has_one_float_level(self) -> bool:
        format = self.scale_format
        is_like_ieee = (
            isinstance(format, Float)
            and format.bits in (8, 16, 32)
            and format.man > 0
            and format.subnormals
            and format.specials in ("ieee", "fn")
            and (format.signed or format.bits == 8)
        )
        return (is_like_ieee or format == E8M0) and not self._is_nested

    @property
    def levels(self) -> tuple[Level, ...]:
        """Gives the levels of scales from the finest to the coarsest, the global one included."""
        if self.block is None:
            return ()
        return *self._block_levels, *[_GLOBAL] * self.global_scale

    @property
    def _block_levels(self) -> tuple[Level, ...]:
        """Gives the levels of scales without the global one."""
        if self.block is None:
            return ()
        return Level(self.block, self.scale_format, self.rule), *self.upper_levels

    @property
    def _is_nested(self) -> bool:
        """Says whether a value needs more than one block's scale and the global one."""
        return bool(self.upper_levels or self.bias_levels)

    @property
    def _is_elementwise(self) -> bool:
        """Says whether a code follows from its own element, given the scale and the zero point."""
        return self._is_simple and not self.rotation

    @property
    def _has_offsets(self) -> bool:
        return bool(self.zero_point or self.bias_levels)

    @property
    def _has_tiles(self) -> bool:
        others = (*self.upper_levels, *self.bias_levels)
        return isinstance(self.block, tuple) or any(isinstance(x.block, tuple) for x in others)

    @property
    def _scale_target(self) -> float:
        return self.target or scale_target(self.element)

    @property
    def _global_reach(self) -> float:
        """Under the global scale, the tensor's largest magnitude is this many of the top steps."""
        if self.bias_levels or (self.zero_point and self.element.min == 0):
            # A block's range may be twice that magnitude.
            return (self.element.max - self.element.min) / 2
        return self._scale_target

    @property
    def _default_rule(self) -> str:
        return default_rule(self.scale_format, self._has_offsets)

    @property
    def _follows_an_axis(self) -> bool:
        return self.block == "row" or isinstance(self.block, int)

    @property
    def _channel_axis(self) -> int | None:
        return channel_axis(self.block)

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
    block: Block,
    along: int,
    scale_format: str,
    zero_point: bool | str,
    global_scale: bool | FormatLike,
    rule: str | None,
    target: float | None,
    rotation: int | str | None,
    rotation_seed: int,
    *chains: tuple[LevelFields, ...],
) -> Scheme:
    levels, upper_levels, bias_levels = ([Level(*each) for each in chain] for chain in chains)
    return Scheme(
        element,
        block,
        along=along,
        scale_format=scale_format,
        zero_point=zero_point,
        global_scale=global_scale,
        rule=rule,
        target=target,
        levels=levels,
        upper_levels=upper_levels,
        bias_levels=bias_levels,
        rotation=rotation,
        rotation_seed=rotation_seed,
    )


@functools.lru_cache(maxsize=1024)
def changed(scheme: Scheme, **fields: Block | FormatLike | float | tuple[Level, ...]) -> Scheme:
    """Returns the scheme with some of its fields replaced."""
    keywords = {field.name: getattr(scheme, field.name) for field in dataclasses.fields(scheme)}
    keywords.update(fields)
    return Scheme(**keywords)


def with_blocks(scheme: Scheme, change: Callable[[Block], Block], along: int) -> Scheme:
    """Returns the scheme with its blocks changed. An upper level for the whole tensor stays so.

    `along` is taken only if the result has something that follows an axis.
    """

    def moved(level: Level, is_upper: bool) -> Level:
        stays = is_upper and level.block == "tensor"
        return level if stays else Level(change(level.block), level.format, level.rule)

    block = scheme.block and change(scheme.block)
    return changed(
        scheme,
        block=block,
        upper_levels=tuple(moved(level, True) for level in scheme.upper_levels),
        bias_levels=tuple(moved(level, i > 0) for i, level in enumerate(scheme.bias_levels)),
        along=along if scheme.rotation or block == "row" or isinstance(block, int) else -1,
    )


def with_finest_block(scheme: Scheme, block: Block, along: int) -> Scheme:
    return with_blocks(scheme, lambda old: block if old == scheme.block else old, along)


def for_whole_tensor(scheme: Scheme) -> Scheme:
    """Returns the scheme with one block at every level. Its global scale comes out the same."""
    return with_blocks(scheme, lambda _: "tensor", -1)


def unrotated(scheme: Scheme) -> Scheme:
    """Returns the scheme that the codes have, as numbers in the rotated basis."""
    if not scheme.rotation:
        return scheme
    along = scheme.along if scheme._follows_an_axis else -1
    return changed(scheme, rotation=None, rotation_seed=0, along=along)


def bare_block(element: Format) -> Block:
    """Returns the block of a scheme whose text names only its element."""
    return "tensor" if isinstance(element, Int) else 64 if element == NF4 else None


def _text_of(scheme: Scheme) -> str:
    core = [str(scheme.element)]
    if scheme.block != bare_block(scheme.element) or scheme.upper_levels:
        core.append(block_text(scheme.block))
    if scheme.scale_format != F32:
        core.append(str(scheme.scale_format))
    # A whole scheme's name stands for all of its levels, and options may follow it.
    options = ["zpafter" if scheme.zero_point == "after" else "zp"] * bool(scheme.zero_point)
    options += ["global"] * scheme.global_scale
    rule = [scheme.rule] if scheme.rule else []
    if scheme._is_nested:
        core += [*rule, *map(str, scheme.upper_levels)]
        core += ["bias", *map(str, scheme.bias_levels)] * bool(scheme.bias_levels)
    else:
        options += rule
    if scheme.target:
        options.append(f"target{shortest(scheme.target)}")
    if scheme.rotation:
        options.append(f"had{scheme.rotation}")
    if scheme.rotation_seed:
        options.append(f"seed{scheme.rotation_seed}")
    if scheme.along != -1:
        options.append(f"along{scheme.along}")
    for count in reversed(range(len(options) + 1)):
        if name := _NAME_OF.get(":".join([*core, *options[:count]])):
            return ":".join([name, *options[count:]])
    return ":".join([*core, *options])


_NAME_OF = {spelt_out: name for name, spelt_out in WHOLE_SCHEMES.items()}


def _checked_rotation(rotation: object) -> int:
    if isinstance(rotation, str) and (found := re.fullmatch("had([0-9]{1,12})", rotation.lower())):
        rotation = int(found[1])
    length = integer(rotation, "Scheme: rotation", 2, MAX_ROTATION)
    if length & (length - 1):
        raise ValueError(f"Scheme: rotation is {length}, but must be a power of two")
    return length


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
