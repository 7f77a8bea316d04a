"""`fewbits cache` manages the disk store of GPU kernels."""

import argparse
import json
from typing import TypedDict

import torch

from .._runtime import compile_all, format_size, kernel_store_counts, progress_bar, store, target_of
from .._workloads.rehearsal import Rehearsal
from .._workloads.workload import blaming
from ..gemm._gpu.choice import CHIPS, chip_of
from ..gemm._gpu.ranges import USUAL_ENDS
from . import options, workload_options

HELP = "Show, clear or warm the disk store of GPU kernels."
_WARM_HELP = "Compile the kernels of layers, convolutions or a model ahead. This needs no GPU."


class Summary(TypedDict):
    """The state of the store. `fault` says why new kernels would not be kept there."""

    folder: str | None
    entries: int
    most_entries: int
    bytes: int
    most_bytes: int
    fault: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    parser.set_defaults(action=_show)
    actions = parser.add_subparsers(metavar="ACTION")
    show = actions.add_parser(
        "show", help="Say where it is and what it holds. This is the default."
    )
    show.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="Print JSON.")
    clear = actions.add_parser("clear", help="Remove its kernels and the results of tuning.")
    clear.set_defaults(action=_clear)
    warm = actions.add_parser("warm", help=_WARM_HELP, description=_WARM_HELP)
    warm.set_defaults(action=_warm)
    workload_options.add_arguments(warm, f"1-{USUAL_ENDS[-1]}")
    warm.add_argument(
        "--arch",
        type=workload_options.column("arch"),
        help=f"Compile for one of {', '.join(map(str, CHIPS))}, instead of this machine's GPU.",
    )


def run(arguments: argparse.Namespace) -> int:
    arguments.action(arguments)
    return 0


def summary() -> Summary:
    folder = store.directory()
    fault = "there is no home folder, or FEWBITS_CACHE_DIR is off"
    try:
        files = [] if folder is None else store.files(folder)
    except OSError:
        files = []
    return {
        "folder": None if folder is None else str(folder),
        "entries": sum(file.is_entry for file in files),
        "most_entries": store.MOST_ENTRIES,
        "bytes": sum(file.size for file in files),
        "most_bytes": store.byte_limit(),
        "fault": fault if folder is None else store.fault(folder),
    }


def described(found: Summary) -> list[str]:
    held = (
        f"{found['entries']} of {found['most_entries']} entries, "
        f"{format_size(found['bytes'])} of {format_size(found['most_bytes'])}"
    )
    lines = [found["folder"], held] if found["folder"] else []
    return lines + [f"new kernels stay in memory: {found['fault']}"] * bool(found["fault"])


def _show(arguments: argparse.Namespace) -> None:
    print(json.dumps(summary(), indent=2) if arguments.json else "\n".join(described(summary())))


def _clear(_: argparse.Namespace) -> None:
    folder = store.directory()
    removed = [] if folder is None else store.clear(folder)
    print(f"removed {len(removed)} files, {format_size(sum(file.size for file in removed))}")


def _rows_text(rows: tuple[range, ...]) -> str:
    return ", ".join(f"{each[0]}-{each[-1]}" if each[1:] else str(each[0]) for each in rows)


def _warm(arguments: argparse.Namespace) -> None:
    if fault := summary()["fault"]:
        raise RuntimeError(f"there is no store to warm: {fault}")
    if arguments.arch is None and (torch.version.hip or not torch.cuda.is_available()):
        raise ValueError(
            "there is no GPU here that runs these kernels, so name one with --arch: any of "
            f"{list(CHIPS)}"
        )
    chip = CHIPS[arguments.arch] if arguments.arch else chip_of(torch.cuda.current_device(), None)
    workloads = list(dict.fromkeys(workload_options.workloads(arguments, {})))
    workload_options.load_tuning(arguments)
    rehearsal = Rehearsal(chip, reads_notes=arguments.tuning is not None)
    with progress_bar(len(workloads), "layers") as bar:
        for workload in workloads:
            with blaming(workload.origin):
                rehearsal.add(workload)
            bar.update()
    workload_options.note_skipped_choices(rehearsal.notes)
    kernels, target = list(rehearsal.sources), target_of(chip.capability)
    before = kernel_store_counts().compiles
    compile_all(kernels, target)
    compiled = kernel_store_counts().compiles - before
    for rows in dict.fromkeys(_rows_text(each.rows) for each in workloads if each.rows):
        print(f"rows: {rows}")
    print(f"{len(kernels)} kernels for {target}: {compiled} compiled, the rest were there")
