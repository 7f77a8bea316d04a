"""Runs `quantize` and `fake_quantize` on the result of a prologue, or on a quantized x.

A plain call goes straight to the kernels. A tracer that records whole calls gets one operator, with
the function as text. Its implementation, like any call that needs a derivative, is `_settle`.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Proxy

from .._expressions import Function, check_types, graph_of, lowered, text_of
from .._formats import SchemeLike, scheme as parse, traced_text
from .._native.quant import LONGEST_REDUCED_ROW, MOST_PROLOGUE_ARGUMENTS, MOST_PROLOGUE_RESULTS
from .._quant import (
    Buffers,
    Given,
    Options,
    Packing,
    Recipe,
    as_numbers,
    eager,
    may_have_tangents,
    operators,
    planned_call,
    result_dtype,
    traced_options,
    with_storage,
)
from .._quant.prologue_operator import after_prologue
from .._quant.prologues import UNROUNDED, Prologue, outline_of_values, prologue_of, replayed
from .._runtime import (
    FLOAT_DTYPES,
    DTypeLike,
    broadcasts,
    check_not_fake,
    check_out,
    constant_when_traced,
    define_composite,
    flag,
    float_dtype,
    is_compiling,
    needs_dispatcher,
    record_call,
    records_whole_calls,
)
from . import recoding
from .arguments import OPTIONS_SCHEMA, check_packed_out, checked_call, plain, refuse_gradients
from .gradients import has_gradient, refuse_under_transforms, straight_through
from .inputs import NUMBERS, traced_input
from .reordering import in_order
from .sharded import is_dtensor
from .tensor import QuantizedTensor, followed

Tensor = torch.Tensor
Inputs = Sequence[Tensor | float]
_READ_DTYPES = frozenset([*FLOAT_DTYPES, torch.bool])


class Request(NamedTuple):
    """Holds all of a call but x and its prologue. Only `fake_quantize` has the last two fields."""

    function: str
    scheme: SchemeLike
    options: Options
    out: Tensor | None
    out_dtype: DTypeLike | None = None
    clip_grad: bool = False


def run(request: Request, x: Tensor, prologue: Function | None, inputs: Inputs) -> Any:
    """Returns one result, or a tuple of them if the prologue does."""
    function = request.function
    if not isinstance(inputs, (tuple, list)):
        raise TypeError(f"{function}: inputs is a {type(inputs).__name__}; it must be a tuple")
    if prologue is None and inputs:
        raise ValueError(f"{function}: inputs were given, but no prologue to take them")
    is_plain = type(x) is Tensor and not x.is_nested
    length = None if isinstance(x, Proxy) else _row_length(x if is_plain else _as_x(x, function))
    text = recoding.UNCHANGED
    if prologue is not None:
        text = text_of(prologue, 1 + len(inputs), f"{function}: prologue", length)
    if isinstance(x, Proxy):
        fields = request._replace(scheme=str(parse(request.scheme)))
        results = record_call(results_of_text, x, text, tuple(inputs), *fields)
    else:
        results = _results(request, x, text, inputs)
    count, returns_tuple = _results_of(text)
    return tuple([results[i] for i in range(count)]) if returns_tuple else results[0]


def results_of_text(x: Tensor, text: str, inputs: Inputs, *fields: Any) -> list[Tensor]:
    """Stands in an fx graph for a call, whose `Request` has these fields."""
    return _results(Request(*fields), x, text, inputs)


def _results(request: Request, x: Tensor, text: str, inputs: Inputs) -> list[Tensor]:
    function, scheme, options, out, dtype, clip_grad = request
    written = None
    if function == "fake_quantize":
        if (written := out) is not None:
            dtype = check_out(function, out, x, dtype)
        dtype = x.dtype if dtype is None else float_dtype(dtype, "fake_quantize: out_dtype")
        clip_grad = clip_grad is not False and flag(clip_grad, "fake_quantize: clip_grad")
        request = Request(function, scheme, options, out, dtype, clip_grad)
    elif type(x) is QuantizedTensor and out is None:
        q = recoding.requantized_directly(text, (x, *inputs), scheme, options)
        if q is not None:
            return [q]
    given = options["scale"], options["zero_point"], options["global_scale"], options["seed"]
    if needs_dispatcher(x, *inputs, *given, written):
        return _dispatched(request, _as_x(x, function), text, inputs)
    return _launch(request, x, text, inputs)


@constant_when_traced
def _results_of(text: str) -> tuple[int, bool]:
    graph = graph_of(text)
    return len(graph.results), graph.returns_tuple


def _as_x(x: Tensor, function: str) -> Tensor:
    if not isinstance(x, QuantizedTensor):
        return plain(x, function)
    return x if is_compiling() else followed(x)


def _row_length(x: Tensor) -> int:
    # Asking a subclass for its shape takes a Python call.
    shape = x._packing.shape if type(x) is QuantizedTensor and not is_compiling() else x.shape
    return shape[-1] if shape else 1


class _Planned(NamedTuple):
    """Holds what follows from a prologue and from the outlines of its tensors."""

    prologue: Prologue
    values: Tensor  # This has the outline of the values that are quantized.
    reads_inputs: bool  # If not, some must be converted first.


_planned: dict[tuple[object, ...], _Planned] = {}
_MOST_PLANS = 4096


def _plan(function: str, x: Tensor, text: str, inputs: Inputs) -> _Planned:
    """Only the first call with such tensors checks them."""
    outlines = [
        (each.dtype, each.shape, each.device, each.layout)
        if isinstance(each, Tensor) and not each.is_nested
        else type(each)
        for each in (x, *inputs)
    ]
    key = text, *outlines
    if (found := _planned.get(key)) is None:
        _check_rows(function, text, plain(x, function).shape)
        checked = _checked_inputs(function, x, inputs)
        check_types(text, inputs, f"{function}: prologue")
        are_same = all(map(operator.is_, checked, inputs))
        if len(_planned) >= _MOST_PLANS:
            _planned.clear()
        found = _planned[key] = _Planned(prologue_of(text), outline_of_values(x.shape), are_same)
    return found


def _launch(request: Request, x: Tensor, text: str, inputs: Inputs) -> list[Tensor]:
    function, scheme, options, out, dtype, _ = request
    prologue, values, reads_inputs = _plan(function, x, text, inputs)
    arguments = (x, *(inputs if reads_inputs else _checked_inputs(function, x, inputs)))
    plan, given = planned_call(function, x, scheme, **options, out_dtype=dtype, values=values)
    if function == "fake_quantize":
        y, _, others = prologue.fake_quantize(plan, arguments, given, False, out)
        return [y, *others]
    if out is not None:
        out = check_packed_out(x, plan.recipe, given, out)
        is_whole = out._packing == plan.packing and out._contents.shared is None
        if is_whole and not needs_dispatcher(out._codes):
            others = prologue.quantize(plan, arguments, given, out._buffers, is_fresh=False)
            # Autograd must notice the write, in case it saved the old values.
            torch.autograd.graph.increment_version(out)
            return [out, *others]
    buffers = plan.allocator(x.device)()
    others = prologue.quantize(plan, arguments, given, buffers)
    q = QuantizedTensor(plan.packing, buffers, x.dtype)
    return [q if out is None else out.copy_(q), *others]


def _check_rows(function: str, text: str, shape: Sequence[int]) -> None:
    program, length = lowered(text), shape[-1] if shape else 1
    counts = program.argument_count, len(program.results)
    if counts[0] > MOST_PROLOGUE_ARGUMENTS or counts[1] > MOST_PROLOGUE_RESULTS:
        raise ValueError(
            f"{function}: prologue takes {counts[0]} tensors and returns {counts[1]}, but the "
            f"limits are {MOST_PROLOGUE_ARGUMENTS} and {MOST_PROLOGUE_RESULTS}"
        )
    for named in program.row_lengths:
        if named != length:
            raise ValueError(
                f"{function}: prologue normalizes rows of {named}, but x has the shape "
                f"{tuple(shape)}"
            )
    if program.reads_rows and length > LONGEST_REDUCED_ROW:
        raise ValueError(
            f"{function}: prologue works along the last axis of x, which has {length} elements, "
            f"but the limit is {LONGEST_REDUCED_ROW}"
        )


def _checked_inputs(function: str, x: Tensor, inputs: Inputs) -> list[Tensor | float]:
    return [_checked_input(function, each, x, index) for index, each in enumerate(inputs)]


def _checked_input(function: str, value: object, x: Tensor, index: int) -> Tensor | float:
    """Returns a float, or a tensor of floats or truth values that broadcasts to x."""
    name = f"{function}: inputs[{index}]"
    found = _as_input(name, value, x)
    if not isinstance(found, Tensor):
        return found
    check_not_fake(function, x, **{f"inputs[{index}]": found})
    if not broadcasts(found.shape, x.shape):
        raise ValueError(
            f"{name} has the shape {tuple(found.shape)}, which does not broadcast to x's "
            f"{tuple(x.shape)}"
        )
    if isinstance(found, QuantizedTensor):
        return found.dequantize(torch.float32)
    return found if found.dtype in _READ_DTYPES else with_storage(found, name).float()


def _as_input(name: str, value: Any, x: Tensor) -> Tensor | float:
    if value is None or isinstance(value, (list, tuple)):
        raise TypeError(f"{name} must be a real number or tensor, not {type(value).__name__}")
    found = as_numbers(value, name, x.device, keeps_graph=True)
    assert found is not None
    return found if isinstance(found, Tensor) else float(found)


def _for_tracer(name: str, value: object, x: Tensor) -> Tensor:
    return traced_input(value if isinstance(value, NUMBERS) else _as_input(name, value, x), x)


def _dispatched(request: Request, x: Tensor, text: str, inputs: Inputs) -> list[Tensor]:
    function, scheme, options, out, dtype, clip_grad = request
    if any(is_dtensor(each) for each in (x, *inputs)):
        raise TypeError(f"{function}: a prologue takes no DTensor; call it on .to_local()")
    if out is not None:
        refuse_gradients(function, {"x": x, **options})
        refuse_gradients(function, {f"inputs[{i}]": each for i, each in enumerate(inputs)})
    if records_whole_calls():
        tensors = [_for_tracer(f"{function}: inputs[{i}]", v, x) for i, v in enumerate(inputs)]
        options = traced_options(function, options, x.device)
        results = _recorded(
            text, tensors, x, traced_text(scheme), **options, out_dtype=dtype, clip_grad=clip_grad
        )
    else:
        results = _settle(request, x, text, inputs)
    if out is None:
        return results
    out = out if function == "quantize" else with_storage(out, f"{function}: out")
    out.copy_(results[0])
    return [out, *results[1:]]


def _settle(request: Request, x: Tensor, text: str, inputs: Inputs) -> list[Tensor]:
    """Checks a call, and runs it by operators that know their derivatives. It only checks out."""
    if isinstance(x, QuantizedTensor):
        return _settle_packed(request, x, text, inputs)
    function, scheme, options, out, dtype, clip_grad = request
    _check_rows(function, text, x.shape)
    checked = _checked_inputs(function, x, inputs)
    check_types(text, inputs, f"{function}: prologue")
    recipe, given = checked_call(function, x, scheme, **options, keeps_graph=True)
    scales = given.scale, given.zero_point, given.global_scale
    if function == "quantize":
        refuse_under_transforms(function, x, *checked, *scales)
        if out is not None:
            check_packed_out(x, recipe, given, out)
    result = result_dtype(recipe, torch.float32, dtype) if function == "fake_quantize" else None
    is_portable = not (x.is_meta or eager.has_kernels(x))
    may_vary = may_have_tangents()
    is_learned = any(isinstance(s, Tensor) and (has_gradient(s) or may_vary) for s in scales)
    if not (is_portable or is_learned or (clip_grad and recipe.scheme.rotation)):
        results, packed = after_prologue(text, x, checked, recipe, given, result, clip_grad)
        if packed is None:
            return results
        return [_packed(results[0], *packed, x.dtype), *results[1:]]
    # The ordinary operators know the derivatives of given scales, and run on any device.
    values, *others = _unrounded(x, text, checked)
    return [_converted(values, recipe, given, result, clip_grad, x.dtype), *others]


def _settle_packed(request: Request, q: QuantizedTensor, text: str, inputs: Inputs) -> list[Tensor]:
    """Does the same for a quantized x, whose order in memory the first result keeps."""
    function, scheme, options, out, dtype, clip_grad = request
    nominal, order = q.dtype, q._packing.order
    stand_in = q._codes.new_empty(0, dtype=torch.float32)
    recipe, given = checked_call(function, stand_in, scheme, **options, keeps_graph=True)
    sources = [each for each in (q, *inputs, *given) if isinstance(each, Tensor)]
    if function == "quantize":
        refuse_under_transforms(function, *sources)
        if out is not None:
            check_packed_out(q, recipe, given, out)
        if not any(map(has_gradient, sources)):
            check_types(text, inputs, f"{function}: prologue")
            if packed := recoding.requantized(text, q, inputs, recipe, given):
                return [followed(QuantizedTensor(*packed, nominal))]
    values, others = q.dequantize(torch.float32), []
    if text != recoding.UNCHANGED:
        values, *others = _evaluated(function, values, text, inputs)
    result = result_dtype(recipe, torch.float32, dtype) if function == "fake_quantize" else None
    first = _converted(in_order(values, order), recipe, given, result, clip_grad, nominal)
    return [first, *(y.to(nominal) for y in others)]


def _evaluated(function: str, x: Tensor, text: str, inputs: Inputs) -> list[Tensor]:
    """Checks the inputs, and returns a prologue's results unrounded."""
    _check_rows(function, text, x.shape)
    checked = _checked_inputs(function, x, inputs)
    check_types(text, inputs, f"{function}: prologue")
    return _unrounded(x, text, checked)


def _unrounded(x: Tensor, text: str, inputs: Inputs) -> list[Tensor]:
    """The first result is float32, and the others have x's dtype."""
    if x.is_meta or eager.has_kernels(x):
        return after_prologue(text, x, inputs, UNROUNDED, Given(), torch.float32, False)[0]
    values, *others = [y.contiguous() for y in replayed(text, (x, *inputs))]
    return [values, *(y.to(x.dtype, copy=True) for y in others)]


def _converted(
    values: Tensor,
    recipe: Recipe,
    given: Given,
    dtype: torch.dtype | None,
    clip_grad: bool,
    nominal: torch.dtype,
) -> Tensor:
    if dtype is not None:
        return operators.fake_quantize(values, recipe, given, dtype, clip_grad=clip_grad)[0]
    source = values
    if any(isinstance(each, Tensor) and has_gradient(each) for each in given):
        source = operators.fake_quantize(values, recipe, given, torch.float32)[0]
    with torch.no_grad():
        packing, buffers = operators.quantize(values, recipe, given)
    return _packed(source, packing, buffers, nominal)


def _packed(source: Tensor, packing: Packing, buffers: Buffers, dtype: torch.dtype) -> Tensor:
    return straight_through(source, lambda: followed(QuantizedTensor(packing, buffers, dtype)))


def _replay(text: str, inputs: Inputs, x: Tensor, scheme: str, *rest: Any) -> list[Tensor]:
    # The dispatcher leaves out trailing arguments that have their default values.
    named: Any = _DEFAULTS | dict(zip(_DEFAULTS, rest, strict=False))
    dtype, clip_grad = named.pop("out_dtype"), named.pop("clip_grad")
    function = "quantize" if dtype is None else "fake_quantize"
    return _settle(Request(function, scheme, named, None, dtype, clip_grad), x, text, inputs)


# With no out_dtype, its first result is packed.
_recorded = define_composite(
    f"quantize_after(str prologue, Tensor[] inputs, {OPTIONS_SCHEMA}, ScalarType? out_dtype=None, "
    "bool clip_grad=False) -> Tensor[]",
    _replay,
)
_DEFAULTS = {each.name: each.default_value for each in _recorded._schema.arguments[4:]}
