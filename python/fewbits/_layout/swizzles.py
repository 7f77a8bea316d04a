"""The named swizzles, each of which is one value of the same native class."""

from .. import _native
from .values import by_value, extend, public

_NAMED: dict[str, type] = {}


class _Named(_native.gemm.Swizzle):
    _own_name: str

    def __init_subclass__(cls) -> None:
        if cls.__base__ is _Named:
            _NAMED[cls.__name__] = public(cls)
            cls._own_name = cls.__name__

    def __init__(self) -> None:
        super().__init__(self._own_name)


class IdentitySwizzle1(_Named):
    """A swizzle whose blocks go down each column of tiles in turn.

    It takes no arguments.

    Example:
        >>> swizzle = fb.IdentitySwizzle1()
        >>> tiles = swizzle.get_tiled_shape((256, 1024, 64), (128, 128, 32), 1)
        >>> swizzle.get_grid_shape(tiles)
        dim3(2, 8, 1)
    """


class IdentitySwizzle2(_Named):
    """A swizzle whose blocks go down bands of up to 2 columns of tiles.

    It takes no arguments.

    Example:
        >>> swizzle = fb.IdentitySwizzle2()
        >>> tiles = swizzle.get_tiled_shape((256, 1024, 64), (128, 128, 32), 1)
        >>> swizzle.get_grid_shape(tiles)
        dim3(4, 4, 1)
    """


class IdentitySwizzle4(_Named):
    """A swizzle whose blocks go down bands of up to 4 columns of tiles.

    It takes no arguments.

    Example:
        >>> swizzle = fb.IdentitySwizzle4()
        >>> tiles = swizzle.get_tiled_shape((256, 1024, 64), (128, 128, 32), 1)
        >>> swizzle.get_grid_shape(tiles)
        dim3(8, 2, 1)
    """


class IdentitySwizzle8(_Named):
    """A swizzle whose blocks go down bands of up to 8 columns of tiles.

    It takes no arguments.

    Example:
        >>> swizzle = fb.IdentitySwizzle8()
        >>> tiles = swizzle.get_tiled_shape((256, 1024, 64), (128, 128, 32), 1)
        >>> swizzle.get_grid_shape(tiles)
        dim3(16, 1, 1)
    """


class HorizontalSwizzle(_Named):
    """A swizzle whose blocks go along each row of tiles in turn.

    It takes no arguments.

    Example:
        >>> swizzle = fb.HorizontalSwizzle()
        >>> tiles = swizzle.get_tiled_shape((256, 1024, 64), (128, 128, 32), 1)
        >>> swizzle.get_grid_shape(tiles)
        dim3(8, 2, 1)
    """


class BatchedIdentitySwizzle(_Named):
    """IdentitySwizzle1 for each problem of a batch, whose size replaces `split_k_slices`.

    It takes no arguments.

    Example:
        >>> swizzle = fb.BatchedIdentitySwizzle()
        >>> tiles = swizzle.get_tiled_shape((256, 1024, 64), (128, 128, 32), 1)
        >>> swizzle.get_grid_shape(tiles)
        dim3(2, 8, 1)
    """


# This is set on the base class, since a swizzle that the native module chose has no named class.
extend(by_value(_native.gemm.Swizzle), __reduce__=lambda self: (_NAMED[self._name], ()))
