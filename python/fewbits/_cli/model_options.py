"""Options of the commands that take a model."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from ..nn._checkpoints.reading import Checkpoint
from ..nn._checkpoints.source import locate


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a safetensors file, a model's folder, or OWNER/NAME on the Hugging Face Hub",
    )


def add_choice_of_layers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--skip", nargs="+", action="extend", default=[], metavar="PATTERN", help="layers to leave"
    )
    parser.add_argument(
        "--embeddings", action="store_true", help="take the embeddings and the output head too"
    )


def checkpoint(arguments: argparse.Namespace) -> Checkpoint:
    # Its notes are for those who call it from Python. It reads this when it is imported.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    return Checkpoint(locate(arguments.model))


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the name is empty")
    return Path(os.path.expanduser(text))


def count(least: int, most: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return int(text)

    return whole_number
