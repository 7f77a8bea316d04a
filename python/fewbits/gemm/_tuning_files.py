"""Writes the tuning records as a JSON file, and reads one back."""

import json
import json.decoder
import json.scanner
import os
import re
import warnings
from pathlib import Path
from typing import Any

from .._native import dtype
from .._ops import type_of
from .._runtime import integer, read_object, replacing
from . import _ahead
from ._gpu import records
from ._gpu.choice import CHIPS
from ._gpu.keywords import KEYWORDS, constraints_of, fixed_by
from ._gpu.records import PROBLEM_FIELDS, Json, Record, Timing

_MARK, _VERSION = "fewbits_tuning", 1
_REQUIRED = ("chip", "arch", "m", *PROBLEM_FIELDS[:6], "choices")
_FIELDS = (*_REQUIRED, *PROBLEM_FIELDS[6:], "microseconds")
_MOST_SIZE = 2**31


def save_tuning(path: str | os.PathLike[str]) -> int:
    """Writes every tuned choice that this process would use as JSON, and returns their count.

    Those are the winners of `tune`, in this process or in the disk store, and the records that
    `load_tuning` has read. Each names its chip, its problem and a range of M, and has one line.

    Args:
        path: the file to write. If it exists, it must be empty or a file of tuned choices, which
            is replaced.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "tuning.json")
    ...     fb.save_tuning(path) == fb.load_tuning(path)
    True
    """
    target = _path(path, "save_tuning")
    if target.is_file() and target.stat().st_size:
        try:
            _entries(target)
        except ValueError as error:
            raise FileExistsError(f"save_tuning: {error}, so it is not replaced") from None
    lines = [f"\n  {json.dumps(_entry(each))}" for each in records.held.all()]
    with replacing(target) as draft:
        draft.write_text(f'{{"{_MARK}": {_VERSION}, "records": [{",".join(lines)}\n]}}\n')
    return len(lines)


def load_tuning(path: str | os.PathLike[str]) -> int:
    """Has this process use the choices of a file from `save_tuning`, and returns their count.

    A record that cannot be read is skipped, with a warning that gives its line. One that is for
    another chip, or whose kernel no longer takes its problem, is skipped with a note in `explain`.

    Args:
        path: the file to read. Where its records overlap, the later one counts.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "tuning.json")
    ...     _ = path.write_text('{"fewbits_tuning": 1, "records": []}')
    ...     fb.load_tuning(path)
    0
    """
    source, count = _path(path, "load_tuning"), 0
    try:
        entries = _entries(source)
    except ValueError as error:
        raise ValueError(f"load_tuning: {error}") from None
    for number, entry in enumerate(entries, 1):
        place = f"line {entry.line}" if isinstance(entry, _Located) else f"record {number}"
        origin = f"{place} of {source.name!r}"
        try:
            records.held.add(_record(entry, origin))
        except (TypeError, ValueError) as error:
            warnings.warn(f"load_tuning: {error}, so it is skipped", stacklevel=2)
        else:
            count += 1
    _ahead.forget_plans()
    return count


def _path(path: object, function: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{function}: path is a {type(path).__name__}; it must be a str or a Path")
    return Path(path).expanduser()


def _entry(record: Record) -> Json:
    choices, seconds = record.timings[0]
    head = {"chip": record.chip, "arch": record.arch, "m": record.m, **json.loads(record.problem)}
    time = {} if seconds is None else {"microseconds": round(seconds * 1e6, 2)}
    return head | {"choices": fixed_by(choices)} | time


def _record(entry: object, origin: str) -> Record:
    if not isinstance(entry, dict):
        raise TypeError(f"{origin} is no JSON object")
    _check_names(entry, _FIELDS, origin)
    if missing := [name for name in _REQUIRED if name not in entry]:
        raise ValueError(f"{origin} lacks {missing[0]!r}")
    kinds = {
        "choices": dict,
        "microseconds": int | float,
        "n": int | list,
        "k": int,
        "d": str | list,
    }
    for name, kind in (kinds | dict.fromkeys(("chip", "a", "b", "layouts"), str)).items():
        if name in entry and not isinstance(entry[name], kind):
            raise TypeError(f"{origin}: {name} is {entry[name]!r:.60}, which has the wrong type")
    _check_names(entry["choices"], KEYWORDS, f"{origin}: choices")
    ends = entry["m"] if isinstance(entry["m"], list) else [entry["m"]] * 2
    if len(ends) != 2:
        raise ValueError(f"{origin}: m is {ends!r:.60}; it must be a count, or [least, largest]")
    least = integer(ends[0], f"{origin}: the least m", 1, _MOST_SIZE)
    m = least, integer(ends[1], f"{origin}: the largest m", least, _MOST_SIZE)
    seconds = entry["microseconds"] / 1e6 if "microseconds" in entry else None
    if seconds is not None and not seconds > 0:
        raise ValueError(f"{origin}: microseconds is {entry['microseconds']}; it must be positive")
    if not re.fullmatch("(row|column)( (row|column)){2}", entry["layouts"]):
        raise ValueError(f"{origin}: layouts must be three of the words row and column")
    for name in "abd":
        for label in entry[name] if isinstance(entry[name], list) else [entry[name]]:
            _check_label(label, f"{origin}: {name}")
    timing = Timing(constraints_of(entry["choices"], origin), seconds)
    arch = integer(entry["arch"], f"{origin}: arch", 80, 999)
    if arch not in CHIPS:
        raise ValueError(f"{origin}: arch is {arch}; it must be one of {list(CHIPS)}")
    return Record(entry["chip"], arch, m, records.problem_text(entry), (timing,), origin)


def _check_label(label: str, what: str) -> None:
    """A record is found by its text, so another name for the same type would never match."""
    if label in dtype.__members__:
        return
    try:
        found = type_of(label, what)
    except (TypeError, ValueError):
        raise ValueError(f"{what} is {label!r:.60}, which is no type or scheme") from None
    if label != (own := found.name if isinstance(found, dtype) else str(found)):
        raise ValueError(f"{what} is {label!r:.60}, where a record must have {own!r}")


def _check_names(fields: Json, known: tuple[str, ...], what: str) -> None:
    if unknown := [name for name in fields if name not in known]:
        raise ValueError(f"{what} has {unknown[0]!r:.60}, which is none of {', '.join(known)}")


class _Located(dict[str, Any]):
    """Is a JSON object that knows the line where it starts."""

    line: int


class _Decoder(json.JSONDecoder):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._seen, self._line = 0, 1
        # Only the scanner that is written in Python lets objects be parsed by another function.
        self.parse_object = self._located
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _located(self, state: tuple[str, int], *rest: object) -> tuple[_Located, int]:
        text, start = state
        line = self._line = self._line + text.count("\n", self._seen, start)
        self._seen = start
        fields, end = json.decoder.JSONObject(state, *rest)  # type: ignore[attr-defined]
        found = _Located(fields)
        found.line = line
        return found, end


def _entries(path: Path) -> list[object]:
    found = read_object(path, decoder=_Decoder)
    if _MARK not in found or not isinstance(found.get("records"), list):
        raise ValueError(f"{str(path)!r} is no file of tuned choices")
    if found[_MARK] != _VERSION:
        raise ValueError(f"{str(path)!r} has version {found[_MARK]!r:.20}, and not {_VERSION}")
    return list(found["records"])
