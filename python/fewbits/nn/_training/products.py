"""Runs one of a layer's three products, on our kernels if it needs them and otherwise on torch's.

"fprop" takes (x, w), "dgrad" takes (gradient, w), and "wgrad" takes (gradient, x). The operands
have the axes that operands.py describes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops import Call, front_end, plain_values
from ..._ops.rewrites import unrotated
from ..._quant import saturates
from ..._runtime import define_composite, is_compiling, is_intercepted
from ..._tensor import QuantizedTensor, structure
from ...conv._convolution import CONV1D, CONV2D, CONV3D
from ...conv._geometry import geometry_of, output_shape, transposed_shape
from ...gemm._matmul import LINEAR, MATMUL, Matmul
from .functions import without_autocast
from .precision import GROUPS, IMAGES, MATRICES, Precision, precision_of

_OPERATORS = ("fprop", "dgrad", "wgrad")
# Pieces of the usual size would widen each operand of a Llama-8B block nearly three times over.
_SCRATCH_BYTES = 512 << 20


class Product(NamedTuple):
    operator: str
    a: Tensor
    b: Tensor
    bias: Tensor | None
    shape: Sequence[int]  # This is a gradient's. The forward product works out its own.


def _transposed(a: Tensor) -> Tensor:
    return structure.transposed(a) if type(a) is QuantizedTensor and not is_intercepted() else a.t()


def _as_matrix_product(operator: str, a: Tensor) -> tuple[Matmul, Tensor]:
    """Returns the function that runs the operator, and its first operand."""
    return LINEAR if operator == "fprop" else MATMUL, _transposed(a) if operator == "wgrad" else a


class Matrices(NamedTuple):
    """The products of a linear layer."""

    def in_torch(self, product: Product) -> Tensor:
        operator, a, b, bias, _ = product
        if operator == "fprop":
            return F.linear(a, b, bias)
        return (a if operator == "dgrad" else a.t()) @ b

    def on_kernels(
        self, product: Product, fields: dict[str, object], seed: Tensor | None
    ) -> Tensor:
        operator, a, b, bias, _ = product
        function, a = _as_matrix_product(operator, a)
        return front_end.multiply(function, Call(a, b, bias=bias, seed=seed), fields)


def matrix_product_on_buffers(
    text: str, operator: str, a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Callable[[list[Tensor]], Tensor]:
    """Returns a linear layer's product of operands like these, as a function of their buffers."""
    fields = _fields(precision_of(text, MATRICES), operator, dtype)
    function, a = _as_matrix_product(operator, a)
    return front_end.on_buffers(function.configured(**fields), Call(a, b, bias=bias))


def _fields(precision: Precision, operator: str, dtype: torch.dtype) -> dict[str, object]:
    return {
        "out_dtype": dtype,
        "fast_accum": precision.fast_accum and operator == "fprop",
        "accumulator": precision.accumulator,
        "scratch_bytes": _SCRATCH_BYTES,
    }


class Groups(NamedTuple):
    """The products of stacked experts. `offsets` has the end row of each expert."""

    offsets: Tensor

    def in_torch(self, product: Product) -> Tensor:
        # Torch's grouped product takes only some dtypes, strides and devices.
        return self.on_kernels(product, {}, None)

    def on_kernels(
        self, product: Product, fields: dict[str, object], seed: Tensor | None
    ) -> Tensor:
        operator, a, b, _, _ = product
        function, a = _as_matrix_product(operator, a)
        return front_end.multiply(function, Call(a, b, offsets=self.offsets), fields)


class Images(NamedTuple):
    """The products of a convolution. Only a transposed one has an output padding."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    output_padding: Sequence[int]

    @staticmethod
    def of(steps: Sequence[int], axes: int) -> "Images":
        """Reads the fields from one list, in which they lie end to end."""
        stride, padding, dilation = (tuple(steps[i * axes : (i + 1) * axes]) for i in range(3))
        return Images(stride, padding, dilation, steps[3 * axes], tuple(steps[3 * axes + 1 :]))

    def _in_torchs_order(self, product: Product) -> Product:
        """Gives a transposed filter its inputs first again, and the forward product its shape."""
        operator, a, b, bias, shape = product
        extra, axes = self.output_padding, len(self.stride)
        if extra and operator == "wgrad":
            shape = (shape[1], shape[0], *shape[2:])
        elif extra:
            b = b.transpose(0, 1)
        if operator == "fprop":
            name = f"ConvTranspose{axes}d" if extra else f"Conv{axes}d"
            geometry = geometry_of(name, b.shape, *self[:4], output_padding=extra or 0)
            shape = (transposed_shape if extra else output_shape)(name, geometry, a.shape, b.shape)
        return Product(operator, a, b, bias, tuple(shape))

    def _result(self, operator: str, y: Tensor) -> Tensor:
        return y.transpose(0, 1) if self.output_padding and operator == "wgrad" else y

    def in_torch(self, product: Product) -> Tensor:
        operator, a, b, bias, shape = self._in_torchs_order(product)
        extra = self.output_padding or (0,) * len(self.stride)
        steps = *self[:3], bool(self.output_padding), extra, self.groups
        if operator == "fprop":
            return torch.ops.aten.convolution(a, b, bias, *steps)
        outline, is_of_input = a.new_empty(1).expand(shape), operator == "dgrad"
        x, w = (outline, b) if is_of_input else (b, outline)
        wanted = is_of_input, not is_of_input, False
        found = torch.ops.aten.convolution_backward(a, x, w, None, *steps, wanted)
        return self._result(operator, found[wanted.index(True)])

    def on_kernels(
        self, product: Product, fields: dict[str, object], seed: Tensor | None
    ) -> Tensor:
        operator, a, b, bias, shape = self._in_torchs_order(product)
        if self.output_padding:
            # This is an ordinary convolution whose input and result have changed places.
            a, b = (b, a) if operator == "wgrad" else (a, b)
            operator = {"fprop": "dgrad", "dgrad": "fprop"}.get(operator, operator)
        fields = fields | self._asdict() | {"operator": operator, "format_follows": None}
        fields["output_padding"] = self.output_padding or None
        call = Call(a, b, bias=bias, seed=seed, shape=tuple(shape))
        y = front_end.multiply((CONV1D, CONV2D, CONV3D)[len(self.stride) - 1], call, fields)
        return self._result(operator, y)


class Multiplier(NamedTuple):
    """Multiplies for one call of a layer. `text` is that of its `Settings`."""

    text: str
    kind: str
    steps: Sequence[int]  # A convolution has what `Images.of` reads here.
    offsets: Tensor | None
    seed: Tensor | None  # The accumulator rounds stochastically with this.

    def product(
        self,
        operator: str,
        a: Tensor,
        b: Tensor,
        dtype: torch.dtype,
        shape: Sequence[int] = (),
        bias: Tensor | None = None,
    ) -> Tensor:
        multiply = _traced_multiply if is_compiling() else _multiply
        return multiply(operator, a, b, bias, shape, dtype, *self)


def _rotates_rows(x: Tensor) -> bool:
    return isinstance(x, QuantizedTensor) and x._packing.rotated_axis == 0


def _multiply(
    operator: str,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    text: str,
    kind: str,
    steps: Sequence[int],
    offsets: Tensor | None,
    seed: Tensor | None,
) -> Tensor:
    precision = precision_of(text, kind)
    products: Matrices | Groups | Images = Matrices()
    if kind == IMAGES:
        products = Images.of(steps, a.dim() - 2)
    elif kind == GROUPS:
        assert offsets is not None
        products = Groups(offsets)
        # A grouped product would undo the rotations, as it cannot know that groups cut no run.
        if operator == "wgrad" and precision.rotations_cancel and all(map(_rotates_rows, (a, b))):
            a, b = unrotated(a), unrotated(b)
    accumulator = precision.accumulator
    if accumulator or isinstance(a, QuantizedTensor) or isinstance(b, QuantizedTensor):
        fields = _fields(precision, operator, dtype)
        seed = None if seed is None else seed + _OPERATORS.index(operator)
        y = products.on_kernels(Product(operator, a, b, bias, shape), fields, seed)
        if not accumulator or not saturates(accumulator):
            return y
        # The sums make an infinite operand finite, and a loss scaler must see it.
        is_finite = plain_values(a).isfinite().all() & plain_values(b).isfinite().all()
        return torch.where(is_finite, y, torch.nan)
    common = torch.promote_types(a.dtype, b.dtype)
    a, b, bias = a.to(common), b.to(common), None if bias is None else bias.to(common)
    with without_autocast(a.device.type):
        return products.in_torch(Product(operator, a, b, bias, shape)).to(dtype)


_traced_multiply = define_composite(
    "_layer_product(str operator, Tensor a, Tensor b, Tensor? bias, SymInt[] shape, "
    "ScalarType dtype, str text, str kind, int[] steps, Tensor? offsets, Tensor? seed) -> Tensor",
    _multiply,
)
