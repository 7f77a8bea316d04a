"""The families that use no tensor cores, and decode every element with scalar arithmetic."""

import math

from ..._ops import Constraints, Problem, Storage, Sum
from ..._quant import ceil_div
from .constants import (
    DOUBLE,
    FLOAT,
    INT32,
    Constants,
    CppType,
    DirectConstants,
    GeneralConstants,
    ScalarTileConstants,
)
from .family import SUM_TYPES, Chip, Config, Family, Tile, Unsupported
from .pieces import Extents
from .shared_memory import Struct, of_general, of_scalar_tiles
from .sizes import is_below
from .source import Launch, make_launch

THREADS = 256
_STORAGES = {FLOAT: Storage.Float32, DOUBLE: Storage.Float64}
# Rounding to odd needs two of float32's 24 digits.
_MOST_DIGITS_IN_FLOATS = 22
_MOST_FILTERS = 4
_MOST_UNROLLED_TAPS = 9


class ScalarTiles(Family):
    """Has a block of 256 threads decode a tile of each operand into shared memory."""

    kernel: str
    template: str
    purpose = "computes the product"
    is_stochastic = False

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        self.value_type = _value_type(problem)
        self.along_k = [_lies_along_k(problem, is_a=is_a) for is_a in (True, False)]

    def tiles(self) -> list[Tile]:
        return [(16, 64, 32), (64, 64, 16), (128, 128, 16)]

    def shared_memory(self, config: Config) -> Struct:
        return of_scalar_tiles(self.value_type, self.planes, config.tile)

    def least_occupancy(self, config: Config) -> int:
        return 2

    def own_constants(self, config: Config) -> list[Constants]:
        return []

    def launch(self, config: Config) -> Launch:
        return make_launch(
            self.problem,
            name=f"fewbits_gemm_{self.kernel}",
            purpose=self.purpose,
            header=f"{self.kernel}.cuh",
            template=self.template,
            constants=[
                self.schedule(config),
                ScalarTileConstants(
                    along_k_a=self.along_k[0],
                    along_k_b=self.along_k[1],
                    complex=self.problem.is_complex,
                    stochastic=self.is_stochastic,
                    value=self.value_type,
                    sum=self.partial_type,
                ),
                *self.own_constants(config),
            ],
            blocks=self.tile_count(*config.tile[:2]) * config.split_k,
            threads=THREADS,
            shared_memory=self.shared_memory(config),
            blocks_per_sm=self.least_occupancy(config),
        )


class General(ScalarTiles):
    """This family takes every problem that has no simulated accumulator (general.cuh)."""

    kernel, template = "general", "General<Config, ScalarMath<Config>>"

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        if m % 16 or n % 16 or k not in (8, 16, 32, 64) or m * k % THREADS or n * k % THREADS:
            return (
                "m and n must be multiples of 16 (of 32 where k is 8), and k one of 8, 16, 32, 64"
            )
        words = self.planes * self.partial_type.size // 4
        if m * n * words > 64 * THREADS:
            return f"its sums need {m * n * words // THREADS} registers a thread, and 64 fit"
        return None

    def default_stages(self, config: Config) -> int:
        fitting = [
            stages
            for stages in (2, 3)
            if self.least_occupancy(config) * self.shared_bytes(config._replace(stages=stages))
            <= self.chip.shared_bytes - 1024
        ]
        return max(fitting, default=1) if any(self._copies()) else 1

    def _copies(self) -> list[bool]:
        problem, storage = self.problem, _STORAGES.get(self.value_type)
        return [
            x.values.element.storage == storage
            and x.matrices == [x.values]
            and x.values.row.run == x.values.column.run == 1
            and not (problem.is_complex or (problem.gather and problem.gather.is_a == is_a))
            for is_a, x in ((True, problem.a), (False, problem.b))
        ]

    def shared_memory(self, config: Config) -> Struct:
        m, n, k = config.tile
        return of_general(self.value_type, config.stages, (self.planes, k, m), (self.planes, k, n))

    def own_constants(self, config: Config) -> list[Constants]:
        return [GeneralConstants(config.stages, *self._copies())]

    def microseconds(self, config: Config) -> float:
        m, n, k = config.tile
        cycles = k * (m * n / 80 + (m + n) / 4)
        # A block that is alone on its SM cannot hide its loads.
        step = max(self.waves(config) * cycles, cycles + 1500)
        return self.steps(config) * step / 1700 + self.reduction_microseconds(config)


class Accumulate(ScalarTiles):
    """It has the general kernel's tiles, but rounds as a simulated accumulator does."""

    kernel, template = "accumulate", "Accumulate<Config>"
    purpose = "computes the product with the simulated accumulator"

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        accumulator = problem.accumulator
        if accumulator is None:
            raise Unsupported("the product has no simulated accumulator")
        in_floats = (
            accumulator.chunk == 1
            and accumulator.digits <= _MOST_DIGITS_IN_FLOATS
            and problem.sum == Sum.Float32
        )
        self.value_type = self.partial_type = FLOAT if in_floats else DOUBLE
        self.is_stochastic = accumulator.is_stochastic
        self._most_sums = 64 if in_floats else 4 if self.is_stochastic else 16

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        if m % 16 or n % 16 or k not in (16, 32, 64):
            return "m and n must be multiples of 16, and k one of 16, 32, 64"
        if m * n > self._most_sums * THREADS:
            return f"a thread would have {m * n // THREADS} sums, and {self._most_sums} fit"
        if config.split_k > 1:
            return "an accumulator takes K in order"
        return "it has one stage" if config.stages > 1 else None

    def microseconds(self, config: Config) -> float:
        m, n, _ = config.tile
        return self.waves(config) * self.problem.k * (m * n / 11 + (m + n) / 4) / 1700

    def least_occupancy(self, config: Config) -> int:
        return 2 if self.partial_type == FLOAT else 1

    def notes(self, config: Config) -> list[str]:
        return ["the sums are worked out in float64"] if self.partial_type == DOUBLE else []


class TensorCoreSums(ScalarTiles):
    """It sums as a chosen chip's tensor cores do, in float64 (tensor_core_sum.cuh)."""

    kernel, template = "tensor_core_sum", "TensorCoreSums<Config>"
    purpose = "computes the product as the simulated tensor cores would"

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        assert problem.accumulator is not None
        self._depth = max(problem.accumulator.chunk, 16)

    def tiles(self) -> list[Tile]:
        return [(m, 64, self._depth) for m in (16, 64)]

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        if m % 16 or n % 16 or k % self._depth or m * n > 16 * THREADS:
            return f"m and n must be multiples of 16 with at most 4096 sums, and k of {self._depth}"
        if config.split_k > 1:
            return "an accumulator takes K in order"
        return "it has one stage" if config.stages > 1 else None

    def shared_memory(self, config: Config) -> Struct:
        return of_scalar_tiles(DOUBLE, 2, config.tile)

    def least_occupancy(self, config: Config) -> int:
        return 1

    def microseconds(self, config: Config) -> float:
        m, n, _ = config.tile
        return self.waves(config) * self.problem.k * (m * n / 8 + (m + n) / 4) / 1700


class Direct(Family):
    """This family takes depthwise convolutions, with a thread for each result (direct.cuh)."""

    blocks_to_fill = 0  # K is never split among blocks.

    def __init__(self, name: str, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(name, problem, chip, constraints)
        gather = problem.gather
        if not (gather and gather.is_a and problem.parts > 1 and problem.n <= _MOST_FILTERS):
            raise Unsupported("this is not a depthwise convolution")
        if problem.is_complex or not is_below(problem.m * problem.n * problem.parts, 2**31):
            raise Unsupported("the result is complex, or has 2^31 elements or more")
        is_tiled = constraints.tile or constraints.split_k or constraints.op_class is not None
        if is_tiled and not constraints.family:
            raise Unsupported("the plan asks for a tiled kernel")
        self._taps = math.prod(axis.taps for axis in gather.axes)

    def tiles(self) -> list[Tile]:
        return [(1, 1, self.problem.k)]

    def objection(self, config: Config) -> str | None:
        if config.tile not in self.tiles():
            return f"its tile for this convolution is {self.tiles()[0]}"
        if config.split_k > 1:
            return "it does not split K"
        return "the direct kernel has one stage" if config.stages > 1 else None

    def microseconds(self, config: Config) -> float:
        return 0  # There is only one configuration to rank.

    def tile_count(self, tile_m: int, tile_n: int, piece: Extents | None = None) -> int:
        """Returns the count of blocks, each of which takes a tile for each of its threads."""
        return ceil_div(super().tile_count(tile_m, tile_n), THREADS)

    def launch(self, config: Config) -> Launch:
        return make_launch(
            self.problem,
            name="fewbits_gemm_direct",
            purpose="computes the convolution",
            header="direct.cuh",
            template="Direct<Config>",
            constants=[
                DirectConstants(
                    unrolled_taps=self._taps if self._taps <= _MOST_UNROLLED_TAPS else 1,
                    value=_value_type(self.problem),
                    sum=self.partial_type,
                )
            ],
            blocks=self.tile_count(1, 1),
            threads=THREADS,
        )


def _value_type(problem: Problem) -> CppType:
    is_narrow = max(each.values.element.bits for each in (problem.a, problem.b)) <= 24
    return INT32 if problem.sum == Sum.Integer and is_narrow else SUM_TYPES[problem.sum]


def _lies_along_k(problem: Problem, *, is_a: bool) -> bool:
    if problem.gather and problem.gather.is_a == is_a:
        return is_a
    values = (problem.a if is_a else problem.b).values
    row, column = values.row, values.column
    return (column.step or column.stride) <= (row.step or row.stride) or not row.stride
