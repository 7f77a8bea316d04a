"""Shows the results of `fewbits profile` as a table, CSV, JSON or a roofline."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from .._bench import _duration, describe_machine
from .._profile.profiler import Profiler, Result
from .._runtime import replacing
from .._workloads import columns, sheets
from . import output

# A file of results carries this, so that a later one may replace it, and no other file.
_MARK = "fewbits profile results"
_MOST_LABELS = 24


def check_output(path: Path) -> None:
    output.check_file(path, "--output", ["csv", "json"], "file of results", _MARK)


class Report:
    def __init__(self, results: Sequence[Result], profiler: Profiler) -> None:
        self._results, self._device, self._roofline = results, profiler.device, profiler.roofline
        self._machine = describe_machine([self._device])
        self._title = self._machine.get("gpu", self._machine["cpu"])

    def _row(self, result: Result) -> dict[str, object]:
        return {
            **columns.cells_of(result.workload, result.rows),
            "device": self._title,
            "kernel": result.kernel,
            "is_right": result.timing is not None,
            "error": result.error,
            **(result.timing._asdict() if result.timing else {}),
        }

    def as_json(self) -> dict[str, object]:
        peaks = self._roofline.peaks
        return {
            "version": 1,
            "written_by": _MARK,
            "machine": self._machine,
            "gb_per_s": self._roofline.bandwidth / 1e9 if peaks else None,
            "tflops": {math: peak / 1e12 for math, peak in peaks.items()},
            "results": [self._row(each) for each in self._results],
        }

    def write(self, path: Path) -> None:
        if path.suffix.lower() == ".json":
            content = f"{output.json_text(self.as_json())}\n".encode()
        else:
            # A blank cell would take its scheme from the flags when the file is read again.
            usual = {"weights": "none", "input": "none", "written_by": _MARK}
            rows = [usual | self._row(each) for each in self._results]
            # Without a byte-order mark, Excel would not read it as UTF-8.
            content = sheets.written(rows).encode("utf-8-sig")
        check_output(path)
        with replacing(path) as draft:
            draft.write_bytes(content)

    def print(self) -> None:
        rows = [_table_row(each) for each in self._results]
        heading = [name for name in rows[0] if any(row[name] for row in rows)]
        words = ("name", "size", "weights", "input", "kernel", "choices", "limit")
        left = [index for index, name in enumerate(heading) if name in words]
        output.print_table(heading, [[row[name] for name in heading] for row in rows], left)
        if self._roofline.peaks:
            peaks = [f"{_number(x / 1e12)} TFLOP/s in {k}" for k, x in self._roofline.peaks.items()]
            ceilings = ", ".join([f"{_number(self._roofline.bandwidth / 1e9)} GB/s", *peaks])
            print(f"\nThe ceilings measured on {output.printable(self._title)}: {ceilings}.")
        if any(each.timing and not each.timing.is_cold for each in self._results):
            print("* The operands are so small that they may have stayed in cache.")
        if any(each.timing and each.timing.is_noisy for each in self._results):
            print("? The rounds of timing disagree. Run it again when the machine is idle.")

    def plot(self, path: Path) -> None:
        timed = [(each, each.timing) for each in self._results if each.timing]
        intensities = [1e3 * timing.tflops / timing.gb_per_s for _, timing in timed]
        peaks, markers = self._roofline.peaks, itertools.cycle("os^Dv<>P")
        with output.plotting(path) as axes:
            for color, (math, peak) in enumerate(peaks.items()):
                ridge = peak / self._roofline.bandwidth
                xs = [min(*intensities, ridge) / 2, ridge, 2 * max(*intensities, ridge)]
                ys = [min(x / ridge, 1) * peak / 1e12 for x in xs]
                axes.loglog(xs, ys, f"C{color}", label=f"{math}, {_number(peak / 1e12)} TFLOP/s")
            for index, ((result, timing), x) in enumerate(zip(timed, intensities, strict=True)):
                is_named = len(timed) <= _MOST_LABELS
                style = f"C{list(peaks).index(timing.math)}{next(markers) if is_named else 'o'}"
                # A label that starts with an underscore would be left out of the legend.
                label = f"{index + 1}: {_label(result)}" if is_named else None
                axes.plot(x, timing.tflops, style, label=label)
                if is_named:
                    axes.text(x, timing.tflops, f"  {index + 1}", fontsize=7, va="top")
            if timed:
                legend = axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7)
                for text in legend.get_texts():
                    text.set_parse_math(False)
            axes.set_xlabel("operations per byte")
            axes.set_ylabel("TFLOP/s")
            speed = f", {_number(self._roofline.bandwidth / 1e9)} GB/s" if timed else ""
            axes.set_title(output.printable(self._title + speed), parse_math=False)


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _label(result: Result) -> str:
    workload = result.workload
    parts = (
        output.shortened(workload.name, 28),
        output.shortened(columns.size_text(workload, result.rows), 32),
        output.shortened(str(workload.weights or ""), 16),
    )
    return output.printable(" ".join(filter(None, parts)))


def _table_row(result: Result) -> dict[str, str]:
    workload, timing = result.workload, result.timing
    cells = columns.cells_of(workload, result.rows)
    row = {
        "name": output.shortened(workload.name, 56),
        "size": columns.size_text(workload, result.rows),
        **{x: output.shortened(str(cells.get(x, cells["dtype"]))) for x in ("weights", "input")},
        "kernel": result.kernel,
        "choices": _choices_text(cells),
    }
    names = ("time", "torch", "speedup", "TFLOP/s", "GB/s", "roofline", "limit")
    if timing is None:
        return row | dict.fromkeys(names, "") | {"time": "WRONG"}
    figures = (
        _duration(timing.microseconds / 1e6) + "*" * (not timing.is_cold),
        _duration(timing.torch_microseconds / 1e6),
        f"{timing.speedup:.2f}x" + "?" * timing.is_noisy,
        _number(timing.tflops),
        _number(timing.gb_per_s),
        f"{timing.roofline:.0%}",
        "memory" if timing.limit == "memory" else timing.math,
    )
    return row | dict(zip(names, figures, strict=True))


def _choices_text(cells: dict[str, str | int | bool]) -> str:
    """Returns the tile, and the choices that are not the plainest."""
    plainest = {"stages": 1, "cluster": "1x1", "split_k": 1, "blocks_per_sm": 1}
    parts = [str(cells["tile"])] if "tile" in cells else []
    parts += [f"{x}={cells[x]}" for x, usual in plainest.items() if cells.get(x, usual) != usual]
    parts += [x for x in ("stream_k", "parallel_split_k", "fast_accum") if cells.get(x)]
    return " ".join(parts)
