"""Measures what a program waits for at first: compiling kernels, and planning for new sizes."""

import importlib.util
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from .._tensor.quantize import quantize
from ..gemm._functional import linear
from ..nn import convert
from .harness import Result, against
from .models import llama

DEVICES = ("cpu", "cuda")
_LENGTHS, _LONGEST, _NEW_TOKENS = 30, 2048, 8


def run(device: str) -> Iterator[Result]:
    yield from (new_rows(device, scheme) for scheme in (None, "int8:row"))
    if device == "cpu":
        return
    if not importlib.util.find_spec("transformers"):
        print("The model is left out: `pip install transformers` adds it", file=sys.stderr)
        return
    # This process already holds kernels.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool.submit(first_minute, device).result()


def new_rows(device: str, in_scheme: str | None) -> Result:
    """Returns how much more of the host's time the first call with an M takes than the second."""
    # A CPU's kernels run within the call, so there they must take next to no time.
    n, k, most = (4096, 4096, _LONGEST) if device == "cuda" else (8, 32, 256)
    w = quantize(torch.randn(n, k, device=device), "int8:row")
    x = torch.randn(most, k, dtype=torch.bfloat16, device=device)

    def seconds(rows: torch.Tensor) -> float:
        if rows.is_cuda:
            torch.cuda.synchronize()
        start = time.perf_counter()
        linear(rows, w, in_scheme=in_scheme)
        return time.perf_counter() - start

    # These load the kernels.
    known = [2**power for power in range(1, most.bit_length())]
    for m in reversed(known):
        seconds(x[:m])
    new = random.Random(0).sample([m for m in range(2, most) if m not in known], 200)
    extra = statistics.median(seconds(x[:m]) - seconds(x[:m]) for m in new)
    return Result(f"planning a new M, {in_scheme or 'plain'} input", seconds=extra)


def first_minute(device: str, shape: llama.Shape = llama.LLAMA_3_8B) -> Result:
    """Times converting a model, generating and new prompt lengths, from an empty store."""
    model = llama.from_transformers(shape, device, torch.bfloat16, is_tied=False)
    lengths = random.Random(0).sample(range(2, _LONGEST), 3 * _LENGTHS)

    def seconds(own_lengths: Sequence[int], weights: str | None = None) -> float:
        start = time.perf_counter()
        if weights:
            convert(model.get_submodule("model.layers"), weights)
        tokens = torch.ones(1, _LONGEST, dtype=torch.long, device=device)
        model.generate(tokens[:, :20], max_new_tokens=_NEW_TOKENS)
        for length in own_lengths:
            model(tokens[:, :length], logits_to_keep=1).logits.sum().item()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.no_grad():
        os.environ["FEWBITS_CACHE_DIR"] = folder
        # The first round pays for torch's own start.
        _, plain = seconds(lengths[::3]), seconds(lengths[1::3])
        packed = seconds(lengths[2::3], "int4:128")
    return against(f"convert, generate and {_LENGTHS} new lengths", packed, "bfloat16", plain)
