"""The interval that each element of a right result lies in.

The product is worked out in int64 or float64, and widened by the error that the plan's sums may
have. Rounding to D's type never reverses an order, so both ends are rounded as D is: overflow and
saturation then need no tolerance of their own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F

from ..._formats import Float, Int, Scheme, Table
from ..._layout import TensorView, zeroed_view
from ..._native import complex_transform, dtype, element, layout, runtime
from ..._ops.quantizing import is_encodable
from ..._tensor import QuantizedTensor, fake_quantize
from ..._tensor.quantize import quantize
from ...conv import Conv
from ...gemm import Gemm
from .._tensors import assert_between, assert_within, fill
from ._epilogues import Interval
from ._operands import Operand, Type, is_complex, is_integer, largest_value, values_of

Plan: TypeAlias = Gemm | Conv
# These are the keyword arguments of a plan's call, which have many types.
Keywords: TypeAlias = dict[str, Any]


class Types(NamedTuple):
    a: Type
    b: Type
    d: Type


def types_of(plan: Plan) -> Types:
    """A plan takes any spelling of its types, and then holds each as a dtype or a scheme."""
    return Types._make((plan.a, plan.b, plan.d))


_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
# No activation is steeper than gelu.
_STEEPEST_SLOPE = 1.13

# Scales, alpha, beta and the additions round at most this often, and so does an activation.
_EPILOGUE_ROUNDINGS = 8
# An fp8 instruction lines up 32 products and the sum so far, and keeps 13 bits below the largest.
_FP8_UNIT, _FP8_DEPTH, _FP8_PROMOTED_EVERY = 2.0**-13, 32, 128


class Sums(NamedTuple):
    """The sums of products that a plan computes, such as a matrix product or a convolution."""

    of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    depth: int  # Each sum has this many products.
    are_whole: bool


class Call(NamedTuple):
    a: Operand
    b: Operand
    c: Operand | None = None
    bias: Operand | None = None
    alpha: float = 1
    beta: float = 1
    group_ends: list[int] | None = None
    sums: Sums | None = None


def before_epilogue(plan: Plan, call: Call, device: torch.device, tolerance: float) -> Interval:
    """Returns the interval of each sum, with `tolerance` added to the plan's own sum error."""
    types = types_of(plan)
    activation = plan.activation and plan.activation.lower()
    keeps_integers = activation in (None, "relu") and plan.epilogue is None
    is_exact = all(map(is_integer, types)) and isinstance(call.alpha, int) and keeps_integers
    is_exact = is_exact and not tolerance
    wide = torch.int64 if is_exact else torch.float64
    a, b = _as_real_matrices(plan, call.a.values.to(wide), call.b.values.to(wide))
    addends = [] if call.c is None else [call.beta * _side_by_side(call.c.values, types.d).to(wide)]
    if call.bias is not None:
        bias = call.bias.values.to(wide)
        addends.append(_with_zero_imaginary(bias).flatten(-2) if is_complex(types.d) else bias)

    sums = call.sums or Sums(
        functools.partial(_product, group_ends=call.group_ends),
        a.shape[-1],
        _is_whole(types.a, call.a, -1) and _is_whole(types.b, call.b, -2),
    )
    y = call.alpha * sums.of(a, b) + sum(addends)
    bound: torch.Tensor | int = 0
    if not is_exact:
        unit = _unit(plan)
        sizes = abs(call.alpha) * _sizes(plan, call, sums)
        bound = (_sum_error(plan, sums, device) + tolerance) * sizes
        bound += _EPILOGUE_ROUNDINGS * unit * (sizes + sum(map(abs, addends)))
        if activation:
            bound = _STEEPEST_SLOPE * bound + _EPILOGUE_ROUNDINGS * unit * y.abs().clamp(min=1)
    if activation:
        y = _ACTIVATIONS[activation](y)
    shape = (*y.shape[:-1], y.shape[-1] // 2, 2) if is_complex(types.d) else y.shape
    return Interval((y - bound).view(shape), (y + bound).view(shape))


def without_overflow(interval: Interval, kind: Type) -> Interval:
    """Lets anything come where a result may lie beyond the type's range."""
    largest = largest_value(kind)
    overflows = (interval.lowest < -largest) | (interval.highest > largest)
    if not overflows.any():
        # The ends of an exact sum stay integers, since float64 lacks some of those.
        return interval
    return Interval(*(end.double().masked_fill(overflows, torch.nan) for end in interval))


def _sizes(plan: Plan, call: Call, sums: Sums) -> torch.Tensor:
    """Returns the sums of the magnitudes of what a kernel may add up."""
    a, b = _as_real_matrices(plan, call.a.sizes.double(), call.b.sizes.double())
    if not _rotations(plan):
        return sums.of(a.abs(), b.abs())
    # In any basis, the product of two norms is at least the sum of the products' magnitudes.
    return (
        sums.of(a.square(), torch.ones_like(b)) * sums.of(torch.ones_like(a), b.square())
    ).sqrt()


def _rotations(plan: Plan) -> list[int]:
    return [x.rotation for x in (plan.a, plan.b) if isinstance(x, Scheme) and x.rotation]


def takes_scales(kind: Type) -> bool:
    """Says whether a result of this type may be given its scales."""
    return isinstance(kind, Scheme) and is_encodable(kind)


def assert_right(
    plan: Plan,
    keywords: Keywords,
    results: list[torch.Tensor | TensorView],
    model: QuantizedTensor | None,
    intervals: list[Interval],
) -> None:
    """Checks what the plan gave for these keywords. `model` has its scales, if they were given."""
    kind = types_of(plan).d
    if isinstance(kind, Scheme) and not takes_scales(kind):
        # Its scales move with the values, so it must be exactly what right floats quantize to.
        floats = results_of(dataclasses.replace(plan, d=dtype.f32), keywords)[0]
        for result, each in zip(results, floats, strict=True):
            assert isinstance(each, torch.Tensor)
            assert_within(values_of(result), values_of(quantize(each, kind)))
        kind, results = dtype.f32, floats
    for result, interval in zip(results, intervals, strict=True):
        values = values_of(result)
        if values.shape != interval.lowest.shape:
            raise AssertionError(
                f"the shape is {tuple(values.shape)}, not {tuple(interval.lowest.shape)}"
            )
        like, is_open = result if model is None else model, interval.lowest.isnan()
        ends = [rounded(end.masked_fill(is_open, 0), kind, like) for end in interval]
        if isinstance(like, QuantizedTensor) and like.scale is not None:
            # One infinite value spoils the scale of its whole block.
            is_open |= ends[0].isnan() & is_open.any()
        assert_between(*(x.masked_fill(is_open, 0) for x in (values, *ends)))


def results_of(plan: Plan, keywords: Keywords) -> list[list[torch.Tensor | TensorView]]:
    """Calls the plan. Returns the results of each entry of an array, or of its one product."""
    found = plan(**keywords)
    entries = found if isinstance(found, list) else [found]
    return [list(each) if isinstance(each, tuple) else [each] for each in entries]


def rounded(values: torch.Tensor, kind: Type, like: torch.Tensor | TensorView) -> torch.Tensor:
    """Rounds the values as a result of that type does, under the scales of `like` if it has any."""
    if isinstance(kind, dtype):
        row = zeroed_view(element.part_of(kind), layout.RowMajor, (1, values.numel()), "cpu")
        fill(row, values.flatten())
        return values_of(row).view(values.shape)
    if not isinstance(like, QuantizedTensor) or like.scheme.block is None:
        return fake_quantize(values, kind)
    scale, zero_point, global_scale = _scales_of(like)
    return fake_quantize(
        values.float(),
        kind,
        scale=scale,
        zero_point=zero_point,
        global_scale=global_scale,
        out_dtype=torch.float64,
    )


def scales_as_keywords(q: QuantizedTensor, device: torch.device) -> dict[str, torch.Tensor]:
    """Returns the keywords that give a plan's result the scales of q."""
    pairs = zip(("out_scale", "out_zero_point", "out_global_scale"), _scales_of(q), strict=True)
    return {name: each.to(device) for name, each in pairs if each is not None}


def _scales_of(q: QuantizedTensor) -> list[torch.Tensor | None]:
    parts = (None if q.scale is None else q.scale.float(), q.zero_point, q.global_scale)
    return [None if part is None else part.cpu() for part in parts]


def _product(a: torch.Tensor, b: torch.Tensor, group_ends: list[int] | None) -> torch.Tensor:
    if group_ends is None:
        return a @ b
    return torch.cat(
        [rows @ each for rows, each in zip(a.tensor_split(group_ends[:-1]), b, strict=True)]
    )


def _as_real_matrices(
    plan: Plan, a: torch.Tensor, b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Torch has no complex integers: x + iy becomes [x y] in A, and [[x y] [-y x]] in B."""
    types = types_of(plan)
    if not isinstance(plan, Gemm) or not is_complex(types.d):
        return a, b
    pairs = []
    for values, kind, transform in (
        (a, types.a, plan.transform_a),
        (b, types.b, plan.transform_b),
    ):
        real, imaginary = (values if is_complex(kind) else _with_zero_imaginary(values)).unbind(-1)
        pairs.append((real, -imaginary if transform is complex_transform.conj else imaginary))
    x, y = pairs[1]
    rows = [torch.stack(row, -1).flatten(-2) for row in ((x, y), (-y, x))]
    return torch.stack(pairs[0], -1).flatten(-2), torch.stack(rows, -2).flatten(-3, -2)


def _with_zero_imaginary(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([values, torch.zeros_like(values)], -1)


def _side_by_side(values: torch.Tensor, kind: Type) -> torch.Tensor:
    return values.flatten(-2) if is_complex(kind) else values


def _unit(plan: Plan) -> float:
    """Returns the relative error of one operation: a whole ULP, since tensor cores truncate."""
    types = types_of(plan)
    parts = [element.part_of(each) for each in (types.a, types.b) if isinstance(each, dtype)]
    is_double = len(parts) == 2 and dtype.f64 in parts and isinstance(types.d, dtype)
    return 2.0**-52 if is_double else 2.0**-23


def _sum_error(plan: Plan, sums: Sums, device: torch.device) -> float:
    """Returns the largest error of a sum, as a share of the sum of its products' magnitudes."""
    types = types_of(plan)
    if sums.are_whole:
        return 0
    k = sums.depth
    # A rotation rounds once for each of its stages, in the product and in the operands' values.
    error = (k + 3 * sum(length.bit_length() for length in _rotations(plan))) * _unit(plan)
    if device.type == "cuda" and _rotations(plan) and types.d is dtype.bf16:
        error += 2.0**-9
    if device.type == "cuda" and _is_fp8(types.a) and _is_fp8(types.b):
        depth = k if plan.fast_accum else min(k, _FP8_PROMOTED_EVERY)
        # Each instruction in a row adds one unit. The truncations inside one vary in sign, and add
        # 8.
        error += (depth / _FP8_DEPTH + 8) * _FP8_UNIT
    return error + weight_rounding(plan, device)


def weight_rounding(plan: Plan, device: torch.device) -> float:
    """Returns the error of one rounding, for weights whose values a 16-bit type lacks."""
    types = types_of(plan)
    has_amx = runtime.active_isa().startswith("amx") and types.d is dtype.bf16
    if (device.type == "cuda" or has_amx) and _may_round_weights(plan):
        return 2.0**-8 if types.a is dtype.bf16 else 2.0**-11
    return 0


def _may_round_weights(plan: Plan) -> bool:
    types = types_of(plan)
    is_long = isinstance(plan.b, Scheme) and (
        isinstance(plan.b.element, Table) or plan.b._is_nested
    )
    return is_long and all(each in (dtype.bf16, dtype.f16) for each in (types.a, types.d))


def _is_whole(kind: Type, operand: Operand, k_axis: int) -> bool:
    """Returns whether it holds integers, under scales that can be applied after the sum."""
    if isinstance(kind, dtype):
        return is_integer(kind)
    scale = operand.scale
    is_plain = isinstance(kind.element, Int) and not (kind._is_nested or kind.rotation)
    return is_plain and (scale is None or scale.shape[k_axis] <= 1)


def _is_fp8(kind: Type) -> bool:
    return isinstance(kind, Scheme) and isinstance(kind.element, Float) and kind.element.bits <= 8
