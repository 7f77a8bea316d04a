"""Describes the three operators of a convolution to the front end."""

import dataclasses

import torch

from .._formats import has_text
from .._native.conv import StrideSupport
from .._ops import Call, Like, Lowering, Operand, Operands, Product, Refusal, Shape, multiply
from .._quant import Packing
from .._runtime import choice, integer
from ..gemm import _devices
from ..gemm._bias import is_integer, scaled_bias
from . import _analysis, _portable
from ._geometry import (
    LARGEST_EXTENT,
    Padding,
    Sizes,
    Task,
    channels_last,
    geometry_of,
    is_channels_last,
    least_input,
    output_shape,
    padding_of,
    sizes_of,
    transposed_shape,
)

# For a and for b, this has the operator that gives its gradient, and whether that takes the
# result's gradient as its first operand. Its other operand is the one of a and b that is left.
_GRADIENTS = {
    "fprop": {"a": ("dgrad", True), "b": ("wgrad", True)},
    "dgrad": {"a": ("fprop", True), "b": ("wgrad", False)},
    "wgrad": {"a": ("fprop", False), "b": ("dgrad", False)},
}
# These are the fields of a call that stand for the forward convolution's input and filter.
_FORWARD_OPERANDS = {
    "fprop": ("a", "b"),
    "dgrad": ("the result", "b"),
    "wgrad": ("b", "the result"),
}


@has_text
@dataclasses.dataclass(frozen=True, eq=False)
class Convolution(Product):
    """The stride, padding, dilation and groups are those of the forward convolution."""

    operator: str = "fprop"
    stride: Sizes = (1,)
    padding: Padding | str = (0,)
    output_padding: Sizes | None = None  # Only a transposed function and its gradients have it.
    dilation: Sizes = (1,)
    groups: int = 1
    mirrored: bool = False
    needs_unit_stride: bool = False
    # A function fixes the count of spatial axes, and so its input may lack the batch axis.
    spatial_axes: int | None = None
    # The result has its channels last if one of these operands has. None means that it always has.
    format_follows: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        fields, function = vars(self), self.function
        fields["stride"] = sizes_of(self.stride, f"{function}: stride", 1)
        fields["dilation"] = sizes_of(self.dilation, f"{function}: dilation", 1)
        fields["groups"] = integer(self.groups, f"{function}: groups", 1, LARGEST_EXTENT)
        if self.output_padding is not None:
            name = f"{function}: output_padding"
            fields["output_padding"] = sizes_of(self.output_padding, name, 0)
        if isinstance(self.padding, str):
            if self.output_padding is not None:
                raise TypeError(f"{function}: padding is {self.padding!r}, but must be numbers")
            fields["padding"] = choice(self.padding, f"{function}: padding", ("same", "valid"))
        else:
            fields["padding"] = padding_of(self.padding, f"{function}: padding")
        super().__post_init__()

    def _lacks_batch(self, rank: int) -> bool:
        return self.spatial_axes is not None and rank == self.spatial_axes + 1

    def task(self, call: Call) -> Task:
        """Checks the shapes against each other. Those that it returns have a batch axis."""
        function, operator, shape = self.function, self.operator, call.shape
        a, b = tuple(call.a.shape), tuple(call.b.shape)
        if self._lacks_batch(len(a)):
            a, shape = (1, *a), shape and (1, *shape)
        self._check_ranks(a, b, shape)
        weight = shape if operator == "wgrad" else b
        if weight is None:
            raise ValueError(
                f"{function}: Operator.wgrad needs the filter's shape: pass shape, out or problem"
            )
        steps = self.stride, self.padding, self.dilation, self.groups, self.mirrored
        geometry = geometry_of(function, weight, *steps, self.output_padding or 0)
        if operator == "dgrad" and shape is None and self.output_padding is not None:
            shape = transposed_shape(function, geometry, a, b)
        if self.needs_unit_stride and set(geometry.stride) != {1}:
            raise Refusal(
                f"{function}: the stride is {geometry.stride}, but the plan is for "
                "StrideSupport.unity",
                stride_support=StrideSupport.strided,
            )
        input = {"fprop": a, "wgrad": b}.get(operator) or shape or least_input(geometry, a, b)
        x, w = map(self.name_of, _FORWARD_OPERANDS[operator])
        output = output_shape(function, geometry, input, weight, (x, w))
        name, given = ("the result", shape or output) if operator == "fprop" else ("a", a)
        if given != output:
            raise ValueError(
                f"{function}: {name} has the shape {given}, but an input of {input} and a filter "
                f"of {weight} give {output}"
            )
        return Task(
            operator, geometry, {"fprop": output, "dgrad": input, "wgrad": weight}[operator]
        )

    def _check_ranks(self, a: Shape, b: Shape, result: Shape | None) -> None:
        function = self.function
        if self.spatial_axes is not None:
            rank = self.spatial_axes + 2
            for field, shape, counts in (("a", a, f"{rank - 1} or {rank}"), ("b", b, rank)):
                if len(shape) != rank:
                    raise ValueError(
                        f"{function}: {self.name_of(field)} has the shape {shape}, but must have "
                        f"{counts} axes"
                    )
        if len(a) != len(b) or not 3 <= len(a) <= 5:
            raise ValueError(
                f"{function}: a has the shape {a} and b {b}, but both must have 3, 4 or 5 axes"
            )
        if result is not None and len(result) != len(a):
            raise ValueError(
                f"{function}: the result's shape is {result}, but must have {len(a)} axes"
            )

    def normalized(self, call: Call) -> Call:
        if self.kinds or not is_integer(call.bias):
            return call
        self.result_shape(call)
        return call._replace(bias=scaled_bias(self.function, call, self.channel_axes(call.b.shape)))

    def channel_axes(self, weight: Shape) -> Shape:
        """Returns the weight's axes on which each output channel has one index."""
        if self.operator != "dgrad":
            return (0,)
        # In a depthwise one, each output channel has one input channel.
        return (1, 0) if self.groups == weight[0] else (1,)

    def result_shape(self, call: Call) -> Shape:
        shape = self.task(call).shape
        if call.bias is not None and tuple(call.bias.shape) != shape[1:2]:
            raise ValueError(
                f"{self.function}: bias has the shape {tuple(call.bias.shape)}, but the result has "
                f"{shape[1]} channels"
            )
        return shape[1:] if self._lacks_batch(len(call.a.shape)) else shape

    def result_order(self, call: Call, rank: int) -> Shape:
        strides = [getattr(call, field).stride() for field in self.format_follows or ()]
        if self.operator == "dgrad" and strides[1:] and strides[1][0] == 1:
            # This weight lies as the kernels read it, which says nothing of the caller's format.
            del strides[1]
        is_last = any(
            is_channels_last((0,) * self._lacks_batch(len(each)) + each) for each in strides
        )
        return (
            self.kernel_order(rank)
            if is_last or self.format_follows is None
            else tuple(range(rank))
        )

    def kernel_order(self, rank: int) -> Shape:
        return (*range(1, rank), 0) if self._lacks_batch(rank) else channels_last(rank)

    def summed_axes(self, call: Call) -> dict[str, int] | None:
        is_whole = self.operator == "fprop" and self.task(call).geometry.groups == 1
        return dict.fromkeys("ab", 1 - call.b.dim()) if is_whole else None

    def can_write(self, d: Operand, call: Call) -> bool:
        return _analysis.can_write(self.task(call), self._with_batch(d))

    def can_encode(self, packing: Packing) -> bool:
        # Kernels take scales for the whole tensor, or for its channels.
        channels = int(self.operator != "wgrad" and not self._lacks_batch(len(packing.shape)))
        return all(
            size in (None, int(axis == channels)) for axis, size in enumerate(packing.extents)
        )

    def _with_batch(self, x: Operand) -> Operand:
        return x.with_new_axis(-1 - len(x.shape)) if self._lacks_batch(len(x.shape)) else x

    def lower(self, call: Call, operands: Operands, device: torch.device | None) -> Lowering:
        for field, operand in zip(operands._fields, operands[:5], strict=False):
            if operand and operand.values.element.is_complex:
                raise TypeError(
                    f"{self.function}: {field} is {operand.label}, but a convolution must be real"
                )
        operands = operands._replace(
            a=self._with_batch(operands.a),
            d=self._with_batch(operands.d),
            more_results=tuple(map(self._with_batch, operands.more_results)),
        )
        return _analysis.Analyst(self, self.task(call), call, operands, device).lowering()

    implement = _devices.implement

    def in_torch(self, a: torch.Tensor, b: torch.Tensor, call: Call) -> torch.Tensor:
        if self._lacks_batch(a.dim()):
            return _portable.convolve(self.task(call), a[None], b)[0]
        return _portable.convolve(self.task(call), a, b)

    def bias_shape(self, bias: Shape, a: Shape, b: Shape) -> Shape:
        return (*bias, *(1,) * (len(b) - 2))

    def gradient_of(
        self, role: str, own: Like, other: torch.Tensor, gradient: torch.Tensor, call: Call
    ) -> torch.Tensor:
        # The gradients of each operator are the other two operators.
        shape = tuple(own.shape)
        gradient, other = (x[None] if self._lacks_batch(x.dim()) else x for x in (gradient, other))
        operator, is_first = _GRADIENTS[self.operator][role]
        dtype = own.dtype if own.dtype.itemsize > 1 else torch.float32
        found = multiply(
            self.bare(dtype, operator=operator, format_follows=None),
            Call(
                *((gradient, other) if is_first else (other, gradient)),
                shape=(1, *shape) if self._lacks_batch(len(shape)) else shape,
                alpha=call.alpha,
            ),
        )
        return found.reshape(shape).to(own.dtype)


CONV1D, CONV2D, CONV3D = (
    Convolution(f"conv{axes}d", spatial_axes=axes, format_follows=("a", "b")) for axes in (1, 2, 3)
)
TRANSPOSED1D, TRANSPOSED2D, TRANSPOSED3D = (
    Convolution(
        f"conv_transpose{axes}d",
        operator="dgrad",
        output_padding=(0,),
        spatial_axes=axes,
        format_follows=("a", "b"),
    )
    for axes in (1, 2, 3)
)
