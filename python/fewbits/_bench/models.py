"""Times the decoding of whole models at batch 1. Their weights are random."""

import copy
import importlib.util
import sys
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from .._runtime.timing import Side, time_sides
from .._tensor import QuantizedTensor, fake_quantize
from ..nn import convert
from . import llama
from .harness import Result, against, require

if TYPE_CHECKING:
    from transformers import LlamaForCausalLM

DEVICES = ("cpu", "cuda")
CPU_SCHEMES = ("int4:32:zp", "int4:64", "nvfp4", "mxfp4")
GPU_SCHEMES = ("int4:128", "nvfp4")
# Each has the scheme of the weights, and that of the inputs.
EAGER_SCHEMES = {"int4:128": ("int4:128", None), "fp8 by fp8": ("e4m3:row", "e4m3:row")}
NEW_TOKENS = 12


def run(device: str) -> Iterator[Result]:
    if device == "cuda":
        yield from compiled_rows(llama.LLAMA_3_8B, device)
    elif importlib.util.find_spec("transformers"):
        yield from generating_rows(llama.SMOLLM2_135M)


def generating_rows(shape: llama.Shape) -> Iterator[Result]:
    """Times transformers' own `generate` on the CPU, with all its overhead on both sides."""
    floats = transformers_llama(shape, "cpu", torch.float32, is_tied=True)
    prompt = torch.ones(1, 1, dtype=torch.long)
    models = {"float32": floats, "bfloat16": copy.deepcopy(floats).bfloat16()}
    for scheme in CPU_SCHEMES:
        model = models[scheme] = copy.deepcopy(floats)
        convert(model, scheme)
        require(_are_close(model(prompt).logits, _decoded(model)(prompt).logits, 1e-4), scheme)

    seconds = _seconds_per_token(models, prompt)
    peer = min(("float32", "bfloat16"), key=seconds.__getitem__)
    for scheme in CPU_SCHEMES:
        yield against(f"a token, {scheme}", seconds[scheme], peer, seconds[peer])


def eager_generation(device: str, shape: llama.Shape = llama.LLAMA_3_8B) -> Iterator[Result]:
    """Times transformers' eager `generate` against bfloat16. On a GPU the host limits its speed.

    The decoder's layers are converted, and the embedding and the head stay in bfloat16. The
    default shape needs about 45 GB of memory at its peak.
    """
    if not importlib.util.find_spec("transformers"):
        print("`generate` is left out: `pip install transformers` adds it", file=sys.stderr)
        return
    floats = transformers_llama(shape, device, torch.bfloat16, is_tied=False)
    models = {"bfloat16": floats}
    for name, (weights, activations) in EAGER_SCHEMES.items():
        model = models[name] = copy.deepcopy(floats)
        blocks = model.get_submodule("model.layers")
        convert(blocks, weights, activations)
        layers = [x for x in blocks.get_submodule("0").modules() if isinstance(x, torch.nn.Linear)]
        require(all(_is_right(layer, activations) for layer in layers), name)
    seconds = _seconds_per_token(models, torch.ones(1, 1, dtype=torch.long, device=device))
    for name in EAGER_SCHEMES:
        yield against(
            f"a token of generate, {name}", seconds[name], "bfloat16", seconds["bfloat16"]
        )


def transformers_llama(
    shape: llama.Shape, device: str, dtype: torch.dtype, is_tied: bool
) -> "LlamaForCausalLM":
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.blocks,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        tie_word_embeddings=is_tied,
        eos_token_id=None,
        pad_token_id=0,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.eval().requires_grad_(False)


def _seconds_per_token(
    models: Mapping[str, "LlamaForCausalLM"], prompt: torch.Tensor
) -> dict[str, float]:
    """Uses the wall clock on any device. Copying the tokens to the CPU waits for a GPU."""

    def side(name: str) -> Side:
        return Side(name, lambda _: models[name].generate(prompt, max_new_tokens=NEW_TOKENS).cpu())

    times = time_sides([side(name) for name in models], "cpu")
    return {name: each / NEW_TOKENS for name, each in zip(models, times, strict=True)}


def _is_right(layer: torch.nn.Linear, activations: str | None) -> bool:
    """Checks one packed layer against float64. A whole model would amplify its inputs' rounding."""
    weight = layer.weight
    if not isinstance(weight, QuantizedTensor):
        return False
    x = torch.randn(1, 1, layer.in_features, dtype=weight.dtype, device=weight.device)
    rounded = fake_quantize(x, activations, out_dtype=torch.float32) if activations else x
    return _are_close(
        layer(x), rounded.double() @ weight.dequantize(torch.float32).double().t(), 0.01
    )


def compiled_rows(shape: llama.Shape, device: str, backend: str = "inductor") -> Iterator[Result]:
    """Times a step with each block compiled. On a GPU the whole step is replayed as one graph."""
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
        yield Result(f"converting to {scheme}", seconds=_clock(device) - start)
        saving = summary.bytes_before / summary.bytes_after
        yield Result(f"memory, {scheme}", saving, "bfloat16")

        torch.compiler.reset()
        for block in (*model.blocks, *floats.blocks):
            block.compile(fullgraph=True, dynamic=False, backend=backend)
        sides = [_step(scheme, model, token), _step("bfloat16", floats, token)]
        ours, theirs = time_sides(sides, device)
        yield against(f"a token, {scheme}", ours, "bfloat16", theirs)


def _step(name: str, model: llama.Model, token: torch.Tensor) -> Side:
    return Side(name, lambda _: model(token))


def _clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _decoded(model: torch.nn.Module) -> torch.nn.Module:
    """Returns a copy of the model with its packed weights dequantized."""
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(weight := getattr(layer, "weight", None), QuantizedTensor):
            layer.weight = torch.nn.Parameter(weight.dequantize())
    return twin


def _are_close(found: torch.Tensor, expected: torch.Tensor, share: float) -> bool:
    return bool((found - expected).float().norm() <= share * expected.float().norm())
