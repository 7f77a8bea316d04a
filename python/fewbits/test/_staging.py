"""Carries torch tensors to the native references, which know only views of host memory, and back.

A tensor may have any strides and lie on any device. It is staged as a contiguous copy on the host,
in a type that the references have and that holds each of its values exactly.
"""

import torch

from .._formats import Scheme
from .._layout import TORCH_DTYPES, TensorView, get_tensor_ref, require_memory
from .._native import dtype, layout
from .._ops import type_of
from .._runtime.arguments import repeats_elements
from .._tensor import QuantizedTensor, fake_quantize
from .._tensor.quantize import quantize

# This is the layout of a contiguous torch tensor of each rank.
_ROW_MAJOR = {2: layout.RowMajor, 4: layout.TensorNHWC, 5: layout.TensorNDHWC}


def is_float8(kind: object) -> bool:
    return isinstance(kind, torch.dtype) and str(kind).startswith("torch.float8")


def element_type_of(x: torch.Tensor | TensorView, name: str) -> dtype | Scheme:
    """Returns a scheme for a quantized or a float8 tensor, and otherwise a dtype."""
    if isinstance(x, TensorView):
        return x.dtype
    if isinstance(x, QuantizedTensor):
        return x.scheme
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} is {x!r}; it must be a tensor or a tensor view")
    if x.dtype not in TORCH_DTYPES.values() and not is_float8(x.dtype):
        raise TypeError(
            f"{name} is {x.dtype}; it must hold one integer, float or complex number in each "
            "element, or be a QuantizedTensor"
        )
    return type_of(x.dtype, name)


def packed_view(values: torch.Tensor, kind: dtype, extent: tuple[int, ...]) -> TensorView:
    """Returns a view of a contiguous tensor's memory."""
    return get_tensor_ref(values, kind, _ROW_MAJOR[len(extent)].packed(extent)).view(extent)


class Staged:
    """A copy of a tensor on the host, whose axes are in the given order.

    Attributes:
        values: the contiguous copy.
        view: a view of that copy. It is one row if no layout has the tensor's rank.
    """

    def __init__(
        self,
        tensor: torch.Tensor,
        name: str,
        order: tuple[int, ...] | None = None,
        *,
        written: bool = False,
    ) -> None:
        self._tensor, self._type = tensor, element_type_of(tensor, name)
        is_quantized = isinstance(tensor, QuantizedTensor)
        source = tensor.dequantize(torch.float64) if isinstance(tensor, QuantizedTensor) else tensor
        require_memory(source, name)
        if written:
            _require_writable(tensor, name)
        if isinstance(self._type, dtype):
            kind = self._type
        else:
            # A result stays in float64 until it is stored, so that it is rounded only once.
            kind = dtype.f64 if written or is_quantized else dtype.f32
        self._order = order or tuple(range(tensor.dim()))
        source = source.detach().permute(self._order)
        self.values = torch.empty(source.shape, dtype=TORCH_DTYPES[kind], device="cpu")
        self.values.copy_(source)
        extent = tuple(source.shape) if source.dim() in _ROW_MAJOR else (1, source.numel())
        self.view = packed_view(self.values, kind, extent)

    def store(self, saturate: bool = False) -> None:
        """Writes the copy back to the tensor. `saturate` clamps what a float8 cannot hold."""
        tensor = self._tensor
        values = self.values.movedim(tuple(range(tensor.dim())), self._order)
        if isinstance(tensor, QuantizedTensor):
            quantize(values.to(tensor.device), tensor.scheme, out=tensor)
            return
        if isinstance(self._type, Scheme):
            overflow = "saturate" if saturate else "special"
            values = fake_quantize(values, self._type, overflow=overflow).to(tensor.dtype)
        tensor.copy_(values)


def require_shape(tensor: torch.Tensor, shape: tuple[int, ...], name: str) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {shape} is needed")


def _require_writable(tensor: torch.Tensor, name: str) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, but this write records none: write under torch.no_grad()"
        )
    if not isinstance(tensor, QuantizedTensor) and repeats_elements(tensor):
        raise ValueError(f"{name} has elements that share memory, as after expand: clone it first")
