"""Preparing operands in host memory."""

from .. import _native
from .._layout.refs import TensorRef, on_host
from .._layout.values import as_gemm_coord

__all__ = ["reorder_column"]


def reorder_column(dest: TensorRef, src: TensorRef, problem_size: _native.gemm.GemmCoord) -> None:
    """Shuffle each 32 columns of a (K, N) int8 matrix so that a thread holds 8 adjacent outputs.

    Both refs are RowMajorInterleaved32, or both ColumnMajorInterleaved32, and N is a multiple of
    32. They may share memory. Doing it twice gives the matrix back.
    """
    extent = as_gemm_coord(problem_size, "reorder_column: problem_size").kn()
    _native.gemm.reorder_column(
        on_host(dest, "reorder_column: dest", extent, written=True),
        on_host(src, "reorder_column: src", extent),
    )
