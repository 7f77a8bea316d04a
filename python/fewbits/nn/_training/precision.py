"""How a layer rounds the operands of its three products."""

import functools
import json
from typing import Any, NamedTuple

import torch

from ..._formats.elements import Int
from ..._formats.grammar import scheme as parse
from ..._formats.schemes import Scheme, changed
from ..._ops.accumulator import as_text
from ..._quant.codecs import PROPAGATE, RANDOM_BITS
from ..._quant.given import checked_random_bits
from ..._quant.scheme_arguments import completed, overflow_text, rounding_text, scheme_text
from ..._runtime.arguments import flag
from ..._tensor import QuantizedTensor
from ..._tensor.gradient_casts import gradient_overflow, quantize_reporting
from ..._tensor.quantize import fake_quantize

ROLES = ("activations", "weights", "gradients")
# Each role has a seed for its sums along axis 1, and one for those along axis 0.
SEEDS = 2 * len(ROLES)


class Role(NamedTuple):
    """The activations, weights or gradients. Their scheme is for a sum along axis 1."""

    scheme: Scheme | None
    rounding: str | None
    first_seed: int
    simulate: bool
    overflow: str
    random_bits: int

    @property
    def serves_both_axes(self) -> bool:
        """Whether the blocks would be the same for a sum along axis 0."""
        block = None if self.scheme is None else self.scheme.block
        return block in (None, "tensor") or (isinstance(block, tuple) and block[0] == block[1])

    def rounded(self, x: torch.Tensor, seeds: Any, summed_axis: int = 1) -> torch.Tensor:
        if self.scheme is None or isinstance(x, QuantizedTensor):
            return x
        is_turned = summed_axis == 0 and not self.serves_both_axes
        seed = seeds[self.first_seed + is_turned] if self.rounding == "stochastic" else None
        x = x.transpose(0, 1) if is_turned else x
        options: dict[str, Any] = {"rounding": self.rounding, "overflow": self.overflow}
        if seed is not None:
            options |= {"seed": seed, "random_bits": self.random_bits}
        y: torch.Tensor
        if self.simulate:
            # Kernels do not narrow what they decode.
            wide = torch.promote_types(x.dtype, torch.float32)
            y = fake_quantize(x, self.scheme, **options, out_dtype=wide)
        else:
            y = quantize_reporting(x, self.scheme, **options)
        return y.transpose(0, 1) if is_turned else y


class Precision(NamedTuple):
    activations: Role
    weights: Role
    gradients: Role
    accumulator: str | None
    fast_accum: bool


def checked_options(layer: str, **given: Any) -> dict[str, Any]:
    """A layer's keywords, with text for the schemes and the accumulator.

    It takes its own result too. `gradient_overflow` and `random_bits` may be left out, and the
    latter is None for its default.
    """
    options: dict[str, Any] = {}
    for role in ROLES:
        options[role] = _completed_text(given[role], role, f"{layer}: {role}")
        name = f"{role[:-1]}_rounding"
        options[name] = rounding_text(given[name], f"{layer}: {name}")
        if layer != "Linear" and options[role]:
            _for_images(parse(options[role]), f"{layer}: {role}")
    name = "gradient_overflow"
    options[name] = overflow_text(given.get(name), f"{layer}: {name}")
    if options[name] and not options["gradients"]:
        raise ValueError(f"{layer}: {name} is {options[name]!r}, but gradients has no scheme")
    is_stochastic = any(
        options[role] and options[f"{role[:-1]}_rounding"] == "stochastic" for role in ROLES
    )
    count = given.get("random_bits")
    count = checked_random_bits(layer, RANDOM_BITS if count is None else count, is_stochastic)
    options["random_bits"] = None if count == RANDOM_BITS else count
    options["accumulator"] = as_text(given["accumulator"], layer)
    return options | {
        key: flag(given[key], f"{layer}: {key}") for key in ("fast_accum", "simulate")
    }


def _completed_text(given: object, role: str, name: str) -> str | None:
    text = scheme_text(given, name)
    # An input may well have no negative values.
    if text is None or (role == "activations" and not isinstance(parse(text).element, Int)):
        return text
    return str(completed(parse(text), name))


@functools.lru_cache(maxsize=256)
def precision_of(text: str, has_pixels: bool) -> Precision:
    """`text` is the JSON of `checked_options`."""
    options, roles = json.loads(text), []
    for index, role in enumerate(ROLES):
        scheme = options[role] and parse(options[role])
        if scheme and has_pixels:
            scheme = _for_images(scheme, role)
        overflow = PROPAGATE
        if scheme and role == "gradients":
            overflow = gradient_overflow(scheme, options.get("gradient_overflow"))
        rounding, random_bits = options[f"{role[:-1]}_rounding"], options.get("random_bits")
        roles.append(
            Role(
                scheme,
                rounding,
                2 * index,
                options["simulate"],
                overflow,
                random_bits or RANDOM_BITS,
            )
        )
    return Precision(roles[0], roles[1], roles[2], options["accumulator"], options["fast_accum"])


def _for_images(scheme: Scheme, name: str) -> Scheme:
    """A row is a whole sample or filter, and runs follow the channels."""
    if isinstance(scheme.block, tuple):
        raise ValueError(f"{name} is {scheme}, but tiles are for matrices: use rows or runs")
    if scheme.block == "row" and scheme.along in (-1, 1):
        return changed(scheme, block="axis0", along=-1)
    return changed(scheme, along=1) if scheme._follows_an_axis and scheme.along == -1 else scheme
