"""Times the forward and backward passes of peft's LoRA on packed Llama blocks, beside bfloat16."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from .._runtime.timing import Side
from ..nn import convert, dequantize
from .harness import Result, compare
from .models.llama import LLAMA_3_8B, Shape, from_transformers

DEVICES = ("cuda",)
_SCHEMES = ("nf4", "int4:128")
_RANK = 16
# The blocks are given their input, so the vocabulary plays no part.
_FOUR_BLOCKS = LLAMA_3_8B._replace(blocks=4, vocabulary=128)


def run(
    device: str, shape: Shape = _FOUR_BLOCKS, sequences: int = 4, length: int = 2048
) -> Iterator[Result]:
    try:
        import peft  # noqa: F401
    except ImportError:
        yield Result("LoRA needs peft and transformers")
        return
    x, gradient = torch.randn(2, sequences, length, shape.width, device=device).bfloat16()
    for scheme in _SCHEMES:
        yield _row(scheme, _adapted(shape, device), x, gradient)


def _adapted(shape: Shape, device: str) -> nn.Module:
    """Returns the blocks with a bfloat16 adapter on each linear layer."""
    import peft

    blocks = from_transformers(shape, device, torch.bfloat16, is_tied=False).model
    config = peft.LoraConfig(r=_RANK, target_modules=r".*_proj")
    model = peft.get_peft_model(blocks, config, autocast_adapter_dtype=False).train()
    # While B is zero, so is the gradient of A.
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)
    return model


def _row(scheme: str, packed: nn.Module, x: torch.Tensor, gradient: torch.Tensor) -> Result:
    convert(packed, scheme, skip=[nn.Embedding])
    floats = dequantize(copy.deepcopy(packed))

    def step(model: nn.Module) -> Sequence[torch.Tensor]:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with torch.enable_grad():
            # The input needs a gradient, as it does for any block but a model's first.
            own = x.detach().requires_grad_()
            y = model(inputs_embeds=own, use_cache=False).last_hidden_state
            return y.detach(), *torch.autograd.grad(y, (own, *trained), gradient)

    def is_right() -> bool:
        """Both sides have the same weights, and differ only in how they round to bfloat16."""
        pairs = zip(step(packed), step(floats), strict=True)
        return all((a.float() - b).norm() < 0.1 * b.float().norm() for a, b in pairs)

    def timed(model: nn.Module) -> None:
        """The wall clock times a step, since a training loop replays no CUDA graph."""
        step(model)
        if x.is_cuda:
            torch.cuda.synchronize()

    return compare(
        f"LoRA step, {scheme}, {x.shape[0] * x.shape[1]} tokens",
        Side("fewbits", lambda _: timed(packed)),
        [Side("peft on bfloat16", lambda _: timed(floats))],
        device="cpu",
        check=is_right,
    )
