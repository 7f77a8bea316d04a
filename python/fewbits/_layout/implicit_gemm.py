"""A convolution's operator seen as a matrix product, with operands a and b and result c."""

from .. import _native
from .._native import Tensor4DCoord
from .conv_problems import Conv2dProblemSize, Operator, require_problem


def operand_extents(
    function: str, operator: Operator, problem: Conv2dProblemSize
) -> tuple[Tensor4DCoord, Tensor4DCoord, Tensor4DCoord]:
    require_problem(function, operator, problem)
    return _native.conv.operand_extents(operator, problem)


def shapes_of_problem(operator: Operator, problem: Conv2dProblemSize) -> list[tuple[int, ...]]:
    """Returns the shapes of a, b and the result, with torch's axes."""
    require_problem("Conv", operator, problem)
    # Dynamo can read a problem's fields, and cannot call the native module.
    input = (problem.N, problem.C, problem.H, problem.W)
    weight = (problem.K, problem.C // problem.groups, problem.R, problem.S)
    output = (problem.N, problem.K, problem.P, problem.Q)
    if operator is Operator.fprop:
        return [input, weight, output]
    return [output, weight, input] if operator is Operator.dgrad else [output, input, weight]


def implicit_gemm_problem_size(
    operator: Operator, problem: Conv2dProblemSize
) -> _native.gemm.GemmCoord:
    """Returns the (m, n, k) of the product.

    Args:
        operator: fprop, dgrad or wgrad.
        problem: the sizes of the convolution.

    >>> problem = fb.conv.Conv2dProblemSize((2, 8, 8, 4), (16, 3, 3, 4))
    >>> tuple(fb.conv.implicit_gemm_problem_size(fb.conv.Operator.fprop, problem))
    (72, 16, 36)
    """
    require_problem("implicit_gemm_problem_size", operator, problem)
    return _native.conv.implicit_gemm_problem_size(operator, problem)


def implicit_gemm_tensor_a_extent(operator: Operator, problem: Conv2dProblemSize) -> Tensor4DCoord:
    """Returns the extent of the activation for fprop, and of the output for dgrad and wgrad.

    Args:
        operator: fprop, dgrad or wgrad.
        problem: the sizes of the convolution.

    >>> problem = fb.conv.Conv2dProblemSize((2, 8, 8, 4), (16, 3, 3, 4))
    >>> tuple(fb.conv.implicit_gemm_tensor_a_extent(fb.conv.Operator.fprop, problem))
    (2, 8, 8, 4)
    """
    return operand_extents("implicit_gemm_tensor_a_extent", operator, problem)[0]


def implicit_gemm_tensor_a_size(operator: Operator, problem: Conv2dProblemSize) -> int:
    """Returns the count of the elements of operand a.

    Args:
        operator: fprop, dgrad or wgrad.
        problem: the sizes of the convolution.

    >>> problem = fb.conv.Conv2dProblemSize((2, 8, 8, 4), (16, 3, 3, 4))
    >>> fb.conv.implicit_gemm_tensor_a_size(fb.conv.Operator.fprop, problem)
    512
    """
    return operand_extents("implicit_gemm_tensor_a_size", operator, problem)[0].size()


def implicit_gemm_tensor_b_extent(operator: Operator, problem: Conv2dProblemSize) -> Tensor4DCoord:
    """Returns the extent of the filter for fprop and dgrad, and of the activation for wgrad.

    Args:
        operator: fprop, dgrad or wgrad.
        problem: the sizes of the convolution.

    >>> problem = fb.conv.Conv2dProblemSize((2, 8, 8, 4), (16, 3, 3, 4))
    >>> tuple(fb.conv.implicit_gemm_tensor_b_extent(fb.conv.Operator.fprop, problem))
    (16, 3, 3, 4)
    """
    return operand_extents("implicit_gemm_tensor_b_extent", operator, problem)[1]


def implicit_gemm_tensor_b_size(operator: Operator, problem: Conv2dProblemSize) -> int:
    """Returns the count of the elements of operand b.

    Args:
        operator: fprop, dgrad or wgrad.
        problem: the sizes of the convolution.

    >>> problem = fb.conv.Conv2dProblemSize((2, 8, 8, 4), (16, 3, 3, 4))
    >>> fb.conv.implicit_gemm_tensor_b_size(fb.conv.Operator.fprop, problem)
    576
    """
    return operand_extents("implicit_gemm_tensor_b_size", operator, problem)[1].size()


def implicit_gemm_tensor_c_extent(operator: Operator, problem: Conv2dProblemSize) -> Tensor4DCoord:
    """Returns the extent of the output for fprop, the activation for dgrad, or the wgrad filter.

    Args:
        operator: fprop, dgrad or wgrad.
        problem: the sizes of the convolution.

    >>> problem = fb.conv.Conv2dProblemSize((2, 8, 8, 4), (16, 3, 3, 4))
    >>> tuple(fb.conv.implicit_gemm_tensor_c_extent(fb.conv.Operator.fprop, problem))
    (2, 6, 6, 16)
    """
    return operand_extents("implicit_gemm_tensor_c_extent", operator, problem)[2]


def implicit_gemm_tensor_c_size(operator: Operator, problem: Conv2dProblemSize) -> int:
    """Returns the count of the elements of operand c.

    Args:
        operator: fprop, dgrad or wgrad.
        problem: the sizes of the convolution.

    >>> problem = fb.conv.Conv2dProblemSize((2, 8, 8, 4), (16, 3, 3, 4))
    >>> fb.conv.implicit_gemm_tensor_c_size(fb.conv.Operator.fprop, problem)
    1152
    """
    return operand_extents("implicit_gemm_tensor_c_size", operator, problem)[2].size()
