"""Converts between our packed integers and the package's 32-bit words.

The package stores q + 2^(bits - 1), which is two's complement with the top bit flipped. It pads
each row to a whole word.
"""

import torch
import torch.nn.functional as F

from ....._quant import codes


def in_every_code(pattern: int, length: int, bits: int) -> torch.Tensor:
    """Returns a packed row of `length` codes that all have the bits of `pattern`."""
    row = torch.full((length,), pattern, dtype=torch.uint8, device="cpu")
    return codes.pack(row, (0,), bits, False)


def from_words(words: torch.Tensor, length: int, bits: int) -> torch.Tensor:
    top_bits = in_every_code(1 << (bits - 1), length, bits)
    stream = words.flatten().view(torch.uint8).view(len(words), 4 * words.shape[1])
    return (stream[:, : len(top_bits)] ^ top_bits) & in_every_code((1 << bits) - 1, length, bits)


def to_words(stream: torch.Tensor, length: int, bits: int) -> torch.Tensor:
    flipped = stream ^ in_every_code(1 << (bits - 1), length, bits).to(stream.device)
    padded = F.pad(flipped, (0, -flipped.shape[1] % 4))
    # A single row may have any stride, which a wider dtype cannot view.
    return padded.flatten().view(torch.int32).view(len(padded), padded.shape[1] // 4)
