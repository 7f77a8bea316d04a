"""Defines Quantizer, which rounds what passes through it in either direction."""

from typing import Any

import torch

from ..._formats import scheme as parse
from ..._quant import RANDOM_BITS, checked_random_bits, checked_seed
from ..._quant.scheme_arguments import overflow_text, rounding_text
from ..._runtime import flag, float_tensor, whole_or_eager
from ..._tensor import QuantizedTensor
from ..._tensor.counting import counted, fake_quantize_counted
from ..._tensor.gradient_casts import gradient_overflow
from .functions import QuantizerFunction, SchemeOrFunction, called, is_function, text_or_function

_DEFAULTS: dict[str, str | int | None] = {
    "forward": None,
    "backward": None,
    "forward_rounding": None,
    "backward_rounding": None,
    "backward_overflow": None,
    "random_bits": RANDOM_BITS,
    "clip_grad": False,
}
# Each of these settings acts on the scheme of one direction.
_SIDE_OF = {
    "forward_rounding": "forward",
    "clip_grad": "forward",
    "backward_rounding": "backward",
    "backward_overflow": "backward",
}


class Quantizer(torch.nn.Module):
    """Rounds its input to the scheme `forward`, and that input's gradient to `backward`.

    Either may be a function from a tensor to a plain or quantized one. Each argument is also an
    attribute, which may be assigned at any time. A function that is assigned to `forward` replaces
    the method, as in any module.

    Args:
        forward: the scheme of the result, or None to leave the values as they are.
        backward: the scheme of the gradient, or None to leave it as it is.
        forward_rounding, backward_rounding: as `rounding` in `quantize`.
        backward_overflow: by default a gradient that overflows becomes infinity or NaN, so that a
            loss scaler sees it, but a finite one saturates in a cast to fixed point or integers.
            "special" makes no such exception, and "saturate" is as in `quantize`.
        random_bits: as in `quantize`, for each rounding that is stochastic.
        clip_grad: makes the gradient zero where the input was clamped.

    Example:
        >>> x = torch.tensor([1.1, 2.7], requires_grad=True)
        >>> y = fb.nn.Quantizer(forward="e2m1", backward="e5m2")(x)
        >>> y.backward(torch.tensor([0.3, 0.7]))
        >>> y.tolist(), x.grad.tolist()
        ([1.0, 3.0], [0.3125, 0.75])
    """

    __module__ = "fewbits.nn"
    # `statistics` sets this. Its first slot counts the input, and its second the gradient.
    meter: torch.Tensor | None = None

    def __init__(
        self,
        forward: SchemeOrFunction | None = None,
        backward: SchemeOrFunction | None = None,
        *,
        forward_rounding: str | None = None,
        backward_rounding: str | None = None,
        backward_overflow: str | None = None,
        random_bits: int = RANDOM_BITS,
        clip_grad: bool = False,
    ) -> None:
        super().__init__()
        self._configure(
            forward=forward,
            backward=backward,
            forward_rounding=forward_rounding,
            backward_rounding=backward_rounding,
            backward_overflow=backward_overflow,
            random_bits=random_bits,
            clip_grad=clip_grad,
        )

    def _configure(self, **given: object) -> None:
        options: dict[str, str | QuantizerFunction | None] = {}
        for name in ("forward", "backward"):
            options[name] = text_or_function(given[name], f"Quantizer: {name}")
        roundings = ("forward_rounding", "backward_rounding")
        for name in roundings:
            options[name] = rounding_text(given[name], f"Quantizer: {name}")
        overflow = overflow_text(given["backward_overflow"], "Quantizer: backward_overflow")
        is_stochastic = any(options[name] == "stochastic" for name in roundings)
        checked = options | {
            "backward_overflow": overflow,
            "random_bits": checked_random_bits("Quantizer", given["random_bits"], is_stochastic),
            "clip_grad": flag(given["clip_grad"], "Quantizer: clip_grad"),
        }
        for name, side in _SIDE_OF.items():
            if checked[name] and is_function(options[side]):
                raise ValueError(
                    f"Quantizer: {name} is {checked[name]!r}, but {side} is a function"
                )
        self._options: dict[str, Any] = checked
        backward = options["backward"]
        self._gradient_overflow = (
            gradient_overflow(parse(backward), overflow) if isinstance(backward, str) else None
        )

    def __getattr__(self, name: str) -> Any:
        return self._options[name] if name in _DEFAULTS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Libraries that wrap a module replace its `forward` with a function.
        if name in _DEFAULTS and not (name == "forward" and callable(value)):
            self._configure(**self._options | {name: value})
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "meter"}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        # A pickle may be older than some of the settings.
        self._configure(**_DEFAULTS | self._options)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        options, y = self._options, float_tensor(input, "Quantizer: input")
        if options["backward"] is not None:
            rounding = options["backward_rounding"]
            # The seed is drawn even with gradients off, or a recomputation would shift later draws.
            seed = checked_seed("", None, y.device) if rounding == "stochastic" else None
            if y.requires_grad and torch.is_grad_enabled():
                cast = options["backward"], rounding, self._gradient_overflow, self._bits(rounding)
                y = _RoundGradient.apply(y, seed, self.meter, options["forward"] is None, *cast)
        if options["forward"] is None:
            return y
        if not isinstance(options["forward"], str):
            return _StraightThrough.apply(y, options["forward"], self.meter)
        rounding = options["forward_rounding"]
        return fake_quantize_counted(
            y,
            options["forward"],
            self.meter,
            0,
            rounding=rounding,
            random_bits=self._bits(rounding),
            clip_grad=options["clip_grad"],
        )

    def _bits(self, rounding: str | None) -> int:
        return self._options["random_bits"] if rounding == "stochastic" else RANDOM_BITS

    def extra_repr(self) -> str:
        chosen = [(name, x) for name, x in self._options.items() if x != _DEFAULTS[name]]
        return ", ".join(f"{name}={value!r}" for name, value in chosen)


def _values(
    function: QuantizerFunction, x: torch.Tensor, meter: torch.Tensor | None, slot: int
) -> torch.Tensor:
    y = called(function, x, f"Quantizer: {'backward' if slot else 'forward'}")
    y = y if meter is None else counted(x, y, meter, slot)
    return y.dequantize(x.dtype) if isinstance(y, QuantizedTensor) else y.to(x.dtype)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: torch.Tensor, function: QuantizerFunction, meter: torch.Tensor | None
    ) -> torch.Tensor:
        # The function's result may be a view, which nobody could then write in place.
        return _values(function, x, meter, 0).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[object, ...], output: torch.Tensor) -> None:
        pass

    @staticmethod
    @whole_or_eager
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient, None, None


class _RoundGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: torch.Tensor,
        seed: torch.Tensor | None,
        meter: torch.Tensor | None,
        is_result: bool,
        scheme: str | QuantizerFunction,
        rounding: str | None,
        overflow: str | None,
        random_bits: int,
    ) -> torch.Tensor:
        # Autograd lets nobody write in place to a view that was made here.
        return x.clone() if is_result else x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[object, ...], output: torch.Tensor) -> None:
        _, seed, ctx.meter, _, ctx.scheme, ctx.rounding, ctx.overflow, ctx.random_bits = inputs
        ctx.save_for_backward(seed)

    @staticmethod
    @whole_or_eager
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (seed,) = ctx.saved_tensors
        if not isinstance(ctx.scheme, str):
            return _values(ctx.scheme, gradient, ctx.meter, 1), *[None] * 7
        rounded = fake_quantize_counted(
            gradient,
            ctx.scheme,
            ctx.meter,
            1,
            rounding=ctx.rounding,
            overflow=ctx.overflow,
            seed=seed,
            random_bits=ctx.random_bits,
        )
        return rounded, *[None] * 7
