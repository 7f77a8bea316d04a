"""Checks a plan or a function over the sizes that break kernels."""

import contextlib
import numbers
from collections.abc import Iterable, Sequence

import torch

from ..._formats import SchemeLike
from ..._layout import as_gemm_coord, as_layout
from ..._native import layout
from ..._runtime import flag, integer
from ...conv import Conv
from ...gemm import Gemm, GemmCoord
from ...gemm._plan import LayoutLike
from .._results import Report
from . import _cases
from ._calls import GemmCases, call_for
from ._cases import Case, Sides
from ._function import Function, Matmul, described
from ._operands import TORCH_LAYOUTS
from ._search import Search, device_of
from ._subject import Fault, Subject
from ._trial import results_of

_LARGEST_SIDE = 2**31 - 1


def check(
    plan: Gemm | Matmul,
    device: torch.device | str | None = None,
    *,
    sizes: Iterable[GemmCoord | tuple[int, int, int] | Case] | None = None,
    seed: int = 0,
    a: SchemeLike | None = None,
    b: SchemeLike | None = None,
    d: SchemeLike | None = None,
    multiple_of: int | Sequence[int] | None = None,
    contiguous: bool | None = None,
    layout_a: LayoutLike | None = None,
    layout_b: LayoutLike | None = None,
    batched: bool | None = None,
    tolerance: float | None = None,
    deterministic: bool | None = None,
) -> Report:
    """Runs a plan or a function on random operands of awkward sizes, and judges every element.

    Each element is compared with an int64 or float64 product. Integer sums must be exact, and float
    sums within K units in the last place of float32, of the sum of the products' magnitudes. Each
    call is made twice, and must leave its operands as they were. The first wrong result or
    exception is shrunk to a small case, and raised as a `fewbits.test.Failure`.

    A plan's `epilogue` gets random `inputs`, and torch carries the sums' bounds through it in
    float64. An element is left out where the function has no finite value within those bounds.

    The arguments from `a` on describe a function. A plan states all that itself, and refuses them.

    Args:
        plan: a `Gemm` with no simulated accumulator, or a function of an (M, K) and a (K, N) tensor
            that returns their product, as torch.matmul does.
        device: where to run it. The default is the current GPU, or the CPU if there is none.
        sizes: each (m, n, k) to run. A plan runs it with and without C and a bias, and a function
            in each form of its operands. From a K of 512 on, it also runs with sparse operands. A
            `Case` runs alone. The default is a list of sizes around the tile, where one that the
            plan refuses gives way to a nearby one.
        seed: the seed of the random operands.
        a, b: a torch dtype for plain tensors, or a scheme for quantized ones. By default `a` is
            float16 on a GPU and float32 on the CPU, and `b` is the same as `a`.
        d: the result's dtype. The default is that of the operands if they have the same dtype of
            floats of 16 bits or more, and otherwise that of the function's first result.
        multiple_of: a number, or one each for M, N and K. Only its positive multiples are run.
        contiguous: whether the function takes only contiguous operands.
        layout_a, layout_b: RowMajor or ColumnMajor, if it takes that operand only packed in that
            layout. By default it also gets transposed, sliced and strided ones.
        batched: whether to try operands with a batch axis too.
        tolerance: a further error to allow, as a share of the sum of the products' magnitudes. It
            is 2**-9 for TF32, 2**-8 for sums in float16 and 2**-5 for sums in bfloat16.
        deterministic: whether the second result must equal the first, as a plan's must. By default
            it only has to be right too.

    Returns:
        The number of problems, as a `fewbits.test.Report` that names the device and the kernels.

    Example:
        >>> print(fb.test.gemm.check(fb.gemm.Gemm("int8:row", "int8:row"), sizes=[(3, 5, 7)]))
        2
        >>> fb.test.gemm.check(torch.matmul, "cpu", a=torch.bfloat16)
        21 problems are right on cpu, by:
        - matmul (bf16 by bf16 to bf16)
    """
    if not callable(plan) or isinstance(plan, type | Conv):
        raise TypeError(
            f"check: plan is {plan!r}; it must be a fewbits.gemm.Gemm, or a function that is "
            "called like torch.matmul"
        )
    place, seed = device_of(device), integer(seed, "check: seed", 0, 2**63 - 1)
    multiples = _multiples(multiple_of)
    if isinstance(plan, Gemm):
        _require_plain_plan(
            plan,
            a=a,
            b=b,
            d=d,
            multiple_of=multiple_of,
            contiguous=contiguous,
            layout_a=layout_a,
            layout_b=layout_b,
            batched=batched,
            tolerance=tolerance,
            deterministic=deterministic,
        )
        subject, usual = Subject(plan), _cases.for_plan(plan)
        variants = [Case(0, 0, 0, epilogue) for epilogue in (None, "scaled")]
        known = [Case(0, 0, 0, x, form) for x in _cases.EPILOGUES for form in _cases.PLAN_FORMS]
    else:
        if a is None:
            a = torch.float32 if place.type == "cpu" else torch.float16
        layouts = (
            _layout(layout_a, "layout_a", contiguous),
            _layout(layout_b, "layout_b", contiguous),
        )
        is_deterministic = flag(deterministic or False, "check: deterministic")
        subject = described(
            plan, a, a if b is None else b, d, layouts, _tolerance(tolerance), is_deterministic
        )
        assert isinstance(subject.plan, Gemm)
        forms = _cases.function_forms(subject.plan, flag(batched or False, "check: batched"))
        usual = _cases.for_function(forms, multiples)
        variants = [Case(0, 0, 0, form=form) for form in forms]
        known = [*variants, Case(0, 0, 0, form="sparse")]

    if sizes is None:
        # A plan that takes only the empty problems has not been checked.
        cases, fewest = usual, 1 + sum(0 in case[:3] for case in usual)
    else:
        cases = [x for entry in sizes for x in _cases_of(entry, variants, known, multiples)]
        fewest = len(cases)
    if cases and isinstance(subject, Function) and subject.result_dtype is None:
        subject = subject.returning(_first_dtype(subject, cases[0], place, seed))
    search = Search(GemmCases(multiples or (1, 1, 1)), subject, place, seed)
    return search.run(cases, fewest, chose_device=device is not None, chose_cases=sizes is not None)


def _require_plain_plan(plan: Gemm, **keywords: object) -> None:
    if plan.accumulator is not None:
        raise ValueError("check: the plan has an accumulator, whose sums are not meant to be right")
    for name, value in keywords.items():
        if value is not None:
            raise TypeError(f"check: {name} describes a function, so it cannot go with a plan")


def _multiples(given: int | Sequence[int] | None) -> Sides | None:
    if given is None:
        return None
    sides = tuple(given) if isinstance(given, tuple | list | GemmCoord) else (given,) * 3
    if len(sides) != 3:
        raise ValueError(f"check: multiple_of is {given!r}; it must be a number or (m, n, k)")
    m, n, k = (integer(side, "check: multiple_of", 1, _LARGEST_SIDE) for side in sides)
    return m, n, k


def _layout(given: LayoutLike | None, name: str, contiguous: bool | None) -> layout | None:
    order = None if given is None else as_layout(given, f"check: {name}")
    if order not in (None, *TORCH_LAYOUTS):
        raise ValueError(f"check: {name} is {order}; it must be RowMajor or ColumnMajor")
    if not flag(contiguous or False, "check: contiguous"):
        return order
    if order is layout.ColumnMajor:
        raise ValueError(f"check: {name} is {order}, but contiguous operands are RowMajor")
    return layout.RowMajor


def _tolerance(given: float | None) -> float:
    if given is None:
        return 0
    if not isinstance(given, numbers.Real):
        raise TypeError(f"check: tolerance is {given!r}; it must be a number, such as 2**-9")
    if not 0 <= float(given) < 1:
        raise ValueError(f"check: tolerance is {given}; it must be at least 0 and less than 1")
    return float(given)


def _cases_of(
    entry: object, variants: list[Case], known: list[Case], multiples: Sides | None
) -> list[Case]:
    """Returns the cases of one entry of `sizes`. The sizes in `variants` and `known` are unused."""
    name, size = "check: an entry of sizes", entry
    if isinstance(entry, Case):
        if entry[3:] not in [case[3:] for case in known]:
            forms = list(dict.fromkeys(case.form for case in known))
            epilogues = list(dict.fromkeys(case.epilogue for case in known))
            raise ValueError(
                f"{name} is {entry!r}; here its form must be one of {forms}, and "
                f"its epilogue one of {epilogues}"
            )
        size, variants = entry[:3], [entry]
    m, n, k = (integer(side, name, 0, _LARGEST_SIDE) for side in as_gemm_coord(size, name))
    steps = zip((m, n, k), multiples or (), strict=False)
    if any(side == 0 or side % step for side, step in steps):
        raise ValueError(f"{name} is {(m, n, k)}, which is not a positive multiple of {multiples}")
    if k >= _cases.LONG_K and not isinstance(entry, Case):
        variants = [*variants, Case(0, 0, 0, form="sparse")]
    return [case._replace(m=m, n=n, k=k) for case in variants]


def _first_dtype(
    subject: Function, case: Case, device: torch.device, seed: int
) -> torch.dtype | None:
    """Returns None if the call fails. The same case then runs again, and reports why."""
    with contextlib.suppress(Fault):
        [[result]] = results_of(subject, call_for(subject, case, device, seed)[1], device)
        assert isinstance(result, torch.Tensor)
        return result.dtype
    return None
