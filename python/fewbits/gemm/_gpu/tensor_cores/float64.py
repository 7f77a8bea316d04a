"""The general kernel's loop, with float64 tensor cores for its sums (cpp/gemm/cuda/general.cuh).

It is the kernel for float64. For other floats it is the last resort of a plan that asks for tensor
cores, as a float32 convolution or a tf32 weight gradient may.
"""

from ...._ops import Constraints, Problem, Sum
from ..constants import DOUBLE
from ..family import Chip, Config, Tile, Unsupported
from ..scalar import THREADS, General
from ..shared_memory import Struct, of_general

# With more sums in a tile, an SM has the registers for one block only.
_MOST_SUMS_OF_TWO_BLOCKS = 128 * 64


class Float64Mma(General):
    template = "General<Config, DoubleMath<Config>>"

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        if problem.is_complex or problem.sum == Sum.Integer or problem.k == 0:
            raise Unsupported("float64 tensor cores take only sums of real floats")
        is_asked_for = constraints.family or constraints.op_class is not None
        if problem.sum != Sum.Float64 and not is_asked_for:
            raise Unsupported("the product needs no float64 sums")
        self.value_type = self.partial_type = DOUBLE

    def tiles(self) -> list[Tile]:
        return [(32, 32, 16), (32, 64, 16), (64, 64, 16), (128, 64, 16), (128, 128, 16)]

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        # Eight warps each take whole instructions of 16 rows by 8 columns.
        rows, columns = (64, 16) if m > n else (32, 32)
        if m % rows or n % columns or k not in (8, 16, 32, 64) or n * k % THREADS:
            return (
                "m and n must be multiples of 32 (m of 64 if it exceeds n), and k 8, 16, 32 or 64"
            )
        if (registers := 2 * m * n // THREADS) > 128:
            return f"its sums need {registers} registers a thread, and 128 fit"
        return None

    def least_occupancy(self, config: Config) -> int:
        return 1 if config.tile[0] * config.tile[1] > _MOST_SUMS_OF_TWO_BLOCKS else 2

    def shared_memory(self, config: Config) -> Struct:
        # Each tile lies as its operand does.
        k, pairs = config.tile[2], zip(config.tile, self.along_k, strict=False)
        a, b = ((1, rows, k) if along_k else (1, k, rows) for rows, along_k in pairs)
        return of_general(DOUBLE, config.stages, a, b)

    def microseconds(self, config: Config) -> float:
        m, n, k = config.tile
        cycles = k * (m * n / 128 + (m + n) / 8)
        # A block that is alone on its SM leaves the tensor cores idle while it starts its loads.
        alone = cycles + 600
        step = self.waves(config) * (cycles if self.least_occupancy(config) > 1 else alone)
        return self.steps(config) * max(step, alone) / 1700 + self.reduction_microseconds(config)

    def notes(self, config: Config) -> list[str]:
        return ["the sums are worked out in float64"] * (self.problem.sum != Sum.Float64)
