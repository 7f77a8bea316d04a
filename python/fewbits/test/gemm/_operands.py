"""Random operands of any type and layout, each with the exact values that it stands for.

Values are int64 or float64 on the host. Complex ones have a last axis of 2.
"""

import math
from typing import NamedTuple, TypeAlias

import torch

from ..._formats import Fixed, Int, Scheme
from ..._layout import TORCH_DTYPES, TensorView, get_tensor_ref, zeroed_view
from ..._native import dtype, element, layout
from ..._tensor import QuantizedTensor, repacked
from ..._tensor.quantize import quantize
from .._tensors import ends_of, fill, random_values, to_tensor

Type: TypeAlias = dtype | Scheme
Shape = tuple[int, ...]

TORCH_LAYOUTS = (layout.RowMajor, layout.ColumnMajor)
# This many elements keep the alignment that a packed matrix has.
_PADDING = 64


class Operand(NamedTuple):
    """The plan is called with `given`, which stands for exactly `values`."""

    given: torch.Tensor | TensorView
    values: torch.Tensor

    @property
    def sizes(self) -> torch.Tensor:
        """Gives the values, or a bound on their two terms if a kernel may sum the biases apart."""
        q = self.given
        if not (isinstance(q, QuantizedTensor) and q.scheme.bias_levels):
            return self.values
        blank = q._buffers._replace(codes=torch.zeros_like(q._codes))
        return self.values.abs() + 2 * values_of(QuantizedTensor(q._packing, blank, q.dtype)).abs()

    @property
    def scale(self) -> torch.Tensor | None:
        return self.given.scale if isinstance(self.given, QuantizedTensor) else None


def is_complex(kind: Type) -> bool:
    return isinstance(kind, dtype) and element.part_of(kind) is not kind


def is_integer(kind: Type) -> bool:
    return isinstance(kind, dtype) and element.is_integer(kind)


def is_signed(kind: Type) -> bool:
    return (
        element.is_signed(kind)
        if isinstance(kind, dtype)
        else kind.element.min < 0 or kind._has_offsets
    )


def is_tensor(kind: Type, order: layout) -> bool:
    """Returns whether such an operand is a tensor, and not a view, which has no batch axis."""
    return isinstance(kind, Scheme) or (kind in TORCH_DTYPES and order in TORCH_LAYOUTS)


def largest_value(kind: Type) -> float:
    """Returns infinity if the range is too large to matter, or if a scale extends it."""
    if isinstance(kind, Scheme):
        return kind.element.max if kind.block is None else math.inf
    if is_integer(kind):
        return ends_of(kind)[1]
    return 65504 if element.part_of(kind) is dtype.f16 else math.inf


def natural_size(kind: Type) -> float:
    """Returns how large values must be to use all of the type's bits."""
    is_evenly_spaced = (
        isinstance(kind, Scheme) and kind.block is None and isinstance(kind.element, Int | Fixed)
    )
    if is_integer(kind) or is_evenly_spaced:
        return largest_value(kind) + 1
    return min(largest_value(kind), 4)


def sparse_masks(m: int, n: int, k: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns where an (M, K) and a (K, N) operand are not zero.

    The error allowed grows with a sum's count of products, until it hides the loss of many. So the
    steps of K are dealt out among the sums. Every step counts in some sum, and every sum gets at
    least two steps, since an empty one would be allowed no error at all.
    """
    sums = max(k // 2, 1)
    rows = max(min(m, sums), 1)
    columns = max(min(n, sums // rows), 1)
    turns = random_values(dtype.f64, (k,), seed).argsort()
    row, column = (torch.arange(side, device="cpu") for side in (m, n))
    return row[:, None] % rows == turns % rows, turns[:, None] // rows % columns == column % columns


def _thinned(x: torch.Tensor, size: float, mask: torch.Tensor) -> torch.Tensor:
    """Zeroes the values outside the mask, and moves the rest near ±size so that each one shows."""
    # Complex integers come with a last axis that the mask lacks.
    if x.is_complex() or x.dim() > mask.dim():
        parts = torch.view_as_real(x) if x.is_complex() else x
        return torch.view_as_complex(_thinned(parts, size, mask[..., None]))
    x = x.double()
    return ((x + torch.full_like(x, 3 * size).copysign(x)) / 4).where(mask, 0)


def plain(
    kind: dtype,
    order: layout,
    shape: Shape,
    size: float,
    seed: int,
    device: torch.device,
    mask: torch.Tensor | None = None,
) -> Operand:
    """Returns random values whose magnitude is at most `size`, and zeros outside any mask."""
    matrix = zeroed_view(kind, order, (math.prod(shape[:-1]), shape[-1]), "cpu")
    x = random_values(kind, matrix.extent(), seed, -size, size)
    if mask is not None:
        x = _thinned(x, size, mask.expand(shape).flatten(0, -2))
    fill(matrix, x)
    values = values_of(matrix).view((*shape, 2) if is_complex(kind) else shape)
    if not is_tensor(kind, order):
        return Operand(moved(matrix, device), values)
    tensor = (torch.view_as_complex(values) if is_complex(kind) else values).to(TORCH_DTYPES[kind])
    return Operand(_in_order(tensor, order).to(device), values)


def quantized(
    scheme: Scheme,
    order: layout,
    shape: Shape,
    size: float,
    seed: int,
    device: torch.device,
    *,
    is_b: bool,
    mask: torch.Tensor | None = None,
) -> Operand:
    """Returns random values, quantized on the host so that only the product is tested."""
    is_weight = is_b and scheme.along == -1 and scheme.block != "axis1"
    x = random_values(dtype.f64, shape, seed, -size, size)
    if mask is not None:
        # Under an offset, a zero survives a kernel's roundings only as the least of its block.
        has_signs = is_signed(scheme) and not scheme._has_offsets
        x = _thinned(x if has_signs else x.abs(), size, mask.expand(shape))
    elif scheme.block is not None:
        x = (x + size / 4 * scheme._has_offsets) * _unevenness(shape, seed)
    q = quantize(x.mT, scheme).mT if is_weight else quantize(x, scheme)
    assert isinstance(q, QuantizedTensor)
    axes = list(range(len(shape)))
    q = repacked(q, axes if order is layout.RowMajor else [*axes[:-2], axes[-1], axes[-2]])
    return Operand(q.to(device), values_of(q))


def values_of(result: torch.Tensor | TensorView) -> torch.Tensor:
    if isinstance(result, TensorView):
        result = to_tensor(moved(result, "cpu"))
    result = result.cpu()
    if isinstance(result, QuantizedTensor):
        return result.dequantize(torch.float64)
    if result.is_complex():
        return torch.view_as_real(result).double()
    return result.double() if result.is_floating_point() else result.long()


def _unevenness(shape: Shape, seed: int) -> torch.Tensor:
    """Returns factors that give each row, column and block its own scale, even a power of two."""
    exponents = torch.zeros(shape, dtype=torch.float64, device="cpu")
    for axis in (-2, -1):
        for run in (1, 16, 128):
            seed += 1
            each_run = random_values(dtype.f64, (-(-shape[axis] // run),), seed, -1.25, 0.5)
            along = each_run.repeat_interleave(run)[: shape[axis]]
            exponents += along if axis == -1 else along[:, None]
    return exponents.exp2()


def _in_order(tensor: torch.Tensor, order: layout) -> torch.Tensor:
    return tensor.mT.contiguous().mT if order is layout.ColumnMajor else tensor


def spoilt(shape: Shape, kind: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns a tensor that has every bit set, which is NaN in most floats."""
    ones = torch.full((math.prod(shape) * kind.itemsize,), 0xFF, dtype=torch.uint8, device=device)
    return ones.view(kind).view(shape)


def amid_padding(x: torch.Tensor, step: int) -> torch.Tensor:
    """Returns the matrix as a slice of a larger one, of which it takes every `step`th column.

    The rest is spoilt, so that a stray read shows.
    """
    rows, columns = x.shape
    whole = spoilt((rows + 2 * _PADDING, step * columns + 2 * _PADDING), x.dtype, x.device)
    return whole[_PADDING:-_PADDING, _PADDING:-_PADDING:step].copy_(x)


def moved(view: TensorView, device: torch.device | str) -> TensorView:
    ref = view.ref()
    return get_tensor_ref(ref._memory.tensor.to(device), ref.dtype, ref.layout()).view(
        view.extent()
    )
