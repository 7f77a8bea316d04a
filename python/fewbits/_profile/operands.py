"""Random operands of a workload, what their product must be, and cold copies to time it on."""

import copy
import functools
import math
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F

from .._bench.harness import COLD_BYTES, cold_copies
from .._runtime import format_size
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from .._workloads.workload import Keywords, Workload
from ..nn._layers import kinds
from .bounds import error_bound

# More would take seconds to make and to capture in a graph.
_MOST_COPIES = 2048


def operations(workload: Workload, rows: int) -> int:
    if workload.is_transposed_convolution:
        # The zeros that a stride puts between the input's pixels are no work.
        return 2 * math.prod(workload.image) * math.prod(workload.shape[1:])
    return 2 * math.prod(workload.result_shape(rows)) * workload.depth


def moved_bytes(workload: Workload, rows: int) -> int:
    """Returns the least that a call must read and write."""
    return _read_bytes(workload, rows) + _result_bytes(workload, rows)


def _result_bytes(workload: Workload, rows: int) -> int:
    return math.prod(workload.result_shape(rows)) * workload.dtype.itemsize


def _read_bytes(workload: Workload, rows: int) -> int:
    a = workload.as_a(workload.empty(workload.input_shape(rows), "meta"))
    held = (workload.empty_weight("meta"), workload.empty_bias("meta"))
    weights, experts = sum(x.nbytes for x in held if x is not None), workload.experts or 1
    return a.nbytes + weights * min(rows, experts) // experts


def _copies(workload: Workload, rows: int) -> int:
    return min(cold_copies(_read_bytes(workload, rows)), _MOST_COPIES)


def is_cold(workload: Workload, rows: int) -> bool:
    """Says whether the copies together overflow the largest cache that we expect."""
    return 3 * _copies(workload, rows) * _read_bytes(workload, rows) >= COLD_BYTES


def check_memory(workload: Workload, rows: int, device: str) -> None:
    """Raises a ValueError if the device could not hold the tensors. It allocates nothing."""
    inputs, weights = math.prod(workload.input_shape(rows)), math.prod(workload.shape)
    experts = workload.experts or 1
    read = (inputs + weights * min(rows, experts) // experts) * workload.dtype.itemsize
    # The check holds the operands in float64, and four tensors of the result's size.
    checking = 16 * (inputs + weights) + 32 * math.prod(workload.result_shape(rows))
    timing = _copies(workload, rows) * (read + _read_bytes(workload, rows))
    needed = checking + timing + 2 * _result_bytes(workload, rows)
    if device == "cuda":
        held = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    else:
        held = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > held:
        raise ValueError(
            f"checking and timing it takes about {format_size(needed)}, but {device} has "
            f"{format_size(held)}"
        )


class Operands:
    """The rows of stacked experts are shared out evenly, among as many of them as can have one."""

    def __init__(self, workload: Workload, rows: int, device: str) -> None:
        self._workload, self._rows, self._device = workload, rows, device
        self._active = min(rows, workload.experts or 1)
        generator = torch.Generator(device).manual_seed(0)

        def random(like: torch.Tensor) -> torch.Tensor:
            return like.normal_(generator=generator)

        self._x = random(workload.empty(workload.input_shape(rows), device))
        self._a = workload.as_a(self._x)
        floats, bias = random(workload.empty(workload.shape, device)), workload.empty_bias(device)
        self._weight: torch.Tensor = (
            kinds.packed(floats, workload.packing)
            if workload.packing
            else workload.empty_weight(device).copy_(floats)
        )
        self._bias = None if bias is None else random(bias)
        self._floats = self._upright(floats)
        self.arguments = workload.arguments(self._a, self._weight, self._bias, self._offsets(0))

    def _upright(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the part of a plain weight that a call reads, with its outputs first."""
        weight = weight.mT if self._workload.kind.is_transposed else weight
        return weight[: self._active] if self._workload.experts else weight

    def _offsets(self, first: int) -> torch.Tensor | None:
        """Gives the rows to the experts from `first` on."""
        if not self._workload.experts:
            return None
        done = (torch.arange(self._workload.experts) + 1 - first).clamp(0, self._active)
        return (done * self._rows // self._active).to(self._device, torch.int32)

    def _in_torch(
        self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        workload = self._workload
        if workload.window:
            return workload.window.convolve(x, w, bias)
        if not workload.experts:
            return F.linear(x, w, bias)
        return x @ w.mT if bias is None else torch.baddbmm(bias[: len(w), None], x, w.mT)

    def judge(self, may_accumulate_fast: bool) -> Callable[[torch.Tensor], float]:
        """Returns a function for a result's largest error, as a share of the error allowed."""
        workload, scheme = self._workload, self._workload.in_scheme
        a = _values(quantize(self._x, scheme) if scheme else self._x)
        w, bias = self._upright(_values(self._weight)), self._bias
        bias = None if bias is None else bias.double()
        if (offsets := self._offsets(0)) is None:
            expected = self._in_torch(a, w, bias)
        else:
            parts = a.tensor_split(offsets[: self._active - 1].tolist())
            expected = torch.cat(
                [F.linear(x, w[i], bias if bias is None else bias[i]) for i, x in enumerate(parts)]
            )
        bound = error_bound(workload, a, w, expected, may_accumulate_fast)

        def error_of(result: torch.Tensor) -> float:
            if (result.shape, result.dtype) != (expected.shape, workload.dtype):
                return math.inf
            return ((result - expected).abs_() / bound).nan_to_num_(math.inf, math.inf).max().item()

        return error_of

    def cold_arguments(self) -> list[Keywords]:
        """Returns the arguments of calls that share no memory that they read."""
        workload, found = self._workload, []
        # Where few experts have rows, one stack has enough others for several calls.
        turns = (workload.experts or 1) // self._active
        for index in range(_copies(workload, self._rows)):
            if index % turns == 0:
                weight = copy.deepcopy(self._weight)
            offsets = self._offsets(index % turns * self._active)
            found.append(workload.arguments(copy.deepcopy(self._a), weight, self._bias, offsets))
        return found

    def cold_torch_calls(self) -> list[Callable[[], torch.Tensor]]:
        """Returns as many calls of torch, on floats. Each expert gets the same count of rows."""
        x = self._x
        if self._workload.experts:
            x = F.pad(x, (0, 0, 0, -self._rows % self._active)).unflatten(0, (self._active, -1))
        return [
            functools.partial(self._in_torch, x.clone(), self._floats.clone(), self._bias)
            for _ in range(_copies(self._workload, self._rows))
        ]


def _values(x: torch.Tensor) -> torch.Tensor:
    return x.dequantize(torch.float64) if isinstance(x, QuantizedTensor) else x.double()
