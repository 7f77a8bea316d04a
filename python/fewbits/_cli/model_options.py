"""Options of the commands that take a model."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from ..nn._checkpoints.reading import Checkpoint
from ..nn._checkpoints.source import locate

_NO_BARS = "HF_HUB_DISABLE_PROGRESS_BARS"


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="Read this safetensors file, model folder, or OWNER/NAME on the Hugging Face Hub.",
    )


def add_skip(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--skip",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="Leave out the layers that match.",
    )


def add_choice_of_layers(parser: argparse.ArgumentParser) -> None:
    add_skip(parser)
    parser.add_argument(
        "--embeddings", action="store_true", help="Include the embeddings and the output head."
    )


@contextlib.contextmanager
def opened(arguments: argparse.Namespace) -> Iterator[Checkpoint]:
    """Opens the model, and meanwhile silences other libraries, whose notes are for Python."""
    with contextlib.ExitStack() as undo:
        if not sys.stderr.isatty() and _NO_BARS not in os.environ:
            os.environ[_NO_BARS] = "1"
            undo.callback(os.environ.pop, _NO_BARS)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield Checkpoint(locate(arguments.model))


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the name is empty")
    return Path(os.path.expanduser(text))


def count(least: int, most: int) -> Callable[[str], int]:
    """Returns an argument type for the integers from `least` to `most`."""

    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return int(text)

    return whole_number
