"""Times the forward and backward passes of models in each recipe, beside bfloat16."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..._runtime.timing import Side
from ...nn import convert, statistics
from ..harness import Result, compare, step_side
from .compiled import QWEN3_30B_BLOCKS
from .llama import LLAMA_3_8B, Shape, from_transformers, random_language_model

RECIPES: Mapping[str, Mapping[str, Any]] = {
    "fp8 rows": {"weights": "e4m3:row", "activations": "e4m3:row", "gradients": "e5m2:row"},
    "fp8 tensors": {
        "weights": "e4m3:tensor",
        "activations": "e4m3:tensor",
        "gradients": "e5m2:tensor",
    },
    "fp8 blocks": {"weights": "e4m3:128x128", "activations": "e4m3:128", "gradients": "e4m3:128"},
    "mxfp8": {"weights": "mxfp8:rceil", "activations": "mxfp8:rceil", "gradients": "mxfp8:rceil"},
    "hif8": {"weights": "hif8:tensor", "activations": "hif8:tensor", "gradients": "hif8:tensor"},
    "nvfp4": {
        "weights": "e2m1:16x16:e4m3:global",
        "activations": "nvfp4",
        "gradients": "nvfp4",
        "gradient_rounding": "stochastic",
        "weight_gradient_rotation": 16,
    },
}
_TORCHAO_RECIPES = {"fp8 rows": "rowwise", "fp8 tensors": "tensorwise"}
# The blocks are given their input, so the vocabulary plays no part.
FOUR_BLOCKS = LLAMA_3_8B._replace(blocks=4, vocabulary=128)
TWO_BLOCKS_OF_EXPERTS = QWEN3_30B_BLOCKS | {"num_hidden_layers": 2, "vocab_size": 128}


def step(model: nn.Module, x: torch.Tensor, gradient: torch.Tensor) -> Sequence[torch.Tensor]:
    """Returns the blocks' result, and the gradients of their input and their trained parameters."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        # The input needs a gradient, as it does for any block but a model's first.
        own = x.detach().requires_grad_()
        y = model(inputs_embeds=own, use_cache=False).last_hidden_state
        return y.detach(), *torch.autograd.grad(y, (own, *trained), gradient)


def rows(
    device: str,
    shape: Shape = FOUR_BLOCKS,
    sequences: int = 4,
    length: int = 2048,
    backends: Sequence[str | None] = (None, "fewbits"),
) -> Iterator[Result]:
    floats = from_transformers(shape, device, torch.bfloat16, is_tied=False).model
    floats.layers.requires_grad_()
    data = torch.randn(2, sequences, length, shape.width, device=device).bfloat16()
    for backend in backends:
        for recipe in RECIPES:
            torch.compiler.reset()
            yield from _rows_of_recipe(floats.train(), recipe, backend, *data)
        # A batch may have any number of tokens.
        yield from _rows_of_recipe(floats, "fp8 rows", backend, *data[:, :, 1:].contiguous())
        if not backend:
            # With few tokens, the host limits eager code.
            yield from _rows_of_recipe(floats, "fp8 rows", backend, *data[:, :1].contiguous())


def expert_rows(
    device: str,
    config: Mapping[str, int] = TWO_BLOCKS_OF_EXPERTS,
    sequences: int = 4,
    length: int = 2048,
    backends: Sequence[str | None] = (None, "fewbits"),
) -> Iterator[Result]:
    floats = random_language_model("qwen3_moe", config, device, torch.bfloat16).model
    floats.layers.requires_grad_()
    x, gradient = torch.randn(2, sequences, length, config["hidden_size"], device=device).bfloat16()
    for backend in backends:
        for recipe in RECIPES:
            torch.compiler.reset()
            yield from _rows_of_recipe(floats.train(), recipe, backend, x, gradient, "experts, ")


def resnet_rows(
    device: str, config: Mapping[str, Any], batch: int = 128, side: int = 224
) -> Iterator[Result]:
    """Times eager code, with channels last."""
    import transformers

    layout: Any = {"device": device, "dtype": torch.bfloat16, "memory_format": torch.channels_last}
    floats = transformers.ResNetModel(transformers.ResNetConfig(**config)).to(**layout)
    images = torch.randn(batch, 3, side, side).to(**layout)

    def passes(module: nn.Module, x: torch.Tensor) -> Sequence[torch.Tensor]:
        with torch.enable_grad():
            y = module(x)
            y = getattr(y, "last_hidden_state", y)
            filters = [each for each in module.parameters() if each.dim() == 4]
            return y.detach(), *torch.autograd.grad(y, filters, y.detach())

    def is_right() -> bool:
        x = floats.embedder(images)
        found, expected = (passes(each.encoder.stages[0].layers[0], x) for each in (ours, floats))
        return _point_alike(found, expected, 0.9)

    ours: Any = _twin(floats)
    convert(ours, **RECIPES["fp8 tensors"])
    own = step_side("fewbits", lambda: passes(ours, images), device)
    peer = step_side("bfloat16", lambda: passes(floats, images), device)
    yield compare("ResNet, fp8 tensors, eager", own, [peer], device="cpu", check=is_right)


def _rows_of_recipe(
    floats: nn.Module,
    recipe: str,
    backend: str | None,
    x: torch.Tensor,
    gradient: torch.Tensor,
    prefix: str = "",
) -> Iterator[Result]:
    def side(name: str, model: nn.Module) -> Side:
        return step_side(name, lambda: step(model, x, gradient), x.device.type)

    ours, plain = _twin(floats), _twin(floats)
    convert(ours, **RECIPES[recipe])
    peers = {"bfloat16": plain}
    # torchao leaves experts as they are, and needs a multiple of 16 tokens.
    suits_torchao = x.is_cuda and not prefix and len(x) * x.shape[1] % 16 == 0
    if backend and suits_torchao and (theirs := _in_torchao(floats, recipe)):
        peers[f"torchao {_TORCHAO_RECIPES[recipe]}"] = theirs
    if backend:
        for model in ours, *peers.values():
            for block in model.get_submodule("layers"):  # type: ignore[attr-defined]
                block.compile(backend=backend if model is ours else "inductor")

    least = 0.5 if recipe == "nvfp4" else 0.9

    def is_right() -> bool:
        found, expected = (step(_first_block(each), x, gradient) for each in (ours, plain))
        return _point_alike(found, expected, least)

    work = f"{prefix}{len(x) * x.shape[1]} tokens, {recipe}, {'compiled' if backend else 'eager'}"
    for name, peer in peers.items():
        yield compare(work, side("fewbits", ours), [side(name, peer)], device="cpu", check=is_right)
    if not backend or recipe == "fp8 rows":
        yield statistics_row(work, ours, lambda: step(ours, x, gradient), x.device.type, least)


def statistics_row(
    work: str,
    model: nn.Module,
    passes: Callable[[], Sequence[torch.Tensor]],
    device: str,
    least_cosine: float = 0.9,
) -> Result:
    """Times the model's passes under `statistics`, beside the same without it."""

    def counted() -> Sequence[torch.Tensor]:
        with statistics(model):
            return passes()

    return compare(
        f"{work}, statistics",
        step_side("fewbits", counted, device),
        [step_side("without statistics", passes, device)],
        device="cpu",
        check=lambda: _point_alike(counted(), passes(), least_cosine),
    )


def _point_alike(
    ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], least: float
) -> bool:
    """Rounding leaves each gradient pointing the same way, and a wrong product would not."""
    pairs = zip(ours, theirs, strict=True)
    cosines = (torch.cosine_similarity(a.float().ravel(), b.float().ravel(), 0) for a, b in pairs)
    return all(cosine > least for cosine in cosines)


def _first_block(model: nn.Module) -> nn.Module:
    """Each further block of random weights amplifies the rounding, until a check says nothing."""
    short = copy.copy(model)
    short._modules = {**model._modules, "layers": model.layers[:1]}  # type: ignore[index, dict-item]
    return short


def _twin(model: nn.Module) -> nn.Module:
    """Returns a copy that shares the parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _in_torchao(floats: nn.Module, recipe: str) -> nn.Module | None:
    if recipe not in _TORCHAO_RECIPES:
        return None
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        print("torchao's row is left out: `pip install torchao` adds it", file=sys.stderr)
        return None
    config = Float8LinearConfig.from_recipe_name(_TORCHAO_RECIPES[recipe])
    model: nn.Module = convert_to_float8_training(_twin(floats), config=config)
    return model
