"""The `fewbits` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

from . import _bench
from ._version import __version__
from .test import _selftest
from .webgpu import _export


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except (ValueError, RuntimeError, OSError) as error:
        print(f"fewbits: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fewbits", description="Low-precision kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fewbits {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    bench = commands.add_parser("bench", help="time the kernels beside their peers")
    bench.add_argument(
        "suite", nargs="*", type=str.lower, help=f"any of {', '.join(_bench.SUITES)} (default: all)"
    )
    bench.add_argument("--json", action="store_true", help="print JSON instead of tables")
    _add_device_option(bench)
    bench.set_defaults(command=_run_bench)

    selftest = commands.add_parser("selftest", help="check the kernels on this machine")
    _add_device_option(selftest)
    selftest.set_defaults(command=lambda arguments: not _selftest.run(_devices(arguments)))

    wgsl = commands.add_parser("wgsl", help="print a scheme's WebGPU shader")
    wgsl.add_argument("scheme", help="such as nvfp4 or int8:row")
    wgsl.set_defaults(command=_print_wgsl)
    return parser


def _add_device_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--device", choices=("cpu", "cuda"), type=str.lower, help="default: each that is present"
    )


def _devices(arguments: argparse.Namespace) -> list[str]:
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if arguments.device not in (None, *present):
        raise ValueError("--device cuda needs an NVIDIA GPU and a CUDA build of torch")
    return [arguments.device] if arguments.device else present


def _run_bench(arguments: argparse.Namespace) -> int:
    for suite in arguments.suite:
        if suite not in _bench.SUITES:
            raise ValueError(f"there is no suite {suite!r}; there are: {', '.join(_bench.SUITES)}")
    _bench.run(arguments.suite or _bench.SUITES, _devices(arguments), arguments.json)
    return 0


def _print_wgsl(arguments: argparse.Namespace) -> int:
    print(_export.standalone(arguments.scheme), end="")
    return 0
