"""Finds the instruction with which a `TensorCore` would multiply a problem's operands."""

import math

from .._formats import E4M3, E8M0, Float
from .._formats.grammar import element_format
from .._native.gemm_call import Intake, Scales, Storage, Sum, Vendor
from .._quant import RunningSum, TensorCoreSum, native_codec
from .._quant.tensor_core import CHIPS, Instruction
from .problem import Operand, Problem

# An instruction takes these types as they are, and a quantized partner is decoded to them.
_PLAIN = {
    Storage.Float16: "f16",
    Storage.Bfloat16: "bf16",
    Storage.Float32: "tf32",
    Storage.Tfloat32: "tf32",
}
_INTAKES = {"f16": Intake.Float16, "bf16": Intake.Bfloat16, "tf32": Intake.Tfloat32}
# Blackwell's instruction for two FP4 operands first sums each 16 products exactly.
_FP4, _FP4_GROUP, _FP4_LEAST_EXPONENT = Instruction(64, 35), 16, -139


def tensor_core_sum(text: str, problem: Problem, function: str) -> RunningSum | None:
    """Returns None for a sum of integers, which is exact on every chip."""
    if problem.sum is Sum.Integer:
        return None
    _, name, format = text.split(" ")
    chip, operands, is_half = CHIPS[name], (problem.a, problem.b), format == "f16"
    plain = [_PLAIN[x.values.element.storage] for x in operands if _is_plain(x)]
    types = [plain[0], plain[-1]] if plain else [_type_of(x) for x in operands]

    def refusal(reason: str) -> ValueError:
        return ValueError(
            f"{function}: TensorCore({name!r}) cannot multiply {problem.a.label} by "
            f"{problem.b.label}: {reason}"
        )

    found = next((x for kinds, x in chip.instructions.items() if {*types} <= {*kinds}), None)
    if found is None or problem.sum is Sum.Float64:
        pairs = ", ".join(" or ".join(kinds) for kinds in chip.instructions)
        raise refusal(
            f"it takes two operands of {pairs}, or integers with no scale that changes along K, "
            "and gives float32 at most"
        )
    if is_half and types[0] in ("bf16", "tf32"):
        raise refusal(f"it sums {types[0]} only in f32")
    scales, period = (Scales.none, 0) if plain else _scales(name, problem)
    if scales is Scales.Promoted and period % found.products:
        raise refusal(f"blocks along K must hold whole instructions of {found.products} products")
    formats, group = [element_format(each) for each in types], 1
    least = (chip.least_exponents or (0, 0))[is_half]
    if scales is Scales.Inside and is_half:
        raise refusal("it sums scaled blocks only in f32")
    if scales is Scales.Inside and types == ["e2m1", "e2m1"]:
        found, group, least = _FP4, _FP4_GROUP, _FP4_LEAST_EXPONENT
        formats = [E8M0 if period == 32 else E4M3] * 2
    a, b = (each._min_exponent for each in formats if isinstance(each, Float))
    core = TensorCoreSum(
        vendor=Vendor.Nvidia if chip.least_exponents else Vendor.Amd,
        intake=_INTAKES[types[0]] if plain else Intake.Codes,
        scales=scales,
        period=period,
        group=group,
        fraction=found.fraction,
        mantissa=10 if is_half else found.mantissa,
        least_exponent=least,
        min_exponent_a=a,
        min_exponent_b=b,
    )
    codec = native_codec(element_format(format))
    return RunningSum(codec, found.products, core.mantissa + 1, False, False, core)


def _is_plain(x: Operand) -> bool:
    return x.values.element.storage in _PLAIN and not x.scales


def _type_of(x: Operand) -> str:
    """No instruction takes levels or biases, so such an operand has no type of its own."""
    return x.label if x.is_nested else str(x.values.element.format or x.label)


def _scales(name: str, problem: Problem) -> tuple[Scales, int]:
    """Says where the scales of two operands' codes are applied, and their run along K."""
    blocks = [
        (x.scales.element.format, 1 if x.scales.column.step else x.scales.column.run)
        for x in (problem.a, problem.b)
        if x.scales and x.scales_change_along_k
    ]
    if not blocks:
        return Scales.After, 0
    are_fp4 = _type_of(problem.a) == _type_of(problem.b) == "e2m1"
    is_native = blocks == [(E8M0, 32)] * 2 or (are_fp4 and blocks == [(E4M3, 16)] * 2)
    period = math.gcd(*(run for _, run in blocks))
    return Scales.Inside if name == "b200" and is_native else Scales.Promoted, period
