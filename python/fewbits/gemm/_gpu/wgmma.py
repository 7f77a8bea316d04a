"""Hopper's kernel: cpp/gemm/cuda/wgmma.cuh, on pipeline.cuh."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from ..._native import OpClass
from ..._ops.problem import A_BUFFER, B_BUFFER, CONSTANT, D_BUFFER, Problem
from . import gathering
from .family import Chip, Config, Constraints, Launch, TensorMap, Tile, ceil_div, round_up
from .source import kernel_source, wgmma_function
from .tensor_cores import Chunk, TensorCoreFamily

_ROW_COUNTS = (64, 128, 256)
# Of a consumer's 232 registers, those that sums may take.
_SUM_REGISTERS = 192
# By the count of consumers: one has 168 registers, and two have 200 each.
_SUM_REGISTERS_BESIDE_GATHERERS = {1: 112, 2: 160}
# Where two blocks share a multiprocessor: the registers for sums and an instruction's columns, by
# the count of consumers and whether there are gatherers.
_ROOM_OF_TWO_BLOCKS = {
    (1, False): (160, 192),
    (2, False): (64, 96),
    (1, True): (96, 64),
    (2, True): (0, 0),
}
_WIDEST_OF_FOUR_CONSUMERS = 96
# ptxas wants an instruction to fit the 128 registers that each of 512 threads starts with.
_WIDEST_BESIDE_GATHERERS = 192
# With no more than this, the next kernel's block fits beside this one's and can start early.
_HALF_SHARED_BYTES = 115712


class Shape(NamedTuple):
    """A tile as the tensor cores see it."""

    swapped: bool
    rows: int
    columns: int
    consumers: int
    instruction_columns: int
    sum_registers: int


class Cycles(NamedTuple):
    """Of a step."""

    busy: float  # for which it needs the multiprocessor
    latency: float  # that it takes at least, though another block can work meanwhile


class Wgmma(TensorCoreFamily):
    name = "wgmma"
    op_classes = (OpClass.TensorOp,)
    clusters: ClassVar[tuple[tuple[int, int], ...]] = ((1, 1), (2, 1), (1, 2))
    residents = (1, 2)
    most_slices_in_cluster = 8
    sets_of_terms = 2
    reads_across_k = True
    fewest_rows = 16
    most_stages = 12
    header = "wgmma.cuh"
    runner = "Pipeline<Config, MatrixLoader<Config>, SharedMath<Config>>"

    def __init__(self, problem: Problem, chip: Chip, constraints: Constraints) -> None:
        super().__init__(problem, chip, constraints)
        self.has_gatherers = False
        if problem.gather and not self.refusal():
            fills_boxes = problem.gather.channels % self.channels_in_box() == 0
            self.has_gatherers = not (fills_boxes and gathering.can_walk(problem))

    def channels_in_box(self) -> int:
        """Of the patches."""
        if self._gathered_side() == 1:
            return 64
        return self.constraints.tile[2] if self.constraints.tile else self.tile_depth()

    def refusal(self) -> str | None:
        if (capability := self.chip.capability) < 90:
            return f"wgmma needs Hopper, and this is for sm_{capability}"
        if capability > 90:
            return f"fewbits has no kernel yet for the newer instructions of sm_{capability}"
        return super().refusal()

    def likely_rows(self) -> int:
        problem = self.problem
        return ceil_div(2 * problem.m, problem.parts) if problem.grouped else problem.m

    def tiles(self) -> Iterable[Tile]:
        rows = self.likely_rows()
        sizes = [(m, 64) for m in (16, 32) if rows <= 2 * m]
        sizes += [(64, n) for n in ((32, 48, 64, 112, 128, 256) if rows > 32 else (64,))]
        if rows > 64:
            sizes += [(128, n) for n in (32, 48, 64, 96, 112, 128, 160, 192, 224, 256)]
        if rows > 128 and self.problem.gather:
            sizes.append((256, 64))
        return [(m, n, self.tile_depth()) for m, n in sizes]

    def objection(self, config: Config) -> str | None:
        m, n, k = config.tile
        if objection := self.depth_objection(k):
            return objection
        is_whole = (m % 16 == 0 or m == self.fewest_rows) and n % 16 == 0
        if (m not in _ROW_COUNTS and n not in _ROW_COUNTS) or not is_whole or max(m, n) > 256:
            return "one of m and n must be 64, 128 or 256, and the other a multiple of 16 up to 256"
        shape = self.shape(config)
        if shape.sum_registers > (room := self._sum_room(shape.consumers)):
            return f"its sums need {shape.sum_registers} registers a thread; {room} fit"
        if self.has_gatherers and shape.instruction_columns > _WIDEST_BESIDE_GATHERERS:
            return f"with gatherers, an instruction has {_WIDEST_BESIDE_GATHERERS} columns at most"
        if config.residents > 1 and (objection := self._sharing_objection(config)):
            return objection
        if config.cluster[0] * config.cluster[1] > 4:
            return "a cluster has 4 blocks at most"
        if self.has_gatherers and config.cluster[self._gathered_side() == 0] > 1:
            return "a cluster cannot share the operand that is gathered"
        for lines, along_k, sharers in zip((m, n), self.along_k, config.cluster[::-1], strict=True):
            if not along_k and lines % 64:
                return "an operand that does not lie along K needs a multiple of 64 lines"
            if (lines if along_k else k) % (8 * sharers):
                return f"{sharers} blocks cannot share a load in whole groups of 8 lines"
        if config.stages == 1:
            return "the pipeline needs 2 stages at least"
        if self._adds_in_cluster(config):
            if config.cluster != (1, 1):
                return "a cluster shares either operands or slices of K, not both"
            if 0 < config.stages * self._stage_bytes(config) < 4 * m * n:
                return "the stages are too few to hold a block's sums while slices are added"
        return None

    def default_stages(self, config: Config) -> int:
        def most_in(room: int) -> int:
            stages = max(min(room // self._stage_bytes(config), self.most_stages), 2)
            while stages > 2 and self._bytes_with(config._replace(stages=stages), 1) > room:
                stages -= 1
            return stages

        if config.residents > 1:
            return most_in(_HALF_SHARED_BYTES)
        in_half = most_in(_HALF_SHARED_BYTES) if self._fits_twice(self.shape(config)) else 0
        return in_half if in_half >= self.enough_stages(config) else most_in(self.chip.shared_bytes)

    def enough_stages(self, config: Config) -> int:
        """For a block that leaves room for the next kernel's."""
        return 8

    def shared_bytes(self, config: Config) -> int:
        return self._bytes_with(config, self._slots(config))

    def step_cycles(self, config: Config, busy_share: float) -> Cycles:
        """At 1.78 GHz, fitted to an H200 and an H100 on the shapes of the benchmarks."""
        (m, n, k), shape = config.tile, self.shape(config)
        cluster_m, cluster_n = config.cluster
        lines, width = k * self.element_bytes / 128, shape.instruction_columns
        math = m * n // (16 * width) * lines * max(width / 2, 16 + width / 4)
        # Moving data draws power, and a busy chip then lowers its clock.
        traffic = (0.5 * (m + n) + 0.05 * (m / cluster_n + n / cluster_m)) * lines
        math += traffic * busy_share
        # However small the tile, a step waits for its own instructions, and for memory.
        latency = 220 + (2.6 if self.is_promoted else 1.6) * shape.columns
        latency *= 1 if config.cluster == (1, 1) else 1.1
        if self.has_gatherers:
            math += 0.56 * config.tile[self._gathered_side()] * lines
            math += 0 if config.cluster == (1, 1) else 29
            latency = max(latency, gathering.step_cycles(self.given, config.tile))
        elif self.problem.gather:
            # The copy engine is slower at patches, and so is a cluster that waits for two sets.
            latency = max(latency, 450)
            math *= 1.1 if config.cluster[self._gathered_side()] > 1 else 1
        # A cluster's blocks share one path to L2, which long slices of turned operands keep full.
        is_long_slice = self._adds_in_cluster(config) and self.steps(config) > 40
        is_long_slice &= not all(self.along_k)
        loading = max(2.5 * n * lines, 0.024 * self._stage_bytes(config) * is_long_slice)
        return Cycles(
            busy=max(math * (1.25 if config.residents > 1 else 1), loading),
            latency=max(latency, 1800 / (config.stages - 0.5)),
        )

    def microseconds(self, config: Config) -> float:
        (m, n, _), shape = config.tile, self.shape(config)
        cluster_m, cluster_n = config.cluster
        clusters = self.likely_tile_count(m * cluster_m, n * cluster_n)
        blocks = clusters * cluster_m * cluster_n * config.split_k
        turns = ceil_div(blocks, self._usable_multiprocessors(self._cluster_blocks(config)))
        cycles = self.step_cycles(config, blocks / turns / self.chip.multiprocessors)
        step = max(cycles.busy, cycles.latency / min(turns, config.residents))
        busy = turns * (self.steps(config) * step + self._tile_cycles(config)) / 1780
        memory = self.memory_microseconds()
        extra = self.reduction_microseconds(config) + (0 if self._fits_twice(shape) else 0.2)
        extra += 0.3 * (config.residents > turns)
        if self._adds_in_cluster(config):
            extra += turns * (0.8 + m * n / 16000) + 2 * (ceil_div(turns, config.residents) - 1)
        return max(busy, memory) + 0.15 * min(busy, memory) + extra

    def _tile_cycles(self, config: Config) -> float:
        """Besides its steps. Lines of 16 bytes are slow to store, and so is reading a tiny B that
        every multiprocessor reads at once."""
        (m, n, _), chunk, problem = config.tile, self._chunk(config), self.problem
        is_narrow = not self.shape(config).swapped and chunk.columns * chunk.element_bytes < 32
        is_contended = problem.n * problem.k * self.element_bytes <= 16384 < problem.m
        return 300 + m * n / (5.4 if is_narrow else 14) + 100 * is_contended / config.cluster[0]

    def _gathered_side(self) -> int:
        """0 for A and 1 for B, and -1 without patches."""
        return int(not gather.is_a) if (gather := self.problem.gather) else -1

    def _adds_in_cluster(self, config: Config) -> bool:
        return config.split_k > 1 and not config.parallel

    def launch(self, config: Config) -> Launch:
        problem, shape = self.problem, self.shape(config)
        chunk, rank = self._chunk(config), 2 if problem.parts == 1 else 5
        threads = 128 * (shape.consumers + 1 + self.has_gatherers)
        consumer_registers, helper_registers = self._registers(shape, config.residents)
        fits_twice = self._fits_twice(shape) and self.shared_bytes(config) <= _HALF_SHARED_BYTES
        source = kernel_source(
            problem,
            name="fewbits_gemm_wgmma",
            header=self.header,
            runner=self.runner,
            threads=threads,
            resident_blocks=2 if fits_twice else config.residents,
            constants={
                **self.constants(config, chunk),
                "Swapped": shape.swapped,
                "Consumers": shape.consumers,
                "Gatherers": self.has_gatherers,
                "InstructionColumns": shape.instruction_columns,
                "ConsumerRegisters": consumer_registers,
                "HelperRegisters": helper_registers,
                "AlongKA": self.along_k[0],
                "AlongKB": self.along_k[1],
                "MapRank": rank,
                "Slots": self._slots(config),
                "PrefetchedSteps": self._prefetched_steps(config),
            },
            functions=self.instruction(shape),
            maps=("a", "b", "d"),
            arguments=", {a, b}, d",
        )
        # What gatherers copy has no map, and the other's takes its place.
        names = ("bb", "aa")[self._gathered_side()] if self.has_gatherers else "ab"
        maps = [self.operand_map(name, config, rank) for name in names]
        if chunk.drain == "CopyEngine":
            box = [16, chunk.columns] if shape.swapped else [chunk.columns, 16]
            maps.append(tensor_map("d", problem, rank, -1, box))
        cluster = self._cluster_blocks(config)
        return Launch(
            source, self._blocks(config), threads, self.shared_bytes(config), cluster, True, maps
        )

    def notes(self, config: Config) -> list[str]:
        swapped = self.shape(config).swapped
        notes = ["b takes the tensor cores' 64-row side"] * swapped
        if self.problem.gather and not self.has_gatherers:
            notes.append("the copy engine gathers the patches")
        return notes + super().notes(config)

    def shape(self, config: Config) -> Shape:
        tile = config.tile
        swapped = tile[0] not in _ROW_COUNTS
        rows, columns = (tile[1], tile[0]) if swapped else tile[:2]
        is_crowded = config.residents > 1 and (
            self.has_gatherers or columns > _WIDEST_OF_FOUR_CONSUMERS
        )
        consumers = 1 if is_crowded else min(rows // 64, 2)
        totals = rows * columns // (128 * consumers)
        if not self.is_promoted:
            return Shape(swapped, rows, columns, consumers, columns, totals)
        # A piece's sums, and any scales of its columns, need registers beside the totals.
        has_column_scales = self.scale_lines(tile)[0 if swapped else 1] == 1
        unit = 16 if self.kind == "int8" else 8
        for width in range(columns, 0, -unit):
            registers = totals + width // 2 + has_column_scales * width // 2
            if columns % width == 0 and (registers <= self._sum_room(consumers) or width <= 64):
                break
        return Shape(swapped, rows, columns, consumers, width, registers)

    def _sharing_objection(self, config: Config) -> str | None:
        shape = self.shape(config)
        room, widest = _ROOM_OF_TWO_BLOCKS[shape.consumers, self.has_gatherers]
        if shape.sum_registers > room or shape.instruction_columns > widest:
            return "two blocks have too few registers on one multiprocessor"
        if config.stages and self._bytes_with(config, 1) > _HALF_SHARED_BYTES:
            return "two blocks have too little shared memory on one multiprocessor"
        return None

    def _registers(self, shape: Shape, residents: int) -> tuple[int, int]:
        """Of a consumer and of a helper, or zeros where their equal shares will do."""
        if residents > 1:
            if shape.consumers == 2:
                return (96, 48) if shape.sum_registers > 48 else (0, 0)
            if self.has_gatherers:
                return 128, 56
            return (208, 48) if shape.sum_registers > 48 else (0, 0)
        if self.has_gatherers:
            consumer = 200 if shape.sum_registers > 96 else 168
            return (consumer, 256 - consumer) if shape.consumers == 2 else (0, 0)
        if shape.consumers == 1 or shape.sum_registers <= 96:
            return 0, 0
        has_zero_points = self.problem.a.zero_points or self.problem.b.zero_points
        consumer = 232 if shape.sum_registers > 128 else 216 if has_zero_points else 224
        return consumer, 504 - 2 * consumer

    def _sum_room(self, consumers: int) -> int:
        return _SUM_REGISTERS_BESIDE_GATHERERS[consumers] if self.has_gatherers else _SUM_REGISTERS

    def _fits_twice(self, shape: Shape) -> bool:
        is_small = shape.sum_registers <= 64 and (shape.consumers == 1 or shape.rows == 64)
        return not self.has_gatherers and is_small

    def _prefetched_steps(self, config: Config) -> int:
        return min(config.stages, 8) if config.split_k == 1 else 0

    def _stage_bytes(self, config: Config) -> int:
        return sum(self.stage_bytes(config.tile))

    def _chunk(self, config: Config) -> Chunk:
        shape = self.shape(config)
        return self.chunk(config, shape.columns, shape.swapped, has_copy_engine=True)

    def _bytes_with(self, config: Config, slots: int) -> int:
        warps = 4 * self.shape(config).consumers
        ring = config.stages * (self._stage_bytes(config) + 16)
        return ring + warps * slots * self._chunk(config).slot_bytes + 32 + self.terms_bytes(config)

    def _slots(self, config: Config) -> int:
        """As many as a warp can fill and the stages leave room for."""
        shape, chunk = self.shape(config), self._chunk(config)
        if chunk.drain != "CopyEngine":
            return 1
        least = self._bytes_with(config, 1)
        is_small = config.residents > 1 or (self._fits_twice(shape) and least <= _HALF_SHARED_BYTES)
        spare = (_HALF_SHARED_BYTES if is_small else self.chip.shared_bytes) - least
        chunks = ceil_div(shape.rows, 64 * shape.consumers) * shape.columns // chunk.columns
        return max(min(1 + spare // (4 * shape.consumers * chunk.slot_bytes), chunks), 1)

    def _cluster_blocks(self, config: Config) -> int:
        return config.cluster[0] * config.cluster[1] * (1 if config.parallel else config.split_k)

    def _usable_multiprocessors(self, cluster_blocks: int) -> int:
        """A cluster lies within one group of 16 or 18, so larger clusters leave some idle."""
        count = self.chip.multiprocessors
        usable = count if cluster_blocks <= 2 else count * 10 // 11
        usable = count * 4 // 5 if 4 < cluster_blocks < 8 else usable
        return max(usable // cluster_blocks, 1) * cluster_blocks

    def _blocks(self, config: Config) -> int:
        size = self._cluster_blocks(config)
        m, n = (config.tile[i] * config.cluster[i] for i in range(2))
        clusters = self.tile_count(m, n) * (config.split_k if config.parallel else 1)
        if self._adds_in_cluster(config):
            return clusters * size
        resident = config.residents * self._usable_multiprocessors(size) // size
        if self.problem.grouped:
            return min(clusters, resident) * size
        # No more blocks than it takes to finish in as many waves.
        return ceil_div(clusters, ceil_div(clusters, resident)) * size

    def instruction(self, shape: Shape) -> str:
        order = slice(None, None, -1 if shape.swapped else 1)
        return wgmma_function(
            shape.instruction_columns, self.instruction_type, self.types[order], self.along_k[order]
        )

    def operand_map(self, name: str, config: Config, rank: int) -> TensorMap:
        side = "ab".index(name)
        lines, k, sharers = config.tile[side], config.tile[2], config.cluster[1 - side]
        inner, box = (-1, [k, lines // sharers]) if self.along_k[side] else (-2, [64, k // sharers])
        if side == self._gathered_side():
            return gathering.tensor_map(self.problem, box)
        return tensor_map(name, self.problem, rank, inner, box)


def tensor_map(name: str, problem: Problem, rank: int, inner: int, box: list[int]) -> TensorMap:
    """Of the operand with that name. Codes of under 8 bits count as the bytes that they fill."""
    operand, buffer = getattr(problem, name), {"a": A_BUFFER, "b": B_BUFFER, "d": D_BUFFER}[name]
    bits = operand.values.element.bits
    size = ceil_div(bits, 8)
    sizes = [ceil_div(operand.shape[inner] * bits, 8 * size)]
    strides: list[int] = []
    for index in (-3 - inner, 2, 1, 0)[: rank - 1]:
        axis = operand.values.axes[index]
        # An axis of one entry gets the stride that it would have if it were outermost.
        span = max([sizes[0] * size, *(x * y for x, y in zip(sizes[1:], strides, strict=True))])
        sizes.append(1 if axis == CONSTANT else operand.shape[index])
        strides.append(axis.stride // 8 if sizes[-1] > 1 else round_up(span, 16))
    line_bytes = box[0] * size
    return TensorMap(
        buffer,
        size,
        sizes,
        strides,
        box + [1] * (rank - 2),
        line_bytes * (line_bytes in (32, 64, 128)),
    )
