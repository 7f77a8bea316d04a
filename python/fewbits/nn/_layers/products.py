"""Says which of torch's functions are products, and how each one uses its operands."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import constant_when_traced

Function = Callable[..., Any]

_CONVOLUTIONS: tuple[Callable[..., Tensor], ...] = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED_CONVOLUTIONS = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


class Product(NamedTuple):
    """A function that multiplies two operands."""

    # These name its leading arguments. The last two are the operands.
    arguments: tuple[str, ...]
    # Each operand is summed along one axis.
    summed_axes: tuple[int, int] = (-1, -2)
    # This counts a convolution's spatial axes.
    window_axes: int = 0
    # This is True if it has a kernel for two quantized operands.
    takes_codes: bool = True
    # This is True for a transposed convolution.
    is_transposed: bool = False


class Window(NamedTuple):
    """A convolution's arguments, as torch takes them."""

    size: Sequence[int]
    stride: int | Sequence[int] = 1
    padding: int | Sequence[int] | str = 0
    dilation: int | Sequence[int] = 1
    groups: int = 1
    # Only a transposed convolution has this.
    output_padding: int | Sequence[int] | None = None

    # These are no properties, since torch 2.9 cannot compile those of a named tuple.
    def is_transposed(self) -> bool:
        return self.output_padding is not None

    def steps(self) -> dict[str, Any]:
        """Returns the keywords of the convolution's function."""
        steps = {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
        }
        return steps | {"output_padding": self.output_padding} if self.is_transposed() else steps

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Calls torch's function for this convolution."""
        functions = _TRANSPOSED_CONVOLUTIONS if self.is_transposed() else _CONVOLUTIONS
        return functions[len(self.size) - 1](x, weight, bias, **self.steps())


def window_of(product: Product, args: Sequence[Any], kwargs: dict[str, Any]) -> Window:
    """Returns the window of a call to one of torch's convolutions."""
    names, steps = ["stride", "padding", "dilation", "groups"], dict(kwargs)
    if product.is_transposed:
        names = ["stride", "padding", "output_padding", "groups", "dilation"]
        steps.setdefault("output_padding", 0)
    steps |= {names[place]: value for place, value in enumerate(args[3:])}
    return Window(args[1].shape[2:], **{k: v for k, v in steps.items() if k != "bias"})


def forms_of(*names: str) -> list[Function]:
    """Returns the functions and the methods of these names that this torch has."""
    places = [(owner, name) for name in names for owner in (torch, Tensor, F)]
    # A strict export passes Python's own operators.
    places += [(operator, name) for name in names if name.startswith("__")]
    return [getattr(owner, name) for owner, name in places if hasattr(owner, name)]


PRODUCTS: dict[Function, Product] = {
    F.linear: Product(("input", "weight"), (-1, -1)),
    **{
        function: Product(("input", "weight"), window_axes=axes, is_transposed=is_transposed)
        for is_transposed, functions in ((False, _CONVOLUTIONS), (True, _TRANSPOSED_CONVOLUTIONS))
        for axes, function in enumerate(functions, 1)
    },
    torch.linalg.matmul: Product(("input", "other"), takes_codes=False),
    **dict.fromkeys(
        forms_of("linear_cross_entropy"),
        Product(("input", "linear_weight"), (-1, -1), takes_codes=False),
    ),
    **dict.fromkeys(forms_of("matmul", "__matmul__"), Product(("input", "other"))),
    **dict.fromkeys(forms_of("mm", "bmm"), Product(("input", "mat2"))),
    **dict.fromkeys(forms_of("grouped_mm"), Product(("mat_a", "mat_b"))),
    **dict.fromkeys(forms_of("_grouped_mm"), Product(("input", "mat2"))),
    **dict.fromkeys(forms_of("mv"), Product(("input", "vec"))),
    **dict.fromkeys(forms_of("addmm"), Product(("input", "mat1", "mat2"))),
    **dict.fromkeys(forms_of("addmv"), Product(("input", "mat", "vec"), takes_codes=False)),
    **dict.fromkeys(
        forms_of("baddbmm", "addbmm"), Product(("input", "batch1", "batch2"), takes_codes=False)
    ),
}

# These compute with a weight too, but have no operand that is plainly the layer's input.
OTHER_USES: set[Function] = {
    *forms_of("embedding", "embedding_bag", "multi_head_attention_forward", "bilinear"),
    *forms_of("einsum", "tensordot", "inner", "dot", "__rmatmul__"),
    *forms_of("scaled_dot_product_attention", "cdist", "convolution"),
    torch.linalg.multi_dot,
    torch.linalg.vecdot,
    torch.ops.fewbits.multiply.default,
}

# The results of these are still the weight, in another shape. The first kind share its memory.
VIEWS: set[Function] = {
    *forms_of("t", "transpose", "swapaxes", "permute", "movedim", "squeeze", "unsqueeze"),
    *forms_of("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "adjoint"),
    *forms_of("__getitem__", "narrow", "select", "chunk", "split", "tensor_split", "unbind"),
    *(getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH")),
}
CASTS: set[Function] = {
    *(getattr(Tensor, name) for name in ("to", "type", "type_as", "cpu", "cuda", "contiguous")),
    *(getattr(Tensor, name) for name in ("float", "half", "bfloat16", "double")),
}
JOINS: set[Function] = {*forms_of("cat", "concat", "concatenate", "stack", "vstack", "hstack")}
REPEATS: set[Function] = {*forms_of("expand", "expand_as", "repeat", "tile")}
INDEXINGS: set[Function] = {*forms_of("__getitem__", "index_select")}
SCALINGS: set[Function] = {*forms_of("mul", "__mul__", "__rmul__", "div", "__truediv__")}
# These change a weight's values on its way to a product.
TRANSFORMS: set[Function] = {
    *SCALINGS,
    *forms_of("masked_fill", "where", "tril", "triu", "normalize", "neg", "__neg__"),
    *forms_of("flip", "roll", "pad", "index_copy"),
}
SUMS: set[Function] = {*forms_of("add", "__add__", "__radd__")}
# A model uses a weight in one of these when it spreads the weight over a larger tensor.
ELEMENTWISE: set[Function] = {*SCALINGS, *SUMS, *forms_of("add_", "__iadd__")}


_WRITING_METHODS = ("setitem", "iadd", "isub", "imul", "itruediv", "set")
_QUESTIONS = ("__get__", "data_ptr", "untyped_storage", "register_hook", "size", "dim", "numel")
_LAYOUT = ("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "requires_grad")


@constant_when_traced
def writes(func: Function) -> bool:
    """Says whether the function changes its first argument."""
    name = getattr(func, "__name__", "")
    return name.strip("_") in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__"))


@constant_when_traced
def detaches(func: Function) -> bool:
    """Says whether the function is `detach`, or reads `data`."""
    return func in (torch.detach, Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


@constant_when_traced
def asks_about_parameter(func: Function) -> bool:
    """Says whether the function asks about a tensor itself, and not about its values."""
    return getattr(func, "__name__", "") in _QUESTIONS


def asks_about_layout(func: Function) -> bool:
    """Says whether the function reads only a tensor's sizes, its type or its place."""
    name = getattr(func, "__name__", "")
    return (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _LAYOUT  # type: ignore[attr-defined]


def as_product(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Product, list[Any], dict[str, Any]] | None:
    """Returns how `func` multiplies, and its arguments with both operands given by position."""
    if func is torch.einsum:
        args = [args[0], *args[1]] if isinstance(args[1], (list, tuple)) else args
        product = _einsum(args[0]) if len(args) == 3 and isinstance(args[0], str) else None
    else:
        product = PRODUCTS.get(func)
    if product is None:
        return None
    named = product.arguments[len(args) :]
    others = {name: value for name, value in kwargs.items() if name not in named}
    return product, [*args, *(kwargs.get(name) for name in named)], others


def _einsum(equation: str) -> Product | None:
    """Returns the product of an equation that has two operands and sums along one index."""
    operands, _, result = equation.replace(" ", "").partition("->")
    first, _, second = operands.partition(",")
    summed = [index for index in first if index in second and index not in f"{result}."]
    if len(summed) != 1:
        return None
    axes = _axis_of(summed[0], first), _axis_of(summed[0], second)
    return Product(("equation", "first", "second"), axes, takes_codes=False)


def _axis_of(index: str, indices: str) -> int:
    at = indices.index(index)
    return at if "." in indices[at:] else at - len(indices)
