"""Turns a case into random operands, runs a plan on them, and says what a smaller case is."""

import functools
import math

import torch

from ..._formats import Int, Scheme
from ..._layout import zeroed_view
from ..._native import dtype, layout
from ..._quant import inverse, packing_of
from ..._tensor import QuantizedTensor, repacked
from ...conv import Conv
from .._tensors import fill
from ..gemm import Case as GemmCase, _expected, _operands
from ..gemm._calls import magnitudes
from ..gemm._expected import types_of
from ..gemm._operands import Operand, Shape, Type
from ..gemm._subject import Subject
from ..gemm._trial import Trial, run_call
from ._cases import Case, geometry_of
from ._reference import Geometry, convolve

# For a and for b, this is the one axis along which a scale can be applied after the sum.
_FREE_AXES = {"fprop": (0, 0), "dgrad": (0, 1), "wgrad": (1, 1)}


class ConvCases:
    keyword = "problems"

    def run(self, subject: Subject, case: Case, device: torch.device, seed: int) -> Trial:
        plan = subject.plan
        assert isinstance(plan, Conv)
        geometry = geometry_of(case)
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
        return run_call(subject, call, keywords, device, seed)

    def plainer(self, case: Case) -> list[Case]:
        free = case._replace(problem=None)
        others = [free._replace(**{name: x}) for name, x in Case._field_defaults.items()]
        # With one group, the input has only as many channels as a filter.
        others = [
            x._replace(input=(x.input[0], x.weight[1] * x.groups, *x.input[2:])) for x in others
        ]
        return [other for other in others if _has_output(other)]

    def sparse(self, case: Case) -> Case:
        return case._replace(epilogue=None, sparse=True)

    def substitutes(self, case: Case) -> list[Case]:
        """Some kernels take only whole vectors of channels, no groups, or only narrow groups."""
        channels, filters = (-(-count // 32) * 32 for count in (case.input[1], case.weight[0]))
        # Each of these has the count of filters, and the channels of one.
        shapes = ((filters, channels), (channels, 1), (channels, 8))
        return [
            case._replace(
                input=(case.input[0], channels, *case.input[2:]),
                weight=(count, width, *case.weight[2:]),
                groups=channels // width,
                problem=None,
            )
            for count, width in shapes
        ]

    def sizes(self, case: Case) -> list[tuple[int, int]]:
        """Returns the input's sizes, and then the number of filters and their taps."""
        steps = [1, case.groups, *[1] * len(case.input[2:])]
        steps += steps[1:]
        return list(zip((*case.input, case.weight[0], *case.weight[2:]), steps, strict=True))

    def resized(self, case: Case, index: int, size: int) -> Case | None:
        sizes = [size if at == index else old for at, (old, _) in enumerate(self.sizes(case))]
        input, (filters, *taps) = sizes[: len(case.input)], sizes[len(case.input) :]
        weight = (filters, input[1] // case.groups, *taps)
        other = case._replace(input=tuple(input), weight=weight, problem=None)
        return other if _has_output(other) else None


def _has_output(case: Case) -> bool:
    return min(geometry_of(case).output_shape(case.input, case.weight)) > 0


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
    sizes = magnitudes(plan, GemmCase(1, 1, depth, case.epilogue))
    a_size, b_size, result_size, alpha = sizes
    seeds = iter(range(32 * seed, 32 * seed + 32, 8))
    masks = _sparse_masks(operator, shapes, seed) if case.sparse else (None, None)
    a = _operand(types.a, shapes[0], a_size, next(seeds), device, masks[0])
    b = _operand(types.b, shapes[1], b_size, next(seeds), device, masks[1])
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


def _sparse_masks(
    operator: str, shapes: list[Shape], seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Deals out the channels or images that are summed. Each keeps all its pixels and taps."""
    (a, b), (a_free, b_free) = shapes, _FREE_AXES[operator]
    depth = b[1 - b_free]
    in_a, in_b = _operands.sparse_masks(a[a_free], b[b_free], depth, seed)
    # An input has the channels of every group, and a filter only those of one.
    in_a = in_a.repeat(1, a[1 - a_free] // depth)
    spatial = (..., *[None] * len(a[2:]))
    return in_a.movedim(0, a_free)[spatial], in_b.movedim(1, b_free)[spatial]


def _operand(
    kind: Type,
    shape: Shape,
    size: float,
    seed: int,
    device: torch.device,
    mask: torch.Tensor | None = None,
) -> Operand:
    host = torch.device("cpu")
    if isinstance(kind, Scheme):
        given, values = _operands.quantized(
            kind, layout.RowMajor, shape, size, seed, host, is_b=False, mask=mask
        )
    else:
        given, values = _operands.plain(kind, layout.RowMajor, shape, size, seed, host, mask)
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
