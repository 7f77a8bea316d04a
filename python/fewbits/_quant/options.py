"""Checks the keywords that `quantize` and `fake_quantize` share."""

from typing import TypedDict

import torch

from .._formats import Scheme, SchemeLike, changed, scheme as parse
from .._runtime import DTypeLike, choice, float_dtype, integer
from .codecs import (
    KEEP_INFINITY,
    PROPAGATE,
    RANDOM_BITS,
    REPORT,
    ROUNDINGS,
    checked_overflow,
    has_nan,
)
from .eager import Description, Plan, plan_for
from .exactness import check_cast
from .given import (
    NumbersLike,
    as_numbers,
    checked_random_bits,
    checked_seed,
    draw_seed,
    implied_scheme,
    is_float,
)
from .operators import as_tensor, seed_tensor
from .recipe import Given, Recipe, recipe_of

_NOTHING_GIVEN = Given()
_NAMES_OF_X = {function: f"{function}: x" for function in ("quantize", "fake_quantize")}


class Options(TypedDict, total=False):
    """The shared keywords, as a caller passed them."""

    scale: NumbersLike
    zero_point: NumbersLike
    global_scale: NumbersLike
    rounding: str | None
    overflow: str | None
    seed: int | torch.Tensor | None
    offset: int
    random_bits: int


def is_stochastic(rounding: str | None) -> bool:
    return isinstance(rounding, str) and rounding.lower() == "stochastic"


def traced_options(function: str, options: Options, device: torch.device) -> Options:
    """Returns the options as an operator takes them, by steps that Dynamo can follow."""

    # Torch 2.9 cannot trace the making of a union, so these annotations are text.
    def tensor(value: "NumbersLike", name: str) -> "torch.Tensor | None":
        return as_tensor(as_numbers(value, f"{function}: {name}", device, True), device)

    draws = is_stochastic(options["rounding"])
    # A seed is drawn outside the operator, or two calls would be merged and a recomputation differ.
    seed = seed_tensor(checked_seed(function, options["seed"], device), device) if draws else None
    return {
        "scale": tensor(options["scale"], "scale"),
        "zero_point": tensor(options["zero_point"], "zero_point"),
        "global_scale": tensor(options["global_scale"], "global_scale"),
        "rounding": options["rounding"],
        "overflow": options["overflow"],
        "seed": seed,
        "offset": options["offset"],
        "random_bits": checked_random_bits(function, options["random_bits"], draws),
    }


def checked_numbers(
    function: str,
    name: SchemeLike,
    scale: NumbersLike,
    zero_point: NumbersLike,
    global_scale: NumbersLike,
    overflow: str | None,
    device: torch.device,
    keeps_graph: bool = False,
) -> tuple[Scheme, Given]:
    """Returns the scheme that the given numbers imply, and those numbers on `device`."""
    scale = as_numbers(scale, f"{function}: scale", device, keeps_graph)
    zero_point = as_numbers(zero_point, f"{function}: zero_point", device, keeps_graph)
    global_scale = as_numbers(global_scale, f"{function}: global_scale", device, keeps_graph)
    scheme = implied_scheme(function, parse(name), scale, zero_point, global_scale)
    is_packed_cast = function == "quantize" and scheme.block is None
    if is_packed_cast and overflow == PROPAGATE and not has_nan(scheme.element):
        scheme, scale = changed(scheme, block="tensor"), 1.0
    return scheme, Given(scale, zero_point, global_scale)


def checked_recipe(
    function: str,
    scheme: Scheme,
    rounding: str | None,
    overflow: str | None,
    random_bits: int,
    has_scale: bool,
) -> Recipe:
    if rounding is not None:
        rounding = choice(rounding, f"{function}: rounding", ROUNDINGS)
    must_show_nan = overflow in (PROPAGATE, REPORT)
    if overflow is None:
        overflow = KEEP_INFINITY
    elif not must_show_nan:
        overflow = checked_overflow(overflow, scheme.element, f"{function}: overflow")
    if scheme.block is not None and not has_scale and overflow != REPORT:
        if overflow == "wrap":
            raise ValueError(
                f"{function}: overflow is 'wrap', but {scheme} would derive scales that keep the "
                f"values in range; give a scale, or cast with '{scheme.element}:none'"
            )
        overflow = "saturate"
    levels = scheme.levels if must_show_nan and function != "fake_quantize" else ()
    if levels and not any(has_nan(level.format) for level in levels):
        raise ValueError(
            f"{function}: no level of {scheme} has a code for NaN, so an overflow would go unseen: "
            "add a global scale"
        )
    if random_bits is not RANDOM_BITS:
        random_bits = checked_random_bits(function, random_bits, rounding == "stochastic")
    return recipe_of(scheme, rounding, overflow, False, random_bits)


def checked_offset(function: str, offset: int) -> int:
    if isinstance(offset, torch.SymInt):
        return offset
    return integer(offset, f"{function}: offset", 0, 2**63 - 1)


def result_dtype(recipe: Recipe, source: torch.dtype, wanted: DTypeLike | None) -> torch.dtype:
    """Returns the dtype of fake_quantize's result, which must hold a plain cast exactly."""
    dtype = source if wanted is None else float_dtype(wanted, "fake_quantize: out_dtype")
    if recipe.scheme.block is None:
        element, rounding, overflow = recipe.scheme.element, recipe.rounding, recipe.overflow
        check_cast("fake_quantize", "out_dtype", dtype, element, source, rounding, overflow)
    return dtype


def planned_call(
    function: str,
    x: torch.Tensor,
    scheme: SchemeLike,
    scale: NumbersLike,
    zero_point: NumbersLike,
    global_scale: NumbersLike,
    rounding: str | None,
    overflow: str | None,
    seed: int | torch.Tensor | None,
    offset: int,
    random_bits: int,
    out_dtype: DTypeLike | None = None,
    values: torch.Tensor | None = None,
) -> tuple[Plan, Given]:
    """Checks a call that needs no dispatcher. What its cached plan covers is checked only once.

    After a prologue, `values` has the dtype and the strides of what is quantized in x's place.
    """
    given, has_floats = _NOTHING_GIVEN, False
    if not (scale is zero_point is global_scale is None) or overflow == PROPAGATE:
        scheme, given = checked_numbers(
            function, scheme, scale, zero_point, global_scale, overflow, x.device
        )
        has_floats = is_float(given.zero_point)
    plan = plan_for(
        x if values is None else values,
        _NAMES_OF_X[function],
        _described,
        function,
        scheme,
        rounding,
        overflow,
        random_bits,
        given.scale is not None,
        has_floats,
        out_dtype,
    )
    if type(offset) is not int or offset != 0:
        offset = checked_offset(function, offset)
    if plan.is_stochastic:
        seed = draw_seed(x) if seed is None else checked_seed(function, seed, x.device)
        given = Given(given.scale, given.zero_point, given.global_scale, seed, offset)
    return plan, given


def _described(
    source: torch.dtype,
    function: str,
    scheme: SchemeLike,
    rounding: str | None,
    overflow: str | None,
    random_bits: int,
    has_scale: bool,
    float_zero_points: bool,
    out_dtype: DTypeLike | None,
) -> Description:
    recipe = checked_recipe(function, parse(scheme), rounding, overflow, random_bits, has_scale)
    dtype = source if function == "quantize" else result_dtype(recipe, source, out_dtype)
    return Description(recipe, dtype, float_zero_points)
