"""The enums of a convolution, and its sizes."""

import copy
import operator
from collections.abc import Iterable
from typing import Any, overload

from .. import _native
from .._layout.layouts import Entries
from .._layout.values import Recipe, by_recipe, extend, public

Operator = _native.conv.Operator
Mode = _native.conv.Mode
IteratorAlgorithm = _native.conv.IteratorAlgorithm
StrideSupport = _native.conv.StrideSupport
SplitKMode = _native.conv.SplitKMode

for _enum in (Operator, Mode, IteratorAlgorithm, StrideSupport, SplitKMode):
    extend(public(_enum, "fewbits.conv"), __repr__=_enum.__str__)

# PyCUTLASS's name for it, which only getattr can reach.
setattr(SplitKMode, "None", SplitKMode.NoSplit)


def _fields_of_numbers(
    N: int,
    H: int,
    W: int,
    C: int,
    K: int,
    R: int,
    S: int,
    P: int | None = None,
    Q: int | None = None,
    pad_h: int = 0,
    pad_w: int = 0,
    stride_h: int = 1,
    stride_w: int = 1,
    dilation_h: int = 1,
    dilation_w: int = 1,
    mode: Mode = Mode.cross_correlation,
    split_k_slices: int = 1,
    groups: int = 1,
) -> dict[str, Any]:
    return locals()


def _fields_of_extents(
    input: Entries,
    filter: Entries,
    padding: Entries = (0, 0),
    stride: Entries = (1, 1),
    dilation: Entries = (1, 1),
    mode: Mode = Mode.cross_correlation,
    split_k_slices: int = 1,
    groups: int = 1,
) -> dict[str, Any]:
    *filters, channels = _entries(filter, "filter", 4)
    pads = _entries(padding, "padding", 2, 4)
    if len(pads) == 4 and pads[::2] != pads[1::2]:
        raise ValueError(
            f"Conv2dProblemSize: padding is {pads}; top must equal bottom, and left equal right"
        )
    sizes = (*_entries(input, "input", 4), *filters, None, None, *pads[:: len(pads) // 2])
    steps = (*_entries(stride, "stride", 2), *_entries(dilation, "dilation", 2))
    numbers: tuple[Any, ...] = (*sizes, *steps, mode, split_k_slices, groups)
    return _fields_of_numbers(*numbers) | {"filter_channels": channels}


# Python's own complaint about a missing argument gives this name.
_fields_of_numbers.__qualname__ = _fields_of_extents.__qualname__ = "Conv2dProblemSize"


def _entries(coord: Entries, name: str, *counts: int) -> tuple[int, ...]:
    wish = f"Conv2dProblemSize: {name} is {coord!r}; it must have {' or '.join(map(str, counts))}"
    try:
        entries = tuple(map(operator.index, coord))
    except TypeError:
        raise TypeError(f"{wish} integers") from None
    if len(entries) not in counts:
        raise ValueError(f"{wish} integers")
    return entries


@by_recipe
class Conv2dProblemSize(_native.conv.ProblemSize):
    """The sizes of a 2-D convolution. C and K count all groups together.

    Give the extents of the input, (N, H, W, C), and of the filter, (K, R, S, C / groups), then
    padding, stride and dilation as (h, w); or give the fields one by one. Each field can be set
    later, apart from P and Q, which follow from the rest. A problem that cannot be is refused.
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

    def __init__(self, *arguments: Any, **named: Any) -> None:
        has_extents = isinstance(arguments[0], Iterable) if arguments else "input" in named
        fields = (_fields_of_extents if has_extents else _fields_of_numbers)(*arguments, **named)
        _require_type(fields["mode"], Mode, "Conv2dProblemSize: mode")
        super().__init__(fields["mode"], fields)
        derived = {"P": self.P, "Q": self.Q, "filter_channels": self.C // self.groups}
        for name, value in derived.items():
            if fields.get(name) not in (None, value):
                shown = name if name in "PQ" else "the filter's channel count, C / groups,"
                raise ValueError(
                    f"Conv2dProblemSize: {shown} is given as {fields[name]!r}, but the other "
                    f"fields make it {value}"
                )

    def activation_size(self) -> int:
        return self.activation_extent().size()

    def filter_size(self) -> int:
        return self.filter_extent().size()

    def output_size(self) -> int:
        return self.output_extent().size()

    def reset_split_k_slices(self, split_k_slices: int) -> "Conv2dProblemSize":
        """A copy with that many slices."""
        changed = copy.copy(self)
        changed.split_k_slices = split_k_slices
        return changed

    def __reduce__(self) -> Recipe:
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
