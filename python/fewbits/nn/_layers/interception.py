"""Runs torch's functions on weights that carry a policy, in whatever code calls them.

A product or a look-up gets the operands that the policy gives. A view or a cast hands the policy
on. Anything else sees the floats, except inside the layer's own forward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import CompileContext
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from ..._runtime import is_compiling, whole_or_eager
from ..._tensor import INTERCEPTORS, QuantizedTensor, is_dtensor, tensors_among
from . import products
from .kinds import Kind
from .policy import Policy
from .products import Function, Product
from .weight_tensor import (
    Arguments,
    Keywords,
    Origin,
    WeightTensor,
    has_own_history,
    inner_of,
    marked,
    policy_of,
    stand_in,
    unwrapped,
)

# One of torch's functions may return anything.
Returned = Any
Change = Callable[[torch.Tensor], torch.Tensor]

_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class LayerCall(TorchFunctionMode):
    """One call of a forward that is not torch's own, in which every read of a weight is rounded.

    Such code may standardize or mask its weight before the product, so this follows what it
    computes from the weight. A mode belongs to its thread, and ends with the call.
    """

    def __init__(self, weight: torch.Tensor | None, policy: Policy | None) -> None:
        super().__init__()
        self.policy, self.sharded = policy, weight if is_dtensor(weight) else None
        # A tied weight carries the policy of only one of its layers.
        self.carried = policy_of(weight) or policy
        self.computed: list[torch.Tensor] = []
        self.operands: list[tuple[Policy, bool, torch.Tensor]] = []

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> Returned:
        kwargs = kwargs or {}
        if self.sharded is not None and (own := self.policy) is not None:
            args, kwargs = _mapped(
                args, kwargs, lambda x: stand_in(x, own) if x is self.sharded else x
            )
        if all(self.policy_for(x) is None for x in tensors_among(args, kwargs)):
            return func(*args, **kwargs)
        return _run(func, args, kwargs, self)

    def policy_for(self, x: object) -> Policy | None:
        """Returns the policy for `x` in this call, if it is a weight or was computed from one."""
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

    def read(self, func: Function, args: Arguments, kwargs: Keywords) -> Returned:
        """Runs a function that is neither a product nor a view."""
        is_written = products.writes(func) and policy_of(args[0] if args else kwargs.get("tensor"))
        if is_written:
            self.operands = []
        if is_written or products.asks_about_parameter(func):
            return _on_floats(func, args, kwargs)
        result = _on_operands(func, args, kwargs, self)
        own = self.policy
        if own is not None and (own.sees_inputs or own.kind.is_convolution):
            self.computed += tensors_among([result], {})
        return result

    def result(self, y: Returned) -> Returned:
        """Returns the forward's result, in which any part of a weight is rounded."""
        if not any(isinstance(x, WeightTensor) for x in tensors_among([y], {})):
            return y
        return _mapped([y], {}, lambda x: _operand(x, self))[0][0]


def _run(
    func: Function, args: Arguments, kwargs: Keywords, call: LayerCall | None = None
) -> Returned:
    """Runs one of torch's functions on arguments of which some may carry a policy."""
    tensors = tensors_among(args, kwargs)
    weights = [x for x in tensors if policy_of(x) is not None]
    if not weights and call is None:
        return _on_floats(func, args, kwargs)
    if (found := products.as_product(func, args, kwargs)) is not None:
        return _multiply(func, *found, call)
    if func in products.OTHER_USES:
        return _on_operands(func, args, kwargs, call)
    first = policy_of(tensors[0])
    if first is not None and func in products.INDEXINGS and len(tensors) > 1:
        if first.kind is Kind.EMBEDDING and tensors[1].dtype != torch.bool:
            return _on_operands(func, args, kwargs, call)
        return _derived(func, args, kwargs, tensors[0], is_copy=True)
    is_view = func in products.VIEWS or (call is not None and products.detaches(func))
    if first is not None and is_view:
        return _derived(func, args, kwargs, tensors[0], is_copy=False)
    is_cast = first is not None and func in products.CASTS
    # A call follows what is computed only from a layer's one weight, and experts have two.
    if call is not None and not (is_cast and first and first.kind.is_stacked and first.sees_inputs):
        return call.read(func, args, kwargs)
    if first is not None and func in products.REPEATS:
        return _computed(_on_operands(func, args, kwargs, None), first)
    # Optimizers give `alpha` when they add a weight to its gradient.
    is_sum = func in products.SUMS and "alpha" not in kwargs and _is_uncopied(weights[0])
    if func in products.ELEMENTWISE and _is_spread(weights[0], tensors, is_sum):
        return _on_operands(func, args, kwargs, None)
    is_joined = len(weights) == len(tensors) and func in products.JOINS
    if is_cast or is_joined or func in products.TRANSFORMS or (is_sum and len(weights) == 1):
        return _derived(func, args, kwargs, weights[0], is_copy=True)
    return _on_floats(func, args, kwargs)


def _multiply(
    func: Function, product: Product, args: Arguments, kwargs: Keywords, call: LayerCall | None
) -> Returned:
    """Runs a product, with its weight rounded and its input quantized as the policy says."""
    first = len(product.arguments) - 2
    pair = args[first : first + 2]
    policies = [policy_of(x) if call is None else call.policy_for(x) for x in pair]
    # What was only computed from a weight may be an activation, unless it is in a weight's place.
    side = int(policy_of(pair[0]) is None)
    policy, input_at = policies[side], first + 1 - side
    has_input = isinstance(pair[1 - side], torch.Tensor) and policy_of(pair[1 - side]) is None
    args, kwargs = _mapped(args, kwargs, lambda x: _operand(x, call))
    weight, x = args[first + side], args[input_at]
    if policy is None or not has_input:
        return func(*args, **kwargs)
    as_codes = product.takes_codes and isinstance(weight, QuantizedTensor)
    if product.window_axes and side == 1:
        # A tied decoder runs the filter the other way, on what is not the layer's input.
        if product.is_transposed == (policy.kind is Kind.TRANSPOSED_CONVOLUTION):
            if (y := policy.take_over(func, product, args, kwargs, side)) is not None:
                return y
            args[0] = policy.input(x, products.window_of(product, args, kwargs), as_codes)
        return policy.formatted(func(*args, **kwargs), x, product.window_axes)
    is_turned = getattr(pair[side], "_is_turned", False)
    if not product.window_axes and policy.sums_over_inputs(
        weight, product.summed_axes[side], is_turned
    ):
        if (y := policy.take_over(func, product, args, kwargs, side)) is not None:
            return y
        axis = product.summed_axes[1 - side]
        if x.dim() < 2 or axis in (-1, x.dim() - 1):
            args[input_at] = policy.input(x, None, as_codes)
        else:
            args[input_at] = policy.input(x.transpose(axis, -1), None, False).transpose(axis, -1)
    return func(*args, **kwargs)


def _operand(x: torch.Tensor, call: LayerCall | None) -> torch.Tensor:
    """Returns what a product reads in place of `x`."""
    policy = policy_of(x)
    if policy is None or not isinstance(x, WeightTensor):
        return unwrapped(x)
    origin = x._origin
    if origin is None:
        return policy.operand(unwrapped(x)) if call is None else call.operand(unwrapped(x), policy)
    if origin.versions is not None and origin.versions != _versions(x, origin.args, origin.kwargs):
        return unwrapped(x)
    result = _on_operands(origin.func, origin.args, origin.kwargs, call)
    result = result if origin.position is None else result[origin.position]
    if not has_own_history(x):
        return result
    floats = unwrapped(x)
    return floats if origin.func is unwrapped else result.detach() + (floats - floats.detach())


def _derived(
    func: Function, args: Arguments, kwargs: Keywords, source: torch.Tensor, is_copy: bool
) -> Returned:
    """Calls `func` on the floats, and lets each result stand for the same call on the operands."""
    result, policy = _on_floats(func, args, kwargs), policy_of(source)
    assert policy is not None
    # A cast that has nothing to do returns its argument.
    held = inner_of(source)
    if result is held:
        return source

    # Unless a weight is simulated, the result is what a product should read already.
    found = [policy_of(x) for x in tensors_among(args, kwargs)]
    policies = [each for each in found if each is not None]
    is_simulated = any(each.simulation is not None for each in policies)
    if policies[1:] and (policy := policy.joined(policies, held)) is None:
        return _on_operands(func, args, kwargs, None)

    def wrapped(inner: object, position: "int | None") -> Returned:
        if not isinstance(inner, torch.Tensor) or not inner.is_floating_point():
            return inner
        if isinstance(source, WeightTensor):
            origin = Origin(unwrapped, (inner,), {}, None, is_copy, None)
            if is_simulated:
                versions = _versions(inner, args, kwargs) if is_copy else None
                origin = Origin(func, args, kwargs, position, is_copy, versions)
            is_whole = inner.numel() >= held.numel() and inner.dim() <= held.dim()
            tensor: Any = stand_in(inner, policy, origin, source._is_whole and is_whole)
        elif isinstance(inner, QuantizedTensor):
            tensor, inner._policy = inner, policy
        elif (tensor := _computed(inner, policy)) is inner:
            return inner
        is_turned = func is torch.Tensor.contiguous and _is_row_major(inner) != _is_row_major(held)
        tensor._is_turned = is_turned != getattr(source, "_is_turned", False)
        return tensor

    if isinstance(result, (list, tuple)):
        return type(result)([wrapped(each, position) for position, each in enumerate(result)])
    return wrapped(result, None)


def _computed(values: torch.Tensor, policy: Policy) -> torch.Tensor:
    """Returns values that are rounded already, as a weight whose products quantize their input."""
    if not policy.sees_inputs:
        return values
    return stand_in(values, policy, Origin(unwrapped, (values,), {}, None, False, None), False)


def _is_row_major(x: torch.Tensor) -> bool:
    return x.dim() < 2 or x.stride(-1) <= x.stride(-2)


def _is_uncopied(weight: torch.Tensor) -> bool:
    origin = weight._origin if isinstance(weight, WeightTensor) else None
    return origin is None or not origin.is_copy


def _versions(result: torch.Tensor, args: Arguments, kwargs: Keywords) -> list[int] | None:
    """Returns the version counters of a copy and its sources, which show any later write."""
    if is_compiling():
        return None
    with torch._C.DisableTorchFunction():
        tensors = map(inner_of, (result, *tensors_among(args, kwargs)))
        return [x._version for x in tensors if not x.is_inference()]


def _is_spread(weight: torch.Tensor, tensors: Sequence[torch.Tensor], is_sum: bool) -> bool:
    """Says whether the weight meets a model's activations, rather than a gradient or a mask."""
    others = [x for x in tensors if policy_of(x) is None and x.dim()]
    if not others:
        return False
    if is_sum and (policy := policy_of(weight)) is not None and policy.kind is Kind.EMBEDDING:
        return True
    is_part = isinstance(weight, WeightTensor) and not weight._is_whole
    shape = inner_of(weight).shape
    return is_part or torch.broadcast_shapes(shape, others[0].shape) != shape


def _on_operands(
    func: Function, args: Arguments, kwargs: Keywords, call: LayerCall | None
) -> Returned:
    """Calls `func` with each weight replaced by what a product would read."""
    args, kwargs = _mapped(args, kwargs, lambda x: _operand(x, call))
    return func(*args, **kwargs)


def _on_floats(func: Function, args: Arguments, kwargs: Keywords) -> Returned:
    """Calls `func` on the values that the weights hold, as if they had no policies."""
    if not is_compiling() and func in _BACKWARD_PASSES:
        return _backward(func, args, kwargs)
    first = args[0] if args else None
    # While any mode is on, Dynamo would ask the subclass again for its attributes.
    off = torch._C.DisableTorchFunction if is_compiling() else torch._C.DisableTorchFunctionSubclass
    with off():
        args, kwargs = _mapped(args, kwargs, inner_of)
        result = func(*args, **kwargs)
    if not isinstance(first, WeightTensor):
        return result
    if products.writes(func):
        if first._origin is not None and first._origin.is_copy:
            # A copy that is written is no longer the weight.
            first._policy = None
        return first if result is args[0] else result
    if func is torch.Tensor.detach and type(result) is torch.Tensor and not is_compiling():
        # nn.Parameter takes a subclass only if detaching keeps the class.
        return marked(result.as_subclass(WeightTensor), None)
    return result


def _backward(func: Function, args: Arguments, kwargs: Keywords) -> Returned:
    """Runs a backward pass with policies still in force, since it may repeat a forward pass."""
    if kwargs.get("materialize_grads"):
        gradients = _backward(func, args, kwargs | {"materialize_grads": False})
        pairs = zip(args[1], gradients, strict=True)
        return tuple(torch.zeros_like(x) if found is None else found for x, found in pairs)
    asks_for_gradients = func is torch.autograd.grad
    inputs = tensors_among([args[1] if asks_for_gradients else kwargs.get("inputs")], {})
    edge_of = torch.autograd.graph.get_gradient_edge
    edges = [edge_of(x) if isinstance(x, WeightTensor) else x for x in inputs]
    args, kwargs = _mapped(args, kwargs, unwrapped)
    if asks_for_gradients:
        return func(args[0], edges, **kwargs)
    return func(*args, **kwargs | {"inputs": edges or None})


def _mapped(args: Arguments, kwargs: Keywords, change: Change) -> tuple[list[Any], Keywords]:
    """Applies `change` to each tensor among the arguments, also inside lists and tuples."""

    def changed(value: object) -> object:
        if type(value) is list or type(value) is tuple:
            return type(value)([changed(each) for each in value])
        return change(value) if isinstance(value, torch.Tensor) else value

    return [changed(each) for each in args], {k: changed(v) for k, v in kwargs.items()}


@whole_or_eager
def _torch_function(
    cls: type,
    func: Function,
    types: Sequence[type],
    args: Arguments = (),
    kwargs: Keywords | None = None,
) -> Returned:
    if not is_compiling() and CompileContext.try_get() is not None:
        if torch.compiler.is_exporting() and torch.__version__ < "2.10":
            # That export reads a parameter past its layer, and would leave it unrounded.
            raise RuntimeError("a converted model needs torch 2.10 for strict=True: omit `strict`")
        # Dynamo is describing a graph's input, and must not mix up a stand-in with what it holds.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
    if is_compiling() and products.detaches(func):
        # Dynamo does not show a mode the reading of an attribute.
        for mode in _get_current_function_mode_stack():
            if isinstance(mode, LayerCall):
                return _derived(torch.Tensor.detach, args, {}, args[0], is_copy=False)
    return _run(func, args, kwargs or {})


WeightTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment]
# A packed weight gives its values to any other function by itself.
for _kind in (
    products.PRODUCTS,
    [torch.einsum],
    products.VIEWS,
    products.CASTS,
    products.JOINS,
    products.INDEXINGS,
    products.REPEATS,
    products.TRANSFORMS,
    products.SUMS,
):
    INTERCEPTORS.update(dict.fromkeys(_kind, _run))
