"""Functions that prepare a convolution's operands in host memory."""

from .. import _native
from .._layout import Conv2dProblemSize, Operator, TensorRef, TensorView, on_host, require_problem

__all__ = ["convert_layout", "reorder_convK"]


def convert_layout(dest: TensorView, src: TensorView) -> None:
    """Copies each element, bit for bit, into another layout, and leaves the padding alone.

    A 5-D view stands for a 4-D one: TensorNDHWC for (N * D, H, W, C), and TensorNGHWC for (N, H, W,
    G * C).

    Args:
        dest: the view to write. It may share memory with `src`.
        src: a view with the same element type and extent.

    Example:
        >>> extent, x, y = (1, 1, 2, 3), torch.arange(6.0), torch.empty(6)
        >>> src = fb.get_tensor_ref(x, fb.float32, fb.TensorNHWC.packed(extent))
        >>> dest = fb.get_tensor_ref(y, fb.float32, fb.layout.TensorNCHW.packed(extent))
        >>> fb.conv.host.convert_layout(dest.view(extent), src.view(extent))
        >>> y.tolist()
        [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]
    """
    _native.conv.convert_layout(
        on_host(dest, "convert_layout: dest", written=True), on_host(src, "convert_layout: src")
    )


def reorder_convK(
    dest: TensorRef, src: TensorRef, operator: Operator, problem: Conv2dProblemSize
) -> None:
    """Shuffles each 32 int8 filters, so that a thread holds 8 adjacent outputs.

    Doing it twice gives the filters back.

    Args:
        dest: where to write the result. It may share memory with `src`.
        src: the filters. Both refs are TensorC32RSK32.
        operator: it must be `Operator.fprop`.
        problem: the convolution's sizes, where K is a multiple of 32.

    Example:
        >>> problem = fb.conv.Conv2dProblemSize((1, 4, 4, 32), (32, 1, 1, 32))
        >>> filters = torch.arange(32, dtype=torch.int8).repeat_interleave(32)
        >>> ref = fb.TensorRefS8C32RSK32(filters, fb.TensorC32RSK32.packed((32, 1, 1, 32)))
        >>> fb.conv.host.reorder_convK(ref, ref, fb.conv.Operator.fprop, problem)
        >>> filters[::32][:4].tolist()
        [0, 1, 8, 9]
    """
    require_problem("reorder_convK", operator, problem)
    extent = problem.filter_extent()
    _native.conv.reorder_filters(
        on_host(dest, "reorder_convK: dest", extent, written=True),
        on_host(src, "reorder_convK: src", extent),
        operator,
    )
