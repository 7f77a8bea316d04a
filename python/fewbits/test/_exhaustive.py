"""`fewbits selftest --exhaustive`: every float32, cast to every named format in every fixed mode.

The reference knows only a format's list of values, and shares nothing with the kernels. Its result
can change only next to a value or a midpoint, so it is worked out at those probes alone. A result
that matches at each probe, and changes no more often than the reference does, matches everywhere.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .._formats import ALIASES, F32, NAMED, Format, Scheme
from .._formats.names import element_format
from .._tensor import fake_quantize
from .._tensor.quantize import quantize

FORMATS = tuple(
    dict.fromkeys(
        str(element_format(name))
        for name in (*NAMED, *ALIASES, "int8", "uint8", "int4", "uint4", "fixed8.6")
    )
)
# These are all the rounding modes that the reference knows, which leaves out only stochastic.
MODES = ("nearest_even", "nearest_away", "nearest_up", "toward_zero", "up", "down", "odd")
SLICES = 4096
_LENGTH = 2**32 // SLICES
_JOINED_ON_A_GPU = 64


def run(devices: Sequence[str], formats: Sequence[str], part: int = 0, parts: int = 1) -> bool:
    """Checks every `parts`-th slice of the inputs, and returns whether all of them passed.

    It prints a row for each format and device.
    """
    starts = range(-(2**31), 2**31, _LENGTH)[part::parts]
    print(f"{len(starts) * _LENGTH:,} of the 2^32 inputs, in {len(MODES)} rounding modes")
    failures = 0
    for name in formats:
        for device in devices:
            # A GPU waits for the host after each slice, so it takes longer ones.
            joined = _JOINED_ON_A_GPU if device != "cpu" and parts == 1 else 1
            slices = starts[::joined], joined * _LENGTH
            found = (faults(element_format(name), mode, device, *slices) for mode in MODES)
            fault = next((fault for each in found for fault in each), None)
            print(f"  {name:<14}{device:<6}{f'FAILED: {fault}' if fault else 'ok'}", flush=True)
            failures += bool(fault)
    return not failures


def faults(
    element: Format, mode: str, device: str, starts: Sequence[int], length: int = _LENGTH
) -> Iterator[str]:
    """Yields a message for each fault in the slices that start at these bit patterns."""
    scheme, steps = Scheme(element), torch.arange(length, dtype=torch.int32, device=device)
    reference = None if element == F32 else Reference(element, mode)
    bits, y, packed = torch.empty_like(steps), torch.empty_like(steps), torch.empty_like(steps)
    x = bits.view(torch.float32)
    q = quantize(x.zero_(), scheme)
    for start in starts:
        torch.add(steps, start, out=bits)
        fake_quantize(x, scheme, rounding=mode, overflow="saturate", out=y.view(torch.float32))
        quantize(x, scheme, rounding=mode, overflow="saturate", out=q)
        q.dequantize(out=packed.view(torch.float32))
        # NaNs end each half of the patterns. Packing need not keep them.
        numbers = min(max(0x7F800001 - (start & 0x7FFFFFFF), 0), length)
        where = f"{mode}, from {start % 2**32:#010x}"
        if not y[numbers:].view(torch.float32).isnan().all():
            yield f"{where}: a NaN was lost"
        if numbers == 0:
            continue
        if _differences(y[:numbers], packed[:numbers]):
            yield f"{where}: quantize differs from fake_quantize"
        if reference is not None:
            fault = reference.fault(start, y[:numbers])
        else:
            kept = x[:numbers].clamp(F32.min, F32.max).view(torch.int32)
            fault = "a value changed" if _differences(y[:numbers], kept) else None
        if fault:
            yield f"{where}: {fault}"


class Reference:
    """Rounds by searching a format's sorted list of values."""

    def __init__(self, element: Format, mode: str) -> None:
        by_code = np.array(element.values)
        finite = np.flatnonzero(np.isfinite(by_code))
        self._values, first = np.unique(by_code[finite] + 0.0, return_index=True)
        self._codes, self._mode = finite[first], mode
        self._keeps_sign = bool(np.any(np.signbit(by_code) & (by_code == 0)))
        turns = np.concatenate([self._values, (self._values[:-1] + self._values[1:]) / 2])
        nearest = turns.astype(np.float32).view(np.int32).astype(np.int64)
        # Each zero starts a slice, so the pattern after it needs a probe of its own.
        after_zeros = [-(2**31) + 1, 1]
        self._probes = np.sort(np.concatenate([nearest - 1, nearest, nearest + 1, after_zeros]))

    def rounded(self, x: np.ndarray) -> np.ndarray:
        values, mode = self._values, self._mode
        inside = np.clip(x.astype(np.float64), values[0], values[-1])
        rank = np.minimum(np.searchsorted(values, inside, "right") - 1, len(values) - 2)
        below, above, lower, upper = values[rank], values[rank + 1], *self._codes[[rank, rank + 1]]
        if mode.startswith("nearest"):
            middle = (below + above) / 2
            is_upper_even = np.where(lower % 2 == upper % 2, upper < lower, upper % 2 == 0)
            on_tie = {"nearest_even": is_upper_even, "nearest_away": middle > 0}.get(mode, True)
            goes_up = (inside > middle) | ((inside == middle) & on_tie)
        else:
            is_upper_odd = np.where(lower % 2 == upper % 2, above >= -below, upper % 2 == 1)
            # In a table with no zero, the neighbours may lie on both sides of it.
            is_upper_smaller = above <= -below
            is_up = {"toward_zero": is_upper_smaller, "odd": is_upper_odd}.get(mode, mode == "up")
            goes_up = (inside == above) | (is_up & (inside > below))
        result = np.where(goes_up, above, below)
        return (np.copysign(result, x) if self._keeps_sign else result).astype(np.float32)

    def fault(self, start: int, y: torch.Tensor) -> str | None:
        """Returns the first fault in `y`, the results' bits for the patterns from `start` on."""
        last = start + len(y) - 1
        inner = self._probes[slice(*np.searchsorted(self._probes, [start, last]))]
        probes = np.concatenate([[start], inner, [last]])
        x = probes.astype(np.int32).view(np.float32)
        expected = self.rounded(x).view(np.int32)
        steps = expected[1:] != expected[:-1]
        assert (np.diff(probes)[steps] == 1).all(), "each step must lie between adjacent probes"
        found = y[torch.from_numpy(probes - start).to(y.device)].cpu().numpy()
        for wrong in np.flatnonzero(found != expected)[:1]:
            got, wanted = (float(each.view(np.float32)[wrong]) for each in (found, expected))
            return f"{float(x[wrong])!r} became {got!r}, not {wanted!r}"
        if _differences(y[1:], y[:-1]) != np.count_nonzero(steps):
            return "the result changes where the format has no step"
        return None


def _differences(a: torch.Tensor, b: torch.Tensor) -> int:
    # NumPy counts several times as fast as torch does on the CPU.
    return int(np.count_nonzero(a.numpy() != b.numpy()) if a.is_cpu else (a != b).sum())
