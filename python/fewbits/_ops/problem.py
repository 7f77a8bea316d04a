"""A product as the kernels see it. cpp/gemm/problem.h has the same fields."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._expressions import is_relu
from .._formats import Fixed, Format
from .._native.gemm_call import Function, Storage, Sum
from .._native.quant import Codec
from .._quant import Compiled, Recipe, RunningSum, Shape
from .._runtime import broadcasts

BATCH_AXES = 3
# Kernels count in 32 bits, and a tile may reach past the end.
LARGEST_EXTENT = 2**31 - 2**12
# A kernel can derive the scales of a result whose blocks are this long.
DERIVED_BLOCKS = (8, 16, 32, 64, 128)


class Element(NamedTuple):
    name: str  # This is fewbits.dtype's name, such as "s8", or else a scheme's, such as "e4m3".
    storage: Storage
    bits: int
    is_complex: bool = False
    conjugate: bool = False
    # Only the elements of a format have the last three.
    codec: Codec | None = None
    needs_double: bool = False
    format: Format | None = None

    @property
    def is_integer(self) -> bool:
        return self.storage in (Storage.Signed, Storage.Unsigned)

    @property
    def is_whole(self) -> bool:
        """Says whether its values are whole multiples of one power of two."""
        return self.is_integer or isinstance(self.format, Fixed)

    @property
    def width(self) -> int:
        return self.bits * (2 if self.is_complex else 1)


class Axis(NamedTuple):
    """Index i lies (i // run) * stride + (i % run) * step bits along."""

    stride: int = 0
    run: int = 1
    step: int = 0


CONSTANT = Axis()


class Matrix(NamedTuple):
    """In a Problem, its axes are the three of the batch, and then the row and the column."""

    element: Element
    axes: tuple[Axis, ...]

    @property
    def row(self) -> Axis:
        return self.axes[-2]

    @property
    def column(self) -> Axis:
        return self.axes[-1]


class Operand(NamedTuple):
    label: str  # Messages name its scheme or dtype by this.
    shape: Shape
    values: Matrix
    scales: Matrix | None = None
    zero_points: Matrix | None = None
    has_global_scale: bool = False
    zero_point_after: bool = False
    is_aligned: bool = True  # It is if each of its buffers starts at a multiple of 16 bytes.
    widened_from: Format | None = None  # All its values belong to this narrower format.
    # Both go from fine blocks to coarse ones. Only A and B may have them.
    upper_scales: tuple[Matrix, ...] = ()
    biases: tuple[Matrix, ...] = ()
    derived: Recipe | None = None  # A result's scales are written by this recipe, and not read.
    is_float16: bool = False  # It is a float16 tensor, so its values suit that type's range.
    # The values are a GPU's copy of one piece, and have this shape. The other matrices are whole.
    is_staged: bool = False
    rest_is_cleared: bool = False  # The kernels must zero a result's rows after the last group.

    @property
    def matrices(self) -> list[Matrix]:
        own = [each for each in (self.values, self.scales, self.zero_points) if each]
        return [*own, *self.upper_scales, *self.biases]

    @property
    def derived_block(self) -> int:
        """Returns the length of the blocks whose scales the kernel derives, or else 1."""
        if not (self.derived and self.scales):
            return 1
        return self.shape[-1] if self.scales.column == CONSTANT else self.scales.column.run

    @property
    def is_nested(self) -> bool:
        return bool(self.upper_scales or self.biases)

    @property
    def scales_change_along_k(self) -> bool:
        """Nested levels count as changing, since no epilogue applies them."""
        return self.is_nested or (self.scales is not None and self.scales.column != CONSTANT)

    def with_matrices(self, matrices: Iterable[Matrix], shape: Shape) -> "Operand":
        """Replaces each of `matrices` by the next of these."""
        new = iter(matrices)
        return self._replace(
            shape=shape,
            values=next(new),
            scales=self.scales and next(new),
            zero_points=self.zero_points and next(new),
            upper_scales=tuple(next(new) for _ in self.upper_scales),
            biases=tuple(next(new) for _ in self.biases),
        )

    def with_axes(self, sources: Sequence[int | None], shape: Shape) -> "Operand":
        """Makes axis i what axis sources[i] was. The operand is constant along a None."""

        def moved(matrix: Matrix) -> Matrix:
            return Matrix(
                matrix.element, tuple(CONSTANT if i is None else matrix.axes[i] for i in sources)
            )

        return self.with_matrices(map(moved, self.matrices), shape)

    def with_new_axis(self, at: int) -> "Operand":
        """Adds an axis of size 1. `at` is negative, and counts among the new axes."""
        rank, at = len(self.shape), len(self.shape) + 1 + at
        sources = [*range(at), None, *range(at, rank)]
        return self.with_axes(sources, (*self.shape[:at], 1, *self.shape[at:]))

    def transposed(self) -> "Operand":
        sources = [*range(len(self.shape) - 2), -1, -2]
        return self.with_axes(sources, tuple(self.shape[i] for i in sources))

    def broadcast(self, shape: Shape) -> "Operand":
        added = len(shape) - len(self.shape)
        own = [i if size == shape[added + i] else None for i, size in enumerate(self.shape)]
        return self.with_axes([None] * added + own, shape)


class GatherAxis(NamedTuple):
    """A position and a tap meet the source at (position * step + tap * tap_step + origin) /
    divisor. Where that is no whole number under `extent`, or is negative, they meet padding."""

    positions: int = 1
    taps: int = 1
    step: int = 1
    tap_step: int = 0
    origin: int = 0
    divisor: int = 1
    extent: int = 1
    stride: int = 0  # This counts bits.


class Gather(NamedTuple):
    """Says how a convolution reads A or B, as cpp/gemm/gather.h describes."""

    is_a: bool
    channels: int
    image_stride: int
    axes: tuple[GatherAxis, ...]  # There are three, and the outermost comes first.
    # If this is True, a GPU's tiles each take one phase of the divisors (cpp/gemm/cuda/phases.cuh).
    is_phased: bool = False
    # If this is True, the problem is that of the kernel which writes out B's patches.
    is_staged: bool = False

    @property
    def phases(self) -> int:
        return math.prod(axis.divisor for axis in self.axes) if self.is_phased else 1

    def images(self, pixels: int) -> int:
        return pixels // math.prod(axis.positions for axis in self.axes)


class InputFloats(NamedTuple):
    """Says that A is made from dense, aligned floats, with nothing but a scale for each row."""

    storage: Storage
    recipe: Recipe


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batch_shape: Shape
    grouped: bool
    a: Operand
    b: Operand  # Its shape is (N, K).
    c: Operand | None
    bias: Matrix | None
    d: Operand
    expression: Compiled | None = None
    inputs: tuple[Operand | None, ...] = ()  # A number has None.
    more_results: tuple[Operand, ...] = ()
    # These are the problems of the other weights that share the launch. They have no expression.
    siblings: tuple["Problem", ...] = ()
    unit_alpha: bool = True
    has_stored_alpha: bool = False
    accumulator: RunningSum | None = None
    gather: Gather | None = None
    grouped_along_k: bool = False  # If it is True, each matrix of the batch has a share of K.
    input_floats: InputFloats | None = None  # A kernel may quantize these itself.
    # If this is not 0, the kernel takes a list of problems, and is chosen for about this many.
    list_length: int = 0
    scratch_bytes: int | None = None  # This replaces the usual bound on staged copies.

    @property
    def parts(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def has_offsets(self) -> bool:
        return self.grouped or self.grouped_along_k

    @property
    def likely_rows(self) -> int:
        """Returns M. A large group is taken to have twice the mean count of rows."""
        return min(-(-2 * self.m // self.parts), self.m) if self.grouped else self.m

    @property
    def k_shares(self) -> int:
        """Counts the matrices of D that K is divided among."""
        return self.parts if self.grouped_along_k else 1

    @property
    def has_free_rows(self) -> bool:
        """Says whether M could be smaller with no other change, since rows lie outermost."""
        along_m = [self.a, self.c, *self.inputs, *self.results]
        return (
            min(self.m, self.n, self.k) > 1
            and (self.parts == 1 or self.grouped)
            and not self.gather
            and all(x.values.row.stride > x.values.column.stride for x in (self.a, *self.results))
            and all(
                each.row == CONSTANT
                or (each.row.run == 1 and each.row.stride >= each.column.stride)
                for x in filter(None, along_m)
                for each in x.matrices
            )
            and all(each.has_free_rows for each in self.siblings)
        )

    @property
    def suits_list(self) -> bool:
        """Says whether an entry of cpp/gemm/list.h holds all that it could have of its own."""
        is_fused = self.siblings or self.more_results or self.derives_scales
        return self.parts == 1 and not (is_fused or self.has_offsets or self.accumulator)

    def with_rows(self, m: int) -> "Problem":
        """Changes M, and no stride."""

        def sized(x: Operand) -> Operand:
            return x._replace(shape=(*x.shape[:BATCH_AXES], m, x.shape[-1]))

        return self._replace(
            m=m,
            a=sized(self.a),
            c=self.c and sized(self.c),
            d=sized(self.d),
            inputs=tuple(each and sized(each) for each in self.inputs),
            more_results=tuple(map(sized, self.more_results)),
            siblings=tuple(each.with_rows(m) for each in self.siblings),
        )

    @property
    def results(self) -> tuple[Operand, ...]:
        return self.d, *self.more_results

    @property
    def function(self) -> Function:
        if self.expression is None:
            return Function.Identity
        return Function.Relu if is_relu(self.expression.program) else Function.Other

    @property
    def combines(self) -> bool:
        """Says whether the expression takes the siblings' products too."""
        arguments = self.expression.program.argument_count if self.expression else 1
        return bool(self.siblings) and arguments > 1 + len(self.inputs)

    @property
    def derives_scales(self) -> bool:
        return any(each.derived for each in self.results)

    @property
    def layout(self) -> tuple[object, ...]:
        """Returns what siblings must have in common: all but N and their results' strides."""
        d, read = self.d, (self.a, self.b, self.c)
        return (
            (self.m, self.k, self.batch_shape, self.bias, d.has_global_scale, d.derived),
            [each and each._replace(shape=()) for each in read],
            [
                (x.element, x.column, [(axis.run, axis.step, axis == CONSTANT) for axis in x.axes])
                for x in d.matrices
            ],
        )

    @property
    def is_complex(self) -> bool:
        return any(each.values.element.is_complex for each in (self.a, self.b, self.c) if each)

    @property
    def sum(self) -> Sum:
        a, b, d = (each.values.element for each in (self.a, self.b, self.d))
        if self.accumulator:
            if any(each.needs_double for each in (self.accumulator, a, b)):
                return Sum.Float64
        elif _is_whole(self.a) and _is_whole(self.b):
            fits = a.bits + b.bits + self.k.bit_length() < 64
            return Sum.Integer if fits or (d.is_integer and not d.codec) else Sum.Float64
        wide_integer = any(each.is_integer and each.bits > 24 for each in (a, b))
        wide_float = Storage.Float64 in (a.storage, b.storage, d.storage)
        return Sum.Float64 if wide_integer or wide_float else Sum.Float32


def _is_whole(operand: Operand) -> bool:
    numbers = [each.element for each in (operand.values, operand.zero_points) if each]
    return all(each.is_integer for each in numbers) and not operand.scales_change_along_k


def require_broadcast(function: str, name: str, shape: Shape, target: Shape) -> None:
    if not broadcasts(shape, target):
        raise ValueError(
            f"{function}: {name} has shape {tuple(shape)}, which does not broadcast to "
            f"{tuple(target)}"
        )


def merged_axis(outer: Axis, inner: Axis, inner_extent: int) -> Axis | None:
    """Returns the one axis that walks both, if there is one."""
    if inner_extent == 1:
        return outer
    runs, rest = divmod(inner_extent, inner.run)
    return inner if outer == Axis(runs * inner.stride) and not rest else None
