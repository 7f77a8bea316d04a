"""Checks a plan over the problems that break kernels."""

from collections.abc import Iterable

import torch

from ..._runtime import integer
from ...conv import Conv, Conv2dProblemSize
from .._results import Report
from ..gemm._cases import EPILOGUES
from ..gemm._search import Search, device_of
from ..gemm._subject import Subject
from ._calls import ConvCases
from ._cases import Case, awkward_cases, case_of


def check(
    plan: Conv,
    device: torch.device | str | None = None,
    *,
    problems: Iterable[Conv2dProblemSize | Case] | None = None,
    seed: int = 0,
) -> Report:
    """Runs a plan on random operands of awkward sizes, and judges every element.

    Each element is compared with an int64 or float64 result, as `test.gemm.check` compares it. The
    first wrong result or exception is shrunk to a small case, and raised as a
    `fewbits.test.Failure`.

    Args:
        plan: the plan to test. It must not have a simulated accumulator.
        device: where to run it. The default is the current GPU, or the CPU if there is none.
        problems: problems to run, each with and without C and a bias. A `Case` runs alone. The
            default is a list with one to three dimensions, where a problem that the plan refuses
            gives way to a nearby one.
        seed: the seed of the random operands.

    Returns:
        The number of problems, as a `fewbits.test.Report` that names the device and the kernels.

    Example:
        >>> problem = fb.conv.Conv2dProblemSize((1, 5, 5, 8), (4, 3, 3, 8))
        >>> print(fb.test.conv.check(fb.conv.Conv(torch.int8, torch.int8), problems=[problem]))
        2
    """
    if not isinstance(plan, Conv):
        raise TypeError(f"check: plan is {plan!r}; it must be a fewbits.conv.Conv")
    if plan.accumulator is not None:
        raise ValueError("check: the plan has an accumulator, whose error has no useful bound")
    place, seed = device_of(device), integer(seed, "check: seed", 0, 2**63 - 1)
    if problems is None:
        cases, fewest = awkward_cases(plan), 1
    else:
        cases = [case for entry in problems for case in _cases_of(entry)]
        fewest = len(cases)
    search = Search(ConvCases(), Subject(plan), place, seed)
    return search.run(
        cases, fewest, chose_device=device is not None, chose_cases=problems is not None
    )


def _cases_of(entry: Conv2dProblemSize | Case) -> list[Case]:
    if not isinstance(entry, Case):
        return [case_of(entry, epilogue) for epilogue in (None, "scaled")]
    if entry.epilogue not in EPILOGUES:
        raise ValueError(
            f"check: an entry of problems is {entry!r}; its epilogue must be one of {EPILOGUES}"
        )
    return [entry]
