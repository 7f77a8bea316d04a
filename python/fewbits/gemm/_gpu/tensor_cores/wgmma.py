"""Hopper's main loop: a persistent pipeline of TMA and wgmma (cpp/gemm/cuda/pipeline.cuh)."""

import functools
from collections.abc import Callable
from math import gcd

from ...._ops import CONSTANT, Axis, Constraints, Operand, Problem, Role
from ...._quant import ceil_div, round_up
from ..constants import Slicing, StoreConstants, StorePath, WgmmaConstants
from ..family import Chip, Config, Finish, Rung, Tile, Unsupported
from ..shared_memory import Struct
from ..sizes import greater, lesser
from ..source import Launch, TensorMap, make_launch
from .epilogue import is_short
from .instructions import wgmma_function
from .main_loop import NO_REGISTERS_TO_STREAM, MainLoop, Read
from .wgmma_math import ROW_COUNTS, DecodingMath, PlainMath, Shape, sum_room

# With two blocks per SM, these are the most registers for sums and the most columns of an
# instruction. The key is the count of consumers, and whether there are gather warps.
_ROOM_OF_TWO_BLOCKS = {
    (1, False): (160, 192),
    (2, False): (64, 96),
    (1, True): (96, 64),
    (2, True): (0, 0),
}
# ptxas wants an instruction to fit the 128 registers that each of 512 threads starts with.
_WIDEST_OF_FOUR_WARPGROUPS = 192
# With no more than this, the next kernel's block fits beside this one's and can start early.
_HALF_SHARED_BYTES = 115712
_SMALLEST_LAYER = 512


class Wgmma(MainLoop):
    """Loads what `read` describes with TMA, and runs `math` on each stage."""

    occupancies = (1, 2)
    most_slices_in_cluster = 8

    def __init__(
        self,
        read: Callable[[Problem, Constraints, bool], Read],
        math: Callable[[Read, Constraints], PlainMath | DecodingMath],
        name: str,
        problem: Problem,
        chip: Chip,
        constraints: Constraints,
    ) -> None:
        if chip.capability < 90:
            raise Unsupported(f"wgmma needs Hopper, and this is for sm_{chip.capability}")
        if chip.capability > 90:
            raise Unsupported(
                f"fewbits has no kernel yet for the newer instructions of sm_{chip.capability}"
            )
        self.math = math(read(problem, constraints, True), constraints)
        super().__init__(name, self.math.operands, chip, constraints)
        self.clusters = self.math.clusters
        self._divide_tile = functools.cache(self.math.shape)
        self._map_rank = 2 if problem.parts == 1 else 5

    # These say which configurations work.

    def tiles(self) -> list[Tile]:
        return self.math.tiles(self.problem.likely_rows)

    def ladder(self) -> list[Rung]:
        # Its tiles were measured on layers, with short epilogues.
        problem = self.problem
        if problem.list_length and problem.m > 64:
            # A list's blocks are brief, so one sets itself up while the other multiplies.
            depth = self.operands.default_depth()
            return [Rung((m, 128, depth), blocks_per_sm=2) for m in (64, 128)]
        is_layer = min(sum(self.widths), problem.k) >= _SMALLEST_LAYER and not problem.gather
        has_short_epilogue = len(self.finishes()) == 1 or is_short(self.operands, self.chip)
        is_layer = is_layer and not self.is_deep and has_short_epilogue
        return self.math.ladder(problem.likely_rows) if is_layer else []

    def objection(self, config: Config) -> str | None:
        return (
            self.math.objection(config.tile)
            or self.operands.depth_objection(config.tile[2])
            or self._tile_objection(config)
            or self.finish_objection(config)
            or self.phase_objection(config)
            or self._overlap_objection(config)
            or self._occupancy_objection(config)
            or self._cluster_objection(config)
            or self._stages_objection(config)
        )

    def _tile_objection(self, config: Config) -> str | None:
        m, n, _ = config.tile
        is_whole = (m % 16 == 0 or m == self.math.fewest_rows) and n % 16 == 0
        if (m not in ROW_COUNTS and n not in ROW_COUNTS) or not is_whole or max(m, n) > 256:
            return "one of m and n must be 64, 128 or 256, and the other a multiple of 16 up to 256"
        shape, gathers = self._shape(config), self.math.has_gather_warps
        if shape.sum_registers > (room := sum_room(shape.consumers, gathers, _overlaps(config))):
            return f"its sums need {shape.sum_registers} registers a thread; {room} fit"
        if gathers and shape.instruction_columns > _WIDEST_OF_FOUR_WARPGROUPS:
            return (
                "beside the warps that gather patches, an instruction has "
                f"{_WIDEST_OF_FOUR_WARPGROUPS} columns at most"
            )
        return None

    def _overlap_objection(self, config: Config) -> str | None:
        if not _overlaps(config):
            return None
        if self.math.has_gather_warps or config.blocks_per_sm > 1 or config.split_k > 1:
            return "epilogue warps need a block that has its SM, and all of K, to itself"
        if self._shape(config).instruction_columns > _WIDEST_OF_FOUR_WARPGROUPS:
            return (
                f"epilogue warps leave an instruction {_WIDEST_OF_FOUR_WARPGROUPS} columns at most"
            )
        return None

    def _occupancy_objection(self, config: Config) -> str | None:
        if config.blocks_per_sm == 1:
            return None
        shape = self._shape(config)
        room, widest = _ROOM_OF_TWO_BLOCKS[shape.consumers, self.math.has_gather_warps]
        is_cramped = config.finish and shape.consumers == 2 and shape.rows > 64
        if shape.sum_registers > room or shape.instruction_columns > widest or is_cramped:
            return "two blocks have too few registers on one SM"
        if config.stages and self._least_bytes(config, config.stages) > _HALF_SHARED_BYTES:
            return "two blocks have too little shared memory on one SM"
        return None

    def _cluster_objection(self, config: Config) -> str | None:
        if config.cluster[0] * config.cluster[1] > 4:
            return "a cluster has 4 blocks at most"
        patches = self.operands.patches
        if patches and self.math.has_gather_warps and config.cluster[1 - patches.side] > 1:
            return "a cluster cannot share the operand that is gathered"
        for side, along_k in enumerate(self.operands.along_k):
            rows, sharers = config.tile[side], config.cluster[1 - side]
            if not along_k and rows % 64:
                return f"{'mn'[side]} must be a multiple of 64, as {'ab'[side]} is not K-major"
            if (rows if along_k else config.tile[2]) % (8 * sharers):
                return f"{sharers} blocks cannot share a load in whole groups of 8 rows"
        return None

    def _stages_objection(self, config: Config) -> str | None:
        if config.stages == 1:
            return "the pipeline needs 2 stages at least"
        if config.cluster_slices > 1:
            if config.cluster != (1, 1):
                return "a cluster shares either operands or slices of K, not both"
            # A block receives the other slices of its own warps' rows, or of all a stash's.
            shape, slices = self._shape(config), config.cluster_slices
            warps = 4 * shape.consumers // shape.consumers_along_k
            fragments = (warps if config.finish else ceil_div(warps, slices)) * (slices - 1)
            room = config.stages * sum(self.operands.stage_bytes(config.tile))
            if 0 < room < fragments * 4 * config.tile[0] * config.tile[1] // warps:
                return "the stages are too few to hold the sums of the other slices"
        return None

    # These say how shared memory is spent.

    def default_stages(self, config: Config) -> int:
        def most_in(room: int) -> int:
            stage_bytes = sum(self.operands.stage_bytes(config.tile))
            stages = max(min(room // stage_bytes, self.math.most_stages), 2)
            while stages > 2 and self._least_bytes(config, stages) > room:
                stages -= 1
            return stages

        if config.blocks_per_sm > 1:
            return most_in(_HALF_SHARED_BYTES)
        in_half = most_in(_HALF_SHARED_BYTES) if self._registers_fit_twice(config) else 0
        is_enough = in_half >= self.math.enough_stages(config.tile)
        return in_half if is_enough else most_in(self.chip.shared_bytes)

    def shared_memory(self, config: Config) -> Struct:
        return self._with_slots(config, config.stages, self._slots(config))

    def _with_slots(self, config: Config, stages: int, slots: int) -> Struct:
        shape, stashes = self._shape(config), bool(config.finish)
        # Beside a stash, slots serve only to add up two consumers' sums.
        has_slots = not stashes or shape.consumers_along_k > 1
        slot_bytes = slots * self._store(config).slot_bytes if has_slots else 1
        return self.layout(config.tile, stages, 4 * shape.consumers, slot_bytes, stashes)

    def _least_bytes(self, config: Config, stages: int) -> int:
        return self._with_slots(config, stages, slots=1).size

    def _slots(self, config: Config) -> int:
        """Returns as many slots for each warp as it can fill, and as the stages leave room for."""
        shape, store = self._shape(config), self._store(config)
        if store.store_path != StorePath.TMA:
            return 1
        least = self._least_bytes(config, config.stages)
        fits_twice = self._registers_fit_twice(config) and least <= _HALF_SHARED_BYTES
        is_small = config.blocks_per_sm > 1 or fits_twice
        spare = (_HALF_SHARED_BYTES if is_small else self.chip.shared_bytes) - least
        chunks = ceil_div(shape.rows, 64 * shape.consumers) * shape.columns // store.chunk_columns
        return max(min(1 + spare // (4 * shape.consumers * store.slot_bytes), chunks), 1)

    # These make up the cost model.

    def microseconds(self, config: Config) -> float:
        (m, n, _), (cluster_m, cluster_n) = config.tile, config.cluster
        sms, per_sm = self.chip.multiprocessors, config.blocks_per_sm
        clusters = self.likely_tile_count(m * cluster_m, n * cluster_n)
        blocks = clusters * cluster_m * cluster_n * config.split_k
        waves = ceil_div(blocks, self._usable_sms(_cluster_blocks(config)))
        at_once, is_crowded = min(waves, per_sm), self.tile_count(m, n) * config.split_k > sms
        extra = self.reduction_microseconds(config)
        extra += 0 if self._registers_fit_twice(config) else 0.2
        extra += 0.1 * (per_sm > waves)
        # The sums that blocks exchange cost time by their bytes, here in units of 64 KB.
        sums, tiles = m * n / 16384, float(waves)
        if config.cluster_slices > 1:
            extra += waves * (0.4 + sums * (0.3 + 0.25 * config.split_k))
            extra += 2.2 * (ceil_div(waves, per_sm) - 1)
        if config.streams:
            each, others = self.streamed_steps(config)
            at_once = ceil_div(config.streams * cluster_m * cluster_n, sms)
            tiles, is_crowded = at_once * each / self.steps(config), at_once > 1
            extra += 1.5 + at_once * sums * (0.9 + 0.8 * others)
        step, latency = self.math.step_cycles(
            config,
            self._shape(config),
            self.steps(config),
            busy_share=blocks / tiles / sms,
            is_crowded=is_crowded,
        )
        if self.operands.patches and self.math.has_gather_warps:
            latency = max(latency, self.operands.patches.gather_cycles(config.tile))
        step = max(step, latency / at_once)
        busy = self._block_cycles(config, tiles, self.steps(config) * step) / 1780
        memory = self.memory_microseconds
        time = max(busy, memory) + 0.15 * min(busy, memory) + extra
        if self.phases > 1 and config.cluster != (1, 1):
            # The phases' short tiles lose by waiting for each other, unless they share a tiny B.
            time *= 0.8 if cluster_m > 1 and self.problem.n < 16 else 1.1
        return time

    def _block_cycles(self, config: Config, tiles: float, main_loop: float) -> float:
        """Returns the time that a block takes for so many tiles, given that of one's main loop."""
        elements = config.tile[0] * config.tile[1]
        epilogue = elements * self.instructions(config.finish) / 90
        if config.finish:
            # A stash takes room from the stages, and each panel of it has a cost of its own.
            main_loop *= {2: 1.3, 3: 1.1}.get(config.stages, 1)
            epilogue *= (128 / gcd(config.tile[1], 128)) ** 0.5
        # One warpgroup alone cannot fill the instruction slots.
        alone = 1.3 * epilogue
        if not _overlaps(config):
            epilogue = alone if config.finish and self._shape(config).consumers == 1 else epilogue
            each = self.in_turn * (main_loop + self._epilogue_cycles(config))
            return tiles * (each + epilogue + 500 * bool(config.finish))
        # The consumers only stash their sums. The more instruction slots their own loop needs, the
        # more the epilogue delays it.
        share = 1.0 if self.operands.is_decoded else 0.8 if self.operands.is_promoted else 0.3
        consumers = self.in_turn * (main_loop + 150 + elements / 40)
        beside = max(consumers + share * epilogue, alone)
        return consumers + (tiles - 1) * beside + 1.2 * epilogue + 500

    def _epilogue_cycles(self, config: Config) -> float:
        """Returns the time that a tile takes besides its steps."""
        (m, n, _), store, problem = config.tile, self._store(config), self.problem
        # Rows of 16 bytes are slow to store, and a tiny B is slow when every SM reads it at once.
        is_narrow = (
            not self._shape(config).swapped and store.chunk_columns * store.slot_element_bytes < 32
        )
        is_contended = problem.n * problem.k * self.operands.element_bytes <= 16384 < problem.m
        # Each chunk waits for its part of C. With many for a warp, an H100 loses a tenth.
        waits = m * n / 12 * (problem.c is not None and self._shape(config).sum_registers > 64)
        storing = m * n / (5.4 if is_narrow else 14)
        return 300 + storing + waits + 100 * is_contended / config.cluster[0]

    def _usable_sms(self, cluster_blocks: int) -> int:
        # A cluster lies within one GPC of 16 or 18 SMs, so larger clusters leave some idle.
        count = self.chip.multiprocessors
        usable = count if cluster_blocks <= 2 else count * 10 // 11
        usable = count * 4 // 5 if 4 < cluster_blocks < 8 else usable
        return max(usable // cluster_blocks, 1) * cluster_blocks

    # These describe the launch.

    def notes(self, config: Config) -> list[str]:
        notes = ["b takes the tensor cores' 64-row side"] * self._shape(config).swapped
        if self.operands.patches and not self.math.has_gather_warps:
            notes.append("TMA gathers the patches")
        return super().notes(config) + notes

    def stream_objection(self, config: Config) -> str | None:
        epilogue = self._epilogue(bool(config.finish))
        has_row_sums = epilogue.zero_points_a or epilogue.zero_points_b
        is_full = has_row_sums and self._shape(config).sum_registers > 96
        return super().stream_objection(config) or (NO_REGISTERS_TO_STREAM if is_full else None)

    def stream_counts(self, config: Config) -> list[int]:
        size = _cluster_blocks(config)
        return [
            each * self._usable_sms(size) // size for each in range(1, config.blocks_per_sm + 1)
        ]

    def slicing(self, config: Config) -> Slicing:
        """A kernel that could be sliced is always written so, and serves every count of slices."""
        sliced = config._replace(split_k=2, streams=0)
        is_special = self.problem.gather or self.problem.list_length or self.in_turn > 1
        is_possible = not (is_special or self.objection(sliced))
        if config.cluster_slices > 1 or (is_possible and not config.parallel):
            return Slicing.IN_CLUSTER
        return super().slicing(config)

    def launch(self, config: Config) -> Launch:
        math, shape, layout = self.math, self._shape(config), self.shared_memory(config)
        consumer_registers, producer_registers = self._registers(config)
        others = 2 * consumer_registers + producer_registers
        fits_twice = self._registers_fit_twice(config) and layout.size <= _HALF_SHARED_BYTES
        is_shared = (
            config.blocks_per_sm > 1 or fits_twice or math.has_gather_warps or _overlaps(config)
        )
        has_room = producer_registers > 64 or not (producer_registers or is_shared)
        return make_launch(
            self.problem,
            name="fewbits_gemm_wgmma",
            purpose="computes the product",
            header=math.header,
            template=math.template,
            constants=[
                *self.constants(config, shape.swapped, shape.consumers_along_k, has_room),
                self._store(config)._replace(slots=self._slots(config)),
                WgmmaConstants(
                    consumers=shape.consumers,
                    consumers_along_k=shape.consumers_along_k,
                    has_gather_warps=math.has_gather_warps,
                    instruction_columns=shape.instruction_columns,
                    consumer_registers=consumer_registers,
                    producer_registers=producer_registers,
                    epilogue_registers=(512 - others if others else 168) * _overlaps(config),
                    along_k_a=self.operands.along_k[0],
                    along_k_b=self.operands.along_k[1],
                    b_has_taps=self.operands.b_has_taps,
                    map_rank=self._map_rank,
                    # More would hold up the first loads of a short tile.
                    prefetched_steps=min(config.stages, 3 if config.tile[0] <= 64 else 8),
                ),
            ],
            blocks=self._blocks(config),
            threads=128 * (shape.consumers + 1 + (math.has_gather_warps or _overlaps(config))),
            shared_memory=layout,
            instruction=self._instruction(shape),
            blocks_per_sm=2 if fits_twice else config.blocks_per_sm,
            cluster=_cluster_blocks(config),
            programmatic_launch=True,
            maps=self._tensor_maps(config),
        )

    def _instruction(self, shape: Shape) -> str:
        order = -1 if shape.swapped else 1
        along_k = [True] if self.operands.is_decoded else self.operands.along_k[::order]
        return wgmma_function(shape.instruction_columns, self.operands.types[::order], along_k)

    def _registers(self, config: Config) -> tuple[int, int]:
        """Returns the registers of a consumer and of a producer, or zeros for equal shares."""
        shape, gathers = self._shape(config), self.math.has_gather_warps
        if _overlaps(config) and shape.consumers == 2:
            has_scales = self.operands.stage_scales(config.tile).size > 16
            consumer = (
                184 if shape.sum_registers > 128 else 168 if shape.sum_registers > 64 else 136
            )
            return consumer, 56 if has_scales and consumer < 184 else 40
        if config.blocks_per_sm > 1:
            if shape.consumers == 2:
                return (96, 48) if shape.sum_registers > 48 or self.operands.is_decoded else (0, 0)
            if gathers:
                return 128, 56
            return (208, 48) if shape.sum_registers > 48 else (0, 0)
        if gathers:
            consumer = 200 if shape.sum_registers > 96 else 168
            return (consumer, 256 - consumer) if shape.consumers == 2 else (0, 0)
        if shape.consumers == 1 or shape.sum_registers <= 96:
            return 0, 0
        if self.operands.is_decoded and shape.sum_registers <= 144 and not config.finish:
            # The producers then fetch the scales of several steps at once.
            return 208, 88
        has_zero_points = self.problem.a.zero_points or self.problem.b.zero_points
        consumer = 232 if shape.sum_registers > 128 else 216 if has_zero_points else 224
        return consumer, 504 - 2 * consumer

    def _blocks(self, config: Config) -> int:
        size = _cluster_blocks(config)
        if config.streams:
            return config.streams * size
        m, n = (config.tile[i] * config.cluster[i] for i in range(2))
        clusters = self.tile_count(m, n, self.extents(config)) * (
            config.split_k if config.parallel else 1
        )
        if config.cluster_slices > 1:
            return clusters * size
        at_once = config.blocks_per_sm * self._usable_sms(size) // size
        if self.phases > 1:
            # The phases take turns and differ in length, so each block must meet them all.
            at_once = next(x for x in range(at_once, 0, -1) if gcd(x, self.phases) == 1)
        if self.problem.grouped or self.phases > 1:
            return lesser(clusters, at_once) * size
        # It launches no more blocks than it takes to finish in as many waves.
        return ceil_div(clusters, ceil_div(clusters, at_once)) * size

    def _tensor_maps(self, config: Config) -> list[TensorMap]:
        problems = [self.problem_for(config), *self.problem.siblings]
        maps = [self._operand_map(config, 0, problems[0])]
        maps += [
            self._operand_map(config, 1, x)._replace(sibling=i) for i, x in enumerate(problems)
        ]
        if self._store(config).store_path == StorePath.TMA:
            columns = self._store(config).chunk_columns
            box = [16, columns] if self._shape(config).swapped else [columns, 16]
            for index, each in enumerate(problems):
                found = _tensor_map(Role.D, each.d, self._map_rank, -1, box)
                maps.append(found._replace(sibling=index))
        return maps

    def _operand_map(self, config: Config, side: int, problem: Problem) -> TensorMap:
        patches, box = self.operands.patches, self.math.box(config, side)
        if patches and patches.side == side:
            # Gather warps need no map, so the other operand's fills the parameter.
            gathers = self.math.has_gather_warps
            return (
                self._operand_map(config, 1 - side, problem) if gathers else patches.tensor_map(box)
            )
        role, operand = (Role.A, problem.a) if side == 0 else (Role.B, problem.b)
        if side and self.operands.b_has_taps:
            operand = _with_taps_in_rows(operand)
        inner = -1 if self.operands.along_k[side] else -2
        return _tensor_map(role, operand, self._map_rank, inner, box)

    def _shape(self, config: Config) -> Shape:
        return self._divide_tile(config.tile, config.blocks_per_sm, _overlaps(config))

    def _store(self, config: Config) -> StoreConstants:
        shape = self._shape(config)
        return self.store(config.parallel, bool(config.finish), shape.columns, shape.swapped)

    def _registers_fit_twice(self, config: Config) -> bool:
        """Returns whether an SM has the registers for a second block, such as the next kernel's."""
        shape = self._shape(config)
        is_small = shape.sum_registers <= 64 and (shape.consumers == 1 or shape.rows == 64)
        return is_small and not (self.math.has_gather_warps or _overlaps(config))


def _overlaps(config: Config) -> bool:
    return config.finish == Finish.OVERLAPPED


def _cluster_blocks(config: Config) -> int:
    return config.cluster[0] * config.cluster[1] * config.cluster_slices


def _with_taps_in_rows(filter: Operand) -> Operand:
    """Describes a data gradient's B as the matrix that it is in memory."""
    *batch, row, column = filter.values.axes
    n, k = filter.shape[-2:]
    values = filter.values._replace(axes=(*batch, row, Axis(column.step)))
    return filter._replace(
        shape=(*filter.shape[:-2], n * (k // column.run), column.run), values=values
    )


def _tensor_map(role: Role, operand: Operand, rank: int, inner: int, box: list[int]) -> TensorMap:
    """Returns the map of an operand that is dense along axis `inner`.

    Codes of under 8 bits count as the bytes that they fill.
    """
    bits = operand.values.element.bits
    size = ceil_div(bits, 8)
    sizes = [ceil_div(operand.shape[inner] * bits, 8 * size)]
    strides: list[int] = []
    for index in (-3 - inner, 2, 1, 0)[: rank - 1]:
        axis = operand.values.axes[index]
        # An axis of one entry gets the stride that it would have if it were outermost.
        spans = (x * y for x, y in zip(sizes[1:], strides, strict=True))
        span = functools.reduce(greater, spans, sizes[0] * size)
        sizes.append(1 if axis == CONSTANT else operand.shape[index])
        strides.append(axis.stride // 8 if sizes[-1] > 1 else round_up(span, 16))
    row_bytes = box[0] * size
    swizzle_bytes = row_bytes if row_bytes in (32, 64, 128) else 0
    return TensorMap(role, size, sizes, strides, box + [1] * (rank - 2), swizzle_bytes)
