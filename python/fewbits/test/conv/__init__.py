"""Tools for testing convolutions."""

from . import host
from ._check import check
from ._problems import Conv2dProblemVector, TestbedConv2dProblemSizes

__all__ = ["Conv2dProblemVector", "TestbedConv2dProblemSizes", "check", "host"]
