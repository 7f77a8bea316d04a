"""Two large operands in formats that the chip lacks, both written as bfloat16 first.

Decoding in registers would do B's work again for every tile along M, and shared memory has no
time to spare for that beside the largest tiles.
"""

from ..._ops.problem import A_BUFFER, B_BUFFER, Operand
from .decoder import choose_decoder, holds_products
from .family import Config, Staging
from .staging import as_bfloat16, widening
from .wgmma import Wgmma

# With fewer rows, writing B costs more than decoding it does.
_FEWEST_ROWS = 2048


class Widened(Wgmma):
    name = "widening wgmma"
    gives_way = True

    def applies(self) -> bool:
        return self.refusal() is None

    def format_refusal(self) -> str | None:
        problem, constraints = self.given, self.constraints
        is_free = not (constraints.tile or constraints.stages or constraints.batch_invariant)
        if problem.m < _FEWEST_ROWS or problem.grouped or problem.gather or not is_free:
            return "b is better decoded in registers"
        decoder = choose_decoder(problem)
        if isinstance(decoder, str) or decoder.planes != 1 or not holds_products("bf16", problem.b):
            return "only formats that bfloat16 holds are widened"
        return None

    def settle_types(self) -> None:
        self.types, self.block_scaled, self.is_promoted = ["bf16", "bf16"], [], False

    def readable(self, operand: Operand) -> Operand:
        return as_bfloat16(operand, planes=1)

    def restaged(self) -> list[int]:
        return []

    def stagings(self) -> list[Staging]:
        return [
            widening(A_BUFFER, self.given.a, self.problem.a, planes=1),
            widening(B_BUFFER, self.given.b, self.problem.b, planes=1),
        ]

    def notes(self, config: Config) -> list[str]:
        return ["two first kernels write a and b, exactly, as bfloat16", *super().notes(config)]
