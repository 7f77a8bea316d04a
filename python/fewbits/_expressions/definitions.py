"""Defines torch's elementwise functions by the operations that kernels have.

Each definition takes the arguments of torch's function of that name. Its first one is always a
`Value`, and a `TypeError` or a `ValueError` says which arguments cannot be fused.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import torch

from .._formats import changed, scheme as parse
from .program import Op, Operand, Rounding, Value

Definition = TypeVar("Definition", bound=Callable[..., object])

DEFINITIONS: dict[str, Callable[..., object]] = {}
_FLOAT32_MAX = torch.finfo(torch.float32).max
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def defines(names: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        DEFINITIONS.update(dict.fromkeys(names.split(), definition))
        return definition

    return register


def _direct(op: Op) -> Callable[[Value], Value]:
    return lambda input: input.apply(op)


exp, expm1, log, log1p = map(_direct, (Op.Exp, Op.Expm1, Op.Log, Op.Log1p))
sqrt, sigmoid, tanh, ndtr = map(_direct, (Op.Sqrt, Op.Sigmoid, Op.Tanh, Op.NormalCdf))
sin, cos, atan, trunc = map(_direct, (Op.Sin, Op.Cos, Op.Atan, Op.Truncate))


def maximum(input: Value, other: Operand) -> Value:
    return input.apply(Op.Maximum, other)


def minimum(input: Value, other: Operand) -> Value:
    return input.apply(Op.Minimum, other)


def copysign(input: Value, other: Operand) -> Value:
    return input.apply(Op.CopySign, other)


# Arithmetic.


@defines("add")
def add(input: Value, other: Operand, *, alpha: float = 1) -> Value:
    if input.is_truth and input.builder.value(other).is_truth:
        return logical_or(input, other)
    return input + (other if alpha == 1 else other * alpha)


@defines("sub subtract")
def sub(input: Value, other: Operand, *, alpha: float = 1) -> Value:
    return input - (other if alpha == 1 else other * alpha)


@defines("mul multiply")
def mul(input: Value, other: Operand) -> Value:
    is_truth = input.is_truth and input.builder.value(other).is_truth
    return (input * other).as_truth() if is_truth else input * other


@defines("truediv div divide true_divide")
def div(input: Value, other: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode not in (None, "trunc"):
        raise ValueError(f"rounding_mode is {rounding_mode!r}; write torch.floor(a / b)")
    return trunc(input / other) if rounding_mode else input / other


@defines("pow")
def power(input: Value, exponent: Operand) -> Value:
    if isinstance(exponent, Value) or (exponent % 1 and abs(exponent) != 0.5) or abs(exponent) > 16:
        return input.apply(Op.Power, exponent)
    if exponent < 0:
        return 1 / power(input, -exponent)
    if exponent in (0, 0.5, 1):
        return sqrt(input) if exponent == 0.5 else input if exponent else input.builder.value(1)
    half = power(input, exponent // 2)
    return half * half * input if exponent % 2 else half * half


@defines("floor")
def floor(input: Value) -> Value:
    return (trunc(input) > input).where(trunc(input) - 1, trunc(input))


@defines("clamp clip")
def clamp(input: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    input = input if min is None else maximum(input, min)
    return input if max is None else minimum(input, max)


@defines("nan_to_num")
def nan_to_num(
    input: Value, nan: float | None = 0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    y = input.equals(math.inf).where(_FLOAT32_MAX if posinf is None else posinf, input)
    y = input.equals(-math.inf).where(-_FLOAT32_MAX if neginf is None else neginf, y)
    return input.equals(input).where(y, nan or 0)


@defines("sinh")
def sinh(input: Value) -> Value:
    rest = expm1(abs(input))
    return copysign((abs(input) > 10).where(cosh(input), (rest + rest / (rest + 1)) * 0.5), input)


@defines("cosh")
def cosh(input: Value) -> Value:
    # Halving the argument keeps the result finite for as long as it can be.
    root = exp(abs(input) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


# Truth values.


def _truth(x: Value) -> Value:
    return x if x.is_truth else logical_not(x.equals(0))


@defines("invert logical_not bitwise_not")
def logical_not(input: Value) -> Value:
    return input.equals(0)


@defines("and_ logical_and bitwise_and")
def logical_and(input: Value, other: Operand) -> Value:
    return input.where(_truth(input.builder.value(other)), 0).as_truth()


@defines("or_ logical_or bitwise_or")
def logical_or(input: Value, other: Operand) -> Value:
    return input.where(1, _truth(input.builder.value(other))).as_truth()


@defines("xor logical_xor bitwise_xor")
def logical_xor(input: Value, other: Operand) -> Value:
    return logical_not(_truth(input).equals(_truth(input.builder.value(other))))


@defines("where")
def where(condition: Value, input: Operand, other: Operand) -> Value:
    y = condition.where(input, other)
    return y.as_truth() if all(y.builder.value(x).is_truth for x in (input, other)) else y


# Activations.


@defines("relu")
def relu(input: Value) -> Value:
    return maximum(input, 0)


@defines("gelu")
def gelu(input: Value, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    if approximate == "none":
        return input * ndtr(input)
    slope = math.sqrt(8 / math.pi)
    return input * sigmoid(input * (input * input * (0.044715 * slope) + slope))


@defines("softplus")
def softplus(input: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = input if beta == 1 else input * beta
    y = relu(scaled) + log1p(exp(-abs(scaled)))
    return (scaled > threshold).where(input, y if beta == 1 else y / beta)


@defines("elu")
def elu(input: Value, alpha: float = 1) -> Value:
    return (input > 0).where(input, expm1(input) * alpha)


@defines("hardsigmoid")
def hardsigmoid(input: Value) -> Value:
    return clamp(input + 3, 0, 6) / 6


@defines("leaky_relu")
def leaky_relu(input: Value, negative_slope: float = 0.01) -> Value:
    return (input > 0).where(input, input * negative_slope)


# Roundings.


@defines("fake_quantize")
def fake_quantize(
    x: Value,
    scheme: str,
    *,
    scale: Operand | None = None,
    zero_point: Operand | None = None,
    rounding: str | None = None,
    overflow: str | None = None,
    clip_grad: bool = False,
) -> Value:
    found = parse(scheme)
    if not found._is_elementwise or found.global_scale:
        raise ValueError(f"{found} has nested levels, a rotation or a global scale")
    if (found.block is not None or zero_point is not None) and scale is None:
        raise ValueError(f"{found} would derive its scales; give it a scale")
    if found.zero_point and zero_point is None:
        raise ValueError(f"{found} would derive its zero points; give it a zero_point")
    if str(rounding).lower() == "stochastic":
        raise ValueError("its rounding is stochastic")
    if scale is not None:
        if not isinstance(scale, Value) and not 0 <= scale <= _FLOAT32_MAX:
            raise ValueError(f"scale is {scale}, but must be finite and not negative")
        found = changed(
            found, block="tensor", zero_point=found.zero_point or zero_point is not None
        )
    roundings = x.builder.roundings
    which = roundings.setdefault(Rounding(str(found), rounding, overflow), len(roundings))
    operands = (1 if scale is None else scale), (0 if zero_point is None else zero_point)
    return x.builder.apply(Op.FakeQuantize, x, *operands, which=which)


@defines("to type")
def to(input: Value, dtype: torch.dtype | Value) -> Value:
    if isinstance(dtype, Value):
        dtype = torch.bool if dtype.is_truth else torch.float32
    if dtype is torch.bool:
        return _truth(input)
    if dtype is torch.float32:
        return Value(input.builder, input.index)
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"it casts to {dtype}; use fewbits.fake_quantize, or torch.trunc")
    return fake_quantize(input, "f16" if dtype is torch.float16 else "bf16", overflow="special")


_SHORT: dict[str, Callable[..., object]] = {
    "neg negative": lambda input: -input,
    "pos positive clone contiguous detach": lambda input: input,
    "abs absolute": lambda input: abs(input),
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1 / input,
    "sign sgn": lambda input: (input > 0) - (input < 0),
    "copysign": copysign,
    "maximum": maximum,
    "minimum": minimum,
    "clamp_min": lambda input, min: maximum(input, min),
    "clamp_max": lambda input, max: minimum(input, max),
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: add(
        input, tensor1 * tensor2, alpha=value
    ),
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: add(
        input, tensor1 / tensor2, alpha=value
    ),
    "round": _direct(Op.Round),
    "trunc fix": trunc,
    "ceil": lambda input: -floor(-input),
    "frac": lambda input: input - trunc(input),
    "lt less": lambda input, other: input < other,
    "le less_equal": lambda input, other: input <= other,
    "gt greater": lambda input, other: input > other,
    "ge greater_equal": lambda input, other: input >= other,
    "eq": lambda input, other: input.equals(other),
    "ne not_equal": lambda input, other: logical_not(input.equals(other)),
    "isnan": lambda input: logical_not(input.equals(input)),
    "isinf": lambda input: abs(input).equals(math.inf),
    "isfinite": lambda input: abs(input) < math.inf,
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "zeros_like": lambda input: input.builder.value(0),
    "ones_like": lambda input: input.builder.value(1),
    "full_like": lambda input, fill_value: input.builder.value(fill_value),
    "float": lambda input: to(input, torch.float32),
    "half": lambda input: to(input, torch.float16),
    "bfloat16": lambda input: to(input, torch.bfloat16),
    "bool": _truth,
    "type_as": to,
    "sqrt": sqrt,
    "rsqrt": lambda input: 1 / sqrt(input),
    "exp": exp,
    "exp2": _direct(Op.Exp2),
    "expm1": expm1,
    "log": log,
    "log2": _direct(Op.Log2),
    "log10": lambda input: log(input) / math.log(10),
    "log1p": log1p,
    "sin": sin,
    "cos": cos,
    "tan": lambda input: sin(input) / cos(input),
    "atan arctan": atan,
    "asin arcsin": lambda input: atan(input / sqrt((1 - input) * (1 + input))),
    "acos arccos": lambda input: 2 * atan(sqrt((1 - input) / (1 + input))),
    "tanh": tanh,
    "atanh arctanh": lambda input: copysign(log1p(2 * abs(input) / (1 - abs(input))) * 0.5, input),
    "erf": _direct(Op.Erf),
    "erfc": lambda input: 2 * ndtr(input * -math.sqrt(2)),
    "ndtr": ndtr,
    "sigmoid expit": sigmoid,
    "relu6": lambda input: clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1, max_val=1: clamp(input, min_val, max_val),
    "silu": lambda input: input * sigmoid(input),
    "mish": lambda input: input * tanh(softplus(input)),
    "hardswish": lambda input: input * hardsigmoid(input),
    "selu": lambda input: _SELU_SCALE * elu(input, _SELU_ALPHA),
    "celu": lambda input, alpha=1: (input > 0).where(input, expm1(input / alpha) * alpha),
    "softsign": lambda input: input / (1 + abs(input)),
    "logsigmoid": lambda input: minimum(input, 0) - log1p(exp(-abs(input))),
    "threshold": lambda input, threshold, value: (input <= threshold).where(value, input),
    "hardshrink": lambda input, lambd=0.5: (abs(input) <= lambd).where(0, input),
    "softshrink": lambda input, lambd=0.5: input - clamp(input, -lambd, lambd),
    "tanhshrink": lambda input: input - tanh(input),
}
for _names, _definition in _SHORT.items():
    defines(_names)(_definition)
