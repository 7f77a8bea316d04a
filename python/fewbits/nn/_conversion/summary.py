"""Reports what converting, calibrating or folding did."""

import dataclasses
from collections.abc import Mapping

from ..._runtime import format_size

_NAMES_SHOWN = 3


@dataclasses.dataclass(repr=False)
class Summary:
    """What `convert`, `calibrate` or `fold` did. Each dict is keyed by the layer's name.

    Attributes:
        converted: the scheme of each weight that was rounded.
        activations: the scheme of each input that is now quantized, or was calibrated.
        left: the reason why each other layer, or a part of one, was left as it is.
        bytes_before, bytes_after: the size of the parameters and buffers. Tied ones count once.
        folded: the kind of each norm that was folded, "batch norm" or "weight norm".
        gradients: the scheme of each training layer's gradient.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 10))
        >>> summary = fb.nn.convert(model, weights="int8:row", skip=["1"])
        >>> summary.left
        {'1': 'skipped'}
        >>> summary.bytes_before, summary.bytes_after
        (19240, 7208)
    """

    __module__ = "fewbits.nn"

    converted: dict[str, str] = dataclasses.field(default_factory=dict)
    activations: dict[str, str] = dataclasses.field(default_factory=dict)
    left: dict[str, str] = dataclasses.field(default_factory=dict)
    bytes_before: int = 0
    bytes_after: int = 0
    folded: dict[str, str] = dataclasses.field(default_factory=dict)
    gradients: dict[str, str] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n".join(
            [
                *_lines("folded ({})", self.folded),
                *_lines("weights to {}", self.converted),
                *_lines("inputs to {}", self.activations),
                *_lines("gradients to {}", self.gradients),
                *_lines("left ({})", self.left),
                f"{format_size(self.bytes_before)} before, {format_size(self.bytes_after)} after",
            ]
        )


def _lines(heading: str, layers: Mapping[str, str]) -> list[str]:
    names_of: dict[str, list[str]] = {}
    for name, value in layers.items():
        names_of.setdefault(value, []).append(printable(name))
    return [
        f"{heading.format(value)}: {', '.join(names[:_NAMES_SHOWN])}"
        + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        for value, names in names_of.items()
    ]


def printable(text: str) -> str:
    """Escapes line ends and the codes that a terminal would obey, since names come from files."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
