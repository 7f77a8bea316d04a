"""Tools for testing convolutions."""

from . import host
from ._cases import Case
from ._check import check
from ._problems import Conv2dProblemVector, TestbedConv2dProblemSizes

__all__ = ["Case", "Conv2dProblemVector", "TestbedConv2dProblemSizes", "check", "host"]
