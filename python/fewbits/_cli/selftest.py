import argparse

from ..test import _selftest
from . import options

HELP = "check the kernels on this machine"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    return int(not _selftest.run(options.devices(arguments)))
