"""Defines the weight that a training layer gets when FSDP has gathered it packed."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._formats import scheme as parse
from ..._quant import Packing, packing_of
from ..._tensor import QuantizedTensor

aten = torch.ops.aten
SETTINGS_CHANGED = (
    "a layer's settings changed after its weight was gathered packed: change them between steps, "
    "and then call reshard() on the FSDP modules"
)
_GLOBAL_SCALE_BYTES = 4
_VIEWS = (
    *(aten.detach.default, aten.alias.default, aten.view.default, aten.as_strided.default),
    *(aten.t.default, aten.transpose.int),
)


class Outline(NamedTuple):
    """Describes a gathered weight, apart from its bytes."""

    shape: tuple[int, ...]  # This is the parameter's, and so are the axes of the schemes.
    # The first is that of the forward pass, and the last that of the backward pass.
    schemes: tuple[str, ...]
    key: str  # This is the `weight_key` of the layer's settings.
    # The layer's products take the parameter with these two axes swapped.
    swapped: tuple[int, int] | None

    def packings(self, rows: int) -> list[Packing]:
        """Returns the packing of each form, for a shard that is so long on the first axis."""
        shape = (rows, *self.shape[1:])
        return [packing_of(parse(each), shape, range(len(shape))) for each in self.schemes]


@functools.lru_cache(maxsize=256)
def weight_key(text: str) -> str:
    """Returns the part of the text of a layer's `Settings` on which its weight's forms depend."""
    options = json.loads(text)
    own = [options[name] for name in ("weights", "weight_rounding", "simulate")]
    return repr((*own, options["gradients"] is None))


def stream_sizes(packing: Packing) -> list[int]:
    """Counts the bytes of the codes, of each grid and of any global scale."""
    sizes = [torch.Size(packing.codes_shape).numel(), *(grid.nbytes for grid in packing.grids)]
    return sizes + [_GLOBAL_SCALE_BYTES] * packing.scheme.global_scale


def streams_of(q: QuantizedTensor) -> list[Tensor]:
    """Views the bytes that `stream_sizes` counts."""
    streams = [q._codes.view(-1), *(grid.stream_in(q._buffers) for grid in q._packing.grids)]
    return [*streams, q._scales[-_GLOBAL_SCALE_BYTES:]] if q.scheme.global_scale else streams


class GatheredWeight(Tensor):
    """Holds a weight's quantized forms in FSDP's own buffers, which each gather fills anew.

    Each buffer has one stream of every shard, end to end. So it starts with the whole weight's
    stream, and what follows is padding, or copies of scales that the ranks share. The weight takes
    a plain gradient. It has no floats, so nothing but its layer's products may read it.
    """

    _outline: Outline
    _names: list[str]
    _is_swapped: bool

    @staticmethod
    def __new__(
        cls,
        outline: Outline,
        streams: Sequence[Tensor],
        dtype: torch.dtype,
        is_swapped: bool = False,
    ) -> "GatheredWeight":
        meta = torch.empty(outline.shape, device="meta")
        meta = meta.transpose(*outline.swapped) if is_swapped and outline.swapped else meta
        weight = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), dtype=dtype, device=streams[0].device
        )
        weight._outline, weight._is_swapped = outline, is_swapped
        weight._names = [f"_stream_{index}" for index in range(len(streams))]
        vars(weight).update(zip(weight._names, streams, strict=True))
        return weight

    def __init__(self, *_: object) -> None:
        pass

    @property
    def _streams(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names]

    def forms(self, text: str, summed_axes: Sequence[int]) -> list[Tensor]:
        """Returns what `Operands.forms` would make of the floats."""
        outline = self._outline
        # FSDP frees the buffers of a weight that it has replaced.
        first = self._streams[0]
        is_freed = type(first) is Tensor and first.numel() and not first.untyped_storage().size()
        if is_freed or weight_key(text) != outline.key:
            raise RuntimeError(SETTINGS_CHANGED)
        if self._is_swapped != (outline.swapped is not None):
            raise self._refusal("a transposed product")
        return [self._form(0 if axis else len(outline.schemes) - 1) for axis in summed_axes]

    def _form(self, index: int) -> Tensor:
        outline = self._outline
        packings = outline.packings(outline.shape[0])
        packing, first = packings[index], sum(len(stream_sizes(x)) for x in packings[:index])
        pairs = zip(self._streams[first:], stream_sizes(packing), strict=False)
        codes, *rest = (stream[:size] for stream, size in pairs)
        buffers = packing.assemble(
            codes.view(packing.codes_shape),
            {grid.buffer: stream for grid, stream in zip(packing.grids, rest, strict=False)},
            rest[-1] if packing.scheme.global_scale else None,
        )
        q = QuantizedTensor(packing, buffers, self.dtype)
        return q.transpose(*outline.swapped) if outline.swapped else q

    def _refusal(self, use: object) -> RuntimeError:
        return RuntimeError(
            f"a weight of the shape {self._outline.shape} was gathered packed, so it has no floats "
            f"for {use}: if code other than its layer reads it, give that layer to gather_packed "
            "in skip"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({self._outline.schemes[0]!r}, shape={tuple(self.shape)})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return self._names, (tuple(self._outline), self.dtype, self._is_swapped)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], *_: object
    ) -> "GatheredWeight":
        return GatheredWeight(Outline(*context[0]), list(inner.values()), *context[1:])

    def _stable_hash_for_caching(self) -> str:
        """Returns what torch.compile's cache knows it by, in any process."""
        streams = [(each.shape, each.device) for each in self._streams]
        return repr((self.__tensor_flatten__(), self.requires_grad, streams))

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        weight = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, GatheredWeight))
        if weight is args[0] and (result := weight._rearranged(func, args[1:], kwargs)) is not None:
            return result
        # Under inference_mode, operators made of others arrive here whole.
        if (result := func.decompose(*args, **kwargs)) is NotImplemented:
            raise weight._refusal(func)
        return result

    def _rearranged(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Serves FSDP, DTensor, hooks that offload saved tensors, and a layer that transposes."""
        outline, streams = self._outline, self._streams
        if func is aten.zeros_like.default:
            return func(streams[0].new_empty(self.shape, dtype=self.dtype), **kwargs)
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, self.dtype):
            moved = [each.to(kwargs.get("device"), copy=True) for each in streams]
            return GatheredWeight(outline, moved, self.dtype, self._is_swapped)
        if func not in _VIEWS:
            return None
        meta = torch.empty_strided(self.shape, self.stride(), device="meta")
        view = func(meta, *args, **kwargs)
        turned = meta.transpose(*outline.swapped) if outline.swapped else meta
        for known, is_swapped in (meta, self._is_swapped), (turned, not self._is_swapped):
            if (view.shape, view.stride()) == (known.shape, known.stride()):
                # A view shares its base's version counter, which an inference tensor cannot.
                with torch.inference_mode(self.is_inference()):
                    return GatheredWeight(outline, streams, self.dtype, is_swapped)
        return None
