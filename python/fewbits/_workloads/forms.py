"""The ways in which a workload's product may be called. Each has kernels of its own."""

import functools
from collections.abc import Callable

import torch

from .._ops import Call, Request
from .._tensor.quantize import quantize
from .._torch.products import _GROUPED
from ..gemm._matmul import MATMUL
from ..nn._layers.experts.gates import Columns, Gate
from ..nn._layers.experts.projection import Projection
from ..nn._layers.inputs import product_of
from ..nn._layers.kinds import Kind
from .workload import InExperts, Workload

# It takes the plain input. The call's other tensors are on the same device, and hold no values.
Form = Callable[[torch.Tensor], Request]


def forms_of(workload: Workload) -> list[Form]:
    if workload.choices or (workload.experts and not workload.in_model):
        return [functools.partial(workload.request, workload.plan())]
    if workload.in_model and workload.in_model.experts:
        return _of_fused_experts(workload, workload.in_model.experts)
    if workload.experts:
        return [functools.partial(_as_experts, workload)]
    forms = [_as_layer]
    if workload.input and not workload.in_model:
        forms += [_with_in_scheme, _after_quantize]
    return [functools.partial(form, workload) for form in forms]


def _call(workload: Workload, x: torch.Tensor) -> Call:
    place = x.device.type
    return Call(x, workload.empty_weight(place), bias=workload.empty_bias(place))


def _as_layer(workload: Workload, x: torch.Tensor) -> Request:
    call, quantizer = _call(workload, x), workload.quantizer
    if workload.kind is Kind.TRANSPOSED:
        # transformers' Conv1D calls addmm.
        a = quantizer.quantized(x, None, as_codes=True) if quantizer else x
        return MATMUL, Call(a, call.b, call.bias), {}
    if quantizer is None:
        return product_of(workload.window), call, workload.steps
    scale, zero_point, global_scale = quantizer.scales_for(x)
    call = call._replace(in_scale=scale, in_zero_point=zero_point, in_global_scale=global_scale)
    return quantizer.product_for(x, workload.window), call, workload.steps


def _as_experts(workload: Workload, x: torch.Tensor) -> Request:
    place = x.device.type
    b, offsets = workload.as_b(workload.empty_weight(place)), workload.empty_offsets(place)
    return _GROUPED, Call(x, b, offsets=offsets), {"out_dtype": x.dtype}


def gate_pass_of(workload: Workload) -> Gate | None:
    """Returns the gate of experts that takes a pass of its own after this product, if any."""
    part = workload.in_model and workload.in_model.experts
    if not part or part.is_second or not part.gate or part.gate.columns is Columns.WHOLE:
        return None
    return None if _is_paired(workload, part.gate) else part.gate


def _of_fused_experts(workload: Workload, part: InExperts) -> list[Form]:
    """The first form serves compiled code and training, and the others serve an eager call."""

    def bare(x: torch.Tensor) -> Request:
        return _projection(workload, x)._replace(bias=None).whole(x, _offsets(x, count))

    def whole(epilogue: str | None, x: torch.Tensor) -> Request:
        return _projection(workload, x).whole(x, _offsets(x, count), epilogue)

    def paired(gate: str, x: torch.Tensor) -> Request:
        return _projection(workload, x).paired(x, _offsets(x, 2 * count - 1), gate)

    def weighted(dtype: torch.dtype, x: torch.Tensor) -> Request:
        factors = x.new_empty(len(x), 1, dtype=dtype)
        return _projection(workload, x).weighted(x, _offsets(x, count), factors)

    count, gate = workload.shape[0], None if part.is_second else part.gate
    if part.is_second and not part.has_norm:
        # Some routers give their weights in float32, and others in the model's dtype.
        dtypes = dict.fromkeys((workload.dtype, torch.float32))
        return [bare, *(functools.partial(weighted, dtype) for dtype in dtypes)]
    if gate and _is_paired(workload, gate):
        return [bare, functools.partial(paired, gate.text)]
    epilogue = gate.text if gate and gate.columns is Columns.WHOLE else None
    return [bare, functools.partial(whole, epilogue)] if epilogue or workload.has_bias else [bare]


def _projection(workload: Workload, x: torch.Tensor) -> Projection:
    weight, bias = workload.empty_weight(x.device.type), workload.empty_bias(x.device.type)
    return Projection(weight, bias, workload.kind.is_transposed, workload.quantizer)


def _offsets(x: torch.Tensor, count: int) -> torch.Tensor:
    return x.new_empty(count, dtype=torch.int32)


def _is_paired(workload: Workload, gate: Gate) -> bool:
    x = workload.empty(workload.input_shape(1), "meta")
    return _projection(workload, x).can_pair(x, gate)


def _with_in_scheme(workload: Workload, x: torch.Tensor) -> Request:
    fields = workload.steps | {"in_scheme": workload.in_scheme}
    return product_of(workload.window), _call(workload, x), fields


def _after_quantize(workload: Workload, x: torch.Tensor) -> Request:
    assert workload.in_scheme is not None
    call = _call(workload, quantize(x, workload.in_scheme))
    return product_of(workload.window), call, workload.steps
