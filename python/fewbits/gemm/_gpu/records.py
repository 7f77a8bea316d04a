"""Keeps what tuning chose, and prefers that to the cost model's choice.

A record names its problem in words, and its kernel by a plan's keywords. So it outlives a version
of fewbits, and the planner checks it again at each use.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..._native import runtime
from ..._ops import Axis, Constraints, Operand, Problem
from ..._runtime import store
from .choice import Choice, choose, search
from .family import Chip
from .keywords import constraints_of, fixed_by
from .ranges import range_of

# A problem's description has the first six of these, and any of the others that apply.
PROBLEM_FIELDS = (
    *("n", "k", "a", "b", "d", "layouts"),
    *("batch", "groups", "groups_along_k", "list", "patches", "c", "epilogue", "plan"),
)
_STORED = b"tuning records 1\n"

Json = dict[str, Any]


class Timing(NamedTuple):
    choices: Constraints  # These fix a kernel, and leave the other fields as they are by default.
    seconds: float | None


class Record(NamedTuple):
    chip: str
    arch: int
    m: tuple[int, int]  # It serves these counts of rows, and those between.
    problem: str  # This is the JSON of `described`.
    timings: tuple[Timing, ...]  # The first is the winner.
    origin: str = "tune()"

    @property
    def subject(self) -> tuple[object, ...]:
        """A later record of the same subject replaces this one."""
        return self[:4]


class Chosen(NamedTuple):
    choice: Choice
    notes: tuple[str, ...] = ()
    timings: tuple[Timing, ...] = ()


class Records:
    """Holds those of this process, the latest last. The store's serve other processes too."""

    def __init__(self, is_stored: bool) -> None:
        self._is_stored = is_stored
        self._own: dict[tuple[int, str], list[Record]] = {}

    def add(self, record: Record) -> None:
        others = self._own.get(key := (record.arch, record.problem), [])
        self._own[key] = [*(each for each in others if each.subject != record.subject), record]

    def keep(self, record: Record) -> None:
        """Adds a record, and stores it beside those of other chips for the same problem."""
        self.add(record)
        if self._is_stored:
            others = [each for each in self._stored(*record[1:4]) if each.chip != record.chip]
            store.write(_key(*record[1:4]), _payload([*others, record]))

    def matching(self, arch: int, m: tuple[int, int], problem: str) -> list[Record]:
        """Returns those for any of these rows, with the one that has precedence first."""
        own = self._own.get((arch, problem), [])
        overlapping = [each for each in own if each.m[0] <= m[1] and m[0] <= each.m[1]]
        return [*self._stored(arch, m, problem), *overlapping][::-1]

    def all(self) -> list[Record]:
        """Returns one record of each subject, with the ones that have precedence last."""
        payloads = store.payloads_starting_with(_STORED) if self._is_stored else ()
        stored = sorted(each for payload in payloads for each in _records_in(payload))
        own = {each.subject: each for records in self._own.values() for each in records}
        return [*(each for each in stored if each.subject not in own), *own.values()]

    def _stored(self, arch: int, m: tuple[int, int], problem: str) -> list[Record]:
        payload = store.read(_key(arch, m, problem)) if self._is_stored else None
        return _records_in(payload) if payload else []


held = Records(is_stored=True)


@contextlib.contextmanager
def set_aside(is_stored: bool = False) -> Iterator[None]:
    """Inside it, the records of this process are neither used nor changed."""
    global held
    before, held = held, Records(is_stored)
    try:
        yield
    finally:
        held = before


def chosen(problem: Problem, chip: Chip, constraints: Constraints, index: int) -> Chosen:
    """Returns the tuned kernel if a record has one that fits, and otherwise the cost model's.

    `index` is the GPU's. Where it is -1, a record of any chip with that architecture is taken.
    """
    notes = []
    for record in held.matching(chip.capability, _rows(problem), described(problem, constraints)):
        if index >= 0 and record.chip != (name := chip_name(chip, index)):
            found: Choice | str = f"it is for the {record.chip}, and this is the {name}"
        else:
            found = search(problem, chip, with_choices(constraints, record.timings[0].choices))
        if isinstance(found, Choice):
            # A record whose rows were edited has times that nobody measured for these.
            timings = record.timings if record.m == _rows(problem) else ()
            return Chosen(found, (f"{record.origin} chose this configuration",), timings)
        notes.append(f"the choice of {record.origin} is skipped: {found}")
    return Chosen(choose(problem, chip, constraints), tuple(dict.fromkeys(notes)))


def remember(
    problem: Problem, chip: Chip, constraints: Constraints, index: int, timings: Sequence[Timing]
) -> None:
    ranked = tuple(sorted(timings, key=lambda each: each.seconds or 0))
    name, text = chip_name(chip, index), described(problem, constraints)
    held.keep(Record(name, chip.capability, _rows(problem), text, ranked))


def with_choices(constraints: Constraints, choices: Constraints) -> Constraints:
    """The plan's own choices stand, even where a record has been edited to differ."""
    return constraints._replace(**fixed_by(choices) | fixed_by(constraints))


def chip_name(chip: Chip, index: int) -> str:
    is_whole = chip.multiprocessors == runtime.gpu(index).multiprocessors
    return torch.cuda.get_device_name(index) + f" ({chip.multiprocessors} SMs)" * (not is_whole)


def described(problem: Problem, constraints: Constraints) -> str:
    """Returns all that bears on the choice of a kernel, but for M. A bias costs next to nothing."""
    gather, read = problem.gather, [x.label if x else "number" for x in problem.inputs]
    plan = {
        name: getattr(value, "name", value)
        for name, value in constraints._asdict().items()
        if value is not None and value is not False and name != "arch"
    }
    epilogue = problem.expression and {
        "operations": " ".join(
            each.op.name.lower()
            for each in problem.expression.program.instructions
            if each.op.name not in ("Argument", "Constant")
        ),
        "inputs": read,
    }
    fields: Json = {
        "n": _one_or_all([problem.n, *(each.n for each in problem.siblings)]),
        "k": problem.k,
        "a": problem.a.label,
        # A plan's B is the transpose of a layer's weight, and they share a record.
        "b": problem.b.label.replace(":along0", "").replace(":axis1", ":axis0"),
        "d": _one_or_all([each.label for each in problem.results]),
        "layouts": _layouts(problem),
        "groups_along_k" if problem.grouped_along_k else "groups" if problem.grouped else "batch": (
            problem.parts if problem.parts > 1 or problem.has_offsets else None
        ),
        "list": problem.list_length or None,
        "patches": gather
        and {
            "of": "a" if gather.is_a else "b",
            "images": [each.extent for each in gather.axes],
            "taps": [each.taps for each in gather.axes],
            "stride": [each.step * each.divisor for each in gather.axes],
            "dilation": [each.tap_step for each in gather.axes],
        },
        "c": problem.c and problem.c.label,
        "epilogue": epilogue,
        "plan": plan or None,
    }
    return problem_text({name: value for name, value in fields.items() if value is not None})


def problem_text(fields: Json) -> str:
    """Returns the same text for the same fields, in whatever order they come."""
    ordered = json.loads(json.dumps(fields, sort_keys=True))
    return json.dumps({name: ordered[name] for name in PROBLEM_FIELDS if name in ordered})


def _one_or_all(values: Sequence[object]) -> object:
    return values if values[1:] else values[0]


def _layouts(problem: Problem) -> str:
    """Names them for A, B and D as CUTLASS does, where B is (K, N)."""

    def lies_in_rows(x: Operand) -> bool:
        values = x.values
        return values.row != Axis(values.element.width) or x.shape[-2] == 1

    rows = lies_in_rows(problem.a), not lies_in_rows(problem.b), lies_in_rows(problem.d)
    return " ".join("row" if each else "column" for each in rows)


def _rows(problem: Problem) -> tuple[int, int]:
    return range_of(problem.m) if problem.has_free_rows else (problem.m, problem.m)


def _key(arch: int, m: tuple[int, int], problem: str) -> bytes:
    return store.key_of(_STORED.decode(), str(arch), str(m), problem)


def _payload(records: Sequence[Record]) -> bytes:
    entries = [
        [*each.subject, [(fixed_by(x.choices), x.seconds) for x in each.timings]]
        for each in records
    ]
    return _STORED + json.dumps(entries).encode()


def _records_in(payload: bytes) -> list[Record]:
    """Returns none if another version of fewbits wrote choices that this one lacks."""
    try:
        return [
            Record(chip, arch, (m[0], m[1]), problem, tuple(_timing(*each) for each in timings))
            for chip, arch, m, problem, timings in json.loads(payload[len(_STORED) :])
        ]
    except (TypeError, ValueError):
        return []


def _timing(choices: Json, seconds: float) -> Timing:
    return Timing(constraints_of(choices, "a record"), seconds)
