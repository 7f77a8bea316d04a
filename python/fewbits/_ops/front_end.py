"""Runs any product, whether it comes from a function, a plan or a layer.

A call goes down through four levels, and skips each one that it does not need:

1. `multiply` finds the plan of a repeated call and launches it. A tracer that records whole calls
   gets the operator `fewbits::multiply`, or `multiply_fused` if the call has tuples. Its
   implementation is the next level.
2. `_settle` applies autocast and checks the arguments.
3. `_Differentiable` records the derivatives.
4. `_launch` runs the kernels. Fake tensors and modes get the operator
   `fewbits::_product`, which takes plain tensors and is opaque to compilers.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C import DisableTorchFunction, _is_any_autocast_enabled
from torch.autograd import forward_ad

from .._expressions import graph_of
from .._formats import from_text, to_text, traced_text
from .._native.gemm_call import signature
from .._quant import as_numbers, as_tensor
from .._runtime import (
    call_directly,
    constant_when_traced,
    define,
    define_composite,
    is_compiling,
    is_intercepted,
    library,
    needs_dispatcher,
    records_whole_calls,
    takes_autograd_functions,
    unseen_by_jit,
    whole_or_eager,
)
from .._tensor import (
    QuantizedTensor,
    flatten,
    followed,
    has_gradient,
    lost_gradient,
    refuse_under_transforms,
    unflatten,
)
from .._tensor.inputs import NUMBERS, traced_input
from .._tensor.quantize import quantize
from . import cache
from .arguments import checked, is_lazy, under_autocast
from .call import IN_SCALES, OUT_SCALES, Call, Raw, Results, buffers_of
from .derivatives import Derivatives, is_needed
from .flat_calls import unflattened
from .nested import on_rows
from .operands import describe, require_distinct_elements
from .product import Like, Product
from .replays import replaying
from .results import deliver, gives_view, outlines_of, result_dtype


def multiply(product: Product, call: Call, fields: Mapping[str, object] | None = None) -> Any:
    """Runs the product with these of its fields changed, and returns its `Results`."""
    if is_compiling():
        text = product.text
        if fields:
            pinned = [_pinned(name, value) for name, value in fields.items()]
            # The slice makes a plain constant. Dynamo cannot ask the result itself for its type.
            text = _configured_text(text, tuple(fields), *pinned)[:]
        return _record(product.function, text, _tuple_length(text, len(call.more_b)), call)
    if fields:
        product = product.configured(**fields)
    if not is_intercepted():
        if _is_any_autocast_enabled():
            product, call = under_autocast(product, call)
        with DisableTorchFunction():
            key = signature(product, call)
        if entry := cache.plans.get(key) or (key and cache.for_new_rows(product, call, key)):
            return entry.run(call)
    if records_whole_calls() or any(map(_wants_whole_calls, call.leaves().values())):
        text = product.text
        return _record(product.function, text, _tuple_length(text, len(call.more_b)), call)
    return _settle(product, call)


def _pinned(name: str, value: Any) -> object:
    """Makes a constant of a field. Dynamo makes an integer symbolic once it has seen two."""
    if isinstance(value, (tuple, list)):
        return tuple(_pinned(name, entry) for entry in value)
    if name.endswith("_scheme") and value is not None:
        return traced_text(value)
    return (
        operator.index(value) if isinstance(value, int) and not isinstance(value, bool) else value
    )


@constant_when_traced
def _configured_text(text: str, names: tuple[str, ...], *values: object) -> str:
    return from_text(text).configured(**dict(zip(names, values, strict=True))).text


@constant_when_traced
def _tuple_length(text: str, siblings: int) -> tuple[int]:
    """Counts the results of a product that returns a tuple. It is 0 for one that does not."""
    product = from_text(text)
    if product.epilogue:
        return (len(graph_of(product.epilogue).results) * product.returns_tuple,)
    return (1 + siblings if siblings else 0,)


def _wants_whole_calls(x: object) -> bool:
    """Says whether x is a proxy, or a tensor whose class changes what torch's functions do."""
    function = getattr(type(x), "__torch_function__", torch._C._disabled_torch_function_impl)
    return (
        function is not torch._C._disabled_torch_function_impl
        and type(x) not in (torch.Tensor, QuantizedTensor)
        and not (isinstance(x, torch.Tensor) and x.is_nested)
    )


def _record(function: str, text: str, lengths: tuple[int], call: Call) -> Results:
    def tensor(value: Any, name: str) -> Any:
        if name == "inputs" and isinstance(value, (torch.fx.Proxy, *NUMBERS)):
            return traced_input(value, call.a)
        if isinstance(value, QuantizedTensor) and not is_compiling():
            return followed(value)
        if value is None or isinstance(value, (torch.Tensor, torch.fx.Proxy)):
            return value
        return as_tensor(as_numbers(value, f"{function}: {name}", call.b.device), call.b.device)

    scales = [tensor(getattr(call, name), name) for name in (*IN_SCALES, *OUT_SCALES)]
    operands = [call.a, call.b, call.c, call.bias]
    if not is_compiling():
        operands = [followed(x) if isinstance(x, QuantizedTensor) else x for x in operands]
    is_stored = isinstance(call.alpha, (torch.Tensor, torch.fx.Proxy))
    numbers = call.shape, 1 if is_stored else call.alpha, call.beta
    shared = text, *operands, call.offsets, call.seed, *scales, *numbers
    if is_stored or call.inputs or call.more_b or lengths[0]:
        lists = [[tensor(x, name) for x in getattr(call, name)] for name in Call._fields[-3:]]
        results = _multiply_fused(*shared, call.alpha if is_stored else None, *lists)
        result = tuple([results[i] for i in range(lengths[0])]) if lengths[0] else results[0]
    else:
        result = _multiply(*shared)
    return result if call.out is None else _delivered(function, result, call)


def _delivered(function: str, result: Results, call: Call) -> Results:
    if not isinstance(result, tuple):
        return deliver(function, result, call)
    if len(result) > 1:
        raise ValueError(f"{function}: out takes one result, but there are {len(result)}")
    return (deliver(function, result[0], call),)


def _replay(text: str, *fields: Any) -> Results:
    call = Call(*fields)
    return _settle(from_text(text), call._replace(shape=call.shape and tuple(call.shape)))


def _replay_fused(text: str, *fields: Any) -> list[torch.Tensor]:
    *shared, alpha, beta, stored_alpha, inputs, more_b, more_biases = fields
    alpha = alpha if stored_alpha is None else stored_alpha
    lists = map(tuple, (inputs, more_b, more_biases))
    return list(_as_tuple(_replay(text, *shared, alpha, beta, None, *lists)))


_SHARED_ARGUMENTS = (
    "str product, Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? offsets, Tensor? seed, "
    + "".join(f"Tensor? {name}, " for name in (*IN_SCALES, *OUT_SCALES))
    + "SymInt[]? shape, Scalar alpha, Scalar beta"
)
_multiply = define_composite(f"multiply({_SHARED_ARGUMENTS}) -> Tensor", _replay)
_multiply_fused = define_composite(
    f"multiply_fused({_SHARED_ARGUMENTS}, Tensor? stored_alpha, Tensor[] inputs, Tensor[] more_b, "
    "Tensor?[] more_biases) -> Tensor[]",
    _replay_fused,
)


def _settle(product: Product, call: Call) -> Any:
    if isinstance(call.a, torch.Tensor) and call.a.is_nested:
        return on_rows(multiply, product, call)
    product, call = under_autocast(product, call)
    call = checked(product, call)
    learned = {name for name, x in call.tensors() if has_gradient(x)}
    if gives_view(product) or any(isinstance(x, Raw) for _, x in call.tensors()):
        # A view has no place in a graph. It gives no gradient, as an integer gives none.
        with torch.no_grad():
            if "out" in learned or is_lazy(call.out) or _needs_operator(call):
                raise TypeError(
                    f"{product.function}: a product with a tensor view cannot be traced, and its "
                    "tensors must be plain ones; out must need no gradient"
                )
            return _launch(product, call)
    if not (learned or is_lazy(call.out) or _needs_operator(call)):
        return _launch(product, call)
    if call.out is not None:
        if type(call.out) is torch.Tensor and not is_intercepted():
            require_distinct_elements(describe(call.out, "out"), f"{product.function}: out")
        return _delivered(product.function, _settle(product, call._replace(out=None)), call)
    if product.out_dtype is None:
        product = product.configured(out_dtype=result_dtype(product, call.a))
    if product.quantizes:
        refuse_under_transforms(product.function, *call.leaves().values())
    if learned & {*OUT_SCALES} and product.quantizes:
        return _with_learned_scales(product, call)
    # An autograd function also unwraps a quantized tensor that torch.func has wrapped.
    is_wrapped = any(torch._C._functorch.is_gradtrackingtensor(x) for _, x in call.tensors())
    if (learned or is_wrapped or forward_ad._current_level >= 0) and takes_autograd_functions():
        return _differentiable(product, call)
    return _through_operator(product, call)


def _with_learned_scales(product: Product, call: Call) -> Results:
    """Quantizes float32 results by the function that knows the derivatives of given scales."""
    wide = product.configured(out_scheme=None, out_dtype=torch.float32)
    floats = _settle(wide, call.changed(dict.fromkeys(OUT_SCALES)))
    given = {name.removeprefix("out_"): getattr(call, name) for name in OUT_SCALES}
    results = []
    for index, y in enumerate(_as_tuple(floats)):
        scheme = product.of_result(index).out_scheme
        y = quantize(y, scheme, **given) if isinstance(scheme, str) else y
        results.append(y.to(result_dtype(product, call.a)))
    return tuple(results) if isinstance(floats, tuple) else results[0]


def _as_tuple(results: Results) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _needs_operator(call: Call) -> bool:
    with DisableTorchFunction():
        return needs_dispatcher(*(buffers_of(x).codes for _, x in call.tensors()))


def _launch(product: Product, call: Call, is_checked: bool = True) -> Results:
    """Runs a call on real tensors, and plans it if it is the first of its kind."""
    with DisableTorchFunction():
        key = signature(product, call)
    if entry := cache.plans.get(key) or (key and cache.for_new_rows(product, call, key)):
        return entry.run(call)
    if not is_checked:
        return _launch(product, checked(product, call))
    return cache.add(product, call, key).run(call)


def _differentiable(product: Product, call: Call) -> Results:
    leaves = call.leaves()
    return _Differentiable.apply(product, " ".join(leaves), *leaves.values())


def _call_of(names: str, leaves: Sequence[Any]) -> Call:
    return Call.of_leaves(dict(zip(names.split(), leaves, strict=True)))


class _Differentiable(torch.autograd.Function):
    """This is the one autograd rule. It takes the product, and a call's names and leaves."""

    generate_vmap_rule = True

    @staticmethod
    def forward(product: Product, names: str, *leaves: Any) -> Results:
        call = _call_of(names, leaves)
        if not _needs_operator(call):
            return _launch(product, call)
        with torch._C._AutoDispatchBelowAutograd():
            return _through_operator(product, call)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
        product, call, results = inputs[0], _call_of(inputs[1], inputs[2:]), _as_tuple(output)
        tensors = dict(call.tensors())
        ctx.product, ctx.names = product, inputs[1].split()
        ctx.numbers, ctx.is_tuple = call.changed(dict.fromkeys(tensors)), isinstance(output, tuple)
        ctx.likes = {name: Like(x.shape, x.dtype) for name, x in tensors.items()}
        ctx.results = [Like(x.shape, x.dtype) for x in results]
        needed = {name for name in tensors if is_needed(product, _wanted(ctx), name)}
        if forward_ad._current_level >= 0:
            if any(isinstance(x, QuantizedTensor) for x in results):
                raise NotImplementedError(
                    f"{product.function}: a quantized result has no forward derivative; call "
                    "fewbits.fake_quantize on a plain result"
                )
            needed = set(tensors)
        with torch.enable_grad():
            flat = flatten((name, x) for name, x in tensors.items() if name in needed)
        ctx.flat = flat._replace(tensors=())
        # An absent tangent must stay absent, since a quantized tensor has no zeros.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*flat.tensors)
        ctx.save_for_forward(*flat.tensors)

    @staticmethod
    @whole_or_eager
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        has_any = any(each is not None for each in gradients)
        found = _derivatives(ctx).gradients(gradients, _wanted(ctx)) if has_any else {}
        return None, None, *map(found.get, ctx.names)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> Results:
        pairs = zip(ctx.names, tangents[2:], strict=True)
        found = _derivatives(ctx).tangents({name: x for name, x in pairs if x is not None})
        return tuple(found) if ctx.is_tuple else found[0]


def _wanted(ctx: Any) -> list[str]:
    pairs = zip(ctx.names, ctx.needs_input_grad[2:], strict=True)
    return [name for name, is_wanted in pairs if is_wanted]


def _derivatives(ctx: Any) -> Derivatives:
    saved = unflatten(ctx.flat._replace(tensors=ctx.saved_tensors))
    return Derivatives(multiply, ctx.product, ctx.numbers.changed(saved), ctx.likes, ctx.results)


def _through_operator(product: Product, call: Call) -> Results:
    numbers = {
        name: traced_input(x, call.a)
        if isinstance(x, float) and "inputs." in name
        else as_tensor(x, call.a.device)
        for name, x in call.leaves().items()
        if name in (*IN_SCALES, *OUT_SCALES) or name.startswith("inputs.")
    }
    outlines = unseen_by_jit(lambda: outlines_of(product, call))
    with torch.no_grad():
        flat = flatten(call.changed(numbers).tensors())
    shape = call.shape and [
        int(size) if isinstance(size, torch.Tensor) else size for size in call.shape
    ]
    buffers = iter(
        _product(
            product.text,
            to_text(flat.forms),
            flat.tensors,
            flat.sizes or None,
            shape,
            1 if isinstance(call.alpha, torch.Tensor) else call.alpha,
            call.beta,
        )
    )
    results = tuple(each.from_buffers(buffers) for each in outlines)
    return results if results[1:] or product.returns_tuple else results[0]


def on_buffers(product: Product, call: Call) -> Callable[[list[torch.Tensor]], torch.Tensor]:
    """Returns a function of the buffers of a call like this one, which gives one plain result.

    It costs the host as little as the product does in a compiled graph, and has no derivative.
    """
    flat = flatten(call.tensors())
    text, forms, sizes = product.text, to_text(flat.forms), flat.sizes or None
    return lambda tensors: _product(text, forms, tensors, sizes, None, 1, 1)[0]


def _outputs(results: Results) -> list[torch.Tensor]:
    if type(results) is torch.Tensor:
        return [results]
    return [each for x in _as_tuple(results) for each in buffers_of(x).present()]


def _real(*arguments: Any) -> list[torch.Tensor]:
    product, call = unflattened(*arguments)
    if not torch.is_grad_enabled():
        return _outputs(_launch(product, call, is_checked=False))
    with torch.no_grad():
        return _outputs(_launch(product, call, is_checked=False))


def _fake(*arguments: Any) -> list[torch.Tensor]:
    product, call = unflattened(*arguments)
    return _outputs(tuple(x.allocator()() for x in outlines_of(product, checked(product, call))))


def _with_autograd(*arguments: Any) -> list[torch.Tensor]:
    """Gives derivatives to a graph that was traced without them, and holds the operator itself."""
    is_learning = torch.is_grad_enabled() and any(x.requires_grad for x in arguments[2])
    if is_learning or forward_ad._current_level >= 0:
        product, call = unflattened(*arguments)
        if is_learning and product.quantizes:
            raise lost_gradient(product.function, "a graph that was traced to plain tensors")
        return _outputs(_differentiable(product, call))
    with torch._C._AutoDispatchBelowAutograd():
        return _product(*arguments)


def _batched(
    info: Any,
    in_dims: Sequence[Any],
    text: str,
    forms: str,
    tensors: Sequence[torch.Tensor],
    *rest: Any,
) -> tuple[list[torch.Tensor], list[int]]:
    """Runs one product for each entry of the batch that vmap adds."""
    pairs = list(zip(tensors, in_dims[2], strict=True))
    results = [
        _product(
            text, forms, [x if axis is None else x.select(axis, index) for x, axis in pairs], *rest
        )
        for index in range(info.batch_size)
    ]
    stacked = [torch.stack(each) for each in zip(*results, strict=True)]
    return stacked, [0] * len(stacked)


_product = define(
    "_product(str product, str forms, Tensor[] tensors, SymInt[]? sizes, SymInt[]? shape, "
    "Scalar alpha, Scalar beta) -> Tensor[]",
    _real,
    _fake,
)
library.impl("_product", _with_autograd, "Autograd")
call_directly(_product, replaying(_real))
torch.library.register_vmap(_product, _batched, lib=library)
