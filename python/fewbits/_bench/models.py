"""Decoding whole models at batch 1, with 4-bit weights throughout. The weights are random."""

import copy
import importlib.util
import time
from collections.abc import Iterator
from typing import Any

import torch

from .._tensor import QuantizedTensor
from ..nn import convert
from . import llama
from .harness import Result, Side, require, time_sides, within_limit

DEVICES = ("cpu", "cuda")
CPU_SCHEMES = ("int4:32:zp", "int4:64", "nvfp4", "mxfp4")
GPU_SCHEMES = ("int4:128", "nvfp4")
NEW_TOKENS = 12


def run(device: str) -> Iterator[Result]:
    if device == "cuda":
        yield from compiled_rows(llama.LLAMA_3_8B, device)
    elif importlib.util.find_spec("transformers"):
        yield from generating_rows(llama.SMOLLM2_135M)


def generating_rows(shape: llama.Shape) -> Iterator[Result]:
    """By transformers' own `generate`, with all its overhead on both sides."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.blocks,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        tie_word_embeddings=True,
        eos_token_id=None,
        pad_token_id=0,
    )
    floats, prompt = transformers.LlamaForCausalLM(config).eval(), torch.ones(1, 1).long()
    models: dict[str, Any] = {"float32": floats, "bfloat16": copy.deepcopy(floats).bfloat16()}
    for scheme in CPU_SCHEMES:
        model = models[scheme] = copy.deepcopy(floats)
        convert(model, scheme)
        require(_are_close(model(prompt).logits, _decoded(model)(prompt).logits, 1e-4), scheme)

    def side(name: str) -> Side:
        return Side(name, lambda _: models[name].generate(prompt, max_new_tokens=NEW_TOKENS))

    times = time_sides([side(name) for name in models], "cpu")
    seconds = {name: each / NEW_TOKENS for name, each in zip(models, times, strict=True)}
    peer = min(("float32", "bfloat16"), key=seconds.__getitem__)
    for scheme in CPU_SCHEMES:
        ratio = seconds[peer] / seconds[scheme]
        yield Result(f"a token, {scheme}", ratio, 1.5, peer, seconds[scheme], seconds[peer])


def compiled_rows(shape: llama.Shape, device: str, backend: str = "inductor") -> Iterator[Result]:
    """Each block is compiled, and on a GPU the harness replays a whole step as one graph."""
    token = torch.ones(1, dtype=torch.long, device=device)
    floats = llama.random_model(shape, device)
    for scheme in GPU_SCHEMES:
        # One block is enough to check, and it compiles the kernels that converting needs.
        short = llama.random_model(shape._replace(blocks=1), device)
        convert(short, scheme)
        require(_are_close(short(token), _decoded(short)(token), 0.03), scheme)

        model = llama.random_model(shape, device)
        start = _clock(device)
        summary = convert(model, scheme)
        yield within_limit(f"converting to {scheme}", _clock(device) - start, 2.0)
        saving = summary.bytes_before / summary.bytes_after
        yield Result(f"memory, {scheme}", saving, 1 / 0.4, "bfloat16")

        torch.compiler.reset()
        for block in (*model.blocks, *floats.blocks):
            block.compile(fullgraph=True, dynamic=False, backend=backend)
        sides = [
            Side(name, lambda _, each=each: each(token))  # type: ignore[misc]
            for name, each in ((scheme, model), ("bfloat16", floats))
        ]
        ours, theirs = time_sides(sides, device)
        yield Result(f"a token, {scheme}", theirs / ours, 1.6, "bfloat16", ours, theirs)


def _clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _decoded(model: torch.nn.Module) -> torch.nn.Module:
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(weight := getattr(layer, "weight", None), QuantizedTensor):
            layer.weight = torch.nn.Parameter(weight.dequantize())
    return twin


def _are_close(found: torch.Tensor, expected: torch.Tensor, share: float) -> bool:
    return bool((found - expected).float().norm() <= share * expected.float().norm())
