"""Runs a list of cases, and shrinks the first one that fails. GEMMs and convolutions share it."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import torch

from .._results import Failure, Report
from ._subject import Fault, Subject
from ._trial import WRONG_VALUES, Trial

_Case = TypeVar("_Case", bound=tuple[object, ...])

# One size may shrink further once the others have.
_PASSES = 2
_MOST_REASONS = 3


class Cases(Protocol[_Case]):
    """One kind of case: how to run it, and what a smaller one is."""

    @property
    def keyword(self) -> str:
        """The argument of `check` that takes a list of them."""

    def run(self, subject: Subject, case: _Case, device: torch.device, seed: int) -> Trial: ...

    def plainer(self, case: _Case) -> Sequence[_Case]:
        """Returns the case without each of its features in turn."""

    def sparse(self, case: _Case) -> _Case:
        """Returns a case of the same depth, in which no tolerance hides a lost product."""

    def substitutes(self, case: _Case) -> Sequence[_Case]:
        """Returns cases to try if the plan refuses this one, the nearest first."""

    def sizes(self, case: _Case) -> Sequence[tuple[int, int]]:
        """Returns each size, with the number that it must be a multiple of."""

    def resized(self, case: _Case, index: int, size: int) -> _Case | None:
        """Returns the case with one of its sizes changed, or None if that makes no problem."""


class Search(Generic[_Case]):
    def __init__(
        self, cases: Cases[_Case], subject: Subject, device: torch.device, seed: int
    ) -> None:
        self._cases, self._subject, self._device = cases, subject, device
        self._seed = seed

    def run(
        self, cases: Sequence[_Case], fewest: int, *, chose_device: bool, chose_cases: bool
    ) -> Report:
        """Raises Failure at the first wrong result, and ValueError unless `fewest` cases run."""
        if not cases:
            raise ValueError(f"check: {self._cases.keyword} is empty, so nothing would be checked")
        kernels: list[str] = []
        refusals: list[tuple[_Case, str]] = []
        tried = set(map(repr, cases))

        def refusal_of(case: _Case) -> str | None:
            tried.add(repr(case))
            trial = self._trial(self._subject, case)
            if trial.fault:
                failure, cause = self._failure(case, trial, trial.fault, cases)
                raise failure from cause
            if not trial.refusal:
                kernels.append(trial.kernel)
            return trial.refusal

        for case in cases:
            if reason := refusal_of(case):
                refusals.append((case, reason))
                for other in () if chose_cases else self._cases.substitutes(case):
                    if repr(other) not in tried and not refusal_of(other):
                        break
        if len(kernels) < fewest:
            case, reason = refusals[-1]
            raise ValueError(f"check: the plan refuses {case}: {reason}")
        notes = self._subject.unchecked(self._device)
        for note in () if chose_device else notes:
            warnings.warn(f"check: there is no GPU, so it used the CPU. {note}", stacklevel=3)
        notes += _notes_on(refusals, len(cases), len(kernels))
        # A problem with an empty result needs no kernel.
        ran = tuple(each for each in dict.fromkeys(kernels) if not each.startswith("no kernel"))
        return Report(len(kernels), self._device, ran, notes)

    def _trial(self, subject: Subject, case: _Case) -> Trial:
        return self._cases.run(subject, case, self._device, self._seed)

    def _failure(
        self, first: _Case, trial: Trial, fault: Fault, every: Sequence[_Case]
    ) -> tuple[Failure, BaseException | None]:
        """Returns the error for the smallest case with that fault, and the kernel's own if any."""
        case, tried = first, {repr(first)}

        def fails(other: _Case | None) -> bool:
            nonlocal case, trial, fault
            if other is None or repr(other) in tried:
                return False
            tried.add(repr(other))
            found = self._trial(self._subject, other)
            if found.fault is None or found.fault.kind != fault.kind:
                return False
            case, trial, fault = other, found, found.fault
            return True

        is_slight = False
        # After a kernel has crashed, every call on its GPU raises, so the search ends there.
        with contextlib.suppress(RuntimeError):
            for _ in range(_PASSES):
                while any(map(fails, self._cases.plainer(case))):
                    pass
                for index in range(len(self._cases.sizes(case))):
                    self._shrink_size(case, index, fails)
            if fault.kind == WRONG_VALUES and (loose := self._subject.loosened()):
                # A few lost products look like a small error, except among sparse operands.
                probes = (case, first, *map(self._cases.sparse, (case, first)), *every)
                faults = (self._trial(loose, each).fault for each in probes)
                is_slight = not any(each and each.kind == WRONG_VALUES for each in faults)

        lines = [f"{self._subject} on {self._device} is wrong for {case}: {fault}"]
        if trial.kernel != str(self._subject):
            lines.append(f"It ran the {trial.kernel}.")
        if case is not first:
            lines.append(f"This case was shrunk from {first}.")
        if fault.__cause__ and self._subject.advice_on_exceptions:
            lines.append(self._subject.advice_on_exceptions)
        if is_slight:
            lines.append("The error is small. If TF32 or a 16-bit sum is meant, pass a tolerance.")
        lines.append(
            f"To run just this case, add {self._cases.keyword}=[{case!r}], seed={self._seed} to "
            "the check. This error's `operands` has its operands."
        )
        failure = Failure("\n".join(lines))
        failure.case, failure.operands = case, trial.operands
        failure.device, failure.kernel = self._device, trial.kernel
        return failure, fault.__cause__

    def _shrink_size(self, case: _Case, index: int, fails: Callable[[_Case | None], bool]) -> None:
        size, step = self._cases.sizes(case)[index]
        _least_size(size, step, lambda other: fails(self._cases.resized(case, index, other)))


def _notes_on(refusals: Sequence[tuple[object, str]], listed: int, ran: int) -> tuple[str, ...]:
    """Says how many of the listed cases were refused, and gives the commonest reasons."""
    if not refusals:
        return ()
    others = ran - (listed - len(refusals))
    head = f"The plan refused {len(refusals)} of the {listed} usual problems"
    head += f", and {others} nearby ones ran in their place." if others else "."
    # A refusal goes on to suggest other choices, which differ from case to case.
    reasons = [(reason.partition("; ")[0], case) for case, reason in refusals]
    examples = dict(reversed(reasons))
    counts = collections.Counter(reason for reason, _ in reasons).most_common(_MOST_REASONS)
    return head, *(f"It refused {x} ({why}), such as {examples[why]}." for why, x in counts)


def _least_size(size: int, step: int, fails: Callable[[int], bool]) -> int:
    """Returns a small multiple of `step` that fails, given that `size` is one that does.

    Kernels break at a tile's edge or just past it, so the powers of two and their successors come
    first. A bisection then finds any other threshold. Each try may compile a kernel, and there are
    at most three for each bit of `size`.
    """
    passing, failing = 0, size // step
    edges = {(1 << bit) + past for bit in range(failing.bit_length()) for past in (0, 1)}
    for count in sorted(edge for edge in edges if edge < failing):
        if fails(count * step):
            failing = count
            break
        passing = count
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if fails(middle * step):
            failing = middle
        else:
            passing = middle
    return failing * step


def device_of(given: torch.device | str | None) -> torch.device:
    """Returns the device with its index. The default is the current GPU, or else the CPU."""
    has_gpu = torch.cuda.is_available()
    if not isinstance(given, torch.device | str | int | None):
        advice = f". To give a function that dtype, pass a={given}" * isinstance(given, torch.dtype)
        raise TypeError(f"check: device is {given!r}; it must be a device, such as 'cuda'{advice}")
    try:
        device = torch.device(("cuda" if has_gpu else "cpu") if given is None else given)
    except RuntimeError as error:
        raise ValueError(
            f"check: device is {given!r}; it must be a device that is here, such as 'cpu'. The "
            "types of a function's operands go in the keywords a and b"
        ) from error
    if device.type == "meta" or (device.type == "cuda" and not has_gpu):
        reason = "no kernel runs there" if device.type == "meta" else "there is no GPU"
        raise ValueError(f"check: device is {device}, but {reason}")
    return torch.empty(0, device=device).device
