"""Configure, inspect, check and tune a GEMM kernel."""

import torch

import fewbits as fb

device, size = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 256)
x, w = (fb.quantize(torch.randn(size, size, device=device), "e4m3:row") for _ in range(2))
formats = {"a": "e4m3:row", "b": "e4m3:row", "d": torch.bfloat16}

too_deep = fb.gemm.Gemm(**formats, tile=fb.gemm.GemmCoord(128, 128, 128), stages=9)
print(too_deep.can_implement(x, w.t()).reason)

plan = fb.gemm.Gemm(**formats, stages=3, swizzle=fb.IdentitySwizzle8(), activation="relu")
# This describes Hopper's kernel for that size, with or without a GPU.
print(plan.kernel((4096, 4096, 4096)))
print(plan.registers, "registers;", len(plan.source.splitlines()), "lines of generated source")
print(fb.test.gemm.check(plan, device), "awkward problems are right")
print("On this machine, after tuning:", plan.tune(x, w.t()))
print(plan(x, w.t())[0, :4])
