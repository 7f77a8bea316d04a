"""Writes the inline PTX of a tensor-core instruction, whose text depends on shapes and types."""

from collections.abc import Sequence

from .operands import ELEMENT_BYTES, KINDS


def _depth(types: Sequence[str]) -> int:
    """Every instruction takes 32 bytes of K."""
    return 32 // ELEMENT_BYTES[KINDS[types[0]]]


def _sum_operands(types: Sequence[str], count: int) -> tuple[str, str, str]:
    """Returns the type of the instruction's sums, their list of registers and their constraints."""
    kind, letter = ("s32", "r") if types[0] in ("s8", "u8") else ("f32", "f")
    registers = ",".join(f"%{i}" for i in range(count))
    return kind, f"{{{registers}}}", ",".join(f'"+{letter}"(d[{i}])' for i in range(count))


def wgmma_function(columns: int, types: Sequence[str], along_k: Sequence[bool]) -> str:
    """Returns `Config::wgmma`.

    `types` and `along_k` describe the 64-row operand and then the other. If `along_k` has only the
    other's entry, the 64-row operand comes from registers.
    """
    count = columns // 2
    rows, row_operands, row_constraints = "uint64_t rows", f"%{count + 2}", '"l"(rows)'
    if len(along_k) == 1:
        rows = "const uint32_t (&rows)[4]"
        row_operands = "{" + ",".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        row_constraints = ", ".join(f'"r"(rows[{i}])' for i in range(4))
    kind, registers, constraints = _sum_operands(types, count)
    depth, flags = _depth(types), "" if kind == "s32" else ", 1, 1"
    if types[0] in ("bf16", "f16"):
        flags += "".join(f", {int(not each)}" for each in along_k)
    return f"""\
static FB_INLINE void wgmma(Sum (&d)[{count}], {rows}, uint64_t columns, bool add) {{
  asm volatile(
      "{{ .reg .pred add; setp.ne.b32 add, %{count + 1}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{kind}.{types[0]}.{types[1]} "
      "{registers}, {row_operands}, %{count}, add{flags}; }}"
      : {constraints}
      : "l"(columns), "r"(int(add)), {row_constraints});
}}"""


def mma_function(types: Sequence[str]) -> str:
    """Returns `Config::mma`. `types` are those of the 16-row operand and of the other."""
    kind, registers, constraints = _sum_operands(types, 4)
    depth = _depth(types)
    return f"""\
static FB_INLINE void mma(Sum* d, const uint32_t* a, const uint32_t* b) {{
  asm("mma.sync.aligned.m16n8k{depth}.row.col.{kind}.{types[0]}.{types[1]}.{kind} "
      "{registers}, {{%4,%5,%6,%7}}, {{%8,%9}}, {registers};"
      : {constraints}
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}"""
