"""The `fewbits` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from .._runtime.version import __version__
from . import bench, cache, compare, doctor, formats, inspect, profile, quantize, selftest, wgsl
from .output import printable

# Each module has HELP, `add_arguments(parser)` and `run(arguments) -> int`.
COMMANDS = (bench, cache, compare, doctor, formats, inspect, profile, quantize, selftest, wgsl)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        status = int(arguments.command(arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as under `| head`. Without this, the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        print("fewbits:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fewbits", description="Low-precision kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fewbits {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.set_defaults(command=module.run)
    return parser
