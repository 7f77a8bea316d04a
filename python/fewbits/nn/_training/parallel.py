"""Runs a linear layer whose weight is a DTensor, as torch's tensor parallelism leaves it.

Each rank quantizes and multiplies its own shards. So no scale spans two ranks, and the layer
exchanges nothing that a float layer would not.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..._tensor import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

LocalLinear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class _Layout(NamedTuple):
    """The placements of a product's tensors on one axis of the mesh."""

    x: "Placement"
    w: "Placement"
    bias: "Placement"
    y: "Placement"


def _layout(x: "Placement", w: "Placement", last: int) -> _Layout:
    """Keeps the weight where it is. `last` is the input's last axis."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if w == Shard(0):
        return _Layout(Replicate(), w, w, Shard(last))
    if w == Shard(1):
        return _Layout(Shard(last), w, Replicate(), Partial())
    tokens = x if type(x) is Shard and x.dim != last else Replicate()
    return _Layout(tokens, Replicate(), Replicate(), tokens)


def on_shards(linear: LocalLinear, x: Tensor, w: Tensor, bias: Tensor | None) -> "DTensor":
    """Does what F.linear does with DTensors, by calling `linear` on this rank's shards."""
    from torch.distributed.tensor import DTensor, Partial

    if not (is_dtensor(x) and is_dtensor(w) and (bias is None or is_dtensor(bias))):
        raise TypeError(
            "Linear: the input, the weight and the bias must all be DTensors if one is. Under "
            "FSDP, call the module that fully_shard was given, and not a layer inside it"
        )
    mesh, last = w.device_mesh, x.dim() - 1
    if last < 0 or x.shape[-1] != w.shape[1]:
        raise ValueError(
            f"Linear: input has the shape {tuple(x.shape)}, but its last axis must have "
            f"{w.shape[1]} features"
        )
    if x.device_mesh != mesh:
        raise ValueError(f"Linear: input is on {x.device_mesh}, but the weight is on {mesh}")
    layouts = [_layout(x.placements[i], w.placements[i], last) for i in range(mesh.ndim)]

    def local(tensor: "DTensor", placements: list["Placement"]) -> Tensor:
        if tuple(placements) != tensor.placements:
            tensor = tensor.redistribute(mesh, placements)
        # What the ranks share gets a part of its gradient from each shard of the result.
        of_gradient = [
            Partial() if own.is_replicate() and layout.y.is_shard() else own
            for own, layout in zip(placements, layouts, strict=True)
        ]
        return tensor.to_local(grad_placements=of_gradient)

    own_bias = None if bias is None else local(bias, [each.bias for each in layouts])
    places = zip(mesh.get_coordinate() or (), layouts, strict=False)
    if own_bias is not None and any(place and layout.y.is_partial() for place, layout in places):
        # Only one term of a sum over the ranks has the bias, but every rank needs its gradient.
        own_bias = own_bias - own_bias.detach()
    own_x, own_w = local(x, [each.x for each in layouts]), local(w, [each.w for each in layouts])
    shape = (*x.shape[:-1], w.shape[0])
    return DTensor.from_local(
        linear(own_x, own_w, own_bias),
        mesh,
        [each.y for each in layouts],
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )
