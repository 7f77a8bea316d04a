"""Times norms and SwiGLU into scaled schemes, beside a copy of the bytes that must move."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .._expressions import Expression
from .._quant import Options
from .._runtime.timing import Side, time_sides
from .._tensor.quantize import quantize
from .harness import Result, against, cold_copies, compare, copy_sides, require

DEVICES = ("cpu", "cuda")
# These are the widths of Llama-3-8B.
HIDDEN, INTERMEDIATE = 4096, 14336
ROWS = {"cpu": 512, "cuda": 8192}
SCHEMES: list[tuple[str, Options]] = [
    *(
        (name, Options())
        for name in ("e4m3:row", "int8:row", "e4m3:128", "mxfp8", "mxfp4", "int4:128")
    ),
    ("nvfp4", {"global_scale": 16 / 2688}),
    ("e4m3", {"scale": 16 / 448}),
]

Tensor = torch.Tensor


def _rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], gain, 1e-5)


def _layer_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], gain, bias)


def _add_and_norm(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    return _rms_norm(x + residual, gain), x + residual


class Work(NamedTuple):
    name: str
    prologue: Expression
    width: int
    # The function takes this many tensors of x's shape, and then this many rows.
    wholes: int
    rows: int
    schemes: list[tuple[str, Options]]


def works() -> list[Work]:
    return [
        Work("RMSNorm", Expression(_rms_norm), HIDDEN, 1, 1, SCHEMES),
        Work("SwiGLU", Expression(lambda g, u: F.silu(g) * u), INTERMEDIATE, 2, 0, SCHEMES),
        Work("LayerNorm", Expression(_layer_norm), HIDDEN, 1, 2, SCHEMES[:1]),
        Work("add and RMSNorm", Expression(_add_and_norm), HIDDEN, 2, 1, SCHEMES[:1]),
    ]


def run(device: str) -> Iterator[Result]:
    for work in works():
        copies = cold_copies(2 * ROWS[device] * work.width * work.wholes)
        arguments = [_arguments(work, ROWS[device], device) for _ in range(copies)]
        for scheme, options in work.schemes:
            yield _bandwidth(work, scheme, options, arguments)
    yield from _host_time(works()[0], device)


def _arguments(work: Work, rows: int, device: str) -> list[Tensor]:
    shapes = [(rows, work.width)] * work.wholes + [(work.width,)] * work.rows
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


def _fused(work: Work, scheme: str, options: Options, arguments: list[Tensor]) -> Any:
    found = quantize(arguments[0], scheme, prologue=work.prologue, inputs=arguments[1:], **options)
    return found if isinstance(found, tuple) else (found,)


def _is_right(work: Work, scheme: str, options: Options, arguments: list[Tensor]) -> bool:
    """Torch's float32 differs from ours in the last bits, which may change a rare code."""
    values = work.prologue(*(x.float() for x in arguments))
    expected = quantize(values[0] if isinstance(values, tuple) else values, scheme, **options)
    found = _fused(work, scheme, options, arguments)[0].dequantize(torch.float32)
    return bool(found.isclose(expected.dequantize()).float().mean() > 0.999)


def _bandwidth(work: Work, scheme: str, options: Options, arguments: list[list[Tensor]]) -> Result:
    moved = sum(x.nbytes for x in (*arguments[0], *_fused(work, scheme, options, arguments[0])))
    xs = [each[0] for each in arguments]
    # Each result is kept until its turn comes again, so that none is written in cache.
    kept: dict[int, object] = {}

    def fused(i: int) -> None:
        kept[i] = _fused(work, scheme, options, arguments[i])

    return compare(
        f"{work.name} into {scheme}{', given scale' * bool(options)}",
        Side("quantize", fused, moved),
        copy_sides(xs, [torch.empty_like(x) for x in xs], 2 * xs[0].nbytes),
        device=xs[0].device.type,
        check=lambda: _is_right(work, scheme, options, arguments[0]),
        copies=len(arguments),
    )


def _host_time(work: Work, device: str) -> Iterator[Result]:
    """Times calls on one row, whose kernels take less time than their launches."""
    x, *inputs = arguments = _arguments(work._replace(width=256), 1, device)
    require(_is_right(work, "e4m3:row", {}, arguments), f"{work.name} of one row")
    sides = [
        Side("no prologue", lambda _: quantize(x, "e4m3:row")),
        Side(
            "an Expression",
            lambda _: quantize(x, "e4m3:row", prologue=work.prologue, inputs=inputs),
        ),
        Side(
            "a bare function", lambda _: quantize(x, "e4m3:row", prologue=_rms_norm, inputs=inputs)
        ),
    ]
    bare, *times = time_sides(sides, "cpu")
    for side, seconds in zip(sides[1:], times, strict=True):
        yield against(f"host time with {side.name}", seconds, sides[0].name, bare)
