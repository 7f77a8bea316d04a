"""Times transformers' eager `generate` at batch 1, with all its overhead on both sides."""

import copy
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..._runtime.timing import Side, time_sides
from ...nn import convert
from ..harness import Result, against, require
from . import llama
from .checks import are_close, decoded, has_right_layers

CPU_SCHEMES = ("int4:32:zp", "int4:64", "nvfp4", "mxfp4")
# Each has the scheme of the weights, and that of the inputs.
GPU_SCHEMES = {"int4:128": ("int4:128", None), "fp8 by fp8": ("e4m3:row", "e4m3:row")}
NEW_TOKENS = 12


def cpu_rows(shape: llama.Shape) -> Iterator[Result]:
    floats = llama.from_transformers(shape, "cpu", torch.float32, is_tied=True)
    prompt = torch.ones(1, 1, dtype=torch.long)
    models = {"float32": floats, "bfloat16": copy.deepcopy(floats).bfloat16()}
    for scheme in CPU_SCHEMES:
        model = models[scheme] = copy.deepcopy(floats)
        convert(model, scheme)
        require(are_close(model(prompt).logits, decoded(model)(prompt).logits, 1e-4), scheme)

    seconds = seconds_per_token(models, prompt)
    peer = min(("float32", "bfloat16"), key=seconds.__getitem__)
    for scheme in CPU_SCHEMES:
        yield against(f"a token, {scheme}", seconds[scheme], peer, seconds[peer])


def host_rows(device: str, shape: llama.Shape = llama.LLAMA_3_8B) -> Iterator[Result]:
    """On a GPU the host limits these, so they belong to the suite `launch`.

    The decoder's layers are converted, and the embedding and the head stay in bfloat16. The
    default shape needs about 45 GB of memory at its peak.
    """
    if not importlib.util.find_spec("transformers"):
        print("`generate` is left out: `pip install transformers` adds it", file=sys.stderr)
        return
    floats = llama.from_transformers(shape, device, torch.bfloat16, is_tied=False)
    models = {name: with_packed_blocks(floats, name, *each) for name, each in GPU_SCHEMES.items()}
    prompt = torch.ones(1, 1, dtype=torch.long, device=device)
    seconds = seconds_per_token({"bfloat16": floats, **models}, prompt)
    for name in GPU_SCHEMES:
        yield against(
            f"a token of generate, {name}", seconds[name], "bfloat16", seconds["bfloat16"]
        )


def with_packed_blocks(floats: Any, work: str, weights: str, activations: str | None) -> Any:
    model = copy.deepcopy(floats)
    convert(model.model.layers, weights, activations)
    require(has_right_layers(model.model.layers[0], activations), work)
    return model


def seconds_per_token(models: Mapping[str, Any], prompt: torch.Tensor) -> dict[str, float]:
    sides = [generating(name, model, prompt, NEW_TOKENS) for name, model in models.items()]
    return {x.name: t / NEW_TOKENS for x, t in zip(sides, time_sides(sides, "cpu"), strict=True)}


def generating(name: str, model: Any, prompt: torch.Tensor, count: int, **options: Any) -> Side:
    """It is for the wall clock on any device. Copying the tokens to the CPU waits for a GPU."""
    return Side(name, lambda _: model.generate(prompt, max_new_tokens=count, **options).cpu())
