"""Says how a training layer rounds the operands of its three products."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import torch

from ..._formats import Int, Scheme, SchemeLike, scheme as parse, with_finest_block
from ..._quant import (
    PROPAGATE,
    RANDOM_BITS,
    SimulatedSum,
    as_text,
    checked_random_bits,
)
from ..._quant.scheme_arguments import completed, overflow_text, rounding_text, scheme_text
from ..._runtime import flag
from ..._tensor import QuantizedTensor, fake_quantize
from ..._tensor.gradient_casts import gradient_overflow, quantize_reporting

ROLES = ("activations", "weights", "gradients")
# Each role has a seed for its sums along axis 1, and one for those along axis 0.
SEEDS = 2 * len(ROLES)


class Keywords(TypedDict, total=False):
    """The keywords that Linear and Conv2d add to those of torch's layers."""

    weights: SchemeLike | None
    activations: SchemeLike | None
    gradients: SchemeLike | None
    weight_rounding: str | None
    activation_rounding: str | None
    gradient_rounding: str | None
    gradient_overflow: str | None
    random_bits: int | None
    accumulator: SimulatedSum | None
    fast_accum: bool
    simulate: bool


# These are the checked keywords, in a form that JSON can hold.
Options = dict[str, str | int | None]


class Role(NamedTuple):
    """How the activations, the weights or the gradients are rounded.

    The scheme is written for a sum along axis 1.
    """

    scheme: Scheme | None
    rounding: str | None
    first_seed: int
    simulate: bool
    overflow: str
    random_bits: int

    @property
    def serves_both_axes(self) -> bool:
        """Says whether the blocks would be the same for a sum along axis 0."""
        if self.scheme is None:
            return True
        blocks = [level.block for level in (*self.scheme.levels, *self.scheme.bias_levels)]
        are_square = [x == "tensor" or (isinstance(x, tuple) and x[0] == x[1]) for x in blocks]
        return all(are_square) and not self.scheme.rotation

    def rounded(
        self, x: torch.Tensor, seeds: torch.Tensor | None, summed_axis: int = 1
    ) -> torch.Tensor:
        """Returns `x` quantized for a product that sums along `summed_axis`."""
        if self.scheme is None or isinstance(x, QuantizedTensor):
            return x
        is_transposed = summed_axis == 0 and not self.serves_both_axes
        seed, random_bits = None, RANDOM_BITS
        if self.rounding == "stochastic":
            assert seeds is not None
            seed, random_bits = seeds[self.first_seed + is_transposed], self.random_bits
        x = x.transpose(0, 1) if is_transposed else x
        cast: Callable[..., torch.Tensor] = quantize_reporting
        if self.simulate:
            # The kernels decode to float32, so the simulation does too.
            wide = torch.promote_types(x.dtype, torch.float32)
            cast = functools.partial(fake_quantize, out_dtype=wide)
        y = cast(
            x,
            self.scheme,
            rounding=self.rounding,
            overflow=self.overflow,
            seed=seed,
            random_bits=random_bits,
        )
        return y.transpose(0, 1) if is_transposed else y


class Precision(NamedTuple):
    activations: Role
    weights: Role
    gradients: Role
    accumulator: str | None
    fast_accum: bool


def checked_options(layer: str, **given: object) -> Options:
    """Checks a layer's keywords, and returns them with the schemes and the accumulator as text.

    It accepts its own result too. `gradient_overflow` and `random_bits` may be left out. In the
    result, `random_bits` is None where it has its default.
    """
    options: Options = {}
    for role in ROLES:
        options[role] = text = _completed_text(given[role], role, f"{layer}: {role}")
        name = f"{role[:-1]}_rounding"
        options[name] = rounding_text(given[name], f"{layer}: {name}")
        if layer != "Linear" and text:
            _for_images(parse(text), f"{layer}: {role}")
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
def precision_of(text: str, is_convolution: bool) -> Precision:
    """Returns the precision that `text`, the JSON of `checked_options`, describes."""
    options, roles = json.loads(text), []
    for index, role in enumerate(ROLES):
        scheme = options[role] and parse(options[role])
        if scheme and is_convolution:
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
    """Maps a scheme to a convolution: a row is a sample or a filter, and blocks follow channels."""
    if scheme._has_tiles:
        raise ValueError(f"{name} is {scheme}, but tiles are for matrices: use rows or runs")
    if scheme.block == "row" and scheme.along in (-1, 1):
        return with_finest_block(scheme, "axis0", 1)
    return with_finest_block(scheme, scheme.block, 1) if scheme.along == -1 else scheme
