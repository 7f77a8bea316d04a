"""An expression as a list of the operations of cpp/expression/operations.h."""

from collections.abc import Sequence
from typing import NamedTuple

from .._native.expression import MOST_INSTRUCTIONS, Op

REDUCTIONS = (Op.RowSum, Op.RowMaximum)


class Rounding(NamedTuple):
    """Holds the options of one fake quantization."""

    scheme: str
    rounding: str | None
    overflow: str | None


class Instruction(NamedTuple):
    op: Op
    operands: tuple[int, ...] = ()  # These are earlier instructions.
    constant: float = 0.0
    which: int = 0  # This is the index of an argument, or of a fake quantization's rounding.
    is_uniform: bool = False  # It has one value for a whole row.


class Program(NamedTuple):
    argument_count: int
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    roundings: tuple[Rounding, ...]
    # The function is right only for rows of these lengths, which it names as numbers.
    row_lengths: frozenset[int]

    @property
    def reads_rows(self) -> bool:
        """Says whether it reduces along the last axis, or asks for that axis's length."""
        return any(each.op in (*REDUCTIONS, Op.RowLength) for each in self.instructions)


def is_relu(program: Program) -> bool:
    steps = [(each.op, each.operands, each.constant.hex()) for each in program.instructions]
    wanted = [(Op.Argument, ()), (Op.Constant, ()), (Op.Maximum, (0, 1))]
    is_alone = program.argument_count == 1 and program.results == (2,)
    return is_alone and steps == [(*each, (0.0).hex()) for each in wanted]


class Value:
    """Stands for the result of an instruction. Its operators append further ones."""

    def __init__(self, builder: "Builder", index: int, is_truth: bool = False) -> None:
        self.builder, self.index, self.is_truth = builder, index, is_truth

    def apply(self, op: Op, *others: "Operand") -> "Value":
        return self.builder.apply(op, self, *others)

    def where(self, if_true: "Operand", if_false: "Operand") -> "Value":
        return self.apply(Op.Select, if_true, if_false)

    def as_truth(self) -> "Value":
        return Value(self.builder, self.index, is_truth=True)

    def equals(self, other: "Operand") -> "Value":
        return self.apply(Op.Equal, other).as_truth()

    def __add__(self, other: "Operand") -> "Value":
        return self.apply(Op.Add, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.apply(Op.Subtract, other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.apply(Op.Multiply, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.apply(Op.Divide, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Value":
        return self.builder.apply(Op.Subtract, other, self)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.apply(Op.Divide, other, self)

    def __neg__(self) -> "Value":
        return self.apply(Op.Negate)

    def __abs__(self) -> "Value":
        return self.apply(Op.Magnitude)

    def __lt__(self, other: "Operand") -> "Value":
        return self.apply(Op.Less, other).as_truth()

    def __le__(self, other: "Operand") -> "Value":
        return self.apply(Op.LessEqual, other).as_truth()

    def __gt__(self, other: "Operand") -> "Value":
        return self.builder.apply(Op.Less, other, self).as_truth()

    def __ge__(self, other: "Operand") -> "Value":
        return self.builder.apply(Op.LessEqual, other, self).as_truth()


Operand = Value | float


class Builder:
    """Collects a program's instructions. One that is asked for twice is made once."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.roundings: dict[Rounding, int] = {}
        self.row_lengths: set[int] = set()
        self._indices: dict[tuple[Instruction, str], int] = {}

    def append(self, instruction: Instruction) -> Value:
        # The text tells -0 from 0, and makes NaN equal itself.
        key = instruction._replace(constant=0), instruction.constant.hex()
        if key not in self._indices:
            self._indices[key] = len(self.instructions)
            self.instructions.append(instruction)
        return Value(self, self._indices[key])

    def value(self, x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        if not isinstance(x, int | float):
            raise TypeError(f"it got {x!r} where it needs a tensor or a real number")
        found = self.append(Instruction(Op.Constant, constant=float(x), is_uniform=True))
        return found.as_truth() if isinstance(x, bool) else found

    def apply(self, op: Op, *operands: Operand, which: int = 0) -> Value:
        indices = tuple(self.value(each).index for each in operands)
        is_uniform = op in REDUCTIONS or all(self.instructions[i].is_uniform for i in indices)
        return self.append(Instruction(op, indices, which=which, is_uniform=is_uniform))

    def program(self, argument_count: int, results: Sequence[Value]) -> Program:
        """Leaves out the instructions that no result needs."""
        needed = {each.index for each in results}
        for index in reversed(range(len(self.instructions))):
            if index in needed:
                needed.update(self.instructions[index].operands)
        if len(needed) > MOST_INSTRUCTIONS:
            raise ValueError(
                f"it takes {len(needed)} operations, and the limit is {MOST_INSTRUCTIONS}"
            )
        new = {old: index for index, old in enumerate(sorted(needed))}
        kept = (self.instructions[old] for old in new)
        return Program(
            argument_count,
            tuple(each._replace(operands=tuple(new[i] for i in each.operands)) for each in kept),
            tuple(new[each.index] for each in results),
            tuple(self.roundings),
            frozenset(self.row_lengths),
        )
