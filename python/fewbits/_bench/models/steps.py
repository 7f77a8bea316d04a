"""Times a step of decoding with each block compiled. A GPU replays the step as one graph."""

import time
from collections.abc import Iterator

import torch

from ..._runtime.timing import Side, time_sides
from ...nn import convert
from ..harness import Result, against, require
from . import llama
from .checks import are_close, decoded

SCHEMES = ("int4:128", "nvfp4")


def rows(shape: llama.Shape, device: str, backend: str = "fewbits") -> Iterator[Result]:
    token = torch.ones(1, dtype=torch.long, device=device)
    floats = llama.random_model(shape, device)
    for scheme in SCHEMES:
        torch.compiler.reset()
        # One block is enough to check, and it compiles the kernels that converting needs.
        short = llama.random_model(shape._replace(blocks=1), device)
        convert(short, scheme)
        expected = decoded(short)(token)
        _compile_blocks(short, backend)
        require(are_close(short(token), expected, 0.03), scheme)

        model = llama.random_model(shape, device)
        start = _clock(device)
        summary = convert(model, scheme)
        yield Result(f"converting to {scheme}", seconds=_clock(device) - start)
        saving = summary.bytes_before / summary.bytes_after
        yield Result(f"memory, {scheme}", saving, "bfloat16")

        _compile_blocks(model, backend)
        _compile_blocks(floats, backend)
        sides = [_step(scheme, model, token), _step("bfloat16", floats, token)]
        ours, theirs = time_sides(sides, device)
        yield against(f"a token, {scheme}", ours, "bfloat16", theirs)


def _compile_blocks(model: llama.Model, backend: str) -> None:
    for block in model.blocks:
        block.compile(fullgraph=True, dynamic=False, backend=backend)


def _step(name: str, model: llama.Model, token: torch.Tensor) -> Side:
    return Side(name, lambda _: model(token))


def _clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
