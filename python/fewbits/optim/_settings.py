"""Checks the keywords of Quantized, and works out the scheme that they give each tensor."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from .._formats import (
    E8M0,
    F32,
    FITTING_RULES,
    MAX_LEVELS,
    Block,
    Int,
    Scheme,
    changed,
    scheme as parse,
    unrotated,
    with_blocks,
)
from .._native.quant import STREAM_LENGTH
from .._quant import RANDOM_BITS, checked_random_bits
from .._quant.scheme_arguments import completed, rounding_text, scheme_text
from .._runtime import integer
from .._tensor import fake_quantize, is_dtensor, is_packed
from ._moments import KNOWN, SECOND_MOMENTS, SIGNED

# A parameter group holds whatever its optimizer puts there, and torch gives it this type.
Group = dict[str, Any]
# A setting has one value for all the state, or a value for each name of the state.
Setting = str | dict[Hashable, str | None] | None

DEFAULTS: Group = {
    "weights": None,
    "state": None,
    "weight_rounding": None,
    "state_rounding": None,
    "random_bits": RANDOM_BITS,
}
# A group keeps its seed under this key.
SEED = "rounding_seed"
# Each tensor of a step has a stream of the seed's random bits to itself.
STREAMS_OF_PARAMETER = 32
# A format with less range than this cannot hold squared gradients without a scale.
_WIDE_RANGE = 2.0**60


def checked(group: Mapping[str, object]) -> Group:
    """Returns the keywords that `group` has, as plain data that any checkpoint can hold."""
    return {key: _checked_value(key, group[key]) for key in DEFAULTS if key in group}


def _checked_value(key: str, value: object) -> Setting | int:
    name = f"Quantized: {key}"
    if key == "random_bits":
        return integer(value, name, 1, RANDOM_BITS)
    check = _CHECKS.get(key, rounding_text)
    if key.startswith("state") and isinstance(value, Mapping):
        return {entry: check(x, f"{name}[{entry!r}]") for entry, x in value.items()}
    text = check(value, name)
    return str(completed(parse(text), name)) if key == "weights" and text else text


def _state_text(value: object, name: str) -> str | None:
    text = scheme_text(value, name)
    if text and parse(text).bias_levels:
        raise ValueError(
            f"{name} is {text}, but a bias has no global scale, so it cannot follow gradients of "
            "any size: use a zero point, as in 'uint4:32:zp'"
        )
    return text


_CHECKS: dict[str, Callable[[object, str], str | None]] = {
    "weights": scheme_text,
    "state": _state_text,
}


def check_groups(groups: list[Group]) -> None:
    """Refuses random bits that nothing would use, and warns of a cast too coarse for a weight."""
    for count in {group["random_bits"] for group in groups}:
        sharing = [group for group in groups if group["random_bits"] == count]
        checked_random_bits("Quantized", count, any(map(_may_be_stochastic, sharing)))
    for group in groups:
        scheme = group["weights"] and parse(group["weights"])
        if scheme and scheme.block is None and any(_vanishes(p, scheme) for p in group["params"]):
            warnings.warn(
                f"Quantized: weights is {scheme}, which has no scale, and all of a weight "
                f"matrix lies within half a step of zero: add one, as in '{scheme}:row'",
                stacklevel=4,
            )


def _may_be_stochastic(group: Group) -> bool:
    of_state = group["state_rounding"]
    is_fixed = isinstance(of_state, str) and of_state != "stochastic"
    return rounding_of(group["weight_rounding"]) == "stochastic" or not is_fixed


def _vanishes(p: torch.Tensor, scheme: Scheme) -> bool:
    """Says whether every element of a weight matrix would round to zero."""
    if p.dim() < 2 or not p.numel() or p.is_meta or is_dtensor(p) or is_packed(p):
        return False
    largest = torch.linalg.vector_norm(p.detach(), torch.inf).cpu().double()
    return bool(largest > 0 and fake_quantize(largest, scheme) == 0)


def by_name(setting: Setting, name: Hashable) -> str | None:
    return setting.get(name) if isinstance(setting, dict) else setting


def rounding_of(setting: Setting, name: Hashable = None) -> str:
    return by_name(setting, name) or "stochastic"


def stream_of(place: int, slot: int = 0) -> int:
    """Returns the offset of the random bits for one tensor of the parameter at that place."""
    return (place * STREAMS_OF_PARAMETER + slot) * STREAM_LENGTH % 2**62


def weight_scheme(text: str, x: torch.Tensor, rounding: str) -> Scheme:
    """Returns the scheme that rounds the parameter `x`."""
    scheme = _fitted(parse(text), x)
    # A global scale lets weights grow. It moves at every step, so the blocks' scales would be
    # rounded up again and again, which makes `nvfp4` diverge.
    can_grow = scheme.global_scale and scheme.scale_format != E8M0
    return _unclipped(scheme) if rounding == "stochastic" and not can_grow else scheme


def state_scheme(text: str, state: Mapping[str, torch.Tensor], name: str, rounding: str) -> Scheme:
    """Returns the scheme that packs the state of this name."""
    scheme = parse(text)
    if name in SIGNED or (name not in SECOND_MOMENTS and isinstance(scheme.element, Int)):
        scheme = completed(scheme, f"Quantized: state, for {name!r},")
    elif isinstance(scheme.element, Int) and scheme.block is None:
        scheme = changed(scheme, block="row")
    if name not in KNOWN - SECOND_MOMENTS:
        scheme = _keeping_signs(scheme)
    scheme = _fitted(scheme, state[name])
    if rounding != "stochastic":
        return scheme
    return _unclipped(scheme if SECOND_MOMENTS.isdisjoint(state) else _at_any_size(scheme))


def _fitted(scheme: Scheme, x: torch.Tensor) -> Scheme:
    """Adapts a scheme to a tensor with under two axes, taking a vector as one row of a matrix."""

    def flattened(block: Block) -> Block:
        run = block[1] if isinstance(block, tuple) else block
        return run if isinstance(run, int) and x.dim() else "tensor"

    return scheme if x.dim() >= 2 else with_blocks(scheme, flattened, -1)


def _keeping_signs(scheme: Scheme) -> Scheme:
    """Adapts a scheme to a second moment, each element of which must stay above zero.

    A rotation spreads errors over its run, and a fitted scale moves when small values are raised.
    """
    is_fitted = scheme.rule in FITTING_RULES and not scheme._is_simple
    return unrotated(changed(scheme, rule="rceil") if is_fitted else scheme)


def _unclipped(scheme: Scheme) -> Scheme:
    """Makes scales round up. Otherwise they clip a block's largest value, which cannot grow."""
    may_clip = scheme.block is not None and scheme.scale_format != F32 and scheme.rule is None
    return changed(scheme, rule="rceil") if may_clip else scheme


def _at_any_size(scheme: Scheme) -> Scheme:
    """Widens a scheme's range, since an adaptive optimizer must work on gradients of any size."""
    if scheme.block is None:
        is_narrow = 2.0**-126 < scheme.element.max < _WIDE_RANGE
        return changed(scheme, block="tensor") if is_narrow else scheme
    if scheme.levels[-1].format.max >= _WIDE_RANGE or len(scheme.levels) == MAX_LEVELS:
        return scheme
    # The rule ggml is for one level.
    return changed(scheme, global_scale=True, rule=None if scheme.rule == "ggml" else scheme.rule)
