"""What a plan says of its operands and its sums: their types, layouts and conjugation."""

from typing import NamedTuple

import torch

from .._formats import Scheme, SchemeLike, has_text, scheme as parse
from .._layout import TORCH_DTYPES, as_dtype, packed
from .._native import dtype, element, layout
from .._quant import Buffers, packing_of, strides_of
from .._tensor import QuantizedTensor
from .call import Raw, ViewFormat
from .constraints import Refusal, TypeRefusal
from .operands import element_of
from .problem import Axis, Matrix, Operand, Problem, Shape, Sum

_PLAIN_SCHEMES = {"f32": dtype.f32, "f16": dtype.f16, "bf16": dtype.bf16}
_KEPT_AS = {torch.float32: dtype.tf32, torch.complex64: dtype.ctf32}
_NO_MEMORY = Buffers(torch.empty(0, device="meta"))
# The sums of each kind are at least as exact as those in these types.
_SUM_TYPES = {
    Sum.Float32: (dtype.f32,),
    Sum.Float64: (dtype.f64, dtype.f32),
    Sum.Integer: (dtype.s32, dtype.s64, dtype.f64, dtype.f32),
}


def type_of(given: SchemeLike, name: str) -> dtype | Scheme:
    """Returns a dtype where the elements are plain numbers, and otherwise a scheme."""
    is_label = isinstance(getattr(given, "dtype", given), dtype)
    if is_label or (isinstance(given, torch.dtype) and given in TORCH_DTYPES.values()):
        return as_dtype(given, name)
    try:
        scheme = parse(given)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    return _PLAIN_SCHEMES.get(str(scheme), scheme)


def natural_result(a: dtype | Scheme, b: dtype | Scheme) -> dtype:
    """Returns D's type in a plan that names none."""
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


@has_text
class Kind(NamedTuple):
    field: str  # It describes this field of a call: "a", "b" or "out".
    type: dtype | Scheme
    order: layout | None = None
    conjugate: bool = False

    @property
    def keyword(self) -> str:
        """Returns the plan's keyword for the type."""
        return "d" if self.field == "out" else self.field

    def admit(self, function: str, x: torch.Tensor, operand: Operand) -> Operand:
        """Refuses an operand that is not what the plan says, or returns it as the plan reads it."""
        found = operand.values.element
        if not isinstance(x, QuantizedTensor | Raw) and _KEPT_AS.get(x.dtype) is self.type:
            found = element_of(_KEPT_AS[x.dtype], self.keyword)
        elif not self._has_type(x, operand):
            cause = (
                f"{function}: {self.keyword} is {operand.label}, but the plan is for {self.type}"
            )
            if isinstance(self.type, Scheme):
                cause += (
                    f", which fewbits.quantize(..., '{self.type}')"
                    + (f" or in_scheme='{self.type}'" if self.field == "a" else "")
                    + " gives"
                )
            plain = x.format.dtype if isinstance(x, Raw) else x.dtype
            mended = operand.label if isinstance(x, QuantizedTensor) else plain
            raise TypeRefusal(cause, **{self.keyword: mended})
        self._check_layout(function, x, operand)
        found = found._replace(conjugate=self.conjugate and found.is_complex)
        return operand._replace(values=Matrix(found, operand.values.axes))

    def stand_in(self, shape: Shape, default: layout) -> torch.Tensor:
        """Returns a packed matrix of that shape, which has no memory."""
        order = default if self.order is None else self.order
        if isinstance(self.type, dtype):
            return Raw.of(_NO_MEMORY, ViewFormat(self.type, packed(order, shape), shape))
        if order not in (layout.RowMajor, layout.ColumnMajor):
            raise Refusal(
                f"Gemm: {self.keyword} is {self.type}, and only a fewbits.dtype can be "
                f"{order.name}",
                **{f"layout_{self.keyword}": default},
            )
        axes = (0, 1) if order is layout.RowMajor else (1, 0)
        if self.field == "b" and self.type.along == -1 and self.type.block != "axis1":
            return quantized_stand_in(self.type, shape[::-1], axes[::-1]).t()
        return quantized_stand_in(self.type, shape, axes)

    def _has_type(self, x: torch.Tensor, operand: Operand) -> bool:
        name = operand.values.element.name
        if isinstance(self.type, dtype):
            return name == self.type.name and operand.scales is None
        if not isinstance(x, QuantizedTensor):
            return self.type.block is None and name == str(self.type.element)
        # A given scale or zero point adds to what the result's scheme says.
        if x.scheme == self.type or (self.field == "out" and x.scheme.element == self.type.element):
            return True
        # B's scheme may be that of the weight whose transpose it is.
        return self.field == "b" and x.dim() > 1 and x.mT.scheme == self.type  # type: ignore[attr-defined]

    def _check_layout(self, function: str, x: torch.Tensor, operand: Operand) -> None:
        if self.order is None or len(operand.shape) < 2 or 0 in operand.shape:
            return
        if isinstance(x, Raw):
            found: layout | None = x.format.layout.kind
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
                f"{function}: {self.keyword} is {'strided' if found is None else found.name}, but "
                f"the plan is for {self.order.name}",
                **{f"layout_{self.keyword}": found},
            )


def quantized_stand_in(scheme: Scheme, shape: Shape, order: Shape) -> QuantizedTensor:
    """Its axes lie in that order if the scheme allows, and otherwise in their own."""
    packing = packing_of(scheme, shape, order)
    if not packing.suits_kernels:
        packing = packing_of(scheme, shape, range(len(shape)))
    return QuantizedTensor(packing, packing.allocate(torch.device("meta")), torch.float32)


def order_of(x: torch.Tensor) -> Shape:
    """Returns an operand's axes, with the outermost in memory first."""
    if isinstance(x, Raw):
        return (0, 1) if x.format.layout.kind.name.startswith("Row") else (1, 0)
    if isinstance(x, QuantizedTensor):
        return x._packing.order
    strides = x.stride()
    return tuple(sorted(range(x.dim()), key=lambda axis: (-strides[axis], x.shape[axis] == 1)))


def stand_in_like(x: torch.Tensor, shape: Shape, order: Shape | None = None) -> torch.Tensor:
    """Returns a packed operand of that shape with no memory. By default its axes lie as x's do."""
    shape, order = tuple(shape), order or order_of(x)
    if isinstance(x, Raw):
        kind = x.format.layout.kind
        return Raw.of(_NO_MEMORY, ViewFormat(x.format.dtype, packed(kind, shape), shape))
    if isinstance(x, QuantizedTensor):
        found = quantized_stand_in(x.scheme, shape, order)
        return QuantizedTensor(found._packing, found._buffers, x.dtype)
    return torch.empty_strided(shape, strides_of(shape, order), dtype=x.dtype, device="meta")


def sum_type_of(given: object, function: str) -> dtype:
    # An accumulator that is given as a dtype asks for sums at least as exact as that type's.
    found = next(
        (ours for ours, theirs in TORCH_DTYPES.items() if theirs is given),
        getattr(given, "dtype", given),
    )
    if not isinstance(found, dtype) or element.part_of(found) not in _SUM_TYPES[Sum.Integer]:
        raise ValueError(
            f"{function}: accumulator is {given}, and no kernel sums in that: pass dtype.f32, "
            "dtype.f64, dtype.s32 or dtype.s64, or simulate a narrower sum with an Accumulator"
        )
    return found


def require_sum_type(wanted: dtype | None, problem: Problem, function: str) -> None:
    met = _SUM_TYPES[problem.sum]
    if wanted is not None and element.part_of(wanted) not in met:
        raise Refusal(
            f"{function}: accumulator is {wanted}, but these operands are summed in {met[0].name}",
            accumulator=met[0],
        )
