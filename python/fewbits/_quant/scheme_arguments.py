"""Checks the schemes and roundings that layers, optimizers and hooks take."""

from typing import cast

from .._formats import Int, Scheme, SchemeLike, changed, scheme as parse
from .._runtime import choice
from .codecs import ROUNDINGS


def scheme_text(scheme: object, name: str) -> str | None:
    """Checks a setting, and returns its scheme as text. An error calls the setting `name`."""
    try:
        return None if scheme is None else str(parse(cast(SchemeLike, scheme)))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a scheme or None: {error}") from None


def rounding_text(rounding: object, name: str) -> str | None:
    return None if rounding is None else choice(rounding, name, ROUNDINGS)


def overflow_text(overflow: object, name: str) -> str | None:
    return None if overflow is None else choice(overflow, name, ("saturate", "special"))


def completed(scheme: Scheme, argument: str) -> Scheme:
    """Returns the scheme with the scale and the zero point that its integers need."""
    element = scheme.element
    if isinstance(element, Int):
        scheme = changed(scheme, block="row") if scheme.block is None else scheme
        needs_zero_point = element.min >= 0 and not scheme._has_offsets
        if needs_zero_point and scheme.target is not None:
            raise ValueError(
                f"{argument} has {scheme}, but unsigned integers need a zero point here, and a "
                "scheme with one takes no target"
            )
        return changed(scheme, zero_point=True) if needs_zero_point else scheme
    if element.min >= 0 and not scheme.bias_levels:
        raise ValueError(
            f"{argument} has {scheme}, which has no negative values, so it would erase every "
            "negative number: choose a signed format, or integers with a zero point"
        )
    return scheme
