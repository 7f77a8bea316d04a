"""The safetensors container: a length, a JSON header, then every entry's bytes with no gaps.

The safetensors package reads and writes these files too. It is not used here because it cannot say
which tensor a cut file has lost, holds all entries in memory to write them, and aligns them only to
their dtype.
"""

import contextlib
import json
import math
import mmap
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from .._arguments import is_list_of_sizes

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
ALIGNMENT = 64

_TORCH_NAMES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F4": "float4_e2m1fn_x2"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
DTYPES = {code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class Place(NamedTuple):
    """Of an entry in its file."""

    dtype: torch.dtype
    shape: list[int]
    start: int


def write(path: Path, entries: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    header, names = header_for(entries, metadata)
    with replacing(path) as file:
        file.write(header)
        for name in names:
            file.write(bytes_of(entries[name]))


def header_for(
    entries: Mapping[str, torch.Tensor], metadata: Mapping[str, str]
) -> tuple[bytes, list[str]]:
    """The start of the file, and the order in which the entries follow. It reads no data."""
    # An entry whose size is a multiple of a power of two then starts on one.
    names = sorted(entries, key=lambda name: -math.gcd(entries[name].nbytes, ALIGNMENT))
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        tensor, start = entries[name], end
        end += tensor.nbytes
        code, shape = CODES[tensor.dtype], list(tensor.shape)
        if code == "F4":
            shape[-1] *= 2
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"save: the header would pass {MAX_HEADER_BYTES} bytes: use several files")
    return len(text).to_bytes(8, "little") + text, names


def bytes_of(tensor: torch.Tensor) -> memoryview:
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    target = path.resolve()
    if _is_special(target):
        raise ValueError(f"save: {str(path)!r} is a pipe or a device, not a file")
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _is_special(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def read(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The entries, mapped so that a write to one never reaches the file, and the metadata."""
    if _is_special(path):
        raise ValueError("it is a pipe or a device, not a file")
    with path.open("rb") as file:
        places, metadata = read_header(file)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return {name: _mapped(mapped, *place) for name, place in places.items()}, metadata


def read_header(file: IO[bytes]) -> tuple[dict[str, Place], dict[str, Any]]:
    """Where each entry lies, and the metadata."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if size < 8 or length > MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file")
    if 8 + length > size:
        raise ValueError(f"it is cut short: the header needs {8 + length} bytes of its {size}")
    header = parse_object(file.read(length), "its header")
    metadata = header.pop("__metadata__", None)
    described = {name: _described(name, entry) for name, entry in header.items()}
    entries, position = {}, 8 + length
    for name in sorted(described, key=lambda name: described[name][2]):
        dtype, shape, (start, end) = described[name]
        if 8 + length + start != position:
            raise ValueError(f"tensor {name!r} does not start where the one before it ends")
        position += end - start
        if position > size:
            raise ValueError(f"it is cut short: tensor {name!r} ends at byte {position} of {size}")
        entries[name] = Place(dtype, shape, 8 + length + start)
    if position != size:
        raise ValueError(f"it has {size - position} bytes after its last tensor")
    return {name: entries[name] for name in header}, metadata if isinstance(metadata, dict) else {}


def parse_object(text: Any, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not JSON ({error})") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{what} is not a JSON object")
    return parsed


def _described(name: str, entry: Any) -> tuple[torch.dtype, list[int], list[int]]:
    fields = entry if isinstance(entry, dict) else {}
    code, shape, span = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not isinstance(code, str) or code not in DTYPES:
        raise ValueError(f"tensor {name!r} has the unknown dtype {code!r:.40}")
    if not isinstance(shape, list) or not is_list_of_sizes(shape):
        raise ValueError(f"tensor {name!r} has the impossible shape {shape!r:.80}")
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise ValueError(f"tensor {name!r} has 4-bit elements, but rows of an odd length")
        shape = [*shape[:-1], shape[-1] // 2]
    needed = math.prod(shape) * DTYPES[code].itemsize
    is_span = isinstance(span, list) and [type(end) for end in span] == [int, int]
    if not isinstance(span, list) or not is_span or span[1] - span[0] != needed:
        raise ValueError(f"tensor {name!r} has the offsets {span!r:.80}, but needs {needed} bytes")
    return DTYPES[code], shape, span


def _mapped(mapped: mmap.mmap, dtype: torch.dtype, shape: list[int], start: int) -> torch.Tensor:
    count = math.prod(shape) * dtype.itemsize
    if count == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    data = torch.frombuffer(mapped, dtype=torch.uint8, count=count, offset=start)
    # Another writer may have put it anywhere, and scales are bytes that are read as float32.
    is_aligned = start % math.gcd(count, max(dtype.itemsize, 4)) == 0
    return (data if is_aligned else data.clone()).view(dtype).view(shape)
