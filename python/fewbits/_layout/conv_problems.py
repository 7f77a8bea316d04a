"""The enums of a convolution, and its sizes."""

import copy
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple, overload

from .. import _native
from .layouts import Entries
from .values import Reduction, by_value, extend, public

Operator = _native.conv.Operator
Mode = _native.conv.Mode
IteratorAlgorithm = _native.conv.IteratorAlgorithm
StrideSupport = _native.conv.StrideSupport
SplitKMode = _native.conv.SplitKMode

for _enum in (Operator, Mode, IteratorAlgorithm, StrideSupport, SplitKMode):
    extend(public(_enum, "fewbits.conv"), __repr__=_enum.__str__)

# PyCUTLASS calls it None, which only getattr can reach.
setattr(SplitKMode, "None", SplitKMode.NoSplit)


class _Fields(NamedTuple):
    """The fields of a problem, as the native class reads them. It derives P and Q itself."""

    N: int
    H: int
    W: int
    C: int
    K: int
    R: int
    S: int
    P: int | None = None
    Q: int | None = None
    pad_h: int = 0
    pad_w: int = 0
    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    mode: _native.conv.Mode = Mode.cross_correlation
    split_k_slices: int = 1
    groups: int = 1


def _fields_of_extents(
    input: Entries,
    filter: Entries,
    padding: Entries = (0, 0),
    stride: Entries = (1, 1),
    dilation: Entries = (1, 1),
    mode: Mode = Mode.cross_correlation,
    split_k_slices: int = 1,
    groups: int = 1,
) -> tuple[_Fields, int]:
    """Returns the fields, and the filter's channel count, which must agree with them."""
    K, R, S, channels = _entries(filter, "filter", 4)
    pads = _entries(padding, "padding", 2, 4)
    if len(pads) == 4 and pads[::2] != pads[1::2]:
        raise ValueError(
            f"Conv2dProblemSize: padding is {pads}; top must equal bottom, and left equal right"
        )
    N, H, W, C = _entries(input, "input", 4)
    pad_h, pad_w = pads[:: len(pads) // 2]
    stride_h, stride_w = _entries(stride, "stride", 2)
    dilation_h, dilation_w = _entries(dilation, "dilation", 2)
    steps = (pad_h, pad_w, stride_h, stride_w, dilation_h, dilation_w)
    return _Fields(N, H, W, C, K, R, S, None, None, *steps, mode, split_k_slices, groups), channels


# Python's own error for a missing argument gives this name.
_Fields.__new__.__qualname__ = _fields_of_extents.__qualname__ = "Conv2dProblemSize"


def _entries(coord: Entries, name: str, *counts: int) -> tuple[int, ...]:
    wish = f"Conv2dProblemSize: {name} is {coord!r}; it must have {' or '.join(map(str, counts))}"
    try:
        entries = tuple(map(operator.index, coord))
    except TypeError:
        raise TypeError(f"{wish} integers") from None
    if len(entries) not in counts:
        raise ValueError(f"{wish} integers")
    return entries


@by_value
class Conv2dProblemSize(_native.conv.ProblemSize):
    """The sizes of a 2-D convolution.

    Give the arguments below, or give the fields one by one: N, H, W, C, K, R, S, P, Q, pad_h,
    pad_w, stride_h, stride_w, dilation_h, dilation_w, mode, split_k_slices and groups. C and K
    count all groups together. Each field can be set later, apart from the output's height P and
    width Q, which follow from the rest. An impossible problem is refused.

    Args:
        input: the input's extent, (N, H, W, C).
        filter: the filter's extent, (K, R, S, C / groups).
        padding: (h, w), or (top, bottom, left, right) with equal opposite sides.
        stride, dilation: each is (h, w).
        mode: `Mode.convolution` mirrors the filter.
        split_k_slices: how many slices the implicit GEMM's K is split into.
        groups: how many groups the channels and the filters are divided into.

    Example:
        >>> problem = fb.conv.Conv2dProblemSize((1, 8, 8, 4), (16, 3, 3, 4), stride=(2, 2))
        >>> problem.output_extent()
        Tensor4DCoord(1, 3, 3, 16)
    """

    __module__ = "fewbits.conv"
    __slots__ = ()

    @overload
    def __init__(
        self,
        input: Entries,
        filter: Entries,
        padding: Entries = ...,
        stride: Entries = ...,
        dilation: Entries = ...,
        mode: Mode = ...,
        split_k_slices: int = ...,
        groups: int = ...,
    ) -> None: ...

    @overload
    def __init__(self, *fields: int | Mode | None, **named: int | Mode | None) -> None: ...

    def __init__(self, *arguments: object, **named: object) -> None:
        has_extents = isinstance(arguments[0], Iterable) if arguments else "input" in named
        # Both forms check the types of their own arguments.
        from_extents: Callable[..., tuple[_Fields, int]] = _fields_of_extents
        from_numbers: Callable[..., _Fields] = _Fields
        if has_extents:
            fields, channels = from_extents(*arguments, **named)
        else:
            fields, channels = from_numbers(*arguments, **named), None
        _require_type(fields.mode, Mode, "Conv2dProblemSize: mode")
        super().__init__(fields)
        for name, given, derived in (
            ("P", fields.P, self.P),
            ("Q", fields.Q, self.Q),
            ("the filter's channel count, C / groups,", channels, self.C // self.groups),
        ):
            if given not in (None, derived):
                raise ValueError(
                    f"Conv2dProblemSize: {name} is given as {given!r}, but the other fields make "
                    f"it {derived}"
                )

    def activation_size(self) -> int:
        """Returns the number of elements in the input."""
        return self.activation_extent().size()

    def filter_size(self) -> int:
        """Returns the number of elements in the filters."""
        return self.filter_extent().size()

    def output_size(self) -> int:
        """Returns the number of elements in the output."""
        return self.output_extent().size()

    def reset_split_k_slices(self, split_k_slices: int) -> "Conv2dProblemSize":
        """Returns a copy whose K is split into `split_k_slices` slices."""
        changed = copy.copy(self)
        changed.split_k_slices = split_k_slices
        return changed

    def __reduce__(self) -> Reduction:
        return Conv2dProblemSize, (
            tuple(self.activation_extent()),
            tuple(self.filter_extent()),
            (self.pad_h, self.pad_w),
            (self.stride_h, self.stride_w),
            (self.dilation_h, self.dilation_w),
            self.mode,
            self.split_k_slices,
            self.groups,
        )


def require_problem(function: str, conv_operator: object, problem: object) -> None:
    _require_type(conv_operator, Operator, f"{function}: operator")
    _require_type(problem, Conv2dProblemSize, f"{function}: problem")


def _require_type(value: object, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}; it must be a fewbits.conv.{kind.__name__}")
