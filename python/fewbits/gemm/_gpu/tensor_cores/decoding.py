"""Operands whose B is decoded in registers, from any format of up to 8 bits (decode.cuh)."""

import math

from ...._ops import Axis, Constraints, Matrix, Problem
from ...._quant import ceil_div
from ..constants import Constants, DecodedTileConstants, Scaling
from ..family import Tile, Unsupported, require_float32
from ..shared_memory import Struct, decoding_tables, weight_scales
from .decoder import LONGEST_SPAN, choose_decoder, coarse_levels, decoder_constants, micro_levels
from .operands import Operands


class DecodedOperands(Operands):
    """Stages hold B's packed codes, and A in a type of the tensor cores.

    The methods that take `consumers_along_k` are for a kernel that splits each stage's K among
    that many warpgroups.
    """

    is_decoded = True

    def __init__(self, problem: Problem, constraints: Constraints, has_tma: bool) -> None:
        """Raises `Unsupported` unless B has a decoder."""
        require_float32(problem)
        if problem.grouped_along_k:
            raise Unsupported("groups along K are not decoded in registers")
        self.decoder = decoder = choose_decoder(problem, constraints)
        b, gather = problem.b, problem.gather
        if gather and (decoder.form_of_a or not gather.is_a):
            raise Unsupported(
                f"patches are neither widened nor decoded, as {problem.a.label} would need"
            )
        self.decoding = decoder_constants(decoder, b)
        loses_bits = decoder.weight_type == "e4m3" and not constraints.fast_accum
        super().__init__(
            problem,
            constraints,
            types=(decoder.activation_type, decoder.weight_type),
            forms=(decoder.form_of_a, None),
            is_promoted=loses_bits or self.decoding.scaling == Scaling.SUMS,
            has_tma=has_tma,
        )
        self.tables = decoding_tables(self.decoding)
        self.notes.insert(0, decoder.note(b))

    def default_depth(self) -> int:
        return LONGEST_SPAN

    def depth_objection(self, depth: int) -> str | None:
        # Where sums are promoted, every tile must do it at the same places.
        may_be_short = (
            self.element_bytes == 2 and self.decoding.code_bits % 2 == 0 and not self.is_promoted
        )
        depths = [64] * may_be_short + [128] + [256] * (self.decoding.code_bits <= 4)
        return None if depth in depths else f"k must be {' or '.join(map(str, depths))}"

    def stage_scales(self, tile: Tile) -> Struct:
        found = self.decoding
        rows = found.scale_levels, found.block_zero_points, found.bias_levels, found.micro_levels
        kinds = sum(map(bool, rows))
        return weight_scales(kinds * tile[1], ceil_div(tile[2], self.decoder.span))

    def piece_mma_steps(self, tile: Tile, consumers_along_k: int = 1) -> int:
        """Returns how many instructions' worth of K is decoded together.

        It is half of a consumer's K at most, and less where the sums of its blocks would not fit.
        """
        columns, depth = tile[0], tile[2] // consumers_along_k
        count = min(depth, LONGEST_SPAN) * self.element_bytes // 64
        while count > 1 and self._blocks_in(count) > 1 and self._blocks_in(count) * columns > 128:
            count //= 2
        return count

    def sum_registers(self, tile: Tile, consumers_along_k: int = 1) -> int:
        """Returns the registers that a thread's sums and totals take, for 16 columns of B."""
        blocks = self._blocks_in(self.piece_mma_steps(tile, consumers_along_k))
        return (1 + self.is_promoted * blocks) * tile[0] // 2

    def constants(self, tile: Tile, consumers_along_k: int) -> list[Constants]:
        b, span = self.given.b, min(self.decoder.span, tile[2])
        blocks = tile[2] // span
        scales, biases = ((*levels, None)[0] for levels in (coarse_levels(b), b.biases))
        # The bits that a micro level has for one span are read as one entry.
        micro = [_by_span(level, span) for level in micro_levels(b)]
        scale_bits = sum(each.element.bits for each in (scales, biases, *micro) if each) or 8
        # A step of a large tile outlasts a load, and its producer warps have few registers.
        at_once = max(min(4, 256 // (blocks * scale_bits)), 1) if tile[0] <= 64 else 1
        of_tile = DecodedTileConstants(
            piece_mma_steps=self.piece_mma_steps(tile, consumers_along_k),
            summed_k=min(span, tile[2] // consumers_along_k),
            scale_span=span,
            scales_at_once=at_once,
            scale_unit=self._entries_in_load(scales, span, at_once * blocks),
            zero_point_unit=self._entries_in_load(b.zero_points, span, at_once * blocks),
            bias_unit=self._entries_in_load(biases, span, at_once * blocks),
            micro_unit=min(
                (self._entries_in_load(x, span, at_once * blocks) for x in micro), default=1
            ),
        )
        return [self.decoding, of_tile]

    def _blocks_in(self, mma_steps: int) -> int:
        """Returns how many blocks of that many instructions need sums of their own."""
        if not self.is_promoted:
            return 1
        return ceil_div(mma_steps * 32 // self.element_bytes, self.decoder.span)

    def _entries_in_load(self, matrix: Matrix | None, span: int, most: int) -> int:
        """Returns how many scales or zero points of a column one aligned load can take."""
        if not matrix or not self.given.b.is_aligned:
            return 1
        bits = matrix.element.bits
        if (matrix.column.stride, matrix.column.run) != (bits, span):
            return 1
        unit = math.gcd(most, ceil_div(self.given.k, span))

        def can_load(width: int) -> bool:
            if width > 64 and width % 32 == 0 and bits & (bits - 1):
                # These are read a word at a time.
                return not any(axis.stride % 32 for axis in matrix.axes[:-1])
            # Other widths are read a byte at a time, from any bit.
            if width not in (8, 16, 32, 64, 128):
                return width < 32 and bits & (bits - 1) != 0
            return not any(axis.stride % width for axis in matrix.axes[:-1])

        while unit > 1 and not can_load(unit * bits):
            unit //= 2
        return unit


def _by_span(level: Matrix, span: int) -> Matrix:
    bits = span // level.column.run
    return Matrix(level.element._replace(bits=bits), (*level.axes[:-1], Axis(bits, span)))
