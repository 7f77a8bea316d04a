"""The original import lines, in a fresh process."""

import subprocess
import sys

SCRIPT = """
import sys, types, fewbits.compat
sys.modules["qtorch"] = types.ModuleType("qtorch")
try:
    fewbits.compat.install()
except RuntimeError as error:
    assert "quant_cy" not in sys.modules
    print(error)
del sys.modules["qtorch"]
fewbits.compat.install()
fewbits.compat.install()

import quant_cuda, quant_cpu, qtorch.quant.quant_function, quant_cy_npu.utils.utils
from qtorch import *
from qtorch import Number
from qtorch.number import FixedPoint
from qtorch.quant import *
from qtorch.quant.quant_module import Quantizer
from qtorch.optim.optim_low import OptimLP
from qtorch.auto_low.auto_low import lower, sequential_lower
from quant_cy import QType, QLinear, quant_dequant_float, quant_func, quant_slide_window, utils
from quant_cy.layers.QConv import QConv2d
from quant_cy_npu.base.QType import QType as NpuType
from quant_cy_npu.layers.QSLinear import QSLinear
from fewbits.compat.quant_cy_npu.base.QTensor import quant_func as npu_func

assert qtorch.quant.quant_function.quant_cuda is quant_cuda is fewbits.compat.quant_cuda
assert FixedPoint is fewbits.compat.qtorch.FixedPoint
assert NpuType is QType and npu_func is quant_func
assert utils.utils.replace_linear is utils.replace_linear
assert not hasattr(quant_cpu, "block_quantize_sim_nearest")
"""


def test_install():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "another qtorch is imported already" in done.stdout
