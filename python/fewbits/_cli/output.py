"""Prints tables and JSON, and draws plots."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._runtime import replacing
from ..nn._conversion import summary
from ..nn._extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A plot carries this, so that a later one may replace it, and no other file.
_MARK = "drawn by fewbits"
_MARKING: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": _MARK}},
    **{kind: {"metadata": {"Creator": _MARK}} for kind in ("svg", "pdf")},
    **{kind: {"pil_kwargs": {"comment": _MARK}} for kind in ("jpg", "jpeg")},
}
_MOST_BYTES = 1 << 26


def printable(text: str) -> str:
    """Escapes what a terminal would obey or cannot show, since names come from files."""
    encoding = sys.stdout.encoding or "utf-8"
    return summary.printable(text).encode(encoding, "backslashreplace").decode(encoding)


def note(text: str) -> None:
    """Says something on standard error, so that JSON on standard output stays whole."""
    print(f"note: {printable(text)}", file=sys.stderr)


def print_table(
    heading: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)
) -> None:
    """Prints a table. Its columns are aligned right, except those whose index is in `left`."""
    lines = [[printable(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = enumerate(zip(line, widths, strict=True))
        print("  ".join(c.ljust(w) if at in left else c.rjust(w) for at, (c, w) in cells).rstrip())


def print_json(value: object) -> None:
    print(json_text(value))


def json_text(value: object) -> str:
    return json.dumps(_finite(value), indent=1)


def _finite(value: object) -> object:
    """Replaces infinity and NaN, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_plot(path: Path | None) -> None:
    """Refuses a bad --plot before the work starts, so that none of the work is lost."""
    if path is not None:
        check_file(path, "--plot", list(_MARKING), "plot", _MARK)
        require("matplotlib", "--plot", "plot")


def check_file(path: Path, flag: str, endings: Sequence[str], what: str, mark: str) -> None:
    """Refuses a path that cannot be written, or that holds a file which lacks `mark`."""
    if path.suffix[1:].lower() not in endings:
        raise ValueError(f"{flag} is {str(path)!r}, but must end in: {', '.join(endings)}")
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"{flag} is {str(path)!r}, which is a folder, or is in none")
    is_small = path.is_file() and path.stat().st_size <= _MOST_BYTES
    if os.path.lexists(path) and not (is_small and mark.encode() in path.read_bytes()):
        raise FileExistsError(
            f"{flag} is {str(path)!r}, which exists and is no {what} of ours: name another file"
        )
    if not all(os.access(x, os.W_OK) for x in (path.resolve().parent, path) if x.exists()):
        raise PermissionError(f"{flag} is {str(path)!r}, which you may not write")


@contextlib.contextmanager
def plotting(path: Path) -> Iterator["Axes"]:
    """Yields axes to draw on, and then saves the figure. It needs no display."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), dpi=150, layout="constrained")
    axes = figure.add_subplot()
    axes.grid(alpha=0.3)
    yield axes
    kind = path.suffix[1:].lower()
    check_plot(path)
    with replacing(path) as draft:
        figure.savefig(draft, format=kind, **_MARKING[kind])


def shortened(text: str, most: int = 40) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
