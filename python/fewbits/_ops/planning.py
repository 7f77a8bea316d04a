"""Plans a call: decides every step that it takes, and makes one function that runs them."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._tensor import QuantizedTensor, lies_densely, reorderer
from .call import IN_SCALES, OPERANDS, OUT_SCALES, Call, Raw, Results, leaf_of, role_of
from .constraints import Refusal
from .kernel import NO_KERNEL, Kernel
from .kinds import require_sum_type
from .operands import Operands, describe
from .outputs import Output
from .problem import CONSTANT, InputFloats, Matrix, Operand, Problem, Shape
from .product import Implementation, Lowering, Product, Runner, Shared
from .quantizing import Quantization
from .results import outlines_of
from .rewrites import rewrites_for, weighs_sizes

Prepared = Callable[[Call], Results]
Start = Callable[[Call], torch.Tensor]
Finish = Callable[[torch.Tensor, Call], torch.Tensor]


class Apart(Exception):
    """Says why the products of a tuple of weights cannot share a launch."""


class Planned:
    """Holds the decisions for one kind of call. It keeps none of the call's tensors.

    With no device, the tensors are stand-ins, and it plans for the chip that the product names.
    `casts` names the operands that autocast has cast already.

    Raises:
        Apart: if the call has several weights, and no kernel takes them together.
    """

    def __init__(
        self, product: Product, call: Call, device: torch.device | None, casts: Sequence[str] = ()
    ) -> None:
        self.product, self.function = product, product.function
        outlines = outlines_of(product, call)
        if call.more_b and product.kernel_order(call.a.dim()):
            raise Apart("they are convolutions")
        self.given, self.casts = {field for field, _ in call.tensors()}, casts
        self.input = plan_input(product, call)
        self.densify: Callable[[torch.Tensor], torch.Tensor] | None = None
        floats = call.a
        if self.input:
            if not lies_densely(call.a, self.input.packing.order):
                self.densify = reorderer(call.a, self.input.packing.order)
            call = call._replace(a=self.input.quantize(call.a, call, call.a.dtype))
        out = None if call.out is None else self._admitted("out", call.out)
        tensors = {name: x for name, x in call.tensors() if role_of(name) in OPERANDS}
        described = {name: self._admitted(name, x) for name, x in tensors.items()}
        if self.input and product.kernel_order(call.a.dim()) and _is_one(call.in_zero_point):
            described["a"] = _with_one_zero_point(described["a"])
        is_quantized = any(each.quantization for each in outlines)
        sums = torch.float32 if is_quantized else outlines[0].dtype
        self.rewrites = rewrites_for(product, call, sums)
        if call.more_b and any(
            {"a", "b"} & {*rewrites_for(product, each, sums)} for each in call.members()
        ):
            raise Apart("an operand is rotated")
        unchanged = call
        for name, each in self.rewrites.items():
            call = _with_copy(name, each.make, call)
            described[name] = describe(call.leaves()[name], self.function)

        self._floats = None if "a" in self.rewrites else self._input_floats(floats)
        # A kernel that derives scales is tried first, and one that leaves them to a pass next.
        may_derive = any(Output.could_derive(product, each) for each in outlines) and out is None
        for derives in (True, False)[not may_derive :]:
            self.outputs = [Output(product, call, each, out, derives) for each in outlines]
            try:
                self.lowering, self.implementation = self._implement(call, described, device)
                break
            except Refusal as refusal:
                if not derives and call.more_b:
                    raise Apart(refusal.cause.partition(": ")[2]) from None
                if not derives:
                    raise
        if not (self.implementation and self.implementation.follows_problem):
            self.lowering = self.lowering._replace(copies={}, notes=())
        if self.implementation and self.implementation.clears_rest:
            self.outputs[0].is_cleared &= not self.outputs[0].operand.rest_is_cleared
        # A refusal, or the choice to decode a rotated A, might not hold for another M.
        is_first_choice = derives == may_derive and not weighs_sizes(unchanged)
        self.takes_any_rows = is_first_choice and self._has_free_rows(unchanged)

    def _input_floats(self, x: torch.Tensor) -> InputFloats | None:
        if not (self.input and self.input.has_plain_row_scales and x.dtype != torch.float64):
            return None
        described = describe(x, self.function)
        found = InputFloats(described.values.element.storage, self.input.recipe)
        return found if described.is_aligned or self.densify else None

    def _has_free_rows(self, call: Call) -> bool:
        found, problem = self.implementation, self.lowering.problem
        if not (found and found.takes_any_rows and problem and problem.has_free_rows):
            return False
        outlines = [each.result for each in self.outputs]
        along_m = (call.a, call.c, call.out, *call.inputs)
        packings = [
            *(x._packing for x in along_m if isinstance(x, QuantizedTensor)),
            *(each.quantization.packing for each in outlines if each.quantization),
        ]
        return (
            self.product.has_rows(call)
            and not (self.densify or self.lowering.copies or any(each.view for each in outlines))
            and all(each.has_free_rows for each in packings)
        )

    def _implement(
        self, call: Call, described: dict[str, Operand], device: torch.device | None
    ) -> tuple[Lowering, Implementation | None]:
        product, results = self.product, [each.operand for each in self.outputs]
        inputs = tuple(described.get(f"inputs.{i}") for i in range(len(call.inputs)))
        lowerings = []
        for index, member in enumerate(call.members()):
            b, bias = (described.get(leaf_of(index, name)) for name in ("b", "bias"))
            assert b is not None
            d, *more = results if product.epilogue else [results[index]]
            operands = Operands(described["a"], b, described.get("c"), bias, d, inputs, tuple(more))
            lowerings.append(product.lower(member, operands, device))
        lowering = lowerings[0]
        if call.more_b:
            lowering = lowering._replace(problem=_joined(product, call, lowerings))
        if lowering.problem is None:
            return lowering, None
        problem = lowering.problem
        if self._floats and product.has_rows(call) and (problem.parts == 1 or problem.grouped):
            problem = problem._replace(input_floats=self._floats)
        require_sum_type(product.sum_type, problem, self.function)
        return lowering._replace(problem=problem), product.implement(problem, call, device)

    def _admitted(self, leaf: str, x: torch.Tensor) -> Operand:
        """Describes one of the call's tensors, and refuses it unless the product takes its type."""
        name = f"{self.function}: {self.product.name_of(leaf)}"
        if leaf.startswith("inputs."):
            return describe(x, name, takes_masks=True)
        operand = describe(x, name)
        if not self.product.kinds and not x.dtype.is_floating_point:
            raise TypeError(
                f"{name} holds {operand.label}, but must be a float tensor or a QuantizedTensor: "
                "wrap codes with fewbits.from_codes, or multiply integers with fewbits.gemm.Gemm"
            )
        kind = next((each for each in self.product.kinds if each.field == role_of(leaf)), None)
        return operand if kind is None else kind.admit(self.function, x, operand)

    def kernel(self) -> Kernel:
        """Describes the kernel, and lists everything that a call runs."""
        if self.implementation is None:
            return Kernel(NO_KERNEL, ("the result is empty",))
        kernel = self.implementation.kernel()
        on_gpu = bool(kernel.source)
        launches = (*self.launches_before(on_gpu), *kernel.launches, *self.launches_after(on_gpu))
        return dataclasses.replace(
            kernel, notes=(*self.lowering.notes, *kernel.notes), launches=launches
        )

    def launches_before(self, on_gpu: bool) -> list[str]:
        name = self.product.name_of("a")
        is_fused = self.implementation is not None and self.implementation.quantizes_input
        return [
            *(f"autocast casts {self.product.name_of(each)}" for each in self.casts),
            *[f"{name} is copied, so that it lies densely"] * bool(self.densify),
            *input_launches(self.product, None if is_fused else self.input, on_gpu),
            *(each.note for each in self.rewrites.values() if each.note),
            *(each.note for each in self.lowering.copies.values()),
            *(step for each in self.outputs for step in each.launches_before(on_gpu)),
        ]

    def launches_after(self, on_gpu: bool) -> list[str]:
        return [step for each in self.outputs for step in each.launches_after(on_gpu)]

    def steps_around(self) -> list[str]:
        """Lists what changes an operand before the kernels read it, or a result after them."""
        before = (*self.rewrites.values(), *self.lowering.copies.values())
        return [
            *[f"in_scheme quantizes {self.product.name_of('a')}"] * bool(self.input),
            *(each.note for each in before if each.note),
            *self.launches_after(on_gpu=False),
        ]

    def sources(self) -> list[str]:
        return self.implementation.sources() if self.implementation else []

    def rivals(self) -> list["Planned"]:
        """Returns the same plan around each kernel that could run, with its own first."""
        if self.implementation is None:
            return [self]
        twins = []
        for each in self.implementation.rivals():
            twins.append(twin := copy.copy(self))
            twin.implementation = each
            vars(twin).pop("_native_quantizations", None)
        return twins

    def visit(self, call: Call, visitor: "Visitor") -> None:
        """Gives the visitor each product that the call runs, with the call as that sees it."""
        visitor(self, call)

    def prepared(self) -> Prepared:
        """Returns the function that runs any call of this kind."""
        found = self.implementation
        return self._around(found.runner(*self._native_quantizations) if found else None)

    def prepared_for_rows(self, leading: Shape) -> Prepared:
        """Does what `prepared` does for an A with other leading sizes, if `takes_any_rows`."""
        assert self.implementation is not None
        launch = self.implementation.runner_for_rows(
            math.prod(leading), *self._native_quantizations
        )
        twin = object.__new__(Planned)
        vars(twin).update(vars(self))
        twin.input = self.input and self.input.with_rows(leading)
        twin.outputs = [each.with_rows(leading) for each in self.outputs]
        return twin._around(launch)

    def listed(self) -> "Listed":
        """Does what `prepared` does, for a product that is an entry of a list."""
        assert self.implementation is not None
        before, (start,), (finish,) = self._parts()

        def ready(call: Call) -> Call:
            for step in before:
                call = step(call)
            return call

        shared = self.implementation.shared(*self._native_quantizations)
        return Listed(self, shared, ready, start, finish)

    @property
    def _is_native(self) -> bool:
        return self.implementation is not None and self.implementation.is_native

    @functools.cached_property
    def _native_quantizations(self) -> tuple[Quantization | None, Quantization | None]:
        """The native call may quantize the input, and store the first result's given scales."""
        found = self.implementation
        fuses_input = (
            (self._is_native or (found is not None and found.quantizes_input))
            and self.input is not None
            and 0 not in self.input.packing.shape
            and self.input.packing.scheme._is_simple
            and "a" not in {*self.rewrites, *self.lowering.copies}
        )
        stored = self.outputs[0].stored if self._is_native else None
        return self.input if fuses_input else None, stored

    def _parts(self) -> tuple[list[Callable[[Call], Call]], list[Start], list[Finish | None]]:
        """Returns the steps before the kernels, and the functions that start and finish results."""
        first, is_native = self.outputs[0], self._is_native
        fuses_input, stored = self._native_quantizations[0] is not None, is_native and first.stored
        before = self._steps_before(fuses_input)
        if stored and self.given & {*OUT_SCALES}:
            before.append(stored.with_scales_laid_out)
        starts = [each.starter(not (each is first and is_native)) for each in self.outputs]
        return before, starts, [each.finisher() for each in self.outputs]

    def _around(self, launch: Runner | None) -> Prepared:
        """Adds the steps that come before and after the kernels."""
        before, starts, finishes = self._parts()
        start, finish = starts[0], finishes[0]

        def run_one(call: Call) -> torch.Tensor:
            ready = call
            for step in before:
                ready = step(ready)
            d = start(call)
            if launch:
                launch(ready, d)
            return finish(d, call) if finish else d

        def run_several(call: Call) -> tuple[torch.Tensor, ...]:
            ready = call
            for step in before:
                ready = step(ready)
            written = tuple([each(call) for each in starts])
            if launch:
                launch(ready, written)
            pairs = zip(finishes, written, strict=True)
            return tuple([each(d, call) if each else d for each, d in pairs])

        return run_several if len(self.outputs) > 1 or self.product.returns_tuple else run_one

    def _steps_before(self, fuses_input: bool) -> list[Callable[[Call], Call]]:
        steps: list[Callable[[Call], Call]] = []
        input, copies = self.input, [*self.rewrites.items(), *self.lowering.copies.items()]
        if input and not fuses_input:
            steps.append(
                lambda call: call.changed({"a": input.quantize(call.a, call, input.dtype)})
            )
        if fuses_input and self.densify:
            steps.append(functools.partial(_with_copy, "a", self.densify))
        if input and fuses_input and self.given & {*IN_SCALES}:
            steps.append(input.with_scales_laid_out)
        derived = next((each.derived for each in self.outputs if each.derived), None)
        if derived and self.given & {*OUT_SCALES}:
            steps.append(derived.with_scales_laid_out)
        return steps + [functools.partial(_with_copy, field, each.make) for field, each in copies]


Visitor = Callable[[Planned, Call], None]


class Listed(NamedTuple):
    """Holds the steps of one entry of a list, on either side of the launches that it shares."""

    planned: Planned
    shared: Shared
    ready: Callable[[Call], Call]
    start: Start
    finish: Finish | None


def plan_input(product: Product, call: Call) -> Quantization | None:
    x = call.a
    if product.in_scheme is None:
        return None
    found = Quantization.of(
        x, product.in_scheme, product.in_overflow, product.function, "in_", call
    )
    # A GPU reorders floats as quickly as codes, and one native call then does all the rest.
    order = product.kernel_order(x.dim())
    if order is None or x.is_cpu or found.recipe.needs_row_major:
        return found
    return found.in_order(order) if found.in_order(order).packing.suits_kernels else found


def _is_one(given: object) -> bool:
    return isinstance(given, int | float) or (
        isinstance(given, torch.Tensor) and given.numel() == 1
    )


def _with_one_zero_point(a: Operand) -> Operand:
    """Says that all samples have the first one's zero point, as a GPU's padding needs."""
    assert a.zero_points is not None
    return a._replace(zero_points=Matrix(a.zero_points.element, (CONSTANT,) * len(a.shape)))


def input_launches(product: Product, input: Quantization | None, on_gpu: bool) -> list[str]:
    if input is None:
        return []
    purpose = f"a first pass quantizes {product.name_of('a')} to {input.packing.scheme}"
    return input.launches(purpose, on_gpu)


def _joined(product: Product, call: Call, lowerings: Sequence[Lowering]) -> Problem:
    """Returns the first weight's problem, with the others as its siblings."""
    problems = [each.problem for each in lowerings if each.problem]
    if len(problems) < len(lowerings):
        raise Apart("a result is empty")
    first, *others = problems
    if any(each.layout != first.layout for each in others):
        raise Apart("their formats, their biases or their strides differ")
    alone: dict[str, Any] = {"expression": None, "inputs": (), "more_results": ()}
    siblings = tuple(each._replace(**alone) for each in others)
    return first._replace(expression=product.expression(call), siblings=siblings)


def spare_copy(x: torch.Tensor) -> torch.Tensor:
    """Returns a copy of an operand that has the same layout, gaps included."""
    return Raw.of_view(copy.deepcopy(x.source)) if isinstance(x, Raw) else copy.deepcopy(x.detach())


def _with_copy(leaf: str, make: Callable[[torch.Tensor], torch.Tensor], call: Call) -> Call:
    return call.changed({leaf: make(call.leaves()[leaf] if "." in leaf else getattr(call, leaf))})
