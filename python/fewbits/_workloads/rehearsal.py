"""Finds the GPU kernels that workloads run, with no GPU.

A call is planned on the meta device, where it takes the same decisions as on a GPU. The plan then
runs on CPU tensors that were never filled, with its kernels recorded instead of launched.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from .._native.gemm_call import quantizing_sources
from .._ops import Call, Constraints, Planned, Problem, Quantization, Request, planned
from .._quant import Shape, record_kernels
from .._tensor import fake_quantize
from ..gemm import _ahead
from ..gemm._cpu import Program
from ..gemm._gpu.choice import CHIPS
from ..gemm._gpu.family import Chip
from ..gemm._gpu.ranges import USUAL_ENDS
from ..gemm._nvidia import OnNvidia
from ..nn._conversion.safe_schemes import check_suits_weight
from ..nn._layers import kinds
from ..nn._layers.experts.gates import Gate
from ..nn._layers.kinds import Kind
from .forms import Form, forms_of, gate_pass_of
from .workload import Workload

# A quantizer reads up to this many elements at once.
_LONGEST_VECTOR = 8

Sources = dict[str, None]


class _Launcher:
    """Stands in for the native launcher, and notes the kernels that it would run."""

    def __init__(self, products: Sources, quantizers: Sources, program: Program) -> None:
        self._quantizers, self._quantizes_input = quantizers, program.quantizes_input
        launches = [*(each.launch for each in program.stagings), *program.launches]
        products.update(dict.fromkeys(each.source for each in launches))

    def for_rows(
        self, rows: int, input: Quantization | None, result: None, resizes: bool
    ) -> "_Launcher":
        if input and not self._quantizes_input:
            sized = _with_rows(input, rows) if resizes else input
            self._quantizers.update(dict.fromkeys(quantizing_sources(sized, False)))
        return self

    def run(self, call: Call, d: torch.Tensor) -> None:
        """Computes nothing, since the tensors hold no values."""


class Rehearsal:
    """Collects in `sources` each kernel that the workloads which it is given need on a chip.

    Args:
        reads_notes: whether to collect in `notes` what came of the tuned choices for each range of
            rows. That plans most ranges a second time.
    """

    def __init__(self, chip: Chip, reads_notes: bool = False) -> None:
        self.sources: Sources = {}
        self.notes: list[str] = []
        self._chip, self._reads_notes = chip, reads_notes
        # These are the quantizers of the step that is being recorded.
        self._latest: Sources = {}
        self._planned_ahead: set[tuple[Problem, Constraints]] = set()

    @torch.no_grad()
    def add(self, workload: Workload) -> None:
        if workload.packing and not (workload.in_model and workload.in_model.stored):
            self._record(functools.partial(_convert, workload))
        if workload.kind is Kind.EMBEDDING:
            look_up = functools.partial(_look_up, workload.empty_weight("cpu"))
            for span in workload.spans():
                self._sweep(span, look_up)
            return
        if gate := gate_pass_of(workload):
            for span in workload.spans():
                self._sweep(span, functools.partial(_apply_gate, workload, gate))
        for form in forms_of(workload):
            if workload.window:
                self._add_convolution(workload, form)
                continue
            # An input's scheme may treat a batch axis otherwise than it does the rows.
            has_batch = workload.kind is Kind.LINEAR and workload.input and not workload.choices
            for leading in [(), (1,)] if has_batch else [()]:
                self._add_rows(workload, form, leading)

    def _record(self, step: Callable[[], object]) -> frozenset[str]:
        """Runs a step, and returns its kernels that quantize, dequantize or rotate."""
        self._latest.clear()
        with record_kernels() as recorded:
            step()
        self._latest.update(dict.fromkeys(recorded))
        self.sources.update(self._latest)
        return frozenset(self._latest)

    def _sweep(self, span: range, step: Callable[[int], object]) -> None:
        """Records a step for a few counts of rows, and for all of them if those few differ.

        A quantizer's kernel grows with its tensor, and depends on whether vectors divide that.
        """
        few = dict.fromkeys([span[0], *span[-_LONGEST_VECTOR:]])
        if len({self._record(functools.partial(step, rows)) for rows in few}) > 1:
            for rows in span[1:-_LONGEST_VECTOR]:
                self._record(functools.partial(step, rows))

    def _add_convolution(self, workload: Workload, form: Form) -> None:
        channels_last = workload.empty(workload.image, "meta")
        for x in (channels_last, channels_last.contiguous()):
            self._add_call(form, x)
        # Planning tries wider copies of the operands, which runs kernels unless they are on meta.
        self._record(lambda: self._planned(form(workload.empty(workload.image, "cpu"))))

    def _add_rows(self, workload: Workload, form: Form, leading: Shape) -> None:
        """Reuses a plan for other rows wherever the plan cache would."""

        def input(rows: int, place: str) -> torch.Tensor:
            return workload.empty((*leading, rows, workload.depth), place)

        def reuse(shared: Planned, rows: int) -> None:
            shared.prepared_for_rows((*leading, rows))(form(input(rows, "cpu"))[1])

        shared = None
        for span in workload.spans():
            plans = (self._add_call(form, input(rows, "meta")) for rows in span)
            shared = shared or next((each for each in plans if each.takes_any_rows), None)
            if shared:
                self._sweep(span, functools.partial(reuse, shared))
                self._add_notes(shared, span[-1])

    def _add_notes(self, found: Planned, rows: int | None = None) -> None:
        """Adds those of the plan's own problem, or of that problem with other rows."""
        if self._reads_notes:
            kernels = found.implementation
            assert isinstance(kernels, OnNvidia)
            if rows is not None:
                problem = kernels.problem.with_rows(rows)
                kernels = OnNvidia(problem, kernels.chip, found.product.constraints, -1)
            self.notes += kernels._notes

    def _add_call(self, form: Form, x: torch.Tensor) -> Planned:
        """Plans a call in full. `x` is on the meta device."""
        found = self._planned(form(x))
        self._record(lambda: found.prepared()(form(torch.empty_like(x, device="cpu"))[1]))
        self._add_planned_ahead(found)
        self._add_notes(found)
        return found

    def _planned(self, request: Request) -> Planned:
        product, call, fields = request
        constraints, own = product.constraints, self._chip.capability
        if (constraints.arch or 0) > own:
            raise ValueError(f"arch is {constraints.arch}, but the chip is sm_{own}")
        arch = constraints.arch or max(each for each in CHIPS if each <= own)
        choices = product.choices._replace(arch=arch)
        found = planned((product, call, {**fields, "choices": choices}), has_stand_ins=True)[0]
        assert isinstance(found, Planned) and found.lowering.problem is not None
        # Tuned choices are kept for the caller's own constraints, and for the card's own SMs.
        capability = 89 if constraints.arch == 90 != own else constraints.arch or own
        chip = self._chip._replace(capability=capability)
        found.implementation = kernels = OnNvidia(found.lowering.problem, chip, constraints, -1)
        kernels.launcher = functools.partial(_Launcher, self.sources, self._latest)  # type: ignore[assignment]
        return found

    def _add_planned_ahead(self, found: Planned) -> None:
        """Adds the kernels that a large layer's first call compiles in the background."""
        kernels = found.implementation
        assert isinstance(kernels, OnNvidia)
        problem, constraints = kernels.problem.with_rows(2), found.product.constraints
        if not _ahead.is_planned_ahead(problem, constraints):
            return
        if (problem, constraints) not in self._planned_ahead:
            self._planned_ahead.add((problem, constraints))
            kernels._layer.plan_usual_ranges()
        input = found._native_quantizations[0]
        if input and input.packing.has_free_rows:
            for rows in (1, 2, USUAL_ENDS[-1]):
                self.sources |= dict.fromkeys(quantizing_sources(_with_rows(input, rows), False))


def _with_rows(input: Quantization, rows: int) -> Quantization:
    ones = (1,) * (len(input.packing.shape) - 2)
    return input.with_rows((*ones, rows))


def _convert(workload: Workload) -> None:
    """Quantizes the weight as `convert` does. One that is in no model may be decoded too."""
    scheme, packing, in_model = workload.weights, workload.packing, workload.in_model
    assert scheme is not None and packing is not None
    floats, shared = torch.empty(workload.shape, dtype=workload.dtype), None
    if in_model and in_model.siblings:
        kinds.shared_global_scale([kinds.ends_of(floats)] * in_model.siblings, scheme)
        shared = torch.ones(())
    weight = kinds.packed(floats, packing, global_scale=shared)
    # No result is written, and NaN keeps this check from judging them.
    check_suits_weight(scheme, torch.tensor(torch.nan).expand(workload.shape), workload.name)
    if not in_model:
        weight.dequantize()
        fake_quantize(floats, packing.scheme)


def _apply_gate(workload: Workload, gate: Gate, rows: int) -> None:
    gate.applied(workload.empty(workload.result_shape(rows), "cpu"))


def _look_up(weight: torch.Tensor, rows: int) -> None:
    F.embedding(torch.zeros(1, rows, dtype=torch.int64), weight)
