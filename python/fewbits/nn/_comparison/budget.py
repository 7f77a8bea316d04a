"""Picks one option for each layer, for the least loss within a total size."""

import math
from collections.abc import Sequence


def choose(
    sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]], most: float
) -> list[int]:
    """Returns the index of each layer's option, for a total size of at most `most`.

    It starts from the smallest options, and keeps taking the step that saves the most loss for
    each byte and still fits. `sizes` and `losses` are indexed by layer and then by option.
    """
    losses = [[loss if math.isfinite(loss) else 1e300 for loss in row] for row in losses]
    rows = list(zip(sizes, losses, strict=True))
    chosen = [min(range(len(size)), key=lambda at: (size[at], loss[at])) for size, loss in rows]
    room = most - sum(size[at] for size, at in zip(sizes, chosen, strict=True))
    steps = [
        ((loss[old] - loss[new]) / (size[new] - size[old]), layer, old, new)
        for layer, (size, loss) in enumerate(rows)
        for old in range(len(size))
        for new in range(len(size))
        if size[new] > size[old] and loss[new] < loss[old]
    ]
    steps.sort(key=lambda step: -step[0])
    # A step can open the way to one that came before it in the order.
    for _ in range(max(map(len, sizes))):
        for _, layer, old, new in steps:
            cost = sizes[layer][new] - sizes[layer][old]
            if chosen[layer] == old and cost <= room:
                chosen[layer], room = new, room - cost
    # Steps can leave room unused that one option for every layer would fill.
    uniform = [
        [option] * len(rows)
        for option in range(len(sizes[0]))
        if sum(size[option] for size in sizes) <= most
    ]
    return min(
        [chosen, *uniform], key=lambda plan: sum(r[at] for r, at in zip(losses, plan, strict=True))
    )
