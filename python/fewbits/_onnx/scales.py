"""Chooses scales and zero points at run time, by the steps of docs/schemes.md.

The portable path has the same steps, but it reads the bits of floats, which ONNX cannot.
"""

import math

import torch

from .._formats import E8M0, F32, Float
from .._quant import Given, Recipe
from .blocks import Blocks
from .elements import refusal

Tensor = torch.Tensor


def chosen(recipe: Recipe, x: Tensor, blocks: Blocks, given: Given) -> tuple[Tensor, Tensor | None]:
    """Returns the grids of the full scales and of the zero points, in float32."""
    scheme, element = recipe.scheme, recipe.scheme.element
    if not scheme._is_simple or (scheme.rule == "mse" and given.scale is None):
        raise refusal(scheme, f"it cannot follow the rule {scheme.rule} at run time")

    def on_grid(value: float | Tensor) -> Tensor:
        value = value.float() if isinstance(value, Tensor) else x.new_full((), value)
        return (
            value.reshape(()).expand(blocks.grid) if is_one(value) else value.reshape(blocks.grid)
        )

    # The exporter drops whichever of these go unused.
    size = blocks.reduced(x.abs(), torch.amax)
    low = blocks.reduced(x, torch.amin).clamp(max=0)
    top = None
    if isinstance(given.global_scale, Tensor):
        top = given.global_scale.float().reshape(())
    elif scheme.global_scale:
        top = (size.amax(list(range(x.dim()))) / recipe.global_target).clamp(min=2.0**-126)

    if given.scale is not None:
        scale = _stored(recipe, on_grid(given.scale))
    elif recipe.rule in ("floor", "ceil", "even"):
        size = size if top is None else size / top
        scale = _power_of_two(recipe.rule, size, recipe.target_exponent, recipe.element.mantissa)
    else:
        wanted = size / recipe.target
        if scheme.zero_point:
            high = blocks.reduced(x, torch.amax).clamp(min=0)
            wanted = (high - low) / float(element.max - element.min)
        scale = _stored(recipe, (wanted if top is None else wanted / top).clamp(min=recipe.floor))
    scale = scale if top is None else scale * top

    if not scheme.zero_point:
        return scale, None
    if given.zero_point is not None:
        return scale, on_grid(given.zero_point)
    return scale, (element.min - low / scale).round().clamp(element.min, element.max)


def is_one(value: float | Tensor | None) -> bool:
    """Says whether a given value is a single number."""
    if isinstance(value, Tensor):
        return all(isinstance(size, int) and size == 1 for size in value.shape)
    return value is not None


def _stored(recipe: Recipe, wanted: Tensor) -> Tensor:
    """Rounds ideal scales to their format. A Cast could not round up, and runtimes may drop it."""
    format = recipe.scheme.scale_format
    if format == F32:
        return wanted
    if format == E8M0:
        return _power_of_two(recipe.rule, wanted, 0, 0)
    if not (isinstance(format, Float) and format.subnormals):
        raise refusal(recipe.scheme, f"it cannot round scales to {format} at run time")
    wanted = wanted.clamp(max=format.max)
    binade = _binade(wanted.clamp(min=2.0**format._min_exponent))
    steps = wanted / binade * 2.0**format.man
    return (steps.ceil() if recipe.rule == "rceil" else steps.round()) / 2.0**format.man * binade


def _power_of_two(rule: str, size: Tensor, shift: int, kept_mantissa: int) -> Tensor:
    size = size.clamp(min=E8M0.min)
    power = _binade(size)
    scale = power / 2.0**shift
    if rule == "even":
        scale = torch.where(size / power >= 2 - 2.0 ** -(kept_mantissa + 1), scale * 2, scale)
    elif rule != "floor":
        scale = torch.where(size > power, scale * 2, scale)
    return scale.clamp(E8M0.min, E8M0.max)


def _binade(x: Tensor) -> Tensor:
    """Returns the greatest power of two that is at most x, even if the logarithm is inexact."""
    nearest = torch.pow(2.0, (x.log() / math.log(2)).round().clamp(max=127))
    return torch.where(nearest > x, nearest / 2, nearest)
