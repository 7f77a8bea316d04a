"""Quantizes the operands of a training layer. All of that goes through `Operands.forms`.

Inputs are (samples, inputs, ...), weights (outputs, inputs, ...) and results (samples, outputs,
...). So each operand is summed along axis 1 in one product, and along axis 0 in another, and has a
form for each. In a stack of weights, those are the axes of each matrix.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._quant import RANDOM_BITS
from ..._runtime import constant_when_traced, define_composite, is_compiling
from ..._tensor import QuantizedTensor, fake_quantize
from ..._tensor.gradient_casts import quantize_reporting
from .functions import QuantizerFunction, called
from .precision import GROUPS, ROLES, WEIGHTS, precision_of


class Operands(NamedTuple):
    """Quantizes for one call of a layer. `text` and `functions` are those of its `Settings`."""

    text: str
    kind: str
    functions: tuple[QuantizerFunction | None, ...]
    seeds: Tensor | None

    def is_plain(self, role: int) -> bool:
        return self.functions[role] is None and not _has_scheme(self.text, self.kind, role)

    def forms(self, role: int, x: Tensor, summed_axes: Sequence[int]) -> list[Tensor]:
        """Returns `x` quantized for a product that sums along each of these axes."""
        if self.is_plain(role) or isinstance(x, QuantizedTensor):
            return [x for _ in summed_axes]
        if (function := self.functions[role]) is not None:
            return [self._by_function(function, role, x, axis) for axis in summed_axes]
        by_scheme = _traced_by_scheme if is_compiling() else _by_scheme
        return by_scheme(x, self.seeds, self.text, self.kind, role, list(summed_axes))

    def _by_function(self, function: QuantizerFunction, role: int, x: Tensor, axis: int) -> Tensor:
        x = x if axis else _transposed(x, self.kind, role)
        y = called(function, x, f"the function given as {ROLES[role]}")
        if isinstance(y, QuantizedTensor) and _is_simulated(self.text, self.kind):
            y = y.dequantize(torch.promote_types(x.dtype, torch.float32))
        return y if axis else _transposed(y, self.kind, role)


@constant_when_traced
def _has_scheme(text: str, kind: str, role: int) -> bool:
    return precision_of(text, kind).roles[role].scheme is not None


@constant_when_traced
def _is_simulated(text: str, kind: str) -> bool:
    return precision_of(text, kind).simulate


def _transposed(x: Tensor, kind: str, role: int) -> Tensor:
    return x.transpose(1, 2) if kind == GROUPS and role == WEIGHTS else x.transpose(0, 1)


def _by_scheme(
    x: Tensor, seeds: Tensor | None, text: str, kind: str, role: int, summed_axes: Sequence[int]
) -> list[Tensor]:
    precision = precision_of(text, kind)
    own = precision.roles[role]
    cast: Callable[..., Tensor] = quantize_reporting
    if precision.simulate:
        # The kernels decode to float32, so the simulation does too.
        wide = torch.promote_types(x.dtype, torch.float32)
        cast = functools.partial(fake_quantize, out_dtype=wide)

    def form(is_transposed: bool) -> Tensor:
        seed, random_bits = None, RANDOM_BITS
        if own.rounding == "stochastic":
            assert seeds is not None
            seed, random_bits = seeds[2 * role + is_transposed], own.random_bits
        y = cast(
            _transposed(x, kind, role) if is_transposed else x,
            own.of_transpose if is_transposed else own.scheme,
            rounding=own.rounding,
            overflow=own.overflow,
            seed=seed,
            random_bits=random_bits,
        )
        return _transposed(y, kind, role) if is_transposed else y

    wanted = [axis == 0 and own.of_transpose is not None for axis in summed_axes]
    made = {each: form(each) for each in dict.fromkeys(wanted)}
    return [made[each] for each in wanted]


_traced_by_scheme = define_composite(
    "_layer_operand(Tensor x, Tensor? seeds, str text, str kind, int role, int[] summed_axes) "
    "-> Tensor[]",
    _by_scheme,
)
