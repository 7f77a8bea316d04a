"""Plans a call: decides every step that it takes, and makes one function that runs them."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from .._quant.memory import is_aligned
from .._tensor import QuantizedTensor
from .._tensor.tensor import check_writable
from .call import IN_SCALES, OUT_SCALES, Call, Held, Tensorlike
from .kernel import Kernel
from .operands import Operands, describe, require_distinct_elements
from .problem import Operand, Shape
from .product import Implementation, Product, Runner
from .quantizing import Quantization
from .reordering import in_order
from .results import Outline, check_out, deliver, is_encoded, outline_of, type_of
from .sum_type import require_sum_type

Prepared = Callable[[Call], Tensorlike]


class _Empty(Implementation):
    def kernel(self) -> Kernel:
        return Kernel("no", ("the result is empty",))

    def runner(self, input: Quantization | None, result: Quantization | None) -> Runner:
        return lambda call, d: None


class Planned:
    """Holds the decisions for one kind of call. It keeps none of the call's tensors.

    With no device, the tensors are stand-ins, and it plans for the chip that the product names.
    """

    def __init__(self, product: Product, call: Call, device: torch.device | None) -> None:
        self.product, self.function = product, product.function
        self.result = outline_of(product, call)
        self.is_grouped, self.has_out = call.offsets is not None, call.out is not None
        self.input = self._plan_input(call)
        self.has_input_copy = False
        if self.input:
            x = call.a
            is_dense = x.permute(self.input.packing.order).is_contiguous() and is_aligned(x)
            self.has_input_copy = not is_dense
            call = call._replace(a=self.input.quantize(x, call, x.dtype))
        self.written, d = self._plan_result(call)
        a, b, c, bias = (self._admitted(name, call) for name in ("a", "b", "c", "bias"))
        assert a is not None and b is not None
        self.lowering = product.lower(call, Operands(a, b, c, bias, d), device)
        self.implementation: Implementation = _Empty()
        if problem := self.lowering.problem:
            require_sum_type(product.sum_type, problem, self.function)
            self.implementation = product.implement(problem, call, device)
        self.copies = self.lowering.copies if self.implementation.follows_problem else {}
        self.tensor_scales = {name for name, _ in call.tensors()} & {*IN_SCALES, *OUT_SCALES}

    def _plan_input(self, call: Call) -> Quantization | None:
        scheme, x = self.product.in_scheme, call.a
        if scheme is None:
            return None
        assert isinstance(x, torch.Tensor)
        found = Quantization.of(x, scheme, self.product.in_overflow, self.function, "in_", call)
        # A GPU reorders floats as quickly as codes, and one native call then does all the rest.
        order = self.product.kernel_order(x.dim())
        if order is None or x.is_cpu or found.recipe.needs_row_major:
            return found
        return found.in_order(order) if found.in_order(order).packing.suits_kernels else found

    def _plan_result(self, call: Call) -> tuple[Outline | None, Operand]:
        """Returns the new tensor that the kernel writes, or None for `out`, and its description."""
        product, result, out = self.product, self.result, call.out
        if out is not None:
            d = self._admitted("out", call)
            assert d is not None
            is_replaced = isinstance(out, QuantizedTensor) and result.quantization
            wanted = str(result.quantization.packing.scheme) if is_replaced else type_of(out)
            check_out(self.function, out, result.shape, wanted)
            require_distinct_elements(d, f"{self.function}: out")
            if not is_replaced and product.can_write(d, call):
                return None, d
        if result.quantization and not is_encoded(product, result):
            result = result._replace(dtype=torch.float32, quantization=None)
        order = product.kernel_order(len(result.shape))
        if order is not None and not product.can_write(result.describe(), call):
            result = result.in_order(order)
        return result, result.describe()

    def _admitted(self, field: str, call: Call) -> Operand | None:
        """Describes one of the call's tensors, and refuses it unless the product takes its type."""
        if (x := getattr(call, field)) is None:
            return None
        name = f"{self.function}: {self.product.name_of(field)}"
        operand = describe(x, name)
        if not self.product.kinds and not x.dtype.is_floating_point:
            raise TypeError(
                f"{name} holds {operand.label}, but must be a float tensor or a QuantizedTensor: "
                "wrap codes with fewbits.from_codes, or multiply integers with fewbits.gemm.Gemm"
            )
        for kind in self.product.kinds:
            if kind.field == field:
                operand = kind.admit(self.function, x, operand)
        return operand

    @property
    def _stored(self) -> Quantization | None:
        """Returns the result's quantization, if its scales are stored before the kernel runs."""
        found = self.written and self.written.quantization
        return found if found and found.packing.scheme.block is not None else None

    @property
    def _second_pass(self) -> Quantization | None:
        is_wide = self.written is not None and self.written.quantization is None
        return self.result.quantization if is_wide else None

    @property
    def _is_reordered(self) -> bool:
        return self.written is not None and self.written.order != self.result.order

    def kernel(self) -> Kernel:
        """Describes the kernel, and lists everything that a call runs."""
        kernel, before, after = self.implementation.kernel(), [], []
        if not kernel.launches:
            return kernel
        on_gpu, name = kernel.source is not None, self.product.name_of("a")
        if self.input:
            before += [f"{name} is copied, so that it lies densely"] * self.has_input_copy
            purpose = f"a first pass quantizes {name} to {self.input.packing.scheme}"
            before += self.input.launches(purpose, on_gpu)
        before += [copy.note for copy in self.copies.values()]
        if self.written and (self.is_grouped or self._has_partial_bytes):
            before.append("the result is cleared, since the kernel leaves some of its bits alone")
        if self._stored:
            before += self._stored.launches("the result's given scales are stored", on_gpu, True)
        if self._is_reordered:
            after.append("the result is copied, since it does not have its channels last")
        if second := self._second_pass:
            purpose = f"a second pass quantizes the result to {second.packing.scheme}"
            after += second.launches(purpose, on_gpu)
        after += ["the result is copied to out"] * (self.has_out and self.written is not None)
        notes = self.lowering.notes if self.implementation.follows_problem else ()
        return dataclasses.replace(
            kernel, notes=(*notes, *kernel.notes), launches=(*before, *kernel.launches, *after)
        )

    @property
    def _has_partial_bytes(self) -> bool:
        found = self.written and self.written.quantization
        return bool(found and found.packing.scheme.element.bits % 8)

    def tune(self, call: Call) -> None:
        """Leaves the caller's `out` as it is."""
        if self.written is not None:
            d = self.written.allocator()()
        elif isinstance(call.out, torch.Tensor) and not isinstance(call.out, QuantizedTensor):
            d = call.out.new_empty_strided(call.out.shape, call.out.stride())
        else:
            d = call.out.clone()
        ready = functools.reduce(lambda each, step: step(each), self._steps_before(False), call)
        if self._stored:
            self._stored.store_scales(call, d._buffers)
        self.implementation.tune(ready, d)

    def prepared(self) -> Prepared:
        """Returns the function that runs any call of this kind."""
        is_native = self.implementation.is_native
        fuses_input = is_native and "a" not in self.copies
        launch = self.implementation.runner(
            self.input if fuses_input else None, self._stored if is_native else None
        )
        before, after = self._steps_before(fuses_input), self._steps_after()
        stored = None if is_native else self._stored
        if stored is None and self._stored and self.tensor_scales & {*OUT_SCALES}:
            before.append(self._stored.with_scales_laid_out)
        allocate = self.written and self.written.allocator(self.is_grouped)
        function = self.function

        def run(call: Call) -> Tensorlike:
            ready = call
            for step in before:
                ready = step(ready)
            d = allocate() if allocate else _for_writing(call.out, function)
            if stored:
                stored.store_scales(call, d._buffers)
            launch(ready, d)
            for finish in after:
                d = finish(d, call)
            return d

        return run

    def _steps_before(self, fuses_input: bool) -> list[Callable[[Call], Call]]:
        steps: list[Callable[[Call], Call]] = []
        if (input := self.input) and not fuses_input:
            steps.append(lambda call: call._replace(a=input.quantize(call.a, call, input.dtype)))
        elif input:
            if self.has_input_copy:
                steps.append(lambda call: call._replace(a=_dense(call.a, input.packing.order)))
            if self.tensor_scales & {*IN_SCALES}:
                steps.append(input.with_scales_laid_out)
        if copies := self.copies:
            steps.append(
                lambda call: call.changed(
                    {field: copy.make(getattr(call, field)) for field, copy in copies.items()}
                )
            )
        return steps

    def _steps_after(self) -> list[Callable[[torch.Tensor, Call], torch.Tensor]]:
        steps: list[Callable[[torch.Tensor, Call], torch.Tensor]] = []
        order, dtype = self.result.order, self.result.dtype
        if self._is_reordered:
            steps.append(lambda d, _: in_order(d, order))
        if second := self._second_pass:
            steps.append(lambda d, call: second.quantize(d, call, dtype))
        if self.has_out and self.written is not None:
            steps.append(functools.partial(deliver, self.function))
        return steps


def _dense(x: torch.Tensor, order: Shape) -> torch.Tensor:
    x = in_order(x, order)
    return x if is_aligned(x) else x.clone()


def _for_writing(out: Tensorlike, function: str) -> Tensorlike:
    """Refuses an `out` that cannot be written, and tells autograd that its values change."""
    if isinstance(out, Held):
        out.view.ref()._memory.before_writing(f"{function}: out")
    elif isinstance(out, QuantizedTensor):
        check_writable(out, function)
    else:
        torch.autograd.graph.increment_version(out)
    return out
