"""`fewbits quantize` makes a quantized checkpoint from another."""

import argparse
import contextlib
import dataclasses
import functools
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from .._runtime import parse_size, read_object
from ..nn._checkpoints.layouts import LAYOUTS
from ..nn._checkpoints.quantizing import quantize_checkpoint
from ..nn._checkpoints.writing import SHARD_BYTES
from ..nn._conversion.patterns import Rules
from . import model_options, options, output

HELP = "Quantize a checkpoint, or change its layout, one tensor at a time."

# Each is a pattern, and a scheme or None to leave its layers.
_Pairs = list[tuple[str, str | None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model(parser)
    add = parser.add_argument
    add(
        "output",
        metavar="OUTPUT",
        type=model_options.path,
        help="Write to this new folder or .safetensors file.",
    )
    add_rules = functools.partial(add, nargs="+", action="extend", metavar="[PATTERN=]SCHEME")
    add_rules(
        "--weights",
        default=[],
        help="Give each weight the scheme of the first pattern that matches, or else the bare one.",
    )
    add_rules("--activations", default=[], help="Choose the schemes of those layers' inputs alike.")
    add(
        "--plan",
        type=model_options.path,
        metavar="FILE",
        help="Follow a plan that `compare --budget BITS --json` printed.",
    )
    model_options.add_choice_of_layers(parser)
    add(
        "--layout",
        choices=LAYOUTS,
        type=str.lower,
        help="Write this layout. The default is fewbits.",
    )
    add(
        "--shard-size",
        type=_shard_size,
        default=SHARD_BYTES,
        metavar="SIZE",
        help="Start another file past this size. The default is 5GB.",
    )
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.weights or arguments.activations or arguments.plan or arguments.layout):
        raise ValueError("say what to do: give --weights SCHEME, --plan FILE or --layout LAYOUT")
    planned = _planned(arguments.plan) if arguments.plan else []
    rules = (
        Rules(_pairs(arguments.weights, planned), "--weights" if arguments.weights else "--plan"),
        Rules(_pairs(arguments.activations, []), "--activations"),
        Rules.of_patterns(arguments.skip, "--skip"),
    )
    # A plan names each layer that it wants.
    with_embeddings = arguments.embeddings or (not arguments.weights and bool(planned))
    with _cleaning_up_on_signals(), model_options.opened(arguments) as checkpoint:
        outcome = quantize_checkpoint(
            checkpoint,
            arguments.output,
            LAYOUTS[arguments.layout or "fewbits"],
            rules,
            with_embeddings,
            arguments.shard_size,
        )
    if arguments.json:
        others = {"left_files": outcome.left_files, "notes": outcome.notes}
        summary = dataclasses.asdict(outcome.summary)
        # This command folds nothing.
        del summary["folded"]
        output.print_json({"version": 1} | summary | others)
        return 0
    lines = str(outcome.summary).split("\n")
    if outcome.left_files:
        lines.append(f"files not copied: {', '.join(outcome.left_files)}")
    lines += [f"note: {note}" for note in outcome.notes]
    print("\n".join(map(output.printable, lines)))
    return 0


def _pairs(texts: list[str], planned: _Pairs) -> _Pairs:
    """Returns the rules in order: those with a pattern, those of the plan, and the bare scheme."""
    split = [text.rpartition("=") for text in texts]
    named: _Pairs = [(pattern, scheme) for pattern, sign, scheme in split if sign]
    bare = [("*", scheme) for _, sign, scheme in split if not sign]
    if len(bare) > 1:
        raise ValueError(f"{bare[0][1]!r} and {bare[1][1]!r} are both for every layer: give one")
    return [*named, *planned, *bare]


def _planned(path: Path) -> _Pairs:
    found = read_object(path, unique_keys=True)
    plan = found.get("plan", found)
    schemes = plan.values() if isinstance(plan, dict) else ()
    if not schemes or not all(isinstance(scheme, str | None) for scheme in schemes):
        raise ValueError(f"{str(path)!r} has no plan: write one with compare --budget BITS --json")
    return list(plan.items())


def _shard_size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is less than one byte")
    return size


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into SystemExit, so that the unfinished folder is removed."""

    def leave(number: int, _: FrameType | None) -> None:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(number) == signal.SIG_DFL:
                undo.callback(signal.signal, number, signal.signal(number, leave))
        yield
