"""Writes a program as C++ for NVRTC. No text of the user's reaches it, but only numbers."""

import struct
from collections.abc import Sequence

from .program import REDUCTIONS, Instruction, Op, Program

_TEMPLATE = """\
#include "expression/operations.h"
{roundings}
struct Expression {{
  static constexpr int kArguments = {arguments}, kResults = {results};

  // Only a program that works along rows reads `row`. See RowInPass in quant/cuda/prologue.cuh.
  template <class F, int kCount, class Row = int>
  static FB_INLINE void evaluate(const F (&in)[kArguments][kCount], F (&out)[kResults][kCount],
                                 Row row = {{}}) {{
    using namespace fewbits::expression;
{lines}
  }}
}};
"""
_ROUNDING = "\nnamespace rounding{} {{\nusing namespace fewbits::quant;\n{}}}\n"


def source_of(program: Program, roundings: Sequence[str]) -> str:
    """Defines the struct `Expression`. Each rounding's text defines element() and scaling()."""

    def name(index: int) -> str:
        return f"v{index}" if program.instructions[index].is_uniform else f"v{index}[i]"

    lines, passes = [], 0
    for index, step in enumerate(program.instructions):
        if step.op in REDUCTIONS:
            share = f"row.template reduce<{int(step.op is Op.RowSum)}>(v{step.operands[0]})"
            lines.append(f"if constexpr (Row::kPass == {passes}) return {share};")
            lines.append(f"const F v{index} = row.reduced[{passes}];")
            passes += 1
            continue
        value = _value(step, [name(each) for each in step.operands])
        if step.is_uniform:
            lines.append(f"const F v{index} = {value};")
        else:
            lines += [f"F v{index}[kCount];", f"FB_EACH_ELEMENT v{index}[i] = {value};"]
    lines += [f"FB_EACH_ELEMENT out[{i}][i] = {name(x)};" for i, x in enumerate(program.results)]
    return _TEMPLATE.format(
        roundings="".join(_ROUNDING.format(*each) for each in enumerate(roundings)),
        arguments=program.argument_count,
        results=len(program.results),
        lines="\n".join(f"    {line}" for line in lines),
    )


def _value(step: Instruction, operands: list[str]) -> str:
    match step.op:
        case Op.Argument:
            return f"in[{step.which}][i]"
        case Op.Constant:
            # Infinity and NaN have no literals.
            (bits,) = struct.unpack("Q", struct.pack("d", step.constant))
            return f"F(fewbits::bit_cast<double>({bits:#x}ull)) /* {step.constant} */"
        case Op.RowLength:
            return "row.length"
        case Op.FakeQuantize:
            own = f"rounding{step.which}"
            return f"fake_quantize({own}::element(), {own}::scaling(), {', '.join(operands)})"
    return f"apply<Op::k{step.op.name}>({', '.join(operands)})"
