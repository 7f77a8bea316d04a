"""Describes the matrix product to the front end."""

import dataclasses
import itertools
import math

import torch

from .._formats import has_text
from .._native import layout
from .._native.gemm import Mode
from .._ops import (
    Call,
    Like,
    Lowering,
    Operands,
    Problem,
    Product,
    Refusal,
    Shape,
    multiply,
    plain_values,
)
from .._runtime import broadcasts
from .._tensor import QuantizedTensor
from . import _devices
from ._batching import assemble
from ._bias import is_integer, scaled_bias


@has_text
@dataclasses.dataclass(frozen=True, eq=False)
class Matmul(Product):
    """Follows torch.matmul's rules for shapes.

    Offsets divide the rows, so that each group has its own B. If there is one B they divide K, and
    each group has its own D.
    """

    b_is_weight: bool = False  # If so, B comes as (N, K).
    single_mode: str | None = None  # A plan in this mode takes no batch.

    def name_of(self, leaf: str) -> str:
        return "other" if (self.function, leaf) == ("matmul", "b") else super().name_of(leaf)

    def normalized(self, call: Call) -> Call:
        if call.offsets is not None:
            return call._replace(offsets=call.offsets.contiguous())
        if not self.kinds and any(map(is_integer, (call.bias, *call.more_biases))):
            first, *others = map(self._float_bias, call.members())
            call = call._replace(bias=first, more_biases=tuple(others))
        bias = call.bias
        if self.kinds or call.more_b or bias is None or bias.dim() < 2:
            return call
        # A kernel's bias is one row, so a function's bias that has more joins the residual.
        if all(size == 1 for size in bias.shape[:-1]):
            return call._replace(bias=bias.flatten())
        if call.c is not None:
            bias = bias + plain_values(call.c).to(torch.promote_types(bias.dtype, torch.float32))
        return call._replace(c=bias, bias=None)

    def _float_bias(self, call: Call) -> torch.Tensor | None:
        if not is_integer(call.bias):
            return call.bias
        shape = self.result_shape(call)
        if not broadcasts(call.bias.shape, shape):
            raise ValueError(
                f"{self.function}: bias has the shape {tuple(call.bias.shape)}, which does not "
                f"broadcast to the result's {shape}"
            )
        return scaled_bias(self.function, call, self.channel_axes(call.b.shape))

    def channel_axes(self, weight: Shape) -> Shape:
        """Returns the weight's axes on which each column of the result has one index."""
        return () if len(weight) < 2 else (len(weight) - 1 - self.b_is_weight,)

    def result_shape(self, call: Call) -> Shape:
        function, a_name, b_name = self.function, self.name_of("a"), self.name_of("b")
        a, b = tuple(call.a.shape), tuple(call.b.shape)
        for name, shape in ((a_name, a), (b_name, b)):
            if not shape:
                raise ValueError(f"{function}: {name} has no axes; it needs one at least")
        if self.single_mode and len(a) > 2:
            cause = (
                f"{function}: a has shape {a}, but Mode.{self.single_mode} takes single matrices"
            )
            raise Refusal(cause, mode=Mode.Batched)
        b = b if self.b_is_weight else _transposed(b)
        if a[-1] != b[-1]:
            raise ValueError(
                f"{function}: {a_name} has {a[-1]} columns but {b_name} has {b[-1]} "
                f"{'columns' if self.b_is_weight else 'rows'}"
            )
        if call.offsets is not None:
            self._check_groups(a, b, call.offsets)
            return (a[0], b[1]) if len(b) == 3 else (call.offsets.shape[0], a[0], b[0])
        pairs = list(itertools.zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
        if any(x != y and x != 1 and y != 1 for x, y in pairs):
            raise ValueError(
                f"{function}: the batch shapes of {a_name}, {a[:-2]}, and of {b_name}, {b[:-2]}, "
                "do not broadcast"
            )
        return (*(y if x == 1 else x for x, y in pairs), *a[-2:-1], *b[-2:-1])

    def _check_groups(self, a: Shape, b: Shape, offsets: torch.Tensor) -> None:
        if len(a) != 2 or len(b) not in (2, 3):
            raise ValueError(
                f"{self.function}: with offsets, a must be (M, K) and b (groups, K, N) or (K, N), "
                f"but they have {len(a)} and {len(b)} axes"
            )
        is_sound = offsets.dtype == torch.int32 and offsets.dim() == 1
        if not is_sound or (len(b) == 3 and offsets.shape[0] != b[0]):
            ends = f"row of each of b's {b[0]} groups" if len(b) == 3 else "of each group along K"
            raise ValueError(
                f"{self.function}: offsets must be an int32 tensor with the end {ends}, but "
                f"has {offsets.dtype} and the shape {tuple(offsets.shape)}"
            )
        if len(b) == 2 and self.accumulator:
            raise ValueError(f"{self.function}: groups along K take no simulated accumulator")

    def result_order(self, call: Call, rank: int) -> Shape:
        axes = tuple(range(rank))
        return _transposed(axes) if self.out_layout is layout.ColumnMajor else axes

    def summed_axes(self, call: Call) -> dict[str, int] | None:
        if call.offsets is not None and call.b.dim() == 2:
            # A group along K may end inside a rotated run.
            return None
        return {"a": -1, "b": -1 if self.b_is_weight or call.b.dim() == 1 else -2}

    def has_rows(self, call: Call) -> bool:
        return self.out_layout is layout.RowMajor and all(
            each.b.dim() == 2 + (call.offsets is not None)
            and (each.bias is None or each.bias.dim() < 2 or call.offsets is not None)
            for each in call.members()
        )

    def lower(self, call: Call, operands: Operands, device: torch.device | None) -> Lowering:
        if (
            call.bias is not None
            and call.bias.dim() > 1
            and not self.kinds
            and call.offsets is None
        ):
            raise Refusal(f"{self.function}: a bias has more than one axis")
        if not self.b_is_weight and len(operands.b.shape) > 1:
            operands = operands._replace(b=operands.b.transposed())
        problem = self.finished(assemble(self.function, operands, call.offsets is not None), call)
        self._check_complex(problem)
        return Lowering(problem if math.prod(operands.d.shape) and problem.parts else None)

    def _check_complex(self, problem: Problem) -> None:
        if not problem.d.values.element.is_complex:
            if problem.is_complex or (problem.bias and problem.bias.element.is_complex):
                raise TypeError(
                    f"{self.function}: an operand is complex, but the result is {problem.d.label}"
                )
        elif self.accumulator or self.activation or self.epilogue:
            extra = (
                "accumulator"
                if self.accumulator
                else "activation"
                if self.activation
                else "epilogue"
            )
            raise ValueError(f"{self.function}: a complex result takes no {extra}")

    implement = _devices.implement

    def in_torch(self, a: torch.Tensor, b: torch.Tensor, call: Call) -> torch.Tensor:
        b = b.mT if self.b_is_weight and b.dim() > 1 else b
        if call.offsets is None:
            return a @ b
        spans = itertools.pairwise([0, *call.offsets.tolist()])
        if b.dim() == 2:
            return torch.stack([a[:, first:end] @ b[first:end] for first, end in spans])
        return torch.cat([a[first:end] @ b[group] for group, (first, end) in enumerate(spans)])

    def bias_shape(self, bias: Shape, a: Shape, b: Shape) -> Shape:
        # The bias has a row for each matrix, and a vector leaves the result without its axis.
        rows = (1,) if len(a) > 1 and len(bias) > 1 else ()
        return (*bias[:-1], *rows, *(bias[-1:] if len(b) > 1 else ()))

    def gradient_of(
        self, role: str, own: Like, other: torch.Tensor, gradient: torch.Tensor, call: Call
    ) -> torch.Tensor:
        # A quantized operand is used as it is: only the gradient is ever transposed.
        if call.offsets is not None:
            return self._grouped_gradient(role, own, other, gradient, call)
        a_rank, b_rank = (len(own.shape), other.dim())[:: 1 if role == "a" else -1]
        is_weight = self.b_is_weight or b_rank == 1
        gradient = gradient.unsqueeze(-1) if b_rank == 1 else gradient
        gradient = gradient.unsqueeze(-2) if a_rank == 1 else gradient
        other = plain_values(other).unsqueeze(0) if other.dim() == 1 else other
        shape = (1, *own.shape) if len(own.shape) == 1 else tuple(own.shape)
        is_turned = role == "b" and not is_weight
        if role == "b":
            if len(shape) == 2 and not isinstance(other, QuantizedTensor):
                other, gradient = other.flatten(0, -2), gradient.flatten(0, -2)
            gradient, shape = gradient.mT, _transposed(shape) if is_turned else shape
        # A product that is then added up over batch axes is kept in float32.
        is_final = gradient.shape[:-2] == shape[:-2] and own.dtype.itemsize > 1
        dtype = own.dtype if is_final or own.dtype is torch.float64 else torch.float32
        bare = self.bare(dtype, b_is_weight=role == "a" and not is_weight, single_mode=None)
        found = multiply(bare, Call(gradient, other, alpha=call.alpha))
        found = found.sum_to_size(shape).to(own.dtype)
        return (found.mT if is_turned else found).reshape(own.shape)

    def _grouped_gradient(
        self, role: str, own: Like, other: torch.Tensor, gradient: torch.Tensor, call: Call
    ) -> torch.Tensor:
        def product(a: torch.Tensor, b: torch.Tensor, b_is_weight: bool) -> torch.Tensor:
            dtype = own.dtype if own.dtype.itemsize > 1 else torch.float32
            bare = self.bare(dtype, b_is_weight=b_is_weight, single_mode=None)
            return multiply(bare, Call(a, b, offsets=call.offsets, alpha=call.alpha)).to(own.dtype)

        # The groups of one kind of product lie along the other axis in its gradients.
        if gradient.dim() == 3 and role == "a":
            return product(other, gradient, b_is_weight=True).mT
        if gradient.dim() == 3:
            return product(other.mT, gradient, b_is_weight=False)
        if role == "a":
            return product(gradient, other, b_is_weight=not self.b_is_weight)
        found = product(gradient.mT, other, b_is_weight=False)
        return found if self.b_is_weight else found.mT


def _transposed(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[:-3:-1])


LINEAR = Matmul("linear", b_is_weight=True)
MATMUL = Matmul("matmul")
