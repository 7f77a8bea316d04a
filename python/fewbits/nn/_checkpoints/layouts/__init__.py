"""The ways in which checkpoints store quantized weights.

Each layout turns its entries into the tensors of a converted model's state dict, and back.
"""

from .base import Layout
from .block_fp8 import BlockFp8
from .compressed_tensors import CompressedTensors
from .mxfp4_experts import Mxfp4Experts
from .native import Native

# The key is the quant_method of config.json.
LAYOUTS: dict[str, type[Layout]] = {
    layout.name: layout for layout in (Native, CompressedTensors, BlockFp8, Mxfp4Experts)
}
