"""Reads a scheme from its text, which is ELEMENT[:BLOCK][:OPTION]... in any letter case."""

import copyreg
import functools
import re
from typing import Literal, TypedDict

import torch

from .._native import dtype
from .._runtime import constant_when_traced, without_scalar_class
from .elements import Fixed, Float, Format, HiFloat8, Int, Table
from .levels import ROUNDING_RULES, RULES, Block, Level
from .named_tables import NamedTable
from .names import (
    WHOLE_SCHEMES,
    element_format,
    find_format,
    normalised,
    parse_format,
    traced_format_text,
    wrong_type,
)
from .schemes import SCALE_FORMATS, Scheme, SchemeLike, bare_block
from .suggestions import guessed_option, suggestion

_ALONG = re.compile(r"along(-?[0-9]{1,12})")
_TARGET = re.compile(r"target([0-9]{1,40}(?:\.[0-9]{1,40})?(?:e[+-]?[0-9]{1,3})?)")
_ROTATION = re.compile(r"had([0-9]{1,12})")
_SEED = re.compile(r"seed([0-9]{1,20})")
_BLOCK = re.compile(r"tensor|row|none|axis.*|[0-9].*")


class _Fields(TypedDict, total=False):
    """The keywords of `Scheme` that a text gives."""

    element: Format
    block: Block
    along: int
    scale_format: str
    zero_point: bool | str
    global_scale: bool
    rule: str
    target: float
    upper_levels: tuple[Level, ...]
    bias_levels: tuple[Level, ...]
    rotation: int
    rotation_seed: int


def scheme(text: SchemeLike) -> Scheme:
    """Returns the scheme that a string, a format or a dtype names.

    Args:
        text: A string such as "int4:128:zp", a format, a Scheme, or a dtype such as `torch.int8`,
            `fewbits.dtype.s8` or `fewbits.int8`. An integer dtype is a plain cast, but the name
            of an integer format, or an `Int`, gets one scale for the whole tensor.

    >>> fb.scheme("NVFP4") == fb.Scheme("e2m1", 16, scale_format="e4m3", global_scale=True)
    True
    >>> fb.scheme(fb.int8)
    fewbits.scheme('int8:none')
    """
    if isinstance(text, Scheme):
        return text
    name = without_scalar_class(text)
    if not isinstance(name, (str, Format, torch.dtype, dtype)):
        raise wrong_type(text)
    return _scheme_of(name)


scheme.__module__ = "fewbits"

# Schemes and formats are pickled as text, so that their fields are free to change.
copyreg.pickle(Scheme, lambda whole: (scheme, (str(whole),)))
for _format in (Float, Int, Fixed, Table, NamedTable, HiFloat8):
    copyreg.pickle(_format, lambda element: (getattr, (scheme(element), "element")))


@functools.lru_cache(maxsize=1024, typed=True)
def _scheme_of(name: str | Format | torch.dtype | dtype) -> Scheme:
    if isinstance(name, str):
        return Scheme(**_parse_fields(name))
    return Scheme(name, "tensor" if isinstance(name, Int) else None)


def traced_text(name: SchemeLike) -> str:
    """Returns text that names the same scheme, by steps that torch.compile can follow."""
    if isinstance(name, str):
        return name
    if isinstance(name, Scheme):
        return name._text
    if isinstance(name, Format):
        return _constant_text(traced_format_text(name), is_format=True)
    return _constant_text(name, is_format=False)


@constant_when_traced
def _constant_text(name: SchemeLike, is_format: bool) -> str:
    return str(scheme(element_format(name) if is_format else name))


def _parse_fields(text: str) -> _Fields:
    head, *options = (part.strip() for part in normalised(text).split(":"))
    if head in WHOLE_SCHEMES:
        fields = _parse_fields(WHOLE_SCHEMES[head])
    else:
        element = parse_format(head, options, _scheme_of)
        fields = _Fields(element=element, block=bare_block(element))
    given: dict[str, str] = {}
    chain: Literal["upper_levels", "bias_levels"] = "upper_levels"
    while options:
        option = options.pop(0)
        if option == "bias" and chain == "upper_levels":
            chain = "bias_levels"
            if not (options and _starts_level(options[0], options[1:])):
                raise ValueError(
                    f"scheme {text[:80]!r} needs a block and a format after bias, as in bias:32:f16"
                )
        elif ("block" in given or chain == "bias_levels") and _starts_level(option, options):
            format = options.pop(0)
            rule = options.pop(0) if options and options[0] in ROUNDING_RULES else None
            fields[chain] = (*fields.get(chain, ()), Level(option, format, rule))
        else:
            parsed = _parse_option(option, text)
            (field,) = parsed
            if field in given:
                raise ValueError(
                    f"scheme {text[:80]!r} gives {field} twice: {given[field]:.40} and {option:.40}"
                )
            given[field] = option
            fields.update(parsed)
    return fields


def _starts_level(option: str, following: list[str]) -> bool:
    """A further level is a block that is followed by a format."""
    return bool(_BLOCK.fullmatch(option) and following and find_format(following[0]))


def _parse_option(option: str, text: str) -> _Fields:
    if find_format(option):
        return _Fields(scale_format=option)
    if option in ("zp", "zpafter"):
        return _Fields(zero_point=True if option == "zp" else "after")
    if option == "global":
        return _Fields(global_scale=True)
    if option in RULES:
        return _Fields(rule=option)
    if along := _ALONG.fullmatch(option):
        return _Fields(along=int(along[1]))
    if target := _TARGET.fullmatch(option):
        return _Fields(target=float(target[1]))
    if rotation := _ROTATION.fullmatch(option):
        return _Fields(rotation=int(rotation[1]))
    if seed := _SEED.fullmatch(option):
        return _Fields(rotation_seed=int(seed[1]))
    if _BLOCK.fullmatch(option):
        return _Fields(block=option)
    guess = guessed_option(option)
    parts = [part.strip() for part in normalised(text).split(":")]
    guesses = [[guess if part == option else part for part in parts]] if guess else []
    raise ValueError(
        f"scheme {text[:80]!r} has the unknown option {option[:40]!r}"
        f"{suggestion(guesses, _scheme_of)}. Blocks: tensor, row, axisN, 32, 128x128, none. "
        f"Options: a format for the scales, such as {', '.join(SCALE_FORMATS)}; zp, zpafter, "
        f"global, {', '.join(RULES)}, targetX, alongN, hadN, seedN, bias"
    )
