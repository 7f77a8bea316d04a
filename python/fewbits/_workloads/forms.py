"""The ways in which a workload's product may be called. Each has kernels of its own."""

import functools
from collections.abc import Callable

import torch

from .._ops import Call, Request
from .._tensor.quantize import quantize
from .._torch.products import _GROUPED
from ..gemm._matmul import MATMUL
from ..nn._layers.inputs import product_of
from ..nn._layers.kinds import Kind
from .workload import Workload

# It takes the plain input. The call's other tensors are on the same device, and hold no values.
Form = Callable[[torch.Tensor], Request]


def forms_of(workload: Workload) -> list[Form]:
    if workload.choices or (workload.experts and not workload.in_model):
        return [functools.partial(workload.request, workload.plan())]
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


def _with_in_scheme(workload: Workload, x: torch.Tensor) -> Request:
    fields = workload.steps | {"in_scheme": workload.in_scheme}
    return product_of(workload.window), _call(workload, x), fields


def _after_quantize(workload: Workload, x: torch.Tensor) -> Request:
    assert workload.in_scheme is not None
    call = _call(workload, quantize(x, workload.in_scheme))
    return product_of(workload.window), call, workload.steps
