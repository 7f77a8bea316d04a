"""Two large operands in formats that the chip lacks, which are both written as bfloat16 first.

Decoding in registers would do B's work again for every tile along M, and shared memory has no
time to spare for that beside the largest tiles.
"""

from ...._native.gemm_call import Role
from ...._ops import Problem
from ..family import Constraints, Unsupported
from .decoder import choose_decoder, holds_products
from .operands import Loads, require_tensor_cores, widened_input
from .plain import PlainOperands

# With fewer rows, writing B costs more than decoding it does.
_FEWEST_ROWS = 2048


def read_widened(problem: Problem, loads: Loads, constraints: Constraints) -> PlainOperands:
    """Raises `Unsupported` unless widening both operands is exact and worth its time."""
    require_tensor_cores(problem)
    is_free = not (constraints.tile or constraints.stages or constraints.batch_invariant)
    if problem.m < _FEWEST_ROWS or problem.grouped or problem.gather or not is_free:
        raise Unsupported("b is better decoded in registers")
    if choose_decoder(problem).planes != 1 or not holds_products("bf16", problem.b):
        raise Unsupported("only formats that bfloat16 holds are widened")
    inputs = (widened_input(problem, Role.A, 1), widened_input(problem, Role.B, 1))
    return PlainOperands(problem, inputs, ("bf16", "bf16"), is_promoted=False, patches=None)
