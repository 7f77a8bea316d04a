"""The Python half of the descriptors. `exported` lists the public names."""

from .conv_problems import (
    Conv2dProblemSize,
    IteratorAlgorithm,
    Mode,
    Operator,
    SplitKMode,
    StrideSupport,
    require_problem,
)
from .implicit_gemm import (
    implicit_gemm_problem_size,
    implicit_gemm_tensor_a_extent,
    implicit_gemm_tensor_a_size,
    implicit_gemm_tensor_b_extent,
    implicit_gemm_tensor_b_size,
    implicit_gemm_tensor_c_extent,
    implicit_gemm_tensor_c_size,
    shapes_of_problem,
)
from .layouts import StridedLayout, as_layout, packed
from .memory import require_memory
from .refs import TensorRef, TensorView, get_tensor_ref, on_host, zeroed_view
from .scalars import ElementLike, Scalar, float32
from .values import TORCH_DTYPES, as_dtype, as_gemm_coord
