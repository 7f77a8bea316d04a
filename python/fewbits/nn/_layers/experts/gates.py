"""Traces what a layer does between its two products, so that one kernel can do it."""

import enum
import functools
from typing import NamedTuple, cast

import torch

from ...._expressions import Expression, replay, traced
from ...._ops.epilogues import check_epilogue
from ...._tensor import fake_quantize
from .interface import Experts

_CASTS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


class Columns(enum.Enum):
    """Says how the first product's columns become the arguments of the gate."""

    WHOLE = enum.auto()
    HALVES = enum.auto()
    ALTERNATE = enum.auto()


class Gate(NamedTuple):
    text: str  # This is the traced function, of one argument if the columns are whole, or of two.
    columns: Columns

    def applied(self, y: torch.Tensor) -> torch.Tensor:
        """Runs a gate of two arguments on the whole first product, as one pass of its own."""
        first, second = y.chunk(2, 1) if self.columns is Columns.HALVES else (y[:, ::2], y[:, 1::2])
        function = _expression(self.text)
        if y.dtype not in _CASTS:
            return function(first, second)
        return fake_quantize(
            first, _CASTS[y.dtype], overflow="special", prologue=function, inputs=(second,)
        )


@functools.lru_cache(maxsize=64)
def _expression(text: str) -> Expression:
    return Expression(lambda first, second: replay(text, [first, second])[0])


class _Product:
    """Stands for the first product while a gate is traced. All that it can do is split in two."""

    def __init__(self, first: torch.Tensor, second: torch.Tensor) -> None:
        self._parts = first, second
        self.splits: set[Columns] = set()

    def chunk(self, chunks: int, dim: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        if chunks != 2 or dim not in (1, -1):
            raise ValueError("it does not cut the columns in two")
        self.splits.add(Columns.HALVES)
        return self._parts

    def __getitem__(self, index: object) -> torch.Tensor:
        match index:
            case (rows, slice(start=None | 0 | 1 as start, stop=None, step=2)) if rows in _ALL_ROWS:
                self.splits.add(Columns.ALTERNATE)
                return self._parts[start or 0]
        raise ValueError("it does not take every second column")


_ALL_ROWS = (..., slice(None))


def gate_of(layer: Experts) -> Gate | None:
    """Returns None if the layer's own function must run, since no kernel could."""
    splits: set[Columns] = set() if layer.has_gate else {Columns.WHOLE}

    def gated(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        product = _Product(first, second)
        result = layer._apply_gate(cast(torch.Tensor, product))
        splits.update(product.splits)
        return result

    try:
        text = traced(gated, 2) if layer.has_gate else traced(layer.act_fn, 1)
        check_epilogue("experts", text)
    except (ValueError, AttributeError, AssertionError):
        return None
    return Gate(text, *splits) if len(splits) == 1 else None
