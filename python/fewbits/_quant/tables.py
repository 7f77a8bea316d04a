"""Works out, in exact arithmetic, what a search among a table's values needs."""

import math
from fractions import Fraction
from itertools import pairwise

import numpy as np

from .._formats import Table


def ranked_codes(table: Table) -> list[int]:
    """Returns the first code of each distinct finite value, in rising order of the values."""
    first_code: dict[float, int] = {}
    for code, value in enumerate(table.values):
        if math.isfinite(value):
            first_code.setdefault(value, code)
    return [first_code[value] for value in sorted(first_code)]


def thresholds(table: Table, rounding: str, dtype: type[np.floating]) -> list[float]:
    """Returns, for each rank, the least number of `dtype` that rounds to it or above."""
    found = [-math.inf]
    for lower, upper in pairwise(ranked_codes(table)):
        below, above = Fraction(table.values[lower]), Fraction(table.values[upper])
        middle = (below + above) / 2
        if rounding == "nearest_even":
            border, belongs_above = middle, (upper % 2, upper) < (lower % 2, lower)
        elif rounding in ("nearest_away", "nearest_up"):
            border, belongs_above = middle, rounding == "nearest_up" or middle >= 0
        elif rounding == "odd":
            goes_up = (upper % 2, abs(above)) >= (lower % 2, abs(below))
            border, belongs_above = (below, False) if goes_up else (above, True)
        elif rounding == "up" or (rounding == "toward_zero" and above <= 0):
            border, belongs_above = below, False
        elif rounding == "toward_zero" and below < 0:
            # Zero lies between the two, so the smaller magnitude takes the whole gap.
            border, belongs_above = (below, False) if above <= -below else (above, True)
        else:
            border, belongs_above = above, True
        found.append(_least_from(border, belongs_above, dtype))
    return found


def reach(table: Table, rounding: str) -> tuple[float, float]:
    """Returns the range of inputs that would not round to a further value past either end."""
    values = [table.values[code] for code in ranked_codes(table)]
    inward_low = rounding in ("up", "toward_zero", "odd")
    inward_high = rounding in ("down", "toward_zero", "odd")
    share_low = 1.0 if inward_low else 0.0 if rounding == "down" else 0.5
    share_high = 1.0 if inward_high else 0.0 if rounding == "up" else 0.5
    ends = [
        values[0] - share_low * (values[1] - values[0]),
        values[-1] + share_high * (values[-1] - values[-2]),
    ]
    largest = float(np.finfo(np.float32).max)
    least, most = np.clip(ends, -largest, largest).astype(np.float32).tolist()
    return least, most


def _least_from(border: Fraction, inclusive: bool, dtype: type[np.floating]) -> float:
    candidate = dtype(float(border))
    while (exact := Fraction(float(candidate))) < border or (exact == border and not inclusive):
        candidate = np.nextafter(candidate, dtype(np.inf))
    return float(candidate)
