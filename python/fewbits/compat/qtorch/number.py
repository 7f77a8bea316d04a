"""QPyTorch's descriptions of number formats."""

from .._checks import require

__all__ = ["BlockFloatingPoint", "FixedPoint", "FloatingPoint", "Number"]


class Number:
    """The base of the three formats."""


class FixedPoint(Number):
    """`wl` bits in steps of 2^-fl. `symmetric` drops the lowest value."""

    def __init__(self, wl: int, fl: int, clamp: bool = True, symmetric: bool = False) -> None:
        require(wl > 0, f"FixedPoint: wl is {wl}, but must be positive")
        require(fl >= 0, f"FixedPoint: fl is {fl}, but must not be negative")
        self.wl, self.fl, self.clamp, self.symmetric = wl, fl, clamp, symmetric

    def __repr__(self) -> str:
        return f"FixedPoint (wl={self.wl}, fl={self.fl})"


class FloatingPoint(Number):
    """A float with subnormals, whose top exponent holds ordinary numbers. It saturates."""

    def __init__(self, exp: int, man: int) -> None:
        require(1 <= exp <= 8, f"FloatingPoint: exp is {exp}, but must be from 1 to 8")
        require(1 <= man <= 23, f"FloatingPoint: man is {man}, but must be from 1 to 23")
        self.exp, self.man = exp, man

    def __repr__(self) -> str:
        return f"FloatingPoint (exponent={self.exp}, mantissa={self.man})"


class BlockFloatingPoint(Number):
    """`wl`-bit integers with one exponent for each index of `dim`, or for all if `dim` is -1."""

    def __init__(self, wl: int, dim: int = -1) -> None:
        require(wl > 0, f"BlockFloatingPoint: wl is {wl}, but must be positive")
        require(dim >= -1, f"BlockFloatingPoint: dim is {dim}, but must be -1 or an axis")
        self.wl, self.dim = wl, dim

    def __repr__(self) -> str:
        return f"BlockFloatingPoint (wl={self.wl}, dim={self.dim})"
