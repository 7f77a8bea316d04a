"""Matches the `targets` of config groups to layers, and writes targets for given layers."""

import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence

import regex

from ..base import is_embedding

_REGEX = "re:"
# A file's patterns may be of any cost, so past these limits it is refused.
_MOST_CHARACTERS = 200_000
_SPARE_SECONDS = 2.0
_SECONDS_PER_ENTRY = 2e-4


class Matcher:
    """Finds a layer's target as the package does: by name, by sorted pattern, then by class."""

    def __init__(self, targets: Iterable[str], entries: int) -> None:
        """A file with more `entries` gets more time."""
        self._targets = set(targets)
        patterns = sorted(target for target in self._targets if target.startswith(_REGEX))
        self._seconds_left = _SPARE_SECONDS + entries * _SECONDS_PER_ENTRY
        self._patterns = {}
        for target in patterns:
            start = time.thread_time()
            self._patterns[target] = _compiled(target)
            self._spend(start, target)
        self._classes = sorted(t for t in self._targets if t.isidentifier() and t[0].isupper())

    def by_name(self, layer: str) -> str | None:
        if layer in self._targets:
            return layer
        start, found = time.thread_time(), None
        for target, pattern in self._patterns.items():
            try:
                if pattern.match(layer, timeout=_SPARE_SECONDS):
                    found = target
            except (TimeoutError, MemoryError):
                self._seconds_left = 0
            start = self._spend(start, target)
            if found:
                break
        return found

    def by_class(self, layer: str) -> list[str]:
        """Returns the classes that the layer may be of. A file has only its name to tell by."""
        return [name for name in self._classes if ("Embedding" in name) == is_embedding(layer)]

    @property
    def classes(self) -> Sequence[str]:
        return self._classes

    def _spend(self, start: float, target: str) -> float:
        now = time.thread_time()
        self._seconds_left -= now - start
        if self._seconds_left <= 0:
            raise ValueError(f"its patterns, such as {target!r:.60}, take too long to match")
        return now


def _compiled(target: str) -> "regex.Pattern[str]":
    source = target.removeprefix(_REGEX)
    if _unrolled_length(source) > _MOST_CHARACTERS:
        raise ValueError(f"its target {target!r:.60} is too large a regular expression")
    try:
        # The package's syntax is that of re, but only regex can give up on a match.
        re.compile(source)
        return regex.compile(source, cache_pattern=False)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"its target {target!r:.60} is no regular expression") from error


def _unrolled_length(source: str) -> float:
    """Returns a bound on a pattern's length once regex has written its repeats out."""
    # Comments and verbose mode could hide a repeat.
    if re.search(r"\(\?(#|[a-zA-Z-]*x)", source):
        return math.inf
    of_groups = re.findall(r"\)(?:\+|\{(\d+))", source)
    of_characters = re.findall(r"(?<!\))\{(\d+)", source)
    longest = max(map(float, of_characters), default=0) + 1
    return len(source) * longest * math.prod(float(count or 1) + 1 for count in of_groups)


def targets_for(
    group_of: Mapping[str, int | None], aliases: Mapping[str, Sequence[str]]
) -> dict[int, list[str]]:
    """Returns patterns for each group that match its layers, under all their names, and no others.

    A reader matches targets against its own modules, whose names may start otherwise than the
    file's. So each pattern is the shortest end of a name that tells its group from the rest.

    Args:
        group_of: the group of each layer in the file, or None if the layer is left as floats.
    """
    names = {alias: group for layer, group in group_of.items() for alias in aliases.get(layer, ())}
    parts_of = {tuple(name.split(".")): group for name, group in (names | dict(group_of)).items()}
    groups_with: dict[tuple[str, ...], set[int | None]] = {}
    for parts, group in parts_of.items():
        for start in range(len(parts)):
            groups_with.setdefault(parts[start:], set()).add(group)
    ends: dict[tuple[str, ...], int] = {}
    whole: dict[tuple[str, ...], int] = {}
    for parts, group in parts_of.items():
        if group is None:
            continue
        # A shorter end might also match a head that the loading class adds.
        index = next((at for at, part in enumerate(parts) if _is_index(part)), len(parts))
        starts = range(min(index, max(len(parts) - 2, 0)), -1, -1)
        end = next((parts[at:] for at in starts if len(groups_with[parts[at:]]) == 1), None)
        (whole if end is None else ends)[end or parts] = group
    ends = {
        end: group
        for end, group in ends.items()
        if not any(end[at:] in ends for at in range(1, len(end)))
    }
    return {
        group: [
            f"{_REGEX}{start}{pattern}$"
            for start, found in ((r"(.*\.)?", ends), ("", whole))
            for pattern in _merged([parts for parts in found if found[parts] == group])
        ]
        for group in set(group_of.values())
        if group is not None
    }


def _is_index(part: str) -> bool:
    return part.isascii() and part.isdigit()


def _merged(names: Sequence[tuple[str, ...]]) -> list[str]:
    """Returns patterns for exactly these names.

    Readers try each pattern on each module, so names that differ only in their indices share one.
    """
    rows: list[tuple[tuple[str, ...], ...]] = [tuple((part,) for part in name) for name in names]
    for at in reversed(range(max(map(len, rows), default=0))):
        choices: dict[tuple[tuple[str, ...], ...], list[str]] = {}
        for row in rows:
            if at < len(row) and _is_index(row[at][0]):
                choices.setdefault((*row[:at], (), *row[at + 1 :]), []).extend(row[at])
            else:
                choices[row] = []
        rows = [
            tuple(part or tuple(sorted(indices, key=lambda n: (len(n), n))) for part in row)
            for row, indices in choices.items()
        ]
    return [
        r"\.".join(re.escape(part[0]) if len(part) == 1 else f"({'|'.join(part)})" for part in row)
        for row in rows
    ]
