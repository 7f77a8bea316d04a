"""What a plan says of one operand: its type or scheme, its layout, and whether it is conjugated."""

from typing import Any, NamedTuple, cast

import torch

from .._formats.grammar import scheme as parse
from .._formats.schemes import Scheme
from .._layout.layouts import as_layout, packed
from .._layout.refs import TensorView
from .._layout.values import TORCH_DTYPES, as_dtype
from .._native import dtype, element, layout
from .._quant.packing import packing_of
from .._tensor import QuantizedTensor
from .operands import describe_layout, describe_packing, element_of
from .problem import Axis, Matrix, Operand, Shape
from .refusal import Refusal, TypeRefusal

_PLAIN_SCHEMES = {"f32": dtype.f32, "f16": dtype.f16, "bf16": dtype.bf16}


def type_of(given: object, name: str) -> dtype | Scheme:
    """A dtype where the elements are plain numbers, and otherwise a scheme."""
    is_label = isinstance(getattr(given, "dtype", given), dtype)
    if is_label or (isinstance(given, torch.dtype) and given in TORCH_DTYPES.values()):
        return as_dtype(given, name)
    scheme = parse(given)
    return _PLAIN_SCHEMES.get(str(scheme), scheme)


def matrix_layout(given: object, name: str) -> layout | None:
    found = None if given is None else as_layout(given, name)
    if found is not None and found.name.startswith("Tensor"):
        raise ValueError(f"{name} is {found}; it must be a matrix layout, such as layout.RowMajor")
    return found


class Kind(NamedTuple):
    name: str
    type: dtype | Scheme
    order: layout | None
    conjugate: bool = False

    def admit(self, x: Any, operand: Operand) -> Operand:
        """Refuses an operand that is not what the plan says."""
        kept_as = {dtype.tf32: torch.float32, dtype.ctf32: torch.complex64}
        is_plain = type(x) is torch.Tensor
        if is_plain and isinstance(self.type, dtype) and x.dtype == kept_as.get(self.type):
            operand = _with_element(operand, element_of(self.type, self.name))
        elif not self._has_type(x, operand):
            cause = f"Gemm: {self.name} is {operand.label}, but the plan is for {self.type}"
            if isinstance(self.type, Scheme):
                cause += f", which fewbits.quantize(..., '{self.type}') gives"
            raise TypeRefusal(cause, **{self.name: _type_as_keyword(x, operand)})
        self._check_layout(x, operand)
        return self._transformed(operand)

    def stand_in(self, shape: Shape, default: layout) -> Operand:
        """The description of a packed operand of that shape."""
        order = default if self.order is None else self.order
        if isinstance(self.type, dtype):
            return self._transformed(
                describe_layout(self.type, packed(order, shape), shape, self.name)
            )
        if order not in (layout.RowMajor, layout.ColumnMajor):
            raise Refusal(
                f"Gemm: {self.name} is {self.type}, and only a fewbits.dtype can be {order.name}",
                **{f"layout_{self.name}": default},
            )
        axes = (0, 1) if order is layout.RowMajor else (1, 0)
        if self.name == "b" and self.type.along == -1 and self.type.block != "axis1":
            return describe_packing(packing_of(self.type, shape[::-1], axes[::-1])).transposed()
        return describe_packing(packing_of(self.type, shape, axes))

    def _has_type(self, x: Any, operand: Operand) -> bool:
        name = operand.values.element.name
        if isinstance(self.type, dtype):
            return name == self.type.name and operand.scales is None
        if not isinstance(x, QuantizedTensor):
            return self.type.block is None and name == str(self.type.element)
        if x.scheme == self.type:
            return True
        # B's scheme may be that of the weight whose transpose it is.
        return self.name == "b" and x.dim() > 1 and cast(QuantizedTensor, x.mT).scheme == self.type

    def _check_layout(self, x: Any, operand: Operand) -> None:
        if self.order is None or len(operand.shape) < 2 or 0 in operand.shape:
            return
        found: layout | None
        if isinstance(x, TensorView):
            found = x.ref().layout().kind
        else:
            values = operand.values
            dense = Axis(values.element.bits * (2 if values.element.is_complex else 1))
            fitting = [
                order
                for order, index in ((layout.RowMajor, -1), (layout.ColumnMajor, -2))
                if values.axes[index] == dense or operand.shape[index] == 1
            ]
            found = self.order if self.order in fitting else next(iter(fitting), None)
        if found is not self.order:
            raise Refusal(
                f"Gemm: {self.name} is {'strided' if found is None else found.name}, but the plan "
                f"is for {self.order.name}",
                **{f"layout_{self.name}": found},
            )

    def _transformed(self, operand: Operand) -> Operand:
        if not self.conjugate or not operand.values.element.is_complex:
            return operand
        return _with_element(operand, operand.values.element._replace(conjugate=True))


def natural_result(a: dtype | Scheme, b: dtype | Scheme) -> dtype:
    """D's type in a plan that names none."""
    plain = [each for each in (a, b) if isinstance(each, dtype)]
    is_complex = any(element.part_of(each) is not each for each in plain)
    parts = [element.part_of(each) for each in plain]
    if len(parts) == 2 and all(element.is_integer(each) for each in parts):
        name = "s32" if max(each.bits for each in parts) <= 8 else "s64"
    elif parts in ([dtype.f16] * 2, [dtype.bf16] * 2):
        name = parts[0].name
    else:
        name = "f64" if dtype.f64 in parts else "f32"
    return dtype["c" * is_complex + name]


def _with_element(operand: Operand, found: Any) -> Operand:
    return operand._replace(values=Matrix(found, operand.values.axes))


def _type_as_keyword(x: Any, operand: Operand) -> str | torch.dtype | dtype:
    if isinstance(x, QuantizedTensor):
        return operand.label
    return x.dtype if isinstance(x, torch.Tensor) else x.ref().dtype
