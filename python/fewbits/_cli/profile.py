"""`fewbits profile` checks and times the kernels of given products."""

import argparse
import collections
import dataclasses
import itertools
import os
from collections.abc import Sequence

from .._profile.profiler import Profiler, Result, counts_of
from .._runtime import progress_bar
from .._workloads import columns
from .._workloads.workload import Workload, blaming
from ..gemm import _tuning_files
from ..nn._layers.kinds import Kind
from . import model_options, options, output, profile_report, workload_options

HELP = "Check the kernels of matrix products and convolutions, and time them beside torch."
_CHOICES = {
    "op_class": ("CLASS", "TensorOp"),
    "family": ("NAME", "mma.sync"),
    "tile": ("MxNxK", "128x128x64"),
    "stages": ("N", "4"),
    "cluster": ("MxN", "2x1"),
    "swizzle": ("NAME", "IdentitySwizzle8"),
    "split_k": ("N", "2"),
    "stream_k": ("yes|no", "no"),
    "stream_blocks": ("N", "132"),
    "parallel_split_k": ("yes|no", "yes"),
    "blocks_per_sm": ("N", "2"),
    "finish": ("NAME", "in_rows"),
    "arch": ("ARCH", "80"),
    "fast_accum": ("yes|no", "yes"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload_options.add_arguments(parser, "1 128 2048")
    add = parser.add_argument
    add(
        "--prequantized",
        action="store_true",
        default=None,
        help="Quantize the input before the call, so that only the product is timed.",
    )
    add(
        "--candidates",
        type=model_options.count(1, 1024),
        default=1,
        metavar="N",
        help="Time the N likeliest kernels of each product, and not only the chosen one.",
    )
    add("--tune", action="store_true", help="Tune each product first, and keep the choice.")
    add(
        "--save-tuning",
        type=model_options.path,
        metavar="FILE",
        help="Write the tuned choices to this .json file.",
    )
    add(
        "--output",
        type=model_options.path,
        metavar="FILE",
        help="Also write the results to this .csv or .json file.",
    )
    add("--plot", type=model_options.path, metavar="FILE", help="Draw the roofline in this file.")
    options.add_json(parser)
    options.add_device(parser, "the GPU if there is one")
    plans = parser.add_argument_group("choices", "Each fixes the plan's keyword of that name.")
    for name, (metavar, example) in _CHOICES.items():
        flag, kind = f"--{name.replace('_', '-')}", workload_options.column(name)
        if metavar == "yes|no":
            words = "Alone, it means yes."
            plans.add_argument(flag, type=kind, nargs="?", const=True, metavar=metavar, help=words)
        else:
            plans.add_argument(flag, type=kind, metavar=metavar, help=f"For example, {example}.")


def run(arguments: argparse.Namespace) -> int:
    device = options.devices(arguments)[-1]
    _check_flags(arguments, device)
    flags = {name: getattr(arguments, name) for name in (*columns.CHOICES, "prequantized")}
    fixed = {name: value for name, value in flags.items() if value is not None}
    profiler = Profiler(device, arguments.candidates, arguments.tune)
    workloads = _distinct(workload_options.workloads(arguments, fixed, profiler.check))
    if arguments.prequantized and not any(each.is_prequantized for each in workloads):
        raise ValueError("--prequantized needs a scheme as --input")
    if device == "cpu" and any(each.choices for each in workloads):
        output.note("the CPU has its own tiles, so the choices of a GPU's kernel are only checked")
    workload_options.load_tuning(arguments)
    work = [(each, rows) for each in workloads for rows in counts_of(each)]
    results: list[Result] = []
    with progress_bar(len(work), "products") as bar:
        for workload, rows in work:
            with blaming(workload.origin):
                results += profiler.results(workload, rows)
            bar.update()
    workload_options.note_skipped_choices(note for each in results for note in each.notes)
    report = profile_report.Report(results, profiler)
    if arguments.output:
        report.write(arguments.output)
    if arguments.save_tuning:
        _tuning_files.save_tuning(arguments.save_tuning)
    if arguments.plot:
        report.plot(arguments.plot)
    if arguments.json:
        output.print_json(report.as_json())
    else:
        report.print()
    if wrong := [each for each in results if each.timing is None]:
        raise RuntimeError(
            f"{len(wrong)} of {len(results)} kernels gave a wrong result, and were not timed. The "
            f"first is the {wrong[0].kernel} kernel of {wrong[0].workload.origin}"
        )
    return 0


def _check_flags(arguments: argparse.Namespace, device: str) -> None:
    if arguments.save_tuning and not arguments.tune:
        raise ValueError("--save-tuning needs --tune")
    for flag in ("tune", "tuning") if device == "cpu" else ():
        if getattr(arguments, flag):
            raise ValueError(f"--{flag} needs a GPU, since the CPU has no choices to tune")
    named = {"--output": arguments.output, "--plot": arguments.plot}
    named["--save-tuning"] = arguments.save_tuning
    written = [(flag, path) for flag, path in named.items() if path]
    read = [("--csv", path) for path in arguments.csv]
    for (flag, path), (other, its_path) in itertools.product(written, [*read, *written]):
        is_same = os.path.realpath(path) == os.path.realpath(its_path)
        if is_same and flag != other:
            raise ValueError(f"{flag} is {str(path)!r}, and so is {other}: name another file")
    if arguments.output:
        profile_report.check_output(arguments.output)
    if arguments.save_tuning:
        mark = _tuning_files._MARK
        output.check_file(arguments.save_tuning, "--save-tuning", ["json"], "tuning file", mark)
    output.check_plot(arguments.plot)


def _distinct(workloads: Sequence[Workload]) -> list[Workload]:
    """Keeps one of each group of a model's layers that are alike. A look-up is no product."""
    groups: dict[object, list[Workload]] = collections.defaultdict(list)
    for index, each in enumerate(workloads):
        if each.kind is not Kind.EMBEDDING:
            cells = columns.cells_of(dataclasses.replace(each, name=""), 0)
            groups[tuple(cells.items()) if each.in_model else index].append(each)
    if not groups:
        raise ValueError("the model's only quantized layers are embeddings, which multiply nothing")
    return [
        dataclasses.replace(first, name=f"{first.name} and {len(rest)} more") if rest else first
        for first, *rest in groups.values()
    ]
