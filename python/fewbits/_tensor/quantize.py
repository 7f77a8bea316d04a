"""The public functions quantize, fake_quantize and min_max.

Under torch.compile each becomes one operator, with the scheme as text. That operator then makes
the same call as eager code does.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch.fx import Proxy

from .._expressions import Function
from .._formats import SchemeLike, scheme as parse, traced_text
from .._quant import (
    RANDOM_BITS,
    Given,
    NumbersLike,
    Options,
    Recipe,
    eager,
    operators,
    planned_call,
    result_dtype,
    traced_options,
    with_storage,
)
from .._runtime import (
    DTypeLike,
    check_out,
    define_composite,
    flag,
    float_dtype,
    is_compiling,
    needs_dispatcher,
    record_call,
)
from . import prologues, sharded
from .arguments import OPTIONS_SCHEMA, check_packed_out, checked_call, plain, refuse_gradients
from .gradients import has_gradient, refuse_under_transforms, straight_through
from .tensor import QuantizedTensor, followed

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Result = TypeVar("_Result", bound=torch.Tensor)


@overload
def quantize(
    x: torch.Tensor,
    scheme: SchemeLike,
    *,
    out: QuantizedTensor | None = None,
    prologue: None = None,
    **options: "Unpack[Options]",
) -> QuantizedTensor: ...
@overload
def quantize(
    x: torch.Tensor,
    scheme: SchemeLike,
    *,
    out: QuantizedTensor | None = None,
    prologue: Function,
    inputs: prologues.Inputs = (),
    **options: "Unpack[Options]",
) -> Any: ...
def quantize(
    x: torch.Tensor,
    scheme: SchemeLike,
    *,
    scale: NumbersLike = None,
    zero_point: NumbersLike = None,
    global_scale: NumbersLike = None,
    rounding: str | None = None,
    overflow: str | None = None,
    seed: int | torch.Tensor | None = None,
    offset: int = 0,
    random_bits: int = RANDOM_BITS,
    out: QuantizedTensor | None = None,
    prologue: Function | None = None,
    inputs: prologues.Inputs = (),
) -> Any:
    """Quantizes a tensor to packed codes and their scales.

    Args:
        x: A float32, float16, bfloat16 or float64 tensor of any shape and strides. It may also be
            a QuantizedTensor, whose float32 values are then quantized again.
        scheme: A string such as "nvfp4" or "int4:128:zp", a format, a Scheme or a dtype.
        scale: One scale, or one for each block in row-major order. By default the scales are
            derived from the data.
        zero_point: One zero point, or one for each block. By default they are derived too.
        global_scale: The float32 scale above those of the blocks. By default it is derived too.
        rounding: One of nearest_even, nearest_away, nearest_up, toward_zero, up, down, odd and
            stochastic. By default ties go away from zero in HiF8, and to even in other formats.
        overflow: By default a finite value that is too large becomes the largest finite one, and
            infinity stays where the format has it. "saturate" makes infinity finite too. "special"
            sends all that is too large to infinity, or to NaN where the format has only that.
            "wrap" keeps the low bits of an integer or of fixed point. Under derived scales, values
            always saturate.
        seed: The seed of stochastic rounding. It is an integer, a tensor that is read on the
            device, or None to draw one from torch's generator.
        offset: The row-major index of x's first element in a larger tensor, whose random bits x
            then gets.
        random_bits: How many random bits stochastic rounding has for each element, from 1 to 32.
        out: A QuantizedTensor of the same scheme and shape to overwrite.
        prologue: A torch function or an `Expression` of x and then `inputs`, such as a norm. Its
            float32 values are quantized in x's place, and it may reduce along the last axis. If it
            returns a tuple, so does this call: the first is quantized, and the others are plain.
        inputs: Numbers and tensors for the prologue, which broadcast to x.

    >>> q = fb.quantize(torch.tensor([[1.0, -3.5, 7.0, 0.2]]), "int4:row")
    >>> q.codes(), q.scale
    (tensor([[ 1, -4,  7,  0]], dtype=torch.int8), tensor([[1.]]))
    >>> gate, up = torch.randn(2, 4, 64)
    >>> fb.quantize(gate, "mxfp8", prologue=lambda g, u: g * g.sigmoid() * u, inputs=(up,)).shape
    torch.Size([4, 64])
    """
    has_prologue = prologue is not None or not isinstance(inputs, (tuple, list)) or inputs
    if (
        has_prologue
        or not isinstance(x, torch.Tensor)
        or needs_dispatcher(x, scale, zero_point, global_scale, seed)
    ):
        options: Options = {
            "scale": scale,
            "zero_point": zero_point,
            "global_scale": global_scale,
            "rounding": rounding,
            "overflow": overflow,
            "seed": seed,
            "offset": offset,
            "random_bits": random_bits,
        }
        if has_prologue or isinstance(x, QuantizedTensor):
            return prologues.run(
                prologues.Request("quantize", scheme, options, out), x, prologue, inputs
            )
        return _quantize_dispatched(x, scheme, options, out)
    plan, given = planned_call(
        "quantize",
        x,
        scheme,
        scale,
        zero_point,
        global_scale,
        rounding,
        overflow,
        seed,
        offset,
        random_bits,
    )
    if out is None:
        return QuantizedTensor(plan.packing, plan.quantize(x, given), plan.dtype)
    return _quantize_into(x, plan.recipe, given, out)


@overload
def fake_quantize(
    x: torch.Tensor,
    scheme: SchemeLike,
    *,
    out: torch.Tensor | None = None,
    out_dtype: DTypeLike | None = None,
    clip_grad: bool = False,
    prologue: None = None,
    **options: "Unpack[Options]",
) -> torch.Tensor: ...
@overload
def fake_quantize(
    x: torch.Tensor,
    scheme: SchemeLike,
    *,
    out: torch.Tensor | None = None,
    out_dtype: DTypeLike | None = None,
    clip_grad: bool = False,
    prologue: Function,
    inputs: prologues.Inputs = (),
    **options: "Unpack[Options]",
) -> Any: ...
def fake_quantize(
    x: torch.Tensor,
    scheme: SchemeLike,
    *,
    scale: NumbersLike = None,
    zero_point: NumbersLike = None,
    global_scale: NumbersLike = None,
    rounding: str | None = None,
    overflow: str | None = None,
    seed: int | torch.Tensor | None = None,
    offset: int = 0,
    random_bits: int = RANDOM_BITS,
    out: torch.Tensor | None = None,
    out_dtype: DTypeLike | None = None,
    clip_grad: bool = False,
    prologue: Function | None = None,
    inputs: prologues.Inputs = (),
) -> Any:
    """Rounds a tensor to the values that a scheme can hold, and returns them as floats.

    The result has the bits of `quantize(x, ...).dequantize()`, except that NaN always stays NaN.
    The gradient passes straight through to x. A given scale, zero point or global scale that
    requires a gradient gets one, by the rule of torch's learnable fake quantization.

    Args:
        x, scheme, scale, zero_point, global_scale, rounding, overflow, seed, offset, random_bits:
            These are the arguments of `quantize`.
        out: A tensor of x's shape to write to, which may be x. It records no gradient.
        out_dtype: The result's dtype. The default is that of `out`, or else that of x.
        clip_grad: Whether the gradient of x is zero where a value was clamped.
        prologue, inputs: These too are the arguments of `quantize`. The gradient passes through
            the prologue, to x and to `inputs`.

    >>> fb.fake_quantize(torch.tensor([0.3, 1.1, 500.0]), "e4m3")
    tensor([3.1250e-01, 1.1250e+00, 4.4800e+02])
    >>> scale = torch.tensor(0.5, requires_grad=True)
    >>> fb.fake_quantize(torch.tensor([1.0, 9.0]), "int4", scale=scale).sum().backward()
    >>> scale.grad
    tensor(7.)
    """
    has_prologue = prologue is not None or not isinstance(inputs, (tuple, list)) or inputs
    if (
        has_prologue
        or not isinstance(x, torch.Tensor)
        or needs_dispatcher(x, scale, zero_point, global_scale, seed, out)
    ):
        options: Options = {
            "scale": scale,
            "zero_point": zero_point,
            "global_scale": global_scale,
            "rounding": rounding,
            "overflow": overflow,
            "seed": seed,
            "offset": offset,
            "random_bits": random_bits,
        }
        if has_prologue or isinstance(x, QuantizedTensor):
            request = prologues.Request("fake_quantize", scheme, options, out, out_dtype, clip_grad)
            return prologues.run(request, x, prologue, inputs)
        return _fake_quantize_dispatched(x, scheme, options, out, out_dtype, clip_grad)
    if out is not None:
        out_dtype = check_out("fake_quantize", out, plain(x, "fake_quantize"), out_dtype)
    if clip_grad is not False:
        flag(clip_grad, "fake_quantize: clip_grad")
    plan, given = planned_call(
        "fake_quantize",
        x,
        scheme,
        scale,
        zero_point,
        global_scale,
        rounding,
        overflow,
        seed,
        offset,
        random_bits,
        out_dtype,
    )
    y, _ = plan.fake_quantize(x, given, False, out)
    return y


def min_max(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the least and the greatest element of a tensor, on its device.

    -0 counts as less than +0, and one NaN makes both results NaN. They record no gradient.

    Args:
        x: A float32, float16, bfloat16 or float64 tensor with at least one element.

    >>> fb.min_max(torch.tensor([2.0, -1.0, 0.5]))
    (tensor(-1.), tensor(2.))
    """
    if isinstance(x, Proxy):
        ends = record_call(min_max, x)
        return ends[0], ends[1]
    if plain(x, "min_max").numel() == 0:
        raise ValueError(f"min_max: x has the shape {tuple(x.shape)}, and so no elements")
    ends = operators.min_max(x)
    return ends[0], ends[1]


def _quantize_into(
    x: torch.Tensor, recipe: Recipe, given: Given, out: QuantizedTensor
) -> QuantizedTensor:
    packing = check_packed_out(x, recipe, given, out)._packing
    is_out_of_order = recipe.needs_row_major and list(packing.order) != sorted(packing.order)
    is_slice = out._contents.shared is not None
    if (
        is_out_of_order
        or is_slice
        or needs_dispatcher(
            x, out._codes, given.scale, given.zero_point, given.global_scale, given.seed
        )
    ):
        result_packing, buffers = operators.quantize(x, recipe, given)
        out.copy_(QuantizedTensor(result_packing, buffers, x.dtype))
    else:
        eager.quantize(x, recipe, given, packing, out._buffers, is_fresh=False)
        # Autograd must notice the write, in case it saved the old values.
        torch.autograd.graph.increment_version(out)
    return out


def _quantize_dispatched(
    x: torch.Tensor, scheme: SchemeLike, options: Options, out: QuantizedTensor | None
) -> QuantizedTensor:
    if isinstance(x, Proxy):
        return record_call(quantize, x, str(parse(scheme)), **options, out=out)
    if sharded.is_dtensor(x):
        if out is not None:
            raise ValueError("quantize: x is a DTensor, which takes no out")
        with torch.no_grad():
            part, options = sharded.localised(quantize, x, scheme, options)
            return sharded.packed_like(part, quantize(part.to_local(), scheme, **options))
    if is_compiling():
        options = traced_options("quantize", options, plain(x, "quantize").device)
        q = _quantize(x, traced_text(scheme), **options)
        if out is not None:
            out.copy_(q)
        return q if out is None else out
    recipe, given = checked_call("quantize", x, scheme, **options, keeps_graph=True)
    scales = given.scale, given.zero_point, given.global_scale
    refuse_under_transforms("quantize", *scales)
    is_learned = any(isinstance(each, torch.Tensor) and has_gradient(each) for each in scales)
    if out is not None:
        if is_learned:
            raise ValueError("quantize: out= records no gradient, but a given scale requires one")
        return _quantize_into(x, recipe, given, out)

    def packed() -> QuantizedTensor:
        packing, buffers = operators.quantize(x, recipe, given)
        return followed(QuantizedTensor(packing, buffers, x.dtype))

    if not is_learned:
        return packed()
    # The codes stand for these values, through which the gradient reaches the scales and x.
    return straight_through(operators.fake_quantize(x, recipe, given, x.dtype)[0], packed)


def _fake_quantize_dispatched(
    x: torch.Tensor,
    scheme: SchemeLike,
    options: Options,
    out: torch.Tensor | None,
    out_dtype: DTypeLike | None,
    clip_grad: bool,
) -> torch.Tensor:
    dtype = None if out_dtype is None else float_dtype(out_dtype, "fake_quantize: out_dtype")
    if isinstance(x, Proxy):
        text = str(parse(scheme))
        return record_call(
            fake_quantize, x, text, **options, out=out, out_dtype=dtype, clip_grad=clip_grad
        )
    if out is not None:
        dtype = check_out("fake_quantize", out, plain(x, "fake_quantize"), dtype)
        refuse_gradients("fake_quantize", {"x": x, **options})
    if sharded.is_dtensor(x):
        part, options = sharded.localised(quantize, x, scheme, options)
        y = fake_quantize(part.to_local(), scheme, **options, out_dtype=dtype, clip_grad=clip_grad)
        y = sharded.placed_like(x, sharded.like(part, y))
    elif is_compiling():
        options = traced_options("fake_quantize", options, plain(x, "fake_quantize").device)
        y = _fake_quantize(x, traced_text(scheme), **options, out_dtype=dtype, clip_grad=clip_grad)
    else:
        recipe, given = checked_call("fake_quantize", x, scheme, **options, keeps_graph=True)
        dtype, clip_grad = (
            result_dtype(recipe, x.dtype, dtype),
            flag(clip_grad, "fake_quantize: clip_grad"),
        )
        y, _ = operators.fake_quantize(x, recipe, given, dtype, clip_grad=clip_grad)
    return y if out is None else with_storage(out, "fake_quantize: out").copy_(y)


def _define(schema: str, function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Defines an operator that calls `function`, whose keywords the schema takes by position."""
    keywords = [argument.name for argument in torch._C.parse_schema(schema).arguments]
    # The dispatcher leaves out trailing arguments that have their default values.
    return define_composite(
        schema, lambda *arguments: function(**dict(zip(keywords, arguments, strict=False)))
    )


_quantize = _define(f"quantize({OPTIONS_SCHEMA}) -> Tensor", quantize)
_fake_quantize = _define(
    f"fake_quantize({OPTIONS_SCHEMA}, ScalarType? out_dtype=None, bool clip_grad=False) -> Tensor",
    fake_quantize,
)
