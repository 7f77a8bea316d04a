"""The options with which `profile` and `cache warm` are given their workloads."""

import argparse
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

from .._formats import Scheme
from .._workloads import columns, sheets
from .._workloads.columns import Cells
from .._workloads.models import Model
from .._workloads.workload import Workload, blaming
from ..gemm import _tuning_files
from ..nn._conversion.patterns import Rules
from . import model_options, options, output
from .text import read_text

_USUAL_SHAPE = (4096, 4096)
_MOST_FAULTS = 20
# A CSV cell may have these marks between thousands. In a flag they would join two values into one.
_GROUPED_DIGITS = re.compile(r"[0-9][,\s'\u2019][0-9]")
# A list cannot be meant where a number would start with a zero, as in 4,096.
_THOUSANDS = re.compile(r"[0-9][,\s]0[0-9]{2}")

# It raises if a workload cannot be run.
Check = Callable[[Workload], None]


def column(name: str) -> Callable[[str], object]:
    """Returns the argument type for a flag that takes what a column does."""
    return _argument_type(columns.COLUMNS[name])


def _argument_type(parser: Callable[[str], object]) -> Callable[[str], object]:
    def parsed(text: str) -> object:
        try:
            value = parser(text)
            if _GROUPED_DIGITS.search(text):
                raise ValueError("it must be one value, with no separator between its digits")
            return value
        except ValueError as error:
            raise argparse.ArgumentTypeError(output.printable(f"{text!r:.80}: {error}")) from None

    return parsed


def _list_type(parser: Callable[[str], object]) -> Callable[[str], list[object]]:
    """Returns the argument type for values that commas or spaces separate."""
    one = _argument_type(parser)

    def parsed(text: str) -> list[object]:
        if _THOUSANDS.search(text):
            raise argparse.ArgumentTypeError(
                f"{text!r:.80}: commas and spaces separate values, so write thousands without them"
            )
        return [one(part) for part in text.replace(",", " ").split() or [text]]

    return parsed


class _ExtendByLists(argparse.Action):
    """Gathers the values of a flag whose every word gives a list."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Iterable[object]] | None,
        option_string: str | None = None,
    ) -> None:
        more = [value for word in values or () for value in word]
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), *more])


def add_arguments(parser: argparse.ArgumentParser, usual_rows: str) -> None:
    parser.set_defaults(usual_rows=tuple(map(columns.rows, usual_rows.split())))
    add = parser.add_argument
    add_list = functools.partial(add, nargs="+", action=_ExtendByLists, default=[])
    add(
        "scheme", nargs="*", metavar="SCHEME", help="Give the weights each of these, such as nvfp4."
    )
    add("--input", metavar="SCHEME", help="Quantize the input to this scheme.")
    add(
        "--dtype",
        type=column("dtype"),
        help="Give the plain tensors this dtype: bfloat16, float16 or float32. The default is "
        "bfloat16, or a model's own.",
    )
    add_list(
        "--shape",
        type=_list_type(columns.sizes("4096x4096", 2)),
        metavar="NxK",
        help="Take weights of these shapes. With no other work, the default is 4096x4096.",
    )
    add_list(
        "--rows",
        type=_list_type(columns.rows),
        metavar="M[-M]",
        help=f"Take inputs with these counts, or ranges, of rows. The default is {usual_rows}.",
    )
    add_list(
        "--conv",
        type=_list_type(columns.convolution),
        metavar="IMAGE:FILTERS",
        help="Take these convolutions, such as 8x64x56x56:128x3x3:stride=2:padding=1.",
    )
    add("--bias", action="store_true", help="Give those layers a bias.")
    add_list(
        "--csv",
        action="extend",
        type=model_options.path,
        metavar="FILE",
        help="Take the rows of these files. The other flags fill their blank cells.",
    )
    options.add_encoding(parser, "those files")
    add(
        "--model",
        help="Take the layers of this safetensors file, model folder, or OWNER/NAME on the Hub.",
    )
    model_options.add_skip(parser)
    add_list(
        "--image",
        type=_list_type(columns.COLUMNS["image"]),
        metavar="NxCxHxW",
        help="Find the sizes of the model's convolutions from inputs of these shapes.",
    )
    add(
        "--tuning",
        type=model_options.path,
        metavar="FILE",
        help="First load these tuned choices, which fewbits.save_tuning wrote.",
    )


def load_tuning(arguments: argparse.Namespace) -> None:
    if arguments.tuning:
        with warnings.catch_warnings(record=True) as skipped:
            warnings.simplefilter("always")
            _tuning_files.load_tuning(arguments.tuning)
        for each in skipped:
            output.note(str(each.message))


def note_skipped_choices(notes: Iterable[str]) -> None:
    """Prints those of the kernels' notes that say why a tuned choice was not taken."""
    for note in dict.fromkeys(notes):
        if note.startswith("the choice of "):
            output.note(note)


def workloads(
    arguments: argparse.Namespace, fixed: Cells, check: Check = lambda _: None
) -> list[Workload]:
    """Returns every workload, or raises a ValueError that has a line for each bad one.

    Args:
        fixed: the cells that the command's own flags give.
    """
    _check_flags(arguments)
    schemes = [_scheme("SCHEME", text) for text in arguments.scheme]
    given = {"dtype": arguments.dtype, "bias": arguments.bias or None}
    given["input"] = None if arguments.input is None else _scheme("--input", arguments.input)
    fixed = fixed | {name: value for name, value in given.items() if value is not None}
    rows = tuple(arguments.rows) or arguments.usual_rows
    found: list[Workload] = []
    faults: dict[str, None] = {}
    for origin, cells in _described(arguments):
        is_free = isinstance(cells, dict) and "weights" not in cells
        for scheme in schemes if schemes and is_free else [None]:
            try:
                with blaming(origin):
                    if isinstance(cells, ValueError):
                        raise cells
                    each = columns.workload_of({"weights": scheme} | fixed | cells, rows, origin)
                    check(each)
                found.append(each)
            except ValueError as error:
                faults[str(error)] = None
    if faults:
        more = [f"and {len(faults) - _MOST_FAULTS} more are wrong"] * (len(faults) > _MOST_FAULTS)
        raise ValueError("\n".join([*list(faults)[:_MOST_FAULTS], *more]))
    if arguments.model is not None:
        for each in _of_model(arguments, schemes, fixed, rows):
            with blaming(each.origin):
                check(each)
            found.append(each)
    if arguments.rows and all(each.rows is not rows for each in found):
        raise ValueError("--rows applies to nothing: each product has its own m, or an image")
    return found


def _scheme(flag: str, text: str) -> Scheme | None:
    with blaming(f"{flag} is {text!r:.60}"):
        return columns.scheme(text)


def _check_flags(arguments: argparse.Namespace) -> None:
    has_model, has_others = arguments.model is not None, _has_others(arguments)
    if not (arguments.scheme or arguments.input or has_model or has_others or arguments.rows):
        raise ValueError("say what to take: give a SCHEME, --shape, --conv, --csv or --model")
    for flag in ("skip", "image"):
        if getattr(arguments, flag) and not has_model:
            raise ValueError(f"--{flag} needs --model")
    if arguments.encoding and not arguments.csv:
        raise ValueError("--encoding needs --csv")
    if arguments.bias and has_model and not has_others:
        raise ValueError("--bias does not apply to --model, whose layers have their own")


def _has_others(arguments: argparse.Namespace) -> bool:
    return bool(arguments.shape or arguments.conv or arguments.csv)


def _described(arguments: argparse.Namespace) -> Iterator[tuple[str, Cells | ValueError]]:
    """Yields the cells of all that is not a model's, each with its origin."""
    has_work = _has_others(arguments) or arguments.model is not None
    for n, k in arguments.shape if has_work else [_USUAL_SHAPE]:
        yield f"--shape {n}x{k}", {"n": n, "k": k}
    for cells in arguments.conv:
        sizes = ("x".join(map(str, cells[name])) for name in ("image", "filters"))
        yield f"--conv {':'.join(sizes)}", cells
    for path in arguments.csv:
        found = list(sheets.read(read_text(path, arguments.encoding)))
        if not found:
            raise ValueError(f"{str(path)!r} has no rows under its header")
        yield from ((f"{str(path)!r}, line {line}", cells) for line, cells in found)


def _of_model(
    arguments: argparse.Namespace,
    schemes: list[Scheme | None],
    fixed: Cells,
    rows: tuple[range, ...],
) -> list[Workload]:
    skip = Rules.of_patterns(arguments.skip, "--skip")
    with model_options.opened(arguments) as checkpoint:
        model = Model(checkpoint, arguments.dtype, arguments.image)
    found = [
        columns.with_fixed(each, fixed)
        for scheme in schemes or [None]
        for each in model.workloads(scheme, fixed.get("input"), skip, rows)
    ]
    if names := list(model.without_sizes):
        output.note(
            f"{len(names)} convolutions, such as {names[0]!r}, are left out, since their sizes are "
            "not known: give --image, or name them with --conv"
        )
    if not found:
        remedy = "" if schemes or names else ": give a SCHEME to convert it to, such as int8:row"
        raise ValueError(f"{checkpoint.title} has no quantized layer to take{remedy}")
    if schemes and all(each.in_model and each.in_model.stored for each in found):
        raise ValueError(f"{checkpoint.title} is quantized already, so it takes no SCHEME")
    return found
