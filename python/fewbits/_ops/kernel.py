"""What a plan or `explain` says of the kernels that a call runs."""

import dataclasses

from .._native.gemm import GemmCoord, Swizzle
from .._runtime import compile_kernel, target_of


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The kernel that a plan chose. Only a GPU's has the attributes after `launches`.

    Attributes:
        name: its family, such as "wgmma".
        notes: why no faster kernel takes the problem, and what else there is to know.
        launches: every kernel and copy that the call runs, in order, each with its purpose.
        arch: the compute capability that it is written for.
        tile, stages, cluster, swizzle, split_k, stream_k: the keywords that make a plan choose it
            again.
        shared_bytes: the shared memory of a thread block.
        source: its CUDA source.

    >>> kernel = fb.gemm.Gemm("int8:row", "int8:row").kernel((4096, 4096, 4096))
    >>> kernel.name, kernel.split_k
    ('wgmma', 1)
    """

    __module__ = "fewbits.gemm"

    name: str
    notes: tuple[str, ...]
    launches: tuple[str, ...] = ()
    arch: int | None = None
    tile: GemmCoord | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    swizzle: Swizzle | None = None
    split_k: int | None = None
    stream_k: bool | None = None
    shared_bytes: int | None = None
    source: str | None = dataclasses.field(default=None, repr=False)
    # This says where a kernel that has no tile runs.
    place: str = dataclasses.field(default="on the CPU", repr=False)

    @property
    def registers(self) -> int | None:
        """The registers of a thread at launch. This compiles it, which needs NVRTC but no GPU."""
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
        steps = [f"{number}. {step}" for number, step in enumerate(self.launches, 1)]
        notes = [f"- {note}" for note in self.notes]
        return "\n".join([head, *notes, *["Each call runs:"] * bool(steps), *steps])
