"""Checks the keywords of a training layer."""

import json
from collections.abc import Mapping
from typing import TypedDict

import torch

from ..._formats import Int, Scheme, changed, scheme as parse
from ..._quant import (
    RANDOM_BITS,
    Accumulator,
    SimulatedSum,
    TensorCore,
    as_text,
    checked_random_bits,
)
from ..._quant.scheme_arguments import completed, overflow_text, rounding_text
from ..._runtime import flag
from .functions import QuantizerFunction, SchemeOrFunction, is_function, text_or_function
from .precision import (
    ACTIVATIONS,
    FUNCTION,
    GRADIENTS,
    GROUPS,
    IMAGES,
    ROLES,
    ROTATION,
    for_images,
    precision_of,
)


class OtherKeywords(TypedDict, total=False):
    """The keywords of a training layer that `convert` has no argument of its own for."""

    weight_rounding: str | None
    activation_rounding: str | None
    gradient_rounding: str | None
    gradient_overflow: str | None
    weight_gradient_rotation: int | None
    random_bits: int | None
    accumulator: SimulatedSum | None
    fast_accum: bool


class Keywords(OtherKeywords, total=False):
    """The keywords that Linear and Conv2d add to those of torch's layers."""

    weights: SchemeOrFunction | None
    activations: SchemeOrFunction | None
    gradients: SchemeOrFunction | None
    simulate: bool


_ROUNDINGS = {role: f"{role[:-1]}_rounding" for role in ROLES}
# Each of these keywords acts on the scheme of one role.
_ROLE_OF = {name: role for role, name in _ROUNDINGS.items()} | {
    "gradient_overflow": "gradients",
    ROTATION: "gradients",
}


class Settings:
    """Holds the checked keywords for the products of one weight. They never change.

    Attributes:
        keywords: all of them, with each scheme as its text. They make the same settings again.
        text: the same as JSON, which an operator can take. `precision_of` reads it.
        functions: the user's own quantizer of each role, or None.
        alignment: with this many rows or a multiple in each group, no block spans two groups.
        meter: what the quantizers count in, while `statistics` runs.
    """

    def __init__(self, layer: str, kind: str, given: Mapping[str, object]) -> None:
        self.keywords = keywords = _checked(layer, kind, given)
        accumulator = keywords["accumulator"]
        options = keywords | {"accumulator": as_text(accumulator, layer)}
        self.accumulator = (
            accumulator if isinstance(accumulator, Accumulator | TensorCore) else None
        )
        if kind == GROUPS and accumulator is not None:
            raise ValueError(
                f"{layer}: accumulator is given, but the weight gradient of experts takes none"
            )
        found = (keywords[role] for role in ROLES)
        self.functions = tuple(each if is_function(each) else None for each in found)
        self.has_functions = any(each is not None for each in self.functions)
        marks = {role: FUNCTION for role in ROLES if is_function(keywords[role])}
        self.text = json.dumps(options | marks)
        self.is_stochastic = _is_stochastic(keywords)
        self.rounds_input = keywords["activations"] is not None
        self.rounds_weight = keywords["weights"] is not None
        precision = precision_of(self.text, kind)
        self.alignment = precision.alignment
        padded = precision.roles[ACTIVATIONS], precision.roles[GRADIENTS]
        if kind == GROUPS and self.alignment > 1 and not any(x.holds_zero for x in padded):
            raise ValueError(
                f"{layer}: experts pad their rows to whole blocks with zeros, but neither "
                "activations nor gradients has a format that holds zero: give one of them such a "
                "format, or scales by row or by tensor"
            )
        self.meter: torch.Tensor | None = None


def effective(keywords: Mapping[str, object]) -> dict[str, object]:
    """Leaves out each keyword that has no scheme to act on."""
    with_schemes = [role for role in ROLES if isinstance(keywords.get(role), str | Scheme)]
    idle = {name for name, role in _ROLE_OF.items() if role not in with_schemes}
    kept = {name: value for name, value in keywords.items() if name not in idle}
    if not _is_stochastic(kept):
        kept.pop("random_bits", None)
    return kept


def _is_stochastic(keywords: Mapping[str, object]) -> bool:
    roundings = (keywords.get(_ROUNDINGS[r]) for r in ROLES if keywords.get(r) is not None)
    return any(isinstance(each, str) and each.lower() == "stochastic" for each in roundings)


def _checked(layer: str, kind: str, given: Mapping[str, object]) -> dict[str, object]:
    """A keyword that is left out has its default. For `random_bits`, that is None."""
    keywords: dict[str, object] = {}
    for role, rounding in _ROUNDINGS.items():
        keywords[role] = scheme = _completed(given.get(role), role, f"{layer}: {role}")
        keywords[rounding] = rounding_text(given.get(rounding), f"{layer}: {rounding}")
        if kind == IMAGES and isinstance(scheme, str):
            for_images(parse(scheme), f"{layer}: {role}")
    name = "gradient_overflow"
    keywords[name] = overflow_text(given.get(name), f"{layer}: {name}")
    keywords[ROTATION] = _checked_rotation(layer, given.get(ROTATION), keywords)
    for name, role in _ROLE_OF.items():
        # A rounding may wait for its scheme, since attributes are assigned one at a time.
        is_waiting = name in _ROUNDINGS.values() and keywords[role] is None
        if keywords[name] and not is_waiting and not isinstance(keywords[role], str):
            cause = "has no scheme" if keywords[role] is None else "is a function"
            raise ValueError(f"{layer}: {name} is {keywords[name]!r}, but {role} {cause}")
    count = given.get("random_bits")
    count = RANDOM_BITS if count is None else count
    count = checked_random_bits(layer, count, _is_stochastic(keywords))
    keywords["random_bits"] = None if count == RANDOM_BITS else count
    keywords["accumulator"] = given.get("accumulator")
    return keywords | {
        key: flag(given.get(key, False), f"{layer}: {key}") for key in ("fast_accum", "simulate")
    }


def _completed(given: object, role: str, name: str) -> str | QuantizerFunction | None:
    text = text_or_function(given, name)
    if not isinstance(text, str):
        return text
    # An input may well have no negative values.
    if role == "activations" and not isinstance(parse(text).element, Int):
        return text
    return str(completed(parse(text), name))


def _checked_rotation(layer: str, given: object, keywords: Mapping[str, object]) -> int | None:
    if given is None:
        return None
    try:
        length = changed(parse("f32"), rotation=given).rotation
    except (TypeError, ValueError) as error:
        message = str(error).replace("Scheme: rotation", f"{layer}: {ROTATION}")
        raise type(error)(message) from None
    for role in ("activations", "gradients"):
        own = keywords[role]
        if is_function(own) or (isinstance(own, str) and parse(own).rotation):
            cause = f"{own} has a rotation of its own" if isinstance(own, str) else "is a function"
            raise ValueError(f"{layer}: {ROTATION} is {length}, but {role} {cause}")
    return length
