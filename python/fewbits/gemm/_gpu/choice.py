"""Picks the fastest family that can do a problem, and the cheapest of its configurations."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..._native import OpClass, gemm, runtime
from ..._ops import Constraints, Problem, Refusal, keywords_text
from ..._quant import ceil_div
from .constants import INT32, INT64
from .family import Chip, Config, Family, Finish, Rung, Tile, Unsupported, working_slices
from .gemv import Gemv
from .scalar import Accumulate, Direct, General, TensorCoreSums
from .sizes import is_below
from .tensor_cores import mma_sync, wgmma, wgmma_math
from .tensor_cores.decoding import DecodedOperands
from .tensor_cores.decoding_gemv import DecodingGemv
from .tensor_cores.float64 import Float64Mma
from .tensor_cores.grouped_conv import GroupedConv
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
    Candidate("grouped mma.sync", _MMA_SYNC, GroupedConv, gives_way=True, is_special=True),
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
    Candidate("float64 mma.sync", _MMA_SYNC, Float64Mma, gives_way=True, is_special=True),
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
_CONFIG_FIELDS = (
    *("stream_blocks", "stream_k", "finish", "blocks_per_sm"),
    *("stages", "cluster", "split_k", "tile"),
)
# A refusal tries every way to change this many keywords, before it changes them all.
_MOST_CHANGES = 3
FAMILY_NAMES = tuple(
    dict.fromkeys(each.name for each in (*FAMILIES, _ACCUMULATOR, _TENSOR_CORE_SUMS))
)

_Keyword = int | str | tuple[int, int] | gemm.GemmCoord | OpClass | None


class Choice(NamedTuple):
    family: Family
    configs: list[Config]  # These all work, and the cheapest comes first.
    passed_over: list[str]  # These say why each faster family was not taken.


def constraints_for(family: Family, config: Config) -> Constraints:
    """Returns the family's constraints, with every choice fixed so as to give this kernel."""
    return family.constraints._replace(
        family=family.name,
        tile=config.tile,
        stages=config.stages,
        cluster=config.cluster,
        swizzle=config.swizzle,
        split_k=config.split_k,
        parallel_split_k=config.parallel or bool(family.constraints.parallel_split_k),
        stream_k=config.streams > 0,
        stream_blocks=config.streams * math.prod(config.cluster) or None,
        blocks_per_sm=config.blocks_per_sm,
        finish=config.finish.keyword,
    )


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
    found = search(problem, chip, constraints)
    if problem.siblings or problem.derives_scales:
        # Fusing must not cost the product its family, unless that saves only a launch's time.
        if not isinstance(found, Choice):
            raise Refusal(found.rpartition("; ")[2])
        if constraints.family and not found.configs[0].finish:
            # A kernel's own choices must fuse no more than the free plan that it came from.
            choose(problem, chip, _freed(constraints))
        alone = search(_unfused(problem), chip, constraints._replace(finish=None))
        if isinstance(alone, Choice) and alone.family.name not in (
            found.family.name,
            "decoding gemv",
        ):
            raise Refusal(f"the {alone.family.name} kernel cannot take them together")
    if isinstance(found, Choice):
        return found
    changes = _fewest_changes(problem, chip, constraints)
    raise Refusal(found if changes else f"{found}; cut the product into smaller ones", **changes)


def _share(chip: Chip, problem: Problem) -> Chip:
    """Returns the part of the chip that an entry of a list can count on."""
    return chip._replace(multiprocessors=max(chip.multiprocessors // (problem.list_length or 1), 1))


def _freed(constraints: Constraints) -> Constraints:
    kept = ("arch", "fast_accum", "batch_invariant")
    return Constraints(**{name: getattr(constraints, name) for name in kept})


def _unfused(problem: Problem) -> Problem:
    d = problem.d._replace(derived=None)
    return problem._replace(d=d, expression=None, inputs=(), more_results=(), siblings=())


def search(problem: Problem, chip: Chip, constraints: Constraints) -> Choice | str:
    """Returns the choice, or why there is none."""
    passed_over: list[str] = []
    first_fault = None
    if not (candidates := _candidates(problem, constraints)):
        asked = keywords_text(_given(constraints, ("family", "op_class")))
        return f"there is no kernel with {asked} for this product"
    for candidate in candidates:
        try:
            family = candidate.build(candidate.name, problem, _share(chip, problem), constraints)
        except Unsupported as reason:
            if not candidate.is_special or candidate is candidates[-1]:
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


def rivals(problem: Problem, chip: Chip, constraints: Constraints) -> list[Choice]:
    """Returns every family that takes the problem, with its configurations on the ladder or off."""
    found: dict[str, Choice] = {}
    for candidate in _candidates(problem, constraints):
        # Naming a family lifts the rules that only say where another one is quicker.
        named = constraints._replace(family=candidate.name)
        with contextlib.suppress(Unsupported):
            family = candidate.build(candidate.name, problem, _share(chip, problem), named)
            rungs = () if _given(named, ("tile", "cluster", "blocks_per_sm")) else family.ladder()
            judged = [*_judge(family, named), *(_judge(family, named, rungs) if rungs else ())]
            if configs := _ranked(family, judged):
                found.setdefault(family.name, Choice(family, configs, []))
    return list(found.values())


def fault_of(family: Family, config: Config) -> str | None:
    return family.objection(config) or _common_objection(family, config)


def _ranked(family: Family, judged: Iterable[tuple[Config, str | None]]) -> list[Config]:
    configs = {config for config, fault in judged if not fault}
    return sorted(configs, key=lambda config: (family.microseconds(config), config))


def _candidates(problem: Problem, constraints: Constraints) -> list[Candidate]:
    families: Sequence[Candidate] = FAMILIES
    if problem.list_length and not problem.suits_list:
        families = ()
    elif problem.accumulator:
        families = (_TENSOR_CORE_SUMS if problem.accumulator.tensor_core else _ACCUMULATOR,)
    return [
        each
        for each in families
        if constraints.family in (None, each.name)
        and constraints.op_class in (None, *each.op_classes)
    ]


def _explain_refusal(family: Family, judged: list[tuple[Config, str | None]]) -> str:
    """Says why the family cannot take the keywords that were given.

    A tile that the family would have turned down anyway says nothing about those keywords, so the
    fault comes from another tile where there is one.
    """
    free = _freed(family.constraints)
    sound = {config.tile for config, fault in _judge(family, free) if not fault}
    _, fault = next((each for each in judged if each[0].tile in sound), judged[0])
    asked = _as_keywords(_given(family.constraints, _CONFIG_FIELDS))
    return f"the {family.name} kernel cannot take {keywords_text(asked) or 'this product'}: {fault}"


def _fewest_changes(problem: Problem, chip: Chip, constraints: Constraints) -> dict[str, _Keyword]:
    """Returns new values for as few of the given keywords as it takes to find a kernel."""
    given = _given(constraints, (*_CONFIG_FIELDS, "family", "op_class"))
    if constraints.parallel_split_k is False:
        given["parallel_split_k"] = False
    # Each subset costs a search, and a kernel's own choices fix a dozen keywords.
    most = _MOST_CHANGES if len(given) < 6 else 1
    counts = dict.fromkeys([*range(1, min(most + 1, len(given))), len(given)])
    subsets = (itertools.combinations(given, count) for count in counts if count)
    for names in itertools.chain.from_iterable(subsets):
        left_out: dict[str, Any] = dict.fromkeys(names)
        choice = search(problem, chip, freed := constraints._replace(**left_out))
        if isinstance(choice, Choice):
            taken = next(x for x in _candidates(problem, freed) if x.name == choice.family.name)
            chosen = constraints_for(choice.family, choice.configs[0])
            chosen = chosen._replace(op_class=next(iter(taken.op_classes), None))
            named = {name: getattr(chosen, name) for name in names}
            # Some families run only where these choices are left to them.
            is_accepted = isinstance(search(problem, chip, constraints._replace(**named)), Choice)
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
    occupancies = [constraints.blocks_per_sm] if constraints.blocks_per_sm else family.occupancies
    finishes = [each for each in Finish if each.keyword == constraints.finish] or family.finishes()
    kernels = rungs or itertools.product(tiles, clusters, occupancies)
    for (tile, cluster, blocks_per_sm), finish in itertools.product(kernels, finishes):
        splits = list(_splits(family, constraints, tile, cluster))
        for split_k, parallel in splits:
            # A workspace takes other kernels than the rung's own.
            if rungs and parallel and not splits[0][1]:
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
            may_move = constraints.split_k and constraints.parallel_split_k is None and not finish
            if fault and config.cluster_slices > 1 and may_move:
                # Slices that were asked for can always meet in a workspace.
                config, fault = _completed(family, config._replace(parallel=True))
            if not constraints.stream_k or fault:
                yield config, fault
            if not fault and (split_k == 1 or constraints.stream_k):
                yield from _streamed(family, constraints, config)


def _completed(family: Family, config: Config) -> tuple[Config, str | None]:
    """Returns the configuration with its stages, and its fault if it has one."""
    if fault := _choice_objection(family, config) or family.objection(config):
        return config, fault
    config = config._replace(stages=config.stages or family.default_stages(config))
    return config, fault_of(family, config)


def _streamed(
    family: Family, constraints: Constraints, config: Config
) -> Iterator[tuple[Config, str | None]]:
    """Yields the ways to run a sound configuration under stream-K."""
    is_free = not (constraints.split_k or constraints.parallel_split_k or keeps_order(family))
    # Under stream-K, each tile of a deep product would read its operands from memory again.
    is_free = is_free and not family.is_deep
    if not (is_free if constraints.stream_k is None else constraints.stream_k):
        return
    if objection := family.stream_objection(config) or _order_objection(family):
        yield from [(config, objection)] * bool(constraints.stream_k)
        return
    counts, size = list(family.stream_counts(config)), math.prod(config.cluster)
    if (blocks := constraints.stream_blocks) is None:
        yield from ((config._replace(streams=each), None) for each in counts)
    elif blocks % size or blocks > size * max(counts):
        yield config, f"it takes up to {size * max(counts)} blocks, in whole clusters"
    else:
        yield config._replace(streams=blocks // size), None


def _order_objection(family: Family) -> str | None:
    reason = "stream_k cuts K by the size of D, so it cannot go with batch_invariant"
    return reason if keeps_order(family) else None


def _splits(
    family: Family, constraints: Constraints, tile: Tile, cluster: tuple[int, int]
) -> Iterator[tuple[int, bool]]:
    """Yields the counts of slices to try, each with whether they meet in a workspace."""
    steps, fewest = ceil_div(family.depth, tile[2]), family.fewest_slices(tile)
    if constraints.split_k:
        counts = [constraints.split_k]
    elif constraints.stream_k or cluster != (1, 1) or keeps_order(family):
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
    is_asked = bool(constraints.parallel_split_k)
    for count in counts:
        slices = working_slices(steps, max(count, fewest))
        most_in_cluster = min(family.most_slices_in_cluster, family.chip.largest_cluster)
        # A cluster that shares a tile has room for one product only.
        most_in_cluster = 1 if family.in_turn > 1 else most_in_cluster
        needs_workspace = fewest > 1 or slices > most_in_cluster or cluster != (1, 1)
        needs_workspace |= family.carries
        yield (
            slices,
            family.carries or (slices > 1 and (needs_workspace or is_asked)),
        )
        # Large clusters leave SMs idle.
        if (
            slices > 2
            and not needs_workspace
            and constraints.parallel_split_k is None
            and not constraints.split_k
        ):
            yield slices, True


def keeps_order(family: Family) -> bool:
    """The order of a float sum is all that can make a row's bits depend on M."""
    return family.constraints.batch_invariant and family.partial_type not in (INT32, INT64)


def _choice_objection(family: Family, config: Config) -> str | None:
    """Refuses the values of keywords that mean nothing to the family, or to each other."""
    if family.problem.list_length and (config.cluster, config.split_k) != ((1, 1), 1):
        return "the entries of a list share a launch only without clusters and slices of K"
    if config.blocks_per_sm not in family.occupancies:
        return f"blocks_per_sm must be {' or '.join(map(str, family.occupancies))}"
    if config.finish not in family.finishes():
        places = " or ".join(repr(each.keyword) for each in family.finishes())
        return f"finish must be {places} for this epilogue"
    if config.parallel and config.finish:
        return "the slices of K need a second kernel, so finish must be 'fragments'"
    if config.parallel and family.constraints.parallel_split_k is False:
        return "the slices of K need a second kernel, which parallel_split_k=False forbids"
    return None


def _common_objection(family: Family, config: Config) -> str | None:
    if config.cluster != (1, 1) and len(family.clusters) == 1:
        return "it has no clusters"
    if config.cluster[0] * config.cluster[1] > family.chip.largest_cluster:
        return f"a cluster in this green context has {family.chip.largest_cluster} blocks at most"
    if not is_below(needed := family.shared_bytes(config), family.chip.shared_bytes + 1):
        return (
            f"{config.stages} stages need {needed} bytes of shared memory, and the chip has "
            f"{family.chip.shared_bytes}"
        )
    if not is_below(family.tile_count(*config.tile[:2]) * config.split_k, 2**30):
        return "there would be more than 2^30 tiles"
    return None
