"""Gives freed memory back to the system."""

import ctypes
import sys

# Only glibc has this function.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim() -> None:
    """Releases the holes that freed tensors leave between those that stay.

    glibc keeps them, and a load that packs its weights makes nearly as many bytes of holes as of
    packed weights.
    """
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
