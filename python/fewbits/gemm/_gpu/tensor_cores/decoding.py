"""Operands whose B is decoded in registers, from any format of up to 8 bits (decode.cuh)."""

import math

from ...._native.gemm_call import Role
from ...._ops import Matrix, Problem
from ...._quant import ceil_div
from .. import shared_memory
from ..constants import DecodedTileConstants, DecoderConstants, Scaling
from ..family import Constraints, Tile, Unsupported
from ..shared_memory import Struct
from .decoder import LONGEST_SPAN, Decoder, choose_decoder, decoder_constants
from .operands import (
    Input,
    Loads,
    Operands,
    patches_of,
    require_tensor_cores,
    stored_input,
    widened_input,
)
from .patches import Patches


class DecodedOperands(Operands):
    """Stages hold B's packed codes, and A in a type of the tensor cores.

    The methods that take `consumers_along_k` are for a kernel that splits each stage's K among
    that many warpgroups.
    """

    def __init__(
        self,
        given: Problem,
        inputs: tuple[Input, Input],
        decoder: Decoder,
        is_promoted: bool,
        patches: Patches | None,
    ) -> None:
        types = (decoder.activation_type, decoder.weight_type)
        super().__init__(given, inputs, types, is_promoted, patches)
        self.decoder, self.code_bits = decoder, given.b.values.element.bits
        self.decoder_constants: DecoderConstants = decoder_constants(decoder, given.b)
        self.planes = self.decoder_constants.planes
        self.tables = shared_memory.decoding_tables(
            self.decoder_constants.has_scale_table, self.decoder_constants.table_entries
        )

    def default_depth(self) -> int:
        return LONGEST_SPAN

    def depth_objection(self, depth: int) -> str | None:
        # Where sums are promoted, every tile must do it at the same places.
        may_be_short = self.element_bytes == 2 and self.code_bits % 2 == 0 and not self.is_promoted
        depths = [64] * may_be_short + [128] + [256] * (self.code_bits <= 4)
        return None if depth in depths else f"k must be {' or '.join(map(str, depths))}"

    def stage_bytes(self, tile: Tile) -> tuple[int, int]:
        m, n, k = tile
        return m * k * self.element_bytes * self.planes, n * k * self.code_bits // 8

    def stage_scales(self, tile: Tile) -> Struct:
        _, n, k = tile
        kinds = (self.decoder.scaling != Scaling.NONE) + self.decoder_constants.block_zero_points
        return shared_memory.weight_scales(kinds * n, k // self._span(tile))

    def epilogue_zero_points(self) -> tuple[bool, bool]:
        """The decoder subtracts B's zero points, so they are not left to the epilogue."""
        return super().epilogue_zero_points()[0], False

    def notes(self, tile: Tile) -> list[str]:
        rounded = "rounded" if self.decoder.rounds_weights else "exactly"
        decoded = f"b is decoded in registers, {rounded}, to {self.decoder.weight_type}"
        return [decoded, *super().notes(tile)]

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

    def tile_constants(self, tile: Tile, consumers_along_k: int = 1) -> DecodedTileConstants:
        b, span = self.given.b, self._span(tile)
        blocks = tile[2] // span
        scale_bits = b.scales.element.bits if b.scales else 8
        # A step of a large tile outlasts a load, and its producer warps have few registers.
        at_once = max(min(4, 256 // (blocks * scale_bits)), 1) if tile[0] <= 64 else 1
        return DecodedTileConstants(
            piece_mma_steps=self.piece_mma_steps(tile, consumers_along_k),
            summed_k=min(span, tile[2] // consumers_along_k),
            scale_span=span,
            scale_bits=scale_bits,
            scales_at_once=at_once,
            scale_unit=self._entries_in_load(b.scales, span, at_once * blocks),
            zero_point_unit=self._entries_in_load(b.zero_points, span, at_once * blocks),
        )

    def _span(self, tile: Tile) -> int:
        return min(self.decoder.span, tile[2])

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
        while unit > 1 and (
            unit * bits not in (8, 16, 32, 64, 128)
            or any(axis.stride % (unit * bits) for axis in matrix.axes[:-1])
        ):
            unit //= 2
        return unit


def read_decoded(problem: Problem, loads: Loads, constraints: Constraints) -> DecodedOperands:
    """Raises `Unsupported` unless B has a decoder, and is packed as that needs."""
    require_tensor_cores(problem)
    decoder, b, gather = choose_decoder(problem), problem.b, problem.gather
    if gather and (decoder.planes or not gather.is_a):
        raise Unsupported(
            f"patches are neither widened nor decoded, as {problem.a.label} would need"
        )
    if b.values.element.bits % 8 and b.values.column.stride != b.values.element.bits:
        raise Unsupported(f"the codes of {b.label} are not packed along K")
    if any(axis.stride % 8 for axis in b.values.axes[:-1]):
        raise Unsupported(f"the rows of {b.label} do not start at whole bytes")
    loads = loads._replace(reads_across_k=False)
    patches = patches_of(problem, loads)
    if decoder.planes:
        a = widened_input(problem, Role.A, decoder.planes)
    else:
        a = stored_input(problem, Role.A, loads)
    loses_bits = decoder.weight_type == "e4m3" and not constraints.fast_accum
    is_promoted = loses_bits or decoder.scaling == Scaling.SUMS
    inputs = (a, stored_input(problem, Role.B, loads))
    return DecodedOperands(problem, inputs, decoder, is_promoted, patches)
