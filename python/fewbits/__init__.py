"""Low-precision kernels for PyTorch: any number format, the same bits on every device."""

import importlib as _importlib
import types as _types
import typing as _typing
import warnings as _warnings

import wrapt as _wrapt

from . import _onnx, _torch, conv, gemm  # noqa: F401 (_torch registers itself)
from ._expressions.expression import Expression
from ._formats.elements import Fixed, Float, Format, HiFloat8, Int, Table
from ._formats.grammar import scheme
from ._formats.levels import Level
from ._formats.schemes import Scheme
from ._layout import exported as _descriptors
from ._layout.exported import *  # noqa: F403
from ._native import CompileCache
from ._ops.explain import explain
from ._quant.accumulator import Accumulator
from ._quant.tensor_core import TensorCore
from ._runtime.compiler import kernel_store_counts
from ._runtime.version import __version__
from ._tensor import QuantizedTensor
from ._tensor.files import load, save
from ._tensor.from_codes import from_codes
from ._tensor.pickling import _rebuild_quantized_tensor  # noqa: F401 (pickles name it here)
from ._tensor.quantize import fake_quantize, min_max, quantize
from ._tensor.snr import snr
from .conv._functional import conv1d, conv2d, conv3d
from .conv._transposed import conv_transpose1d, conv_transpose2d, conv_transpose3d
from .gemm._functional import linear, matmul
from .gemm._tuning_files import load_tuning, save_tuning

if _typing.TYPE_CHECKING:
    from . import compat, distributed, nn, optim, test, webgpu

# These are imported at first use, which keeps `import fewbits` quick.
_LAZY_SUBMODULES = ("compat", "distributed", "nn", "optim", "test", "webgpu")


def _import_submodule(name: str) -> _types.ModuleType:
    if name not in _LAZY_SUBMODULES:
        raise AttributeError(f"module 'fewbits' has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")


# This is hidden from type checkers, which would take any name to exist.
if not _typing.TYPE_CHECKING:
    __getattr__ = _import_submodule


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_SUBMODULES})


__all__ = [
    "Accumulator",
    "CompileCache",
    "Expression",
    "Fixed",
    "Float",
    "Format",
    "HiFloat8",
    "Int",
    "Level",
    "QuantizedTensor",
    "Scheme",
    "Table",
    "TensorCore",
    "__version__",
    "compat",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "distributed",
    "explain",
    "fake_quantize",
    "from_codes",
    "gemm",
    "kernel_store_counts",
    "linear",
    "load",
    "load_tuning",
    "matmul",
    "min_max",
    "nn",
    "optim",
    "quantize",
    "save",
    "save_tuning",
    "scheme",
    "snr",
    "test",
    "webgpu",
]
__all__ += [name for name in dir(_descriptors) if not name.startswith("_")]

_onnx.register()


def _extend(library: str, glue: str, failure: str) -> None:
    """Imports our glue for a library once that is loaded, and warns if it does not fit."""

    @_wrapt.when_imported(library)
    def register(_: _types.ModuleType) -> None:
        try:
            _importlib.import_module(f"{__name__}.nn.{glue}")
        except Exception as error:
            _warnings.warn(f"{failure}: {error}", stacklevel=2)


# These have no entry points for quantizers, and importing them here would take seconds.
_extend("transformers.modeling_utils", "_glue", "this transformers cannot load fewbits checkpoints")
_extend("peft", "_peft", "this peft cannot merge into fewbits layers")
