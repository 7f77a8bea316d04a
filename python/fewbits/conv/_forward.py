"""torch's convolutions with the keywords of linear: checks, memory formats, a quantized result."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch._C import DisableTorchFunctionSubclass

from .._formats.grammar import scheme as parse
from .._ops.kernel import Kernel
from .._ops.operands import ABSENT, handle
from .._ops.problem import Shape
from .._ops.results import default_dtype, new_codes
from .._quant.packing import Buffers, Packing
from .._runtime.arguments import float_dtype
from .._runtime.dispatch import needs_dispatcher
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from ..gemm._calls import Arguments, signature
from ..gemm._operator import Options, plain_values, recipe_for
from . import _gradients  # noqa: F401 (it registers itself)
from ._calls import Prepared, kernel_for, prepare, recall, remember
from ._copies import in_order
from ._geometry import Task, geometry_of, is_channels_last, output_shape
from ._operator import convolution
from ._results import inline_terms, quantized_target

_RANKS = {"conv1d": 3, "conv2d": 4, "conv3d": 5}


class Forward(NamedTuple):
    """A call's arguments. The accumulator is text."""

    function: str
    input: Any
    weight: Any
    bias: Any = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    activation: str | None = None
    residual: Any = None
    out_dtype: torch.dtype | None = None
    out_scheme: object = None
    out_scale: Any = None
    out_zero_point: Any = None
    fast_accum: bool = False
    batch_invariant: bool = False
    accumulator: str | None = None
    seed: torch.Tensor | None = None


class _Settled(NamedTuple):
    options: Options
    task: Task
    input: Any
    bias: Any
    target: tuple[Packing, Buffers] | None
    dtype: torch.dtype  # what the result stands for
    is_batched: bool
    keeps_channels_last: bool


class _Repeat(NamedTuple):
    """All that a call worked out, for the next one like it: that takes as long as a small layer."""

    prepared: Prepared
    packing: Packing | None
    scales: tuple[Any, Any]  # each result gets its own copies; on a GPU the kernel fills them
    dtype: torch.dtype
    order: Shape | None  # of the result, unless its channels stay last


def run(call: Forward) -> Any:
    x, weight, residual = call.input, call.weight, call.residual
    x_key, x_buffers = handle(x)
    weight_key, weight_buffers = handle(weight)
    residual_key, residual_buffers = ABSENT if residual is None else handle(residual)
    bias_key, (bias, _, _) = ABSENT if call.bias is None else handle(call.bias)
    if needs_dispatcher(x_buffers[0], weight_buffers[0], residual_buffers[0], bias):
        return _run_in_steps(call)
    inputs = x_buffers + weight_buffers + residual_buffers
    with DisableTorchFunctionSubclass():
        kinds = (x_key, weight_key, residual_key, bias_key, getattr(x, "dtype", None))
    key = (kinds, signature((*inputs, bias)), _keywords(call))
    try:
        repeat = recall(key)
    except TypeError:
        repeat = False
    if repeat is None:
        repeat = remember(key, _repeat_of(call) or False)
    if not repeat:
        return _run_in_steps(call)

    prepared, packing, (scales, zero_points), dtype, order = repeat
    y: Any
    result: tuple[Any, ...]
    if packing is None:
        y = prepared.allocate()
        result = (y, None, None)
    else:
        renew = torch.clone if x_buffers[0].is_cpu else torch.empty_like
        terms = (None if each is None else renew(each) for each in (scales, zero_points))
        result = Buffers(new_codes(packing, x_buffers[0].device), *terms)
        y = QuantizedTensor(packing, result, dtype)
    prepared.run((x, weight, residual), (*inputs, *result, bias), 1, 1, call.seed)
    return y if order is None else in_order(y, order)


def _keywords(call: Forward) -> tuple[Any, ...]:
    """It has no hash if a scale is a tensor whose value cannot be had at once."""
    keywords: list[Any] = [call.function, call.activation, *call[10:12], *call[14:17]]
    for value in (*call[4:8], call.out_scale, call.out_zero_point):
        if isinstance(value, torch.Tensor):
            is_number = type(value) is torch.Tensor and value.is_cpu and value.numel() == 1
            value = value.item() if is_number else []
        # 1 and 1.0 are equal keys, but not equal zero points.
        keywords += (type(value), tuple(value) if type(value) is list and value else value)
    return tuple(keywords)


def _repeat_of(call: Forward) -> _Repeat | None:
    options, task, x, bias, target, dtype, is_batched, keeps_channels_last = _settle(call)
    if not is_batched or bias is not call.bias or (call.out_scheme is not None and not target):
        return None
    packing, scales = (target[0], target[1][1:]) if target else (None, (None, None))
    terms = None
    if scales[0] is not None and not scales[0].is_cpu:
        # A CUDA graph would go on reading kept scales after they were freed.
        given = call.out_scale, call.out_zero_point
        if (terms := inline_terms(call.function, task, parse(call.out_scheme), *given)) is None:
            return None
    arguments = Arguments(
        x, call.weight, call.residual, bias, None, target and QuantizedTensor(*target, dtype)
    )
    order = None if keeps_channels_last else tuple(range(len(task.shape)))
    prepared = prepare(recipe_for(*options), task, arguments, inline_terms=terms)
    return _Repeat(prepared, packing, scales, dtype, order)


def _run_in_steps(call: Forward) -> Any:
    options, task, x, bias, target, dtype, is_batched, keeps_channels_last = _settle(call)
    y: Any = convolution(options, task, x, call.weight, bias, call.residual, target, call.seed)
    if target:
        y = QuantizedTensor(target[0], target[1]._replace(codes=y), dtype)
    if not keeps_channels_last:
        y = in_order(y, tuple(range(len(task.shape))))
    if not is_batched:
        y = y.squeeze(0)
    if call.out_scheme is None or target:
        return y
    result = quantize(y, call.out_scheme, scale=call.out_scale, zero_point=call.out_zero_point)
    return QuantizedTensor(result._packing, result._buffers, dtype)


def kernel(call: Forward) -> Kernel:
    options, task, x, bias, target, dtype, _, keeps_channels_last = _settle(call)
    out = target and QuantizedTensor(*target, dtype)
    arguments = Arguments(x, call.weight, call.residual, bias, None, out)
    found = kernel_for(recipe_for(*options), task, arguments)
    notes = []
    if not keeps_channels_last and task.shape[1] > 1 and any(size > 1 for size in task.shape[2:]):
        notes.append("the result is copied, since neither input nor weight has its channels last")
    if call.out_scheme is not None and not target:
        notes.append(
            "a second pass quantizes the result; with given scales for the tensor or its channels "
            "this kernel would"
        )
    return dataclasses.replace(found, notes=(*found.notes, *notes))


def _settle(call: Forward) -> _Settled:
    function, x, weight, bias = call[:4]
    if not isinstance(x, torch.Tensor) or not isinstance(weight, torch.Tensor):
        name, wrong = ("weight", weight) if isinstance(x, torch.Tensor) else ("input", x)
        raise TypeError(f"{function}: {name} is a {type(wrong).__name__}; it must be a tensor")
    is_batched = True
    with DisableTorchFunctionSubclass():
        if x.is_nested or x.layout != torch.strided or weight.layout != torch.strided:
            raise TypeError(f"{function}: input or weight is sparse or nested; both must be dense")
        if x.dim() == _RANKS[function] - 1:
            x, is_batched = x.unsqueeze(0), False
        task = _task(function, x.shape, weight.shape, *map(_frozen, call[4:8]))
        is_last = is_channels_last(x.stride()) or is_channels_last(weight.stride())
        dtype, device = default_dtype(x), x.device
    if call.out_dtype is not None:
        dtype = float_dtype(call.out_dtype, f"{function}: out_dtype")
    if type(bias) is QuantizedTensor:
        bias = plain_values(bias)
    target = None
    if call.out_scheme is None:
        if call.out_scale is not None or call.out_zero_point is not None:
            raise ValueError(f"{function}: out_scale and out_zero_point need an out_scheme")
    elif is_batched:
        scales = call.out_scale, call.out_zero_point
        target = quantized_target(function, task, parse(call.out_scheme), *scales, device)
    options = Options(
        function,
        call.activation,
        dtype if call.out_scheme is None else torch.float32,
        *(call.fast_accum, call.batch_invariant, call.accumulator),
    )
    return _Settled(options, task, x, bias, target, dtype, is_batched, is_last)


def _frozen(value: Any) -> Any:
    return tuple(value) if type(value) is list else value


def _task(*arguments: Any) -> Task:
    try:
        return _known_task(*arguments)
    except TypeError:
        # The symbolic sizes of torch.compile have no hash. Any other complaint comes again.
        return _new_task(*arguments)


def _new_task(function: str, input: Shape, weight: Shape, *steps: Any) -> Task:
    rank = _RANKS[function]
    for name, shape in (("input", input), ("weight", weight)):
        if len(shape) != rank:
            counts = f"{rank - 1} or {rank}" if name == "input" else rank
            raise ValueError(
                f"{function}: {name} has the shape {tuple(shape)}, but must have {counts} axes"
            )
    geometry = geometry_of(function, weight, *steps)
    return Task("fprop", geometry, output_shape(function, geometry, input, weight))


_known_task = functools.lru_cache(maxsize=4096, typed=True)(_new_task)
