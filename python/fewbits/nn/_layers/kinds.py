"""Says what kinds of weight there are, and how a scheme applies to each.

A scheme is written for a matrix of outputs by inputs. Here it is mapped to a layer's own axes.
"""

import enum
from collections.abc import Sequence

import torch

from ..._formats import (
    Block,
    Scheme,
    for_whole_tensor,
    scheme as parse,
    with_blocks,
    with_finest_block,
)
from ..._quant import Packing, packing_of
from ..._runtime import define_composite, is_compiling
from ..._tensor import QuantizedTensor, min_max, unsharded
from ..._tensor.quantize import quantize
from ...conv._geometry import kernel_order_of


class Kind(enum.Enum):
    """A kind of weight. Each value names the weight's axes."""

    LINEAR = "(outputs, inputs)"
    EMBEDDING = "(tokens, features)"
    TRANSPOSED = "(inputs, outputs)"
    CONVOLUTION = "(outputs, inputs, *window)"
    TRANSPOSED_CONVOLUTION = "(inputs, outputs, *window)"
    EXPERTS = "(experts, outputs, inputs)"
    TRANSPOSED_EXPERTS = "(experts, inputs, outputs)"

    @property
    def is_transposed(self) -> bool:
        """Says whether it holds matrices of inputs by outputs. A filter does not."""
        return self in (Kind.TRANSPOSED, Kind.TRANSPOSED_EXPERTS)

    @property
    def is_convolution(self) -> bool:
        return self in (Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION)

    @property
    def has_inputs_first(self) -> bool:
        return self in (Kind.TRANSPOSED, Kind.TRANSPOSED_CONVOLUTION)

    @property
    def takes_an_input(self) -> bool:
        """Says whether the whole weight multiplies one input, which can then be quantized."""
        return self in (Kind.LINEAR, Kind.TRANSPOSED) or self.is_convolution

    @property
    def is_stacked(self) -> bool:
        return self in (Kind.EXPERTS, Kind.TRANSPOSED_EXPERTS)


class Unsuitable(ValueError):
    """A scheme does not suit a layer, which is then left as it is. The message says why."""


def packing_for(kind: Kind, weight: torch.Tensor, scheme: Scheme) -> Packing:
    """Returns a weight's packing. The reduction axis is innermost, where kernels read fastest."""
    shape, rank = tuple(weight.shape), weight.dim()
    order = list(range(rank))
    if kind.is_convolution:
        return _filter_packing(kind, weight, scheme)
    if kind.is_transposed:
        order[-2:] = rank - 1, rank - 2
    outputs, inputs = order[-2:]
    along = inputs if _follows_inputs(scheme) else outputs

    def turned(block: Block) -> Block:
        if isinstance(block, tuple):
            return block[::-1] if kind.is_transposed else block
        if block == "tensor":
            return "axis0" if kind.is_stacked else block
        return block if isinstance(block, int) else "row"

    if kind.is_transposed or kind.is_stacked:
        if scheme.rotation and _follows_inputs(scheme) != (scheme.along % 2 == 1):
            raise Unsuitable("its scales and its rotation follow different axes")
        scheme = with_blocks(scheme, turned, -1 if along == rank - 1 else along)
    return packing_of(scheme, shape, order)


def _follows_inputs(scheme: Scheme) -> bool:
    """Says whether a block, or else the rotation, runs along the inputs."""
    channels = scheme._channel_axis
    for axis in (scheme.along, channels or 0):
        if not -2 <= axis < 2:
            raise ValueError(
                f"{scheme} names axis {axis}, but a weight's are 0 (outputs) and 1 (inputs)"
            )
    return scheme.along % 2 == 1 if channels is None else channels % 2 == 0


def filter_order(kind: Kind, rank: int) -> tuple[int, ...]:
    """Returns the order in memory in which kernels read a filter with no copy."""
    return kernel_order_of("dgrad" if kind.has_inputs_first else "fprop", "b", rank)


def _filter_packing(kind: Kind, weight: torch.Tensor, scheme: Scheme) -> Packing:
    if scheme._has_tiles:
        raise Unsuitable("tiles are for matrices")
    follows_inputs, block = _follows_inputs(scheme), scheme.block
    outputs, inputs = (1, 0) if kind.has_inputs_first else (0, 1)
    if block not in (None, "tensor") and not isinstance(block, int):
        # A depthwise transposed filter has all its channels on axis 0.
        is_depthwise = kind.has_inputs_first and weight.shape[1] == 1
        on_first = is_depthwise or (outputs if follows_inputs else inputs) == 0
        block = "axis0" if on_first else "axis1"
    scheme = with_finest_block(scheme, block, inputs if scheme.along % 2 else outputs)
    own = tuple(range(weight.dim()))
    # Rows are padded to bytes, which would double a 4-bit depthwise filter with channels last.
    order = own if weight.shape[inputs] == 1 else filter_order(kind, weight.dim())
    packing = packing_of(scheme, weight.shape, order)
    has_short_blocks = isinstance(scheme.block, int) and weight.shape[inputs] < scheme.block
    # With so few channels, the scales can make the filter larger than it is in 16-bit floats.
    if has_short_blocks and empty(packing, weight.dtype, "meta").nbytes >= 2 * weight.numel():
        raise Unsuitable("too few input channels for its blocks")
    return packing


def empty(packing: Packing, dtype: torch.dtype, device: torch.device | str) -> QuantizedTensor:
    """Returns a packed tensor whose buffers are allocated but not filled."""
    return QuantizedTensor(packing, packing.allocate(torch.device(device)), dtype)


def packed(
    weight: torch.Tensor,
    packing: Packing,
    scale: torch.Tensor | None = None,
    zero_point: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Quantizes a weight into this packing. Scales that are not given come from its values."""
    out = empty(packing, weight.dtype, weight.device)
    if weight.is_meta:
        return out
    return quantize(
        weight.detach(),
        packing.scheme,
        scale=scale,
        zero_point=zero_point,
        global_scale=global_scale,
        out=out,
    )


def ends_of(weight: torch.Tensor) -> torch.Tensor:
    """Returns the least and the greatest element in float32, or two zeros if there is none."""
    if weight.is_meta or not weight.numel():
        return torch.zeros(
            2, dtype=torch.float32, device="cpu" if weight.is_meta else weight.device
        )
    return torch.stack(min_max(unsharded(weight))).float()


def shared_global_scale(ends: Sequence[torch.Tensor], scheme: Scheme) -> torch.Tensor:
    """Returns the global scale of several weights taken as one, given each one's `ends_of`."""
    together = torch.cat([each.to(ends[0].device) for each in ends])
    return (_traced_global_scale if is_compiling() else _global_scale)(together, scheme._text)


def _global_scale(x: torch.Tensor, scheme: str) -> torch.Tensor:
    scale = quantize(x, for_whole_tensor(parse(scheme))).global_scale
    assert scale is not None
    return scale


_traced_global_scale = define_composite(
    "_global_scale(Tensor x, str scheme) -> Tensor", _global_scale
)
