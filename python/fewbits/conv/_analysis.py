"""Turns a convolution into a GEMM, and works out which operands must be copied for that."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._ops.operands import describe, describe_strided, element_of
from .._ops.problem import (
    LARGEST_EXTENT,
    Axis,
    Matrix,
    Operand,
    Problem,
    Shape,
    Storage,
    Sum,
    require_broadcast,
)
from .._ops.sum_type import require_sum_type
from ..gemm._calls import Arguments, Recipe, kernel_for
from . import _copies
from ._geometry import Task, channels_last
from ._lowering import as_matrices, forms_of, gather_axes, gather_of, is_pointwise, ungathered
from ._unfolded import can_unfold

Step = Callable[[Any], Any]
_PLAIN_FLOATS = (Storage.Float32, Storage.Bfloat16, Storage.Float16)


class Staged(NamedTuple):
    """An operand as the kernel gets it."""

    tensor: Operand
    matrices: Operand
    step: Step | None = None  # makes it from the caller's
    note: str | None = None


Build = Callable[[dict[str, Staged]], Problem]


class Analysis(NamedTuple):
    problem: Problem | None  # None for an empty result
    steps: tuple[Step | None, ...] = (None,) * 3  # for a, b and c
    notes: tuple[str, ...] = ()
    unfolds: bool = False


def result_strides(shape: Shape) -> Shape:
    """Kernels write channels last."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(channels_last(len(shape))):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


def can_write(task: Task, d: Operand) -> bool:
    """Whether kernels take `d` as it lies."""
    form = forms_of(task.operator, len(task.shape))[2]
    found = as_matrices(d, form, task.geometry.groups)
    return found is not None and _has_dense_channels(d) and _has_no_runs(found.values)


def analyse(
    recipe: Recipe,
    task: Task,
    arguments: Arguments,
    device: torch.device | None,
    unit_alpha: bool = True,
) -> Analysis:
    """The shapes of a and b must be known to fit the task, and `out`, if any, to be writable."""
    return _Analyst(recipe, task, arguments, device).analyse(unit_alpha)


class _Analyst:
    def __init__(
        self, recipe: Recipe, task: Task, arguments: Arguments, device: torch.device | None
    ) -> None:
        self.recipe, self.task, self.arguments, self.device = recipe, task, arguments, device
        self.function, self.groups = recipe.names.function, task.geometry.groups
        self.given = {
            role: recipe.admit(role, x, describe(x, f"{self.function}: {self._name(role)}"))
            for role, x in arguments._asdict().items()
            if x is not None
        }
        rank = len(task.shape)
        a, b, d = forms_of(task.operator, rank)
        self.axes = gather_axes(task, self.given["a"].shape, self.given["b"].shape)
        self.gathered: str | None = "a" if a.is_gathered else "b"
        # The depthwise kernel finds its channels through a gather.
        is_depthwise = 1 < self.groups == self.given[self.gathered].shape[1]
        if (is_pointwise(self.axes) and not is_depthwise) or 0 in self.given[self.gathered].shape:
            self.gathered = None
            if 0 not in self.given["a"].shape + self.given["b"].shape:
                a, b = ungathered(a, rank), ungathered(b, rank)
        self.forms = {"a": a, "b": b, "c": d, "bias": d, "out": d}

    def analyse(self, unit_alpha: bool) -> Analysis:
        shape = self.task.shape
        if "c" in self.given:
            require_broadcast(self.function, self._name("c"), self.given["c"].shape, shape)
        bias = self._bias()
        if 0 in shape:
            return Analysis(None)
        d = self.given.get("out") or describe_strided(
            element_of(self.recipe.result.type, "the result"),  # type: ignore[arg-type]
            shape,
            result_strides(shape),
        )
        d_matrices = as_matrices(d, self.forms["out"], self.groups)
        assert d_matrices is not None
        staged = {role: self._staged(role) for role in "abc" if role in self.given}
        build = functools.partial(self._problem, bias, d_matrices, unit_alpha)
        unfolds = False
        if role := self.gathered:
            gathered = self._gatherable(role, staged, build)
            unfolds = gathered is None
            staged[role] = gathered or self._unfoldable(role, staged, build)
        steps = tuple(staged[role].step if role in staged else None for role in "abc")
        notes = tuple(each.note for each in staged.values() if each.note)
        problem = build(staged)
        require_sum_type(self.recipe.sum_type, problem, self.function)
        return Analysis(problem, steps, notes, unfolds)

    def _name(self, role: str) -> str:
        return getattr(self.recipe.names, role, role)

    def _bias(self) -> Matrix | None:
        if (bias := self.given.get("bias")) is None:
            return None
        shape = self.task.shape
        if bias.scales:
            raise TypeError(f"{self.function}: bias is quantized; pass bias.dequantize()")
        if bias.shape != shape[1:2]:
            raise ValueError(
                f"{self.function}: bias has the shape {bias.shape}, but the result has {shape[1]} "
                "channels"
            )
        spread = bias.with_axes([None, 0, *[None] * (len(shape) - 2)], shape)
        found = as_matrices(spread, self.forms["bias"], self.groups)
        return found and found.values

    def _problem(
        self, bias: Matrix | None, d: Operand, unit_alpha: bool, staged: dict[str, Staged]
    ) -> Problem:
        a, b = staged["a"].matrices, staged["b"].matrices
        (m, k), n = a.shape[-2:], b.shape[-2]
        if max(m, n, k) > LARGEST_EXTENT:
            raise ValueError(
                f"{self.function}: as a matrix product this has M = {m}, N = {n} and K = {k}, and "
                f"the limit is {LARGEST_EXTENT} each; cut the batch into smaller ones"
            )
        role = self.gathered
        return Problem(
            *(m, n, k, d.shape[:-2], False, a, b),
            staged["c"].matrices if "c" in staged else None,
            *(bias, d, self.recipe.activation, unit_alpha),
            accumulator=self.recipe.accumulator,
            gather=gather_of(staged[role].tensor, self.axes, role == "a", self.groups)
            if role
            else None,
        )

    def _staged(self, role: str) -> Staged:
        """The operand as it is, or else in the kernels' order, or else as floats."""
        x, given, name = getattr(self.arguments, role), self.given[role], self._name(role)
        if role == "c":
            given = given.broadcast(self.task.shape)
        found = as_matrices(given, self.forms[role], self.groups, self.axes)
        if found is not None and (0 in given.shape or self._is_quick(role, given, found)):
            return Staged(given, found)
        has_all_axes = x.shape == given.shape or not hasattr(x, "_packing")
        if has_all_axes and _copies.can_lie(x, self._order(role)):
            note = f"{name} is copied at each call, since its channels do not lie side by side"
            if role == "b" and self.task.operator == "dgrad":
                note = f"{name} is copied at each call, so that its filters lie side by side"
            if staged := self._copied(role, None, note):
                return staged
        return self._as_floats(role, f"the blocks of {given.label} do not line up with the patches")

    def _as_floats(self, role: str, reason: str) -> Staged:
        element = self.given[role].values.element
        dtype = torch.float64 if element.needs_double else torch.float32
        note = f"{self._name(role)} is converted to {str(dtype)[6:]} at each call, since {reason}"
        staged = self._copied(role, functools.partial(_copies.as_floats, dtype=dtype), note)
        assert staged is not None
        return staged

    def _order(self, role: str) -> Shape:
        rank = len(self.task.shape)
        is_turned = role == "b" and self.task.operator == "dgrad"
        return (*range(1, rank), 0) if is_turned else channels_last(rank)

    def _copied(self, role: str, widen: Step | None, note: str) -> Staged | None:
        order, shape = self._order(role), self.task.shape if role == "c" else None

        def step(x: Any) -> Any:
            x = widen(x) if widen else x
            return _copies.in_order(x if shape in (None, x.shape) else x.expand(shape), order)

        with torch.no_grad():
            tensor = describe(step(getattr(self.arguments, role)), self.function)
        if not widen:
            # A plan may read float32 as tf32.
            element = self.given[role].values.element
            tensor = tensor._replace(values=Matrix(element, tensor.values.axes))
        found = as_matrices(tensor, self.forms[role], self.groups, self.axes)
        return found and Staged(tensor, found, step, note)

    def _is_quick(self, role: str, tensor: Operand, matrices: Operand) -> bool:
        if role == self.gathered:
            return _has_dense_channels(tensor)
        values = matrices.values
        is_dense = Axis(values.element.bits) in values.axes or matrices.shape[-2:] == (1, 1)
        return _has_no_runs(values) and (is_dense or role == "c")

    def _gatherable(self, role: str, staged: dict[str, Staged], build: Build) -> Staged | None:
        """The narrowest form of the gathered operand that a tuned kernel takes, if any does. None
        if no kernel gathers it with the plan's accumulator, tile and so on."""
        is_whole, slow = build(staged).sum is Sum.Integer, None
        for each in self._ever_wider(role, staged[role], is_whole):
            if self.recipe.accumulator:
                if each.tensor.values.element.storage in _PLAIN_FLOATS and not each.tensor.scales:
                    return each
                continue
            problem = build(staged | {role: each})
            with contextlib.suppress(ValueError):
                if kernel_for(self.recipe, problem, self.device).name != "general":
                    return each
                slow = slow or each
        return slow

    def _unfoldable(self, role: str, staged: dict[str, Staged], build: Build) -> Staged:
        forms = self._ever_wider(role, staged[role], build(staged).sum is Sum.Integer)
        found = next((each for each in forms if can_unfold(each.matrices)), None)
        return found or self._as_floats(role, "its padding has no code that is known to be zero")

    def _ever_wider(self, role: str, first: Staged, is_whole: bool) -> Iterator[Staged]:
        yield first
        x, name, label = getattr(self.arguments, role), self._name(role), self.given[role].label
        reason = f"no kernel gathers patches of {label} for this product"
        if is_whole and (element := _copies.whole_bytes_for(x)):
            note = f"{name} is converted to {element} at each call, since {reason}"
            widen = functools.partial(_copies.as_integers, element=element)
            if staged := self._copied(role, widen, note):
                yield staged
        if not is_whole and _copies.fits_bfloat16(x):
            note = f"{name} is converted to bfloat16 at each call, since {reason}"
            if staged := self._copied(role, _copies.as_bfloat16, note):
                matrices = staged.matrices._replace(widened_from=x.scheme.element)
                yield staged._replace(matrices=matrices)
        # Floats would round a sum of integers, which a general kernel keeps exact.
        is_narrow = hasattr(x, "_packing") or x.dtype.itemsize < 4
        if is_narrow and not is_whole:
            yield self._as_floats(role, reason)


def _has_dense_channels(tensor: Operand) -> bool:
    return tensor.shape[1] == 1 or tensor.values.axes[1] == Axis(tensor.values.element.bits)


def _has_no_runs(values: Matrix) -> bool:
    return all(axis.run == 1 for axis in values.axes)
