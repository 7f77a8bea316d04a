"""Checks the native HiF8 kernel against the portable path, then simulates a HiF8 Linear layer.

    python examples/hif8_verify.py [DEVICE]

On a device with no kernels (npu, mps, xpu), it compares that device with the CPU's kernel.
"""

import sys

import torch

from fewbits.compat.quant_cy import QLinear, QType, quant_dequant_float

device = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
hif8 = QType("hif8").dim(0)

x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
native = quant_dequant_float(x.to(device) if device.startswith("cuda") else x, hif8).float().cpu()
portable = quant_dequant_float(x.to(device), hif8, force_py=True).float().cpu()
agree = (native == portable) | (native.isnan() & portable.isnan())
difference = torch.where(agree, 0, (native - portable).abs()).max().item()
print(f"Native against portable on {device}, over all {len(x)} bfloat16 values")
print(f"Largest difference: {difference:g}")

torch.manual_seed(0)
exact = torch.nn.Linear(1024, 1024, device=device)
simulated = QLinear(1024, 1024)
simulated.transfer(exact)
simulated.assign_qparams(hif8)
inputs = torch.randn(64, 1024, device=device)
error = (simulated(inputs) - exact(inputs)).norm() / exact(inputs).norm()
print(f"A 1024 x 1024 Linear layer in HiF8 has a relative error of {error.item():.2%}")
sys.exit(difference != 0)
