"""Finds the element format that a name or a dtype stands for."""

import difflib
import operator
import re
from collections.abc import Callable, Sequence

import torch

from .._native import dtype
from .._runtime import ScalarClass, constant_when_traced, without_scalar_class
from .elements import NAMED, Fixed, Float, Format, Int, Table
from .named_tables import named_table
from .suggestions import LONGEST_GUESSED, guessed_scheme, suggestion

FormatLike = str | Format | torch.dtype | dtype | type[ScalarClass]
_Field = int | float | str | tuple[float, ...]

MAX_TEXT = 16384

# These are other libraries' names, and each means what it does there.
ALIASES = {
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

WHOLE_SCHEMES = {
    "mxfp8": "e4m3:32:e8m0",
    "mxfp8_e5m2": "e5m2:32:e8m0",
    "mxfp6": "e3m2:32:e8m0",
    "mxfp6_e2m3": "e2m3:32:e8m0",
    "mxfp4": "e2m1:32:e8m0",
    "mxint8": "fixed8.6:32:e8m0",
    "nvfp4": "e2m1:16:e4m3:global",
    "hif4": "e1m2b1none:4:table[1,2]:hif:8:table[1,2]:floor:64:hif_e6m2:nearest",
    "mx9": "e1m6b1none:2:table[1,0.5]:floor:16:e8m0:floor",
    "mx6": "e1m3b1none:2:table[1,0.5]:floor:16:e8m0:floor",
    "mx4": "e1m1b1none:2:table[1,0.5]:floor:16:e8m0:floor",
    "q4_0": "int4:32:f16:ggml",
    "q4_1": "uint4:32:f16:ggml:bias:32:f16",
    "q5_0": "int5:32:f16:ggml",
    "q5_1": "uint5:32:f16:ggml:bias:32:f16",
    "q8_0": "int8[-127,127]:32:f16:ggml",
    "q2_k": "uint2:16:uint4:mse:256:f16:bias:16:uint4:256:f16",
    "q3_k": "int3:16:int6:mse:256:f16",
    "q4_k": "uint4:32:uint6:mse:256:f16:bias:32:uint6:256:f16",
    "q5_k": "uint5:32:uint6:mse:256:f16:bias:32:uint6:256:f16",
    "q6_k": "int6:16:int8:mse:256:f16",
    "iq4_nl": "iq4:32:f16:lstsq",
    "iq4_xs": "iq4:32:int6:mse:256:f16",
}

_NUMBER = r"(-?[0-9]{1,12})"
_FLOAT = re.compile(rf"(u?)e{_NUMBER}m{_NUMBER}(?:b{_NUMBER})?(ieee|fnuz|fn|none|p3109)?(ftz)?")
_INT = re.compile(rf"(u?)int{_NUMBER}(?:\[\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\])?")
_FIXED = re.compile(rf"fixed{_NUMBER}\.{_NUMBER}(narrow)?")
_P3109 = re.compile(r"(?:binary|p3109_k)([0-9]{1,12})p([0-9]{1,12})([su]?)([ef]?)")
_TABLE = re.compile(r"table\[(.*)\]", re.DOTALL)
_BEYOND_FORMATS = re.compile(r"\.c|64$|invalid")


def element_format(name: object) -> Format:
    """Returns the format that a `FormatLike` names, and refuses anything else."""
    if isinstance(name, Format):
        return name
    if isinstance(name, str):
        return parse_format(normalised(name))
    name = without_scalar_class(name)
    if name is torch.int32 or name is dtype.s32:
        return Fixed(32, 0)
    if isinstance(name, dtype | torch.dtype) and _BEYOND_FORMATS.search(str(name)):
        raise ValueError(f"{name} is no element format: those are real, and 32 bits wide at most")
    if isinstance(name, dtype):
        widths = {"b": "uint", "u": "uint", "s": "int"}
        return parse_format(re.sub(r"^[bus](?=[0-9])", lambda kind: widths[kind[0]], name.name))
    if isinstance(name, torch.dtype):
        return parse_format(str(name))
    raise wrong_type(name)


def traced_format_text(name: object) -> str:
    """Returns the name of the same format, by steps that torch.compile can follow."""
    if not isinstance(name, Format):
        return _constant_text(without_scalar_class(name))
    fields = [_pinned(getattr(name, field)) for field in name.__match_args__]
    return _constant_text(type(name), *fields)


def _pinned(field: _Field) -> _Field:
    """Makes a constant again of an integer that became symbolic when it differed between calls."""
    if isinstance(field, tuple):
        return tuple(operator.index(entry) if type(entry) is int else entry for entry in field)
    return operator.index(field) if type(field) is int else field


@constant_when_traced
def _constant_text(name: object, *fields: _Field) -> str:
    if isinstance(name, type) and issubclass(name, Format):
        name = name(**dict(zip(name.__match_args__, fields, strict=True)))
    return str(element_format(name))


def wrong_type(name: object) -> TypeError:
    return TypeError(
        f"scheme must be a string, a format, a Scheme or a dtype, not {type(name).__name__}"
    )


def normalised(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise ValueError(f"scheme has {len(text)} characters, and the limit is {MAX_TEXT}")
    return text.strip().lower()


def parse_format(
    text: str, options: Sequence[str] = (), parse_scheme: Callable[[str], object] | None = None
) -> Format:
    """Reads a format's name.

    Where the name starts a scheme, the caller passes the `options` that follow it and its own
    parser. They serve only to suggest another scheme in an error.
    """
    name = text.removeprefix("torch.")
    if (element := find_format(name)) is not None:
        return element
    if name in WHOLE_SCHEMES:
        raise ValueError(f"{name} is a whole scheme, with scales, and not an element format")
    guesses = [[*guess, *options] for guess in _guesses(name) if guess]
    raise ValueError(
        f"unknown format {text[:64]!r}{suggestion(guesses, parse_scheme or find_format)}. "
        f"Formats: eXmY, intN, uintN, fixedW.F, binaryKpP, positN, lnsN, table[...], "
        f"{', '.join(NAMED)}. Whole schemes: {', '.join(WHOLE_SCHEMES)}"
    )


def find_format(name: str) -> Format | None:
    name = ALIASES.get(name, name)
    if name in NAMED:
        return NAMED[name]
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
    if found := _P3109.fullmatch(name):
        return _p3109(name, int(found[1]), int(found[2]), found[3] != "u", found[4] != "f")
    return named_table(name)


def _p3109(name: str, bits: int, precision: int, signed: bool, is_extended: bool) -> Float:
    """The precision counts the hidden bit. Without a sign, the exponent has one more bit."""
    exp = bits - precision + (not signed)
    if not 1 <= exp <= 8:
        least, most = max(bits + (not signed) - 8, 1), bits - signed
        raise ValueError(
            f"{name}: the precision is {precision}, but must be from {least} to {most}"
        )
    specials = "p3109" if is_extended else "fnuz" if signed else "fn"
    try:
        return Float(exp, precision - 1, specials, bias=1 << (exp - 1), signed=signed)
    except ValueError as error:
        raise ValueError(
            f"{name} has {exp} exponent bits and {precision - 1} mantissa bits: {error}"
        ) from None


def _guesses(name: str) -> list[list[str]]:
    """Returns what another library's name may mean, and then our own names that look like it."""
    name = name[:LONGEST_GUESSED]
    # A name with other digits means another width, so it is not a mistyping of this one.
    digits = re.findall(r"[0-9]", name)
    known = [*NAMED, *WHOLE_SCHEMES, *ALIASES, "e5m2", "int4", "int8"]
    alike = [each for each in known if not digits or re.findall(r"[0-9]", each) == digits]
    guess = guessed_scheme(name)
    return [guess, guess[:1], *([each] for each in difflib.get_close_matches(name, alike))]


def _unsuffixed_specials(exp: int, man: int) -> str:
    named = NAMED.get(f"e{exp}m{man}")
    return named.specials if isinstance(named, Float) else "ieee"
