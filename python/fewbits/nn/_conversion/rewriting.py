"""Lets code that was written for floats change a packed or a simulated weight, and undoes that."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from ..._tensor import QuantizedTensor, is_dtensor
from .._layers import converted
from .._layers.policy import plain
from .._layers.weight_tensor import give_policy
from .repacking import checksum, floats_of, repacked

# A change of under this share of a weight's norm is only the rounding of float32 arithmetic.
_NO_CHANGE = 1e-6


def is_rounded(layer: nn.Module, attribute: str) -> bool:
    """Says whether this parameter of the layer is packed or simulated."""
    weight, policy = layer._parameters.get(attribute), converted.policies_of(layer).get(attribute)
    if weight is None or is_dtensor(weight):
        return False
    is_simulated = policy is not None and policy.simulation is not None
    return is_simulated or isinstance(weight, QuantizedTensor)


def parameter_of(layer: nn.Module, attribute: str) -> torch.Tensor:
    parameter = layer._parameters[attribute]
    assert parameter is not None
    return parameter


@contextlib.contextmanager
def substituted(layer: nn.Module, floats: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Gives a layer these frozen floats in place of its parameters, for a `with` block."""
    own = {attribute: layer._parameters[attribute] for attribute in floats}
    for attribute, values in floats.items():
        layer._parameters[attribute] = parameter = nn.Parameter(values, False)
        give_policy(parameter, converted.policies_of(layer).get(attribute))
    try:
        yield
    finally:
        layer._parameters.update(own)


@contextlib.contextmanager
def as_floats(layer: nn.Module, attributes: Sequence[str]) -> Iterator[dict[str, torch.Tensor]]:
    """Makes the layer a float layer, with wide copies of these parameters, for a `with` block.

    It yields a dict, which gets the copies as the block leaves them. The layer keeps its own.
    """
    found: dict[str, torch.Tensor] = {}
    policies = vars(layer).pop("_policies", None)
    try:
        with substituted(layer, {k: _widened(parameter_of(layer, k)) for k in attributes}):
            yield found
            found.update({k: getattr(layer, k).detach() for k in attributes})
    finally:
        if policies is not None:
            vars(layer)["_policies"] = policies


@torch.no_grad()
def write(layer: nn.Module, attribute: str, values: torch.Tensor) -> float:
    """Writes changed values into a parameter's own memory, which its ties and views share.

    Returns:
        The norm of the error that rounding adds to the change, over that of the change.
    """
    weight = parameter_of(layer, attribute)
    if weight.is_meta:
        return 0.0
    before = _widened(weight)
    change = values - before
    if (size := float(change.norm())) <= _NO_CHANGE * float(before.norm()):
        return 0.0
    if isinstance(weight, QuantizedTensor):
        del before, change
        _overwrite(weight, repacked(weight, values))
        return float(_widened(weight).sub_(values).norm()) / size
    policy = converted.policies_of(layer).get(attribute)
    wanted = None if policy is None else change.add_(policy.operand(weight))
    _overwrite(weight, values)
    if policy is None or policy.simulation is None or wanted is None:
        return 0.0
    return float(wanted.sub_(policy.operand(weight)).norm()) / size


class Backup:
    """Holds a parameter as it was before some writes, of which each will be taken back."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._saved = plain(weight).detach().clone()
        self._checksum = checksum(weight)
        # Tied layers write to one parameter, and share its backup.
        self.writers = 0

    def note(self, weight: torch.Tensor) -> None:
        """Notes what one of those writes has left."""
        self._checksum = checksum(weight)

    def is_current(self, weight: torch.Tensor) -> bool:
        """Says whether nothing else has written to the parameter since."""
        return checksum(weight) == self._checksum

    def restore(self, weight: torch.Tensor) -> None:
        _overwrite(weight, self._saved.to(weight.device))


def _widened(weight: torch.Tensor) -> torch.Tensor:
    """Returns a copy in at least float32, since 16 bits would round a small change away."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    if isinstance(weight, QuantizedTensor):
        return floats_of(weight, wide)
    return plain(weight).detach().to(wide, copy=True)


def _overwrite(weight: torch.Tensor, new: torch.Tensor) -> None:
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.copy_(new)
