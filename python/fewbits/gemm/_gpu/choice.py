"""Picks the fastest family that can do a problem, and the cheapest of its configurations."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ... import _native
from ..._ops.problem import Problem
from ..._ops.refusal import Refusal, keywords_text
from .accumulate import Accumulate
from .decoding import DecodingWarpMma, DecodingWgmma
from .direct import Direct
from .family import Chip, Config, Constraints, Family, Tile, ceil_div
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
    87: Chip(87, 16, 166912),
    89: Chip(89, 128, 101376),
    90: Chip(90, 132, 232448),
    100: Chip(100, 148, 232448),
    103: Chip(103, 148, 232448),
    110: Chip(110, 20, 232448),
    120: Chip(120, 170, 101376),
    121: Chip(121, 48, 101376),
}
_SPLITS = (1, 2, 3, 4, 8, 16, 32, 64)
# The keywords of a plan that fix a Config, in the order in which a refusal offers to change them.
_CONFIG_FIELDS = ("stages", "cluster", "split_k", "tile")


class Choice(NamedTuple):
    family: Family
    configs: list[Config]  # the cheapest first
    passed_over: list[str]  # why no faster family


def chip_of(cuda_index: int | None, arch: int | None) -> Chip:
    """A plan's `arch` holds a card to the instructions of an older one."""
    if cuda_index is None:
        return CHIPS[arch or 90]
    gpu = _native.runtime.current_gpu(cuda_index)
    if arch and arch > gpu.capability:
        cause = f"the plan is for sm_{arch}, but cuda:{cuda_index} is sm_{gpu.capability}"
        raise Refusal(cause, arch=None)
    # Later chips have all of sm_89, but not Hopper's own instructions.
    capability = 89 if arch == 90 and gpu.capability != 90 else arch or gpu.capability
    return Chip(capability, gpu.multiprocessors, gpu.shared_bytes, gpu.largest_cluster)


def choose(problem: Problem, chip: Chip, constraints: Constraints) -> Choice:
    found = _search(problem, chip, constraints)
    if isinstance(found, Choice):
        return found
    changes = _fewest_changes(problem, chip, constraints)
    raise Refusal(found if changes else f"{found}; cut the product into smaller ones", **changes)


def _search(problem: Problem, chip: Chip, constraints: Constraints) -> Choice | str:
    """Returns the choice, or why there is none."""
    passed_over: list[str] = []
    first_fault = None
    for kind in (Accumulate,) if problem.accumulator else FAMILIES:
        if constraints.op_class is not None and constraints.op_class not in kind.op_classes:
            continue
        family = kind(problem, chip, constraints)
        if not family.applies():
            continue
        if refusal := family.refusal():
            passed_over.append(refusal)
            continue
        judged = list(_judge(family, constraints))
        configs = sorted(
            {c for c, fault in judged if not fault}, key=lambda c: (family.microseconds(c), c)
        )
        if configs:
            return Choice(family, configs, list(dict.fromkeys(passed_over)))
        passed_over.append(_explain_refusal(family, judged))
        first_fault = first_fault or passed_over[-1]
        if not family.gives_way:
            break
    return first_fault or "; ".join(list(dict.fromkeys(passed_over))[-2:])


def _explain_refusal(family: Family, judged: list[tuple[Config, str | None]]) -> str:
    """Names only the keywords that were given. A tile that the family would have turned down
    anyway says nothing about them, so the fault comes from another where there is one."""
    free = Constraints(batch_invariant=family.constraints.batch_invariant)
    sound = {config.tile for config, fault in _judge(family, free) if not fault}
    _, fault = next((each for each in judged if each[0].tile in sound), judged[0])
    given = {
        name: getattr(family.constraints, name)
        for name in _given(family.constraints, _CONFIG_FIELDS)
    }
    asked = keywords_text(_as_keywords(given)) or "this product"
    return f"the {family.name} kernel cannot take {asked}: {fault}"


def _fewest_changes(problem: Problem, chip: Chip, constraints: Constraints) -> dict[str, Any]:
    """Returns new values for as few of the given keywords as it takes to find a kernel."""
    given = _given(constraints, (*_CONFIG_FIELDS, "op_class"))
    subsets = (itertools.combinations(given, count + 1) for count in range(len(given)))
    for names in itertools.chain.from_iterable(subsets):
        left_out: dict[str, Any] = dict.fromkeys(names)
        choice = _search(problem, chip, constraints._replace(**left_out))
        if isinstance(choice, Choice):
            chosen = choice.configs[0]._asdict() | {"op_class": choice.family.op_classes[0]}
            named: dict[str, Any] = {name: chosen[name] for name in names}
            # Some families run only where these choices are left to them.
            is_accepted = isinstance(_search(problem, chip, constraints._replace(**named)), Choice)
            return _as_keywords(named) if is_accepted else left_out
    return {}


def _given(constraints: Constraints, names: Sequence[str]) -> list[str]:
    return [name for name in names if getattr(constraints, name) is not None]


def _as_keywords(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"tile": _native.gemm.GemmCoord(fields["tile"])} if "tile" in fields else fields


def _judge(family: Family, constraints: Constraints) -> Iterator[tuple[Config, str | None]]:
    """Every configuration that the constraints leave open, each with its fault if it has one."""
    tiles = [constraints.tile] if constraints.tile else family.tiles()
    clusters = [constraints.cluster] if constraints.cluster else family.clusters
    for tile, cluster, residents in itertools.product(tiles, clusters, family.residents):
        for split_k, parallel in _splits(family, constraints, tile, cluster):
            swizzle = constraints.swizzle or "IdentitySwizzle8"
            config = Config(
                tile, constraints.stages or 0, cluster, swizzle, split_k, parallel, residents
            )
            fault = family.objection(config)
            if not fault:
                config = config._replace(stages=constraints.stages or family.default_stages(config))
                fault = family.objection(config) or _common_objection(family, config)
            yield config, fault


def _splits(
    family: Family, constraints: Constraints, tile: Tile, cluster: tuple[int, int]
) -> Iterator[tuple[int, bool]]:
    steps, fewest = ceil_div(family.problem.k, tile[2]), family.fewest_slices(tile)
    if constraints.split_k:
        counts = [constraints.split_k]
    elif cluster != (1, 1) or (constraints.batch_invariant and "int" not in family.partial_type):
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
        most_in_cluster = min(family.most_slices_in_cluster, family.chip.largest_cluster)
        needs_workspace = fewest > 1 or slices > most_in_cluster or cluster != (1, 1)
        yield slices, slices > 1 and (needs_workspace or bool(constraints.parallel))
        # Large clusters leave multiprocessors idle.
        if (
            slices > 2
            and not needs_workspace
            and constraints.parallel is None
            and not constraints.split_k
        ):
            yield slices, True


def _common_objection(family: Family, config: Config) -> str | None:
    if config.cluster != (1, 1) and len(family.clusters) == 1:
        return "it has no clusters"
    if config.cluster[0] * config.cluster[1] > family.chip.largest_cluster:
        return f"a cluster in this green context has {family.chip.largest_cluster} blocks at most"
    if (needed := family.shared_bytes(config)) > family.chip.shared_bytes:
        return (
            f"{config.stages} stages need {needed} bytes of shared memory, and the chip has "
            f"{family.chip.shared_bytes}"
        )
    if family.tile_count(*config.tile[:2]) * config.split_k >= 2**30:
        return "there would be more than 2^30 tiles"
    return None
