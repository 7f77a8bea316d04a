"""Lets `distribute_tensor` send a QuantizedTensor, one buffer after another."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._tensor import OPERATORS, QuantizedTensor, check_writable


def _written(tensors: Sequence[torch.Tensor], function: str) -> list[torch.Tensor]:
    (q,) = tensors
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{function}: a plain tensor cannot receive a QuantizedTensor")
    check_writable(q, function)
    if q._contents.shared:
        raise ValueError(f"{function}: {q!r} shares scales with a larger tensor: send a .clone()")
    return q._buffers.present()


def _broadcast(tensors: Sequence[torch.Tensor], *rest: Any, **options: Any) -> tuple[Any, Any]:
    for buffer in _written(tensors, "broadcast"):
        _, work = torch.ops.c10d.broadcast_([buffer], *rest, **options)
        _wait(work)
    return tensors, work


def _scatter(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[Sequence[torch.Tensor]],
    *rest: Any,
    **options: Any,
) -> tuple[Any, Any]:
    buffers, kind = _written(outputs, "scatter"), outputs[0]._packing  # type: ignore[attr-defined]
    # Only the rank that sends has inputs.
    sent = []
    for q in inputs[0] if inputs else ():
        if not isinstance(q, QuantizedTensor) or q._packing != kind:
            raise ValueError(
                f"scatter: every shard must be packed like {outputs[0]!r}. For shards of uneven "
                "sizes, give parallelize_module or distribute_tensor src_data_rank=None"
            )
        sent.append(q._own_buffers.present())
    for index, buffer in enumerate(buffers):
        shards = [[each[index].contiguous() for each in sent]] if sent else []
        _, work = torch.ops.c10d.scatter_([buffer], shards, *rest, **options)
        _wait(work)
    return outputs, work


def _wait(work: torch.ScriptObject | None) -> None:
    """The caller gets the work of only the last buffer. A call that has ended may have none."""
    if work is not None and (unboxed := dist.Work.unbox(work)) is not None:
        unboxed.wait()


if dist.is_available():
    OPERATORS[torch.ops.c10d.broadcast_.default] = _broadcast
    OPERATORS[torch.ops.c10d.scatter_.default] = _scatter
