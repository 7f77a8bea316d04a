"""The sizes that an exported convolution takes: those of the forward convolution's images."""

import math

from .._ops import Call, Problem, Shape
from ..gemm._export.sizing import Sizes, Sizing
from ._convolution import Convolution
from ._geometry import kernel_order_of, output_shape

_NAMES = ("depth", "height", "width")
_TITLES = {
    "fprop": "a is the input, b the filter and d the output (as matrices, a and d have a row for "
    "each pixel, and b and d a column for each output channel)",
    "dgrad": "a is the output's gradient, b the filter and d the input's gradient",
    "wgrad": "a is the output's gradient, b the input and d the filter's gradient",
}


class ConvSizing(Sizing):
    def __init__(self, product: Convolution, call: Call) -> None:
        super().__init__(product, call)
        self._task = task = product.task(call)
        a, b = tuple(call.a.shape), tuple(call.b.shape)
        pairs = {"fprop": (a, b), "dgrad": (task.shape, b), "wgrad": (b, task.shape)}
        self._input, self._filter = pairs[task.operator]
        stride, before, after, dilation, groups, mirrored = task.geometry
        self.title = (
            f"a convolution's {task.operator}, in which {_TITLES[task.operator]}. The sizes are "
            f"the input's. The stride is {stride}, the dilation {dilation}, and the padding "
            f"{before} before and {after} after. The count of groups is {groups}"
            f"{', and the filter is mirrored' * mirrored}"
        )

    @property
    def sizes(self) -> dict[str, int]:
        batch, _, *sides = self._input
        return {"batch": batch, **dict(zip(_NAMES[-len(sides) :], sides, strict=True))}

    def _images(self, sizes: Sizes) -> tuple[Shape, Shape]:
        """Returns the shapes of the forward convolution's input and output."""
        batch, *sides = (sizes[name] for name in self.sizes)
        input = (batch, self._input[1], *sides)
        return input, output_shape("export", self._task.geometry, input, self._filter)

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        (x, y), w = self._images(sizes), self._filter
        a, b, d = {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (y, x, w)}[self._task.operator]
        bias = {} if self.call.bias is None else {"bias": tuple(self.call.bias.shape)}
        return {"a": a, "b": b, **bias, **self._like_the_result(d)}

    def order_of(self, leaf: str, rank: int) -> Shape | None:
        is_whole = rank == len(self._input)
        return kernel_order_of(self._task.operator, leaf, rank) if is_whole else None

    def resized(self, problem: Problem, sizes: Sizes) -> Problem:
        operator, images = self._task.operator, self._images(sizes)
        source, walked = images[::-1] if operator == "dgrad" else images
        pixels = walked[0] * math.prod(walked[2:])
        problem = problem._replace(k=pixels) if operator == "wgrad" else problem._replace(m=pixels)
        if problem.gather is None:
            return problem
        axes = list(problem.gather.axes)
        stride = axes[-1].stride
        for index in range(-1, 1 - len(source), -1):
            sized = {"positions": walked[index], "extent": source[index], "stride": stride}
            axes[index] = axes[index]._replace(**sized)
            stride *= source[index]
        return problem._replace(gather=problem.gather._replace(image_stride=stride, axes=(*axes,)))
