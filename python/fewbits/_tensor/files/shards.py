"""Reads and writes one safetensors file, through the safetensors package."""

import json
import math
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..._runtime import is_list_of_sizes, is_special, parse_object

# The functions import it when they are called, which keeps `import fewbits` light.
if TYPE_CHECKING:
    import safetensors

_MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.

_TORCH_NAMES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F4": "float4_e2m1fn_x2"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
DTYPES = {code: getattr(torch, name) for code, name in _TORCH_NAMES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def write_shard(
    path: Path, entries: Mapping[str, torch.Tensor], metadata: Mapping[str, str], mode: int = 0o666
) -> None:
    """Writes a new file, whose permissions are `mode` without the umask."""
    import safetensors

    # These own the memory that the package reads, so they must outlive the call.
    dense = {
        name: tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        for name, tensor in entries.items()
    }
    # The package's own save_file refuses views that overlap.
    specs = {
        name: safetensors.TensorSpec(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=tensor.shape,
            data_ptr=tensor.data_ptr() or 1,  # An empty tensor has none, and Rust takes no null.
            data_len=tensor.nbytes,
        )
        for name, tensor in dense.items()
    }
    # The package makes every file private, whatever the umask says.
    path.touch(mode, exist_ok=False)
    mode = stat.S_IMODE(path.stat().st_mode)
    try:
        safetensors.serialize_file(specs, path, dict(metadata))
    except safetensors.SafetensorError as error:
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
        raise ValueError(f"safetensors cannot hold these tensors in one file: {error}") from error
    _sort_metadata(path, metadata)
    path.chmod(mode)


def _sort_metadata(path: Path, metadata: Mapping[str, str]) -> None:
    """Sorts the keys, which the package shuffles, so that equal tensors give equal files."""
    text = json.dumps({"__metadata__": dict(metadata)}, separators=(",", ":"), sort_keys=True)
    wanted = text.removesuffix("}").encode()
    with path.open("r+b") as file:
        if sorted(file.read(8 + len(wanted))[8:]) == sorted(wanted):
            file.seek(8)
            file.write(wanted)


class Shard:
    """The entries of one file. Each is read when asked for, if the file has not changed.

    Attributes:
        outlines: the entries on the meta device.
    """

    def __init__(self, path: Path) -> None:
        if is_special(path):
            raise ValueError("it is a pipe or a device, not a file")
        self.path = path.absolute()
        # Unlike the package's errors, those of Python's open have a number and the path.
        with path.open("rb") as file:
            self._identity = _identity(os.fstat(file.fileno()))
        self._files: dict[str, safetensors.safe_open] = {}
        with self._open("pread") as file:
            self.metadata: dict[str, str] = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            self.outlines = {
                name: _outline(name, each.get_dtype(), each.get_shape())
                for name, each in slices.items()
            }

    def read(self, name: str, mmap: bool = False) -> torch.Tensor:
        """Returns an entry. The file then stays open until `close`."""
        import safetensors

        outline = self.outlines[name]
        if not outline.numel():
            return torch.empty_like(outline, device="cpu")
        # The package's pread gets the shape of 4-bit floats wrong.
        backend = "mmap" if mmap or CODES[outline.dtype] == "F4" else "pread"
        file = self._files.get(backend) or self._files.setdefault(backend, self._open(backend))
        self._check_unchanged()
        try:
            tensor: torch.Tensor = file.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise ValueError(str(error)) from error
        # The package aligns an entry only to its dtype, but scales are bytes that hold float32.
        alignment = math.gcd(outline.nbytes, max(outline.itemsize, 4))
        if not mmap or tensor.data_ptr() % alignment:
            # Memory from torch is aligned as kernels like it, and can be resized or shared.
            # Torch 2.9 cannot copy 4-bit floats, so the bytes are copied.
            tensor = (
                tensor.reshape(-1).view(torch.uint8).clone().view(tensor.dtype).view(tensor.shape)
            )
        self._check_unchanged()
        return tensor

    def close(self) -> None:
        # Another thread may still be reading, so the last reference closes the file.
        self._files = {}

    def _open(self, backend: str) -> "safetensors.safe_open":
        import safetensors

        try:
            return safetensors.safe_open(self.path, "pt", backend=backend)
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            self._check_unchanged()
            _name_the_damage(self.path)
            raise ValueError(str(error)) from error

    def _check_unchanged(self) -> None:
        if _identity(self.path.stat()) != self._identity:
            raise ValueError(f"{self.path.name!r} has changed since it was opened: open it again")


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _outline(name: str, code: object, shape: object) -> torch.Tensor:
    if not isinstance(code, str) or code not in DTYPES:
        raise ValueError(f"tensor {name!r} has the unknown dtype {code!r:.40}")
    if not isinstance(shape, list) or not is_list_of_sizes(shape):
        raise ValueError(f"tensor {name!r} has the impossible shape {shape!r:.80}")
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise ValueError(f"tensor {name!r} has 4-bit elements, but rows of an odd length")
        shape = [*shape[:-1], shape[-1] // 2]
    return torch.empty(shape, dtype=DTYPES[code], device="meta")


def _name_the_damage(path: Path) -> None:
    """Raises for the usual faults of a file that the package refused, since it names no tensor."""
    with path.open("rb") as file:
        size, start = path.stat().st_size, 8 + int.from_bytes(file.read(8), "little")
        if size < 8 or start > _MAX_HEADER_BYTES:
            raise ValueError("it is not a safetensors file")
        if start > size:
            raise ValueError(f"it is cut short: the header needs {start} bytes of its {size}")
        header = parse_object(file.read(start - 8), "its header")
    for name, entry in header.items():
        match entry:
            case {"dtype": code, "shape": shape, "data_offsets": [int(first), int(end)] as span}:
                if end - first != (needed := _outline(name, code, shape).nbytes):
                    raise ValueError(
                        f"tensor {name!r} has the offsets {span!r:.80}, but needs {needed} bytes"
                    )
                if start + end > size:
                    raise ValueError(
                        f"it is cut short: tensor {name!r} ends at byte {start + end} of {size}"
                    )
