"""Picks the fastest family that can do a problem, and the cheapest of its configurations."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ..._native import OpClass, gemm, runtime
from ..._ops import Constraints, Problem, Refusal, keywords_text
from ..._quant import ceil_div
from .constants import INT32, INT64
from .family import Chip, Config, Family, Finish, Rung, Tile, Unsupported, working_slices
from .gemv import Gemv
from .scalar import Accumulate, Direct, General, TensorCoreSums
from .tensor_cores import mma_sync, wgmma, wgmma_math
from .tensor_cores.decoding import DecodedOperands
from .tensor_cores.decoding_gemv import DecodingGemv
from .tensor_cores.plain import read_plain
from .tensor_cores.widened import read_widened, read_widened_if_large


class Candidate(NamedTuple):
    name: str
    op_classes: tuple[OpClass, ...]
    build: Callable[[str, Problem, Chip, Constraints], Family]
    # If this is True, the choices of a plan that it cannot take go on to the next family.
    gives_way: bool = False
    # A special family takes so few problems that explain() need not say why it was passed over.
    is_special: bool = False


_SIMT = (OpClass.Simt,)
_WGMMA = (OpClass.TensorOp,)
_MMA_SYNC = (OpClass.TensorOp, OpClass.WmmaTensorOp)

# The fastest come first. A tensor-core family is a main loop, with a way to read the operands and
# the math that multiplies what was read.
FAMILIES = (
    Candidate("direct", _SIMT, Direct, is_special=True),
    Candidate("wgmma", _WGMMA, partial(wgmma.Wgmma, read_plain, wgmma_math.PlainMath)),
    Candidate("mma.sync", _MMA_SYNC, partial(mma_sync.MmaSync, read_plain, mma_sync.PlainMath)),
    Candidate("decoding gemv", (), DecodingGemv, gives_way=True, is_special=True),
    Candidate(
        "widening wgmma",
        _WGMMA,
        partial(wgmma.Wgmma, read_widened_if_large, wgmma_math.PlainMath),
        gives_way=True,
        is_special=True,
    ),
    Candidate(
        "decoding wgmma",
        _WGMMA,
        partial(wgmma.Wgmma, DecodedOperands, wgmma_math.DecodingMath),
        gives_way=True,
    ),
    Candidate(
        "widening mma.sync",
        _MMA_SYNC,
        partial(mma_sync.MmaSync, read_widened_if_large, mma_sync.PlainMath),
        gives_way=True,
        is_special=True,
    ),
    Candidate(
        "decoding mma.sync",
        _MMA_SYNC,
        partial(mma_sync.MmaSync, DecodedOperands, mma_sync.DecodingMath),
        gives_way=True,
    ),
    Candidate("gemv", (), Gemv, gives_way=True, is_special=True),
    Candidate(
        "widening wgmma",
        _WGMMA,
        partial(wgmma.Wgmma, read_widened, wgmma_math.PlainMath),
        gives_way=True,
    ),
    Candidate(
        "widening mma.sync",
        _MMA_SYNC,
        partial(mma_sync.MmaSync, read_widened, mma_sync.PlainMath),
        gives_way=True,
    ),
    Candidate("general", _SIMT, General),
)
_ACCUMULATOR = Candidate("accumulator", _SIMT, Accumulate)
_TENSOR_CORE_SUMS = Candidate("simulated tensor-core", _SIMT, TensorCoreSums)

# A plan that is inspected without a GPU is made for a common card of its architecture.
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
# These keywords of a plan fix a Config. A refusal offers to change them in this order.
_CONFIG_FIELDS = ("stream_k", "stages", "cluster", "split_k", "tile")

_Keyword = int | tuple[int, int] | gemm.GemmCoord | OpClass | None


class Choice(NamedTuple):
    family: Family
    configs: list[Config]  # These all work, and the cheapest comes first.
    passed_over: list[str]  # These say why each faster family was not taken.


def chip_of(cuda_index: int | None, arch: int | None) -> Chip:
    """Returns the chip to plan for. `arch` holds a card to the instructions of an older one."""
    if cuda_index is None:
        return CHIPS[arch or 90]
    gpu = runtime.current_gpu(cuda_index)
    if arch and arch > gpu.capability:
        raise Refusal(
            f"the plan is for sm_{arch}, but cuda:{cuda_index} is sm_{gpu.capability}", arch=None
        )
    # Later chips have all of sm_89, but not Hopper's own instructions.
    capability = 89 if arch == 90 and gpu.capability != 90 else arch or gpu.capability
    return Chip(capability, gpu.multiprocessors, gpu.shared_bytes, gpu.largest_cluster)


def choose(problem: Problem, chip: Chip, constraints: Constraints) -> Choice:
    """Returns the fastest family that takes the problem under the constraints.

    Raises:
        Refusal: if none does. It names the fewest keywords to change, with values that work.
    """
    found = _search(problem, chip, constraints)
    if problem.siblings or problem.derives_scales:
        # Fusing must not cost the product its family, unless that saves only a launch's time.
        alone = _search(_unfused(problem), chip, constraints)
        if not isinstance(found, Choice):
            raise Refusal(found.rpartition("; ")[2])
        if isinstance(alone, Choice) and alone.family.name not in (
            found.family.name,
            "decoding gemv",
        ):
            raise Refusal(f"the {alone.family.name} kernel cannot take them together")
    if isinstance(found, Choice):
        return found
    changes = _fewest_changes(problem, chip, constraints)
    raise Refusal(found if changes else f"{found}; cut the product into smaller ones", **changes)


def _unfused(problem: Problem) -> Problem:
    d = problem.d._replace(derived=None)
    return problem._replace(d=d, expression=None, inputs=(), more_results=(), siblings=())


def _search(problem: Problem, chip: Chip, constraints: Constraints) -> Choice | str:
    """Returns the choice, or why there is none."""
    passed_over: list[str] = []
    first_fault = None
    for candidate in _candidates(problem):
        if constraints.op_class is not None and constraints.op_class not in candidate.op_classes:
            continue
        try:
            family = candidate.build(candidate.name, problem, chip, constraints)
        except Unsupported as reason:
            if not candidate.is_special:
                passed_over.append(str(reason))
            continue
        is_free = _given(constraints, _CONFIG_FIELDS).keys() <= {"stream_k"}
        rungs = family.ladder() if is_free else ()
        configs = _ranked(family, _judge(family, constraints, rungs)) if rungs else []
        if not configs:
            configs = _ranked(family, judged := list(_judge(family, constraints)))
        if configs:
            return Choice(family, configs, list(dict.fromkeys(passed_over)))
        passed_over.append(_explain_refusal(family, judged))
        first_fault = first_fault or passed_over[-1]
        # With free choices, the search always reaches the general kernel.
        if not candidate.gives_way and _given(constraints, _CONFIG_FIELDS):
            break
    return first_fault or "; ".join(list(dict.fromkeys(passed_over))[-2:])


def rivals(family: Family) -> list[Config]:
    """Returns all of a family's configurations that are worth timing, on the ladder or off it."""
    return _ranked(family, _judge(family, family.constraints))


def fault_of(family: Family, config: Config) -> str | None:
    return family.objection(config) or _common_objection(family, config)


def _ranked(family: Family, judged: Iterable[tuple[Config, str | None]]) -> list[Config]:
    configs = {config for config, fault in judged if not fault}
    return sorted(configs, key=lambda config: (family.microseconds(config), config))


def _candidates(problem: Problem) -> Sequence[Candidate]:
    if problem.accumulator:
        return (_TENSOR_CORE_SUMS if problem.accumulator.tensor_core else _ACCUMULATOR,)
    return FAMILIES


def _explain_refusal(family: Family, judged: list[tuple[Config, str | None]]) -> str:
    """Says why the family cannot take the keywords that were given.

    A tile that the family would have turned down anyway says nothing about those keywords, so the
    fault comes from another tile where there is one.
    """
    free = Constraints(batch_invariant=family.constraints.batch_invariant)
    sound = {config.tile for config, fault in _judge(family, free) if not fault}
    _, fault = next((each for each in judged if each[0].tile in sound), judged[0])
    asked = _as_keywords(_given(family.constraints, _CONFIG_FIELDS))
    return f"the {family.name} kernel cannot take {keywords_text(asked) or 'this product'}: {fault}"


def _fewest_changes(problem: Problem, chip: Chip, constraints: Constraints) -> dict[str, _Keyword]:
    """Returns new values for as few of the given keywords as it takes to find a kernel."""
    given = _given(constraints, (*_CONFIG_FIELDS, "op_class"))
    subsets = (itertools.combinations(given, count + 1) for count in range(len(given)))
    for names in itertools.chain.from_iterable(subsets):
        left_out = {name: getattr(Constraints(), name) for name in names}
        choice = _search(problem, chip, constraints._replace(**left_out))
        if isinstance(choice, Choice):
            taken = next(each for each in _candidates(problem) if each.name == choice.family.name)
            chosen = {"op_class": next(iter(taken.op_classes), None), **choice.configs[0]._asdict()}
            named = {name: chosen.get(name, False) for name in names}
            # Some families run only where these choices are left to them.
            is_accepted = isinstance(_search(problem, chip, constraints._replace(**named)), Choice)
            return _as_keywords(named if is_accepted else left_out)
    return {}


def _given(constraints: Constraints, names: Sequence[str]) -> dict[str, _Keyword]:
    found = {name: getattr(constraints, name) for name in names}
    return {
        name: value for name, value in found.items() if value is not None and value is not False
    }


def _as_keywords(fields: Mapping[str, _Keyword]) -> dict[str, _Keyword]:
    # A plan's keywords are the fields of its constraints, except that a tile is a GemmCoord.
    return {
        name: gemm.GemmCoord(value) if name == "tile" and isinstance(value, tuple) else value
        for name, value in fields.items()
    }


def _judge(
    family: Family, constraints: Constraints, rungs: Sequence[Rung] = ()
) -> Iterator[tuple[Config, str | None]]:
    """Yields the configurations of these rungs, or else all, each with its fault if it has one."""
    tiles = [constraints.tile] if constraints.tile else family.tiles()
    clusters = [constraints.cluster] if constraints.cluster else family.clusters
    swizzle = constraints.swizzle or "IdentitySwizzle8"
    kernels = rungs or itertools.product(tiles, clusters, family.occupancies)
    for (tile, cluster, blocks_per_sm), finish in itertools.product(kernels, family.finishes()):
        splits = list(_splits(family, constraints, tile, cluster))
        for split_k, parallel in splits:
            # A workspace takes other kernels than the rung's own.
            if rungs and parallel and not splits[0][1]:
                continue
            if parallel and finish != Finish.IN_FRAGMENTS:
                continue
            config = Config(
                tile,
                constraints.stages or 0,
                cluster,
                swizzle,
                split_k,
                parallel,
                blocks_per_sm,
                finish,
            )
            config, fault = _completed(family, config)
            if fault and config.cluster_slices > 1 and constraints.split_k and not finish:
                # Slices that were asked for can always meet in a workspace.
                config, fault = _completed(family, config._replace(parallel=True))
            if not constraints.stream_k or fault:
                yield config, fault
            if not fault and (split_k == 1 or constraints.stream_k):
                yield from _streamed(family, constraints, config)


def _completed(family: Family, config: Config) -> tuple[Config, str | None]:
    """Returns the configuration with its stages, and its fault if it has one."""
    if fault := family.objection(config):
        return config, fault
    config = config._replace(stages=config.stages or family.default_stages(config))
    return config, fault_of(family, config)


def _streamed(
    family: Family, constraints: Constraints, config: Config
) -> Iterator[tuple[Config, str | None]]:
    """Yields the ways to run a sound configuration under stream-K."""
    is_free = not (constraints.split_k or constraints.parallel or _keeps_order(family))
    # Under stream-K, each tile of a deep product would read its operands from memory again.
    is_free = is_free and not family.is_deep
    if not (is_free if constraints.stream_k is None else constraints.stream_k):
        return
    if not (objection := family.stream_objection(config)):
        yield from ((config._replace(streams=x), None) for x in family.stream_counts(config))
    elif constraints.stream_k:
        yield config, objection


def _splits(
    family: Family, constraints: Constraints, tile: Tile, cluster: tuple[int, int]
) -> Iterator[tuple[int, bool]]:
    """Yields the counts of slices to try, each with whether they meet in a workspace."""
    steps, fewest = ceil_div(family.depth, tile[2]), family.fewest_slices(tile)
    if constraints.split_k:
        counts = [constraints.split_k]
    elif constraints.stream_k or cluster != (1, 1) or _keeps_order(family):
        counts = [1]
    else:
        room = (
            family.blocks_to_fill
            * family.chip.multiprocessors
            // family.likely_tile_count(*tile[:2])
        )
        # The counts that give each SM one block, or two, are worth trying too.
        counts = sorted({*_SPLITS, *(each for each in (room // 2, room) if each > 4)})
        counts = [count for count in counts if count == 1 or count <= min(room, steps // 4)]
    for count in counts:
        slices = working_slices(steps, max(count, fewest))
        most_in_cluster = min(family.most_slices_in_cluster, family.chip.largest_cluster)
        # A cluster that shares a tile has room for one product only.
        most_in_cluster = 1 if family.in_turn > 1 else most_in_cluster
        needs_workspace = fewest > 1 or slices > most_in_cluster or cluster != (1, 1)
        needs_workspace |= family.carries
        yield (
            slices,
            family.carries or (slices > 1 and (needs_workspace or bool(constraints.parallel))),
        )
        # Large clusters leave SMs idle.
        if (
            slices > 2
            and not needs_workspace
            and constraints.parallel is None
            and not constraints.split_k
        ):
            yield slices, True


def _keeps_order(family: Family) -> bool:
    """The order of a float sum is all that can make a row's bits depend on M."""
    return family.constraints.batch_invariant and family.partial_type not in (INT32, INT64)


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
