"""Describes one product of a layer, without its tensors."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._formats import Scheme
from .._ops import LARGEST_EXTENT, Request
from .._quant import Packing, Shape, strides_of
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from ..conv import Conv, Operator
from ..conv._geometry import channels_last, geometry_of, output_shape, transposed_shape
from ..gemm import Gemm
from ..gemm._gpu.ranges import end_of_range
from ..nn._layers import kinds
from ..nn._layers.experts.gates import Gate
from ..nn._layers.inputs import InputQuantizer, _turned, product_of
from ..nn._layers.kinds import Kind
from ..nn._layers.products import Window

# These are keyword arguments of a plan or of its call, which have many types.
Keywords = dict[str, Any]


class InExperts(NamedTuple):
    """What the fused path of transformers' experts does around one of its two products."""

    is_second: bool
    gate: Gate | None  # It follows the first product.
    has_norm: bool  # This follows the second.


@dataclasses.dataclass(frozen=True)
class InModel:
    """What only a model says of a layer.

    Attributes:
        stored: the weight's packing, if the checkpoint has it quantized already.
        static: the input's scales that were calibrated. Their values choose no kernel.
        siblings: how many weights share its global scale, itself included. It is 0 if none do.
        experts: its part in the fused path of experts, if it has one.
    """

    stored: Packing | None = None
    static: tuple[tuple[str, float], ...] = ()
    siblings: int = 0
    experts: InExperts | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    """A weight, and the inputs that it is multiplied by.

    Attributes:
        shape: the weight's, on the axes of its kind.
        weights, input: the schemes as `convert` takes them. None leaves the operand as floats.
        rows: the counts of the input's rows. A convolution has `image` and `window` instead.
        is_prequantized: whether the input is quantized before the call, and not within it.
        choices: the keywords that a plan fixes.
        origin: where it was given, such as a line of a file. Errors begin with this.
    """

    kind: Kind
    shape: Shape
    dtype: torch.dtype
    weights: Scheme | None
    input: Scheme | None
    has_bias: bool
    rows: tuple[range, ...] = ()
    image: Shape = ()
    window: Window | None = None
    is_prequantized: bool = False
    choices: tuple[tuple[str, object], ...] = ()
    in_model: InModel | None = None
    name: str = dataclasses.field(default="", compare=False)
    origin: str = dataclasses.field(default="", compare=False)

    @property
    def outputs(self) -> int:
        if self.window and self.window.is_transposed():
            return self.shape[1] * self.window.groups
        return self.shape[0 if self.window else -1 if self.kind.is_transposed else -2]

    @property
    def depth(self) -> int:
        """Returns K, which is the number of products in one sum."""
        if self.window:
            return math.prod(self.shape) // self.outputs
        return self.shape[-2 if self.kind.is_transposed else -1]

    @property
    def is_transposed_convolution(self) -> bool:
        return self.kind is Kind.TRANSPOSED_CONVOLUTION

    @property
    def experts(self) -> int | None:
        return self.shape[0] if self.kind.is_stacked else None

    @property
    def window_axes(self) -> int:
        return len(self.shape) - 2 if self.window else 0

    @property
    def steps(self) -> Keywords:
        """Returns the keywords of a convolution's function."""
        return self.window.steps() if self.window else {}

    @functools.cached_property
    def packing(self) -> Packing | None:
        if self.in_model and self.in_model.stored:
            return self.in_model.stored
        outline = torch.empty(self.shape, dtype=self.dtype, device="meta")
        try:
            return kinds.packing_for(self.kind, outline, self.weights) if self.weights else None
        except kinds.Unsuitable as reason:
            weight = f"a weight of {'x'.join(map(str, self.shape))}"
            if self.window:
                weight = f"filters whose count of input channels is {self.shape[1]}"
            raise ValueError(
                f"the weights' scheme {self.weights} does not suit {weight}: {reason}. Give "
                "another, such as int8:row"
            ) from None

    @functools.cached_property
    def quantizer(self) -> InputQuantizer | None:
        """Returns what a converted layer quantizes its input with."""
        if self.input is None:
            return None
        quantizer = InputQuantizer(self.input)
        quantizer.configure(self.input, dict(self.in_model.static if self.in_model else ()))
        return quantizer

    @property
    def in_scheme(self) -> str | None:
        """Returns the input's scheme on the input's own axes."""
        return str(_turned(self.input, self.window_axes, is_batched=True)) if self.input else None

    def input_shape(self, rows: int) -> Shape:
        return self.image or (rows, self.depth)

    def result_shape(self, rows: int) -> Shape:
        if not self.window:
            return rows, self.outputs
        name = product_of(self.window).function
        geometry = geometry_of(name, self.shape, **self.steps)
        if self.is_transposed_convolution:
            return transposed_shape(name, geometry, self.image, self.shape)
        return output_shape(name, geometry, self.image, self.shape, ("image", "filters"))

    def spans(self) -> Iterator[range]:
        """Cuts the counts of rows where one range of M ends, since each has its own kernel."""
        done = 0
        for rows in sorted(self.rows, key=lambda each: each.start):
            while (first := max(done + 1, rows.start)) < rows.stop:
                done = min(end_of_range(first), rows.stop - 1)
                yield range(first, done + 1)

    def empty_weight(self, device: str) -> torch.Tensor:
        if self.packing:
            return kinds.empty(self.packing, self.dtype, device)
        order = kinds.filter_order(self.kind, len(self.shape)) if self.window else None
        return self.empty(self.shape, device, order)

    def empty_bias(self, device: str) -> torch.Tensor | None:
        shape = (self.experts, self.outputs) if self.experts else (self.outputs,)
        return torch.empty(shape, dtype=self.dtype, device=device) if self.has_bias else None

    def empty_offsets(self, device: str) -> torch.Tensor | None:
        return torch.empty(self.experts, dtype=torch.int32, device=device) if self.experts else None

    def empty(self, shape: Shape, device: str, order: Shape | None = None) -> torch.Tensor:
        """Returns plain floats that by default lie as kernels read an input fastest."""
        if order is None:
            order = channels_last(len(shape)) if self.window else tuple(range(len(shape)))
        return torch.empty_strided(shape, strides_of(shape, order), dtype=self.dtype, device=device)

    def as_a(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the input as a plan takes it."""
        return quantize(x, self.in_scheme) if self.in_scheme and self.is_prequantized else x

    def as_b(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the weight as a plan takes it."""
        return weight if self.window or self.kind.is_transposed else weight.mT

    def plan(self, **choices: object) -> Gemm | Conv:
        """Returns the plan for the product. `choices` take the place of its own."""
        b = self.as_b(self.empty_weight("meta"))
        b_type = b.scheme if isinstance(b, QuantizedTensor) else self.dtype
        keywords: Keywords = dict(self.choices) | choices
        if self.is_transposed_convolution:
            keywords["operator"] = Operator.dgrad
        kind = Conv if self.window else Gemm
        return kind(self.in_scheme or self.dtype, b_type, self.dtype, **keywords)

    def arguments(
        self,
        a: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        offsets: torch.Tensor | None,
    ) -> Keywords:
        """Returns the arguments of the plan's call. `a` is what `as_a` gave."""
        in_scheme = None if self.is_prequantized else self.in_scheme
        own: Keywords = self.steps if self.window else {"offsets": offsets}
        if own.pop("output_padding", None) is not None:
            own["shape"] = self.result_shape(1)
        return {"a": a, "b": self.as_b(weight), "bias": bias, "in_scheme": in_scheme, **own}

    def request(self, plan: Gemm | Conv, x: torch.Tensor) -> Request:
        """Returns the plan's call for x, with other tensors that hold no values."""
        place = x.device.type
        others = self.empty_weight(place), self.empty_bias(place), self.empty_offsets(place)
        return plan._requests(**self.arguments(self.as_a(x), *others))[0]

    def check(self) -> None:
        """Raises a ValueError if it is no product, whatever the device."""
        result = self.result_shape(max((each[-1] for each in self.rows), default=1))
        sizes = {"M": math.prod(result) // self.outputs, "N": self.outputs, "K": self.depth}
        for name, size in sizes.items():
            if size > LARGEST_EXTENT:
                raise ValueError(f"{name} is {size}, and the limit is {LARGEST_EXTENT}")
        if max(map(math.prod, (self.shape, self.image, result))) >= 2**56:
            raise ValueError("a tensor of these sizes could not be addressed")
        self.plan()


@contextlib.contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Begins the message of an error with the place where its workload was given."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{origin}: {error}") from error
