"""`fewbits bench` times the kernels."""

import argparse

from .. import _bench
from . import options

HELP = "Time the kernels beside their peers."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite",
        nargs="*",
        type=str.lower,
        help=f"Run these suites, or by default all of them: {', '.join(_bench.SUITES)}.",
    )
    options.add_json(parser)
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    for suite in arguments.suite:
        if suite not in _bench.SUITES:
            raise ValueError(f"there is no suite {suite!r}; there are: {', '.join(_bench.SUITES)}")
    _bench.run(arguments.suite or [*_bench.SUITES], options.devices(arguments), arguments.json)
    return 0
