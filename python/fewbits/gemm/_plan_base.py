"""What the plans of a GEMM and of a convolution share."""

import dataclasses
import functools
from typing import Any

from .._native import dtype
from .._ops.refusal import Refusal, keywords_text


@dataclasses.dataclass(frozen=True)
class Verdict:
    """True if a plan can do a problem. Otherwise `reason` says why not, and what would work."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


class PlanBase:
    """For a dataclass whose `kernel()` needs no arguments."""

    kernel: Any
    _sum_type: dtype | None  # the `accumulator` that was given, if it was a dtype

    def can_implement(self, *arguments: Any, **keywords: Any) -> Verdict:
        """Says whether `kernel` would find one. Nothing is compiled.

        If other keywords would let the plan take these arguments, the reason ends with them.
        """
        causes: list[str] = []
        changes: dict[str, object] = {}
        # A plan may have several faults, so each suggestion is tried until one is accepted.
        for _ in vars(self):
            try:
                plan = type(self)(**self._keywords() | changes) if changes else self
                plan.kernel(*arguments, **keywords)
            except (TypeError, ValueError) as error:
                if not isinstance(error, Refusal) or not error.changes:
                    return Verdict(causes[0] if causes else str(error))
                causes.append(error.cause.partition(": ")[2] if causes else error.cause)
                changes |= error.changes
            else:
                return Verdict(str(Refusal("; ".join(causes), **changes)) if causes else None)
        return Verdict(causes[0])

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
        return f"{type(self).__name__}({keywords_text(self._keywords())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._keywords()), ()

    def _keywords(self: Any) -> dict[str, Any]:
        """Those that differ from their defaults."""
        pairs = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        keywords = {field.name: value for field, value in pairs if value is not field.default}
        return keywords if self._sum_type is None else keywords | {"accumulator": self._sum_type}
