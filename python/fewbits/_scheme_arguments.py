"""A scheme with its rounding, as layers, optimizers and hooks take the pair."""

from ._arguments import choice
from ._grammar import scheme as parse
from ._quant.codecs import ROUNDINGS


def scheme_text(scheme: object, name: str) -> str | None:
    """`name` is the function's and the argument's."""
    try:
        return None if scheme is None else str(parse(scheme))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a scheme or None: {error}") from None


def rounding_text(rounding: object, name: str) -> str | None:
    return None if rounding is None else choice(rounding, name, ROUNDINGS)
