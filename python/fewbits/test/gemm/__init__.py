"""Tools for testing matrix products."""

from . import host
from ._check import check

__all__ = ["check", "host"]
