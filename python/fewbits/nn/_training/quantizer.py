"""Quantizer: rounds what passes through it, in either direction."""

from typing import Any

import torch

from ..._arguments import flag, float_tensor
from ..._quant.given import checked_seed
from ..._quantize import fake_quantize
from ..._scheme_arguments import rounding_text, scheme_text


class Quantizer(torch.nn.Module):
    """Rounds its input to the scheme `forward`, and that input's gradient to `backward`.

    Args:
        forward, backward: a scheme, or None to change nothing.
        forward_rounding, backward_rounding: as `rounding` in `quantize`.
        clip_grad: makes the gradient zero where the input was clamped.
    """

    __module__ = "fewbits.nn"

    def __init__(
        self,
        forward: object = None,
        backward: object = None,
        *,
        forward_rounding: str | None = None,
        backward_rounding: str | None = None,
        clip_grad: bool = False,
    ) -> None:
        super().__init__()
        self._options: dict[str, Any] = {
            "forward": scheme_text(forward, "Quantizer: forward"),
            "backward": scheme_text(backward, "Quantizer: backward"),
            "forward_rounding": rounding_text(forward_rounding, "Quantizer: forward_rounding"),
            "backward_rounding": rounding_text(backward_rounding, "Quantizer: backward_rounding"),
            "clip_grad": flag(clip_grad, "Quantizer: clip_grad"),
        }

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        options, y = self._options, float_tensor(input, "Quantizer: input")
        if options["backward"] is not None:
            rounding = options["backward_rounding"]
            # Drawn even with gradients off, or a recomputation would shift every later draw.
            seed = checked_seed("", None, y.device) if rounding == "stochastic" else None
            if y.requires_grad and torch.is_grad_enabled():
                is_result = options["forward"] is None
                y = _RoundGradient.apply(y, options["backward"], rounding, seed, is_result)
        if options["forward"] is None:
            return y
        rounding, clip_grad = options["forward_rounding"], options["clip_grad"]
        return fake_quantize(y, options["forward"], rounding=rounding, clip_grad=clip_grad)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items() if value)


class _RoundGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, scheme: str, rounding: Any, seed: Any, is_result: bool) -> Any:
        # Autograd lets nobody write in place to a view that was made here.
        return x.clone() if is_result else x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        _, ctx.scheme, ctx.rounding, seed, _ = inputs
        ctx.save_for_backward(seed)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (seed,) = ctx.saved_tensors
        rounded = fake_quantize(gradient, ctx.scheme, rounding=ctx.rounding, seed=seed)
        return rounded, None, None, None, None
