"""Times int8 transposed convolutions beside torch's float ones, as part of the suite `conv`."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .._runtime.timing import Side
from .._tensor import QuantizedTensor
from .._tensor.from_codes import from_codes
from .._tensor.reordering import in_order
from ..conv._geometry import channels_last, kernel_order_of
from ..conv._transposed import conv_transpose1d, conv_transpose2d
from .harness import Result, cold_copies, compare, geometric_mean, in_turn

# These are ours and torch's, by the count of spatial axes.
_FUNCTIONS = {1: (conv_transpose1d, F.conv_transpose1d), 2: (conv_transpose2d, F.conv_transpose2d)}


class Layer(NamedTuple):
    pixels: tuple[int, ...]  # These are the input's.
    channels: int
    filters: int
    taps: int
    stride: int = 2
    padding: int = 0
    output_padding: int = 0

    def __str__(self) -> str:
        input = "x".join(map(str, (*self.pixels, self.channels)))
        taps = "x".join([str(self.taps)] * len(self.pixels))
        return f"{input} to {self.filters}, {taps}/{self.stride}"

    @property
    def steps(self) -> tuple[int, int, int]:
        return self.stride, self.padding, self.output_padding

    def shapes(self, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        taps = (self.taps,) * len(self.pixels)
        return (batch, self.channels, *self.pixels), (self.channels, self.filters, *taps)


UNET = tuple(Layer((16 << i,) * 2, 1024 >> i, 512 >> i, 2) for i in range(4))
# The taps of these filters overlap in the result.
OVERLAPPING = tuple(
    Layer((side, side), channels, channels // 2, taps, 2, 1, taps % 2)
    for taps in (4, 3)
    for side, channels in ((16, 512), (64, 128))
)
# These decode one second of sound.
ENCODEC = tuple(
    Layer((length,), 512 >> i, 256 >> i, 2 * stride, stride)
    for i, (length, stride) in enumerate(((75, 8), (600, 5), (3000, 4), (12000, 2)))
)
TABLES = {"UNet": UNET, "4x4 and 3x3": OVERLAPPING, "EnCodec": ENCODEC}


def run(device: str) -> Iterator[Result]:
    tables, batches = (TABLES, (1, 8)) if device == "cpu" else ({"UNet": UNET}, (32,))
    for name, layers in tables.items():
        for batch in batches:
            results = []
            for layer in layers:
                results.append(row(layer, batch, device))
                yield results[-1]
            yield geometric_mean(f"int8 transposed, {name}, batch {batch}", results)


def row(layer: Layer, batch: int, device: str) -> Result:
    """Times int8 in and out with a bias, against torch in its faster memory format.

    On a GPU, torch has float16, and no bias because that would take it a second kernel.
    """
    dtype = torch.float32 if device == "cpu" else torch.float16
    function, torchs = _FUNCTIONS[len(layer.pixels)]
    rank = len(layer.pixels) + 2
    codes, filters = (
        torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
        for shape in layer.shapes(batch)
    )
    scale = (torch.rand(layer.filters, device=device) + 0.5) / 128
    bias = torch.randn(layer.filters, device=device)
    terms = filters[:, 0].numel() / layer.stride ** len(layer.pixels)
    out_scale = terms**0.5 / 48
    x = in_order(from_codes(codes, "int8", scale=1 / 64), channels_last(rank))
    weight = in_order(
        from_codes(filters, "int8:axis1", scale=scale), kernel_order_of("dgrad", "b", rank)
    )
    convolve = partial(function, out_scheme="int8", out_scale=out_scale)

    def ours(pair: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return convolve(*pair, bias, *layer.steps)

    def check() -> bool:
        sums = torchs(codes[-1:].double(), filters.double(), None, *layer.steps).float()
        y = sums.movedim(1, -1) * (scale / 64) + bias
        expected = (y / y.new_tensor(out_scale)).round().clamp(-128, 127).movedim(-1, 1)
        found = ours((x, weight))
        return isinstance(found, QuantizedTensor) and bool((found.codes()[-1:] == expected).all())

    def peer(name: str, order: tuple[int, ...]) -> Side:
        plain = [in_order(each.to(dtype) / 128, order) for each in (codes, filters)]
        addend = bias if device == "cpu" else None
        pairs = [[each.clone() for each in plain] for _ in range(count)]
        call = in_turn(lambda pair: torchs(pair[0], pair[1], addend, *layer.steps), pairs)
        return Side(f"torch {str(dtype)[6:]}, {name}", call)

    count = cold_copies(codes.nbytes + filters.nbytes)
    pairs = [(x.clone(), weight.clone()) for _ in range(count)]
    peers = [peer("channels first", tuple(range(rank))), peer("channels last", channels_last(rank))]
    side = Side("fewbits", in_turn(ours, pairs))
    copies = 1 if device == "cpu" else count
    return compare(f"{batch} x {layer}", side, peers, device=device, check=check, copies=copies)
