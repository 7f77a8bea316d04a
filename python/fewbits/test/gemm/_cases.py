"""The sizes and the forms of operands that tend to break a matrix product."""

from typing import NamedTuple

from ..._native import layout
from ...gemm import Gemm, Mode
from ._expected import types_of
from ._operands import is_tensor

Sides = tuple[int, int, int]

EPILOGUES = (None, "whole", "scaled")
PLAN_FORMS = (None, "transposed", "batched", "grouped", "sparse")
# From this K on, a size that the user gives also runs with sparse operands.
LONG_K = 512


class Case(NamedTuple):
    """One problem of a check, as a `Failure` names it. `check` takes it as an entry of `sizes`.

    Attributes:
        m, n, k: the sizes.
        epilogue: for a plan, "whole" or "scaled" adds alpha, beta, C and a bias. The first keeps
            integers exact, and the second has a fraction for alpha.
        form: what is unusual about the operands. For a plan it is "transposed", "batched" or
            "grouped". For a function it is "a transposed", "b transposed", "transposed", "sliced",
            "strided" or "batched". Both take "sparse", where each sum has only a few products that
            are not zero.

    Example:
        >>> case = fb.test.gemm.Case(3, 5, 7, form="b transposed")
        >>> print(fb.test.gemm.check(torch.matmul, sizes=[case]))
        1
    """

    m: int
    n: int
    k: int
    epilogue: str | None = None
    form: str | None = None

    def __str__(self) -> str:
        extras = filter(None, [self.form, self.epilogue and "with alpha, beta, C and a bias"])
        return ", ".join([f"(M, N, K) = {self[:3]}", *extras])

    def __repr__(self) -> str:
        named = zip(self._fields[3:], self[3:], strict=True)
        fields = [*map(str, self[:3]), *(f"{name}={x!r}" for name, x in named if x is not None)]
        return f"fb.test.gemm.Case({', '.join(fields)})"


Case.__module__ = "fewbits.test.gemm"


def for_plan(plan: Gemm) -> list[Case]:
    """Returns sizes around the plan's tile.

    The fast paths need rows of whole 16-byte vectors, so some are ragged only by multiples of 16.
    """
    types = types_of(plan)
    m, n, k = (min(side, 256) for side in plan.tile or (128, 128, 128))
    stages, slices = min(plan.stages or 4, 16), min(plan.split_k or 1, 64)
    long_k = max(slices * k, 2048) + 80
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
        Case(5, 48, long_k, "scaled"),
        *(with_room(Case(rows, 48, long_k, form="sparse")) for rows in (5, m + 1)),
        Case(48, 80, 112, "scaled", "transposed"),
    ]
    kinds = zip(
        types,
        (kind.order or layout.RowMajor for kind in plan._product.kinds),
        strict=True,
    )
    if all(is_tensor(*kind) for kind in kinds):
        if plan.mode in (None, Mode.Batched):
            cases.append(Case(33, 48, k + 16, "scaled", "batched"))
        if plan.mode is None:
            cases.append(Case(m + 9, 48, k + 16, None, "grouped"))
    return cases


def with_room(case: Case, step: int = 16) -> Case:
    """Raises N, in steps, until a sparse case has no more than four products in a sum."""
    least = -(-case.k // (4 * max(case.m, 1) * step)) * step
    return case._replace(n=max(case.n, least))


def for_function(forms: tuple[str | None, ...], multiples: Sides | None) -> list[Case]:
    """Returns sizes around the usual tiles of 16 to 256, rounded up to what the function takes."""
    cases = [
        Case(1, 1, 1),
        Case(0, 16, 32),
        Case(4, 0, 16),
        Case(4, 5, 0),
        Case(3, 5, 7),
        Case(1, 272, 512),
        Case(67, 1, 259),
        Case(17, 129, 131),
        Case(256, 256, 256),
        Case(129, 176, 656),
        Case(259, 273, 289),
        Case(5, 48, 4176),
        Case(5, 272, 4176, form="sparse"),
        Case(129, 48, 4176, form="sparse"),
        Case(17, 80, 4179, form="sparse"),
        # A swizzle's last band of tiles is short only if there are many tiles.
        Case(1157, 272, 48),
        *(Case(48, 80, 112, form=form) for form in forms if form),
    ]
    if multiples is None:
        return cases
    rounded = []
    for case in cases:
        m, n, k = (-(-size // step) * step for size, step in zip(case[:3], multiples, strict=True))
        rounded.append(Case(m, n, k, form=case.form))
    return [case for case in dict.fromkeys(rounded) if 0 not in case[:3]]


def function_forms(plan: Gemm, is_batched: bool) -> tuple[str | None, ...]:
    """Returns the forms that differ for a function whose layouts are those of the plan."""
    is_open = [plan.layout_a is None, plan.layout_b is None]
    forms = {
        "a transposed": is_open[0],
        "b transposed": is_open[1],
        "transposed": all(is_open),
        "sliced": any(is_open),
        "strided": any(is_open),
        "batched": is_batched,
    }
    return (None, *filter(forms.get, forms))
