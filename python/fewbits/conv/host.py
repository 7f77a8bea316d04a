"""Preparing a convolution's operands in host memory."""

from .. import _native
from .._layout.refs import TensorRef, TensorView, on_host
from ._problem import Conv2dProblemSize, Operator, require_problem

__all__ = ["convert_layout", "reorder_convK"]


def convert_layout(dest: TensorView, src: TensorView) -> None:
    """Copy each element, bit for bit, into another layout. The views may share memory.

    A 5-D view stands for a 4-D one: TensorNDHWC for (N * D, H, W, C), and TensorNGHWC for
    (N, H, W, G * C). Padding is left alone.
    """
    _native.conv.convert_layout(
        on_host(dest, "convert_layout: dest", written=True), on_host(src, "convert_layout: src")
    )


def reorder_convK(
    dest: TensorRef, src: TensorRef, operator: Operator, problem: Conv2dProblemSize
) -> None:
    """Shuffle each 32 int8 filters of fprop so that a thread holds 8 adjacent outputs.

    Both refs are TensorC32RSK32, and K is a multiple of 32. They may share memory. Doing it twice
    gives the filters back.
    """
    require_problem("reorder_convK", operator, problem)
    extent = problem.filter_extent()
    _native.conv.reorder_filters(
        on_host(dest, "reorder_convK: dest", extent, written=True),
        on_host(src, "reorder_convK: src", extent),
        operator,
    )
