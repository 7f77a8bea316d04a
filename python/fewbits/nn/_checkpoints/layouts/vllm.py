"""vLLM joins the layers that share an input into one matrix, and stacks a layer's experts.

The joined layer gets the first member's scheme and one global scale. Where the others' entries
still fit, vLLM loads them without an error, and computes with wrong weights.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..._conversion.siblings import sibling_groups

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Stored(NamedTuple):
    """What was written of one layer."""

    scheme: str | None  # This is its part of the config, or None for floats.
    described: str
    widths: Mapping[str, int | None]  # These are the entries' counts of columns, by last name.
    global_scales: Mapping[str, float]


def partly_quantized(is_quantized: Mapping[str, bool]) -> str | None:
    """Returns a note if vLLM would stop at a group with both float and quantized layers."""
    for group in sibling_groups(is_quantized):
        if len({is_quantized[layer] for layer in group}) > 1:
            return f"vLLM joins {_listed(group)}, and refuses them unless all or none are quantized"
    return None


class Joins:
    """Checks each layer against those that vLLM will join it with, as soon as it is stored."""

    def __init__(self) -> None:
        self.note: str | None = None
        self._children: dict[str, dict[str, Stored]] = {}
        self._first_expert: dict[str, tuple[str, Stored]] = {}

    def add(self, layer: str, stored: Stored) -> None:
        """Raises if vLLM would misread the layer, and keeps a note if it would refuse it."""
        siblings = self._children.setdefault(layer.rpartition(".")[0], {})
        group = next((each for each in sibling_groups([*siblings, layer]) if layer in each), [])
        for other in (other for other in group if other != layer):
            if stored.scheme and siblings[other].scheme:
                self._check_schemes({other: siblings[other], layer: stored})
                _check_global_scales({other: siblings[other], layer: stored})
        # A list of layers may be long, and its members have no siblings.
        if not layer.rpartition(".")[2].isdigit():
            siblings[layer] = stored
        if _EXPERT.search(layer):
            other, first = self._first_expert.setdefault(_EXPERT.sub("", layer), (layer, stored))
            if other != layer:
                self._check_schemes({other: first, layer: stored})

    def _check_schemes(self, pair: Mapping[str, Stored]) -> None:
        a, b = pair.values()
        if a.scheme == b.scheme:
            return
        what = f"vLLM joins {_listed(pair)}, which are {a.described} and {b.described}"
        shared = a.widths.keys() & b.widths.keys()
        widths = [(a.widths[part], b.widths[part]) for part in shared]
        has_clash = any(x != y and None not in (x, y) for x, y in widths)
        if not has_clash and len(shared) == min(len(a.widths), len(b.widths)):
            raise ValueError(
                f"{what}, and would read both as one of those: give them one scheme, or use the "
                "layout fewbits"
            )
        self.note = self.note or f"{what}, and refuses them unless they have one scheme"


def _check_global_scales(pair: Mapping[str, Stored]) -> None:
    a, b = (stored.global_scales for stored in pair.values())
    for part in sorted(a.keys() & b.keys()):
        if a[part] != b[part]:
            cure = (
                "calibrate them together"
                if part.startswith("input")
                else "quantize their floats together, with convert or fewbits quantize, and call "
                "fewbits.nn.dequantize first if they are training layers"
            )
            raise ValueError(
                f"vLLM joins {_listed(pair)} under one {part}, and would misread their "
                f"{a[part]:.7g} and {b[part]:.7g}: {cure}, or use the layout fewbits"
            )


def _listed(layers: Iterable[str]) -> str:
    *others, last = map(repr, layers)
    return f"{', '.join(others)} and {last}"
