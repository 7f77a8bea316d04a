"""Draws the signs of a seeded Hadamard transform, which docs/levels.md defines."""

import functools

from .. import _native

_WORD = 2**64 - 1


@functools.lru_cache(maxsize=256)
def negated(length: int, seed: int) -> tuple[bool, ...]:
    """Says which elements of a run change sign, by the top bits of SplitMix64's outputs."""

    def output(index: int) -> int:
        z = (seed + (index + 1) * 0x9E3779B97F4A7C15) & _WORD
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        return (z ^ z >> 27) * 0x94D049BB133111EB & _WORD

    return tuple(output(index) >> 63 == 1 for index in range(length))


@functools.lru_cache(maxsize=256)
def native_rotation(length: int | None, seed: int) -> _native.quant.Rotation:
    return _native.quant.Rotation(negated(length or 0, seed))
