"""Says which sizes an exported launcher takes, and what a call and its problem are at any sizes."""

import abc
from collections.abc import Mapping, Sequence

from ..._ops import CONSTANT, Axis, Call, Matrix, Operand, Problem, Product, Shape, stand_in_like
from ..._quant import ceil_div, round_up

Sizes = Mapping[str, int]


class Sizing(abc.ABC):
    """Keeps a call whose tensors are stand-ins. Any of the sizes may be traced ones."""

    title: str  # It says what is computed, in the launcher's own names, which fill in {terms}.

    def __init__(self, product: Product, call: Call) -> None:
        self.product = product
        self.call = call.changed({name: stand_in_like(x, x.shape) for name, x in call.tensors()})

    @property
    @abc.abstractmethod
    def sizes(self) -> dict[str, int]:
        """Returns the call's own, in the order of the launcher's parameters."""

    @abc.abstractmethod
    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        """Returns those of the call's leaves that follow the sizes, and the result's as "d"."""

    @abc.abstractmethod
    def resized(self, problem: Problem, sizes: Sizes) -> Problem:
        """Gives the call's problem other extents. Its operands are left to `problem_at`."""

    def order_of(self, leaf: str, rank: int) -> Shape | None:
        """Returns the order in which kernels want a tensor's axes, if they want one."""
        return None

    def call_at(self, sizes: Sizes) -> Call:
        shapes, changes = self.shapes(sizes), dict[str, object]()
        for name, x in self.call.tensors():
            if name in shapes:
                changes[name] = stand_in_like(x, shapes[name], self.order_of(name, x.dim()))
        return self.call.changed(changes | {"shape": self.call.shape and shapes["d"]})

    def problem_at(self, problem: Problem, sizes: Sizes) -> Problem:
        found = self.resized(problem, sizes)
        m, n, k = found[:3]
        return found._replace(
            a=_packed(found.a, m, k),
            b=_packed(found.b, n, k),
            c=found.c and _packed(found.c, m, n),
            bias=found.bias
            and _packed(Operand("", problem.d.shape, found.bias), m, n, pads=False).values,
            d=_packed(found.d, m, n),
            inputs=tuple(each and _packed(each, m, n) for each in found.inputs),
            more_results=tuple(_packed(each, m, n) for each in found.more_results),
            siblings=tuple(self.problem_at(each, sizes) for each in found.siblings),
        )

    def _like_the_result(self, result: Shape) -> dict[str, Shape]:
        """Returns the shapes of the tensors that broadcast to the result."""
        shapes = {"d": result}
        for name, x in self.call.tensors():
            if name in ("c", "out") or name.startswith("inputs."):
                pairs = zip(x.shape, result[len(result) - x.dim() :], strict=True)
                shapes[name] = tuple(1 if own == 1 else size for own, size in pairs)
        return shapes


class MatmulSizing(Sizing):
    title = "d = {terms}, where a is m x k and b is k x n"

    @property
    def sizes(self) -> dict[str, int]:
        a, b = self.call.a.shape, self.call.b.shape
        if min(len(a), len(b)) < 2:
            raise ValueError("export: a or b is a vector; give it a second axis of size 1")
        # Each of several weights keeps its own width.
        return {"m": a[-2], **({} if self.call.more_b else {"n": b[-1]}), "k": a[-1]}

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        call, m, k = self.call, sizes["m"], sizes["k"]
        n = sizes.get("n", call.b.shape[-1])
        batch = self.product.result_shape(call)[:-2]
        shapes = {"a": (*call.a.shape[:-2], m, k), "b": (*call.b.shape[:-2], k, n)}
        for name, x in call.tensors():
            if name.startswith("more_b."):
                shapes[name] = (*x.shape[:-2], k, x.shape[-1])
            elif "bias" in name:
                follows = name == "bias" and x.shape[-1:] == call.b.shape[-1:]
                shapes[name] = (*x.shape[:-1], n) if follows else tuple(x.shape)
        return shapes | self._like_the_result((*batch, m, n))

    def resized(self, problem: Problem, sizes: Sizes) -> Problem:
        # The leading axes of A may have been folded into M.
        m = sizes["m"] * (problem.m // self.call.a.shape[-2])
        return problem._replace(m=m, n=sizes.get("n", problem.n), k=sizes["k"])


def _packed(operand: Operand, rows: int, columns: int, pads: bool = True) -> Operand:
    shape = (*operand.shape[:-2], rows, columns)
    matrices = [
        _packed_matrix(each, operand.shape, shape, pads and index == 0)
        for index, each in enumerate(operand.matrices)
    ]
    return operand.with_matrices(matrices, shape)


def _packed_matrix(matrix: Matrix, old: Shape, new: Sequence[int], pads: bool) -> Matrix:
    """Keeps the packed axes packed at the new extents. With `pads`, rows are whole bytes."""
    axes, before, after = list(matrix.axes), matrix.element.width, matrix.element.width
    walked = [index for index, axis in enumerate(axes) if axis != CONSTANT]
    for count, index in enumerate(sorted(walked, key=lambda i: (axes[i].stride, old[i] > 1))):
        axis = axes[index]
        if count and pads and matrix.element.width % 8:
            before, after = round_up(before, 8), round_up(after, 8)
        stride = after if axis.stride == before and not axis.step else axis.stride
        axes[index] = Axis(stride, axis.run, axis.step)
        before = axis.stride * ceil_div(old[index], axis.run)
        after = stride * (new[index] if axis.run == 1 else ceil_div(new[index], axis.run))
    return Matrix(matrix.element, tuple(axes))
