"""Writes the text that specialises a kernel of cpp/gemm/cuda/, and the launch that goes with it.

The text holds formats and tiles, but no sizes of the problem. Those reach the kernel at run time.
"""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..._ops import CONSTANT, Gather, Matrix, Operand, Problem, Role, Storage
from .constants import Constants, CppType, TileEpilogueConstants
from .shared_memory import Struct

_AXES = ("batch[0]", "batch[1]", "batch[2]", "row", "column")

_NESTED_LEVELS = {"upper_scales": 2, "biases": 3}
_RESULTS = ("d", "results")

_KERNEL = """\
{includes}{codecs}{derived}
namespace fewbits::gemm {{

struct Config {{
{members}

  static FB_INLINE constexpr Problem pin(Problem p) {{
{pins}
    return p;
  }}

  static FB_INLINE constexpr Extras pin(Extras p) {{
{extra_pins}
    return p;
  }}
}};

extern "C" __global__ void __launch_bounds__({threads}, {blocks_per_sm}) {name}(
    const __grid_constant__ Problem problem, void* workspace{parameters}) {{
  Problem pinned = Config::pin({problem});
{pointers}  {template}::run(pinned, workspace{arguments});
}}

}}  // namespace fewbits::gemm
"""
_DERIVED = """
namespace result{index} {{
using namespace fewbits::quant;
{recipe}}}

template <>
struct fewbits::gemm::DerivedScales<{index}> {{
  static constexpr int kBlock = {block};
  static constexpr bool kIgnoresTinyQuotients = {ignores};
  static FB_INLINE quant::Codec element() {{ return result{index}::element(); }}
  static FB_INLINE quant::Scaling scaling() {{ return result{index}::scaling(); }}
}};
"""


class TensorMap(NamedTuple):
    """Describes an operand's values to TMA. cpp/gemm/launch.h explains the fields."""

    role: Role
    element_bytes: int
    sizes: list[int]
    byte_strides: list[int]
    box: list[int]
    swizzle_bytes: int
    walk: Sequence[tuple[int, int, int]] = ()  # Only an im2col map has one.
    sibling: int = 0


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
    definitions: str = "",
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
        definitions: what must come before `Config`.
        blocks_per_sm: the occupancy that the compiler must leave registers for.
        cluster: the blocks in a cluster.
        programmatic_launch: whether it uses programmatic dependent launch.
        maps: the TMA tensor maps of A, of each B and, if TMA stores them, of each D.
    """
    codecs: list[str] = []
    pins, extra_pins = _pins(problem, codecs), _extra_pins(problem, codecs)
    sections = [
        [_constant(field, getattr(group, field)) for field in group._fields] for group in constants
    ]
    products = 1 + len(problem.siblings)
    extras = {
        "inputs": ("Input", len(problem.inputs)),
        "results": ("Result", len(problem.more_results)),
        "siblings": ("Sibling", products if problem.siblings else 0),
    }
    arrays = [f"  {kind} {array}[{count}];" for array, (kind, count) in extras.items() if count]
    expression = "::Expression" if problem.expression else "NoExpression"
    sections.append([f"using Expression = {expression};", "struct Extras {", *arrays, "};"])
    parameters = ["Config::Extras extras"] * bool(arrays)
    arguments, headers = ", {a, b.at}, d.at", [header]
    if problem.list_length:
        parameters.append(f"List<Config, {_literal(bool(maps))}> list")
        arguments, headers = ", {*list.maps(), list.maps() + 1}, nullptr", [header, "list.cuh"]
    elif maps:
        parameters += ["ptx::TensorMap a", *(f"ptx::TensorMaps<{products}> {x}" for x in "bd")]
    # The siblings are indexed at run time, so they stay among the parameters.
    pointers = [
        *["const Config::Extras own = Config::pin(extras)"] * bool(arrays),
        *["pinned.inputs = own.inputs"] * bool(problem.inputs),
        *["pinned.more_results = own.results"] * bool(problem.more_results),
        *["pinned.siblings = extras.siblings"] * bool(problem.siblings),
    ]
    codecs += [problem.expression.source] if problem.expression else []
    codecs += [definitions] * bool(definitions)
    if shared_memory:
        check = f'sizeof(SharedMemory) == {shared_memory.size}, "the launch provides this much"'
        sections.append([*shared_memory.declarations(), f"static_assert({check});"])
    if instruction:
        sections.append(instruction.splitlines())
    source = _KERNEL.format(
        includes="".join(f'#include "gemm/cuda/{each}"\n' for each in headers),
        problem="list.own(problem)" if problem.list_length else "problem",
        codecs="".join(f"\n{text}" for text in codecs),
        members="\n\n".join("\n".join(f"  {line}" for line in lines) for lines in sections),
        derived=_derived_scales(problem) if _has_spans(constants) else "",
        pins="\n".join(f"    p.{line};" for line in pins),
        extra_pins="\n".join(f"    p.{line};" for line in extra_pins),
        pointers="".join(f"  {line};\n" for line in pointers),
        threads=threads,
        blocks_per_sm=blocks_per_sm,
        name=name,
        template=template,
        parameters="".join(f",\n    const __grid_constant__ {each}" for each in parameters),
        arguments=arguments if maps else "",
    )
    size = shared_memory.size if shared_memory else 0
    return Launch(name, purpose, source, blocks, threads, size, cluster, programmatic_launch, maps)


def formats_text(problem: Problem) -> str:
    """Returns all that a kernel's source takes from the problem."""
    codecs: list[str] = []
    pins = _pins(problem, codecs) + _extra_pins(problem, codecs)
    expression = problem.expression.text if problem.expression else ""
    return "\n".join([*pins, *codecs, expression, _derived_scales(problem)])


def _has_spans(constants: Sequence[Constants]) -> bool:
    return any(isinstance(group, TileEpilogueConstants) for group in constants)


def _derived_scales(problem: Problem) -> str:
    return "".join(
        _DERIVED.format(
            index=index,
            recipe=d.derived.native.source,
            block=d.derived_block,
            ignores=_literal(d.derived.native.ignores_tiny_quotients),
        )
        for index, d in enumerate(problem.results)
        if d.derived
    )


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


@functools.cache
def _camel_case(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def _literal(value: int) -> str:
    return str(value).lower()


def _pins(problem: Problem, codecs: list[str]) -> list[str]:
    """Returns the assignments that make a problem's formats constants, and adds to `codecs`."""
    pins = []
    for name in "abcd":
        operand = getattr(problem, name)
        pins += _operand_pins(problem, name, operand, codecs)
        for part, most in _NESTED_LEVELS.items() if name in "ab" else ():
            levels = [*getattr(operand, part), *[None] * most]
            for index in range(most):
                pins += _matrix_pins(problem, f"{name}.{part}[{index}]", levels[index], codecs)
    pins += _matrix_pins(problem, "bias", problem.bias, codecs)
    pins += [f"batch_shape[{i}] = 1" for i, size in enumerate(problem.batch_shape) if size == 1]
    if problem.list_length or not any(x.is_staged for x in (problem.a, problem.b, problem.d)):
        pins.append("piece = p.whole()")
    if not problem.grouped:
        pins.append("group_ends = nullptr")
    if not problem.grouped_along_k:
        pins.append("depth_ends = nullptr")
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
        pins.append("given_alpha = {1, 0}")
    if not problem.has_stored_alpha:
        pins.append("stored_alpha = nullptr")
    return [
        *pins,
        f"sum = gemm::Sum::k{problem.sum.name}",
        f"function = Function::k{problem.function.name}",
        f"input_count = {len(problem.inputs)}",
        f"more_result_count = {len(problem.more_results)}",
        f"sibling_count = {1 + len(problem.siblings) if problem.siblings else 0}",
    ]


def _extra_pins(problem: Problem, codecs: list[str]) -> list[str]:
    arrays = {"inputs": problem.inputs, "results": problem.more_results}
    return [
        pin
        for name, operands in arrays.items()
        for index, operand in enumerate(operands)
        for pin in _operand_pins(problem, f"{name}[{index}]", operand, codecs)
    ]


def _operand_pins(
    problem: Problem, path: str, operand: Operand | None, codecs: list[str]
) -> list[str]:
    pins = []
    for part in ("values", "scales", "zero_points"):
        pins += _matrix_pins(problem, f"{path}.{part}", getattr(operand, part, None), codecs)
    if operand is None or not operand.has_global_scale:
        pins.append(f"{path}.global_scale = nullptr")
    if operand and path.startswith(_RESULTS):
        pins.append(f"{path}.zero_point_after = {_literal(operand.zero_point_after)}")
    return pins


def _gather_pins(gather: Gather | None) -> list[str]:
    if gather is None:
        return ["gather = {}"]
    operand = "StagedB" if gather.is_staged else "A" if gather.is_a else "B"
    pins = [f"gather.operand = Gathered::k{operand}"]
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
        if gather.is_phased and axis.divisor > 1:
            in_phase = f"ceil_div(p.gather.axes[{index}].positions, {axis.divisor})"
            pins.append(f"gather.axes[{index}].inverse_of_positions = inverse_of({in_phase})")
    return pins


def _matrix_pins(
    problem: Problem, path: str, matrix: Matrix | None, codecs: list[str]
) -> list[str]:
    if matrix is None:
        return [f"{path} = {{}}"]
    # Only results are encoded, and only Codes need a codec to be read.
    codec = "nullptr"
    element = matrix.element
    if element.codec and (
        element.storage == Storage.Codes or (path.startswith(_RESULTS) and path.endswith("values"))
    ):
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
        # An unknown stride is 0 among the formats, so a run marks the spans that are constant.
        is_marked = axis == CONSTANT and name == "column" and not path.startswith(("a.", "b."))
        pins.append(f"{path}.{name} = {{{stride}, {8 if is_marked else axis.run}, {axis.step}}}")
    return pins
