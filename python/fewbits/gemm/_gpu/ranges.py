"""Divides M into ranges. The kernels that are planned for a range's largest M serve all of it."""

import bisect

from ..._ops import LARGEST_EXTENT, Problem
from ..._quant import round_up


def end_of_range(m: int) -> int:
    """Returns the largest M of the range. Above 1024, it is at most an eighth more than `m`."""
    power = 1 << (m - 1).bit_length()
    unit = power if m <= 32 else 32 if m <= 128 else 64 if m <= 512 else max(power // 16, 128)
    return min(round_up(m, unit), LARGEST_EXTENT)


def range_of(m: int) -> tuple[int, int]:
    """Returns the least and the largest M of the range."""
    end = end_of_range(m)
    return bisect.bisect_left(range(end), end, lo=1, key=end_of_range), end


def to_end_of_range(problem: Problem) -> Problem:
    return problem.with_rows(end_of_range(problem.m)) if problem.has_free_rows else problem


def _ends_up_to(m: int) -> tuple[int, ...]:
    ends = [end_of_range(1)]
    while ends[-1] < m:
        ends.append(end_of_range(ends[-1] + 1))
    return tuple(ends)


# A layer plans these at its first call.
USUAL_ENDS = _ends_up_to(8192)
