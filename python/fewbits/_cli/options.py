"""Options that several commands share."""

import argparse

import torch


def add_device(parser: argparse.ArgumentParser, default: str = "each one that is present") -> None:
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda"),
        type=str.lower,
        help=f"Run on this device. The default is {default}.",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON instead of tables.")


def add_encoding(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--encoding",
        help=f"Read {what} in this encoding, if it is not UTF-8 and has no byte-order mark.",
    )


def devices(arguments: argparse.Namespace) -> list[str]:
    """Returns the device that --device names, or else all that are present."""
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if arguments.device not in (None, *present):
        raise ValueError("--device cuda needs an NVIDIA GPU and a CUDA build of torch")
    return [arguments.device] if arguments.device else present
