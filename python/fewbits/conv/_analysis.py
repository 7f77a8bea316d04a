"""Turns a convolution into a GEMM, and works out which operands must be copied for that."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._formats import Scheme, with_finest_block
from .._ops import (
    CONSTANT,
    LARGEST_EXTENT,
    Axis,
    Call,
    Copy,
    Lowering,
    Matrix,
    Operand,
    Operands,
    Problem,
    Product,
    Refusal,
    Shape,
    Storage,
    Sum,
    describe,
    role_of,
)
from .._quant import is_tensor_core, strides_of
from .._tensor import QuantizedTensor, can_lie, reorderer, widening as _widening
from ..gemm import _devices
from ._geometry import Task, kernel_order_of
from ._lowering import as_matrices, forms_of, gather_axes, gather_of, is_pointwise, ungathered

Step = Callable[..., torch.Tensor]
_SLOW_FAMILIES = ("general", "float64 mma.sync")
_PLAIN_FLOATS = (Storage.Float32, Storage.Bfloat16, Storage.Float16, Storage.Float64)


class Staged(NamedTuple):
    """Describes an operand as the kernel gets it."""

    tensor: Operand
    matrices: Operand
    copy: Copy | None = None


def can_write(task: Task, d: Operand) -> bool:
    """Says whether kernels take `d` as it lies."""
    form = forms_of(task.operator, len(task.shape))[2]
    found = as_matrices(d, form, task.geometry.groups)
    return found is not None and _has_dense_channels(d) and _has_no_runs(found.values)


class Analyst:
    """The shapes must be known to fit the task, and kernels must be able to write D."""

    def __init__(
        self,
        product: Product,
        task: Task,
        call: Call,
        operands: Operands,
        device: torch.device | None,
    ) -> None:
        self.product, self.task, self.call, self.device = product, task, call, device
        self.operands, self.groups, self.rank = operands, task.geometry.groups, len(task.shape)
        a, b, d = forms_of(task.operator, self.rank)
        self.axes = gather_axes(task, operands.a.shape, operands.b.shape)
        self.gathered: str | None = "a" if a.is_gathered else "b"
        source = operands.a if a.is_gathered else operands.b
        # The depthwise kernel finds its channels through a gather.
        is_depthwise = 1 < self.groups == source.shape[1]
        if (is_pointwise(self.axes) and not is_depthwise) or 0 in source.shape:
            self.gathered = None
            if 0 not in operands.a.shape + operands.b.shape:
                a, b = ungathered(a, self.rank), ungathered(b, self.rank)
        # The inputs of an expression are read as C is.
        inputs = {f"inputs.{index}": each for index, each in enumerate(operands.inputs)}
        self.given: dict[str, Any] = {"a": operands.a, "b": operands.b, "c": operands.c, **inputs}
        self.forms = dict.fromkeys(self.given, d) | {"a": a, "b": b}

    def lowering(self) -> Lowering:
        if 0 in self.task.shape:
            return Lowering(None)
        staged = {role: self._staged(role) for role, given in self.given.items() if given}
        if self.gathered:
            staged[self.gathered] = self._gatherable(self.gathered, staged)
        if self.task.operator == "dgrad" and staged["b"].copy:
            staged["b"] = self._filter_in_place(staged) or staged["b"]
        problem = self._problem(staged)
        if self.product.kinds and staged["b"].tensor.label != self.given["b"].label:
            self._suggest_filter_scheme(problem)
        each = f"each of {problem.parts} groups" if problem.parts > 1 else self.task.operator
        note = f"{each} is a product with M = {problem.m}, N = {problem.n} and K = {problem.k}"
        return Lowering(problem, {role: x.copy for role, x in staged.items() if x.copy}, (note,))

    def _problem(self, staged: dict[str, Staged]) -> Problem:
        a, b, role = staged["a"].matrices, staged["b"].matrices, self.gathered
        (m, k), n = a.shape[-2:], b.shape[-2]
        if max(m, n, k) > LARGEST_EXTENT:
            raise ValueError(
                f"{self.product.function}: as a matrix product this has M = {m}, N = {n} and "
                f"K = {k}, and the limit is {LARGEST_EXTENT} each; cut the batch into smaller ones"
            )
        results, bias = (self.operands.d, *self.operands.more_results), self.operands.bias
        d, *more = (as_matrices(each, self.forms["c"], self.groups) for each in results)
        assert d is not None
        if bias:
            spread = bias.with_axes([None, 0, *[None] * (self.rank - 2)], self.task.shape)
            bias = as_matrices(spread, self.forms["c"], self.groups)
        c, *inputs = (staged[x].matrices if x in staged else None for x in [*self.given][2:])
        gather = (
            gather_of(staged[role].tensor, self.axes, role == "a", self.groups) if role else None
        )
        problem = Problem(
            m, n, k, d.shape[:-2], False, a, b, c, bias and bias.values, d, gather=gather
        )
        problem = problem._replace(inputs=tuple(inputs), more_results=tuple(filter(None, more)))
        return self.product.finished(problem, self.call)

    def _filter_in_place(self, staged: dict[str, Staged]) -> Staged | None:
        """Returns the filter of a data gradient as it lies, if a kernel reads it so."""
        if found := as_matrices(self.given["b"], self.forms["b"], self.groups):
            filter = Staged(self.given["b"], found)
            with contextlib.suppress(Refusal):
                problem = self._problem(staged | {"b": filter})
                if _devices.kernels_for(self.product, problem, self.device).reads_taps:
                    return filter
        return None

    def _tensor(self, role: str) -> torch.Tensor:
        x = self.call.leaves()[role]
        return x.unsqueeze(0) if role == "a" and x.dim() < self.rank else x

    def _staged(self, role: str) -> Staged:
        """Takes the operand as it is, or else in the kernels' order, or else as floats."""
        x, given, name = (
            self._tensor(role),
            self.given[role],
            self.product.name_of(role),
        )
        if role_of(role) == "c":
            given = given.broadcast(self.task.shape)
        found = as_matrices(given, self.forms[role], self.groups, self.axes)
        if found is not None and (0 in given.shape or self._is_quick(role, given, found)):
            return Staged(given, found)
        has_all_axes = x.shape == given.shape or not isinstance(x, QuantizedTensor)
        if has_all_axes and can_lie(x, self._order(role)):
            note = f"{name} is copied, since its channels do not lie side by side"
            if role == "b" and self.task.operator == "dgrad":
                note = f"{name} is copied, so that its filters lie side by side"
            if staged := self._copied(role, None, note):
                return staged
        reason = f"the blocks of {given.label} do not line up with the patches"
        if role == "b" and (scheme := self._scheme_for_filters()):
            reason += f" ({scheme} has a scale for each output channel, and needs no conversion)"
        return self._as_floats(role, reason)

    def _suggest_filter_scheme(self, problem: Problem) -> None:
        """A plan whose kernel refuses the converted weight should hear of the scheme to use."""
        if scheme := self._scheme_for_filters():
            try:
                _devices.kernels_for(self.product, problem, self.device)
            except Refusal:
                raise Refusal(
                    f"{self.product.function}: b is {self.given['b'].label}, whose rows lie along "
                    "the filter's last axis, so it would be converted to floats, which the plan's "
                    "kernel does not take",
                    b=str(scheme),
                ) from None

    def _scheme_for_filters(self) -> Scheme | None:
        """For a weight with a scale per `row`, returns the scheme with one per output channel."""
        b = self.call.b
        axis = {"fprop": 0, "dgrad": 1}.get(self.task.operator)
        if not isinstance(b, QuantizedTensor) or b.scheme.block != "row" or axis is None:
            return None
        return with_finest_block(b.scheme, f"axis{axis}", -1)

    def _as_floats(self, role: str, reason: str) -> Staged:
        if role_of(role) != "c" and is_tensor_core(self.product.accumulator):
            raise ValueError(
                f"{self.product.function}: a TensorCore must take {self.product.name_of(role)} as "
                f"it is, but {reason}"
            )
        needs_double = self.given[role].values.element.needs_double
        dtype = torch.float64 if needs_double else torch.float32
        note = f"{self.product.name_of(role)} is converted to {str(dtype)[6:]}, since {reason}"
        staged = self._copied(role, functools.partial(_widening.as_floats, dtype=dtype), note)
        assert staged is not None
        return staged

    def _order(self, role: str) -> Shape:
        return kernel_order_of(self.task.operator, role, self.rank)

    def _copied(self, role: str, widen: Step | None, note: str) -> Staged | None:
        x = self.call.leaves()[role]
        # This holds no reference to the analyst, since the plan would then keep the call's tensors.
        spread = self.task.shape if role_of(role) == "c" and x.shape != self.task.shape else None
        lacks_batch = role == "a" and x.dim() < self.rank

        def shaped(x: torch.Tensor) -> torch.Tensor:
            x = x.unsqueeze(0) if lacks_batch else x
            x = widen(x) if widen else x
            return x if spread is None else x.expand(spread)

        reorder = reorderer(x := shaped(x), self._order(role))
        make = (lambda x: reorder(shaped(x))) if lacks_batch or widen or spread else reorder
        tensor = describe(reorder(x), self.product.function, takes_masks=True)
        if not widen:
            # A plan may read float32 as tf32.
            element = self.given[role].values.element
            tensor = tensor._replace(values=Matrix(element, tensor.values.axes))
            # The samples may be known to share a zero point, though each stores its own.
            if (zeros := self.given[role].zero_points) and {*zeros.axes} == {CONSTANT}:
                tensor = tensor._replace(zero_points=zeros._replace(axes=(CONSTANT,) * self.rank))
        found = as_matrices(tensor, self.forms[role], self.groups, self.axes)
        return found and Staged(tensor, found, Copy(make, note))

    def _is_quick(self, role: str, tensor: Operand, matrices: Operand) -> bool:
        """Says whether a copy in the kernels' order would gain nothing."""
        if role == self.gathered:
            return _has_dense_channels(tensor)
        # The groups of a data gradient cut its filter's dense axis into runs, however it lies.
        if role == "b" and _lies_in_order(tensor, self._order(role)):
            return True
        values = matrices.values
        is_dense = Axis(values.element.bits) in values.axes or matrices.shape[-2:] == (1, 1)
        return _has_no_runs(values) and (is_dense or role_of(role) == "c")

    def _gatherable(self, role: str, staged: dict[str, Staged]) -> Staged:
        """Returns the narrowest form of the operand that a tuned kernel gathers, if any does."""
        if is_tensor_core(self.product.accumulator):
            return staged[role]
        slow = None
        for each in self._ever_wider(role, staged[role], self._problem(staged).sum is Sum.Integer):
            if self.product.accumulator:
                # An accumulator gathers floats, and plain integers that only float64 holds.
                found = each.tensor.values.element
                is_wide = found.is_integer and found.bits > 24 and not found.codec
                if (found.storage in _PLAIN_FLOATS or is_wide) and not each.tensor.scales:
                    return each
                continue
            with contextlib.suppress(Refusal):
                problem = self._problem(staged | {role: each})
                found_kernels = _devices.kernels_for(self.product, problem, self.device)
                if found_kernels.kernel().name not in _SLOW_FAMILIES:
                    return each
                slow = slow or each
        if self.product.accumulator:
            return self._as_floats(role, "an accumulator gathers only floats")
        return slow or staged[role]

    def _ever_wider(self, role: str, first: Staged, is_whole: bool) -> Iterator[Staged]:
        yield first
        x, name = self._tensor(role), self.product.name_of(role)
        reason = f"no kernel gathers patches of {self.given[role].label} for this product"
        if is_whole and (element := _widening.whole_bytes_for(x)):
            widen = functools.partial(_widening.as_integers, element=element)
            if staged := self._copied(
                role, widen, f"{name} is converted to {element}, since {reason}"
            ):
                yield staged
        if not is_whole and isinstance(x, QuantizedTensor) and _widening.fits_bfloat16(x):
            note = f"{name} is converted to bfloat16, since {reason}"
            if staged := self._copied(role, _widening.as_bfloat16, note):
                matrices = staged.matrices._replace(widened_from=x.scheme.element)
                yield staged._replace(matrices=matrices)
        # Floats would round a sum of integers, which a general kernel keeps exact.
        if (isinstance(x, QuantizedTensor) or x.dtype.itemsize < 4) and not is_whole:
            yield self._as_floats(role, reason)


def _has_dense_channels(tensor: Operand) -> bool:
    return tensor.shape[1] == 1 or tensor.values.axes[1] == Axis(tensor.values.element.bits)


def _lies_in_order(tensor: Operand, order: Shape) -> bool:
    bits, strides = tensor.values.element.bits, strides_of(tensor.shape, order)
    pairs = zip(tensor.values.axes, strides, tensor.shape, strict=True)
    return all(size == 1 or axis == Axis(stride * bits) for axis, stride, size in pairs)


def _has_no_runs(values: Matrix) -> bool:
    return all(axis.run == 1 for axis in values.axes)
