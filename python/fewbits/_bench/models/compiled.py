"""Times transformers' language models, compiled, against bfloat16 that is compiled too.

The decoder's layers are converted, and the embedding and the head stay in bfloat16.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..._runtime.timing import Side, time_sides
from ...nn import convert
from ..harness import Result, against, require
from . import llama
from .checks import keeps_results
from .eager import generating, seconds_per_token, with_packed_blocks


class Setting(NamedTuple):
    weights: str
    activations: str | None = None
    backend: str = "fewbits"

    def __str__(self) -> str:
        inputs = f" by {self.activations}" if self.activations else ""
        return f"{self.weights}{inputs}, {self.backend}"


_FP8 = Setting("e4m3:row", "e4m3:row")
DECODING = (Setting("int4:128", backend="inductor"), Setting("int4:128"), Setting("nvfp4"), _FP8)
PREFILL = (_FP8, Setting("int4:128"))
# The first token comes from eager code, so there must be many more.
NEW_TOKENS, PROMPT_TOKENS = 128, 2048
# These are six blocks of Qwen3-30B-A3B.
QWEN3_30B_BLOCKS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def decoding_rows(shape: llama.Shape, device: str) -> Iterator[Result]:
    floats = llama.from_transformers(shape, device, torch.bfloat16, is_tied=False)
    for each in DECODING:
        work = f"generate, {each}"
        model = with_packed_blocks(floats, work, each.weights, each.activations)
        yield _decoding_row(work, model, floats, each.backend)


def expert_rows(config: Mapping[str, int], device: str) -> Iterator[Result]:
    floats = llama.random_language_model("qwen3_moe", config, device, torch.bfloat16)
    model = copy.deepcopy(floats)
    convert(model.model.layers, "mxfp4")
    prompt = torch.ones(1, 1, dtype=torch.long, device=device)
    compiled = _decoding_row("experts, mxfp4, fewbits", model, floats, "fewbits")
    ours, theirs = seconds_per_token({"mxfp4": model, "bfloat16": floats}, prompt).values()
    yield against("experts, mxfp4, eager", ours, "bfloat16", theirs)
    yield compiled


def _decoding_row(work: str, model: Any, floats: Any, backend: str) -> Result:
    prompt = torch.ones(1, 1, dtype=torch.long, device=model.device)
    ours, theirs = static_options(backend), static_options("inductor")
    require(decodes_alike(model, floats, prompt, NEW_TOKENS, ours), work)
    sides = [
        generating(work, model, prompt, NEW_TOKENS, **ours),
        generating("bfloat16", floats, prompt, NEW_TOKENS, **theirs),
    ]
    own, peer = (seconds / NEW_TOKENS for seconds in time_sides(sides, "cpu"))
    return against(work, own, "bfloat16", peer)


def static_options(backend: str) -> dict[str, Any]:
    import transformers

    config = transformers.CompileConfig(backend=backend, fullgraph=True)
    return {"cache_implementation": "static", "compile_config": config}


def decodes_alike(
    model: Any, floats: Any, prompt: torch.Tensor, count: int, options: Mapping[str, Any]
) -> bool:
    """Compares the logits of each step with those of one eager pass over the same tokens."""
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    found = model.generate(prompt, max_new_tokens=count, **wanted, **options)
    with torch.compiler.set_stance("force_eager"):
        eager, exact = (x(found.sequences[:, :-1]).logits[:, -count:] for x in (model, floats))
    return keeps_results(torch.stack(found.logits, 1), eager, exact)


def prefill_rows(shape: llama.Shape, device: str) -> Iterator[Result]:
    floats = llama.from_transformers(shape, device, torch.bfloat16, is_tied=False)
    tokens = torch.randint(shape.vocabulary, (1, PROMPT_TOKENS), device=device)
    peer = prefilling("bfloat16", torch.compile(floats, fullgraph=True), tokens)
    for each in PREFILL:
        work = f"prefill, {each}"
        model = with_packed_blocks(floats, work, each.weights, each.activations)
        ours = prefilling(work, torch.compile(model, backend=each.backend, fullgraph=True), tokens)
        require(prefills_alike(ours, model, floats, tokens), work)
        own, theirs = time_sides([ours, peer], "cpu")
        yield against(work, own, "bfloat16", theirs)


def prefilling(name: str, model: Any, tokens: torch.Tensor) -> Side:
    return Side(name, lambda _: model(tokens, logits_to_keep=1).logits.cpu())


def prefills_alike(side: Side, model: Any, floats: Any, tokens: torch.Tensor) -> bool:
    found: Any = side.call(0)
    with torch.compiler.set_stance("force_eager"):
        eager, exact = (x(tokens, logits_to_keep=1).logits.cpu() for x in (model, floats))
    return keeps_results(found, eager, exact)
