"""Run a Llama MLP block, with its norm and its residual, as three kernels."""

import torch
import torch.nn.functional as F

import fewbits as fb

on_gpu = torch.cuda.is_available()
torch.set_default_device("cuda" if on_gpu else "cpu")
torch.manual_seed(0)
tokens, hidden, inner = (4096, 4096, 14336) if on_gpu else (64, 512, 1024)

x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
gain = 1 + torch.randn(hidden, dtype=torch.bfloat16) / 8
shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
weights = [torch.randn(n, k, dtype=torch.bfloat16) / k**0.5 for n, k in shapes]
gate, up = (fb.quantize(w, "e4m3:row") for w in weights[:2])
down = fb.quantize(weights[2], "e4m3:128x128")

rms_norm = fb.Expression(lambda x, gain: F.rms_norm(x, x.shape[-1:], gain, 1e-5))
swiglu = fb.Expression(lambda gate, up: F.silu(gate) * up)


def fused(x: torch.Tensor) -> torch.Tensor:
    normed = fb.quantize(x, "e4m3:row", prologue=rms_norm, inputs=(gain,))
    gated = fb.linear(normed, (gate, up), epilogue=swiglu, out_scheme="e4m3:128")
    return fb.linear(gated, down, residual=x)


def in_float32(x: torch.Tensor) -> torch.Tensor:
    """Rounds at the same two places, by one torch operator at a time."""
    gate_values, up_values, down_values = (w.dequantize(torch.float32) for w in (gate, up, down))
    normed = fb.fake_quantize(rms_norm(x.float(), gain.float()), "e4m3:row")
    gated = fb.fake_quantize(swiglu(normed @ gate_values.T, normed @ up_values.T), "e4m3:128")
    return gated @ down_values.T + x


expected = in_float32(x)
print(f"Relative difference: {(fused(x) - expected).norm() / expected.norm():.4f}")
normed = fb.quantize(x, "e4m3:row")
print(fb.explain(fb.linear, normed, (gate, up), epilogue=swiglu, out_scheme="e4m3:128"))
if on_gpu:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fused(x)
        torch.cuda.synchronize()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            print(f"{event.device_time:7.1f} us  {event.name}")
