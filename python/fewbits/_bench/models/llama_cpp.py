"""Times a compiled Llama on the CPU, beside llama.cpp's `llama-bench` on the same weights in Q4_0.

That program times its own steps, so the two sides cannot share one timer.
"""

import copy
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..._runtime.timing import Side, time_sides
from ...nn import convert
from ..harness import Result, against, require
from . import llama
from .compiled import decodes_alike, prefilling, prefills_alike
from .eager import generating

# llama.cpp quantizes its inputs as the first does.
SCHEMES = (("q4_0", "int8:32"), ("q4_0", None))
NEW_TOKENS, PROMPT_TOKENS = 128, 512
_STATIC = {"cache_implementation": "static"}


def rows(shape: llama.Shape) -> Iterator[Result]:
    if not (shutil.which("llama-bench") and importlib.util.find_spec("gguf")):
        print("llama.cpp is left out: it needs llama-bench on PATH, and gguf", file=sys.stderr)
        return
    floats = llama.from_transformers(shape, "cpu", torch.float32, is_tied=True)
    tokens = torch.randint(shape.vocabulary, (1, PROMPT_TOKENS))
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(floats, path := Path(folder, "model.gguf"))
        for weights, activations in SCHEMES:
            name = f"{weights} by {activations or 'float32'}"
            model = copy.deepcopy(floats)
            convert(model, weights, activations)
            model.forward = torch.compile(model.forward, backend="fewbits", dynamic=False)

            require(decodes_alike(model, floats, tokens[:, :1], NEW_TOKENS, _STATIC), name)
            side = generating(f"generate, {name}", model, tokens[:, :1], NEW_TOKENS, **_STATIC)
            yield _row(side, path, 0, NEW_TOKENS)

            side = prefilling(f"prefill, {name}", model, tokens)
            require(prefills_alike(side, model, floats, tokens), name)
            yield _row(side, path, PROMPT_TOKENS, 0)


def _row(ours: Side, path: Path, prompt: int, new: int) -> Result:
    """The peer runs before us and after us, since clock rates drift."""
    before = _peer_seconds(path, prompt, new)
    (own,) = time_sides([ours], "cpu")
    peer = statistics.median(before + _peer_seconds(path, prompt, new))
    return against(ours.name, own / (new or 1), "llama.cpp", peer / (new or 1))


def _peer_seconds(path: Path, prompt: int, new: int) -> list[float]:
    flags = {"-m": path, "-p": prompt, "-n": new, "-t": torch.get_num_threads(), "-r": 4}
    command = ["llama-bench", "-o", "json", *(str(x) for pair in flags.items() for x in pair)]
    (test,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return [each / 1e9 for each in test["samples_ns"]]


def write_gguf(model: Any, path: Path) -> None:
    """Writes a model with tied embeddings and no vocabulary, whose matrices are all Q4_0."""
    import gguf

    config, kind = model.config, gguf.GGMLQuantizationType.Q4_0
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        own = f"{names.get_name(name.removesuffix('.weight'))}.weight"
        if weight.dim() == 1:
            writer.add_tensor(own, weight.numpy())
        else:
            writer.add_tensor(own, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
