"""QPyTorch's descriptions of number formats."""

from .._checks import require

__all__ = ["BlockFloatingPoint", "FixedPoint", "FloatingPoint", "Number"]


class Number:
    """The base class of the three formats."""


class FixedPoint(Number):
    """A signed fixed-point format.

    Args:
        wl: The width in bits.
        fl: The number of fraction bits.
        clamp: Whether to clamp to the format's range.
        symmetric: Whether to drop the lowest value.

    >>> fb.compat.qtorch.FixedPoint(8, 4)
    FixedPoint (wl=8, fl=4)
    """

    def __init__(self, wl: int, fl: int, clamp: bool = True, symmetric: bool = False) -> None:
        require(wl > 0, f"FixedPoint: wl is {wl}, but must be positive")
        require(fl >= 0, f"FixedPoint: fl is {fl}, but must not be negative")
        self.wl, self.fl, self.clamp, self.symmetric = wl, fl, clamp, symmetric

    def __repr__(self) -> str:
        return f"FixedPoint (wl={self.wl}, fl={self.fl})"


class FloatingPoint(Number):
    """A float format that has subnormals, saturates, and has no codes for infinity or NaN.

    Args:
        exp: The number of exponent bits.
        man: The number of mantissa bits.

    >>> fb.compat.qtorch.FloatingPoint(5, 2)
    FloatingPoint (exponent=5, mantissa=2)
    """

    def __init__(self, exp: int, man: int) -> None:
        require(1 <= exp <= 8, f"FloatingPoint: exp is {exp}, but must be from 1 to 8")
        require(1 <= man <= 23, f"FloatingPoint: man is {man}, but must be from 1 to 23")
        self.exp, self.man = exp, man

    def __repr__(self) -> str:
        return f"FloatingPoint (exponent={self.exp}, mantissa={self.man})"


class BlockFloatingPoint(Number):
    """A format of integers that share an exponent.

    Args:
        wl: The width of each integer in bits.
        dim: The axis that has one exponent for each index, or -1 for one exponent in all.

    >>> fb.compat.qtorch.BlockFloatingPoint(8)
    BlockFloatingPoint (wl=8, dim=-1)
    """

    def __init__(self, wl: int, dim: int = -1) -> None:
        require(wl > 0, f"BlockFloatingPoint: wl is {wl}, but must be positive")
        require(dim >= -1, f"BlockFloatingPoint: dim is {dim}, but must be -1 or an axis")
        self.wl, self.dim = wl, dim

    def __repr__(self) -> str:
        return f"BlockFloatingPoint (wl={self.wl}, dim={self.dim})"
