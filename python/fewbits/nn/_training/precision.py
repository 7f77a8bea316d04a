"""Says how a training layer's schemes apply to the operands of its three products."""

import functools
import json
import math
from typing import NamedTuple

from ..._formats import Block, Scheme, changed, scheme as parse, with_blocks, with_finest_block
from ..._formats.elements import MAX_LISTED_BITS
from ..._quant import PROPAGATE, RANDOM_BITS
from ..._tensor.gradient_casts import gradient_overflow

ROLES = ("activations", "weights", "gradients")
ACTIVATIONS, WEIGHTS, GRADIENTS = range(len(ROLES))
# Each role has a seed for its sums along axis 1, and one for those along axis 0.
SEEDS = 2 * len(ROLES)
# These are the kinds of product: of a linear layer, of a convolution, and of stacked experts.
MATRICES, IMAGES, GROUPS = "matrices", "images", "groups"
# In the text of a layer's settings, this stands for a user's own quantizer.
FUNCTION = "a function"
ROTATION = "weight_gradient_rotation"


class Role(NamedTuple):
    """How the activations, the weights or the gradients are rounded."""

    scheme: Scheme | None  # This serves a sum along axis 1.
    # This is applied to the transpose, for a sum along axis 0. If it is None, one form serves both.
    of_transpose: Scheme | None
    rounding: str | None
    overflow: str
    random_bits: int

    @property
    def holds_zero(self) -> bool:
        """Says whether rows of zeros stay zeros."""
        element = self.scheme.element if self.scheme else None
        return element is None or element.bits > MAX_LISTED_BITS or 0 in element.values


class Precision(NamedTuple):
    roles: tuple[Role, ...]
    accumulator: str | None
    fast_accum: bool
    simulate: bool

    @property
    def alignment(self) -> int:
        """Returns the least count of rows that holds whole blocks and whole rotated runs."""
        lengths: list[Block] = []
        for role in self.roles[ACTIVATIONS], self.roles[GRADIENTS]:
            if (scheme := role.of_transpose or role.scheme) is not None:
                lengths.append(scheme.rotation or 1)
                for block in _blocks(scheme):
                    lengths += block if isinstance(block, tuple) else [block]
        return math.lcm(*(each for each in lengths if isinstance(each, int)))

    @property
    def rotations_cancel(self) -> bool:
        """Says whether schemes rotate both operands of the weight's gradient alike, if at all."""
        roles = self.roles[ACTIVATIONS], self.roles[GRADIENTS]
        a, b = (role.of_transpose or role.scheme for role in roles)
        if a is None or b is None:
            return False
        return (a.rotation, a.rotation_seed, a.along) == (b.rotation, b.rotation_seed, b.along)


@functools.lru_cache(maxsize=256)
def precision_of(text: str, kind: str) -> Precision:
    """Returns the precision that the text of a layer's `Settings` describes."""
    options, roles = json.loads(text), []
    for role in ROLES:
        scheme = turned = None if options[role] in (None, FUNCTION) else parse(options[role])
        overflow = PROPAGATE
        if scheme is not None:
            if role != "weights" and options[ROTATION]:
                turned = changed(scheme, rotation=options[ROTATION])
            assert turned is not None
            turned = None if _is_symmetric(turned) else _mapped(turned, kind, role)
            scheme = _mapped(scheme, kind, role)
            if role == "gradients":
                overflow = gradient_overflow(scheme, options["gradient_overflow"])
        rounding, bits = options[f"{role[:-1]}_rounding"], options["random_bits"] or RANDOM_BITS
        roles.append(Role(scheme, turned, rounding, overflow, bits))
    return Precision(
        tuple(roles), options["accumulator"], options["fast_accum"], options["simulate"]
    )


def _blocks(scheme: Scheme) -> list[Block]:
    return [level.block for level in (*scheme.levels, *scheme.bias_levels)]


def _is_symmetric(scheme: Scheme) -> bool:
    """Says whether a matrix and its transpose have the same blocks."""
    are_square = [x == "tensor" or (isinstance(x, tuple) and x[0] == x[1]) for x in _blocks(scheme)]
    return all(are_square) and not scheme.rotation


def _mapped(scheme: Scheme, kind: str, role: str) -> Scheme:
    if kind == IMAGES:
        return for_images(scheme, role)
    return _for_stacks(scheme) if (kind, role) == (GROUPS, "weights") else scheme


def for_images(scheme: Scheme, name: str) -> Scheme:
    """Maps a scheme to a convolution: a row is a sample or a filter, and blocks follow channels."""
    if scheme._has_tiles:
        raise ValueError(f"{name} is {scheme}, but tiles are for matrices: use rows or runs")
    if scheme.block == "row" and scheme.along in (-1, 1):
        return with_finest_block(scheme, "axis0", 1)
    return with_finest_block(scheme, scheme.block, 1) if scheme.along == -1 else scheme


def _for_stacks(scheme: Scheme) -> Scheme:
    """Maps a scheme to a stack of matrices, each of which has its own scales."""

    def stacked(block: Block) -> Block:
        if block == "tensor":
            return "axis0"
        return "row" if isinstance(block, str) else block

    channels = scheme._channel_axis
    follows_inputs = scheme.along % 2 == 1 if channels is None else channels % 2 == 0
    return with_blocks(scheme, stacked, -1 if follows_inputs else 1)
