"""Prologues, and the check that fusing one changes no bit."""

import torch
import torch.nn.functional as F

import fewbits as fb
from reference import assert_same, assert_same_bytes, sample

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

RMS_NORM = fb.Expression(lambda x, gain: F.rms_norm(x, x.shape[-1:], gain, 1e-5))
LAYER_NORM = fb.Expression(lambda x, gain, bias: F.layer_norm(x, x.shape[-1:], gain, bias))
SWIGLU = fb.Expression(lambda gate, up: F.silu(gate) * up)
ADD_AND_NORM = fb.Expression(lambda x, r, gain: (RMS_NORM(x + r, gain), x + r))
SOFTMAX = fb.Expression(lambda x, mask, t: (x / t).masked_fill(mask, -torch.inf).softmax(-1))


def arguments_for(prologue, shape, dtype=BF16):
    x, whole, row = sample(shape), sample(shape, 1), sample(shape[-1:], 2)
    inputs = {
        RMS_NORM: [row.to(dtype)],
        LAYER_NORM: [row, sample(shape[-1:], 3).half()],
        SWIGLU: [whole.to(dtype)],
        ADD_AND_NORM: [whole.to(dtype), row.to(dtype)],
        SOFTMAX: [whole > 3, 0.7],
    }
    return [x.to(dtype), *inputs[prologue]]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def values_of(prologue, x, *inputs):
    """Returns the prologue's results, the first of them in float32."""
    return as_tuple(fb.fake_quantize(x, "f32", out_dtype=F32, prologue=prologue, inputs=inputs))


def moved(x, device):
    """Keeps the strides, the offset and torch's flag for negation too."""
    if not isinstance(x, torch.Tensor) or device == "cpu":
        return x
    if isinstance(x, fb.QuantizedTensor):
        return x.to(device)
    storage = x.untyped_storage().to(device=device)
    y = x.new_empty(0, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())
    return y._neg_view() if x.is_neg() else y


def assert_fused(function, prologue, arguments, scheme, device, values, **options):
    """Compares a fused call on the device with an ordinary one, on the CPU, of `values`."""
    x, *inputs = (moved(each, device) for each in arguments)
    there = {name: moved(each, device) for name, each in options.items()}
    first, *others = as_tuple(function(x, scheme, prologue=prologue, inputs=inputs, **there))
    if function is fb.quantize:
        assert_same_bytes(first, fb.quantize(values[0], scheme, **options).to(x.dtype))
    else:
        expected = fb.fake_quantize(values[0], scheme, **{"out_dtype": x.dtype} | options)
        assert first.dtype == expected.dtype
        assert_same(first, expected)
    for found, expected in zip(others, values[1:], strict=True):
        assert found.dtype == x.dtype
        assert_same(found, expected)
