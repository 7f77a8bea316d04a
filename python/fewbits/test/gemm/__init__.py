"""Testing matrix products."""

from . import host

__all__ = ["host"]
