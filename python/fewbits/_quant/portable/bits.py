"""Computes bit streams and random bits with int64 operations."""

import torch
import torch.nn.functional as F

from .strict import named

_WORD = 0xFFFFFFFF


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs each row of int64 codes into a little-endian stream of bytes."""
    length = codes.shape[-1]
    groups = F.pad(named(codes), (0, -length % 8)).unflatten(-1, (-1, 8))
    # Eight codes fill `bits` bytes.
    stream = [groups.new_zeros(())] * bits
    for place, byte, shift in _overlaps(bits):
        stream[byte] = stream[byte] | _shifted(groups[..., place], shift) & 0xFF
    return torch.stack(stream, -1).flatten(-2)[..., : (length * bits + 7) // 8].to(torch.uint8)


def unpack(stream: torch.Tensor, length: int, bits: int) -> torch.Tensor:
    groups = F.pad(stream.long(), (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    codes = [groups.new_zeros(())] * 8
    for place, byte, shift in _overlaps(bits):
        codes[place] = codes[place] | _shifted(groups[..., byte], -shift)
    return torch.stack(codes, -1).flatten(-2)[..., :length] & ((1 << bits) - 1)


def _overlaps(bits: int) -> list[tuple[int, int, int]]:
    """Lists (code, byte, offset in bits) for each of eight codes and each byte that it reaches."""
    return [
        (place, byte, place * bits - 8 * byte)
        for place in range(8)
        for byte in range(place * bits // 8, ((place + 1) * bits + 7) // 8)
    ]


def _shifted(x: torch.Tensor, left: int) -> torch.Tensor:
    return x << left if left >= 0 else x >> -left


def thresholds(
    seed: int | torch.Tensor, offset: int, count: int, random_bits: int, device: torch.device
) -> torch.Tensor:
    """Returns 1 - (r + 1/2) / 2^random_bits for each element's bits r, in units of 2^-33."""
    drawn = _halves(seed, offset, count, 0, device) << 16
    if random_bits > 16:
        drawn |= _halves(seed, offset, count, 1, device)
    unused = 32 - random_bits
    return 2**33 - ((2 * (drawn >> unused) + 1) << unused)


def reaches(fraction: torch.Tensor, threshold: torch.Tensor) -> torch.Tensor:
    """Compares as integers, since float32 has too few digits for a threshold."""
    return (fraction.nan_to_num(0).clamp(0, 1) * 2.0**33).long() >= threshold


def _halves(
    seed: int | torch.Tensor, offset: int, count: int, draw: int, device: torch.device
) -> torch.Tensor:
    """Returns each element's 16 bits of Philox4x32-10, with `draw` as the counter's third word."""
    key = seed.reshape(()) if isinstance(seed, torch.Tensor) else seed
    key_low, key_high = key & _WORD, (key >> 32) & _WORD
    counter = torch.arange((offset % 8 + count + 7) // 8, device=device) + offset // 8
    a, b, c, d = counter & _WORD, counter >> 32, 0 * counter + draw, 0 * counter
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = _multiply(a, 0xD2511F53), _multiply(c, 0xCD9E8D57)
        a, b, c, d = named(c_high ^ b ^ key_low), c_low, named(a_high ^ d ^ key_high), a_low
        key_low, key_high = (key_low + 0x9E3779B9) & _WORD, (key_high + 0xBB67AE85) & _WORD
    halves = torch.stack([half for word in (a, b, c, d) for half in (word & 0xFFFF, word >> 16)], 1)
    return halves.flatten()[offset % 8 :][:count]


def _multiply(word: torch.Tensor, factor: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the product's high and low words. It works by halves, so int64 never overflows."""
    low = word * (factor & 0xFFFF)
    high = word * (factor >> 16) + (low >> 16)
    return high >> 16, ((high & 0xFFFF) << 16) | (low & 0xFFFF)
