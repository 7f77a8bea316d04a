"""Makes a QuantizedTensor from stored parts, and pickles one."""

import copyreg
from collections.abc import Callable
from typing import Any

import torch

from .._formats import LATEST_VERSION, scheme as parse, version_of
from .._quant import Buffers, packing_of
from .._runtime import float_dtype, is_list_of_sizes
from .tensor import QuantizedTensor

# Version 1 has only these buffers.
_FIRST_BUFFERS = 3


def checked_tensor(
    scheme: Any, shape: Any, order: Any, dtype: Any, buffers: Any
) -> QuantizedTensor:
    """Checks parts that came out of a file, which may be anything, and returns their tensor."""
    if not isinstance(scheme, str):
        raise ValueError(f"its scheme is {scheme!r:.80}, not a string")
    for name, sizes in (("shape", shape), ("order", order)):
        if not is_list_of_sizes(sizes):
            raise ValueError(f"its {name} is {sizes!r:.80}, which is impossible")
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"its order {list(order)} does not name each axis of {list(shape)} once")
    buffers = Buffers(*buffers)
    has_floats = isinstance(buffers.zero_points, torch.Tensor)
    has_floats = has_floats and buffers.zero_points.is_floating_point()
    packing = packing_of(parse(scheme), shape, order, has_floats and bool(parse(scheme).zero_point))
    for name, buffer in buffers._asdict().items():
        wanted = packing.buffer_types.get(name)
        found = (tuple(buffer.shape), buffer.dtype) if isinstance(buffer, torch.Tensor) else buffer
        if found != wanted:
            raise ValueError(
                f"its {name} are {_described(found)}, but {scheme} on the shape {list(shape)} "
                f"needs {_described(wanted)}"
            )
        if buffer is not None and (
            buffer.device != buffers.codes.device or not buffer.is_contiguous()
        ):
            raise ValueError(f"its {name} are not contiguous and on the device of its codes")
    if 0 not in shape and not packing.suits_kernels:
        raise ValueError(f"its order {list(order)} puts other axes among those of its tiles")
    return QuantizedTensor(packing, buffers, float_dtype(dtype, "its dtype"))


def stored_buffers(q: QuantizedTensor) -> Buffers:
    """A slice is stored as a whole tensor, so it must share no memory with others when it loads."""
    return q._own_buffers if q._contents.shared is None else q._own_buffers.mapped(torch.clone)


def _described(found: object) -> str:
    return f"{found[1]} {list(found[0])}" if isinstance(found, tuple) else "absent"


# Pickles name this function: its name, module and arguments can never change.
def _rebuild_quantized_tensor(version: int, *parts: Any) -> QuantizedTensor:
    if version not in (1, LATEST_VERSION):
        raise ValueError(
            f"a QuantizedTensor was stored as version {version}, and this fewbits reads up to "
            f"version {LATEST_VERSION}: upgrade fewbits"
        )
    # The last part is requires_grad, which packed codes cannot have.
    *fields, is_parameter, _ = parts
    try:
        q = checked_tensor(*fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a stored QuantizedTensor is damaged: {error}") from error
    return torch.nn.Parameter(q, requires_grad=False) if is_parameter else q  # type: ignore[return-value]


_rebuild_quantized_tensor.__module__ = "fewbits"
torch.serialization.add_safe_globals([_rebuild_quantized_tensor])


def _reduce(q: QuantizedTensor) -> tuple[Callable[..., QuantizedTensor], tuple[object, ...]]:
    packing, buffers, version = q._packing, stored_buffers(q), version_of(q.scheme)
    stored = tuple(buffers[:_FIRST_BUFFERS] if version == 1 else buffers)
    fields = (str(packing.scheme), packing.shape, packing.order, q.dtype, stored)
    is_parameter = isinstance(q, torch.nn.Parameter)
    return _rebuild_quantized_tensor, (version, *fields, is_parameter, False)


copyreg.pickle(QuantizedTensor, _reduce)
