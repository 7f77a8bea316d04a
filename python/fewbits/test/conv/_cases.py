"""The problems that tend to break a convolution."""

import re
from typing import NamedTuple

from ..._layout import require_problem
from ..._native import layout
from ...conv import Conv, Conv2dProblemSize, Mode, Operator
from ..gemm import _operands
from ..gemm._expected import types_of
from ..gemm._operands import Shape
from ._problems import TestbedConv2dProblemSizes
from ._reference import Geometry


class Case(NamedTuple):
    """One problem of a check, as a `Failure` names it. `check` takes it as an entry of `problems`.

    Attributes:
        input, weight: the shapes of the forward convolution's operands, with torch's axes.
        stride, padding, dilation, groups, mode: those of a plan's call.
        epilogue: the same as in a GEMM's case.
        problem: if it is set, the plan gets it in place of those keywords.
        sparse: whether each sum has only a few products that are not zero.

    Example:
        >>> case = fb.test.conv.Case((1, 4, 9), (2, 4, 3), stride=2)
        >>> print(fb.test.conv.check(fb.conv.Conv(torch.int8, torch.int8), problems=[case]))
        1
    """

    input: Shape
    weight: Shape
    stride: int | Shape = 1
    padding: int | Shape | str = 0
    dilation: int | Shape = 1
    groups: int = 1
    mode: Mode = Mode.cross_correlation
    epilogue: str | None = None
    problem: Conv2dProblemSize | None = None
    sparse: bool = False

    def __str__(self) -> str:
        fields = (f"{name} {value}" for name, value in zip(self._fields[:7], self, strict=False))
        extras = ", sparse" * self.sparse + ", with alpha, beta and C" * bool(self.epilogue)
        return ", ".join(fields) + extras

    def __repr__(self) -> str:
        fields = [str(self.input), str(self.weight)]
        for name, default in self._field_defaults.items():
            if (value := getattr(self, name)) != default:
                fields.append(f"{name}={value!r}")
        text = re.sub(r"\b(Mode\.|Conv2dProblemSize\()", r"fb.conv.\1", ", ".join(fields))
        return f"fb.test.conv.Case({text})"


Case.__module__ = "fewbits.test.conv"


def awkward_cases(plan: Conv) -> list[Case]:
    types = types_of(plan)
    problems = TestbedConv2dProblemSizes(1).conv2d_default_sizes
    for problem in problems[2::5]:
        problem.mode = Mode.convolution
    epilogues = (None, "scaled", "whole")
    cases = [case_of(each, epilogues[index % 3]) for index, each in enumerate(problems)]
    # Each operator sums along another axis, which is the long one here.
    images, channels, filters = {
        Operator.fprop: (2, 256, 64),
        Operator.dgrad: (2, 64, 256),
        Operator.wgrad: (128, 16, 16),
    }[plan.operator]
    long = Conv2dProblemSize((images, 3, 3, channels), (filters, 3, 3, channels), (1, 1))
    cases.append(case_of(long, None)._replace(sparse=True))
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


def case_of(problem: Conv2dProblemSize, epilogue: str | None) -> Case:
    require_problem("check: an entry of problems", Operator.fprop, problem)
    extents = problem.activation_extent(), problem.filter_extent()
    input, weight = ((n, c, h, w) for n, h, w, c in extents)
    stride, padding = (problem.stride_h, problem.stride_w), (problem.pad_h, problem.pad_w)
    steps = (stride, padding, (problem.dilation_h, problem.dilation_w), problem.groups)
    return Case(input, weight, *steps, problem.mode, epilogue, problem)


def geometry_of(case: Case) -> Geometry:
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
