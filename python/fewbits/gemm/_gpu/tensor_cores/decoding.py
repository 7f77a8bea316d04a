"""Operands whose B is decoded in registers, from any format of up to 8 bits (decode.cuh)."""

from ...._ops import Constraints, Problem
from ...._quant import ceil_div
from ..constants import Constants, DecodedTileConstants, Scaling
from ..family import Tile, Unsupported, require_float32
from ..shared_memory import Struct, decoding_tables
from .decoder import LONGEST_SPAN, choose_decoder, decoder_constants
from .operands import Operands
from .patches import with_phases
from .weight_scales import scale_constants, stage_of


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
        if not constraints.tile or (
            problem.gather and problem.gather.channels % constraints.tile[2] == 0
        ):
            problem = with_phases(problem, constraints, LONGEST_SPAN)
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
        return stage_of(self.decoding, self.decoder.span, *tile[1:])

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

    def constants(self, tile: Tile, consumers_along_k: int, has_room: bool) -> list[Constants]:
        span = self.decoder.span
        of_tile = DecodedTileConstants(
            piece_mma_steps=self.piece_mma_steps(tile, consumers_along_k),
            summed_k=min(span, tile[2] // consumers_along_k),
        )
        # A step of a short tile is over before a load is.
        steps = 4 if has_room or tile[0] <= 64 else 1
        return [
            self.decoding,
            of_tile,
            scale_constants(self.given.b, span, tile[2], steps, has_room),
        ]

    def _blocks_in(self, mma_steps: int) -> int:
        """Returns how many blocks of that many instructions need sums of their own."""
        if not self.is_promoted:
            return 1
        return ceil_div(mma_steps * 32 // self.element_bytes, self.decoder.span)
