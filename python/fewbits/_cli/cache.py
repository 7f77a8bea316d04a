"""`fewbits cache` manages the disk store of GPU kernels."""

import argparse
import itertools
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import torch

from .._formats import scheme as parse
from .._ops import Call, Planned
from .._quant import record_kernels
from .._runtime import compile_kernel, format_size, kernel_store_counts, store, target_of
from .._tensor import fake_quantize
from .._tensor.quantize import quantize
from ..gemm._gpu.choice import CHIPS, chip_of
from ..gemm._gpu.family import Chip
from ..gemm._matmul import LINEAR
from ..gemm._nvidia import OnNvidia
from . import options

HELP = "Show, clear or warm the disk store of GPU kernels."


class Summary(TypedDict):
    """The state of the store. `fault` says why new kernels would not be kept there."""

    folder: str | None
    entries: int
    most_entries: int
    bytes: int
    most_bytes: int
    fault: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    parser.set_defaults(action=_show)
    actions = parser.add_subparsers(metavar="ACTION")
    show = actions.add_parser(
        "show", help="Say where it is and what it holds. This is the default."
    )
    show.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="Print JSON.")
    clear = actions.add_parser("clear", help="Remove its kernels and the results of tuning.")
    clear.set_defaults(action=_clear)
    warm = actions.add_parser("warm", help="Compile a layer's kernels ahead. This needs no GPU.")
    warm.set_defaults(action=_warm)
    warm.add_argument(
        "scheme", nargs="+", help="Compile for weights in these schemes, such as nvfp4."
    )
    warm.add_argument(
        "--input", metavar="SCHEME", help="Compile for an input in this scheme, instead of floats."
    )
    warm.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        default="bfloat16",
        type=str.lower,
        help="Give the plain tensors this dtype. The default is bfloat16.",
    )
    warm.add_argument(
        "--shape",
        nargs="+",
        type=_shape,
        default=[(4096, 4096)],
        metavar="NxK",
        help="Compile for weights of these shapes. The default is 4096x4096.",
    )
    warm.add_argument(
        "--rows",
        nargs="+",
        type=_extent,
        default=[1, 16, 128, 1024, 8192],
        metavar="M",
        help="Compile for inputs with these counts of rows. The default is 1 16 128 1024 8192.",
    )
    warm.add_argument("--bias", action="store_true", help="Compile for layers with a bias.")
    warm.add_argument(
        "--arch",
        type=_arch,
        help=f"Compile for one of {', '.join(map(str, CHIPS))}, instead of this machine's GPU.",
    )


def run(arguments: argparse.Namespace) -> int:
    arguments.action(arguments)
    return 0


def summary() -> Summary:
    folder = store.directory()
    fault = "there is no home folder, or FEWBITS_CACHE_DIR is off"
    try:
        files = [] if folder is None else store.files(folder)
    except OSError:
        files = []
    return {
        "folder": None if folder is None else str(folder),
        "entries": sum(file.is_entry for file in files),
        "most_entries": store.MOST_ENTRIES,
        "bytes": sum(file.size for file in files),
        "most_bytes": store.byte_limit(),
        "fault": fault if folder is None else store.fault(folder),
    }


def described(found: Summary) -> list[str]:
    held = (
        f"{found['entries']} of {found['most_entries']} entries, "
        f"{format_size(found['bytes'])} of {format_size(found['most_bytes'])}"
    )
    lines = [found["folder"], held] if found["folder"] else []
    return lines + [f"new kernels stay in memory: {found['fault']}"] * bool(found["fault"])


def _show(arguments: argparse.Namespace) -> None:
    print(json.dumps(summary(), indent=2) if arguments.json else "\n".join(described(summary())))


def _clear(_: argparse.Namespace) -> None:
    folder = store.directory()
    removed = [] if folder is None else store.clear(folder)
    print(f"removed {len(removed)} files, {format_size(sum(file.size for file in removed))}")


def _warm(arguments: argparse.Namespace) -> None:
    if fault := summary()["fault"]:
        raise RuntimeError(f"there is no store to warm: {fault}")
    if arguments.arch is None and (torch.version.hip or not torch.cuda.is_available()):
        raise ValueError(
            "there is no GPU here that runs these kernels, so name one with --arch: any of "
            f"{list(CHIPS)}"
        )
    chip = CHIPS[arguments.arch] if arguments.arch else chip_of(torch.cuda.current_device(), None)
    target, before = target_of(chip.capability), kernel_store_counts()
    with record_kernels() as sources:
        sources += _product_sources(arguments, chip)
    kernels = list(dict.fromkeys(sources))
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        list(pool.map(lambda source: compile_kernel(source, target), kernels))
    compiled = kernel_store_counts().compiles - before.compiles
    print(f"{len(kernels)} kernels for {target}: {compiled} compiled, the rest were there")


def _product_sources(arguments: argparse.Namespace, chip: Chip) -> Iterator[str]:
    """Yields the source of each product's kernels, and makes each quantizing call on the way.

    Tensors on the CPU describe a call as well as any, and their memory is never touched.
    """
    dtype = getattr(torch, arguments.dtype)
    for scheme, (n, k) in itertools.product(map(parse, arguments.scheme), arguments.shape):
        plain, bias = torch.empty(n, k, dtype=dtype), torch.empty(n, dtype=dtype)
        weight = quantize(plain, scheme)
        weight.dequantize()
        fake_quantize(plain, scheme)
        for m in arguments.rows:
            x = torch.empty(m, k, dtype=dtype)
            x = quantize(x, arguments.input) if arguments.input else x
            call = Call(x, weight, bias=bias if arguments.bias else None)
            problem = Planned(LINEAR, call, x.device).lowering.problem
            assert problem is not None
            yield from (
                each.source for each in OnNvidia(problem, chip, LINEAR.constraints, -1).launches()
            )


def _extent(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1 to 999999999")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    n, cross, k = text.lower().partition("x")
    if not cross:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 4096x4096")
    return _extent(n), _extent(k)


def _arch(text: str) -> int:
    found = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", text.lower())
    if not found or int(found[1] + found[2]) not in CHIPS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {list(CHIPS)}")
    return int(found[1] + found[2])
