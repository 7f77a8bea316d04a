"""What linear and matmul do: a plan with defaults, as an operator with gradients where needed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .._arguments import choice, flag, float_dtype
from .._dispatch import define, needs_dispatcher
from .._grammar import scheme as parse
from .._quant.given import is_float
from .._quant.packing import Buffers, Packing, packing_of
from .._quantize import quantize
from .._tensor import QuantizedTensor
from ._calls import Arguments, Recipe, analyse, kernel_for, multiply
from ._gpu.family import Wishes
from ._kernel import Kernel
from ._problem import Activation, Names, Operand, Shape, require_broadcast, result_shape
from ._results import ResultKind, default_dtype, new_codes, quantized_result

_NAMES = {
    "linear": Names("linear", "input", "weight", "residual"),
    "matmul": Names("matmul", "input", "other", "residual"),
}
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


class _Options(NamedTuple):
    function: str
    activation: str | None
    dtype: torch.dtype | None
    fast_accum: bool
    batch_invariant: bool


def activation_of(name: object, function: str) -> Activation:
    if name is None:
        return Activation.none
    return Activation[choice(name, f"{function}: activation", _ACTIVATIONS)]


@functools.lru_cache(maxsize=256)
def _recipe(*fields: Any) -> Recipe:
    function, activation, dtype, fast_accum, batch_invariant = fields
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
        Wishes(
            fast_accum=flag(fast_accum, f"{function}: fast_accum"),
            batch_invariant=flag(batch_invariant, f"{function}: batch_invariant"),
        ),
        admit,
    )


def run(
    function: str,
    a: Any,
    b: Any,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    out_dtype: torch.dtype | None = None,
    out_scheme: object = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Any:
    if bias is not None and getattr(bias, "ndim", 1) > 1:
        bias, residual = _sort_addends(bias, residual)
    options = (function, activation, out_dtype, fast_accum, batch_invariant)
    if out_scheme is None and out_scale is None and out_zero_point is None:
        return _product(options, a, b, bias, residual)
    dtype = _result_dtype(options, a, b)
    target = _quantized_target(function, a, b, out_scheme, out_scale, out_zero_point)
    if target is not None:
        codes = _product(options, a, b, bias, residual, target)
        return QuantizedTensor(target[0], target[1]._replace(codes=codes), dtype)
    wide = _product(_widened(options), a, b, bias, residual)
    result = quantize(wide, out_scheme, scale=out_scale, zero_point=out_zero_point)
    return QuantizedTensor(result._packing, result._buffers, dtype)


def kernel(
    function: str,
    a: Any,
    b: Any,
    bias: Any,
    *,
    activation: str | None = None,
    residual: Any = None,
    out_dtype: torch.dtype | None = None,
    out_scheme: object = None,
    out_scale: Any = None,
    out_zero_point: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Kernel:
    if getattr(bias, "ndim", 1) > 1:
        bias, residual = _sort_addends(bias, residual)
    options, out = (function, activation, out_dtype, fast_accum, batch_invariant), None
    if out_scheme is not None or out_scale is not None or out_zero_point is not None:
        dtype = _result_dtype(options, a, b)
        target = _quantized_target(function, a, b, out_scheme, out_scale, out_zero_point)
        options, out = _widened(options), target and QuantizedTensor(*target, dtype)
    recipe = _recipe(*options)
    device, _, problem = analyse(recipe, Arguments(a, b, residual, bias, None, out))
    return kernel_for(recipe, problem, device)


def _sort_addends(bias: torch.Tensor, residual: Any) -> tuple[Any, Any]:
    """A kernel's bias is one row. A bias with more joins the residual."""
    if all(size == 1 for size in bias.shape[:-1]):
        return bias.reshape(bias.shape[-1]), residual
    if residual is None:
        return None, bias
    return None, bias + _plain(residual).to(torch.promote_types(bias.dtype, torch.float32))


def _plain(x: torch.Tensor) -> torch.Tensor:
    return x.dequantize(torch.float32) if isinstance(x, QuantizedTensor) else x


def _widened(options: Sequence[Any]) -> _Options:
    return _Options(*options)._replace(dtype=torch.float32)


def _result_dtype(options: Sequence[Any], a: Any, b: Any) -> torch.dtype:
    function, _, dtype, *_ = options
    for name, x in zip(_NAMES[function][1:], (a, b), strict=False):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{function}: {name} is a {type(x).__name__}; it must be a tensor")
    return default_dtype(a) if dtype is None else float_dtype(dtype, f"{function}: out_dtype")


def _result_shape(function: str, a: Shape, b: Shape) -> Shape:
    if function == "matmul" and len(b) > 1:
        b = (*b[:-2], b[-1], b[-2])
    return result_shape(_NAMES[function], a, b)


def _quantized_target(
    function: str, a: Any, b: Any, scheme: object, scale: Any, zero_point: Any
) -> tuple[Packing, Buffers] | None:
    if scheme is None:
        raise ValueError(f"{function}: out_scale and out_zero_point need an out_scheme")
    shape = _result_shape(function, a.shape, b.shape)
    return quantized_result(function, parse(scheme), scale, zero_point, shape, a.device)


def _product(
    options: Sequence[Any],
    a: Any,
    b: Any,
    bias: Any = None,
    c: Any = None,
    target: tuple[Packing, Buffers] | None = None,
) -> torch.Tensor:
    """The result, or with a target its codes."""
    if needs_dispatcher(
        a._codes if isinstance(a, QuantizedTensor) else a,
        b._codes if isinstance(b, QuantizedTensor) else b,
        c._codes if isinstance(c, QuantizedTensor) else c,
        bias,
    ):
        settled = _Options(*options)._replace(dtype=_result_dtype(options, a, b))
        if isinstance(bias, QuantizedTensor):
            bias = _plain(bias)
        d = _ABSENT if target is None else (None, *_flattened(*target)[1:])
        return _operator(*_parts(a), *_parts(b), *_parts(c), *d, bias, *settled)
    if target is None:
        return multiply(_recipe(*options), a, b, c, bias)
    multiply(_recipe(*options), a, b, c, bias, None, QuantizedTensor(*target, torch.float32))
    return target[1].codes


# The operator takes each of A, B, C and D as plain tensors and the text of a packing.

_PARTS = 6
_ABSENT = (None, None, None, "", (), ())


def _flattened(packing: Packing, buffers: Buffers) -> tuple[Any, ...]:
    return *buffers, str(packing.scheme), packing.shape, packing.order


def _parts(x: Any) -> tuple[Any, ...]:
    return (
        _flattened(x._packing, x._buffers) if isinstance(x, QuantizedTensor) else (x, *_ABSENT[1:])
    )


def _packing(parts: Sequence[Any]) -> Packing | None:
    _, _, zero_points, scheme, shape, order = parts
    return packing_of(parse(scheme), shape, order, is_float(zero_points)) if scheme else None


def _whole(parts: Sequence[Any]) -> Any:
    if (packing := _packing(parts)) is None:
        return parts[0]
    buffers = (None if each is None else each.contiguous() for each in parts[:3])
    return QuantizedTensor(packing, Buffers(*buffers), torch.float32)  # type: ignore[arg-type]


def _split(arguments: Sequence[Any]) -> tuple[list[Sequence[Any]], Any, _Options]:
    """The parts of A, B, C and D, the bias and the options."""
    operands = [arguments[at : at + _PARTS] for at in range(0, 4 * _PARTS, _PARTS)]
    bias, *options = arguments[4 * _PARTS :]
    return operands, bias, _Options(*options)


def _real(*arguments: Any) -> torch.Tensor:
    (a, b, c, d), bias, options = _split(arguments)
    out = None
    if packing := _packing(d):
        out = _whole((new_codes(packing, a[0].device), *d[1:]))
    result = multiply(_recipe(*options), _whole(a), _whole(b), _whole(c), bias, None, out)
    return result if out is None else out._codes


def _fake(*arguments: Any) -> torch.Tensor:
    (a, b, c, d), _, options = _split(arguments)
    _recipe(*options)
    shape = _result_shape(options.function, _shape(a), _shape(b))
    if c[0] is not None:
        require_broadcast(options.function, "residual", _shape(c), shape)
    if packing := _packing(d):
        return a[0].new_empty(packing.codes_shape, dtype=torch.uint8)
    return a[0].new_empty(shape, dtype=options.dtype)


def _shape(parts: Sequence[Any]) -> Shape:
    return tuple(parts[4] if parts[3] else parts[0].shape)


def _save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.others = [None if isinstance(each, torch.Tensor) else each for each in inputs]
    ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in inputs))


def _gradients(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    inputs = [other if saved is None else saved for saved, other in pairs]
    operands, bias, options = _split(inputs)
    a, b, c = map(_whole, operands[:3])
    linear = options._replace(activation=None)
    if options.activation:
        # Worked out again, so that the forward pass writes one tensor and keeps none.
        wide = linear._replace(dtype=torch.promote_types(gradient.dtype, torch.float32))
        before = _product(wide, a, b, bias, c)
        _, pull_back = torch.func.vjp(_ACTIVATIONS[options.activation.lower()], before)[:2]
        gradient = pull_back(gradient.to(before.dtype))[0].to(gradient.dtype)

    results: list[torch.Tensor | None] = [None] * len(inputs)
    for index in (2 * _PARTS, 4 * _PARTS):
        if ctx.needs_input_grad[index]:
            results[index] = gradient.sum_to_size(inputs[index].shape).to(inputs[index].dtype)
    wanted = ctx.needs_input_grad[0], ctx.needs_input_grad[_PARTS]
    results[0], results[_PARTS] = _operand_gradients(linear, a, b, gradient, *wanted)
    return tuple(results)


def _operand_gradients(
    options: _Options, a: Any, b: Any, gradient: torch.Tensor, of_a: bool, of_b: bool
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """A quantized operand is used as it is: only the gradient is ever transposed."""
    a_shape, b_shape, is_linear = a.shape, b.shape, options.function == "linear"
    if b.dim() == 1:
        b, gradient, is_linear = _plain(b).unsqueeze(0), gradient.unsqueeze(-1), True
    if a.dim() == 1:
        a, gradient = _plain(a).unsqueeze(0), gradient.unsqueeze(-2)
    a_gradient = b_gradient = None
    if of_a:
        flipped = options._replace(function="matmul" if is_linear else "linear")
        a_gradient = _summed(flipped, gradient, b, a.shape, a.dtype).view(a_shape)
    if of_b:
        if b.dim() == 2 and not isinstance(a, QuantizedTensor):
            a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)
        as_weight = b if is_linear else b.mT
        plain = options._replace(function="matmul")
        b_gradient = _summed(plain, gradient.mT, a, as_weight.shape, b.dtype)
        b_gradient = (b_gradient if is_linear else b_gradient.mT).reshape(b_shape)
    return a_gradient, b_gradient


def _summed(options: _Options, x: Any, y: Any, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """A product, added up over the batch axes that `shape` was broadcast along."""
    is_whole = x.shape[:-2] == shape[:-2] and dtype.itemsize > 1
    wide = dtype if is_whole or dtype is torch.float64 else torch.float32
    return _product(options._replace(dtype=wide), x, y).sum_to_size(shape).to(dtype)


def _schema_of(name: str, values: str) -> str:
    return (
        f"{values} {name}, Tensor? {name}_scales, Tensor? {name}_zero_points, str {name}_scheme, "
        f"SymInt[] {name}_shape, int[] {name}_order"
    )


_operator = define(
    f"_product({_schema_of('a', 'Tensor')}, {_schema_of('b', 'Tensor')}, "
    f"{_schema_of('c', 'Tensor?')}, {_schema_of('d', 'Tensor?')}, Tensor? bias, str function, "
    "str? activation, ScalarType dtype, bool fast_accum, bool batch_invariant) -> Tensor",
    _real,
    _fake,
)
torch.library.register_autograd(_operator, _gradients, setup_context=_save)
