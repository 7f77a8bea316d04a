"""Copies that look like views, and so must refuse a write that would be lost."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._runtime import whole_or_eager

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
# What leaves torch, or makes a new tensor of the same class, gets an ordinary copy.
_EXPORTS = {
    getattr(torch.Tensor, name)
    for name in ("numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__")
} | {torch.Tensor.__repr__, torch.Tensor.__format__}
_REFUSAL = (
    "this tensor was copied out of a QuantizedTensor, so a write would not reach that one: change "
    "a .clone(), and make a new tensor with fewbits.from_codes or fewbits.quantize"
)


class ReadOnlyTensor(torch.Tensor):
    """A tensor that was unpacked or decoded from a QuantizedTensor. Its views are read-only too."""

    _inner: torch.Tensor

    @staticmethod
    def __new__(cls, values: torch.Tensor) -> "ReadOnlyTensor":
        if type(values) is torch.Tensor and not values.is_meta:
            # Kernels and other libraries read a tensor by its address, so it has the real memory.
            # Dynamo needs that to be under a storage object of its own, which slicing makes.
            place = values.storage_offset(), values.shape, values.stride()
            twin = values.new_empty(0).set_(values.untyped_storage()[:], *place)
            tensor = torch.Tensor._make_subclass(cls, twin)
        else:
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                strides=values.stride(),
                storage_offset=values.storage_offset(),
                dtype=values.dtype,
                device=values.device,
            )
        tensor._inner = values
        return tensor

    def __init__(self, values: torch.Tensor) -> None:
        pass

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_inner"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], *_: object) -> "ReadOnlyTensor":
        return ReadOnlyTensor(inner["_inner"])

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.stride(), self.dtype, self.device))

    @classmethod
    @whole_or_eager
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _EXPORTS:
            exported = func(args[0]._inner.clone(), *args[1:], **(kwargs or {}))
            if isinstance(exported, np.ndarray):
                exported.flags.writeable = False
            return exported
        if func == _SET_DATA:
            raise ValueError(_REFUSAL)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        schema, kwargs = func._schema, kwargs or {}
        for place, argument in enumerate(schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(x, cls) for x in tree_leaves(given)):
                raise ValueError(_REFUSAL)
        plain_args, kwargs = tree_map_only(cls, lambda x: x._inner, (args, kwargs))
        if not func.is_view or not isinstance(args[0], cls):
            return func(*plain_args, **kwargs)
        # A view shares its base's version counter, which an inference tensor cannot.
        with torch.inference_mode(args[0].is_inference()):
            result = func(*plain_args, **kwargs)
            # Operators such as `to` and `reshape` return a view only when they can.
            return tree_map_only(
                torch.Tensor,
                lambda y: cls(y) if torch._C._is_alias_of(y, plain_args[0]) else y,  # type: ignore[attr-defined]
                result,
            )


def read_only(x: torch.Tensor) -> torch.Tensor:
    """Returns `x` with writes refused. A tracer's own kind of tensor is returned as it is."""
    return ReadOnlyTensor(x) if type(x) is torch.Tensor else x
