"""Plans a call: decides every step that it takes, and makes one function that runs them."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from .._tensor import QuantizedTensor, check_writable, lies_densely, reorderer
from .call import IN_SCALES, OPERANDS, OUT_SCALES, Call, Raw, buffers_of
from .kernel import Kernel
from .kinds import require_sum_type
from .operands import Operands, describe, require_distinct_elements
from .problem import Operand
from .product import Product
from .quantizing import Quantization, is_encodable
from .results import Outline, check_out, deliver, is_encoded, outline_of
from .rewrites import rewrites_for

Prepared = Callable[[Call], torch.Tensor]


class Planned:
    """Holds the decisions for one kind of call. It keeps none of the call's tensors.

    With no device, the tensors are stand-ins, and it plans for the chip that the product names.
    `casts` names the operands that autocast has cast already.
    """

    def __init__(
        self, product: Product, call: Call, device: torch.device | None, casts: Sequence[str] = ()
    ) -> None:
        self.product, self.function = product, product.function
        self.result = outline_of(product, call)
        self.given, self.casts = {field for field, _ in call.tensors()}, casts
        self.input = self._plan_input(call)
        self.densify: Callable[[torch.Tensor], torch.Tensor] | None = None
        if self.input:
            if not lies_densely(call.a, self.input.packing.order):
                self.densify = reorderer(call.a, self.input.packing.order)
            call = call._replace(a=self.input.quantize(call.a, call, call.a.dtype))
        # The kernel writes a new tensor with this outline, or else the caller's `out`.
        self.written, d = self._plan_result(call)
        tensors = {field: x for field, x in call.tensors() if field in OPERANDS}
        described = {field: self._admitted(field, x) for field, x in tensors.items()}
        sums = torch.float32 if self.result.quantization else self.result.dtype
        self.rewrites = rewrites_for(product, call, sums)
        for field, each in self.rewrites.items():
            call = _with_copy(field, each.make, call)
            described[field] = describe(getattr(call, field), self.function)
        operands = Operands(
            described["a"], described["b"], described.get("c"), described.get("bias"), d
        )
        self.lowering, self.implementation = product.lower(call, operands, device), None
        if problem := self.lowering.problem:
            require_sum_type(product.sum_type, problem, self.function)
            self.implementation = product.implement(problem, call, device)
        if not (self.implementation and self.implementation.follows_problem):
            self.lowering = self.lowering._replace(copies={}, notes=())
        # A quantized result is either encoded under scales that are stored first, or comes after.
        encoded = self.written and self.written.quantization
        self.stored = encoded if encoded and encoded.packing.scheme.block is not None else None
        self.second_pass = self.result.quantization if self.written and not encoded else None
        self.is_reordered = self.written is not None and self.written.order != self.result.order
        # A kernel writes neither the rows after the last group, nor the bits that pad a row.
        self.is_cleared = bool(
            (self.written and "offsets" in self.given)
            or (encoded and encoded.packing.scheme.element.bits % 8)
        )

    def _plan_input(self, call: Call) -> Quantization | None:
        product, x = self.product, call.a
        if product.in_scheme is None:
            return None
        found = Quantization.of(
            x, product.in_scheme, product.in_overflow, self.function, "in_", call
        )
        # A GPU reorders floats as quickly as codes, and one native call then does all the rest.
        order = product.kernel_order(x.dim())
        if order is None or x.is_cpu or found.recipe.needs_row_major:
            return found
        return found.in_order(order) if found.in_order(order).packing.suits_kernels else found

    def _plan_result(self, call: Call) -> tuple[Outline | None, Operand]:
        product, result, found = self.product, self.result, self.result.quantization
        if call.out is not None:
            d = self._admitted("out", call.out)
            check_out(
                self.function, call.out, result.shape, str(found.packing.scheme) if found else None
            )
            require_distinct_elements(d, f"{self.function}: out")
            if isinstance(call.out, QuantizedTensor) and not (
                found or is_encodable(call.out.scheme)
            ):
                raise TypeError(
                    f"{self.function}: out is {call.out.scheme}, whose scales a kernel cannot keep "
                    "while it writes the codes: ask for a result of that scheme"
                )
            if not (found and isinstance(call.out, QuantizedTensor)) and product.can_write(d, call):
                return None, d
        if found and not is_encoded(product, result):
            result = result._replace(dtype=torch.float32, quantization=None)
        order = product.kernel_order(len(result.shape))
        if order is not None and not product.can_write(result.describe(), call):
            result = result.in_order(order)
        return result, result.describe()

    def _admitted(self, field: str, x: torch.Tensor) -> Operand:
        """Describes one of the call's tensors, and refuses it unless the product takes its type."""
        name = f"{self.function}: {self.product.name_of(field)}"
        operand = describe(x, name)
        if not self.product.kinds and not x.dtype.is_floating_point:
            raise TypeError(
                f"{name} holds {operand.label}, but must be a float tensor or a QuantizedTensor: "
                "wrap codes with fewbits.from_codes, or multiply integers with fewbits.gemm.Gemm"
            )
        kind = next((each for each in self.product.kinds if each.field == field), None)
        return operand if kind is None else kind.admit(self.function, x, operand)

    def kernel(self) -> Kernel:
        """Describes the kernel, and lists everything that a call runs."""
        if self.implementation is None:
            return Kernel("no", ("the result is empty",))
        kernel, name = self.implementation.kernel(), self.product.name_of("a")

        def passes(
            found: Quantization | None, purpose: str, only_scales: bool = False
        ) -> list[str]:
            return (
                found.launches(
                    purpose.format(found.packing.scheme), bool(kernel.source), only_scales
                )
                if found
                else []
            )

        launches = (
            *(f"autocast casts {self.product.name_of(each)}" for each in self.casts),
            *[f"{name} is copied, so that it lies densely"] * bool(self.densify),
            *passes(self.input, f"a first pass quantizes {name} to {{}}"),
            *(each.note for each in self.rewrites.values() if each.note),
            *(each.note for each in self.lowering.copies.values()),
            *["the result is cleared, since the kernel writes only part of it"] * self.is_cleared,
            *passes(self.stored, "the given scales of {} are stored", only_scales=True),
            *kernel.launches,
            *["the result is copied, since its channels are not last"] * self.is_reordered,
            *passes(self.second_pass, "a second pass quantizes the result to {}"),
            *["the result is copied to out"] * bool("out" in self.given and self.written),
        )
        return dataclasses.replace(
            kernel, notes=(*self.lowering.notes, *kernel.notes), launches=launches
        )

    def tune(self, call: Call) -> None:
        if self.implementation is None:
            return
        # The caller's `out` is left as it is.
        d = self.written.allocator()() if self.written else spare_copy(call.out)  # type: ignore[arg-type]
        if self.stored:
            self.stored.store_scales(call, buffers_of(d))
        for step in self._steps_before(fuses_input=False):
            call = step(call)
        self.implementation.tune(call, d)

    def prepared(self) -> Prepared:
        """Returns the function that runs any call of this kind."""
        found, function = self.implementation, self.function
        is_native = found is not None and found.is_native
        fuses_input = (
            is_native
            and self.input is not None
            and 0 not in self.input.packing.shape
            and self.input.packing.scheme._is_simple
            and "a" not in {*self.rewrites, *self.lowering.copies}
        )
        launch = (
            found.runner(self.input if fuses_input else None, self.stored if is_native else None)
            if found
            else None
        )
        before, after = self._steps_before(fuses_input), self._steps_after()
        if is_native and self.stored and self.given & {*OUT_SCALES}:
            before.append(self.stored.with_scales_laid_out)
        stored, is_cleared = None if is_native else self.stored, self.is_cleared
        allocate = self.written and self.written.allocator()

        def run(call: Call) -> torch.Tensor:
            ready = call
            for step in before:
                ready = step(ready)
            d = allocate() if allocate else _for_writing(call.out, function)  # type: ignore[arg-type]
            if is_cleared:
                buffers_of(d).codes.zero_()
            if stored:
                stored.store_scales(call, buffers_of(d))
            if launch:
                launch(ready, d)
            for finish in after:
                d = finish(d, call)
            return d

        return run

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
        return steps + [functools.partial(_with_copy, field, each.make) for field, each in copies]

    def _steps_after(self) -> list[Callable[[torch.Tensor, Call], torch.Tensor]]:
        steps: list[Callable[[torch.Tensor, Call], torch.Tensor]] = []
        result, second = self.result, self.second_pass
        if self.written and self.is_reordered:
            reorder = reorderer(self.written.allocator()(), result.order)
            steps.append(lambda d, _: reorder(d))
        if second:
            steps.append(lambda d, call: second.quantize(d, call, result.dtype))
        if "out" in self.given and self.written:
            steps.append(functools.partial(deliver, self.function))
        return steps


def spare_copy(x: torch.Tensor) -> torch.Tensor:
    """Returns a copy of an operand that has the same layout, gaps included."""
    return Raw.of_view(copy.deepcopy(x.source)) if isinstance(x, Raw) else copy.deepcopy(x.detach())


def _with_copy(field: str, make: Callable[[torch.Tensor], torch.Tensor], call: Call) -> Call:
    return call.changed({field: make(getattr(call, field))})


def _for_writing(out: torch.Tensor, function: str) -> torch.Tensor:
    """Refuses an `out` that cannot be written, and tells autograd that its values change."""
    if isinstance(out, Raw):
        out.source.ref()._memory.before_writing(f"{function}: out")
    elif isinstance(out, QuantizedTensor):
        check_writable(out, function)
    else:
        torch.autograd.graph.increment_version(out)
    return out
