"""Says what the functions between a network's layers do with an 8-bit activation.

A result stays packed if each of its values has a code under the same scales. Any other is plain.
Torch would take pooling, padding and upsampling apart before a subclass saw them, so each of those
has an operator of ours that a tracer records whole.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .._quant import Packing, Shape
from .._quant.activations import Windows, is_activation, is_direct
from .._runtime import define_composite, records_whole_calls
from .._tensor import FUNCTIONS, OPERATORS, QuantizedTensor, has_gradient, recoding, spatial
from .._tensor.gradients import straight_through
from .operations import handles, on_values

aten = torch.ops.aten
Tensor = torch.Tensor
Sizes = int | Sequence[int]
Plain = Callable[[Tensor], Tensor]


def _check(function: str, *tensors: object) -> None:
    """A model's weight is refused too, and is then decoded as for any other function."""
    for q in tensors:
        if isinstance(q, QuantizedTensor) and (q._is_weight or not is_activation(q.scheme)):
            raise NotImplementedError(
                f"{function} takes 8-bit integers, e4m3 or e5m2, with float32 scales for the "
                f"tensor or its channels, but got {'the weight ' * q._is_weight}{q!r}: call "
                ".dequantize() first"
            )


# Elementwise functions.


@handles(OPERATORS, aten.relu.default)
def _relu(q: QuantizedTensor) -> Tensor:
    _check("relu", q)
    return recoding.relu(q)


@handles(OPERATORS, aten.relu_.default)
def _relu_(q: QuantizedTensor) -> Tensor:
    _check("relu_", q)
    return recoding.relu_(q)


@handles(OPERATORS, aten.hardtanh.default)
def _hardtanh(q: QuantizedTensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    _check("hardtanh", q)
    return recoding.floats_of("clamp", [q], float(min_val), float(max_val), dtype=q.dtype)


@handles(OPERATORS, aten.hardtanh_.default)
def _hardtanh_(q: QuantizedTensor, *_: object) -> Tensor:
    raise NotImplementedError(
        f"hardtanh and relu6 cannot work in place on {q!r}, which may have no codes for their "
        "limits: pass inplace=False for floats, or call fewbits.quantize with them as the prologue"
    )


@handles(OPERATORS, aten.add.Tensor)
def _add(a: Tensor, b: Tensor | float, *, alpha: float = 1) -> Tensor:
    _check("add", a, b)
    dtype = torch.result_type(a, b)
    if not isinstance(b, Tensor):
        return recoding.floats_of("add", [a], b * alpha, dtype=dtype)
    if alpha != 1:
        b = (b.dequantize(torch.float32) if isinstance(b, QuantizedTensor) else b.float()) * alpha
    return recoding.floats_of("add", [a, b], dtype=dtype)


@handles(OPERATORS, aten.add_.Tensor)
def _add_(a: Tensor, b: Tensor | float, *, alpha: float = 1) -> Tensor:
    quantized = [q for q in (a, b) if isinstance(q, QuantizedTensor)]
    if any(q._is_weight or not is_activation(q.scheme) for q in quantized):
        return NotImplemented
    if not isinstance(a, QuantizedTensor):
        return a.add_(quantized[0].dequantize(torch.float32), alpha=alpha)
    raise NotImplementedError(
        f"+= cannot work in place on {a!r}, which may have no codes for the sums: write a = a + b "
        "for floats, or call fewbits.quantize with the sum as the prologue"
    )


for _operator in (aten.threshold_backward.default, aten.hardtanh_backward.default):
    OPERATORS[_operator] = on_values(_operator)


# Functions of the spatial axes.


def _applied(
    name: str, q: QuantizedTensor, plain: Plain, packed: Callable[[], Tensor] | None
) -> Tensor:
    """`plain` is the function on floats, and `packed` does the same on codes, if it can."""
    if not q._is_weight:
        _check(name, q)
    if q._is_weight or packed is None:
        return plain(q.dequantize(None if q._is_weight else torch.float32)).to(q.dtype)
    return straight_through(plain(q.dequantize()), packed) if has_gradient(q) else packed()


def _shape_after(plain: Plain, shape: Shape) -> Shape:
    """Has torch work out what one sample's shape becomes, and raise its own errors.

    It gets an empty batch, because its meta functions take seconds to import.
    """
    return tuple(plain(torch.empty(0, *shape, device="cpu")).shape[1:])


def _defined(schema: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    operator = define_composite(f"{schema} -> Tensor", function)

    def call(*arguments: object) -> Tensor:
        return operator(*arguments) if records_whole_calls() else function(*arguments)

    return call


def _listed(sizes: Any) -> list[Any]:
    return list(sizes) if isinstance(sizes, (list, tuple)) else [sizes]


def plain_pooling(name: str, options: Sequence[Any], x: Tensor) -> Tensor:
    kernel, stride, padding, dilation, ceil_mode, counts_padding, divisor = options
    function = getattr(F, name)
    if name.startswith("adaptive"):
        return function(x, kernel)
    if name.startswith("max"):
        return function(x, kernel, stride, padding, dilation, ceil_mode)
    divisors = [] if divisor is None else [divisor]
    return function(x, kernel, stride, padding, ceil_mode, counts_padding, *divisors)


@functools.lru_cache(maxsize=1024)
def _windows_of(name: str, options: Sequence[Any], shape: Shape, dtype: torch.dtype) -> Windows:
    kernel, stride, padding, dilation, _, counts_padding, divisor = options
    count = int(name[-2])
    if len(shape) not in (count + 1, count + 2):
        raise ValueError(f"{name}: input has {len(shape)} axes, not {count + 1} or {count + 2}")
    plain = functools.partial(plain_pooling, name, options)
    pooled = _shape_after(plain, shape[-count - 1 :])[1:]
    taps = (0,) if name.startswith("adaptive") else kernel
    taps, stride, padding, dilation = (
        each * (count // len(each)) for each in (taps, stride, padding, dilation)
    )
    result = recoding.kernel_dtype(dtype) if "avg" in name else None
    return Windows(pooled, taps, stride, padding, dilation, result, counts_padding, divisor or 0)


@functools.lru_cache(maxsize=1024)
def _planned_pooling(
    name: str, options: Sequence[Any], packing: Packing, dtype: torch.dtype, device: torch.device
) -> Callable[[QuantizedTensor], Tensor] | None:
    """Returns the function that pools such a tensor, if that takes nothing but the kernel."""
    windows = _windows_of(name, options, packing.shape, dtype)
    if not is_activation(packing.scheme) or windows.dtype not in (None, dtype):
        return None
    return spatial.planned_pooling(packing, windows, device)


def _pool(q: QuantizedTensor, name: str, *given: Any) -> Tensor:
    options = tuple([tuple(each) if isinstance(each, list) else each for each in given])
    with torch._C.DisableTorchFunctionSubclass():
        packing, dtype, codes, is_learning = q._packing, q.dtype, q._codes, q.requires_grad
    is_plain_call = not (is_learning or q._is_weight) and is_direct(codes)
    if is_plain_call and (run := _planned_pooling(name, options, packing, dtype, codes.device)):
        return run(q)
    try:
        windows = _windows_of(name, options, packing.shape, dtype)
    except TypeError:
        # The symbolic sizes of torch.compile have no hash.
        windows = _windows_of.__wrapped__(name, options, packing.shape, dtype)

    def packed() -> Tensor:
        y = spatial.pool(q, windows)
        return y if windows.dtype in (None, dtype) else y.to(dtype)

    suits = not spatial.has_scales_along(packing, range(-len(windows.taps), 0))
    plain = functools.partial(plain_pooling, name, options)
    return _applied(name, q, plain, packed if suits else None)


_pooled = _defined(
    "pool(Tensor q, str function, SymInt[] kernel, SymInt[] stride, SymInt[] padding, "
    "SymInt[] dilation, bool ceil_mode, bool count_include_pad, int? divisor)",
    _pool,
)


def _handle_pooling(count: int) -> None:
    maximum, average = f"max_pool{count}d", f"avg_pool{count}d"

    @handles(FUNCTIONS, getattr(F, maximum), getattr(torch, maximum))
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,  # Torch calls another function if it is set.
    ) -> Tensor:
        sizes = _sliding(kernel_size, stride, padding, dilation)
        return _pooled(input, maximum, *sizes, ceil_mode, False, None)

    @handles(FUNCTIONS, getattr(F, average))
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        sizes = _sliding(kernel_size, stride, padding, 1)
        return _pooled(input, average, *sizes, ceil_mode, count_include_pad, divisor_override)

    def handle_adaptive(name: str) -> None:
        @handles(FUNCTIONS, getattr(F, name))
        def adaptive(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
            is_list = isinstance(output_size, (list, tuple))
            sizes = list(output_size) if is_list else [output_size] * count
            sizes = [input.shape[i - len(sizes)] if n is None else n for i, n in enumerate(sizes)]
            return _pooled(input, name, sizes, [1], [0], [1], False, False, None)

    handle_adaptive(f"adaptive_{maximum}")
    handle_adaptive(f"adaptive_{average}")


def _sliding(kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes) -> list[Any]:
    strides = [] if stride is None else _listed(stride)
    return [_listed(kernel), strides or _listed(kernel), _listed(padding), _listed(dilation)]


for _count in (1, 2, 3):
    _handle_pooling(_count)


def _pad(q: QuantizedTensor, pad: Sequence[int], mode: str, value: float | None) -> Tensor:
    def plain(x: Tensor) -> Tensor:
        return F.pad(x, pad, mode, value)

    packing = q._packing
    if len(pad) % 2 or len(pad) > 2 * len(packing.shape):
        raise ValueError(f"pad: {list(pad)} must have two numbers for each of some axes of {q!r}")
    changed = [-1 - i // 2 for i, amount in enumerate(pad) if amount != 0]
    packed = None
    if packing.shape and not spatial.has_scales_along(packing, changed):
        if mode != "constant":
            packed = functools.partial(spatial.moved, q, plain)
        elif not value and recoding.holds_zero(packing):
            shape = _shape_after(plain, packing.shape)
            packed = functools.partial(spatial.padded_with_zero, q, pad, shape)
    return _applied("pad", q, plain, packed)


_padded = _defined("pad(Tensor q, SymInt[] pad, str mode, float? value)", _pad)


@handles(FUNCTIONS, F.pad, torch._C._nn.pad)
def _pad_function(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    return _padded(input, list(pad), mode, value)


def _interpolate(q: QuantizedTensor, size: Any, factors: Any, mode: str, *options: Any) -> Tensor:
    def plain(x: Tensor) -> Tensor:
        return F.interpolate(x, size, factors, mode, *options)

    axes = range(2, len(q._packing.shape))
    only_copies = mode.startswith("nearest") and not spatial.has_scales_along(q._packing, axes)
    packed = functools.partial(spatial.moved, q, plain) if only_copies else None
    return _applied("interpolate", q, plain, packed)


_interpolated = _defined(
    "interpolate(Tensor q, SymInt[]? size, float[]? scale_factor, str mode, bool? align_corners, "
    "bool? recompute_scale_factor, bool antialias)",
    _interpolate,
)


@handles(FUNCTIONS, F.interpolate)
def _interpolate_function(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    sizes, factors = [
        each if each is None or isinstance(each, (list, tuple)) else [each] * (input.dim() - 2)
        for each in (size, scale_factor)
    ]
    options = align_corners, recompute_scale_factor, antialias
    return _interpolated(input, sizes, factors, mode, *options)
