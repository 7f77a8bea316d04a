"""quantize, fake_quantize and min_max.

Under torch.compile each becomes one operator, with the scheme as text; that operator then makes
the same call as eager code does.
"""

from typing import Any

import torch

from .._formats.grammar import scheme as parse
from .._formats.grammar import traced_text
from .._formats.schemes import changed
from .._quant import eager, operators
from .._quant.codecs import KEEP_INFINITY, PROPAGATE, RANDOM_BITS, REPORT, ROUNDINGS, has_nan
from .._quant.exactness import check_cast
from .._quant.given import as_numbers, checked_random_bits, checked_seed, implied_scheme, is_float
from .._quant.recipe import Given, Recipe, recipe_of
from .._runtime.arguments import check_out, choice, flag, float_dtype, float_tensor, integer
from .._runtime.dispatch import define_composite, is_compiling, needs_dispatcher
from . import QuantizedTensor
from . import sharded as _sharded
from .tensor import check_writable

_OPTIONS = (
    "Tensor x, str scheme, Tensor? scale=None, Tensor? zero_point=None, Tensor? global_scale=None, "
    "str? rounding=None, str? overflow=None, Tensor? seed=None, SymInt offset=0, "
    "int random_bits=32"
)


def quantize(
    x: torch.Tensor,
    scheme: object,
    *,
    scale: Any = None,
    zero_point: Any = None,
    global_scale: Any = None,
    rounding: str | None = None,
    overflow: str | None = None,
    seed: int | torch.Tensor | None = None,
    offset: int = 0,
    random_bits: int = RANDOM_BITS,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """Packed codes and their scales.

    Args:
        x: a float32, float16, bfloat16 or float64 tensor of any shape and stride.
        scheme: a string such as "nvfp4" or "int4:128:zp", a format, a Scheme or a dtype.
        scale, zero_point, global_scale: one number, or one for each block in row-major order.
            Those not given come from the data.
        rounding: nearest_even, nearest_away, nearest_up, toward_zero, up, down or stochastic.
            None is ties away for HiF8, and ties to even otherwise.
        overflow: by default a finite value that is too large becomes the largest finite one, and
            infinity stays where the format has it. "saturate" makes infinity finite too. "special"
            sends all that is too large to infinity, or to NaN where the format has only that.
            Derived scales saturate.
        seed: for stochastic rounding: an integer, a tensor that is read on the device, or None to
            draw one from torch's generator.
        offset: the row-major index of x's first element in a larger tensor, whose random bits it
            then gets.
        random_bits: how many of them stochastic rounding has for each element, from 1 to 32.
        out: a QuantizedTensor of the same scheme and shape to overwrite.
    """
    options = (scale, zero_point, global_scale, rounding, overflow, seed, offset, random_bits)
    if _sharded.is_dtensor(x):
        if out is not None:
            raise ValueError("quantize: x is a DTensor, which takes no out")
        return _sharded.quantize_shards(quantize, x, scheme, options)
    if is_compiling():
        q = _quantize(x, traced_text(scheme), *_traced("quantize", x, *options))
        return q if out is None else out.copy_(q)  # type: ignore[return-value]
    return _quantize_eagerly(x, scheme, *options, out)


def fake_quantize(
    x: torch.Tensor,
    scheme: object,
    *,
    scale: Any = None,
    zero_point: Any = None,
    global_scale: Any = None,
    rounding: str | None = None,
    overflow: str | None = None,
    seed: int | torch.Tensor | None = None,
    offset: int = 0,
    random_bits: int = RANDOM_BITS,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    clip_grad: bool = False,
) -> torch.Tensor:
    """The bits of `quantize(x, ...).dequantize()` in one pass, except that NaN always stays NaN.

    It takes the arguments of `quantize`, and:
        out: a tensor of x's shape to write to, which may be x.
        out_dtype: the result's dtype; by default that of `out`, or else of x.
        clip_grad: makes the gradient zero where a value was clamped. Elsewhere the gradient passes
            straight through. Scales and zero points get none.
    """
    if out is not None:
        out_dtype = check_out("fake_quantize", out, _plain(x, "fake_quantize"), out_dtype)
        if torch.is_grad_enabled() and (x.requires_grad or out.requires_grad):
            raise ValueError("fake_quantize: out= records no gradient, but a tensor requires one")
    options = (scale, zero_point, global_scale, rounding, overflow, seed, offset, random_bits)
    if _sharded.is_dtensor(x):
        y = _sharded.fake_quantize_shards(
            (quantize, fake_quantize), x, scheme, options, out_dtype=out_dtype, clip_grad=clip_grad
        )
    elif is_compiling():
        traced = _traced("fake_quantize", x, *options)
        y = _fake_quantize(x, traced_text(scheme), *traced, out_dtype, clip_grad)
    else:
        return _fake_quantize_eagerly(x, scheme, *options, out_dtype, clip_grad, out)
    return y if out is None else out.copy_(y)


def min_max(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The least and the greatest element, on x's device. -0 is below +0; one NaN makes both NaN."""
    if _plain(x, "min_max").numel() == 0:
        raise ValueError(f"min_max: x has the shape {tuple(x.shape)}, and so no elements")
    ends = operators.min_max(x)
    return ends[0], ends[1]


def _plain(x: object, function: str) -> torch.Tensor:
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"{function}: x is quantized already: call .dequantize() first")
    return float_tensor(x, f"{function}: x")


def _traced(function: str, x: torch.Tensor, *options: Any) -> tuple[Any, ...]:
    *scales, rounding, overflow, seed, offset, random_bits = options
    device = _plain(x, function).device
    tensors = [operators.as_tensor(as_numbers(value, function, device), device) for value in scales]
    # Drawn outside the operator, or two calls would be merged and a recomputation would differ.
    is_stochastic = isinstance(rounding, str) and rounding.lower() == "stochastic"
    seed = (
        operators.seed_tensor(checked_seed(function, seed, device), device)
        if is_stochastic
        else None
    )
    random_bits = checked_random_bits(function, random_bits, is_stochastic)
    return *tensors, rounding, overflow, seed, offset, random_bits


def _checked(
    function: str,
    x: torch.Tensor,
    scheme: object,
    scale: Any,
    zero_point: Any,
    global_scale: Any,
    rounding: str | None,
    overflow: str | None,
    seed: object,
    offset: int,
    random_bits: int,
) -> tuple[Recipe, Given]:
    device, scheme = _plain(x, function).device, parse(scheme)
    if scale is not None or zero_point is not None or global_scale is not None:
        scale = as_numbers(scale, f"{function}: scale", device)
        zero_point = as_numbers(zero_point, f"{function}: zero_point", device)
        global_scale = as_numbers(global_scale, f"{function}: global_scale", device)
        scheme = implied_scheme(function, scheme, scale, zero_point, global_scale)
    if rounding is not None:
        rounding = choice(rounding, f"{function}: rounding", ROUNDINGS)
    if overflow is None:
        overflow = KEEP_INFINITY
    elif overflow not in (PROPAGATE, REPORT):
        overflow = choice(overflow, f"{function}: overflow, if not None,", ("saturate", "special"))
    if scheme.block is not None:
        if scale is None and overflow != REPORT:
            overflow = "saturate"
    elif overflow == PROPAGATE and function == "quantize" and not has_nan(scheme.element):
        scheme, scale = changed(scheme, block="tensor"), 1.0
    if not isinstance(offset, torch.SymInt):
        offset = integer(offset, f"{function}: offset", 0, 2**63 - 1)
    seed = checked_seed(function, seed, device) if rounding == "stochastic" else 0
    if random_bits is not RANDOM_BITS:
        random_bits = checked_random_bits(function, random_bits, rounding == "stochastic")
    recipe = recipe_of(scheme, rounding, overflow, False, random_bits)
    return recipe, Given(scale, zero_point, global_scale, seed, offset)


def _quantize_eagerly(x: torch.Tensor, *arguments: Any) -> QuantizedTensor:
    *options, out = arguments
    recipe, given = _checked("quantize", x, *options)
    if out is None:
        return QuantizedTensor(*operators.quantize(x, recipe, given), x.dtype)
    if not isinstance(out, QuantizedTensor):
        raise TypeError(f"quantize: out must be a QuantizedTensor, not {type(out).__name__}")
    packing = out._packing
    wanted = (recipe.scheme, tuple(x.shape), x.device, is_float(given.zero_point))
    if (packing.scheme, packing.shape, out._codes.device, packing.float_zero_points) != wanted:
        raise ValueError(
            f"quantize: out is {out!r}, but the result is {recipe.scheme} with the shape "
            f"{wanted[1]} on {x.device}{', with float zero points' * wanted[3]}"
        )
    check_writable(out, "quantize")
    is_out_of_order = recipe.needs_row_major and list(packing.order) != sorted(packing.order)
    if is_out_of_order or needs_dispatcher(x, out._codes, *given):
        out.copy_(QuantizedTensor(*operators.quantize(x, recipe, given), x.dtype))
    else:
        eager.quantize(x, recipe, given, packing, out._buffers, is_fresh=False)
        # So that autograd notices, if it saved the old values.
        torch.autograd.graph.increment_version(out)
    return out


def _fake_quantize_eagerly(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *options, dtype, clip_grad, out = arguments
    recipe, given = _checked("fake_quantize", x, *options)
    dtype = x.dtype if dtype is None else float_dtype(dtype, "fake_quantize: out_dtype")
    if recipe.scheme.block is None:
        cast = (recipe.scheme.element, x.dtype, recipe.rounding, recipe.overflow)
        check_cast("fake_quantize", "out_dtype", dtype, *cast)
    clip_grad = flag(clip_grad, "fake_quantize: clip_grad")
    if not needs_dispatcher(x, out, *given):
        return eager.fake_quantize(x, recipe, given, dtype, out=out)[0]
    y = operators.fake_quantize(x, recipe, given, dtype, clip_grad=clip_grad)[0]
    return y if out is None else out.copy_(y)


def _with_defaults(arguments: tuple[Any, ...], *last: Any) -> tuple[Any, ...]:
    """The dispatcher leaves out trailing arguments that have their default values."""
    defaults = (None, None, None, None, None, None, None, None, 0, RANDOM_BITS, *last)
    return (*arguments, *defaults[len(arguments) :])


_quantize = define_composite(
    f"quantize({_OPTIONS}) -> Tensor",
    lambda *arguments: _quantize_eagerly(*_with_defaults(arguments), None),
)
_fake_quantize = define_composite(
    f"fake_quantize({_OPTIONS}, ScalarType? out_dtype=None, bool clip_grad=False) -> Tensor",
    lambda *arguments: _fake_quantize_eagerly(*_with_defaults(arguments, None, False), None),
)
