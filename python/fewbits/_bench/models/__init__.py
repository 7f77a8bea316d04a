"""Times whole models with random weights. Each side of a row gets the same treatment."""

import importlib.util
import sys
from collections.abc import Iterator

from ..harness import Result
from . import compiled, eager, llama, llama_cpp, resnet, steps

DEVICES = ("cpu", "cuda")


def run(device: str) -> Iterator[Result]:
    if device == "cuda":
        yield from steps.rows(llama.LLAMA_3_8B, device)
    if not importlib.util.find_spec("transformers"):
        print("Its models are left out: `pip install transformers` adds them", file=sys.stderr)
        return
    if device == "cuda":
        yield from compiled.decoding_rows(llama.LLAMA_3_8B, device)
        yield from compiled.prefill_rows(llama.LLAMA_3_8B, device)
        yield from compiled.expert_rows(compiled.QWEN3_30B_BLOCKS, device)
    else:
        yield from eager.cpu_rows(llama.SMOLLM2_135M)
        yield from llama_cpp.rows(llama.SMOLLM2_135M)
    yield from resnet.rows(resnet.RESNET_50, device)
