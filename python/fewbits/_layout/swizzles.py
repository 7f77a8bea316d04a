"""The named swizzles, each a value of the one native class."""

from .. import _native
from .values import by_recipe, extend, public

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
    """Blocks go down each column of tiles in turn."""


class IdentitySwizzle2(_Named):
    """Blocks go down bands of up to 2 columns of tiles."""


class IdentitySwizzle4(_Named):
    """Blocks go down bands of up to 4 columns of tiles."""


class IdentitySwizzle8(_Named):
    """Blocks go down bands of up to 8 columns of tiles."""


class HorizontalSwizzle(_Named):
    """Blocks go along each row of tiles in turn."""


class BatchedIdentitySwizzle(_Named):
    """IdentitySwizzle1 for each problem of a batch, whose size is given in place of the slices."""


# On the base class, since a swizzle that the native module chose is of no named class.
extend(by_recipe(_native.gemm.Swizzle), __reduce__=lambda self: (_NAMED[self._name], ()))
