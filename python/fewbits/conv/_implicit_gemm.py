"""A convolution's operator seen as a matrix product, with operands a and b and result c."""

from .. import _native
from .._native import Tensor4DCoord
from ._problem import Conv2dProblemSize, Operator, require_problem


def operand_extents(
    function: str, operator: Operator, problem: Conv2dProblemSize
) -> tuple[Tensor4DCoord, Tensor4DCoord, Tensor4DCoord]:
    require_problem(function, operator, problem)
    return _native.conv.operand_extents(operator, problem)


def implicit_gemm_problem_size(
    operator: Operator, problem: Conv2dProblemSize
) -> _native.gemm.GemmCoord:
    """The (m, n, k) of the product."""
    require_problem("implicit_gemm_problem_size", operator, problem)
    return _native.conv.implicit_gemm_problem_size(operator, problem)


def implicit_gemm_tensor_a_extent(operator: Operator, problem: Conv2dProblemSize) -> Tensor4DCoord:
    """The extent of the activation for fprop, and of the output for dgrad and wgrad."""
    return operand_extents("implicit_gemm_tensor_a_extent", operator, problem)[0]


def implicit_gemm_tensor_a_size(operator: Operator, problem: Conv2dProblemSize) -> int:
    """The elements of operand a."""
    return operand_extents("implicit_gemm_tensor_a_size", operator, problem)[0].size()


def implicit_gemm_tensor_b_extent(operator: Operator, problem: Conv2dProblemSize) -> Tensor4DCoord:
    """The extent of the filter for fprop and dgrad, and of the activation for wgrad."""
    return operand_extents("implicit_gemm_tensor_b_extent", operator, problem)[1]


def implicit_gemm_tensor_b_size(operator: Operator, problem: Conv2dProblemSize) -> int:
    """The elements of operand b."""
    return operand_extents("implicit_gemm_tensor_b_size", operator, problem)[1].size()


def implicit_gemm_tensor_c_extent(operator: Operator, problem: Conv2dProblemSize) -> Tensor4DCoord:
    """The extent of the output for fprop, the activation for dgrad, and the filter for wgrad."""
    return operand_extents("implicit_gemm_tensor_c_extent", operator, problem)[2]


def implicit_gemm_tensor_c_size(operator: Operator, problem: Conv2dProblemSize) -> int:
    """The elements of operand c."""
    return operand_extents("implicit_gemm_tensor_c_size", operator, problem)[2].size()
