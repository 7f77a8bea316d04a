"""`fewbits selftest` checks the kernels."""

import argparse
import re

from .._formats.grammar import element_format
from ..test import _exhaustive, _selftest
from . import options

HELP = "Check the kernels on this machine."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument(
        "--exhaustive",
        nargs="*",
        metavar="FORMAT",
        help="Instead, cast every float32 in every deterministic rounding mode. Name any of "
        f"{', '.join(_exhaustive.FORMATS)}, or none for all of them.",
    )
    parser.add_argument(
        "--part",
        type=_part,
        metavar="I/N",
        help=f"Check only share I of N of those inputs. N may be up to {_exhaustive.SLICES}.",
    )


def run(arguments: argparse.Namespace) -> int:
    devices = options.devices(arguments)
    if arguments.exhaustive is None:
        if arguments.part:
            raise ValueError("--part needs --exhaustive")
        return int(not _selftest.run(devices))
    formats = [str(element_format(name)) for name in arguments.exhaustive]
    for name in formats:
        if name not in _exhaustive.FORMATS:
            raise ValueError(f"--exhaustive takes {', '.join(_exhaustive.FORMATS)}, not {name}")
    part, parts = arguments.part or (1, 1)
    return int(not _exhaustive.run(devices, formats or _exhaustive.FORMATS, part - 1, parts))


def _part(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= _exhaustive.SLICES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 1/64")
    return int(found[1]), int(found[2])
