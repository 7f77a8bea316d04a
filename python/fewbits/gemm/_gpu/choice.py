"""Picks the fastest family that can do a problem, and the cheapest of its configurations."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ... import _native
from .._problem import Problem
from .accumulate import Accumulate
from .decoding import DecodingWarpMma, DecodingWgmma
from .direct import Direct
from .family import Chip, Config, Family, Tile, Wishes, ceil_div
from .general import General
from .warp_mma import WarpMma
from .wgmma import Wgmma
from .widened import Widened

FAMILIES: tuple[type[Family], ...] = (
    Direct,
    Wgmma,
    WarpMma,
    Widened,
    DecodingWgmma,
    DecodingWarpMma,
    General,
)
# A common card of each architecture, for plans that are inspected without one.
CHIPS = {
    80: Chip(80, 108, 166912),
    86: Chip(86, 82, 101376),
    89: Chip(89, 128, 101376),
    90: Chip(90, 132, 232448),
    100: Chip(100, 148, 232448),
    120: Chip(120, 170, 101376),
}
_SPLITS = (1, 2, 3, 4, 8, 16, 32, 64)


class Refusal(ValueError):
    """A plan cannot do what it was asked to."""


class Choice(NamedTuple):
    family: Family
    configs: list[Config]  # the cheapest first
    passed_over: list[str]  # why no faster family


def chip_of(cuda_index: int | None, arch: int | None) -> Chip:
    """A plan's `arch` holds a card to the instructions of an older one."""
    if cuda_index is None:
        return CHIPS[arch or 90]
    gpu = _native.runtime.gpu(cuda_index)
    if arch and arch > gpu.capability:
        raise Refusal(f"the plan is for sm_{arch}, but cuda:{cuda_index} is sm_{gpu.capability}")
    # Later chips have all of sm_89, but not Hopper's own instructions.
    capability = 89 if arch == 90 and gpu.capability != 90 else arch or gpu.capability
    return Chip(capability, gpu.multiprocessors, gpu.shared_bytes)


def choose(problem: Problem, chip: Chip, wishes: Wishes) -> Choice:
    passed_over: list[str] = []
    first_fault = None
    for kind in (Accumulate,) if problem.accumulator else FAMILIES:
        if wishes.op_class is not None and wishes.op_class not in kind.op_classes:
            continue
        family = kind(problem, chip, wishes)
        if not family.applies():
            continue
        if refusal := family.refusal():
            passed_over.append(refusal)
            continue
        judged = list(_judge(family, wishes))
        configs = sorted(
            {c for c, fault in judged if not fault}, key=lambda c: (family.microseconds(c), c)
        )
        if configs:
            return Choice(family, configs, list(dict.fromkeys(passed_over)))
        passed_over.append(_explain_refusal(family, judged))
        first_fault = first_fault or passed_over[-1]
        if not family.gives_way:
            break
    if first_fault:
        raise Refusal(first_fault)
    reasons = "; ".join(list(dict.fromkeys(passed_over))[-2:])
    raise Refusal(f"{reasons}; op_class=OpClass.Simt works, and so does leaving it out")


def _explain_refusal(family: Family, judged: list[tuple[Config, str | None]]) -> str:
    config, fault = judged[0]
    free = Wishes(batch_invariant=family.wishes.batch_invariant)
    working = [each for each, fault in _judge(family, free) if not fault]
    text = f"the {family.name} kernel cannot take {_keywords(config, family.wishes)}: {fault}"
    if not working:
        return f"{text}; cut the product into smaller ones"
    return f"{text}; {_keywords(min(working, key=family.microseconds), family.wishes)} works"


def _keywords(config: Config, wishes: Wishes) -> str:
    shown: dict[str, object] = {"tile": f"GemmCoord{config.tile}"}
    for name in ("stages", "cluster", "split_k"):
        if getattr(wishes, name) is not None:
            shown[name] = getattr(config, name) or wishes.stages
    if wishes.parallel is not None:
        shown["mode"] = "Mode.GemmSplitKParallel" if config.parallel else "Mode.Gemm"
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def _judge(family: Family, wishes: Wishes) -> Iterator[tuple[Config, str | None]]:
    """Every configuration that the wishes leave open, each with its fault if it has one."""
    tiles = [wishes.tile] if wishes.tile else family.tiles()
    clusters = [wishes.cluster] if wishes.cluster else family.clusters
    for tile, cluster, residents in itertools.product(tiles, clusters, family.residents):
        for split_k, parallel in _splits(family, wishes, tile, cluster):
            swizzle = wishes.swizzle or "IdentitySwizzle8"
            config = Config(
                tile, wishes.stages or 0, cluster, swizzle, split_k, parallel, residents
            )
            fault = family.objection(config)
            if not fault:
                config = config._replace(stages=wishes.stages or family.default_stages(config))
                fault = family.objection(config) or _common_objection(family, config)
            yield config, fault


def _splits(
    family: Family, wishes: Wishes, tile: Tile, cluster: tuple[int, int]
) -> Iterator[tuple[int, bool]]:
    steps, fewest = ceil_div(family.problem.k, tile[2]), family.fewest_slices(tile)
    if wishes.split_k:
        counts = [wishes.split_k]
    elif cluster != (1, 1) or (wishes.batch_invariant and "int" not in family.partial_type):
        # The order of a float sum is all that can make a row's bits depend on M.
        counts = [1]
    else:
        room = 2 * family.chip.multiprocessors // family.likely_tile_count(*tile[:2])
        # Besides those, as many as give each multiprocessor one block, or two.
        counts = sorted({*_SPLITS, *(each for each in (room // 2, room) if each > 4)})
        counts = [count for count in counts if count == 1 or count <= min(room, steps // 4)]
    for count in counts:
        # Only slices with work run.
        slices = ceil_div(steps, ceil_div(steps, max(count, fewest))) if steps else 1
        needs_workspace = fewest > 1 or slices > family.most_slices_in_cluster or cluster != (1, 1)
        yield slices, slices > 1 and (needs_workspace or bool(wishes.parallel))
        # Large clusters leave multiprocessors idle.
        if slices > 2 and not needs_workspace and wishes.parallel is None and not wishes.split_k:
            yield slices, True


def _common_objection(family: Family, config: Config) -> str | None:
    if config.cluster != (1, 1) and len(family.clusters) == 1:
        return "it has no clusters"
    if (needed := family.shared_bytes(config)) > family.chip.shared_bytes:
        return (
            f"{config.stages} stages need {needed} bytes of shared memory, and the chip has "
            f"{family.chip.shared_bytes}"
        )
    if family.tile_count(*config.tile[:2]) * config.split_k >= 2**30:
        return "there would be more than 2^30 tiles"
    return None
