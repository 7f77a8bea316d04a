"""Quantizes the operands of a training layer. All of that goes through `Operands.forms`.

Inputs are (samples, inputs, ...), weights (outputs, inputs, ...) and results (samples, outputs,
...). So each operand is summed along axis 1 in one product, and along axis 0 in another, and has a
form for each. In a stack of weights, those are the axes of each matrix.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._quant.tallies import without_padding
from ..._runtime import constant_when_traced, define_composite, is_compiling
from ..._tensor import QuantizedTensor
from ..._tensor.counting import counted, fake_quantize_counted, reported
from ..._tensor.gradient_casts import quantize_reporting
from .functions import QuantizerFunction, called
from .gathered import GatheredWeight
from .matrix_forms import is_widened, matrix_forms
from .precision import ACTIVATIONS, GROUPS, IMAGES, MATRICES, ROLES, WEIGHTS, precision_of
from .shared_inputs import shared_forms


class Operands(NamedTuple):
    """Quantizes for one call of a layer. `text`, `functions` and `meter` are its `Settings`'s."""

    text: str
    kind: str
    functions: tuple[QuantizerFunction | None, ...]
    seeds: Tensor | None
    meter: Tensor | None = None
    # The forms for the weight's gradient may then have more tokens, which are zeros.
    pads: bool = False

    def is_plain(self, role: int) -> bool:
        return self.functions[role] is None and not _has_scheme(self.text, self.kind, role)

    def forms(self, role: int, x: Tensor, summed_axes: Sequence[int]) -> list[Tensor]:
        """Returns `x` quantized for a product that sums along each of these axes."""
        if self.is_plain(role) or isinstance(x, QuantizedTensor):
            return [x for _ in summed_axes]
        if (function := self.functions[role]) is not None:
            return [self._by_function(function, role, x, axis) for axis in summed_axes]
        by_scheme, meter = _traced_by_scheme if is_compiling() else _by_scheme, self._meter_of(role)
        return by_scheme(
            x, self.seeds, meter, self.text, self.kind, role, list(summed_axes), self.pads
        )

    def input_forms(self, x: Tensor, w: Tensor, summed_axes: Sequence[int]) -> list[Tensor]:
        """Does that for the input, whose forms another layer may have just made."""
        if is_compiling() or self.functions[ACTIVATIONS] is not None:
            return self.forms(ACTIVATIONS, x, summed_axes)
        precision = precision_of(self.text, self.kind)
        own = precision.roles[ACTIVATIONS]
        if own.scheme is None or own.rounding == "stochastic":
            return self.forms(ACTIVATIONS, x, summed_axes)
        rounding = (
            own,
            precision.simulate,
            self.kind,
            self.pads,
            is_widened(self.text),
            *summed_axes,
        )
        if self.meter is None:
            return shared_forms(x, w, rounding, lambda: self.forms(ACTIVATIONS, x, summed_axes))

        # The call names no meter, so that it is the same for each layer.
        def tallied() -> list[Tensor]:
            return matrix_forms(x, None, None, self.text, ACTIVATIONS, summed_axes, self.pads, True)

        is_matrix = self.kind == MATRICES and not isinstance(x, QuantizedTensor)
        if is_matrix and (found := shared_forms(x, w, (rounding, "tallied"), tallied)):
            return [reported(found[-1], found[0], self.meter), *found[1:-1]]
        return self.forms(ACTIVATIONS, x, summed_axes)

    def again(self, w: Tensor, axis: int) -> Tensor:
        """Returns the weight for the backward pass. A meter counts each of its forms once."""
        is_new = axis == 0 and not _has_one_form(self.text, self.kind, WEIGHTS)
        return (self if is_new else self._replace(meter=None)).forms(WEIGHTS, w, [axis])[0]

    def _meter_of(self, role: int) -> Tensor | None:
        is_stack = self.kind == GROUPS and role == WEIGHTS
        return without_padding(self.meter) if is_stack and self.meter is not None else self.meter

    def _by_function(self, function: QuantizerFunction, role: int, x: Tensor, axis: int) -> Tensor:
        x = x if axis else _transposed(x, self.kind, role)
        y = called(function, x, f"the function given as {ROLES[role]}")
        if (meter := self._meter_of(role)) is not None:
            y = counted(x, y, meter, 2 * role + (axis == 0))
        if isinstance(y, QuantizedTensor) and _is_simulated(self.text, self.kind):
            y = y.dequantize(torch.promote_types(x.dtype, torch.float32))
        return y if axis else _transposed(y, self.kind, role)


@constant_when_traced
def _has_scheme(text: str, kind: str, role: int) -> bool:
    return precision_of(text, kind).roles[role].scheme is not None


@constant_when_traced
def _has_one_form(text: str, kind: str, role: int) -> bool:
    own = precision_of(text, kind).roles[role]
    return own.scheme is not None and own.of_transpose is None


@constant_when_traced
def _is_simulated(text: str, kind: str) -> bool:
    return precision_of(text, kind).simulate


def _transposed(x: Tensor, kind: str, role: int) -> Tensor:
    return x.transpose(1, 2) if kind == GROUPS and role == WEIGHTS else x.transpose(0, 1)


def _by_scheme(
    x: Tensor,
    seeds: Tensor | None,
    meter: Tensor | None,
    text: str,
    kind: str,
    role: int,
    summed_axes: Sequence[int],
    pads: bool,
) -> list[Tensor]:
    if isinstance(x, GatheredWeight):
        return x.forms(text, summed_axes)
    if kind != IMAGES and (found := matrix_forms(x, seeds, meter, text, role, summed_axes, pads)):
        return found
    precision = precision_of(text, kind)
    own = precision.roles[role]

    def form(is_transposed: bool) -> Tensor:
        slot, scheme = 2 * role + is_transposed, own.of_transpose if is_transposed else own.scheme
        assert scheme is not None
        options: dict[str, Any] = {"rounding": own.rounding, "overflow": own.overflow}
        if own.rounding == "stochastic":
            assert seeds is not None
            options |= {"seed": seeds[slot], "random_bits": own.random_bits}
        source = _transposed(x, kind, role) if is_transposed else x
        y: Tensor
        if precision.simulate:
            # The kernels decode to float32, so the simulation does too.
            wide = torch.promote_types(x.dtype, torch.float32)
            y = fake_quantize_counted(source, str(scheme), meter, slot, out_dtype=wide, **options)
        else:
            y = quantize_reporting(source, scheme, **options)
            y = y if meter is None else counted(source, y, meter, slot, own.rounding)
        return _transposed(y, kind, role) if is_transposed else y

    wanted = [axis == 0 and own.of_transpose is not None for axis in summed_axes]
    made = {each: form(each) for each in dict.fromkeys(wanted)}
    return [made[each] for each in wanted]


_traced_by_scheme = define_composite(
    "_layer_operand(Tensor x, Tensor? seeds, Tensor? meter, str text, str kind, int role, "
    "int[] summed_axes, bool pads) -> Tensor[]",
    _by_scheme,
)
