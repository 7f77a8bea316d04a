"""Schemes as text: ELEMENT[:BLOCK][:OPTION]..., in any letter case."""

import contextlib
import difflib
import functools
import operator
import re
from typing import Any

import numpy as np
import torch

from .._native import dtype
from .._native.runtime import DefaultFloats
from .._runtime.dispatch import constant_when_traced
from .elements import (
    BF16,
    E4M3,
    E8M0,
    F16,
    F32,
    NF4,
    Fixed,
    Float,
    Format,
    HiFloat8,
    Int,
    Table,
    storable_range,
    usual_bias,
)
from .schemes import RULES, SCALE_FORMATS, Block, Scheme
from .suggestions import guessed_option, guessed_scheme

MAX_TEXT = 16384
# Longer text is no slip of a name, and gets no suggestion.
_LONGEST_GUESSED = 64

# The names that are printed.
_NAMED: dict[str, Format] = {
    "e4m3": E4M3,
    "e3m2": Float(3, 2, "none"),
    "e2m3": Float(2, 3, "none"),
    "e2m1": Float(2, 1, "none"),
    "e8m0": E8M0,
    "bf16": BF16,
    "f16": F16,
    "tf32": Float(8, 10),
    "f32": F32,
    "hif8": HiFloat8(),
    "nf4": NF4,
}
_NAME_OF = {element: name for name, element in _NAMED.items()}

# Other libraries' names, with their meaning there.
_ALIASES = {
    **dict.fromkeys(("float32", "float", "fp32"), "f32"),
    **dict.fromkeys(("float16", "half", "fp16"), "f16"),
    **dict.fromkeys(("float8_e8m0fnu", "e8m0fnu", "ue8m0"), "e8m0"),
    **dict.fromkeys(("float4_e2m1fn", "float4_e2m1fn_x2"), "e2m1"),
    **{f"float8_{name}": name for name in ("e3m4", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz")},
    **{f"float8_{name}": name for name in ("e5m2", "e5m2fnuz")},
    "float8_e4m3": "e4m3ieee",
    "float6_e2m3fn": "e2m3",
    "float6_e3m2fn": "e3m2",
    "bfloat16": "bf16",
    "tfloat32": "tf32",
    "hifloat8": "hif8",
}

_WHOLE = {
    "mxfp8": "e4m3:32:e8m0",
    "mxfp8_e5m2": "e5m2:32:e8m0",
    "mxfp6": "e3m2:32:e8m0",
    "mxfp6_e2m3": "e2m3:32:e8m0",
    "mxfp4": "e2m1:32:e8m0",
    "mxint8": "fixed8.6:32:e8m0",
    "nvfp4": "e2m1:16:e4m3:global",
}

_NUMBER = r"(-?[0-9]{1,12})"
_FLOAT = re.compile(rf"(u?)e{_NUMBER}m{_NUMBER}(?:b{_NUMBER})?(ieee|fnuz|fn|none)?(ftz)?")
_INT = re.compile(rf"(u?)int{_NUMBER}(?:\[\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\])?")
_FIXED = re.compile(rf"fixed{_NUMBER}\.{_NUMBER}(narrow)?")
_TABLE = re.compile(r"table\[(.*)\]", re.DOTALL)
_BEYOND_FORMATS = re.compile(r"\.c|64$|invalid")
_ALONG = re.compile(rf"along{_NUMBER}")
_BLOCK = re.compile(r"tensor|row|none|axis.*|[0-9].*")


def scheme(text: object) -> Scheme:
    """The scheme that a string, a format, a `fewbits.dtype` or a torch dtype names.

    >>> scheme("NVFP4") == Scheme("e2m1", 16, scale_format="e4m3", global_scale=True)
    True
    """
    if isinstance(text, Scheme):
        return text
    if not isinstance(text, str | Format | torch.dtype | dtype):
        raise _wrong_type(text)
    return _scheme_of(text)


scheme.__module__ = "fewbits"


@functools.lru_cache(maxsize=1024, typed=True)
def _scheme_of(name: str | Format | torch.dtype | dtype) -> Scheme:
    if isinstance(name, str):
        return Scheme(**_parse_fields(name))
    return Scheme(name, "tensor" if isinstance(name, Int) else None)


def traced_text(name: object) -> str:
    """Text that names the same scheme, by steps that torch.compile can follow."""
    if isinstance(name, str):
        return name
    if isinstance(name, Scheme):
        return name._text
    if not isinstance(name, Format):
        return _constant_text(name)
    # An integer that differed between calls is symbolic by now, and index() pins it again.
    fields = [getattr(name, field) for field in name.__match_args__]
    return _constant_text(type(name), *[_pinned(field) for field in fields])


def _pinned(field: Any) -> Any:
    if isinstance(field, tuple):
        return tuple(_pinned(entry) for entry in field)
    return operator.index(field) if type(field) is int else field


@constant_when_traced
def _constant_text(name: Any, *fields: Any) -> str:
    if isinstance(name, type) and issubclass(name, Format):
        name = name(**dict(zip(name.__match_args__, fields, strict=True)))
    return str(scheme(name))


def element_format(name: object) -> Format:
    if isinstance(name, Format):
        return name
    if isinstance(name, str):
        return _parse_format(_normalised(name))
    if name is torch.int32 or name is dtype.s32:
        return Fixed(32, 0)
    if isinstance(name, dtype | torch.dtype) and _BEYOND_FORMATS.search(str(name)):
        raise ValueError(f"{name} is no element format: those are real, and 32 bits wide at most")
    if isinstance(name, dtype):
        widths = {"b": "uint", "u": "uint", "s": "int"}
        return _parse_format(re.sub(r"^[bus](?=[0-9])", lambda kind: widths[kind[0]], name.name))
    if isinstance(name, torch.dtype):
        return _parse_format(str(name))
    raise _wrong_type(name)


def _wrong_type(name: object) -> TypeError:
    return TypeError(
        f"scheme must be a string, a format, a Scheme or a dtype, not {type(name).__name__}"
    )


def _normalised(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise ValueError(f"scheme has {len(text)} characters, and the limit is {MAX_TEXT}")
    return text.strip().lower()


def _parse_fields(text: str) -> dict[str, Any]:
    head, *options = (part.strip() for part in _normalised(text).split(":"))
    if head in _WHOLE:
        fields = _parse_fields(_WHOLE[head])
    else:
        element = _parse_format(head, options)
        fields = {"element": element, "block": _bare_block(element)}
    given: dict[str, str] = {}
    for option in options:
        field, value = _parse_option(option, text)
        if field in given:
            raise ValueError(
                f"scheme {text[:80]!r} gives {field} twice: {given[field]:.40} and {option:.40}"
            )
        given[field], fields[field] = option, value
    return fields


def _bare_block(element: Format) -> Block:
    return "tensor" if isinstance(element, Int) else 64 if element == NF4 else None


def _parse_option(option: str, text: str) -> tuple[str, object]:
    if _ALIASES.get(option, option) in SCALE_FORMATS:
        return "scale_format", option
    if option in ("zp", "zpafter"):
        return "zero_point", option == "zp" or "after"
    if option == "global":
        return "global_scale", True
    if option in RULES:
        return "rule", option
    if along := _ALONG.fullmatch(option):
        return "along", int(along[1])
    if _BLOCK.fullmatch(option):
        return "block", option
    guess = guessed_option(option)
    parts = [part.strip() for part in _normalised(text).split(":")]
    guesses = [[guess if part == option else part for part in parts]] if guess else []
    raise ValueError(
        f"scheme {text[:80]!r} has the unknown option {option[:40]!r}{_suggestion(guesses)}. "
        f"Blocks: tensor, row, axisN, 32, 128x128, none. Options: {', '.join(SCALE_FORMATS)}, zp, "
        f"zpafter, global, {', '.join(RULES)}, alongN"
    )


def _parse_format(text: str, options: list[str] | None = None) -> Format:
    """`options` are those that follow it in a scheme, and serve only to suggest another scheme."""
    name = text.removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name in _NAMED:
        return _NAMED[name]
    if found := _FLOAT.fullmatch(name):
        unsigned, exp, man, bias, specials, flushes = found.groups()
        return Float(
            int(exp),
            int(man),
            specials or _unsuffixed_specials(int(exp), int(man)),
            bias=int(bias) if bias else None,
            subnormals=not flushes,
            signed=not unsigned,
        )
    if found := _INT.fullmatch(name):
        unsigned, bits, lowest, highest = found.groups()
        ends = (int(lowest), int(highest)) if lowest else None
        return Int(int(bits), signed=not unsigned, range=ends)
    if found := _FIXED.fullmatch(name):
        return Fixed(int(found[1]), int(found[2]), narrow=bool(found[3]))
    if found := _TABLE.fullmatch(name):
        try:
            values = [float(value) for value in found[1].split(",")]
        except ValueError as error:
            raise ValueError(f"a table is written table[-1,0,0.5,1]: {error!s:.80}") from error
        return Table(values)
    if name in _WHOLE:
        raise ValueError(f"{name} is a whole scheme, with scales, and not an element format")
    raise ValueError(
        f"unknown format {text[:64]!r}{_suggestion(_format_guesses(name, options))}. "
        f"Formats: eXmY, intN, uintN, fixedW.F, table[...], {', '.join(_NAMED)}. "
        f"Whole schemes: {', '.join(_WHOLE)}"
    )


def _format_guesses(name: str, options: list[str] | None) -> list[list[str]]:
    """Returns what another library's name may mean, and then our own names that look like it."""
    name = name[:_LONGEST_GUESSED]
    # A name with other digits is another width, and no slip of the keys.
    digits = re.findall(r"[0-9]", name)
    known = [*_NAMED, *_WHOLE, *_ALIASES, "e5m2", "int4", "int8"]
    alike = [each for each in known if not digits or re.findall(r"[0-9]", each) == digits]
    guess = guessed_scheme(name)
    heads = [guess, guess[:1], *([each] for each in difflib.get_close_matches(name, alike))]
    if options is None:
        return [head for head in heads if len(head) == 1 and head[0] not in _WHOLE]
    return [[*head, *options] for head in heads if head]


def _suggestion(guesses: list[list[str]]) -> str:
    """Offers the first guess that is a scheme."""
    for text in map(":".join, guesses):
        with contextlib.suppress(ValueError):
            if len(text) <= _LONGEST_GUESSED and _scheme_of(text):
                return f" (did you mean {text!r}?)"
    return ""


def _unsuffixed_specials(exp: int, man: int) -> str:
    named = _NAMED.get(f"e{exp}m{man}")
    return named.specials if isinstance(named, Float) else "ieee"


def format_text(element: Format) -> str:
    if element in _NAME_OF:
        return _NAME_OF[element]
    if isinstance(element, Float):
        exp, man, specials = element.exp, element.man, element.specials
        is_implied = specials == "ieee" and f"e{exp}m{man}" not in _NAMED
        return "".join(
            [
                "" if element.signed else "u",
                f"e{exp}m{man}",
                "" if element.bias == usual_bias(exp, specials) else f"b{element.bias}",
                "" if is_implied else specials,
                "" if element.subnormals else "ftz",
            ]
        )
    if isinstance(element, Int):
        is_full = element.range == storable_range(element.bits, element.signed)
        ends = "" if is_full else f"[{element.min},{element.max}]"
        return f"{'' if element.signed else 'u'}int{element.bits}{ends}"
    if isinstance(element, Fixed):
        return f"fixed{element.bits}.{element.frac}{'narrow' if element.narrow else ''}"
    if isinstance(element, Table):
        return f"table[{','.join(_shortest(value) for value in element.values)}]"
    raise TypeError(f"{type(element).__name__} is no format: use Float, Int, Fixed or Table")


def _shortest(value: float) -> str:
    """The fewest digits that read back as this float32."""
    with np.errstate(over="ignore"), DefaultFloats():
        texts = (repr(float(f"{value:.{digits}g}")) for digits in range(1, 10))
        exact = (text for text in texts if float(np.float32(float(text))) == value)
        return next(exact, "nan").removesuffix(".0")


def scheme_text(scheme: Scheme) -> str:
    block = scheme.block
    parts = [format_text(scheme.element)]
    if block != _bare_block(scheme.element):
        parts.append(f"{block[0]}x{block[1]}" if isinstance(block, tuple) else str(block).lower())
    if scheme.scale_format != F32:
        parts.append(format_text(scheme.scale_format))
    if scheme.zero_point:
        parts.append("zpafter" if scheme.zero_point == "after" else "zp")
    if scheme.global_scale:
        parts.append("global")
    if scheme.rule:
        parts.append(scheme.rule)
    if scheme.along != -1:
        parts.append(f"along{scheme.along}")
    text = ":".join(parts)
    for name, spelt_out in _WHOLE.items():
        if f"{text}:".startswith(f"{spelt_out}:"):
            return name + text.removeprefix(spelt_out)
    return text
