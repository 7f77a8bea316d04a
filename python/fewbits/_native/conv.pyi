from __future__ import annotations
import enum
import fewbits._native
import fewbits._native.gemm
import typing
import fewbits._native

__all__: list[str] = [
    "IteratorAlgorithm",
    "Mode",
    "Operator",
    "ProblemSize",
    "SplitKMode",
    "StrideSupport",
    "convert_layout",
    "implicit_gemm_problem_size",
    "operand_extents",
    "reorder_filters",
    "strided_dgrad_tiled_shape",
    "transpose_into",
]

class Operator(enum.Enum):
    """
    What a convolution computes.

    `fprop` gives the output, `dgrad` the gradient of the input, and `wgrad` that of the filter.

    Example:
        >>> fb.conv.Operator["dgrad"]
        Operator.dgrad
    """

    dgrad = ...
    fprop = ...
    wgrad = ...
    def __int__(self) -> int: ...

class Mode(enum.Enum):
    """
    Whether the filter is mirrored.

    `cross_correlation` is what torch's conv2d computes, and `convolution` mirrors the filter.

    Example:
        >>> fb.conv.Conv2dProblemSize((1, 8, 8, 4), (16, 3, 3, 4)).mode
        Mode.cross_correlation
    """

    convolution = ...
    cross_correlation = ...
    def __int__(self) -> int: ...

class IteratorAlgorithm(enum.Enum):
    """
    A hint at how a kernel should walk its input.

    Example:
        >>> fb.conv.IteratorAlgorithm["few_channels"]
        IteratorAlgorithm.few_channels
    """

    analytic = ...
    few_channels = ...
    fixed_channels = ...
    optimized = ...
    def __int__(self) -> int: ...

class StrideSupport(enum.Enum):
    """
    Whether a kernel takes any stride, or only (1, 1).

    Example:
        >>> list(fb.conv.StrideSupport)
        [StrideSupport.strided, StrideSupport.unity]
    """

    strided = ...
    unity = ...
    def __int__(self) -> int: ...

class SplitKMode(enum.Enum):
    """
    How the slices of a split-K sum are added up.

    `Serial` slices add to the result in turn, and a second kernel adds up `Parallel` ones.

    Example:
        >>> fb.conv.SplitKMode["Parallel"]
        SplitKMode.Parallel
    """

    NoSplit = ...
    Parallel = ...
    Serial = ...
    def __int__(self) -> int: ...

class ProblemSize:
    mode: Mode
    def __init__(self, fields: typing.Any) -> None: ...
    def __reduce_ex__(self, protocol: typing.SupportsInt | typing.SupportsIndex) -> typing.Any: ...
    def activation_extent(self) -> typing.Any:
        """
        Returns that tensor's extent as a Tensor4DCoord, with the channels last.
        """
    def filter_extent(self) -> typing.Any:
        """
        Returns that tensor's extent as a Tensor4DCoord, with the channels last.
        """
    def output_extent(self) -> typing.Any:
        """
        Returns that tensor's extent as a Tensor4DCoord, with the channels last.
        """
    @property
    def C(self) -> int: ...
    @C.setter
    def C(self, arg1: typing.Any) -> None: ...
    @property
    def H(self) -> int: ...
    @H.setter
    def H(self, arg1: typing.Any) -> None: ...
    @property
    def K(self) -> int: ...
    @K.setter
    def K(self, arg1: typing.Any) -> None: ...
    @property
    def N(self) -> int: ...
    @N.setter
    def N(self, arg1: typing.Any) -> None: ...
    @property
    def P(self) -> int:
        """
        The output's height.
        """
    @property
    def Q(self) -> int:
        """
        The output's width.
        """
    @property
    def R(self) -> int: ...
    @R.setter
    def R(self, arg1: typing.Any) -> None: ...
    @property
    def S(self) -> int: ...
    @S.setter
    def S(self, arg1: typing.Any) -> None: ...
    @property
    def W(self) -> int: ...
    @W.setter
    def W(self, arg1: typing.Any) -> None: ...
    @property
    def dilation_h(self) -> int: ...
    @dilation_h.setter
    def dilation_h(self, arg1: typing.Any) -> None: ...
    @property
    def dilation_w(self) -> int: ...
    @dilation_w.setter
    def dilation_w(self, arg1: typing.Any) -> None: ...
    @property
    def groups(self) -> int: ...
    @groups.setter
    def groups(self, arg1: typing.Any) -> None: ...
    @property
    def pad_h(self) -> int: ...
    @pad_h.setter
    def pad_h(self, arg1: typing.Any) -> None: ...
    @property
    def pad_w(self) -> int: ...
    @pad_w.setter
    def pad_w(self, arg1: typing.Any) -> None: ...
    @property
    def split_k_slices(self) -> int: ...
    @split_k_slices.setter
    def split_k_slices(self, arg1: typing.Any) -> None: ...
    @property
    def stride_h(self) -> int: ...
    @stride_h.setter
    def stride_h(self, arg1: typing.Any) -> None: ...
    @property
    def stride_w(self) -> int: ...
    @stride_w.setter
    def stride_w(self, arg1: typing.Any) -> None: ...

def convert_layout(dest: fewbits._native.HostView, src: fewbits._native.HostView) -> None: ...
def implicit_gemm_problem_size(
    operator: Operator, problem: ProblemSize
) -> fewbits._native.gemm.GemmCoord: ...
def operand_extents(
    operator: Operator, problem: ProblemSize
) -> tuple[typing.Any, typing.Any, typing.Any]: ...
def reorder_filters(
    dest: fewbits._native.HostView, src: fewbits._native.HostView, operator: Operator
) -> None: ...
def strided_dgrad_tiled_shape(
    conv_operator: Operator,
    problem_size: ProblemSize,
    tile_size: fewbits._native.gemm.GemmCoord,
    split_k_slices: typing.SupportsInt | typing.SupportsIndex,
) -> fewbits._native.gemm.GemmCoord: ...
def transpose_into(dest: typing.Any, source: typing.Any) -> bool: ...
