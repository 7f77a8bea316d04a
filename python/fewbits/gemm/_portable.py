"""Runs a product on a device that has no kernels, such as an AMD GPU, by torch's own operators."""

import torch

from .._ops import (
    Call,
    Implementation,
    Kernel,
    Problem,
    Product,
    Quantization,
    Raw,
    Results,
    Runner,
    Storage,
    Sum,
    as_argument,
    evaluated,
)
from .._tensor import QuantizedTensor
from .._tensor.quantize import quantize
from ._cpu import checked_ends

_FLOATS = (Storage.Float32, Storage.Float16, Storage.Bfloat16, Storage.Float64)


def has_kernels(device: torch.device) -> bool:
    # To torch, an AMD GPU is a "cuda" device too.
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


def can_express(product: Product, problem: Problem, call: Call) -> bool:
    """Says whether torch's operators can compute the call."""
    elements = [each.values.element for each in problem.results]
    is_quantized = product.quantizes if call.out is None else isinstance(call.out, QuantizedTensor)
    are_floats = all(d.storage in _FLOATS and not d.is_complex for d in elements)
    return (
        not any(isinstance(x, Raw) for x in call)
        and product.out_layout.name in ("RowMajor", "ColumnMajor")
        and (not problem.grouped if is_quantized else are_floats)
        and all(x.values.element.storage is not Storage.Tfloat32 for x in (problem.a, problem.b))
        and not (problem.accumulator or product.batch_invariant or problem.k == 0)
    )


class Portable(Implementation):
    follows_problem = False

    def __init__(self, product: Product, problem: Problem) -> None:
        self.product, self.grouped = product, problem.grouped
        # float64 stands in for the kernels' exact sums of integers.
        self.real = torch.float32 if problem.sum is Sum.Float32 else torch.float64

    def kernel(self) -> Kernel:
        return Kernel(
            "portable",
            ("fewbits has no kernels for this device",),
            ("the operands are decoded", "torch's operators multiply the decoded values"),
            place="in torch's operators",
        )

    def runner(self, input: Quantization | None, result: Quantization | None) -> Runner:
        return self._run

    def _run(self, call: Call, d: Results) -> None:
        product, results = self.product, d if isinstance(d, tuple) else (d,)
        shape = results[0].shape
        with torch.no_grad(), torch.autocast(call.a.device.type, enabled=False):
            a, b, rows = self._decoded(call.a), self._decoded(call.b), slice(None)
            ends = checked_ends(call.offsets, len(a) if self.grouped else len(b), product.function)
            if self.grouped:
                rows = slice(ends[-1])
            y = call.alpha.real * product.in_torch(a, b, call)
            if call.bias is not None:
                y = y + self._spread(self._decoded(call.bias), call)
            if call.c is not None:
                c = self._decoded(call.c)
                y = y + call.beta.real * (c.expand(shape)[rows] if self.grouped else c)
            found: tuple[torch.Tensor, ...] = (y,)
            if expression := product.expression(call):
                inputs = [as_argument(x, y) for x in call.inputs]
                inputs = [x.expand(shape)[rows] for x in inputs] if self.grouped else inputs
                found = evaluated(expression.text, [y, *inputs])
            for result, y in zip(results, found, strict=True):
                if isinstance(result, QuantizedTensor):
                    kept = {x: getattr(result, x) for x in ("scale", "zero_point", "global_scale")}
                    quantize(y.float(), result.scheme, **kept, out=result)
                else:
                    (result[rows] if self.grouped else result).copy_(y)

    def _decoded(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, QuantizedTensor):
            return QuantizedTensor(x._packing, x._buffers, self.real).dequantize()
        return x.to(self.real)

    def _spread(self, bias: torch.Tensor, call: Call) -> torch.Tensor:
        if call.offsets is None or not self.grouped:
            return bias.reshape(self.product.bias_shape(bias.shape, call.a.shape, call.b.shape))
        counts = call.offsets.diff(prepend=call.offsets.new_zeros(1))
        return torch.atleast_2d(bias).expand(len(counts), -1).repeat_interleave(counts, 0)
