"""`fewbits wgsl` exports a shader."""

import argparse

from ..webgpu import _export

HELP = "Print a scheme's WebGPU shader."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scheme", help="Print the shader of this scheme, such as nvfp4 or int8:row."
    )


def run(arguments: argparse.Namespace) -> int:
    print(_export.standalone(arguments.scheme), end="")
    return 0
