"""Renders the WGSL for a recipe from the Jinja templates in wgsl/."""

import functools
import math
import re
import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import jinja2
import numpy as np
import torch

from .._formats import BF16, E8M0, F32, Fixed, Float, Format, HiFloat8, Int, Table
from .._quant import BIAS_BUFFERS, NO_CODE, SCALE_BUFFERS, Codec, Recipe, ceil_div, codec_of
from .._runtime import FLOAT_DTYPES
from ._pruning import prune

THREADS = 256
LINEAR_THREADS = 64
# An invocation of `measure` reads this many spans.
TURNS = 8
# The mse rule tries this many scales.
CANDIDATES = 16
# Its squared errors are summed in runs of this many, then those sums in runs, and so on.
RUN = 64

LEVEL_BUFFERS = (*SCALE_BUFFERS, *BIAS_BUFFERS)
# A buffer's position here gives its binding, after the parameters at 0. A pass that writes a buffer
# knows it as NAME_out.
BUFFERS = (
    *("input", "output", "codes", "scales", "zero_points", "global_scale", "ranges"),
    *("sums", "terms", "given_scales", "given_zeros", "clamped", "bias", "table", "signs"),
    *LEVEL_BUFFERS[1:],
)

_LEVEL_FIELDS = ("block", 3), ("origin", 1)
# These are the uniform buffer's fields, each with its size in words. The order leaves no padding.
PARAMETERS = {
    **{"sizes": 3, "first": 1, "block": 3, "count": 1, "grid": 3, "row_length": 1},
    **{f"{name}_{field}": words for name in LEVEL_BUFFERS for field, words in _LEVEL_FIELDS},
    **{"rotation": 1, "distance": 1},
    **{"seed": 2, "offset": 2, "runs": 1, "terms": 1, "first_element": 1, "elements": 1, "word": 1},
    **dict.fromkeys(("scale_stride", "zero_stride", "first_row", "rows", "columns", "depth"), 1),
    **{f"{name}_origin": 1 for name in BUFFERS},
}
PARAMETER_BYTES = 16 * ceil_div(sum(PARAMETERS.values()), 4)

# A tuple holds the two words of a float64.
Constant: TypeAlias = bool | int | tuple[int, ...]


class Signed(int):
    """An i32 constant, where a plain int is a u32."""


class Variant(NamedTuple):
    """Everything that a shader is specialised for. Shapes are run-time parameters."""

    recipe: Recipe
    input_dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype = torch.float32
    span: int = 1
    is_cut_in_runs: bool = False
    pads_rows: bool = True
    float_zero_points: bool = False
    is_given_scale: bool = False
    is_given_zero: bool = False
    marks_clamped: bool = False
    unrolls: bool = False
    rows: int = 0  # Each workgroup of `linear` takes this many rows of the input.
    has_bias: bool = False

    @property
    def measures(self) -> bool:
        derives_zero = bool(self.recipe.scheme.zero_point) and not self.is_given_zero
        return derives_zero or not self.is_given_scale

    @property
    def searches(self) -> bool:
        return self.recipe.scheme.rule == "mse" and not self.is_given_scale

    @property
    def keys(self) -> int:
        """The number of words in a block's range."""
        return 2 if self.recipe.scheme.zero_point else 1

    @property
    def has_shortcut(self) -> bool:
        """Says whether wgsl/shortcut.wgsl applies. One element does not repay its reciprocal."""
        scheme, element = self.recipe.scheme, self.recipe.scheme.element
        is_small_integer = isinstance(element, Int) and element.bits <= 8
        is_small_integer &= self.recipe.overflow != "wrap"
        is_ordinary = scheme.zero_point != "after" and self.recipe.rounding == "nearest_even"
        needs_more = (
            self.float_zero_points or self.marks_clamped or self.input_dtype == torch.float64
        )
        return is_small_integer and is_ordinary and self.span > 1 and not needs_more

    @property
    def writes_vectors(self) -> bool:
        return self.span > 1 and not self.rows

    @property
    def zero_bits(self) -> int:
        return 32 if self.float_zero_points else self.recipe.element.bits


@functools.lru_cache(maxsize=1024)
def source_of(variant: Variant, *entry_points: str) -> str:
    return prune(library_of(variant, entry_points), entry_points)


def library_of(variant: Variant, entry_points: Sequence[str]) -> str:
    """Returns every declaration, at the precision that these entry points round in."""
    # Scales are always chosen from float32, and only the search rounds elements to choose them.
    converts = not {"quantize", "fake_quantize"}.isdisjoint(entry_points)
    is_double = variant.recipe.element.needs_double or (
        converts and variant.input_dtype == torch.float64
    )
    constants = {
        **_element_constants(variant.recipe, is_double),
        **_scaling_constants(variant),
        **_layout_constants(variant),
    }
    levels, _ = _levels(variant.recipe)
    return _TEMPLATES.get_template("library.wgsl").render(
        constants,
        constants=constants,
        parameters=PARAMETERS,
        buffers=BUFFERS,
        level_buffers=LEVEL_BUFFERS,
        scale_levels=[level for level in levels if level.buffer in SCALE_BUFFERS],
        bias_levels=[level for level in levels if level.buffer in BIAS_BUFFERS],
        rounding=variant.recipe.rounding,
        scale_rounding=variant.recipe.scale_rounding,
        precision="double" if is_double else "single",
    )


class _Level(NamedTuple):
    """Names the function that decodes a level's code, and what else that function takes."""

    buffer: str
    bits: int
    decoder: str
    arguments: tuple[Constant, ...] = ()


def _levels(recipe: Recipe) -> tuple[list[_Level], list[int]]:
    """Returns the levels, and the words of the buffer `table`, to which some add their values."""
    scheme, words, levels = recipe.scheme, _element_words(recipe.element), []
    # A simple scheme's scales have a quicker decoder.
    scales = () if scheme._is_simple else scheme._block_levels
    chains = (SCALE_BUFFERS, scales), (BIAS_BUFFERS, scheme.bias_levels)
    for buffer, level in (pair for chain in chains for pair in zip(*chain, strict=False)):
        levels.append(_level(buffer, level.format, len(words)))
        if isinstance(level.format, Table | HiFloat8):
            words += map(single, level.format.values)
            words += [single(math.nan)] * ((1 << level.format.bits) - len(level.format.values))
    return levels, words


def _level(buffer: str, format: Format, first_word: int) -> _Level:
    codec = codec_of(format)
    sign_bit = codec.is_signed << (codec.bits - 1)
    if isinstance(format, Int | Fixed):
        grid = Signed(-codec.fraction)
        return _Level(buffer, codec.bits, "single_from_integer", (sign_bit, grid))
    if format == E8M0:
        return _Level(buffer, codec.bits, "single_from_e8m0")
    if isinstance(format, Float):
        steps = codec.mantissa, Signed(codec.min_exponent), codec.has_zero, codec.has_subnormals
        arguments = sign_bit, *steps, codec.infinity_code, codec.nan_code
        return _Level(buffer, codec.bits, "single_from_minifloat", arguments)
    return _Level(buffer, codec.bits, "single_from_table", (first_word,))


def _renamed(text: str, old: str, new: str) -> str:
    """Replaces a word in all three letter cases, also where it is one part of a name."""
    for case in (str.lower, str.upper, str.capitalize):
        text = re.sub(rf"{case(old)}(?<![A-Za-z]{case(old)})(?![A-Za-z])", case(new), text)
    return text


def _literal(value: Constant) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Signed):
        return f"{value}i"
    if isinstance(value, int):
        return f"{value}u" if 0 <= value < 1024 else f"{value % 2**32:#x}u"
    return f"vec2u({', '.join(map(_literal, value))})"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "wgsl"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(renamed=_renamed, literal=_literal)


def single(value: float) -> int:
    """Returns the bit pattern of a float32."""
    return int(np.float32(value).view(np.uint32))


def _double(value: float) -> tuple[int, ...]:
    return struct.unpack("<2I", struct.pack("<d", value))


def table_words(recipe: Recipe) -> list[int]:
    """Returns the contents of the buffer `table`: the element's words, and then the levels'.

    It is a buffer because a constant array that is indexed at run time is copied for each lookup.
    """
    return _levels(recipe)[1]


def _element_words(codec: Codec) -> list[int]:
    """Returns six words for each code of a table, as wgsl/element.wgsl reads them."""
    words: list[int] = []
    for entry, value in enumerate(codec.value_of_code):
        words += single(value), codec.code_of_rank[entry], single(codec.value_of_rank[entry])
        words += single(codec.float_thresholds[entry]), *_double(codec.double_thresholds[entry])
    return words


def _element_constants(recipe: Recipe, is_double: bool) -> dict[str, Constant]:
    codec, element = recipe.element, recipe.scheme.element
    real = _double if is_double else single
    return {
        "IS_MINIFLOAT": isinstance(element, Float),
        "IS_INTEGER": isinstance(element, Int | Fixed),
        "IS_HIFLOAT8": isinstance(element, HiFloat8),
        "IS_TABLE": isinstance(element, Table),
        "BITS": codec.bits,
        "CODE_MASK": (1 << codec.bits) - 1,
        "SIGN_BIT": codec.is_signed << (codec.bits - 1),
        "IS_STOCHASTIC": recipe.rounding == "stochastic",
        "RANDOM_BITS": codec.random_bits,
        "SATURATES": codec.overflow == "saturate",
        "WRAPS": codec.overflow == "wrap",
        "LOWEST": real(codec.lowest),
        "HIGHEST": real(codec.highest),
        "LOWEST_WHOLE": Signed(codec.lowest),
        "HIGHEST_WHOLE": Signed(codec.highest),
        "HAS_BOTH_SIGNS": codec.lowest < 0 < codec.highest,
        "KEEPS_NEGATIVE_ZERO": codec.has_negative_zero or isinstance(element, Table),
        "HAS_NAN": codec.nan_code != NO_CODE,
        "NAN_CODE": codec.nan_code,
        "HAS_INFINITY": codec.infinity_code != NO_CODE,
        "INFINITY_CODE": codec.infinity_code,
        "NEGATIVE_INFINITY_CODE": codec.negative_infinity_code,
        "MANTISSA": codec.mantissa,
        "MIN_EXPONENT": Signed(codec.min_exponent),
        "HAS_SUBNORMALS": codec.has_subnormals,
        "HAS_ZERO": codec.has_zero,
        "FRACTION": Signed(codec.fraction),
        "LEAST_INPUT": real(codec.least_input),
        "MOST_INPUT": real(codec.most_input),
        "HAS_HUGE_GAPS": any(b - a > F32.max for a, b in pairwise(codec.value_of_rank)),
    }


def _scaling_constants(variant: Variant) -> dict[str, Constant]:
    recipe, scheme, element = variant.recipe, variant.recipe.scheme, variant.recipe.element
    scales = codec_of(scheme.scale_format, recipe.scale_rounding)
    digits = {Float: element.mantissa + 1, Int: element.bits, Fixed: element.bits, HiFloat8: 4}
    has_short_values = digits.get(type(scheme.element), 24) <= 8

    def carry(kept_mantissa: int) -> int:
        return {"floor": 0, "even": 1 << 22 >> kept_mantissa}.get(recipe.rule, (1 << 23) - 1)

    return {
        "IS_SCALED": scheme.block is not None,
        "KEEPS_INFINITY": recipe.infinities == "kept",
        "HAS_GLOBAL": scheme.global_scale,
        "HAS_ZERO_POINT": bool(scheme.zero_point),
        "ADDS_ZERO_AFTER": scheme.zero_point == "after",
        "HAS_SHORT_VALUES": has_short_values and not variant.float_zero_points,
        "HAS_SHORTCUT": variant.has_shortcut,
        "IS_GIVEN_SCALE": variant.is_given_scale,
        "IS_GIVEN_ZERO": variant.is_given_zero,
        "MEASURES": variant.measures,
        "SEARCHES": variant.searches,
        "CANDIDATES": CANDIDATES,
        "RUN": RUN,
        "KEYS": variant.keys,
        "ZERO_BITS": variant.zero_bits,
        "STEPS": single(element.highest - element.lowest if scheme.zero_point else 1),
        "TARGET": single(recipe.target),
        "TARGET_EXPONENT": Signed(recipe.target_exponent),
        "GLOBAL_TARGET": single(recipe.global_target),
        "RULE_READS_EXPONENT": recipe.rule in ("floor", "ceil", "even"),
        "ELEMENT_CARRY": carry(element.mantissa),
        "SCALE_CARRY": carry(0),
        "HAS_E8M0_SCALES": scheme.scale_format == E8M0,
        "SCALES_SHARE_EXPONENTS": scheme.scale_format in (F32, BF16),
        "SCALE_SIGN_BIT": scales.is_signed << (scales.bits - 1),
        "SCALE_BITS": scales.bits,
        "SCALE_MANTISSA": scales.mantissa,
        "SCALE_MIN_EXPONENT": Signed(scales.min_exponent),
        "SCALE_NAN_CODE": scales.nan_code,
        "SCALE_INFINITY_CODE": scales.infinity_code,
        "LEAST_SCALE": single(recipe.floor),
        "LARGEST_SCALE": single(scales.highest),
    }


def _layout_constants(variant: Variant) -> dict[str, Constant]:
    constants: dict[str, Constant] = {
        "THREADS": THREADS,
        "LINEAR_THREADS": LINEAR_THREADS,
        "TURNS": TURNS,
        "SPAN": variant.span,
        "UNROLLS": variant.unrolls,
        "MOVES_VECTORS": variant.span > 1,
        "WRITES_VECTORS": variant.writes_vectors,
        "CODE_WORDS": ceil_div(variant.span * variant.recipe.element.bits, 32),
        "IS_CUT_IN_RUNS": variant.is_cut_in_runs,
        "PADS_ROWS": variant.pads_rows,
        "MARKS_CLAMPED": variant.marks_clamped,
        "ROWS": variant.rows,
        "HAS_BIAS": variant.has_bias,
        "LARGEST_OUTPUT": single(min(torch.finfo(variant.output_dtype).max, F32.max)),
    }
    for side, dtype in (("INPUT", variant.input_dtype), ("OUTPUT", variant.output_dtype)):
        for other in FLOAT_DTYPES:
            constants[f"{side}_IS_{str(other).removeprefix('torch.').upper()}"] = dtype == other
        constants[f"{side}_BYTES"] = dtype.itemsize
        constants[f"{side}_WORDS"] = ceil_div(variant.span * dtype.itemsize, 4)
        constants[f"{side}_VECTORS"] = variant.span * dtype.itemsize // 16
    return constants
