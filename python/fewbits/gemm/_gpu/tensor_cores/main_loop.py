"""What the two main loops have in common: their operands and their epilogue."""

from ...._native.gemm_call import Role
from ..constants import Constants
from ..family import (
    Chip,
    Config,
    Constraints,
    Family,
    Staging,
    Tile,
    schedule_constants,
)
from ..shared_memory import TileMemory, stage
from .epilogue import Epilogue
from .operands import Operands


class MainLoop(Family):
    is_unscaled = True

    def __init__(
        self, name: str, operands: Operands, chip: Chip, constraints: Constraints, has_tma: bool
    ) -> None:
        super().__init__(name, operands.problem, chip, constraints)
        self.operands, self.epilogue = operands, Epilogue(operands, chip, has_tma)
        self.partial_type = operands.total_type
        self._tile_memories: dict[Tile, TileMemory] = {}

    def restaged(self) -> list[Role]:
        return [each.role for each in self.operands.inputs if each.is_copied and not each.staging]

    def stagings(self) -> list[Staging]:
        return [each.staging for each in self.operands.inputs if each.staging]

    def fewest_slices(self, tile: Tile) -> int:
        return self.operands.fewest_slices(tile)

    def tile_memory(self, tile: Tile) -> TileMemory:
        """Returns the parts of shared memory that the operands and the epilogue ask for."""
        if tile not in self._tile_memories:
            self._tile_memories[tile] = TileMemory(
                stage=stage(*self.operands.stage_bytes(tile)),
                stage_scales=self.operands.stage_scales(tile),
                epilogue_operands=self.epilogue.operands_layout(tile),
                tables=self.operands.tables,
            )
        return self._tile_memories[tile]

    def common_constants(self, config: Config) -> list[Constants]:
        return [
            schedule_constants(config, self.problem.grouped),
            self.operands.constants(),
            self.epilogue.operand_constants,
        ]
