"""What the plans of a GEMM and of a convolution share."""

import dataclasses
import functools
from typing import Any


class PlanBase:
    """For a dataclass whose `kernel()` needs no arguments."""

    kernel: Any

    @property
    def source(self) -> str | None:
        """Like `registers` and `shared_bytes`, that of `kernel()`: for a GEMM of 4096^3, or a
        3 x 3 layer of ResNet-50."""
        return self.kernel().source

    @property
    def registers(self) -> int | None:
        return self.kernel().registers

    @property
    def shared_bytes(self) -> int | None:
        return self.kernel().shared_bytes

    def __repr__(self) -> str:
        keywords = ", ".join(f"{name}={value!r}" for name, value in self._keywords().items())
        return f"{type(self).__name__}({keywords})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._keywords()), ()

    def _keywords(self: Any) -> dict[str, Any]:
        """Those that differ from their defaults."""
        pairs = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in pairs if value is not field.default}
