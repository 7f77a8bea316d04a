"""Rotates a tensor on an adapter, with a pass for each stage of the Hadamard transform."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from .._formats import F32, Scheme
from .._quant import Packing, permuted, recipe_of
from .._quant.rotation import negated
from ._commands import Commands, Parameters, Window
from ._memory import Memory
from ._passes import Floats
from ._shaders import Variant


def scratch_like(x: Floats) -> Floats:
    """Returns room for as many float32 values."""
    return Floats(Memory(x.memory.device, x.memory.nbytes // x.dtype.itemsize * 4), torch.float32)


def rotate_as_packed(packing: Packing, is_inverse: bool, x: Floats, out: Floats) -> Floats:
    """Rotates a tensor that lies in the packing's order."""
    axis = 0 if packing.rotated_axis is None else packing.order.index(packing.rotated_axis)
    shape = permuted(packing.shape, packing.order) or (1,)
    return rotate(packing.scheme, is_inverse, shape, axis, x, out)


def rotate(
    scheme: Scheme, is_inverse: bool, shape: Sequence[int], axis: int, x: Floats, out: Floats
) -> Floats:
    """Rotates a row-major tensor that has elements. `out` is returned, and must not be `x`."""
    length = scheme.rotation
    assert length is not None
    device, count = x.memory.device, math.prod(shape)
    sizes = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    bits = np.packbits(negated(length, scheme.rotation_seed), bitorder="little")
    signs, commands = Memory.holding(device, torch.from_numpy(bits)), Commands(device)

    def run(distance: int, source: Floats, target: Floats) -> None:
        def windows(first: int, end: int) -> dict[str, Window]:
            gap = distance * sizes[2]
            return {
                "input": source.window(max(first - gap, 0), min(end + gap, count)),
                "output": target.window(first, end),
                "signs": Window(signs, 0, signs.nbytes),
            }

        variant = Variant(recipe_of(Scheme(F32)), source.dtype, target.dtype)
        fields: Parameters = {"sizes": sizes, "rotation": length, "distance": distance}
        commands.run("butterfly" if distance else "weigh", variant, range(count), windows, fields)

    stages = [1 << stage for stage in range(min(length, sizes[1]).bit_length() - 1)]
    # A distance of zero stands for the pass that weighs.
    distances = [*stages, 0] if is_inverse else [0, *stages]
    spares = [scratch_like(x) for _ in stages[:2]]
    targets = [*(spares[turn % 2] for turn in range(len(stages))), out]
    for distance, source, target in zip(distances, [x, *targets], targets, strict=False):
        run(distance, source, target)
    commands.submit()
    return out
