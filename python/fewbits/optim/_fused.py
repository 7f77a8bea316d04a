"""Steps a group's parameters in one pass, which unpacks, updates and rounds them.

It takes a parameter whose state exists already. The wrapped optimizer's own first step makes that.
"""

import collections
from typing import TYPE_CHECKING

import torch

from .._quant.updates import Entry, Form, Held, Number, count_up
from .._runtime import is_intercepted
from .._tensor import QuantizedTensor, is_dtensor
from ._formulas import Formula, formula_of
from ._plans import Batch, Plan, Settings, planner_of
from ._settings import SEED, Group, stream_of
from ._shards import Shards

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Tensor = torch.Tensor
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def step_fused(optimizer: torch.optim.Optimizer, group: Group, first_place: int) -> list[int]:
    """Steps the parameters that it can. Returns the indices of the others that have gradients."""
    parameters, found = group["params"], formula_of(optimizer, group)
    is_repeated = len(set(map(id, parameters))) < len(parameters)
    if found is None or is_repeated or is_intercepted():
        return [index for index, p in enumerate(parameters) if p.grad is not None]
    step, states, left = _Step(group, *found), optimizer.state, []
    # A subclass that only watches torch's functions, as a converted weight does, holds floats.
    with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        for index, p in enumerate(parameters):
            gradient = p.grad
            if gradient is not None and not step.add(
                p, gradient, states.get(p, {}), stream_of(first_place + index)
            ):
                left.append(index)
        step.run()
    return left


class _Step:
    """Collects the parameters of one group, so that few launches step them all."""

    def __init__(self, group: Group, formula: Formula, numbers: tuple[Number, ...]) -> None:
        self._plan = planner_of(Settings.of(group, formula, len(numbers))).plan
        self._numbers, self._seed = numbers, group[SEED]
        self._counts_steps = formula.counts_steps
        self._state_size = len(formula.names) + formula.counts_steps
        self._batches: dict[Batch, list[Entry]] = collections.defaultdict(list)
        self._counts: list[Tensor] = []
        self._written: list[Tensor] = []

    def add(self, p: Tensor, gradient: Tensor, state: Group, offset: int) -> bool:
        """Returns False, and does nothing, if the parameter needs the general path."""
        plan = self._plan(p.shape, p.dtype, gradient.dtype, p.device)
        if plan is None or len(state) != self._state_size or gradient.layout is not torch.strided:
            return False
        count = state.get("step", 0.0)
        if self._counts_steps and not (type(count) is Tensor and count.dtype is torch.float32):
            return False
        if not _is_dense(p):
            return is_dtensor(p) and self._add_shards(plan, p, gradient, state, offset)
        if not _is_dense(gradient):
            if not _is_plain(gradient):
                return False
            gradient = gradient.resolve_neg().contiguous()
        held: Held = [p]
        written, must_pack = [p], False
        for name, form, packing in plan.states:
            x = state.get(name)
            if type(x) is QuantizedTensor:
                contents = x._contents
                is_same = contents.packing is packing or contents.packing == packing
                if not is_same or contents.shared is not None:
                    return False
                held.append(contents.buffers)
            elif type(x) is Tensor and (x.dtype, x.shape) == (form.dtype, p.shape) and _is_dense(x):
                held.append(x)
                must_pack |= packing is not None
            else:
                return False
            written.append(x)
        held.append(gradient)
        self._written += written
        if self._counts_steps:
            self._counts.append(count)
        if must_pack:
            self._run_and_pack(plan, offset, count, held, state)
        else:
            self._batches[plan.batch].append((plan.rows, plan.length, offset, count, held, held))
        return True

    def run(self) -> None:
        """Steps the parameters that have been added since the last call."""
        count_up(self._counts)
        for (update, device), entries in self._batches.items():
            numbers = [
                x.to(device) if isinstance(x, Tensor) and not x.is_cpu else x for x in self._numbers
            ]
            update.run(entries, tuple(numbers), self._seed.to(device))
        torch.autograd.graph.increment_version(self._written)
        for each in (self._batches, self._counts, self._written):
            each.clear()

    def _run_and_pack(
        self, plan: Plan, offset: int, count: Number, held: Held, state: Group
    ) -> None:
        """Steps a parameter at once, if some of its state has been loaded as floats."""
        read, results, packed = [], held[:1], {}
        for (name, form, packing), x in zip(plan.states, held[1:], strict=False):
            if packing and isinstance(x, Tensor):
                form, x = Form(form.dtype), packing.allocate(x.device)
                packed[name] = QuantizedTensor(packing, x, form.dtype)
            read.append(form)
            results.append(x)
        entry = plan.rows, plan.length, offset, count, held, results
        self._batches[plan.batch_from(read)].append(entry)
        self.run()
        state.update(packed)

    def _add_shards(
        self, plan: Plan, p: "DTensor", gradient: Tensor, state: Group, offset: int
    ) -> bool:
        """Gives each shard the bits that the whole parameter would get."""
        shards = Shards.of(plan, p, gradient, state)
        if shards is None or not _is_plain(shards.p):
            return False
        if not shards.p.numel():
            self._counts += [state["step"]] if self._counts_steps else []
        elif not self.add(shards.p, shards.gradient, shards.state, offset + shards.first_element):
            return False
        self._written.append(p)
        if shards.are_copies:
            self.run()
        shards.write_back()
        return True


def _is_plain(x: Tensor) -> bool:
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _is_dense(x: Tensor) -> bool:
    """Says whether kernels can take its memory as row-major floats."""
    return (type(x) in _PLAIN_TYPES or _is_plain(x)) and x.is_contiguous() and not x.is_neg()
