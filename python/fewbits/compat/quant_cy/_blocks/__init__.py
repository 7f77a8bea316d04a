"""The types whose values share scales, computed with torch's own operators."""

from .axis import round_blocks
from .names import NAMES, block_format

__all__ = ["NAMES", "block_format", "round_blocks"]
