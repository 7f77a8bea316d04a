"""Plans one result of a product: what the kernel writes, and the steps before and after that."""

from collections.abc import Callable

import torch

from .._native.gemm_call import Replay
from .._quant import codec_of
from .._tensor import QuantizedTensor, check_writable, reorderer
from .call import Call, Raw, buffers_of
from .operands import require_distinct_elements
from .problem import DERIVED_BLOCKS, Operand, Shape
from .product import Product
from .quantizing import is_encodable
from .results import Outline, check_out, deliver, is_encoded


class Output:
    """`out` describes the call's own. With `derives`, the kernel finds block scales if it can."""

    def __init__(
        self, product: Product, call: Call, result: Outline, out: Operand | None, derives: bool
    ) -> None:
        self.function, self.result, self.has_out = product.function, result, out is not None
        found = result.quantization
        self.derived = found if derives and Output.could_derive(product, result) else None
        # The kernel writes a new tensor with this outline, or else the caller's `out`.
        self.written: Outline | None = None
        if out is not None and self._can_write_out(product, call, out):
            self.operand = out
        else:
            self.written = self._new_outline(product, call)
            recipe = self.derived.recipe if self.derived else None
            self.operand = self.written.describe()._replace(derived=recipe)
        # Otherwise a result is encoded under scales that are stored first, or is quantized after.
        encoded = self.written and self.written.quantization
        has_given_scales = encoded and encoded.packing.scheme.block is not None and not self.derived
        self.stored = encoded if has_given_scales else None
        self.second_pass = found if self.written and not encoded else None
        self.is_reordered = bool(self.written and self.written.order != result.order)
        # Kernels write neither the rows after the last group, nor the bits that pad a row.
        self.is_cleared = bool(
            (self.written and call.groups_rows(len(result.shape)))
            or (encoded and encoded.packing.scheme.element.bits % 8 and not self.derived)
        )
        # A GPU clears only those rows, where they are the end of a plain tensor.
        is_plain = self.written and not (encoded or self.written.view)
        if self.is_cleared and is_plain and result.order == (0, 1):
            self.operand = self.operand._replace(rest_is_cleared=True)

    @staticmethod
    def could_derive(product: Product, result: Outline) -> bool:
        """Says whether the result's blocks are short runs of a row, with nothing but a scale."""
        found = result.quantization
        if found is None or product.kernel_order(len(result.shape)) or not result.shape:
            return False
        scheme, (*outer, block) = found.packing.scheme, found.packing.extents
        return (
            is_encodable(scheme)
            and found.given.scale is None
            and not (scheme.zero_point or scheme.rule == "mse")
            and (found.given.global_scale is not None) == scheme.global_scale
            and found.recipe.element == codec_of(scheme.element)
            and block in DERIVED_BLOCKS
            and result.shape[-1] % block == 0
            and all(
                extent == 1 or size == 1 for extent, size in zip(outer, result.shape, strict=False)
            )
            and found.packing.order == result.order == tuple(range(len(result.shape)))
        )

    def _can_write_out(self, product: Product, call: Call, d: Operand) -> bool:
        out, found = call.out, self.result.quantization
        assert out is not None
        check_out(
            self.function, out, self.result.shape, str(found.packing.scheme) if found else None
        )
        require_distinct_elements(d, f"{self.function}: out")
        if isinstance(out, QuantizedTensor) and not (found or is_encodable(out.scheme)):
            raise TypeError(
                f"{self.function}: out is {out.scheme}, whose scales a kernel cannot keep "
                "while it writes the codes: ask for a result of that scheme"
            )
        return not (found and isinstance(out, QuantizedTensor)) and product.can_write(d, call)

    def _new_outline(self, product: Product, call: Call) -> Outline:
        result = self.result
        if result.quantization and not (self.derived or is_encoded(product, result)):
            result = result._replace(dtype=torch.float32, quantization=None)
        order = product.kernel_order(len(result.shape))
        if order is not None and not product.can_write(result.describe(), call):
            result = result.in_order(order)
        return result

    def with_rows(self, leading: Shape) -> "Output":
        """Returns the same plan for a result that has these sizes on all but its last axis."""
        twin = object.__new__(Output)
        vars(twin).update(vars(self))
        for name in ("result", "written", "derived", "stored", "second_pass"):
            if (sized := getattr(self, name)) is not None:
                setattr(twin, name, sized.with_rows(leading))
        return twin

    def launches_before(self, on_gpu: bool) -> list[str]:
        steps = ["the result is cleared, since the kernel writes only part of it"] * self.is_cleared
        if self.stored:
            purpose = f"the given scales of {self.stored.packing.scheme} are stored"
            steps += self.stored.launches(purpose, on_gpu, only_scales=True)
        return steps

    def launches_after(self, on_gpu: bool) -> list[str]:
        steps = ["the result is copied, since its channels are not last"] * self.is_reordered
        if second := self.second_pass:
            purpose = f"a second pass quantizes the result to {second.packing.scheme}"
            steps += second.launches(purpose, on_gpu)
        return steps + ["the result is copied to out"] * bool(self.has_out and self.written)

    def starter(self, stores_scales: bool) -> Callable[[Call], torch.Tensor]:
        """Returns the function that gives a call the tensor for its kernel to write."""
        if self.written is None:
            return self._for_writing
        allocate, stored = self.written.allocator(), self.stored if stores_scales else None
        if not (self.is_cleared or stored):
            return lambda _: allocate()

        def start(call: Call) -> torch.Tensor:
            Replay.note_other_step()
            d = allocate()
            buffers = buffers_of(d)
            if self.is_cleared:
                for buffer in buffers.present() if self.derived else [buffers.codes]:
                    buffer.zero_()
            if stored:
                stored.store_scales(call, buffers)
            return d

        return start

    def _for_writing(self, call: Call) -> torch.Tensor:
        """Refuses an `out` that cannot be written, and tells autograd that its values change."""
        out = call.out
        assert out is not None
        if isinstance(out, Raw):
            out.source.ref()._memory.before_writing(f"{self.function}: out")
        elif isinstance(out, QuantizedTensor):
            check_writable(out, self.function)
        else:
            torch.autograd.graph.increment_version(out)
        return out

    def finisher(self) -> Callable[[torch.Tensor, Call], torch.Tensor] | None:
        """Returns the function that makes the result of what the kernel wrote, if any must."""
        result, second, delivers = self.result, self.second_pass, self.has_out and self.written
        reorder = None
        if self.written and self.is_reordered:
            reorder = reorderer(self.written.allocator()(), result.order)

        def finish(d: torch.Tensor, call: Call) -> torch.Tensor:
            d = reorder(d) if reorder else d
            d = second.quantize(d, call, result.dtype) if second else d
            return deliver(self.function, d, call) if delivers else d

        return finish if reorder or second or delivers else None
