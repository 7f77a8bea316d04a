"""The text that specialises a kernel of cpp/gemm/cuda/. It holds no sizes and no strides."""

from collections.abc import Mapping, Sequence

from ..._ops.problem import CONSTANT, Element, Gather, Matrix, Problem, Storage

_AXES = ("batch[0]", "batch[1]", "batch[2]", "row", "column")
_ACTIVATIONS = ("None", "Relu", "Relu6", "Gelu", "GeluTanh", "Silu", "Sigmoid", "Tanh")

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

extern "C" __global__ void __launch_bounds__({threads}, {resident_blocks}) {name}(
    const __grid_constant__ Problem problem, void* workspace{parameters}) {{
  {runner}::run({pinned}, workspace{arguments});{ending}
}}

}}  // namespace fewbits::gemm
"""


class Raw(str):
    """A constant of Config that is a C++ expression, where a plain str is a type."""


def kernel_source(
    problem: Problem,
    *,
    name: str,
    header: str,
    runner: str,
    threads: int,
    resident_blocks: int = 1,
    constants: Mapping[str, int | str],
    functions: str = "",
    maps: Sequence[str] = (),
    arguments: str = "",
) -> str:
    codecs: list[str] = []
    pins = _pins(problem, codecs)
    members = [_member(key, value) for key, value in constants.items()]
    pinned, ending = "Config::pin(problem)", ""
    if problem.inline_terms:
        ending = f"\n  store_inline_terms({pinned});"
        pinned = f"reading_inline_terms({pinned}, problem)"
    return _KERNEL.format(
        pinned=pinned,
        ending=ending,
        header=header,
        codecs="".join(f"\n{text}" for text in codecs),
        members="\n".join(members) + (f"\n\n{functions}" if functions else ""),
        pins="\n".join(f"    p.{line};" for line in pins),
        threads=threads,
        resident_blocks=resident_blocks,
        name=name,
        parameters="".join(f",\n    const __grid_constant__ ptx::TensorMap {m}" for m in maps),
        runner=runner,
        arguments=arguments,
    )


def formats_text(problem: Problem) -> str:
    """All that a kernel's source takes from the problem."""
    codecs: list[str] = []
    return "\n".join(_pins(problem, codecs) + codecs)


def _member(key: str, value: int | str) -> str:
    if isinstance(value, str) and not isinstance(value, Raw):
        return f"  using {key} = {value};"
    kind = "auto" if isinstance(value, Raw) else type(value).__name__
    return f"  static constexpr {kind} k{key} = {_literal(value)};"


def _literal(value: int | str) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _pins(problem: Problem, codecs: list[str]) -> list[str]:
    pins = []
    for name in "abcd":
        operand = getattr(problem, name)
        for part in ("values", "scales", "zero_points"):
            pins += _matrix_pins(problem, f"{name}.{part}", getattr(operand, part, None), codecs)
        if operand is None or operand.global_scale_at is None:
            pins.append(f"{name}.global_scale = nullptr")
    pins += _matrix_pins(problem, "bias", problem.bias, codecs)
    pins += [f"batch_shape[{i}] = 1" for i, size in enumerate(problem.batch_shape) if size == 1]
    if not problem.grouped:
        pins.append("group_ends = nullptr")
    pins += _gather_pins(problem.gather)
    if problem.accumulator:
        codecs.append(problem.accumulator.codec.constant("kAccumulatorCodec"))
        pins.append("accumulator.codec = &kAccumulatorCodec")
    if problem.unit_alpha:
        pins.append("alpha = {1, 0}")
    return [
        *pins,
        f"zero_point_after = {_literal(problem.zero_point_after)}",
        f"sum = gemm::Sum::k{problem.sum.name}",
        f"activation = Activation::k{_ACTIVATIONS[problem.activation]}",
    ]


def _gather_pins(gather: Gather | None) -> list[str]:
    if gather is None:
        return ["gather = {}"]
    pins = [f"gather.operand = Gathered::k{'A' if gather.is_a else 'B'}"]
    # Few channels are taken one by one, and a division by them would then be most of the work.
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
    if element.codec and (element.storage is Storage.Codes or path == "d.values"):
        codec = f"&kCodec{len(codecs)}"
        codecs.append(element.codec.constant(codec[1:]))
    pins = [f"{path}.element = {_element(element, codec)}"]
    sizes = (*problem.batch_shape, 0, 0)
    for name, axis, size in zip(_AXES, matrix.axes, sizes, strict=True):
        if size == 1 or axis == CONSTANT:
            if size != 1:
                pins.append(f"{path}.{name} = {{0, 1, 0}}")
            continue
        is_dense = axis.stride == element.bits and name == "column"
        stride = axis.stride if is_dense else f"p.{path}.{name}.stride"
        pins.append(f"{path}.{name} = {{{stride}, {axis.run}, {axis.step}}}")
    return pins


def _element(element: Element, codec: str) -> str:
    flags = f"{_literal(element.is_complex)}, {_literal(element.conjugate)}"
    return f"{{Storage::k{element.storage.name}, {element.bits}, {flags}, {codec}}}"


def _sum_operands(kind: str, count: int) -> tuple[str, str]:
    """The list of registers in the instruction, and their constraints."""
    letter = "r" if kind == "s32" else "f"
    registers = ",".join(f"%{i}" for i in range(count))
    return f"{{{registers}}}", ",".join(f'"+{letter}"(d[{i}])' for i in range(count))


def wgmma_function(columns: int, kind: str, types: Sequence[str], along_k: Sequence[bool]) -> str:
    """`types` and `along_k` are those of the 64-row operand and of the other. The first comes from
    registers where `along_k` has nothing for it."""
    count = columns // 2
    rows, row_operands, row_constraints = "uint64_t rows", f"%{count + 2}", '"l"(rows)'
    if len(along_k) == 1:
        rows = "const uint32_t (&rows)[4]"
        row_operands = "{" + ",".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        row_constraints = ", ".join(f'"r"(rows[{i}])' for i in range(4))
    registers, constraints = _sum_operands(kind, count)
    depth, flags = 32, "" if kind == "s32" else ", 1, 1"
    if types[0] in ("bf16", "f16"):
        depth, flags = 16, flags + "".join(f", {int(not each)}" for each in along_k)
    return f"""\
  static FB_INLINE void wgmma(Sum (&d)[{count}], {rows}, uint64_t columns, bool add) {{
    asm volatile(
        "{{ .reg .pred add; setp.ne.b32 add, %{count + 1}, 0;"
        "wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{kind}.{types[0]}.{types[1]} "
        "{registers}, {row_operands}, %{count}, add{flags}; }}"
        : {constraints}
        : "l"(columns), "r"(int(add)), {row_constraints});
  }}"""


def mma_function(kind: str, types: Sequence[str]) -> str:
    registers, constraints = _sum_operands(kind, 4)
    depth = 16 if types[0] in ("bf16", "f16") else 32
    return f"""\
  static FB_INLINE void mma(Sum* d, const uint32_t* a, const uint32_t* b) {{
    asm("mma.sync.aligned.m16n8k{depth}.row.col.{kind}.{types[0]}.{types[1]}.{kind} "
        "{registers}, {{%4,%5,%6,%7}}, {{%8,%9}}, {registers};"
        : {constraints}
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }}"""
