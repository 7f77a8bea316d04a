"""Writes the text that specialises a kernel of cpp/gemm/cuda/, and the launch that goes with it.

The text holds formats and tiles, but no sizes of the problem. Those reach the kernel at run time.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ..._ops import CONSTANT, Gather, Matrix, Problem, Role, Storage
from .constants import Constants, CppType
from .shared_memory import Struct

_AXES = ("batch[0]", "batch[1]", "batch[2]", "row", "column")

_NESTED_LEVELS = {"upper_scales": 2, "biases": 3}

_KERNEL = """\
#include "gemm/cuda/{header}"
{codecs}
namespace fewbits::gemm {{

struct Config {{
{members}

  static FB_INLINE constexpr Problem pin(Problem p) {{
{pins}
    return p;
  }}
}};

extern "C" __global__ void __launch_bounds__({threads}, {blocks_per_sm}) {name}(
    const __grid_constant__ Problem problem, void* workspace{parameters}) {{
  {template}::run(Config::pin(problem), workspace{arguments});
}}

}}  // namespace fewbits::gemm
"""
_MAP_PARAMETERS = "".join(f",\n    const __grid_constant__ ptx::TensorMap {name}" for name in "abd")


class TensorMap(NamedTuple):
    """Describes an operand's values to TMA. cpp/gemm/launch.h explains the fields."""

    role: Role
    element_bytes: int
    sizes: list[int]
    byte_strides: list[int]
    box: list[int]
    swizzle_bytes: int
    walk: Sequence[tuple[int, int, int]] = ()  # Only an im2col map has one.


class Launch(NamedTuple):
    name: str  # This is its entry point.
    purpose: str  # explain() shows this clause, such as "adds the slices of K".
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int
    programmatic_launch: bool  # If it is True, it may start before the previous kernel ends.
    maps: Sequence[TensorMap]


def make_launch(
    problem: Problem,
    *,
    name: str,
    purpose: str,
    header: str,
    template: str,
    constants: Sequence[Constants],
    blocks: int,
    threads: int,
    shared_memory: Struct | None = None,
    instruction: str = "",
    blocks_per_sm: int = 1,
    cluster: int = 1,
    programmatic_launch: bool = False,
    maps: Sequence[TensorMap] = (),
) -> Launch:
    """Writes a kernel's source, and returns it with a launch that agrees with it.

    Args:
        problem: gives the formats that the kernel is compiled for.
        name: the entry point.
        purpose: what the kernel does, as a clause for a user.
        header: the file of cpp/gemm/cuda/ that has the kernel.
        template: the C++ class whose `run` is the kernel's body.
        constants: the groups that make up its `Config`.
        blocks: the size of the grid.
        threads: the size of a block.
        shared_memory: its layout, which also gives the launch its size.
        instruction: the tensor-core function to put in `Config`.
        blocks_per_sm: the occupancy that the compiler must leave registers for.
        cluster: the blocks in a cluster.
        programmatic_launch: whether it uses programmatic dependent launch.
        maps: the TMA tensor maps of A, B and, if TMA stores it, D.
    """
    codecs: list[str] = []
    pins = _pins(problem, codecs)
    sections = [
        [_constant(field, getattr(group, field)) for field in group._fields] for group in constants
    ]
    if shared_memory:
        check = f'sizeof(SharedMemory) == {shared_memory.size}, "the launch provides this much"'
        sections.append([*shared_memory.declarations(), f"static_assert({check});"])
    if instruction:
        sections.append(instruction.splitlines())
    source = _KERNEL.format(
        header=header,
        codecs="".join(f"\n{text}" for text in codecs),
        members="\n\n".join("\n".join(f"  {line}" for line in lines) for lines in sections),
        pins="\n".join(f"    p.{line};" for line in pins),
        threads=threads,
        blocks_per_sm=blocks_per_sm,
        name=name,
        template=template,
        parameters=_MAP_PARAMETERS if maps else "",
        arguments=", {a, b}, d" if maps else "",
    )
    size = shared_memory.size if shared_memory else 0
    return Launch(name, purpose, source, blocks, threads, size, cluster, programmatic_launch, maps)


def formats_text(problem: Problem) -> str:
    """Returns all that a kernel's source takes from the problem."""
    codecs: list[str] = []
    return "\n".join(_pins(problem, codecs) + codecs)


def _constant(field: str, value: int | bytes | CppType | enum.Enum) -> str:
    name = _camel_case(field)
    if isinstance(value, CppType):
        return f"using {name} = {value.name};"
    if isinstance(value, bytes):
        bits = int.from_bytes(value, "little")
        return f"static constexpr uint{8 * len(value)}_t k{name} = {bits:#x};"
    kind = type(value).__name__
    if isinstance(value, enum.Enum):
        return f"static constexpr {kind} k{name} = {kind}::k{_camel_case(value.name)};"
    return f"static constexpr {kind} k{name} = {_literal(value)};"


def _camel_case(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def _literal(value: int) -> str:
    return str(value).lower()


def _pins(problem: Problem, codecs: list[str]) -> list[str]:
    """Returns the assignments that make a problem's formats constants, and adds to `codecs`."""
    pins = []
    for name in "abcd":
        operand = getattr(problem, name)
        for part in ("values", "scales", "zero_points"):
            pins += _matrix_pins(problem, f"{name}.{part}", getattr(operand, part, None), codecs)
        for part, most in _NESTED_LEVELS.items() if name in "ab" else ():
            levels = [*getattr(operand, part), *[None] * most]
            for index in range(most):
                pins += _matrix_pins(problem, f"{name}.{part}[{index}]", levels[index], codecs)
        if operand is None or not operand.has_global_scale:
            pins.append(f"{name}.global_scale = nullptr")
    pins += _matrix_pins(problem, "bias", problem.bias, codecs)
    pins += [f"batch_shape[{i}] = 1" for i, size in enumerate(problem.batch_shape) if size == 1]
    if not problem.grouped:
        pins.append("group_ends = nullptr")
    pins += _gather_pins(problem.gather)
    if problem.accumulator and (core := problem.accumulator.tensor_core):
        for name, x in core._asdict().items():
            text = f"{type(x).__name__}::k{_camel_case(x.name)}" if isinstance(x, enum.Enum) else x
            pins.append(f"accumulator.tensor_core.{name} = {text}")
        pins.append(f"accumulator.chunk = {problem.accumulator.chunk}")
    elif problem.accumulator:
        codecs.append(problem.accumulator.codec.constant("kAccumulatorCodec"))
        pins.append("accumulator.codec = &kAccumulatorCodec")
    if problem.unit_alpha:
        pins.append("alpha = {1, 0}")
    return [
        *pins,
        f"zero_point_after = {_literal(problem.d.zero_point_after)}",
        f"sum = gemm::Sum::k{problem.sum.name}",
        f"activation = Activation::k{_camel_case(problem.activation.name)}",
    ]


def _gather_pins(gather: Gather | None) -> list[str]:
    if gather is None:
        return ["gather = {}"]
    pins = [f"gather.operand = Gathered::k{'A' if gather.is_a else 'B'}"]
    # A few channels are read one by one, and dividing by their count would be most of the work.
    if gather.channels < 16:
        pins.append(f"gather.channels = {gather.channels}")
        pins.append(f"gather.inverse_of_channels = inverse_of({gather.channels})")
        if gather.axes[-1].stride <= 512:
            pins.append(f"gather.axes[2].stride = {gather.axes[-1].stride}")
    for index, axis in enumerate(gather.axes):
        names = ["taps", "step", "tap_step", "origin", "divisor"]
        names += [name for name in ("positions", "extent") if getattr(axis, name) == 1]
        pins += [f"gather.axes[{index}].{name} = {getattr(axis, name)}" for name in names]
    return pins


def _matrix_pins(
    problem: Problem, path: str, matrix: Matrix | None, codecs: list[str]
) -> list[str]:
    if matrix is None:
        return [f"{path} = {{}}"]
    # Only D is encoded, and only Codes need a codec to be read.
    codec = "nullptr"
    element = matrix.element
    if element.codec and (element.storage == Storage.Codes or path == "d.values"):
        codec = f"&kCodec{len(codecs)}"
        codecs.append(element.codec.constant(codec[1:]))
    flags = f"{_literal(element.is_complex)}, {_literal(element.conjugate)}"
    storage = f"Storage::k{element.storage.name}"
    pins = [f"{path}.element = {{{storage}, {element.bits}, {flags}, {codec}}}"]
    for name, axis, size in zip(_AXES, matrix.axes, (*problem.batch_shape, 0, 0), strict=True):
        if size == 1:
            continue
        is_fixed = axis == CONSTANT or (axis.stride == element.bits and name == "column")
        stride = axis.stride if is_fixed else f"p.{path}.{name}.stride"
        pins.append(f"{path}.{name} = {{{stride}, {axis.run}, {axis.step}}}")
    return pins
