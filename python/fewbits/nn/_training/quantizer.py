"""Defines Quantizer, which rounds what passes through it in either direction."""

from typing import Any

import torch

from ..._formats import SchemeLike, scheme as parse
from ..._quant import RANDOM_BITS, checked_random_bits, checked_seed
from ..._quant.scheme_arguments import overflow_text, rounding_text, scheme_text
from ..._runtime import flag, float_tensor
from ..._tensor import fake_quantize
from ..._tensor.gradient_casts import gradient_overflow

_DEFAULTS: dict[str, str | int | None] = {
    "forward": None,
    "backward": None,
    "forward_rounding": None,
    "backward_rounding": None,
    "backward_overflow": None,
    "random_bits": RANDOM_BITS,
    "clip_grad": False,
}


class Quantizer(torch.nn.Module):
    """Rounds its input to the scheme `forward`, and that input's gradient to `backward`.

    Each argument is also an attribute, which may be assigned at any time.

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

    def __init__(
        self,
        forward: SchemeLike | None = None,
        backward: SchemeLike | None = None,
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
        options: dict[str, str | None] = {}
        for name in ("forward", "backward"):
            options[name] = scheme_text(given[name], f"Quantizer: {name}")
        roundings = ("forward_rounding", "backward_rounding")
        for name in roundings:
            options[name] = rounding_text(given[name], f"Quantizer: {name}")
        overflow = overflow_text(given["backward_overflow"], "Quantizer: backward_overflow")
        is_stochastic = any(options[name] == "stochastic" for name in roundings)
        self._options: dict[str, Any] = options | {
            "backward_overflow": overflow,
            "random_bits": checked_random_bits("Quantizer", given["random_bits"], is_stochastic),
            "clip_grad": flag(given["clip_grad"], "Quantizer: clip_grad"),
        }
        backward = options["backward"]
        self._gradient_overflow = backward and gradient_overflow(parse(backward), overflow)

    def __getattr__(self, name: str) -> Any:
        return self._options[name] if name in _DEFAULTS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Libraries that wrap a module replace its `forward` with a function.
        if name in _DEFAULTS and not (name == "forward" and callable(value)):
            self._configure(**self._options | {name: value})
        else:
            super().__setattr__(name, value)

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
                y = _RoundGradient.apply(y, seed, options["forward"] is None, *cast)
        if options["forward"] is None:
            return y
        rounding = options["forward_rounding"]
        return fake_quantize(
            y,
            options["forward"],
            rounding=rounding,
            random_bits=self._bits(rounding),
            clip_grad=options["clip_grad"],
        )

    def _bits(self, rounding: str | None) -> int:
        return self._options["random_bits"] if rounding == "stochastic" else RANDOM_BITS

    def extra_repr(self) -> str:
        chosen = [(name, x) for name, x in self._options.items() if x != _DEFAULTS[name]]
        return ", ".join(f"{name}={value!r}" for name, value in chosen)


class _RoundGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: torch.Tensor,
        seed: torch.Tensor | None,
        is_result: bool,
        scheme: str,
        rounding: str | None,
        overflow: str,
        random_bits: int,
    ) -> torch.Tensor:
        # Autograd lets nobody write in place to a view that was made here.
        return x.clone() if is_result else x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[object, ...], output: torch.Tensor) -> None:
        _, seed, _, ctx.scheme, ctx.rounding, ctx.overflow, ctx.random_bits = inputs
        ctx.save_for_backward(seed)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (seed,) = ctx.saved_tensors
        rounded = fake_quantize(
            gradient,
            ctx.scheme,
            rounding=ctx.rounding,
            overflow=ctx.overflow,
            seed=seed,
            random_bits=ctx.random_bits,
        )
        return rounded, None, None, None, None, None, None
