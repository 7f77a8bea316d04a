"""Lets a weight carry its policy.

A float weight stays the same parameter, and becomes a WeightTensor. A packed one stays a
QuantizedTensor. Either has a `_policy`, which interception.py acts on.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex, cast

import torch
from torch import nn
from torch.optim import optimizer

from ..._runtime import is_compiling
from ..._tensor import QuantizedTensor
from .policy import Policy, plain
from .products import Function

# This holds the place of a tensor that cannot itself be given another class.
_PLACEHOLDER = torch.empty(0, device="cpu")


# These belong to a call of any of torch's functions, so they can have any type.
Arguments = Sequence[Any]
Keywords = dict[str, Any]


class Origin(NamedTuple):
    """The call that made a tensor from weights, to be repeated on their rounded values."""

    func: Function
    args: Arguments
    kwargs: Keywords
    # This says which of several results the tensor is.
    position: int | None
    is_copy: bool
    # Once a copy or its sources have been written, the call would give another tensor.
    versions: list[int] | None


class WeightTensor(torch.Tensor):
    """A float weight of a converted layer, or a view, a cast or a multiple of one.

    It holds floats, and that is what optimizers, comparisons and files see. A product or a look-up
    gets the values that its policy gives. `detach()` and `data` have no policy.
    """

    # Dynamo cannot read a default from the class, so `marked` gives each instance all of these.
    _policy: Policy | None
    # Unless it is the parameter itself, every operation goes to this tensor.
    _inner: torch.Tensor | None
    _origin: Origin | None
    # This says whether it has the elements of a whole weight, and not those of a part.
    _is_whole: bool
    # This says whether a copy has swapped the order of its last two axes in memory.
    _is_turned: bool
    # This says whether autograd saw the call of its origin.
    _is_recorded: bool
    # With this, torch takes it for an nn.Parameter.
    _is_param: bool

    @staticmethod
    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> "WeightTensor":
        """Makes a parameter. accelerate moves one by calling its class as it would nn.Parameter."""
        parameter = torch.Tensor._make_subclass(cls, data.data, requires_grad)
        parameter._is_param = True
        return marked(parameter, None)

    def __init__(self, data: torch.Tensor, requires_grad: bool = True) -> None:
        pass

    # Copies and pickles are ordinary tensors. A layer gives its own their policies again.

    def __deepcopy__(self, memo: dict[int, torch.Tensor]) -> torch.Tensor:
        return memo.setdefault(id(self), copy.deepcopy(self._ordinary(), memo))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self._ordinary().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary() if self._inner is None else self._inner)

    def _ordinary(self) -> torch.Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.data, self.requires_grad)
        return self.data.requires_grad_(self.requires_grad)


def marked(
    tensor: torch.Tensor,
    policy: Policy | None,
    inner: torch.Tensor | None = None,
    origin: Origin | None = None,
    is_whole: bool = True,
) -> WeightTensor:
    """Fills in the fields of a tensor that has just got the class."""
    weight = cast(WeightTensor, tensor)
    weight._policy, weight._inner = policy, inner
    weight._origin, weight._is_whole, weight._is_turned = origin, is_whole, False
    weight._is_recorded = origin is None or torch.is_grad_enabled()
    return weight


def policy_of(x: object) -> Policy | None:
    """Returns the policy that `x` carries, or None if it is no such weight."""
    if isinstance(x, WeightTensor):
        return x._policy
    # Compiled code gets a stand-in for a packed weight that has a policy.
    return x._policy if isinstance(x, QuantizedTensor) and not is_compiling() else None


def give_policy(weight: torch.Tensor, policy: Policy | None) -> None:
    """Changes a parameter in place, so that its ties and its optimizer still hold it."""
    kind: type = type(weight)
    if isinstance(weight, QuantizedTensor):
        weight._policy = policy
    elif policy is not None and kind in (nn.Parameter, WeightTensor):
        weight.__class__ = WeightTensor
        marked(weight, policy)._is_param = True
    elif kind is WeightTensor:
        for field in WeightTensor.__annotations__:
            vars(weight).pop(field, None)
        weight.__class__ = nn.Parameter


def stand_in(
    inner: torch.Tensor, policy: Policy, origin: Origin | None = None, is_whole: bool = True
) -> torch.Tensor:
    """Returns a tensor with this policy, on which every operation goes to `inner`."""
    if isinstance(inner, QuantizedTensor) and not is_compiling():
        tensor = plain(inner)
        give_policy(tensor, policy)
        return tensor
    if type(inner) in (torch.Tensor, nn.Parameter):
        # Dynamo can change the class only of a tensor that the graph has made.
        tensor = (plain(inner) if is_compiling() else inner).as_subclass(WeightTensor)
    elif is_compiling():
        tensor = torch.empty(0, device=inner.device).as_subclass(WeightTensor)
    else:
        tensor = torch.Tensor._make_subclass(WeightTensor, _PLACEHOLDER)
    return marked(tensor, policy, inner, origin, is_whole)


def has_own_history(x: WeightTensor) -> bool:
    """Says whether an autograd.Function has returned the stand-in, which then has its gradient."""
    if x._is_recorded or not torch.is_grad_enabled():
        return False
    with torch._C.DisableTorchFunction():
        return x.requires_grad


def inner_of(x: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that operations on `x` go to, which may be `x` itself."""
    if not isinstance(x, WeightTensor) or x._inner is None or has_own_history(x):
        return x
    return x._inner


def unwrapped(x: torch.Tensor) -> torch.Tensor:
    """Returns the floats or the codes that `x` holds, with no policy."""
    x = inner_of(x)
    return plain(x) if isinstance(x, WeightTensor) or _may_have_policy(x) else x


def _may_have_policy(x: torch.Tensor) -> bool:
    return isinstance(x, QuantizedTensor) and (is_compiling() or x._policy is not None)


# Optimizers otherwise step a subclass one tensor at a time.
optimizer._foreach_supported_types.append(WeightTensor)
