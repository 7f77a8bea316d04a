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
{settle}}};
"""
_SETTLE = """
  // Works out the row's values that follow from kPass reductions, the last of which is `reduced`.
  template <int kPass, class F>
  static FB_INLINE void settle(F* of_row, F length, F reduced) {{
    using namespace fewbits::expression;
{lines}
  }}
"""
_ROUNDING = "\nnamespace rounding{} {{\nusing namespace fewbits::quant;\n{}}}\n"
# These take all of a thread's elements at once, so that they need only one branch.
_FOR_EACH = {Op.Divide: "divide_each", Op.Sqrt: "square_root_each"}


def source_of(program: Program, roundings: Sequence[str]) -> str:
    """Defines the struct `Expression`. Each rounding's text defines element() and scaling()."""
    # These have a place in `of_row`, so that a thread works them out once for all its spans.
    places: dict[int, int] = {}

    def name(index: int) -> str:
        if index in places:
            return f"of_row[{places[index]}]"
        return f"v{index}" if program.instructions[index].is_uniform else f"v{index}[i]"

    constants, lines, settled, passes = [], [], [], 0
    for index, step in enumerate(program.instructions):
        value = _value(step, [name(each) for each in step.operands])
        if step.op in REDUCTIONS:
            share = f"row.template reduce<{int(step.op is Op.RowSum)}>(v{step.operands[0]})"
            lines.append(f"if constexpr (Row::kPass == {passes}) return {share};")
            passes += 1
        if step.op in _FOR_EACH and not program.instructions[step.operands[0]].is_uniform:
            operands = ", ".join(name(each).removesuffix("[i]") for each in step.operands)
            lines += [f"F v{index}[kCount];", f"{_FOR_EACH[step.op]}({operands}, v{index});"]
        elif not step.is_uniform:
            lines += [f"F v{index}[kCount];", f"FB_EACH_ELEMENT v{index}[i] = {value};"]
        elif step.op in (*REDUCTIONS, Op.RowLength) or any(x in places for x in step.operands):
            places[index] = len(places)
            settled.append(f"if constexpr (kPass == {passes}) {name(index)} = {value};")
        else:
            constants.append(f"const F v{index} = {value};")
    lines += [f"FB_EACH_ELEMENT out[{i}][i] = {name(x)};" for i, x in enumerate(program.results)]
    settle = _SETTLE.format(lines=_indented([*constants, *settled]))
    return _TEMPLATE.format(
        roundings="".join(_ROUNDING.format(*each) for each in enumerate(roundings)),
        arguments=program.argument_count,
        results=len(program.results),
        lines=_indented([*constants, *["const F* of_row = row.values;"] * bool(places), *lines]),
        settle=settle if places else "",
    )


def _indented(lines: list[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _value(step: Instruction, operands: list[str]) -> str:
    match step.op:
        case Op.Argument:
            return f"in[{step.which}][i]"
        case Op.Constant:
            # Infinity and NaN have no literals.
            (bits,) = struct.unpack("Q", struct.pack("d", step.constant))
            return f"F(fewbits::bit_cast<double>({bits:#x}ull)) /* {step.constant} */"
        case Op.RowLength:
            return "length"
        case Op.RowSum | Op.RowMaximum:
            return "reduced"
        case Op.FakeQuantize:
            own = f"rounding{step.which}"
            return f"fake_quantize({own}::element(), {own}::scaling(), {', '.join(operands)})"
    return f"apply<Op::k{step.op.name}>({', '.join(operands)})"
