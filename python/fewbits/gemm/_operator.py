"""linear and matmul as a plan with defaults: called directly, or as a torch operator if need be."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._formats.grammar import scheme as parse
from .._ops.accumulator import running_sum
from .._ops.problem import Activation, Names, Operand, Shape, require_broadcast, result_shape
from .._ops.results import ResultKind, default_dtype, new_codes
from .._quant.given import is_float
from .._quant.packing import Buffers, Packing, packing_of
from .._runtime.arguments import choice, flag, float_dtype
from .._runtime.dispatch import define, needs_dispatcher
from .._tensor import QuantizedTensor
from ._calls import Recipe, multiply
from ._gpu.family import Constraints

_NAMES = {
    "linear": Names("linear", "input", "weight", "residual"),
    "matmul": Names("matmul", "input", "other", "residual"),
    **{name: Names(name, "input", "weight", "residual") for name in ("conv1d", "conv2d", "conv3d")},
}


class Options(NamedTuple):
    function: str
    activation: str | None
    dtype: torch.dtype | None
    fast_accum: bool
    batch_invariant: bool
    accumulator: str | None = None


def activation_of(name: object, function: str) -> Activation:
    if name is None:
        return Activation.none
    return Activation[choice(name, f"{function}: activation", list(Activation.__members__)[1:])]


@functools.lru_cache(maxsize=256)
def recipe_for(*fields: Any) -> Recipe:
    function, activation, dtype, fast_accum, batch_invariant, accumulator = Options(*fields)
    names = _NAMES[function]

    def admit(role: str, x: Any, operand: Operand) -> Operand:
        if not isinstance(x, torch.Tensor) or not x.dtype.is_floating_point:
            raise TypeError(
                f"{function}: {getattr(names, role, role)} holds {operand.label}, but must be a "
                "float tensor or a QuantizedTensor: wrap codes with fewbits.from_codes, or "
                "multiply integers with fewbits.gemm.Gemm"
            )
        return operand

    return Recipe(
        names,
        function == "linear",
        ResultKind(None if dtype is None else float_dtype(dtype, f"{function}: out_dtype")),
        activation_of(activation, function),
        Constraints(
            fast_accum=flag(fast_accum, f"{function}: fast_accum"),
            batch_invariant=flag(batch_invariant, f"{function}: batch_invariant"),
        ),
        admit,
        running_sum(accumulator),
    )


def plain_values(x: torch.Tensor) -> torch.Tensor:
    return x.dequantize(torch.float32) if isinstance(x, QuantizedTensor) else x


def result_dtype(options: Sequence[Any], a: Any, b: Any) -> torch.dtype:
    function, _, dtype, *_ = options
    for name, x in zip(_NAMES[function][1:], (a, b), strict=False):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{function}: {name} is a {type(x).__name__}; it must be a tensor")
    return default_dtype(a) if dtype is None else float_dtype(dtype, f"{function}: out_dtype")


def shape_of_product(function: str, a: Shape, b: Shape) -> Shape:
    if function == "matmul" and len(b) > 1:
        b = (*b[:-2], b[-1], b[-2])
    return result_shape(_NAMES[function], a, b)


def product(
    options: Sequence[Any],
    a: Any,
    b: Any,
    bias: Any = None,
    c: Any = None,
    target: tuple[Packing, Buffers] | None = None,
    seed: torch.Tensor | None = None,
) -> torch.Tensor:
    """The result, or with a target its codes."""
    if needs_dispatcher(
        a._codes if type(a) is QuantizedTensor else a,
        b._codes if type(b) is QuantizedTensor else b,
        c._codes if type(c) is QuantizedTensor else c,
        bias,
    ):
        settled = Options(*options)._replace(dtype=result_dtype(options, a, b))
        d = parts_of_target(target)
        return operator(*parts_of(a), *parts_of(b), *parts_of(c), *d, bias, *settled, seed)
    if target is None:
        return multiply(recipe_for(*options), a, b, c, bias, None, None, 1, 1, seed)
    out = QuantizedTensor(*target, torch.float32)
    multiply(recipe_for(*options), a, b, c, bias, out=out, seed=seed)
    return target[1].codes


# The operator takes each of A, B, C and D as plain tensors and the text of a packing.

PARTS = 6
_ABSENT = (None, None, None, "", (), ())


def _flattened(packing: Packing, buffers: Buffers) -> tuple[Any, ...]:
    return *buffers, str(packing.scheme), packing.shape, packing.order


def parts_of(x: Any) -> tuple[Any, ...]:
    return (
        _flattened(x._packing, x._buffers) if isinstance(x, QuantizedTensor) else (x, *_ABSENT[1:])
    )


def parts_of_target(target: tuple[Packing, Buffers] | None) -> tuple[Any, ...]:
    """Without the codes, which the operator returns."""
    return _ABSENT if target is None else (None, *_flattened(*target)[1:])


def packing_of_parts(parts: Sequence[Any]) -> Packing | None:
    _, _, zero_points, scheme, shape, order = parts
    return packing_of(parse(scheme), shape, order, is_float(zero_points)) if scheme else None


def whole(parts: Sequence[Any]) -> Any:
    if (packing := packing_of_parts(parts)) is None:
        return parts[0]
    buffers = (None if each is None else each.contiguous() for each in parts[:3])
    return QuantizedTensor(packing, Buffers(*buffers), torch.float32)  # type: ignore[arg-type]


def split(arguments: Sequence[Any]) -> tuple[list[Sequence[Any]], Any, Options]:
    """The parts of A, B, C and D, the bias and the options. The last argument is the seed."""
    operands = [arguments[at : at + PARTS] for at in range(0, 4 * PARTS, PARTS)]
    bias, *options = arguments[4 * PARTS : -1]
    return operands, bias, Options(*options)


def _real(*arguments: Any) -> torch.Tensor:
    (a, b, c, d), bias, options = split(arguments)
    out = None
    if packing := packing_of_parts(d):
        out = whole((new_codes(packing, a[0].device), *d[1:]))
    operands = whole(a), whole(b), whole(c), bias
    result = multiply(recipe_for(*options), *operands, out=out, seed=arguments[-1])
    return result if out is None else out._codes


def _fake(*arguments: Any) -> torch.Tensor:
    (a, b, c, d), _, options = split(arguments)
    recipe_for(*options)
    shape = shape_of_product(options.function, shape_of_parts(a), shape_of_parts(b))
    if c[0] is not None:
        require_broadcast(options.function, "residual", shape_of_parts(c), shape)
    if packing := packing_of_parts(d):
        return a[0].new_empty(packing.codes_shape, dtype=torch.uint8)
    return a[0].new_empty(shape, dtype=options.dtype)


def shape_of_parts(parts: Sequence[Any]) -> Shape:
    return tuple(parts[4] if parts[3] else parts[0].shape)


def _schema_of(name: str, values: str) -> str:
    return (
        f"{values} {name}, Tensor? {name}_scales, Tensor? {name}_zero_points, str {name}_scheme, "
        f"SymInt[] {name}_shape, int[] {name}_order"
    )


ARGUMENTS_SCHEMA = (
    f"{_schema_of('a', 'Tensor')}, {_schema_of('b', 'Tensor')}, "
    f"{_schema_of('c', 'Tensor?')}, {_schema_of('d', 'Tensor?')}, Tensor? bias, str function, "
    "str? activation, ScalarType dtype, bool fast_accum, bool batch_invariant, "
    "str? accumulator, Tensor? seed"
)
operator = define(f"_product({ARGUMENTS_SCHEMA}) -> Tensor", _real, _fake)
