"""Operands that the tensor cores read as they are: int8, fp8, bfloat16, float16 and tf32."""

import math

from ...._ops import Axis, Constraints, Matrix, Operand, Problem, Storage, Sum
from ...._quant import ceil_div
from ..constants import BlockScaleConstants, Constants
from ..family import VECTOR_BITS, Tile, Unsupported, require_float32
from ..shared_memory import Struct, block_scales
from .operands import ELEMENT_BYTES, KINDS, Operands, lie_across_k
from .patches import with_phases
from .values import is_moderate


class PlainOperands(Operands):
    """Stages hold the operands' own elements. Block scales multiply each stage's sums."""

    def default_depth(self) -> int:
        has_long_blocks = all(run % 128 == 0 for run in self._block_lengths())
        is_short = self.problem.k * self.element_bytes <= 64 and len(self.terms) == 1
        if (gather := self.problem.gather) and gather.is_phased:
            return _depth_within(gather.channels, self.element_bytes)
        return (128 if has_long_blocks and not is_short else 64) // self.element_bytes

    def depth_objection(self, depth: int) -> str | None:
        if depth not in (depths := [each // self.element_bytes for each in (32, 64, 128)]):
            return "k must be {}, {} or {}".format(*depths)
        if any(run % depth for run in self._block_lengths()):
            return "k must divide the length of the scales' blocks"
        return None

    def stage_scales(self, tile: Tile) -> Struct:
        return block_scales(*self._scale_counts(tile))

    def scale_rows(self, tile: Tile) -> tuple[int, int]:
        """Returns how many rows of A, and columns of B, share a block scale, or 0 without one."""

        def sharing(operand: Operand, extent: int, is_ragged: bool) -> int:
            if (scales := _block_scales(operand)) is None:
                return 0
            shared = math.gcd(extent, scales.row.run if scales.row.stride else 0)
            return shared if shared % 8 == 0 and not is_ragged else 1

        # A group may start anywhere in a block of A's rows.
        problem = self.problem
        return sharing(problem.a, tile[0], problem.grouped), sharing(problem.b, tile[1], False)

    def constants(self, tile: Tile, consumers_along_k: int, has_room: bool) -> list[Constants]:
        at_once = 4 if self._has_scales_in_fours(tile) else 1
        return [BlockScaleConstants(*self.scale_rows(tile), scales_at_once=at_once)]

    def _block_lengths(self) -> list[int]:
        operands = (self.problem.a, self.problem.b)
        return [scales.column.run for each in operands if (scales := _block_scales(each))]

    def _scale_counts(self, tile: Tile) -> list[int]:
        pairs = zip(tile, self.scale_rows(tile), strict=False)
        return [extent // rows if rows else 0 for extent, rows in pairs]

    def _has_scales_in_fours(self, tile: Tile) -> bool:
        """Returns whether four steps' scales are an aligned vector, and all fit in registers."""
        if sum(ceil_div(count, 64) for count in self._scale_counts(tile)) > 4:
            return False
        return all(
            scales.element.storage == Storage.Float32
            and not operand.has_global_scale
            and operand.is_aligned
            and scales.column == Axis(32, tile[2])
            and ceil_div(self.problem.k, tile[2]) % 4 == 0
            and all(axis.stride % VECTOR_BITS == 0 for axis in scales.axes[:-1])
            for operand in (self.problem.a, self.problem.b)
            if (scales := _block_scales(operand))
        )


def read_plain(problem: Problem, constraints: Constraints, has_tma: bool) -> PlainOperands:
    """Raises `Unsupported` unless the tensor cores take both operands' formats."""
    require_float32(problem)
    a, b = problem.a, problem.b
    types = (a.values.element.name, b.values.element.name)
    kind = KINDS.get(types[0])
    # The format tf32 has the dtype's name, but is packed in 19 bits.
    is_packed = any(each.values.element.bits % 8 for each in (a, b))
    if kind is None or kind != KINDS.get(types[1]) or is_packed:
        raise Unsupported(
            f"fewbits has no kernel that feeds {a.label} by {b.label} to tensor cores as they "
            "are, as it has for int8 by int8, fp8 by fp8, and two of bf16, f16 or tf32"
        )
    for operand in (a, b):
        _require_plain_scales(operand, problem)
    # Tensor cores keep only about 14 bits of an fp8 sum, which is enough for one step.
    is_long = problem.k > min(constraints.tile[2] if constraints.tile else 128, 128)
    loses_bits = kind == "fp8" and is_long and not constraints.fast_accum
    is_promoted = loses_bits or a.scales_change_along_k or b.scales_change_along_k
    if problem.gather:
        depth = _depth_within(problem.gather.channels, ELEMENT_BYTES[kind])
        problem = with_phases(
            problem, constraints, constraints.tile[2] if constraints.tile else depth
        )
    if has_tma and _suits_mma_sync(problem, constraints, kind):
        raise Unsupported("wgmma would need both 8-bit operands transposed first")
    return PlainOperands(problem, constraints, types, (None, None), is_promoted, has_tma)


def _depth_within(channels: int, element_bytes: int) -> int:
    """Returns the deepest tile that divides a tap's channels, or else the shallowest."""
    return max(math.gcd(channels * element_bytes, 128), 32) // element_bytes


def _suits_mma_sync(problem: Problem, constraints: Constraints, kind: str) -> bool:
    """Says whether it is quicker to transpose in registers, as where D is small and K is long."""
    is_free = not (constraints.family or constraints.tile or constraints.cluster)
    reuse = problem.m * problem.n / (problem.m + problem.n)
    is_small = reuse < {"int8": 384, "fp8": 192}.get(kind, 0) and problem.k >= 2048
    return is_free and is_small and not constraints.batch_invariant and lie_across_k(problem)


def _require_plain_scales(operand: Operand, problem: Problem) -> None:
    if operand.is_nested:
        raise Unsupported(f"{operand.label} has nested levels, which must be decoded")
    is_scaled_later = is_moderate(operand) and not operand.scales_change_along_k
    if operand.scales and operand.values.element.bits == 16 and not is_scaled_later:
        raise Unsupported(f"{operand.label} is a 16-bit format whose scales cannot follow its sums")
    if (scales := _block_scales(operand)) and scales.column.run % 64:
        raise Unsupported(
            f"the scales of {operand.label} change within 64 elements of K, and fewbits feeds "
            "only longer blocks to tensor cores as they are"
        )
    if operand.zero_points and problem.grouped_along_k:
        raise Unsupported("groups along K need their zero points subtracted first")
    if operand.zero_points and problem.sum != Sum.Integer:
        raise Unsupported("zero points must be integers, with no scale that changes along K")


def _block_scales(operand: Operand) -> Matrix | None:
    return operand.scales if operand.scales_change_along_k else None
