"""The choices that a plan fixes, and refusals that know which of its keywords would mend them."""

from collections.abc import Mapping
from typing import NamedTuple

from .._formats import has_text
from .._native import OpClass


@has_text
class Constraints(NamedTuple):
    """A field that is None leaves its choice to the cost model."""

    op_class: OpClass | None = None
    family: str | None = None
    tile: tuple[int, int, int] | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    swizzle: str | None = None
    split_k: int | None = None
    parallel_split_k: bool | None = None  # If it is True, a second kernel adds the slices of K.
    stream_k: bool | None = None
    stream_blocks: int | None = None
    blocks_per_sm: int | None = None
    finish: str | None = None
    arch: int | None = None
    fast_accum: bool = False
    batch_invariant: bool = False


class Refusal(ValueError):
    """A plan cannot do what it was asked to. `changes` are new values for its keywords."""

    def __init__(self, cause: str, **changes: object) -> None:
        super().__init__(cause)
        self.cause, self.changes = cause, changes

    def __str__(self) -> str:
        return f"{self.cause}; {keywords_text(self.changes)} works" if self.changes else self.cause


class TypeRefusal(Refusal, TypeError):
    """An operand's type is not the plan's."""


def keywords_text(keywords: Mapping[str, object]) -> str:
    """Returns the keywords as a user would write them."""
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items())
