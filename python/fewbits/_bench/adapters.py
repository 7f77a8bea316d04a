"""Times the forward and backward passes of peft's LoRA on packed Llama blocks, beside bfloat16."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

from ..nn import convert, dequantize
from .harness import Result, compare, step_side
from .models.llama import Shape, from_transformers
from .models.training import FOUR_BLOCKS, step

DEVICES = ("cuda",)
_SCHEMES = ("nf4", "int4:128")
_RANK = 16


def run(
    device: str, shape: Shape = FOUR_BLOCKS, sequences: int = 4, length: int = 2048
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

    def is_right() -> bool:
        """Both sides have the same weights, and differ only in how they round to bfloat16."""
        pairs = zip(step(packed, x, gradient), step(floats, x, gradient), strict=True)
        return all((a.float() - b).norm() < 0.1 * b.float().norm() for a, b in pairs)

    return compare(
        f"LoRA step, {scheme}, {x.shape[0] * x.shape[1]} tokens",
        step_side("fewbits", lambda: step(packed, x, gradient), x.device.type),
        [step_side("peft on bfloat16", lambda: step(floats, x, gradient), x.device.type)],
        device="cpu",
        check=is_right,
    )
