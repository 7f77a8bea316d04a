"""Runs any product, whether it comes from a function, a plan or a layer.

A call goes down through four levels, and skips each one that it does not need:

1. `multiply` finds the plan of a repeated call and launches it. A tracer that records whole calls
   gets the operator `fewbits::multiply`, whose implementation is the next level.
2. `_settle` applies autocast and checks the arguments.
3. `_Differentiable` records the derivatives.
4. `_launch` runs the kernels. Fake tensors and modes get the operator
   `fewbits::_product`, which takes plain tensors and is opaque to compilers.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import DisableTorchFunction, _is_any_autocast_enabled
from torch.autograd import forward_ad

from .._formats import from_text, to_text, traced_text
from .._native.gemm_call import signature
from .._quant import as_numbers, as_tensor
from .._runtime import (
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
)
from .._tensor import (
    Flat,
    QuantizedTensor,
    flatten,
    followed,
    has_gradient,
    lost_gradient,
    refuse_under_transforms,
    unflatten,
)
from .._tensor.quantize import quantize
from .arguments import checked, is_lazy, under_autocast
from .call import IN_SCALES, OUT_SCALES, Call, Raw, buffers_of
from .derivatives import Derivatives, needed_for
from .nested import on_rows
from .operands import describe, require_distinct_elements
from .planning import Planned, Prepared
from .product import Like, Product
from .results import deliver, gives_view, outline_of, result_dtype

_MOST_PLANS = 4096


class _Entry(NamedTuple):
    run: Prepared
    # The key holds the ids of the product and of the operands' packings, so they must stay alive.
    kept: tuple[object, ...]


plans: dict[bytes | None, _Entry] = {}


def multiply(
    product: Product, call: Call, fields: Mapping[str, object] | None = None
) -> torch.Tensor:
    """Runs the product with these of its fields changed."""
    if is_compiling():
        text = product.text
        if fields:
            pinned = [_pinned(name, value) for name, value in fields.items()]
            # The slice makes a plain constant. Dynamo cannot ask the result itself for its type.
            text = _configured_text(text, tuple(fields), *pinned)[:]
        return _record(product.function, text, call)
    if fields:
        product = product.configured(**fields)
    if not is_intercepted():
        if _is_any_autocast_enabled():
            product, call = under_autocast(product, call)
        with DisableTorchFunction():
            entry = plans.get(signature(product, call))
        if entry is not None:
            return entry.run(call)
    if records_whole_calls() or any(map(_wants_whole_calls, call)):
        return _record(product.function, product.text, call)
    return _settle(product, call)


def _pinned(name: str, value: Any) -> object:
    """Makes a constant of a field. Dynamo makes an integer symbolic once it has seen two."""
    if name.endswith("_scheme") and value is not None:
        return traced_text(value)
    if isinstance(value, (tuple, list)):
        return tuple(_pinned(name, entry) for entry in value)
    return (
        operator.index(value) if isinstance(value, int) and not isinstance(value, bool) else value
    )


@constant_when_traced
def _configured_text(text: str, names: tuple[str, ...], *values: object) -> str:
    return from_text(text).configured(**dict(zip(names, values, strict=True))).text


def _wants_whole_calls(x: object) -> bool:
    """Says whether x is a proxy, or a tensor whose class changes what torch's functions do."""
    function = getattr(type(x), "__torch_function__", torch._C._disabled_torch_function_impl)
    return (
        function is not torch._C._disabled_torch_function_impl
        and type(x) not in (torch.Tensor, QuantizedTensor)
        and not (isinstance(x, torch.Tensor) and x.is_nested)
    )


def _record(function: str, text: str, call: Call) -> torch.Tensor:
    scales = []
    for name in (*IN_SCALES, *OUT_SCALES):
        value = getattr(call, name)
        if value is not None and not isinstance(value, (torch.Tensor, torch.fx.Proxy)):
            value = as_tensor(
                as_numbers(value, f"{function}: {name}", call.b.device), call.b.device
            )
        scales.append(value)
    operands = [call.a, call.b, call.c, call.bias]
    if not is_compiling():
        operands = [followed(x) if isinstance(x, QuantizedTensor) else x for x in operands]
    result = _multiply(
        text, *operands, call.offsets, call.seed, *scales, call.shape, call.alpha, call.beta
    )
    return result if call.out is None else deliver(function, result, call)


def _replay(text: str, *fields: Any) -> torch.Tensor:
    call = Call(*fields)
    return _settle(from_text(text), call._replace(shape=call.shape and tuple(call.shape)))


_multiply = define_composite(
    "multiply(str product, Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, "
    "Tensor? offsets=None, Tensor? seed=None, "
    + "".join(f"Tensor? {name}=None, " for name in (*IN_SCALES, *OUT_SCALES))
    + "SymInt[]? shape=None, Scalar alpha=1, Scalar beta=1) -> Tensor",
    _replay,
)


def _settle(product: Product, call: Call) -> torch.Tensor:
    if isinstance(call.a, torch.Tensor) and call.a.is_nested:
        return on_rows(multiply, product, call)
    product, call = under_autocast(product, call)
    call = checked(product, call)
    learned = {name for name, x in call.tensors() if has_gradient(x)}
    if gives_view(product) or any(isinstance(x, Raw) for x in call):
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
        return deliver(product.function, _settle(product, call._replace(out=None)), call)
    if product.out_dtype is None:
        product = product.configured(out_dtype=result_dtype(product, call.a))
    if product.out_scheme:
        refuse_under_transforms(product.function, *call)
    if learned & {*OUT_SCALES} and product.out_scheme:
        wide = product.configured(out_scheme=None, out_dtype=torch.float32)
        floats = _settle(wide, call.changed(dict.fromkeys(OUT_SCALES)))
        result = quantize(
            floats,
            product.out_scheme,
            scale=call.out_scale,
            zero_point=call.out_zero_point,
            global_scale=call.out_global_scale,
        )
        return result.to(result_dtype(product, call.a))
    if (learned or forward_ad._current_level >= 0) and takes_autograd_functions():
        return _Differentiable.apply(product, *call)
    return _through_operator(product, call)


def _needs_operator(call: Call) -> bool:
    with DisableTorchFunction():
        return needs_dispatcher(*(buffers_of(x).codes for _, x in call.tensors()))


def _launch(product: Product, call: Call, is_checked: bool = True) -> torch.Tensor:
    """Runs a call on real tensors, and plans it if it is the first of its kind."""
    with DisableTorchFunction():
        key = signature(product, call)
    if (entry := plans.get(key)) is not None:
        return entry.run(call)
    if not is_checked:
        return _launch(product, checked(product, call))
    packings = (x._contents.packing for x in call if isinstance(x, QuantizedTensor | Raw))
    entry = _Entry(Planned(product, call, call.a.device).prepared(), (product, *packings))
    # A full cache forgets its oldest eighth.
    for oldest in list(plans)[: _MOST_PLANS // 8] if len(plans) >= _MOST_PLANS else ():
        plans.pop(oldest, None)
    if key is not None:
        plans[key] = entry
    return entry.run(call)


class _Differentiable(torch.autograd.Function):
    """This is the one autograd rule. It takes the product, and then the fields of a call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(product: Product, *fields: Any) -> torch.Tensor:
        call = Call(*fields)
        if not _needs_operator(call):
            return _launch(product, call)
        with torch._C._AutoDispatchBelowAutograd():
            return _through_operator(product, call)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        product, call = inputs[0], Call(*inputs[1:])
        tensors = dict(call.tensors())
        ctx.product, ctx.numbers = product, call.changed(dict.fromkeys(tensors))
        ctx.likes = {name: Like(x.shape, x.dtype) for name, x in (tensors | {"d": output}).items()}
        needed = needed_for(product, _wanted(ctx))
        if forward_ad._current_level >= 0:
            if isinstance(output, QuantizedTensor):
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
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found = {} if gradient is None else _derivatives(ctx).gradients(gradient, _wanted(ctx))
        return None, *map(found.get, Call._fields)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> torch.Tensor:
        return _derivatives(ctx).tangent(
            {name: x for name, x in zip(Call._fields, tangents, strict=True) if x is not None}
        )


def _wanted(ctx: Any) -> list[str]:
    return [
        name
        for name, is_wanted in zip(Call._fields, ctx.needs_input_grad[1:], strict=True)
        if is_wanted
    ]


def _derivatives(ctx: Any) -> Derivatives:
    saved = unflatten(ctx.flat._replace(tensors=ctx.saved_tensors))
    return Derivatives(multiply, ctx.product, ctx.numbers.changed(saved), ctx.likes)


def _through_operator(product: Product, call: Call) -> torch.Tensor:
    scales = {
        name: as_tensor(getattr(call, name), call.a.device) for name in (*IN_SCALES, *OUT_SCALES)
    }
    outline = unseen_by_jit(lambda: outline_of(product, call))
    with torch.no_grad():
        flat = flatten(call.changed(scales).tensors())
    shape = call.shape and [
        int(size) if isinstance(size, torch.Tensor) else size for size in call.shape
    ]
    buffers = _product(
        product.text,
        to_text(flat.forms),
        flat.tensors,
        flat.sizes or None,
        shape,
        call.alpha,
        call.beta,
    )
    if outline.quantization is None:
        return buffers[0]
    packing = outline.quantization.packing
    return QuantizedTensor(packing, packing.buffers_from(buffers), outline.dtype)


def _unflattened(
    text: str,
    forms: str,
    tensors: Sequence[torch.Tensor],
    sizes: Sequence[int] | None,
    shape: Sequence[int] | None,
    alpha: complex,
    beta: complex,
) -> tuple[Product, Call]:
    named = unflatten(Flat(from_text(forms), tensors, sizes or ()))
    return from_text(text), Call(
        **named, shape=tuple(shape) if shape else None, alpha=alpha, beta=beta
    )


def _outputs(result: torch.Tensor) -> list[torch.Tensor]:
    return buffers_of(result).present()


def _real(*arguments: Any) -> list[torch.Tensor]:
    with torch.no_grad():
        return _outputs(_launch(*_unflattened(*arguments), is_checked=False))


def _fake(*arguments: Any) -> list[torch.Tensor]:
    product, call = _unflattened(*arguments)
    return _outputs(outline_of(product, checked(product, call)).allocator()())


def _with_autograd(*arguments: Any) -> list[torch.Tensor]:
    """Gives derivatives to a graph that was traced without them, and holds the operator itself."""
    is_learning = torch.is_grad_enabled() and any(x.requires_grad for x in arguments[2])
    if is_learning or forward_ad._current_level >= 0:
        product, call = _unflattened(*arguments)
        if is_learning and product.out_scheme:
            raise lost_gradient(product.function, "a graph that was traced to plain tensors")
        return _outputs(_Differentiable.apply(product, *call))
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
torch.library.register_vmap(_product, _batched, lib=library)
