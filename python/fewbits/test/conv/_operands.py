"""The operands of the reference convolution, which may be in a 4-D or a 5-D tensor layout."""

import torch

from ... import _native
from ..._layout import TensorRef, TensorView, on_host, require_problem, zeroed_view
from ..._native import layout
from ...conv import Conv2dProblemSize, Operator
from .._staging import Staged, element_type_of, require_shape

Given = torch.Tensor | TensorRef | TensorView

_CHANNELS_LAST = (0, 2, 3, 1)
_FILTER_OPERAND = {Operator.fprop: "B", Operator.dgrad: "B", Operator.wgrad: "CD"}


class Operand:
    """One of A, B, C and D, in host memory and checked to have the problem's extent."""

    def __init__(
        self,
        function: str,
        operator: Operator,
        problem: Conv2dProblemSize,
        letter: str,
        given: Given | None,
    ) -> None:
        require_problem(function, operator, problem)
        a, b, c = _native.conv.operand_extents(operator, problem)
        self._name = f"{function}: {letter}"
        self._extent = n, h, w, channels = tuple({"A": a, "B": b}.get(letter, c))
        self._staged, held = None, None
        if isinstance(given, torch.Tensor):
            require_shape(given, (n, channels, h, w), self._name)
            held = element_type_of(given, self._name)
            self._staged = Staged(given, self._name, _CHANNELS_LAST, written=letter == "D")
            given = self._staged.view
        ref = given.ref() if isinstance(given, TensorView) else given
        if not isinstance(ref, TensorRef):
            raise TypeError(f"{self._name} is {given!r}; it must be a tensor, a ref or a view")
        self.kind, self.dtype = ref.layout().kind, ref.dtype
        self.type_name = str(ref.dtype if held is None else held).removeprefix("dtype.")
        # A filter has the channels of one group.
        groups = 1 if letter in _FILTER_OPERAND[operator] else problem.groups
        own_extent = {
            layout.TensorNDHWC: (n, 1, h, w, channels),
            layout.TensorNGHWC: (n, groups, h, w, channels // groups),
        }.get(self.kind, self._extent)
        self.memory = on_host(given, self._name, own_extent, written=letter == "D")
        self.view = ref.view(own_extent)

    def in_four_axes(self) -> _native.HostView:
        """Returns the operand itself if it has four axes, and a 4-D copy if it has five."""
        if self.view.extent() == self._extent:
            return self.memory
        copy = on_host(zeroed_view(self.dtype, layout.TensorNHWC, self._extent, "cpu"), self._name)
        _native.conv.convert_layout(copy, self.memory)
        return copy

    def store(self, result: _native.HostView, saturate: bool) -> None:
        """Writes back what `in_four_axes` returned, if that is a copy."""
        if result is not self.memory:
            _native.conv.convert_layout(self.memory, result)
        if self._staged:
            self._staged.store(saturate)
