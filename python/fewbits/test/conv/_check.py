"""Runs a plan over the problems that break kernels, and judges every element of each result."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..._formats import Int, Scheme
from ..._layout import require_problem, zeroed_view
from ..._native import dtype, layout
from ..._quant import inverse, packing_of
from ..._runtime import integer
from ..._tensor import QuantizedTensor, repacked
from ...conv import Conv, Conv2dProblemSize, Mode, Operator
from .._tensors import fill
from ..gemm import _check as gemm_check, _expected, _operands
from ..gemm._expected import types_of
from ..gemm._operands import Operand, Shape, Type
from ._problems import TestbedConv2dProblemSizes
from ._reference import Geometry, convolve

# For a and for b, this is the one axis along which a scale can be applied after the sum.
_FREE_AXES = {"fprop": (0, 0), "dgrad": (0, 1), "wgrad": (1, 1)}


class Case(NamedTuple):
    input: Shape
    weight: Shape
    stride: int | Shape = 1
    padding: int | Shape | str = 0
    dilation: int | Shape = 1
    groups: int = 1
    mode: Mode = Mode.cross_correlation
    epilogue: str | None = None  # It means the same as in a GEMM's case.
    problem: Conv2dProblemSize | None = None  # If set, it replaces the first seven in the call.

    def __str__(self) -> str:
        fields = (f"{name} {value}" for name, value in zip(self._fields[:7], self, strict=False))
        return ", ".join(fields) + ", with alpha, beta and C" * bool(self.epilogue)


def check(
    plan: Conv,
    device: torch.device | str | None = None,
    *,
    problems: Iterable[Conv2dProblemSize] | None = None,
    seed: int = 0,
) -> int:
    """Runs a plan on random operands of awkward sizes, and returns how many problems it got right.

    Each element is compared with an int64 or float64 result, as `test.gemm.check` compares it. The
    first wrong result raises AssertionError.

    Args:
        plan: the plan to test. It must not have a simulated accumulator.
        device: where to run it. The default is the current GPU, or the CPU if there is none.
        problems: problems to run, each with and without C and a bias. The default is a list with
            one to three dimensions, less the problems that the plan refuses.
        seed: the seed of the random operands.

    Example:
        >>> problem = fb.conv.Conv2dProblemSize((1, 5, 5, 8), (4, 3, 3, 8))
        >>> fb.test.conv.check(fb.conv.Conv(torch.int8, torch.int8), "cpu", problems=[problem])
        2
    """
    if not isinstance(plan, Conv):
        raise TypeError(f"check: plan is {plan!r}; it must be a fewbits.conv.Conv")
    if plan.accumulator is not None:
        raise ValueError("check: the plan has an accumulator, whose error has no useful bound")
    seed = integer(seed, "check: seed", 0, 2**63 - 1)
    place = torch.device(
        ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
    )
    if problems is None:
        cases = awkward_cases(plan)
    else:
        cases = [_case_of(each, epilogue) for each in problems for epilogue in (None, "scaled")]
    if not cases:
        raise ValueError("check: problems is empty, so nothing would be checked")
    refusals = [refusal for case in cases if (refusal := run_case(plan, case, place, seed))]
    if refusals and (problems is not None or len(refusals) == len(cases)):
        raise ValueError(f"check: the plan refuses {refusals[-1]}")
    return len(cases) - len(refusals)


def awkward_cases(plan: Conv) -> list[Case]:
    types = types_of(plan)
    problems = TestbedConv2dProblemSizes(1).conv2d_default_sizes
    for problem in problems[2::5]:
        problem.mode = Mode.convolution
    epilogues = (None, "scaled", "whole")
    cases = [_case_of(each, epilogues[index % 3]) for index, each in enumerate(problems)]
    # A type that torch lacks comes as a view, which has two dimensions.
    if all(_operands.is_tensor(kind, layout.RowMajor) for kind in (types.a, types.b)):
        cases += [
            Case((2, 16, 45), (24, 16, 4), 1, "same", 3),
            Case((3, 32, 40), (32, 1, 5), 2, 2, 1, 32, epilogue="scaled"),
            Case((2, 16, 4, 5, 6), (8, 16, 3, 3, 3), 1, 1, mode=Mode.convolution),
            Case(
                (1, 6, 7, 6, 5),
                (10, 3, 2, 3, 1),
                (3, 2, 1),
                (0, 2, 1),
                (2, 1, 1),
                2,
                epilogue="whole",
            ),
        ]
    return cases


def _case_of(problem: Conv2dProblemSize, epilogue: str | None) -> Case:
    require_problem("check: an entry of problems", Operator.fprop, problem)
    extents = problem.activation_extent(), problem.filter_extent()
    input, weight = ((n, c, h, w) for n, h, w, c in extents)
    stride, padding = (problem.stride_h, problem.stride_w), (problem.pad_h, problem.pad_w)
    steps = (stride, padding, (problem.dilation_h, problem.dilation_w), problem.groups)
    return Case(input, weight, *steps, problem.mode, epilogue, problem)


def run_case(plan: Conv, case: Case, device: torch.device, seed: int) -> str | None:
    """Raises AssertionError if the result is wrong. Returns the reason if the plan refuses it."""
    geometry = _geometry_of(case)
    x, f = case[:2]
    y = geometry.output_shape(x, f)
    *shapes, result = {"fprop": (x, f, y), "dgrad": (y, f, x), "wgrad": (y, x, f)}[
        plan.operator.name
    ]
    call = _random_call(plan, case, geometry, shapes, result, device, seed)
    keywords: _expected.Keywords = {"a": call.a.given, "b": call.b.given, "alpha": call.alpha}
    if case.problem:
        keywords["problem"] = case.problem
    else:
        keywords |= dict(zip(case._fields[2:7], case[2:7], strict=True), shape=result)
    return gemm_check.run_call(plan, case, call, keywords, device, seed)


def _geometry_of(case: Case) -> Geometry:
    taps = case.weight[2:]

    def per_axis(value: int | Shape) -> Shape:
        return (value,) * len(taps) if isinstance(value, int) else value

    stride, dilation = per_axis(case.stride), per_axis(case.dilation)
    if isinstance(case.padding, str):
        # The padding is "same", whose odd element goes at the end.
        totals = [gap * (count - 1) for gap, count in zip(dilation, taps, strict=True)]
        before = tuple(total // 2 for total in totals)
        after = tuple(total - total // 2 for total in totals)
    else:
        before = after = per_axis(case.padding)
    return Geometry(stride, before, after, dilation, case.groups, case.mode is Mode.convolution)


def _random_call(
    plan: Conv,
    case: Case,
    geometry: Geometry,
    shapes: list[Shape],
    result: Shape,
    device: torch.device,
    seed: int,
) -> _expected.Call:
    types = types_of(plan)
    operator = plan.operator.name
    taps, groups = math.prod(case.weight[2:]), case.groups
    depth = taps * shapes[0][1] // groups
    if operator == "wgrad":
        depth = shapes[0][0] * math.prod(shapes[0][2:])
    sizes = gemm_check.magnitudes(plan, gemm_check.Case(1, 1, depth, case.epilogue))
    a_size, b_size, result_size, alpha = sizes
    seeds = iter(range(32 * seed, 32 * seed + 32, 8))
    a = _operand(types.a, shapes[0], a_size, next(seeds), device)
    b = _operand(types.b, shapes[1], b_size, next(seeds), device)
    triples = zip((types.a, types.b), (a, b), _FREE_AXES[operator], strict=True)
    is_whole = all(_is_whole(*each) for each in triples)
    sums_of = functools.partial(convolve, operator, geometry, result)
    call = _expected.Call(a, b, sums=_expected.Sums(sums_of, depth, is_whole))
    if case.epilogue is None:
        return call
    size, keeps_integers = max(result_size / 4, 1), case.epilogue == "whole"
    c = _operand(
        types.d if isinstance(types.d, dtype) else dtype.f32,
        result,
        size,
        next(seeds),
        device,
    )
    call = call._replace(c=c, alpha=alpha, beta=-3 if keeps_integers else -1.25)
    if operator == "wgrad":
        return call
    kind = dtype.s32 if keeps_integers and _operands.is_integer(types.d) else dtype.f32
    given, values = _operands.plain(kind, layout.RowMajor, result[1:2], size, next(seeds), device)
    return call._replace(bias=Operand(given, values.view(-1, *[1] * (len(result) - 2))))


def _operand(kind: Type, shape: Shape, size: float, seed: int, device: torch.device) -> Operand:
    host = torch.device("cpu")
    if isinstance(kind, Scheme):
        given, values = _operands.quantized(
            kind, layout.RowMajor, shape, size, seed, host, is_b=False
        )
    else:
        given, values = _operands.plain(kind, layout.RowMajor, shape, size, seed, host)
    if isinstance(given, torch.Tensor):
        return Operand(_laid_out(given, device), values)
    view = zeroed_view(given.dtype, layout.TensorNHWC, (shape[0], *shape[2:], shape[1]), "cpu")
    fill(view, values.movedim(1, -1))
    return Operand(_operands.moved(view, device), values)


def _laid_out(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Moves it to the device, with its channels last in memory if its blocks allow that."""
    order = (0, *range(2, x.dim()), 1)
    if not isinstance(x, QuantizedTensor):
        x = x.permute(order).contiguous().permute(inverse(order))
    elif packing_of(x.scheme, x.shape, order).suits_kernels:
        x = repacked(x, order)
    return x.to(device)


def _is_whole(kind: Type, operand: Operand, free_axis: int) -> bool:
    if isinstance(kind, dtype):
        return _operands.is_integer(kind)
    scale = operand.scale
    waits = scale is None or scale.numel() == scale.shape[free_axis]
    return isinstance(kind.element, Int) and kind.element.bits <= 16 and waits
