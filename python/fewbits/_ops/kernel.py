"""What a plan or explain() says of the kernel that a call runs."""

import dataclasses
from typing import Any

from .. import _native
from .._layout import swizzles
from .._runtime.compiler import compile_kernel, target_of
from ..gemm._gpu import tuning
from ..gemm._gpu.choice import Choice


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A chosen kernel. Only a GPU's has more than a `name` and `notes`."""

    name: str
    notes: tuple[str, ...]
    arch: int | None = None
    tile: _native.gemm.GemmCoord | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    swizzle: Any = None
    split_k: int | None = None
    shared_bytes: int | None = None
    source: str | None = dataclasses.field(default=None, repr=False)
    place: str = dataclasses.field(default="on the CPU", repr=False)  # of one that has no tile

    @property
    def registers(self) -> int | None:
        """Of a thread, at launch. This compiles the kernel, which needs NVRTC but no GPU."""
        if self.source is None or self.arch is None:
            return None
        return compile_kernel(self.source, target_of(self.arch)).registers

    def __str__(self) -> str:
        head = f"{self.name} kernel {self.place}"
        if self.tile is not None:
            head = (
                f"{self.name} kernel for sm_{self.arch}: tile {'x'.join(map(str, self.tile))}, "
                f"stages {self.stages}, cluster {self.cluster}, split_k {self.split_k}, "
                f"{type(self.swizzle).__name__}, {self.shared_bytes} bytes of shared memory"
            )
        return "\n".join([head, *(f"- {note}" for note in self.notes)])


def gpu_kernel(choice: Choice) -> Kernel:
    family, tuned = choice.family, tuning.winner(choice)
    config = tuned or choice.configs[0]
    notes = [f"no faster kernel: {reason}" for reason in choice.passed_over]
    notes += family.notes(config)
    if config.parallel:
        notes.append("a second kernel adds the slices of K")
    if tuned:
        notes.append("tune() chose this configuration")
    return Kernel(
        family.name,
        tuple(notes),
        family.chip.capability,
        _native.gemm.GemmCoord(config.tile),
        config.stages,
        config.cluster,
        getattr(swizzles, config.swizzle)(),
        config.split_k,
        family.shared_bytes(config),
        family.launch(config).source,
    )
