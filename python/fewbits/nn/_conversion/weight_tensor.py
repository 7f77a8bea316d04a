"""Makes a weight carry its policy to every product that reads it, in whatever code that runs.

A float weight stays the same parameter, and becomes a WeightTensor. A packed one stays a
QuantizedTensor. Either has a `_policy`, and hands it on to its views.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import optimizer
from torch.overrides import TorchFunctionMode

from ..._dispatch import is_compiling
from ..._tensor import QuantizedTensor
from ..._tensor.tensor import INTERCEPTORS, tensors_among
from . import products
from .kinds import Kind
from .policy import Policy, plain
from .products import Function, Product, Window

Keywords = dict[str, Any]

# What holds the place of a tensor that cannot itself be given another class.
_PLACEHOLDER = torch.empty(0, device="cpu")


class _Origin(NamedTuple):
    """The call that made a tensor from weights, to be repeated on their rounded values."""

    func: Function
    args: Sequence[Any]
    kwargs: Keywords
    index: int | None  # which of several results it is
    # Of a copy and its sources. Once one has been written, the call would give another tensor.
    versions: list[int] | None


class WeightTensor(torch.Tensor):
    """A float weight of a converted layer, or a view, a cast or a multiple of one.

    It holds floats, and that is what optimizers, comparisons and files see. A product or a look-up
    gets the values that its policy gives. `detach()` and `data` have no policy.
    """

    # Dynamo cannot read a default from the class, so `_marked` gives each instance all of these.
    _policy: Policy | None
    # Unless it is the parameter itself, every operation goes to this tensor.
    _values: torch.Tensor | None
    _origin: _Origin | None
    # Whether it has the elements of a whole weight, and not those of a part.
    _is_whole: bool

    @staticmethod
    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> "WeightTensor":
        """accelerate moves a parameter by calling its class as it would nn.Parameter."""
        parameter = torch.Tensor._make_subclass(cls, _floats(data).data, requires_grad)
        parameter._is_param = True
        return _marked(parameter, None)

    def __init__(self, data: torch.Tensor, requires_grad: bool = True) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        return _run(func, args, kwargs or {})

    # Copies and pickles are ordinary tensors. A layer gives its own their policies again.

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), copy.deepcopy(self._ordinary(), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary() if isinstance(self, nn.Parameter) else plain(_floats(self)))

    def _ordinary(self) -> torch.Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(self.data, self.requires_grad)
        return self.data.requires_grad_(self.requires_grad)


class LayerCall(TorchFunctionMode):
    """One call of a forward that is not torch's own, in which every read of a weight is rounded.

    Such code may standardize or mask its weight before the product, so this follows what it
    computes from the weight. A mode belongs to its thread, and ends with the call.
    """

    def __init__(self, weight: torch.Tensor | None, policy: Policy | None) -> None:
        super().__init__()
        self.policy = policy
        # A tied weight carries the policy of only one of its layers.
        self.carried = None if weight is None else policy_of(weight) or policy
        self.computed: list[torch.Tensor] = []
        self.operands: list[tuple[Policy, bool, torch.Tensor]] = []

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        tensors = tensors_among(args, kwargs or {})
        if not any(self.policy_for(x) is not None for x in tensors):
            return func(*args, **(kwargs or {}))
        return _run(func, args, kwargs or {}, self)

    def policy_for(self, x: torch.Tensor) -> Policy | None:
        carried = policy_of(x)
        if carried is not None:
            return self.policy if carried is self.carried else carried
        return self.policy if any(x is each for each in self.computed) else None

    def operand(self, weight: torch.Tensor, policy: Policy) -> torch.Tensor:
        """Rounds a weight once, though a loop over experts reads it many times."""
        has_gradient = torch.is_grad_enabled()
        for owner, had_gradient, operand in self.operands:
            if owner is policy and had_gradient == has_gradient:
                return operand
        self.operands.append((policy, has_gradient, policy.operand(weight)))
        return self.operands[-1][2]

    def result(self, y: Any) -> Any:
        """Returns the forward's result, in which any part of a weight is rounded."""
        if not any(isinstance(x, WeightTensor) for x in tensors_among([y], {})):
            return y
        return _mapped([y], {}, lambda x: _operand(x, self))[0][0]

    def read(self, func: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        if products.asks_about_parameter(func) or (
            products.writes(func) and policy_of(args[0] if args else None)
        ):
            # `data` may be written too.
            if products.writes(func) or func in _DATA:
                self.operands = []
            return _on_floats(func, args, kwargs)
        result = _call(func, args, kwargs, lambda x: _operand(x, self))
        own = self.policy
        if own is not None and (own.sees_inputs or own.kind is Kind.CONVOLUTION):
            self.computed += tensors_among([result], {})
        return result


_DATA = {torch.Tensor.data.__get__}  # type: ignore[attr-defined]


def policy_of(x: object) -> Policy | None:
    if isinstance(x, WeightTensor):
        return x._policy
    # Compiled code gets a WeightTensor in place of a packed weight that has a policy.
    return x._policy if isinstance(x, QuantizedTensor) and not is_compiling() else None


def give_policy(weight: torch.Tensor, policy: Policy | None) -> None:
    """Changes a parameter in place, so that its ties and its optimizer still hold it."""
    if not isinstance(weight, nn.Parameter):
        return
    if isinstance(weight, QuantizedTensor):
        weight._policy = policy
    elif policy is not None and type(weight) in (nn.Parameter, WeightTensor):
        weight.__class__ = WeightTensor
        _marked(weight, policy)._is_param = True
    elif type(weight) is WeightTensor:
        del weight._policy, weight._values, weight._origin, weight._is_whole, weight._is_param
        weight.__class__ = nn.Parameter  # type: ignore[assignment]


def with_policy(values: torch.Tensor, policy: Policy) -> torch.Tensor:
    """Returns a stand-in with this policy, for a tensor that must itself stay as it is."""
    return _stand_in(unwrapped(values), policy, None, True)


def unwrapped(x: torch.Tensor) -> torch.Tensor:
    """Returns the floats or the codes that `x` holds, with no policy."""
    if isinstance(x, WeightTensor) and x._values is not None:
        return x._values
    return plain(x) if isinstance(x, WeightTensor) or policy_of(x) is not None else x


def _stand_in(
    values: torch.Tensor, policy: Policy, origin: _Origin | None, is_whole: bool
) -> torch.Tensor:
    if isinstance(values, QuantizedTensor) and not is_compiling():
        values._policy = policy
        return values
    if type(values) in (torch.Tensor, nn.Parameter):
        # Dynamo can change the class only of a tensor that the graph has made.
        tensor = (plain(values) if is_compiling() else values).as_subclass(WeightTensor)
    elif is_compiling():
        tensor = torch.empty(0, device=values.device).as_subclass(WeightTensor)
    else:
        tensor = torch.Tensor._make_subclass(WeightTensor, _PLACEHOLDER)
    return _marked(tensor, policy, values, origin, is_whole)


def _marked(
    tensor: WeightTensor,
    policy: Policy | None,
    values: torch.Tensor | None = None,
    origin: _Origin | None = None,
    is_whole: bool = True,
) -> WeightTensor:
    tensor._policy, tensor._values = policy, values
    tensor._origin, tensor._is_whole = origin, is_whole
    return tensor


def _run(
    func: Function, args: Sequence[Any], kwargs: Keywords, call: LayerCall | None = None
) -> Any:
    tensors = tensors_among(args, kwargs)
    weights = [x for x in tensors if policy_of(x) is not None]
    if not weights and call is None:
        return _on_floats(func, args, kwargs)
    if (found := products.as_product(func, args, kwargs)) is not None:
        return _multiply(func, *found, call)
    if func in products.OTHER_USES or func in _OUR_PRODUCTS:
        return _call(func, args, kwargs, lambda x: _operand(x, call))
    if func in products.INDEXINGS and len(tensors) > 1 and (policy := policy_of(args[0])):
        if policy.kind is Kind.EMBEDDING and tensors[1].dtype != torch.bool:
            return _call(func, args, kwargs, lambda x: _operand(x, call))
        return _derived(func, args, kwargs, weights[:1], is_copy=True)
    if weights and func in products.VIEWS and policy_of(args[0]) is not None:
        return _derived(func, args, kwargs, weights[:1], is_copy=False)
    if call is not None:
        return call.read(func, args, kwargs)
    if func in products.ELEMENTWISE and _is_spread(weights, tensors):
        return _call(func, args, kwargs, lambda x: _operand(x, None))
    is_joined_with_others = isinstance(args[0] if args else None, (list, tuple)) and len(
        weights
    ) < len(tensors)
    if (func in products.COPIES and not is_joined_with_others) or func in products.SCALINGS:
        return _derived(func, args, kwargs, weights, is_copy=True)
    return _on_floats(func, args, kwargs)


def _multiply(
    func: Function, product: Product, args: list[Any], kwargs: Keywords, call: LayerCall | None
) -> Any:
    last = len(product.arguments) - 1
    policies = [
        policy_of(x) if call is None else call.policy_for(x) for x in args[last - 1 : last + 1]
    ]
    # The weight is the operand with a policy. One that was only computed from a weight yields.
    side = int(policies[1] is not None and policy_of(args[last - 1]) is None)
    policy, has_input = policies[side], policy_of(args[last - side]) is None
    args, kwargs = _mapped(args, kwargs, lambda x: _operand(x, call))
    weight, x = args[last - 1 + side], args[last - side]
    if policy is None or not has_input or not isinstance(x, torch.Tensor):
        return func(*args, **kwargs)
    as_codes = product.takes_codes and isinstance(weight, QuantizedTensor)
    if product.window_axes and side == 1:
        names = ("bias", *Window._fields[1:])
        steps = dict(zip(names, args[2:], strict=False)) | kwargs
        window = Window(weight.shape[2:], **{k: v for k, v in steps.items() if k != "bias"})
        y = func(policy.input(x, window, as_codes), *args[1:], **kwargs)
        return policy.formatted(y, x, product.window_axes)
    if not product.window_axes and policy.sums_over_inputs(weight, product.summed_axes[side]):
        axis = product.summed_axes[1 - side]
        if x.dim() < 2 or axis in (-1, x.dim() - 1):
            args[last - side] = policy.input(x, None, as_codes)
        else:
            args[last - side] = policy.input(x.transpose(axis, -1), None, False).transpose(axis, -1)
    return func(*args, **kwargs)


def _operand(x: torch.Tensor, call: LayerCall | None) -> torch.Tensor:
    """Returns what a product reads in place of `x`."""
    policy = policy_of(x)
    if policy is None or not isinstance(x, WeightTensor):
        return unwrapped(x)
    origin = x._origin
    if origin is None:
        weight = unwrapped(x)
        return policy.operand(weight) if call is None else call.operand(weight, policy)
    if origin.versions is not None and origin.versions != _versions(x, origin.args, origin.kwargs):
        return unwrapped(x)
    result = _call(origin.func, origin.args, origin.kwargs, lambda each: _operand(each, call))
    return result if origin.index is None else result[origin.index]


def _derived(
    func: Function,
    args: Sequence[Any],
    kwargs: Keywords,
    weights: Sequence[torch.Tensor],
    is_copy: bool,
) -> Any:
    """Calls `func` on the floats, and lets each result stand for the same call on the operands."""
    result = _on_floats(func, args, kwargs)
    source, policy = weights[0], policy_of(weights[0])
    assert policy is not None
    # A cast that has nothing to do returns its argument.
    if result is _floats(source):
        return source

    def wrapped(values: Any, index: "int | None") -> Any:
        if not isinstance(values, torch.Tensor) or not values.is_floating_point():
            return values
        if not isinstance(source, WeightTensor):
            is_packed = isinstance(values, QuantizedTensor)
            return _stand_in(values, policy, None, True) if is_packed else values
        versions = _versions(values, args, kwargs) if is_copy else None
        is_whole = source._is_whole and values.numel() >= _floats(source).numel()
        return _stand_in(values, policy, _Origin(func, args, kwargs, index, versions), is_whole)

    if isinstance(result, (list, tuple)):
        return type(result)([wrapped(each, index) for index, each in enumerate(result)])
    return wrapped(result, None)


def _versions(result: torch.Tensor, args: Sequence[Any], kwargs: Keywords) -> list[int] | None:
    if is_compiling():
        return None
    with torch._C.DisableTorchFunction():
        tensors = map(_floats, (result, *tensors_among(args, kwargs)))
        return [x._version for x in tensors if not x.is_inference()]


def _is_spread(weights: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> bool:
    """Says whether the weight meets a model's activations, rather than a gradient or a mask."""
    others = [x for x in tensors if policy_of(x) is None and x.dim()]
    if not others:
        return False
    weight = weights[0]
    is_part = isinstance(weight, WeightTensor) and not weight._is_whole
    return is_part or torch.broadcast_shapes(weight.shape, others[0].shape) != weight.shape


def _on_floats(func: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
    if not is_compiling() and func in _BACKWARD_PASSES:
        return _backward(func, args, kwargs)
    first = args[0] if args else None
    origin = first._origin if isinstance(first, WeightTensor) else None
    if origin is not None and products.writes(func) and origin.func not in products.VIEWS:
        # A copy that is written is no longer the weight.
        first._policy = None
    # While any mode is on, Dynamo would ask the subclass again for its attributes.
    disable = (
        torch._C.DisableTorchFunction if is_compiling() else torch._C.DisableTorchFunctionSubclass
    )
    with disable():
        result = _call(func, args, kwargs, _floats)
    if isinstance(first, WeightTensor):
        if products.writes(func) and result is _floats(first):
            return first
        # nn.Parameter takes a subclass only if detaching keeps the class.
        if func is torch.Tensor.detach and type(result) is torch.Tensor and not is_compiling():
            return _marked(result.as_subclass(WeightTensor), None)
    return result


_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


def _backward(func: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
    """Runs a backward pass with policies still in force, since it may repeat a forward pass."""

    def edge(x: torch.Tensor) -> Any:
        return torch.autograd.graph.get_gradient_edge(x) if isinstance(x, WeightTensor) else x

    if kwargs.get("materialize_grads"):
        gradients = _backward(func, args, kwargs | {"materialize_grads": False})
        pairs = zip(args[1], gradients, strict=True)
        return tuple(torch.zeros_like(x) if found is None else found for x, found in pairs)
    inputs = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
    edges = None if inputs is None else [edge(x) for x in tensors_among([inputs], {})]
    args, kwargs = _mapped(args, kwargs, unwrapped)
    if func is torch.autograd.grad:
        return func(args[0], edges, **kwargs)
    return func(*args, **kwargs | {"inputs": edges})


def _floats(x: Any) -> Any:
    return x._values if isinstance(x, WeightTensor) and x._values is not None else x


def _mapped(
    args: Sequence[Any], kwargs: Keywords, change: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[list[Any], Keywords]:
    def changed(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([changed(each) for each in value])
        return change(value) if isinstance(value, torch.Tensor) else value

    return [changed(each) for each in args], {k: changed(v) for k, v in kwargs.items()}


def _call(
    func: Function,
    args: Sequence[Any],
    kwargs: Keywords,
    change: Callable[[torch.Tensor], torch.Tensor],
) -> Any:
    args, kwargs = _mapped(args, kwargs, change)
    return func(*args, **kwargs)


_ops = torch.ops.fewbits
_OUR_PRODUCTS = {
    getattr(_ops, name).default for name in ("linear", "matmul", "conv", "_product", "_convolution")
}
INTERCEPTORS.update(
    dict.fromkeys([*products.PRODUCTS, torch.einsum, *products.VIEWS, *products.COPIES], _run)
)
# Optimizers otherwise step a subclass one tensor at a time.
optimizer._foreach_supported_types.append(WeightTensor)
