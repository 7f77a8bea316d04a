"""Runs a plan over the sizes that break kernels, and judges every element of each result."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..._expressions import argument_count, graph_of, text_of
from ..._formats import Scheme
from ..._layout import as_gemm_coord
from ..._native import dtype, layout
from ..._runtime import integer
from ..._tensor.quantize import quantize
from ...gemm import Gemm, GemmCoord, Mode
from . import _epilogues, _expected, _operands
from ._expected import Call, Keywords, Plan, types_of
from ._operands import Operand, Shape, Type

_BATCH = 3
# Integer operands are kept so small that alpha * A B + beta * C + bias stays inside int64.
_LARGEST_SUM = 2**59


class Case(NamedTuple):
    m: int
    n: int
    k: int
    # Either epilogue has a C and a bias. "whole" keeps integers exact, and "scaled" has a fraction
    # for alpha.
    epilogue: str | None = None
    form: str | None = None  # "transposed", "batched" or "grouped"

    def __str__(self) -> str:
        extras = filter(None, [self.form, self.epilogue and "with alpha, beta, C and a bias"])
        return ", ".join([f"(M, N, K) = {self[:3]}", *extras])


def check(
    plan: Gemm,
    device: torch.device | str | None = None,
    *,
    sizes: Iterable[GemmCoord | tuple[int, int, int]] | None = None,
    seed: int = 0,
) -> int:
    """Runs a plan on random operands of awkward sizes, and returns how many problems it got right.

    Each element is compared with an int64 or float64 product. Integer sums must be exact, and float
    sums within K units in the last place of the sum of the products' magnitudes. A second run must
    give the same values. The first wrong result raises AssertionError.

    A plan's `epilogue` gets random `inputs`, and torch carries the sums' bounds through it in
    float64. An element is left out where the function has no finite value within those bounds.

    Args:
        plan: the plan to test. It must not have a simulated accumulator.
        device: where to run it. The default is the current GPU, or the CPU if there is none.
        sizes: each (m, n, k) to run, with and without C and a bias. The default is a list of sizes
            around the plan's tile, less those that the plan refuses.
        seed: the seed of the random operands.

    Example:
        >>> fb.test.gemm.check(fb.gemm.Gemm("int8:row", "int8:row"), "cpu", sizes=[(3, 5, 7)])
        2
    """
    if not isinstance(plan, Gemm):
        raise TypeError(f"check: plan is {plan!r}; it must be a fewbits.gemm.Gemm")
    if plan.accumulator is not None:
        raise ValueError("check: the plan has an accumulator, whose sums are not meant to be right")
    seed = integer(seed, "check: seed", 0, 2**63 - 1)
    place = torch.device(
        ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
    )
    if sizes is None:
        cases = awkward_cases(plan)
    else:
        triples = [as_gemm_coord(size, "check: an entry of sizes") for size in sizes]
        cases = [Case(m, n, k, epilogue) for m, n, k in triples for epilogue in (None, "scaled")]
    refusals = [refusal for case in cases if (refusal := run_case(plan, case, place, seed))]
    if not cases:
        raise ValueError("check: sizes is empty, so nothing would be checked")
    if refusals and (
        sizes is not None or len(refusals) >= sum(0 not in case[:3] for case in cases)
    ):
        raise ValueError(f"check: the plan refuses {refusals[-1]}")
    return len(cases) - len(refusals)


def awkward_cases(plan: Gemm) -> list[Case]:
    """Returns sizes around the plan's tile.

    The fast paths need rows of whole 16-byte vectors, so some are ragged only by multiples of 16.
    """
    types = types_of(plan)
    m, n, k = (min(side, 256) for side in plan.tile or (128, 128, 128))
    stages, slices = min(plan.stages or 4, 16), min(plan.split_k or 1, 64)
    cases = [
        Case(1, 1, 1),
        Case(0, 16, 32),
        Case(4, 5, 0, "whole"),
        Case(3, 5, 7, "scaled"),
        Case(1, 2 * n + 16, 512),
        Case(17, n + 1, k + 3, "whole"),
        Case(m, n, k),
        Case(m + 1, n + 48, (stages + 1) * k + 16, "scaled"),
        Case(2 * m + 3, 2 * n + 16, 2 * k + 32),
        Case(5, 48, max(slices * k, 2048) + 80, "scaled"),
        Case(48, 80, 112, "scaled", "transposed"),
    ]
    kinds = zip(
        types,
        (*_layouts(plan, False), plan._product.kinds[2].order or layout.RowMajor),
        strict=True,
    )
    if all(_operands.is_tensor(*kind) for kind in kinds):
        if plan.mode in (None, Mode.Batched):
            cases.append(Case(33, 48, k + 16, "scaled", "batched"))
        if plan.mode is None:
            cases.append(Case(m + 9, 48, k + 16, None, "grouped"))
    return cases


def run_case(plan: Gemm, case: Case, device: torch.device, seed: int) -> str | None:
    """Raises AssertionError if the result is wrong. Returns the reason if the plan refuses it."""
    call = _random_call(plan, case, device, seed)
    keywords: Keywords = {"a": call.a.given, "b": call.b.given, "alpha": call.alpha}
    if call.group_ends:
        keywords["offsets"] = torch.tensor(call.group_ends, dtype=torch.int32, device=device)
    if plan.mode is Mode.Array:
        keywords |= {name: [keywords[name]] * 2 for name in ("a", "b")}
    return run_call(plan, case, call, keywords, device, seed)


def run_call(
    plan: Plan, case: object, call: Call, keywords: Keywords, device: torch.device, seed: int
) -> str | None:
    """Adds what every kind of plan takes to the keywords, and then does as run_case says."""
    intervals = [_expected.before_epilogue(plan, call, device)]
    if call.c:
        keywords |= {"c": call.c.given, "beta": call.beta, "bias": call.bias and call.bias.given}
    if plan.epilogue is not None:
        graph = graph_of(text_of(plan.epilogue, argument_count(plan.epilogue), "check: epilogue"))
        inputs = _epilogues.random_inputs(graph, intervals[0].lowest.shape, seed)
        intervals = _epilogues.through(graph, intervals[0], inputs)
        keywords["inputs"] = tuple(x.to(device) for x in inputs)
    # With a C, a quantized D has its scales given. Without one, they come from the result.
    model, kind = None, types_of(plan).d
    if _expected.takes_scales(kind) and call.c:
        model = quantize(intervals[0].highest.nan_to_num().float(), kind)
        keywords |= _expected.scales_as_keywords(model, device)
    if not (verdict := plan.can_implement(**keywords)):
        return f"{case}: {verdict.reason}"
    try:
        first, *others = _expected.results_of(plan, keywords)
        values = [_operands.values_of(each).clone() for each in first]
        _expected.assert_right(plan, keywords, first, model, intervals)
        for again in (*others, *_expected.results_of(plan, keywords)):
            for found, wanted in zip(map(_operands.values_of, again), values, strict=True):
                if not ((found == wanted) | (found.isnan() & wanted.isnan())).all():
                    raise AssertionError("the same operands gave another result the second time")
    except AssertionError as error:
        raise AssertionError(f"{plan} on {device} is wrong for {case}: {error}") from None
    return None


def _layouts(plan: Gemm, transposed: bool) -> Sequence[layout]:
    """Returns A's and B's layouts. If the plan leaves them open, both or neither are K-major."""
    a, b = _operands.TORCH_LAYOUTS[:: -1 if transposed else 1]
    return plan._product.kinds[0].order or a, plan._product.kinds[1].order or b


def _random_call(plan: Gemm, case: Case, device: torch.device, seed: int) -> Call:
    types = types_of(plan)
    m, n, k = case[:3]
    batch = (_BATCH,) if case.form == "batched" else ()
    group_ends = [7, 7, m] if case.form == "grouped" else None
    a_size, b_size, result_size, alpha = magnitudes(plan, case)
    a_layout, b_layout = _layouts(plan, case.form == "transposed")
    seeds = iter(range(32 * seed, 32 * seed + 32, 8))

    def operand(
        kind: Type, order: layout, shape: Shape, size: float, is_b: bool = False
    ) -> Operand:
        if isinstance(kind, Scheme):
            return _operands.quantized(kind, order, shape, size, next(seeds), device, is_b=is_b)
        return _operands.plain(kind, order, shape, size, next(seeds), device)

    a = operand(types.a, a_layout, (*batch, m, k), a_size)
    b = operand(
        types.b,
        b_layout,
        (len(group_ends), k, n) if group_ends else (*batch, k, n),
        b_size,
        True,
    )
    if case.epilogue is None:
        return Call(a, b, group_ends=group_ends)
    c_type = types.d if isinstance(types.d, dtype) else dtype.f32
    is_whole = case.epilogue == "whole"
    bias_type = dtype.s32 if is_whole and _operands.is_integer(types.d) else dtype.f32
    c = operand(
        c_type,
        plan._product.kinds[2].order or layout.RowMajor,
        (*batch, m, n),
        max(result_size / 4, 1),
    )
    bias = operand(bias_type, layout.RowMajor, (n,), max(result_size / 4, 1))
    return Call(a, b, c, bias, alpha, -3 if is_whole else -1.25, group_ends)


def magnitudes(plan: Plan, case: Case) -> tuple[float, float, float, float]:
    """Returns the magnitudes of A's, B's and the result's values, and alpha.

    They are chosen so that few results overflow or saturate, since those would be right whatever
    the sum was.
    """
    types = types_of(plan)
    k = max(case.k, 1)
    a, b = _operands.natural_size(types.a), _operands.natural_size(types.b)
    spread = (
        math.sqrt(k) / 3 if _operands.is_signed(types.a) or _operands.is_signed(types.b) else k / 4
    )
    room = _operands.largest_value(types.d) / 2
    largest_product = _LARGEST_SUM / k
    if case.epilogue != "scaled":
        largest_product = min(largest_product, room / spread)
    if a * b > largest_product:
        # The wider type gives up its bits first.
        cap = max(math.sqrt(largest_product), largest_product / min(a, b), 1)
        a, b = min(a, cap), min(b, cap)
    if case.epilogue != "scaled":
        return a, b, min(a * b * spread, room), 2 if case.epilogue else 1
    # Floats come out near 1, where activations bend.
    wanted = min(room, _operands.natural_size(types.d) / 2, 2**12)
    return a, b, wanted, 0.75 * 2.0 ** round(math.log2(wanted / (a * b * spread)))
