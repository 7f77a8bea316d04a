"""Guesses what other libraries' names for a scheme mean.

A guess is only ever offered in an error, because a name such as "w4a16" leaves things unsaid.
"""

import contextlib
import re
from collections.abc import Callable, Sequence

# Longer text is not a mistyped name, so it gets no suggestion.
LONGEST_GUESSED = 64

# Each entry is a pattern and our spelling of what it matches. The first match wins.
_Spellings = Sequence[tuple[str, str]]
_ELEMENTS: _Spellings = [
    (r"mx_?fp8_?e5m2", "mxfp8_e5m2"),
    (r"mx_?fp6_?e2m3", "mxfp6_e2m3"),
    (r"mx_?int4", "fixed4.2:32:e8m0"),
    (r"(mx|nv)_?(fp[468]|int8)(?!\d)", r"\1\2"),
    (r"(e\d+m\d+(?:fnuz)?|nf4|hif8)", r"\1"),
    (r"(u?)int_?(\d+)", r"\1int\2"),
    (r"(?:fp|float)_?8(?!\d)", "e4m3"),
    (r"(?:fp|float)_?6(?!\d)", "e3m2"),
    (r"(?:fp|float)_?4(?!\d)", "e2m1"),
    (r"(iq4_(?:nl|xs)|q[458]_0|q[45]_1|q[2-6]_k)", r"\1"),
    (r"hif(?:x|loat)4", "hif4"),
    (r"(?<![a-z\d])(?:(u)|[wqis])([2-8])(?!\d)", r"\1int\2"),
    (r"(?<!\d)([2-8])_?bit", r"int\1"),
]
_BLOCKS: _Spellings = [
    (r"(\d+x\d+)", r"\1"),
    (r"(?:g|gs|group|b|bs|block|size|_)([1-9]\d+)", r"\1"),
    (r"channel|row|token|dynamic", "row"),
    (r"tensor", "tensor"),
    (r"block", "128x128"),
    (r"group", "128"),
]
_ZERO_POINTS: _Spellings = [(r"asym|zp|zero|awq", "zp")]


def guessed_scheme(name: str) -> list[str]:
    """Returns the element and options that `name` may mean: int4 and 128 for "int4_g128"."""
    found, rest = _first(_ELEMENTS, _words(name))
    if found is None:
        return []
    element, _, implied = found.partition("_") if "int" in found else (found, "", "")
    block, zero_point = (_first(each, f"{implied}_{rest}")[0] for each in (_BLOCKS, _ZERO_POINTS))
    if block is None and element.startswith(("int", "uint")):
        # A bare integer would have one scale for the whole tensor, which such names seldom mean.
        block = "row" if element.endswith("8") else "128"
    zero_point = "zp" if element.startswith("uint") else zero_point
    return [each for each in (element, block, zero_point) if each]


def guessed_option(name: str) -> str | None:
    """Returns "128" for "group_size=128", and so on."""
    return _first([*_BLOCKS, *_ZERO_POINTS], _words(name))[0]


def suggestion(guesses: list[list[str]], parse: Callable[[str], object]) -> str:
    """Returns words for an error that offer the first guess which `parse` accepts."""
    for text in map(":".join, guesses):
        with contextlib.suppress(ValueError):
            if len(text) <= LONGEST_GUESSED and parse(text):
                return f" (did you mean {text!r}?)"
    return ""


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name)


def _first(spellings: _Spellings, words: str) -> tuple[str | None, str]:
    """Returns our spelling of the first pattern that is found, and the words around it."""
    for pattern, spelling in spellings:
        if found := re.search(pattern, words):
            return found.expand(spelling), f"{words[: found.start()]}_{words[found.end() :]}"
    return None, words
