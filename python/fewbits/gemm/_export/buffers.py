"""Names the buffers and the numbers that an exported launcher takes."""

from collections.abc import Iterator
from typing import NamedTuple

from ..._ops import CONSTANT, Matrix, Operand, Problem
from ..._quant import ceil_div


class Buffer(NamedTuple):
    name: str
    leaf: str  # It belongs to this leaf of the call, or to the result "d".
    matrix: Matrix
    bytes: int
    is_values: bool = False
    is_written: bool = False
    has_global_scale: bool = False


class Number(NamedTuple):
    name: str
    type: str
    meaning: str


def suffix_of(sibling: int) -> str:
    return str(sibling + 1) if sibling else ""


def matrices_of(name: str, operand: Operand) -> Iterator[tuple[str, str, Matrix]]:
    """Yields the name of each buffer, the field of a problem that it fills, and its matrix."""
    yield name, "values", operand.values
    if operand.scales:
        yield f"{name}_scales", "scales", operand.scales
    if operand.zero_points:
        yield f"{name}_zero_points", "zero_points", operand.zero_points
    # These have the names that they have in a file.
    for index, each in enumerate(operand.upper_scales):
        yield f"{name}_scales_{index + 2}", f"upper_scales[{index}]", each
    for index, each in enumerate(operand.biases):
        yield f"{name}_biases{f'_{index + 1}' if index else ''}", f"biases[{index}]", each


def bytes_of(matrix: Matrix, operand: Operand) -> int:
    pairs = zip(matrix.axes, operand.shape, strict=True)
    spans = [
        axis.stride * (size if axis.run == 1 else ceil_div(size, axis.run))
        for axis, size in pairs
        if axis != CONSTANT
    ]
    return ceil_div(max(spans, default=matrix.element.width), 8)


def buffers_of(problem: Problem) -> list[Buffer]:
    """Returns them in the order of the launcher's parameters."""
    found = _of_operand("a", "a", problem.a)
    members = list(enumerate((problem, *problem.siblings)))
    for index, each in members:
        found += _of_operand(
            f"b{suffix_of(index)}", f"more_b.{index - 1}" if index else "b", each.b
        )
    if gather := problem.gather:
        images = gather.images(problem.m if gather.is_a else problem.k)
        at = [each.name for each in found].index("a" if gather.is_a else "b")
        found[at] = found[at]._replace(bytes=ceil_div(images * gather.image_stride, 8))
    found += _of_operand("c", "c", problem.c) if problem.c else []
    for index, each in members:
        if each.bias:
            leaf = f"more_biases.{index - 1}" if index else "bias"
            found += _of_operand(
                f"bias{suffix_of(index)}", leaf, Operand("", each.d.shape, each.bias)
            )
    for index, operand in enumerate(problem.inputs):
        found += _of_operand(f"input{index + 1}", f"inputs.{index}", operand) if operand else []
    results = (*problem.results, *(each.d for each in problem.siblings if not problem.combines))
    for index, operand in enumerate(results):
        found += _of_operand(f"d{suffix_of(index)}", "d", operand, is_result=True)
    return found


def _of_operand(name: str, leaf: str, operand: Operand, is_result: bool = False) -> list[Buffer]:
    return [
        Buffer(
            own,
            leaf,
            matrix,
            bytes_of(matrix, operand),
            is_values=field == "values",
            is_written=is_result and (field == "values" or operand.derived is not None),
            has_global_scale=field == "scales" and operand.has_global_scale,
        )
        for own, field, matrix in matrices_of(name, operand)
    ]


def numbers_of(problem: Problem) -> list[Number]:
    """Returns the parameters that follow the buffers."""
    found = []
    if problem.has_offsets:
        axis = "k" if problem.grouped_along_k else "m"
        meaning = (
            f"The end along {axis} of each of the {problem.parts} groups, in the GPU's memory."
        )
        found.append(Number("offsets", "const int32_t*", meaning))
    if problem.has_stored_alpha:
        found.append(Number("alpha", "const float*", "The product's factor, in the GPU's memory."))
    factors = {"alpha": not (problem.unit_alpha or problem.has_stored_alpha), "beta": problem.c}
    for name in filter(factors.get, factors):
        found.append(Number(name, "double", f"The factor of {'c' if name == 'beta' else 'a b'}."))
        if problem.d.values.element.is_complex:
            found.append(Number(f"{name}_imaginary", "double", "Its imaginary part."))
    for index, operand in enumerate(problem.inputs):
        if operand is None:
            found.append(Number(f"input{index + 1}", "double", "An input of the epilogue."))
    if any(each.derived and each.has_global_scale for each in problem.results):
        found.append(Number("out_global_scale", "float", "The global scale of the result."))
    if problem.accumulator and problem.accumulator.is_stochastic:
        found.append(Number("seed", "const uint64_t*", "The random seed, in the GPU's memory."))
    return found
