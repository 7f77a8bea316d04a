from __future__ import annotations
import fewbits._native
from . import gemm

__all__: list[str] = ["copy", "equals", "gemm"]

def copy(dest: fewbits._native.HostView, src: fewbits._native.HostView) -> None: ...
def equals(first: fewbits._native.HostView, second: fewbits._native.HostView) -> bool: ...
