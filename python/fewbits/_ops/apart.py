"""Runs the products of a tuple of weights one by one, where no kernel takes them together.

The input is still quantized once. An epilogue gets the other products as float32 inputs of the
first one, so its results have the bits that one launch would give for the same sums.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence

import torch

from .call import Call, Results
from .kernel import Kernel
from .planning import Apart, Planned, Prepared, Visitor, input_launches, plan_input
from .product import Product
from .results import outlines_of, result_dtype
from .rotated_result import PlannedRotatedResult, has_rotated_result

# It takes a product and its checked call, and returns the results.
Step = Callable[[Product, Call], Results]
_NO_SCALES = None, None, None


def plan(
    product: Product, call: Call, device: torch.device | None, casts: Sequence[str] = ()
) -> "AnyPlanned":
    if has_rotated_result(product, call, device):
        return PlannedRotatedResult(product, call, device)
    try:
        return Planned(product, call, device, casts)
    except Apart as reason:
        return PlannedApart(product, call, device, str(reason))


class PlannedApart:
    """Has the methods of `Planned`."""

    def __init__(
        self, product: Product, call: Call, device: torch.device | None, reason: str
    ) -> None:
        self.product, self.reason, self.input = product, reason, plan_input(product, call)
        outlines, dtype = outlines_of(product, call), result_dtype(product, call.a)
        fixed = product.configured(in_scheme=None, out_dtype=product.out_dtype or dtype)
        if product.epilogue:
            wide = torch.promote_types(dtype, torch.float32)
            kinds = tuple(each for each in product.kinds if each.field != "out")
            other = fixed.configured(epilogue=None, out_scheme=None, out_dtype=wide, kinds=kinds)
            self.products = [fixed, *[other] * len(call.more_b)]
        else:
            self.products = [fixed.of_result(index) for index in range(len(outlines))]
        self.plans: list[Planned] = []

        def plan_one(product: Product, call: Call) -> Results:
            self.plans.append(Planned(product, call, device))
            return outlines_of(product, call)[0].allocator()()

        self._run(call, [plan_one] * len(self.products))
        self.implementation = self.plans[-1].implementation

    def _run(self, call: Call, steps: Sequence[Step]) -> Results:
        """Takes the weights from the last to the first, with one of `steps` for each."""
        a = self.input.quantize(call.a, call, self.input.dtype) if self.input else call.a
        weights, biases = (call.b, *call.more_b), (call.bias, *call.more_biases)
        # A member is put together by position, since `_replace` takes as long as a small kernel.
        shared = call.offsets, call.seed, *_NO_SCALES
        scales = call.out_scale, call.out_zero_point, call.out_global_scale
        numbers = call.shape, call.alpha, call.beta
        results: tuple = ()
        for step, product, b, bias in zip(
            steps, self.products[::-1], weights[::-1], biases[::-1], strict=True
        ):
            own = _NO_SCALES if product.out_scheme is None else scales
            last = (call.out, (*results, *call.inputs)) if product.epilogue else ()
            member = Call(a, b, call.c, bias, *shared, *own, *numbers, *last)
            found = step(product, member if bias is None else product.normalized(member))
            if product.epilogue:
                return found
            results = (found, *results)
        return results

    def kernel(self) -> Kernel:
        kernels = [each.kernel() for each in self.plans]
        launches = input_launches(self.product, self.input, bool(kernels[-1].source))
        return dataclasses.replace(
            kernels[-1],
            notes=(f"each weight has a launch of its own: {self.reason}", *kernels[-1].notes),
            launches=(*launches, *(step for each in kernels for step in each.launches)),
        )

    def rivals(self) -> list["PlannedApart"]:
        """Returns the plan with each kernel that could run the first weight's product."""
        twins = []
        for first in self.plans[-1].rivals():
            twins.append(twin := copy.copy(self))
            twin.plans, twin.implementation = [*self.plans[:-1], first], first.implementation
        return twins

    def visit(self, call: Call, visitor: Visitor) -> None:
        def visiting(plan: Planned) -> Step:
            def step(product: Product, own: Call) -> Results:
                visitor(plan, own)
                return () if product.epilogue else plan.prepared()(own)

            return step

        self._run(call, [visiting(each) for each in self.plans])

    def prepared(self) -> Prepared:
        def step(run: Prepared) -> Step:
            return lambda _, own: run(own)

        steps = [step(each.prepared()) for each in self.plans]
        return lambda call: self._run(call, steps)


AnyPlanned = Planned | PlannedApart | PlannedRotatedResult
