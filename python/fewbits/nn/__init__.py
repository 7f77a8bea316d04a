"""Layers and whole models in low precision."""

from ._calibration.calibrate import calibrate
from ._checkpoints.load_config import FewbitsConfig
from ._checkpoints.loading import load_checkpoint
from ._checkpoints.pretrained import from_pretrained
from ._checkpoints.reading import read_checkpoint
from ._checkpoints.writing import write_checkpoint
from ._conversion.convert import convert
from ._conversion.summary import Summary
from ._dequantize import dequantize
from ._folding.fold import fold
from ._layers.converted import PackedLinear
from ._statistics import Statistics, statistics
from ._training.layers import Conv2d, Linear, _keep_forward  # noqa: F401 (pickles name it here)
from ._training.quantizer import Quantizer

__all__ = [
    "Conv2d",
    "FewbitsConfig",
    "Linear",
    "PackedLinear",
    "Quantizer",
    "Statistics",
    "Summary",
    "calibrate",
    "convert",
    "dequantize",
    "fold",
    "from_pretrained",
    "load_checkpoint",
    "read_checkpoint",
    "statistics",
    "write_checkpoint",
]
