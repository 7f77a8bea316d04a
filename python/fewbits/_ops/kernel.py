"""What a plan or `explain` says of the kernels that a call runs."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._native import CompileCache
from .._native.gemm import GemmCoord, Swizzle
from .._quant import round_up
from .._runtime import Binary, binary_of, disassembled, ptx_of, target_of

# An SM holds this many blocks, warps, and KB of shared memory. Other chips have the last entry's.
_SM_LIMITS = {
    80: (32, 64, 164),
    86: (16, 48, 100),
    87: (16, 48, 164),
    90: (32, 64, 228),
    100: (32, 64, 228),
    103: (32, 64, 228),
    110: (24, 48, 228),
    89: (24, 48, 100),
}

NO_KERNEL = "none"


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel that a plan could run. Only a GPU's has the attributes after `launches`.

    Two are equal if they run the same code in the same way.

    Attributes:
        name: its family, such as "wgmma".
        notes: why no faster kernel takes the problem, and what else there is to know.
        launches: every kernel and copy that the call runs, in order, each with its purpose.
        arch: the compute capability that it is written for.
        tile, stages, cluster, swizzle, split_k, stream_k: the main ones of its choices.
        shared_bytes: the shared memory of a thread block.
        grid: the thread blocks of its launch, along x, y and z.
        threads: the threads of a block.
        seconds: the time that `tune` measured for a call, if it timed this kernel.
        choices: the keywords that give a plan this very kernel.
        source: its CUDA source.

    >>> kernel = fb.gemm.Gemm("int8:row", "int8:row").kernel((4096, 4096, 4096))
    >>> kernel.name, kernel.split_k, kernel.threads
    ('wgmma', 1, 384)
    """

    __module__ = "fewbits.gemm"

    name: str
    notes: tuple[str, ...] = dataclasses.field(compare=False)
    launches: tuple[str, ...] = ()
    arch: int | None = None
    tile: GemmCoord | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    swizzle: Swizzle | None = None
    split_k: int | None = None
    stream_k: bool | None = None
    shared_bytes: int | None = None
    grid: tuple[int, int, int] | None = None
    threads: int | None = None
    seconds: float | None = dataclasses.field(default=None, compare=False)
    choices: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    source: str | None = dataclasses.field(default=None, repr=False)
    # This says where a kernel that has no tile runs.
    place: str = dataclasses.field(default="on the CPU", repr=False)
    cache: CompileCache | None = dataclasses.field(default=None, repr=False, compare=False)
    # This takes a folder and a name, and writes the kernel's files.
    exporter: Callable[[Path, str | None], None] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __getstate__(self) -> dict[str, Any]:
        # These two belong to this process.
        return vars(self) | {"cache": None, "exporter": None}

    @property
    def _binary(self) -> Binary | None:
        if self.source is None or self.arch is None:
            return None
        return binary_of(self.source, target_of(self.arch), self.cache)

    @property
    def registers(self) -> int | None:
        """The registers of a thread at launch. This compiles it, which needs NVRTC but no GPU."""
        return binary.registers if (binary := self._binary) else None

    @property
    def spills(self) -> int | None:
        """The bytes of a thread's registers that are spilled to memory. This compiles it."""
        return binary.spilled_bytes if (binary := self._binary) and binary.registers else None

    @property
    def occupancy(self) -> int | None:
        """How many of its thread blocks fit on an SM at once. This compiles it."""
        if not ((binary := self._binary) and self.arch and self.threads):
            return None
        blocks, most_warps, kilobytes = _SM_LIMITS.get(self.arch, _SM_LIMITS[89])
        warps = -(-self.threads // 32)
        # Each quarter of an SM has 16,384 registers, and a warp takes them in units of 256.
        warps_with_registers = 4 * (2**14 // round_up(32 * binary.registers, 256))
        # The driver takes 1 KB of shared memory for each block.
        shared = round_up((self.shared_bytes or 0) + binary.static_shared_bytes + 1024, 128)
        by_warps = min(most_warps, warps_with_registers) // warps
        return min(blocks, by_warps, 1024 * kilobytes // shared)

    @property
    def ptx(self) -> str | None:
        """Its PTX. This compiles it."""
        if self.source is None or self.arch is None:
            return None
        return ptx_of(self.source, target_of(self.arch))

    @property
    def sass(self) -> str | None:
        """Its machine code as text. This compiles it, and needs NVIDIA's nvdisasm."""
        return disassembled(binary.image) if (binary := self._binary) and binary.registers else None

    def export(self, folder: str | os.PathLike[str], name: str | None = None) -> Path:
        """Writes the kernel as a library that CMake and nvcc build, and that needs no Python.

        The header `<name>.h` declares a C function that takes sizes and pointers. It describes
        each buffer, and says which sizes the kernel takes.

        Args:
            folder: where to write. It must be new or empty.
            name: the name of that function. By default it is made from the folder's.

        Returns:
            The folder.

        >>> import pathlib, tempfile
        >>> kernel = fb.gemm.Gemm("int8:row", "int8:row").kernel((4096, 4096, 4096))
        >>> with tempfile.TemporaryDirectory() as parent:
        ...     (kernel.export(pathlib.Path(parent, "my_gemm")) / "my_gemm.h").exists()
        True
        """
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"export: folder is a {type(folder).__name__}; it must be a path")
        if self.source is None:
            raise ValueError(
                f"export: this kernel runs {self.place}, and only a GPU's can be exported: give "
                "plan.kernel a size that is not empty, or tensors on the meta device"
            )
        if self.exporter is None:
            raise ValueError("export: a copy of a kernel cannot be exported: ask the plan again")
        self.exporter(path := Path(folder).expanduser(), name)
        return path

    def __str__(self) -> str:
        if self.name == NO_KERNEL:
            head = "no kernel runs"
        elif self.tile is None:
            head = f"{self.name} kernel {self.place}"
        else:
            head = (
                f"{self.name} kernel for sm_{self.arch}: tile {'x'.join(map(str, self.tile))}, "
                f"stages {self.stages}, cluster {self.cluster}, split_k {self.split_k}, "
                f"{type(self.swizzle).__name__}, {self.shared_bytes} bytes of shared memory"
            )
        steps = [f"{number}. {step}" for number, step in enumerate(self.launches, 1)]
        notes = [f"- {note}" for note in self.notes]
        notes += [f"- a call took {self.seconds * 1e6:.1f} us"] if self.seconds else []
        return "\n".join([head, *notes, *["Each call runs:"] * bool(steps), *steps])
