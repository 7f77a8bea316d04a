"""Runs one call of a plan or a function, and judges every element of its result."""

import contextlib
import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..._expressions import argument_count, graph_of, text_of
from ..._layout import TensorView
from ..._native import dtype
from ..._tensor import QuantizedTensor
from ..._tensor.quantize import quantize
from . import _epilogues, _expected
from ._epilogues import Interval
from ._expected import Call, Keywords, types_of
from ._operands import Type, values_of
from ._subject import Fault, Subject

WRONG_VALUES = "values"
# A kernel may round a quantized operand's scales and values to a 16-bit result's type three times.
_DECODING_ERROR: dict[Type, float] = {dtype.bf16: 3 * 2.0**-8, dtype.f16: 3 * 2.0**-11}


class Trial(NamedTuple):
    """How one case went. If the plan refused it, nothing ran."""

    operands: Keywords
    kernel: str = ""
    fault: Fault | None = None
    refusal: str | None = None


def run_call(
    subject: Subject, call: Call, keywords: Keywords, device: torch.device, seed: int
) -> Trial:
    """Adds what every kind of plan takes to the keywords, and then makes and judges the call."""
    plan = subject.plan
    intervals, inputs = _intervals(subject, call, device, seed, subject.tolerance)
    if call.c:
        keywords |= {"c": call.c.given, "beta": call.beta, "bias": call.bias and call.bias.given}
    if plan.epilogue is not None:
        keywords["inputs"] = tuple(x.to(device) for x in inputs)
    # With a C, a quantized D has its scales given. Without one, they come from the result.
    model, kind = None, types_of(plan).d
    if _expected.takes_scales(kind) and call.c:
        model = quantize(intervals[0].highest.nan_to_num().float(), kind)
        keywords |= _expected.scales_as_keywords(model, device)
    if refusal := subject.refusal(keywords):
        return Trial(keywords, refusal=refusal)
    if kind in _DECODING_ERROR and (count := subject.rounded_operands(keywords)):
        # The plan's own bound may have one of these roundings already.
        further = count * _DECODING_ERROR[kind] - _expected.weight_rounding(plan, device)
        tolerance = subject.tolerance + max(further, 0)
        intervals, _ = _intervals(subject, call, device, seed, tolerance)
    operands, kernel = copy.deepcopy(keywords), str(subject)
    try:
        with _exceptions_as_faults(device):
            kernel = subject.kernel(keywords)
        _judge(subject, call, keywords, device, model, intervals)
    except Fault as fault:
        return Trial(operands, kernel, fault)
    return Trial(operands, kernel)


def _intervals(
    subject: Subject, call: Call, device: torch.device, seed: int, tolerance: float
) -> tuple[list[Interval], list[torch.Tensor]]:
    """Returns the interval of each result, and the random inputs of the plan's epilogue."""
    plan = subject.plan
    interval = _expected.before_epilogue(plan, call, device, tolerance)
    if not subject.defines_overflow:
        interval = _expected.without_overflow(interval, types_of(plan).d)
    if plan.epilogue is None:
        return [interval], []
    graph = graph_of(text_of(plan.epilogue, argument_count(plan.epilogue), "check: epilogue"))
    inputs = _epilogues.random_inputs(graph, interval.lowest.shape, seed)
    return _epilogues.through(graph, interval, inputs), inputs


def results_of(
    subject: Subject, keywords: Keywords, device: torch.device
) -> list[list[torch.Tensor | TensorView]]:
    with _exceptions_as_faults(device):
        return subject.results(keywords)


@contextlib.contextmanager
def _exceptions_as_faults(device: torch.device) -> Iterator[None]:
    try:
        yield
        if device.type == "cuda":
            # A kernel's crash would otherwise come out of some later, innocent call.
            torch.cuda.synchronize(device)
    except Fault:
        raise
    except Exception as error:
        kind = type(error).__name__
        raise Fault(kind, f"it raised {kind}: {error}") from error


def _judge(
    subject: Subject,
    call: Call,
    keywords: Keywords,
    device: torch.device,
    model: QuantizedTensor | None,
    intervals: list[Interval],
) -> None:
    named = {"a": call.a, "b": call.b, "c": call.c, "bias": call.bias}
    given = {name: operand.given for name, operand in named.items() if operand}
    before = {name: values_of(operand).clone() for name, operand in given.items()}
    first: list[torch.Tensor] = []
    for _ in range(2):
        entries = results_of(subject, keywords, device)
        for name, operand in given.items():
            if not _are_same(values_of(operand), before[name]):
                raise Fault("operand", f"it changed its operand {name}")
        for results in entries:
            if first and subject.is_deterministic:
                if not all(map(_are_same, map(values_of, results), first)):
                    raise Fault("repeat", "the same operands gave another result the second time")
                continue
            try:
                _expected.assert_right(subject.plan, keywords, results, model, intervals)
            except AssertionError as error:
                raise Fault(WRONG_VALUES, f"{'the second time, ' * bool(first)}{error}") from None
            first = [values_of(each).clone() for each in results]


def _are_same(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    if found.shape != wanted.shape:
        return False
    return bool(((found == wanted) | (found.isnan() & wanted.isnan())).all())
