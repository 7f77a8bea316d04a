"""The layout of gpt-oss, which stores MXFP4 experts as (experts, outputs, blocks, 16 bytes).

The model's own parameter is the transpose, (experts, inputs, outputs).
"""

import functools

import torch

from ...._formats import Scheme, scheme as parse
from ...._quant import Packing, packing_of
from ...._runtime import JsonObject
from ...._tensor import QuantizedTensor, structure
from ..._layers.kinds import Kind, empty
from ..entries import Entries
from .base import Item, Layout, as_stored, assembled, expect, in_order

_BLOCK = 32


class Mxfp4Experts(Layout):
    name = "mxfp4"
    kinds = (Kind.TRANSPOSED_EXPERTS,)
    _is_quantized = False

    @staticmethod
    def read(entries: Entries, config: JsonObject, dtype: torch.dtype) -> dict[str, Item]:
        items = {}
        for name in (name.removesuffix("_blocks") for name in entries if name.endswith("_blocks")):
            used = f"{name}_blocks", f"{name}_scales"
            grid = expect(entries, used[1], [torch.uint8]).shape
            if len(grid) != 3:
                raise ValueError(f"{used[1]!r} has {len(grid)} axes, but its layout needs 3")
            expect(entries, used[0], [torch.uint8], (*grid, _BLOCK // 2))
            packing = packing_of(parse("mxfp4"), (*grid[:2], grid[2] * _BLOCK), range(3))
            read = functools.partial(_read, entries, used, packing, dtype)
            items[name] = Item(empty(packing, dtype, "meta").mT, read, used)
        return items

    def check(self, name: str, q: QuantizedTensor) -> None:
        if q.dim() != 3 or as_stored(q.scheme) != parse("mxfp4:along1") or q.shape[1] % _BLOCK:
            instead = f"it takes (experts, inputs, outputs) in mxfp4, in whole blocks of {_BLOCK}"
            raise self.refusal(name, f"{q.scheme} {list(q.shape)}", instead)

    def store_weight(self, name: str, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        rows = in_order(structure.permute(q, (0, 2, 1)))
        assert rows.scale is not None
        self._is_quantized = True
        return {
            f"{name}_blocks": rows._codes.view(*rows.scale.shape, _BLOCK // 2),
            f"{name}_scales": rows.scale.view(torch.uint8),
        }

    def store_input(
        self, layer: str, scheme: Scheme, static: dict[str, float]
    ) -> dict[str, torch.Tensor]:
        raise self.refusal(f"{layer}'s input", scheme, "it has no quantized activations")

    def config(self) -> JsonObject | None:
        found = {"quant_method": self.name, "modules_to_not_convert": self.plain_names()}
        return found if self._is_quantized else None


def _read(
    entries: Entries, used: tuple[str, str], packing: Packing, dtype: torch.dtype
) -> torch.Tensor:
    return assembled(
        packing, entries[used[0]], dtype, entries[used[1]].view(torch.float8_e8m0fnu)
    ).mT
