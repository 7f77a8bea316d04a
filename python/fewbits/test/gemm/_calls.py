"""Turns a case into random operands, and runs a plan or a function on them."""

import dataclasses
import math

import torch

from ..._formats import Scheme
from ..._native import dtype, layout
from ..._tensor import QuantizedTensor
from ...gemm import Gemm, Mode
from .._staging import is_float8
from . import _operands
from ._cases import Case, Sides, with_room
from ._expected import Call, Keywords, Plan, types_of
from ._function import Function
from ._operands import Operand, Shape, Type
from ._subject import Subject
from ._trial import Trial, run_call

_BATCH = 3
# Integer operands are kept so small that alpha * A B + beta * C + bias stays inside int64.
_LARGEST_SUM = 2**59
_OTHER = {layout.RowMajor: layout.ColumnMajor, layout.ColumnMajor: layout.RowMajor}
_COLUMN_STEPS: dict[str | None, int] = {"sliced": 1, "strided": 2}


@dataclasses.dataclass(frozen=True)
class GemmCases:
    multiples: Sides = (1, 1, 1)
    keyword = "sizes"

    def run(self, subject: Subject, case: Case, device: torch.device, seed: int) -> Trial:
        return run_call(subject, *call_for(subject, case, device, seed), device, seed)

    def plainer(self, case: Case) -> list[Case]:
        return [case._replace(epilogue=None), case._replace(form=None)]

    def sparse(self, case: Case) -> Case:
        return with_room(Case(*case[:3], form="sparse"), self.multiples[1])

    def substitutes(self, case: Case) -> list[Case]:
        """Some kernels take only whole vectors or blocks, and a GEMV only a few rows."""
        m, n, k = case[:3]
        if 0 in (m, n, k):
            return []
        whole = [(-(-n // x) * x, -(-k // y) * y) for x, y in ((1, 1), (1, 32), (16, 128))]
        rows = dict.fromkeys(min(m, most) for most in (m, 16, 4, 1))
        return [case._replace(m=x, n=y, k=z) for x in rows for y, z in whole]

    def sizes(self, case: Case) -> list[tuple[int, int]]:
        return list(zip(case[:3], self.multiples, strict=True))

    def resized(self, case: Case, index: int, size: int) -> Case:
        m, n, k = (size if axis == index else old for axis, old in enumerate(case[:3]))
        return case._replace(m=m, n=n, k=k)


def call_for(
    subject: Subject, case: Case, device: torch.device, seed: int
) -> tuple[Call, Keywords]:
    """Returns the case's operands with their values, and the arguments that pass them."""
    plan = subject.plan
    assert isinstance(plan, Gemm)
    if isinstance(subject, Function):
        call = _random_call(plan, case, (layout.RowMajor, layout.RowMajor), device, seed)
        sides = zip((call.a, call.b), subject.dtypes, (plan.layout_a, plan.layout_b), strict=True)
        a, b = (_for_function(x, kind, None if order else case.form) for x, kind, order in sides)
        return call._replace(a=a, b=b), {"a": a.given, "b": b.given}
    # A plan's fastest kernels want both operands K-major.
    call = _random_call(plan, case, (layout.RowMajor, layout.ColumnMajor), device, seed)
    keywords: Keywords = {"a": call.a.given, "b": call.b.given, "alpha": call.alpha}
    if call.group_ends:
        keywords["offsets"] = torch.tensor(call.group_ends, dtype=torch.int32, device=device)
    if plan.mode is Mode.Array:
        keywords |= {name: [keywords[name]] * 2 for name in ("a", "b")}
    return call, keywords


def _for_function(operand: Operand, kind: torch.dtype, form: str | None) -> Operand:
    """Gives the operand the function's dtype, and pads a plain one if the form asks for that."""
    x = operand.given
    assert isinstance(x, torch.Tensor)
    if isinstance(x, QuantizedTensor) and is_float8(kind):
        x = x.dequantize()
    x = x.to(kind)
    if form in _COLUMN_STEPS and not isinstance(x, QuantizedTensor):
        x = _operands.amid_padding(x, _COLUMN_STEPS[form])
    return operand._replace(given=x)


def _random_call(
    plan: Gemm, case: Case, usual: tuple[layout, layout], device: torch.device, seed: int
) -> Call:
    """Returns random operands. A and B have the `usual` layouts unless the plan or case says."""
    types = types_of(plan)
    m, n, k = case[:3]
    batch = (_BATCH,) if case.form == "batched" else ()
    group_ends = [min(7, m // 2)] * 2 + [m] if case.form == "grouped" else None
    a_size, b_size, result_size, alpha = magnitudes(plan, case)
    a_layout, b_layout = (
        kind.order or (_OTHER[order] if _is_transposed(case, kind.field) else order)
        for kind, order in zip(plan._product.kinds, usual, strict=False)
    )
    seeds = iter(range(32 * seed, 32 * seed + 32, 8))
    masks = _operands.sparse_masks(m, n, k, seed) if case.form == "sparse" else (None, None)

    def operand(
        kind: Type,
        order: layout,
        shape: Shape,
        size: float,
        mask: torch.Tensor | None = None,
        is_b: bool = False,
    ) -> Operand:
        if isinstance(kind, Scheme):
            return _operands.quantized(
                kind, order, shape, size, next(seeds), device, is_b=is_b, mask=mask
            )
        return _operands.plain(kind, order, shape, size, next(seeds), device, mask)

    a = operand(types.a, a_layout, (*batch, m, k), a_size, masks[0])
    b = operand(
        types.b,
        b_layout,
        (len(group_ends), k, n) if group_ends else (*batch, k, n),
        b_size,
        masks[1],
        is_b=True,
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


def _is_transposed(case: Case, operand: str) -> bool:
    return case.form in ("transposed", f"{operand} transposed")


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
