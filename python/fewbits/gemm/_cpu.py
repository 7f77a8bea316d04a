"""Runs a problem on the CPU's kernels. cpp/gemm/cpu/choice.cpp picks one at each call."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._native import CompileCache, OpClass
from .._native.gemm_call import CpuPolicy, Launcher, describe_cpu
from .._ops import (
    OPERANDS,
    Call,
    Implementation,
    Kernel,
    Problem,
    Product,
    Quantization,
    Raw,
    Results,
    Runner,
    buffers_of,
    role_of,
)
from .._tensor import QuantizedTensor
from ._gpu.pieces import Step
from ._gpu.source import Launch
from ._gpu.staging import Staging


class Program(NamedTuple):
    """Describes everything that one native call runs. cpp/bindings/gemm_call.cpp reads it."""

    problem: Problem
    policy: CpuPolicy = CpuPolicy.Fastest
    # The remaining fields are for a GPU.
    cuda_index: int = -1
    stagings: Sequence[Staging] = ()
    launches: Sequence[Launch] = ()
    steps: Sequence[Step] = ()
    workspace_bytes: int = 0
    quantizes_input: bool = False  # If it is True, the product gets A's floats as its workspace.
    cache: CompileCache | None = None  # It holds the kernels, in place of the library's own.


def checked_ends(offsets: torch.Tensor | None, size: int, function: str) -> list[int]:
    # Reading a GPU's offsets would wait for it, so list_groups.cuh checks those there.
    ends = [] if offsets is None else offsets.tolist()
    if any(earlier > later for earlier, later in itertools.pairwise([0, *ends, size])):
        raise ValueError(
            f"{function}: offsets is {ends!r:.200}, but must rise from 0 to at most {size}"
        )
    return ends


class OnCpu(Implementation):
    is_native = takes_any_rows = True

    def __init__(self, product: Product, problem: Problem) -> None:
        self.function, self.problem = product.function, problem
        fastest = CpuPolicy.BatchInvariant if product.batch_invariant else CpuPolicy.Fastest
        self.policy = CpuPolicy.General if product.choices.op_class is OpClass.Simt else fastest

    def kernel(self) -> Kernel:
        found = describe_cpu(self.problem, self.policy)
        notes = [f"no faster kernel: {found.reason}"] if found.reason else []
        if found.is_rounded:
            notes.append("the quantized operands' values are rounded to bfloat16")
        if self.problem.grouped and found.gemv_rows and not found.kernel.endswith("GEMV"):
            notes.append(f"a group of up to {found.gemv_rows} rows takes the GEMV kernel")
        if self.problem.grouped_along_k and found.kernel != "general":
            notes.append("a group that starts inside a block or a byte takes the general kernel")
        return Kernel(found.kernel, tuple(notes), (f"the {found.kernel} kernel multiplies",))

    def runner(self, input: Quantization | None, result: Quantization | None) -> Runner:
        return self.runner_for_rows(self.problem.m, input, result)

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return Launcher(Program(self.problem, self.policy))

    def runner_for_rows(
        self, rows: int, input: Quantization | None, result: Quantization | None
    ) -> Runner:
        problem = self.problem
        run = self._launcher.for_rows(rows, input, result, rows != problem.m).run

        def check_and_run(call: Call, d: Results) -> None:
            checked_ends(call.offsets, rows if problem.grouped else problem.k, self.function)
            run(call, d)

        return check_and_run if problem.has_offsets else run


class ByWayOfCopies(Implementation):
    """Runs the CPU's kernels on buffers that are misaligned, or are on a device with no kernels."""

    def __init__(self, on_cpu: Implementation) -> None:
        self.on_cpu = on_cpu

    def kernel(self) -> Kernel:
        found = self.on_cpu.kernel()
        steps = ("the buffers are copied to the CPU", *found.launches, "the result is copied back")
        return Kernel(found.name, found.notes, steps)

    def runner(self, input: Quantization | None, result: Quantization | None) -> Runner:
        run = self.on_cpu.runner(None, None)

        def copy_and_run(call: Call, d: Results) -> None:
            results = d if isinstance(d, tuple) else (d,)
            written = tuple(map(_copied, results))
            run(
                call.changed(
                    {
                        name: _copied(x) if role_of(name) in OPERANDS else x.cpu().clone()
                        for name, x in call.tensors()
                        if name != "out"
                    }
                ),
                written,
            )
            for result, own in zip(results, written, strict=True):
                _span(buffers_of(result).codes).copy_(buffers_of(own).codes)

        return copy_and_run


def _copied(x: torch.Tensor) -> Raw:
    buffers = x._own_buffers if isinstance(x, QuantizedTensor) else buffers_of(x)
    return Raw.of(buffers.mapped(lambda each: _span(each).to("cpu", copy=True)))


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """Returns its memory from the first element to the last, gaps included."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))
