"""A GEMM call as data, mirroring cpp/gemm/problem.h, and the rules that shapes follow."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

BATCH_AXES = 3
# Kernels count in 32 bits, and a tile may reach past the end.
LARGEST_EXTENT = 2**31 - 2**12
# Where each operand's values lie among a call's buffers (cpp/gemm/call.h).
A_BUFFER, B_BUFFER, C_BUFFER, D_BUFFER = 0, 3, 6, 9
BIAS_BUFFER, OFFSETS_BUFFER = 12, 13

Shape = tuple[int, ...]


class Storage(enum.IntEnum):
    Absent = 0
    Float32 = 1
    Float16 = 2
    Bfloat16 = 3
    Float64 = 4
    Tfloat32 = 5
    Signed = 6
    Unsigned = 7
    Codes = 8


class Sum(enum.IntEnum):
    Integer = 0
    Float32 = 1
    Float64 = 2


class Activation(enum.IntEnum):
    none = 0
    relu = 1
    relu6 = 2
    gelu = 3
    gelu_tanh = 4
    silu = 5
    sigmoid = 6
    tanh = 7


class Element(NamedTuple):
    name: str  # as fewbits.dtype has it ("s8", "bf16"), or else as a scheme does ("e4m3")
    storage: Storage
    bits: int
    is_complex: bool = False
    conjugate: bool = False
    codec: Any = None
    needs_double: bool = False  # to encode it
    format: Any = None  # beside a codec

    @property
    def is_integer(self) -> bool:
        return self.storage in (Storage.Signed, Storage.Unsigned)


class Axis(NamedTuple):
    """Index i lies (i // run) * stride + (i % run) * step bits along."""

    stride: int = 0
    run: int = 1
    step: int = 0


CONSTANT = Axis()


class Matrix(NamedTuple):
    """In a Problem its axes are the three of the batch, then the row and the column."""

    element: Element
    axes: tuple[Axis, ...]

    @property
    def row(self) -> Axis:
        return self.axes[-2]

    @property
    def column(self) -> Axis:
        return self.axes[-1]


class Operand(NamedTuple):
    label: str  # for messages: its scheme or dtype
    shape: Shape
    values: Matrix
    scales: Matrix | None = None
    zero_points: Matrix | None = None
    global_scale_at: int | None = None  # in bytes, among the scales
    zero_point_after: bool = False
    is_aligned: bool = True  # whether each of its buffers starts at a multiple of 16 bytes
    widened_from: Any = None  # the narrower format that all its values belong to

    @property
    def matrices(self) -> list[Matrix]:
        return [each for each in (self.values, self.scales, self.zero_points) if each]

    @property
    def scales_change_along_k(self) -> bool:
        return self.scales is not None and self.scales.column != CONSTANT

    def with_axes(self, sources: Sequence[int | None], shape: Shape) -> "Operand":
        """Axis i becomes what axis sources[i] was; along a None the operand is constant."""

        def moved(matrix: Any) -> Any:
            return matrix and Matrix(
                matrix.element, tuple(CONSTANT if i is None else matrix.axes[i] for i in sources)
            )

        return self._replace(
            shape=shape,
            values=moved(self.values),
            scales=moved(self.scales),
            zero_points=moved(self.zero_points),
        )

    def with_new_axis(self, at: int) -> "Operand":
        """`at` is negative, and counts among the result's axes."""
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


class RunningSum(NamedTuple):
    """A simulated accumulator."""

    codec: Any
    chunk: int
    digits: int
    needs_double: bool
    is_stochastic: bool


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
    stride: int = 0  # in bits


class Gather(NamedTuple):
    """How a convolution reads A or B: cpp/gemm/gather.h."""

    is_a: bool
    channels: int
    image_stride: int
    axes: tuple[GatherAxis, ...]  # three, the outermost first


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batch_shape: Shape
    grouped: bool
    a: Operand
    b: Operand  # as (N, K)
    c: Operand | None
    bias: Matrix | None
    d: Operand
    activation: Activation
    unit_alpha: bool
    accumulator: RunningSum | None = None
    gather: Gather | None = None
    inline_terms: tuple[int, int] | None = None  # see cpp/gemm/problem.h

    @property
    def parts(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def zero_point_after(self) -> bool:
        return self.d.zero_point_after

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


class Names(NamedTuple):
    """What the caller calls things, for messages."""

    function: str
    a: str
    b: str
    c: str


def result_shape(names: Names, a: Shape, b: Shape, grouped: bool = False) -> Shape:
    """As torch.matmul's, but for `b` as [..., N, K]. Sizes may be symbolic."""
    for name, shape in ((names.a, a), (names.b, b)):
        if not shape:
            raise ValueError(f"{names.function}: {name} has no axes; it needs one at least")
    if a[-1] != b[-1]:
        lines = "columns" if names.b == "weight" else "rows"
        raise ValueError(
            f"{names.function}: {names.a} has {a[-1]} columns but {names.b} has {b[-1]} {lines}"
        )
    if grouped:
        if (len(a), len(b)) != (2, 3):
            raise ValueError(
                f"{names.function}: with offsets, a must be (M, K) and b (groups, K, N), but they "
                f"have {len(a)} and {len(b)} axes"
            )
        return a[0], b[1]
    rank = max(len(a[:-2]), len(b[:-2]))
    batches = [(1,) * (rank - len(shape[:-2])) + tuple(shape[:-2]) for shape in (a, b)]
    if any(x != y and x != 1 and y != 1 for x, y in zip(*batches, strict=True)):
        raise ValueError(
            f"{names.function}: the batch shapes of {names.a}, {tuple(a[:-2])}, and of {names.b}, "
            f"{tuple(b[:-2])}, do not broadcast"
        )
    return (*(y if x == 1 else x for x, y in zip(*batches, strict=True)), *a[-2:-1], *b[-2:-1])


def require_broadcast(function: str, name: str, shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{function}: {name} has shape {tuple(shape)}, which does not broadcast to "
            f"{tuple(target)}"
        )


def assemble(
    names: Names,
    a: Operand,
    b: Operand,
    c: Operand | None,
    bias: Operand | None,
    d: Operand,
    *,
    activation: Activation,
    grouped: bool,
    unit_alpha: bool,
    accumulator: RunningSum | None = None,
) -> Problem:
    """`b` is [..., N, K] and `bias` [..., N], and `d` has the result_shape."""
    if c:
        require_broadcast(names.function, names.c, c.shape, d.shape)
        c = c.broadcast(d.shape)
    if len(b.shape) == 1:
        b, c, d = b.with_new_axis(-2), c and c.with_new_axis(-1), d.with_new_axis(-1)
    if len(a.shape) == 1:
        a, c, d = a.with_new_axis(-2), c and c.with_new_axis(-2), d.with_new_axis(-2)
    batch, (m, n), k = b.shape[:1] if grouped else d.shape[:-2], d.shape[-2:], a.shape[-1]
    if bias:
        require_broadcast(names.function, "bias", bias.shape, (*batch, n))
        bias = bias.broadcast((*batch, n)).with_new_axis(-2)
    if k == 0:
        a, b = (Operand(each.label, each.shape, each.values) for each in (a, b))
    if k <= 1:
        a, b = (each.with_axes([*range(len(each.shape) - 1), None], each.shape) for each in (a, b))

    extents = [(m, k), (n, k), (m, n), (m, n), (m, n)]
    operands = [
        each and each.broadcast((*batch, *extent))
        for each, extent in zip((a, b, c, bias, d), extents, strict=True)
    ]
    if not grouped:
        operands = _merge_batch_axes(operands)
    shape = operands[-1].shape  # type: ignore[union-attr]
    batch, m = shape[:-2], shape[-2]
    if len(batch) > BATCH_AXES or max(m, n, k, math.prod(batch)) > LARGEST_EXTENT:
        raise ValueError(
            f"{names.function}: M = {m}, N = {n}, K = {k} and the batch {batch} pass a limit: "
            f"{LARGEST_EXTENT} each, and {BATCH_AXES} batch axes that strides cannot merge"
        )
    padding = (1,) * (BATCH_AXES - len(batch))
    full: list[Any] = [each and each.broadcast(padding + each.shape) for each in operands]
    a, b, c, bias, d = full
    problem = Problem(
        m, n, k, padding + batch, grouped, a, b, c, bias and bias.values, d, activation, unit_alpha
    )._replace(accumulator=accumulator)
    _require_fitting_types(names.function, problem)
    return problem


def _require_fitting_types(function: str, problem: Problem) -> None:
    is_complex = problem.d.values.element.is_complex
    if not is_complex and (
        problem.is_complex or (problem.bias and problem.bias.element.is_complex)
    ):
        raise TypeError(f"{function}: an operand is complex, but the result is {problem.d.label}")
    if is_complex and problem.accumulator:
        raise ValueError(f"{function}: a complex result takes no accumulator")
    if is_complex and problem.activation:
        raise ValueError(f"{function}: a complex result takes no activation")


def merged_axis(outer: Axis, inner: Axis, inner_extent: int) -> Axis | None:
    """The one axis that walks both, if there is one."""
    if inner_extent == 1:
        return outer
    runs, rest = divmod(inner_extent, inner.run)
    return inner if outer == Axis(runs * inner.stride) and not rest else None


def _merge_batch_axes(operands: list[Operand | None]) -> list[Operand | None]:
    """Folds each batch axis into the next where strides allow, the last one into M."""
    rank = len(operands[0].shape)  # type: ignore[union-attr]
    for outer in reversed(range(rank - 2)):
        shape = operands[-1].shape  # type: ignore[union-attr]
        into_m = outer == len(shape) - 3
        merged: list[Operand | None] = []
        for index, operand in enumerate(operands):
            # B has no M axis, and a bias may not change along it.
            must_be_constant = into_m and index in (1, 3)
            merged.append(operand and _merge_pair(operand, outer, must_be_constant))
        if merged.count(None) == operands.count(None):
            operands = merged
    return operands


def _merge_pair(operand: Operand, outer: int, must_be_constant: bool) -> Operand | None:
    shape = list(operand.shape)
    outer_extent = shape.pop(outer)
    inner_extent = shape[outer]
    if not must_be_constant:
        shape[outer] *= outer_extent
    fields: dict[str, Any] = {}
    for name in ("values", "scales", "zero_points"):
        if matrix := getattr(operand, name):
            outer_axis, inner_axis = matrix.axes[outer : outer + 2]
            if outer_extent == 1:
                axis = inner_axis
            elif must_be_constant:
                axis = inner_axis if outer_axis == CONSTANT else None
            else:
                axis = merged_axis(outer_axis, inner_axis, inner_extent)
            if axis is None:
                return None
            axes = (*matrix.axes[:outer], axis, *matrix.axes[outer + 2 :])
            fields[name] = Matrix(matrix.element, axes)
    return operand._replace(shape=tuple(shape), **fields)
