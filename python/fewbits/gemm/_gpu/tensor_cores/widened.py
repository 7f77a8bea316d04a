"""Two large operands in formats that the chip lacks, which are both written as bfloat16 first.

Decoding in registers would do B's work again for every tile along M, and shared memory has no
time to spare for that beside the largest tiles.
"""

from ...._ops import Constraints, Problem
from ..family import Unsupported
from .decoder import choose_decoder, holds_products
from .operands import require_tensor_cores
from .plain import PlainOperands

# With fewer rows, writing B costs more than decoding it does.
_FEWEST_ROWS = 2048


def read_widened(problem: Problem, constraints: Constraints, has_tma: bool) -> PlainOperands:
    """Raises `Unsupported` unless widening both operands is exact and worth its time."""
    require_tensor_cores(problem)
    is_free = not (constraints.tile or constraints.stages or constraints.batch_invariant)
    if problem.m < _FEWEST_ROWS or problem.grouped or problem.gather or not is_free:
        raise Unsupported("b is better decoded in registers")
    if choose_decoder(problem, constraints).planes != 1 or not holds_products("bf16", problem.b):
        raise Unsupported("only formats that bfloat16 holds are widened")
    return PlainOperands(
        problem, ("bf16", "bf16"), planes=(1, 1), is_promoted=False, has_tma=has_tma
    )
