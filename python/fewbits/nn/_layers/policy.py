"""What the products that read one weight do to their operands."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._formats import Scheme
from ..._ops import Call, Product, multiply
from ..._ops.nested import on_rows
from ..._quant import narrowing_scale
from ..._runtime import is_compiling, is_intercepted, unseen_by_modes
from ..._tensor import QuantizedTensor, fake_quantize, in_order, is_dtensor, structure
from ...conv._geometry import is_channels_last
from . import kinds, products
from .inputs import InputQuantizer
from .products import Window

# It is shown each input, with the summed axis last, and the window if it is a convolution's.
Observer = Callable[[torch.Tensor, Window | None], None]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Sibling(NamedTuple):
    """Refers to another weight with the same global scale."""

    parameters: Mapping[str, torch.Tensor | None]  # These are its layer's.
    attribute: str
    # While it is not at hand, its least and greatest element from its conversion serve.
    last_ends: tuple[float, float]

    def ends(self, device: torch.device) -> torch.Tensor:
        weight = self.parameters.get(self.attribute)
        if (
            weight is None
            or isinstance(weight, QuantizedTensor)
            or weight.is_meta
            or is_dtensor(weight)
        ):
            return torch.tensor(self.last_ends, dtype=torch.float32, device=device)
        return kinds.ends_of(plain(weight))


@dataclasses.dataclass(frozen=True, eq=False)
class Simulation:
    """Says how a float weight is rounded."""

    asked: Scheme  # This is for a matrix of outputs by inputs.
    turned: Scheme  # This is the same on the weight's own axes.
    siblings: tuple[Sibling, ...] = ()

    def global_scale(self, weight: torch.Tensor) -> torch.Tensor | None:
        """Returns the scale that the weight shares with its siblings, if it has any."""
        if not self.siblings or weight.is_meta:
            return None
        ends = [kinds.ends_of(weight), *(each.ends(weight.device) for each in self.siblings)]
        return kinds.shared_global_scale(ends, self.asked)

    def rounded(self, weight: torch.Tensor) -> torch.Tensor:
        scale = narrowing_scale(self.turned._text, weight.dtype)
        return fake_quantize(
            weight, self.turned, scale=scale, global_scale=self.global_scale(weight)
        )


class Policy:
    """Holds the settings of one weight of a converted layer. A call only reads them."""

    # This is True if the weight is a training layer's, which rounds it by itself.
    is_trained = False

    def __init__(self, kind: kinds.Kind, weight: torch.Tensor) -> None:
        self.kind = kind
        self.simulation: Simulation | None = None
        self.inputs: InputQuantizer | None = None
        # While calibration watches the layer, its input stays as it is.
        self.observer: Observer | None = None
        # A packed filter has its channels last, so the float filter's format is kept here.
        self.channels_last = (
            weight.dim() in _CHANNELS_LAST
            and not isinstance(weight, QuantizedTensor)
            and is_channels_last(weight.stride())
        )
        # These two tell the layer's own product from one with the transposed weight.
        self.width = 0
        self.inputs_are_innermost = True

    @property
    def sees_inputs(self) -> bool:
        return self.inputs is not None or self.observer is not None

    @property
    def is_active(self) -> bool:
        return self.simulation is not None or self.sees_inputs or self.kind.is_convolution

    def measure(self, weight: torch.Tensor) -> None:
        """Notes where this weight's inputs lie."""
        matrix = plain(weight).transpose(0, 1) if self.kind.has_inputs_first else plain(weight)
        if self.kind.is_stacked:
            matrix = torch.empty_strided(matrix.shape[1:], matrix.stride()[1:], device="meta")
            matrix = matrix.t() if self.kind.is_transposed else matrix
        self.width = matrix.shape[1:].numel()
        self.inputs_are_innermost = matrix.dim() < 2 or matrix.stride(1) <= matrix.stride(0)

    def sums_over_inputs(self, weight: torch.Tensor, axis: int, is_turned: bool) -> bool:
        """Says whether `axis` of this view of the weight runs over the layer's inputs."""
        if weight.dim() < 2 or weight.shape[axis] > self.width:
            return False
        if weight.shape[axis] == self.width and weight.shape[-1] != weight.shape[-2]:
            return True
        is_innermost = weight.stride(axis) == min(weight.stride(-1), weight.stride(-2))
        return (is_innermost != is_turned) == self.inputs_are_innermost

    def operand(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the weight as a product reads it: packed, rounded or as it is."""
        if isinstance(weight, QuantizedTensor):
            return weight
        return plain(weight) if self.simulation is None else self.simulation.rounded(plain(weight))

    def input(self, x: torch.Tensor, window: Window | None, as_codes: bool = False) -> torch.Tensor:
        """Returns the input as a product reads it. Its summed axis is the last, or the channels."""
        if self.observer is not None:
            self.observer(x, window)
        elif self.inputs is not None:
            return self.inputs.quantized(x, window, as_codes)
        return x

    def joined(self, policies: Sequence["Policy"], weight: torch.Tensor) -> "Policy | None":
        """Returns the policy of a tensor that is made of several weights, `weight` first."""
        return self

    def take_over(
        self,
        func: products.Function,
        product: products.Product,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        side: int,
    ) -> torch.Tensor | None:
        """May run a product with the layer's input, in which operand `side` is the weight."""
        return None

    def multiply(
        self,
        product: Product,
        x: torch.Tensor,
        weight: QuantizedTensor,
        bias: torch.Tensor | None,
        window: Window | None,
        fields: dict[str, object] | None = None,
    ) -> torch.Tensor:
        """Runs a product with a packed weight, and quantizes its input in the same call."""
        inputs = self.inputs
        if self.observer is not None:
            self.observer(x, window)
        elif inputs is not None and type(x) is not QuantizedTensor:
            if inputs.meter is not None:
                return _metered(inputs, window, fields, product, Call(x, weight, None, bias))
            if is_compiling():
                fields = {**(fields or {}), **inputs.fields_for(x, window)}
            else:
                product = inputs.product_for(x, window)
            scale, zero_point, global_scale = inputs.scales_for(x)
            # Keywords would cost the host a fiftieth of a small layer's time.
            call = Call(x, weight, None, bias, None, None, scale, zero_point, global_scale)
            return multiply(product, call, fields)
        return multiply(product, Call(x, weight, None, bias), fields)

    def formatted(self, y: torch.Tensor, x: torch.Tensor, window_axes: int) -> torch.Tensor:
        """Returns the result of convolving `x` in the memory format that the float layer gave."""
        if y.dim() == window_axes + 1:
            return self.formatted(y[None], x[None], window_axes)[0]
        if y.dim() in _CHANNELS_LAST and (self.channels_last or is_channels_last(x.stride())):
            return y.contiguous(memory_format=_CHANNELS_LAST[y.dim()])
        return (
            y.contiguous() if is_compiling() or not y.is_cpu else in_order(y, tuple(range(y.dim())))
        )


def _metered(
    inputs: InputQuantizer,
    window: Window | None,
    fields: dict[str, object] | None,
    product: Product,
    call: Call,
) -> torch.Tensor:
    """Quantizes the input apart from the product, so that its codes can be counted."""
    if not is_compiling() and call.a.is_nested:
        return on_rows(functools.partial(_metered, inputs, window, fields), product, call)
    return multiply(product, call._replace(a=inputs.codes(call.a, window)), fields)


def plain(weight: torch.Tensor) -> torch.Tensor:
    """Returns a view of the weight that has no policy, and through which gradients pass."""
    if isinstance(weight, QuantizedTensor):
        return weight.detach() if is_compiling() else structure.weight_alias(weight)
    with torch._C.DisableTorchFunction():
        if is_compiling() or not is_intercepted():
            return weight.view_as(weight)
        return unseen_by_modes(lambda x: x.view_as(x), weight)
