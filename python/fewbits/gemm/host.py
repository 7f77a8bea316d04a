"""Functions that prepare a product's operands in host memory."""

from .. import _native
from .._layout import TensorRef, as_gemm_coord, on_host

__all__ = ["reorder_column"]


def reorder_column(dest: TensorRef, src: TensorRef, problem_size: _native.gemm.GemmCoord) -> None:
    """Shuffles each 32 columns of an int8 matrix, so that a thread holds 8 adjacent outputs.

    Doing it twice gives the matrix back.

    Args:
        dest: where to write the result. It may share memory with `src`.
        src: a (K, N) matrix. Both refs are RowMajorInterleaved32, or both are
            ColumnMajorInterleaved32.
        problem_size: the product's (m, n, k), where n is a multiple of 32.

    Example:
        >>> b = torch.arange(32, dtype=torch.int8)
        >>> ref = fb.get_tensor_ref(b, fb.int8, fb.ColumnMajorInterleaved32.packed((1, 32)))
        >>> fb.gemm.host.reorder_column(ref, ref, (1, 32, 1))
        >>> b[:8].tolist()
        [0, 1, 8, 9, 16, 17, 24, 25]
    """
    extent = as_gemm_coord(problem_size, "reorder_column: problem_size").kn()
    _native.gemm.reorder_column(
        on_host(dest, "reorder_column: dest", extent, written=True),
        on_host(src, "reorder_column: src", extent),
    )
