"""Times a model's own products, one layer after another, as decoding runs them."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ..._formats import Scheme
from ..._runtime.timing import Side, time_sides
from .._layers.kinds import Kind
from .layers import Layer

# With this many, even 4-bit weights leave a CPU's cache between turns.
_MOST_WEIGHTS = 1 << 27
_FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class Timing:
    """Times a sample of the layers under each plan, beside the faster of two float dtypes."""

    def __init__(self, layers: Sequence[Layer], rows: int, device: str) -> None:
        matrices = [i for i, layer in enumerate(layers) if not layer.kind.is_convolution]
        count = sum(math.prod(layers[i].outline.shape[-2:]) for i in matrices)
        step = math.ceil(count / _MOST_WEIGHTS) | 1
        # Blocks tend to repeat every 4, 6 or 7 layers, and each of their shapes should be seen.
        while step > 1 and math.gcd(step, 42) > 1:
            step += 2
        self._layers, self._device = {i: layers[i] for i in matrices[::step]}, device
        self._values = {i: _one_matrix(layer).to(device) for i, layer in self._layers.items()}
        generator = torch.Generator().manual_seed(0)
        self._inputs = [
            torch.randn(rows, values.shape[1], generator=generator).to(device)
            for values in self._values.values()
        ]
        self.peer: Side | None = None
        if self._values:
            peers = [
                self._side(name, [values.to(dtype) for values in self._values.values()])
                for name, dtype in _FLOATS.items()
            ]
            seconds = time_sides(peers, device)
            self.peer = peers[seconds.index(min(seconds))]

    def ratio(self, plan: Sequence[Scheme]) -> float | None:
        """Returns our speed over the faster float dtype's, with activations in that dtype."""
        if self.peer is None:
            return None
        dtype = _FLOATS[self.peer.name]
        weights = [
            layer._replace(kind=Kind.LINEAR, outline=values).rounded(values, plan[i]).to(dtype)
            for (i, layer), values in zip(self._layers.items(), self._values.values(), strict=True)
        ]
        ours, theirs = time_sides([self._side("ours", weights), self.peer], self._device)
        return theirs / ours

    def _side(self, name: str, weights: Sequence[torch.Tensor]) -> Side:
        pairs = [(x.to(w.dtype), w) for x, w in zip(self._inputs, weights, strict=True)]
        return Side(name, lambda _: [F.linear(x, weight) for x, weight in pairs])


def _one_matrix(layer: Layer) -> torch.Tensor:
    values = layer.read()
    values = values[0].clone() if layer.kind.is_stacked else values
    return (values.t() if layer.kind.is_transposed else values).contiguous()
