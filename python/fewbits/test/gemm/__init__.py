"""Tools for testing matrix products."""

from . import host
from ._cases import Case
from ._check import check

__all__ = ["Case", "check", "host"]
