"""The choices that a plan fixes."""

from typing import NamedTuple

from .._native import OpClass
from .text import has_text


@has_text
class Constraints(NamedTuple):
    """A field that is None leaves its choice to the cost model."""

    op_class: OpClass | None = None
    tile: tuple[int, int, int] | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    swizzle: str | None = None
    split_k: int | None = None
    parallel: bool | None = None  # If it is True, a second kernel adds the slices of K.
    arch: int | None = None
    fast_accum: bool = False
    batch_invariant: bool = False
