"""Hashes of expected results, kept in a file so that a slow reference need run only once."""

import dataclasses
import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from ... import _native
from ..._layout import Scalar, TensorView, on_host, zeroed_view
from ..._runtime import atomic, integer
from ...conv import Conv2dProblemSize, Operator
from .._arithmetic import as_number
from .._staging import Staged, is_float8
from ._operands import Operand

_HEADER = "fewbits cached test results, version 1"


def _as_hash(value: object, name: str) -> int:
    return integer(value, name, 0, 2**32 - 1)


@dataclasses.dataclass(frozen=True)
class CRC32:
    """The CRC-32 of zlib, as the hash function of `TensorHash`.

    An instance is called with these arguments, and returns the new CRC.

    Args:
        data: the bytes to hash.
        crc: the CRC of the bytes before them.

    Example:
        >>> hex(fb.test.conv.host.CRC32()(b"123456789"))
        '0xcbf43926'
    """

    def __call__(self, data: bytes | bytearray | memoryview | np.ndarray, crc: int = 0) -> int:
        return zlib.crc32(
            data.data if isinstance(data, np.ndarray) else data, _as_hash(crc, "CRC32: crc")
        )


def TensorHash(
    view: torch.Tensor | TensorView, hash: Callable[[np.ndarray, int], int] = CRC32(), crc: int = 0
) -> int:
    """Returns the hash of a view's bytes, as they would lie with packed strides and zero padding.

    Args:
        view: a view of host memory, or a tensor on any device, which is hashed in row-major order.
            A quantized one is hashed as its float64 values.
        hash: a function of the bytes, as a uint8 array, and of the hash so far.
        crc: the hash to continue from.

    Example:
        >>> view = fb.TensorRefS8RowMajor(b"123456789", fb.RowMajor(3)).view((3, 3))
        >>> hex(fb.test.conv.host.TensorHash(view))
        '0xcbf43926'
    """
    if not isinstance(view, TensorView):
        is_bytes = isinstance(view, torch.Tensor) and is_float8(view.dtype)
        view = Staged(view.view(torch.uint8) if is_bytes else view, "TensorHash: view").view
    source = on_host(view, "TensorHash: view")
    packed = zeroed_view(view.dtype, view.ref().layout().kind, view.extent(), "cpu")
    _native.conv.convert_layout(on_host(packed, "TensorHash: view"), source)
    data = packed.ref()._memory.tensor.view(torch.uint8).numpy()
    return hash(data, _as_hash(crc, "TensorHash: crc"))


@dataclasses.dataclass(frozen=True)
class CachedTestKey:
    """Identifies one computation in a `CachedTestResultListing`.

    Args:
        op, problem, types: text that describes the operation, its sizes and its element types.
        A, B, C: the 32-bit hashes of the operands.

    Example:
        >>> fb.test.conv.host.CachedTestKey("conv2d", "3x3", "s8", A=1, B=2).C
        0
    """

    op: str = ""
    problem: str = ""
    types: str = ""
    A: int = 0
    B: int = 0
    C: int = 0

    def __post_init__(self) -> None:
        for name in ("op", "problem", "types"):
            if not isinstance(text := getattr(self, name), str):
                raise TypeError(f"CachedTestKey: {name} is {text!r}; it must be a string")
        for name in "ABC":
            object.__setattr__(self, name, _as_hash(getattr(self, name), f"CachedTestKey: {name}"))


@dataclasses.dataclass(unsafe_hash=True)
class CachedTestResult:
    """The expected result of one computation.

    Args:
        D: the 32-bit hash of the output.

    Example:
        >>> fb.test.conv.host.CachedTestResult(7)
        CachedTestResult(D=7)
    """

    D: int = 0


def CreateCachedConv2dTestKey(
    operator: Operator,
    problem: Conv2dProblemSize,
    alpha: complex | Scalar,
    beta: complex | Scalar,
    A: torch.Tensor | TensorView,
    B: torch.Tensor | TensorView,
    C: torch.Tensor | TensorView,
) -> CachedTestKey:
    """Returns a key that depends on every argument, and on each operand's type and layout.

    Args:
        operator, problem: the convolution to compute.
        alpha, beta: the factors of the convolution and of C.
        A, B, C: the operands, as views of host memory or as the tensors that `conv2d` takes.

    Example:
        >>> problem = fb.conv.Conv2dProblemSize((1, 1, 1, 1), (1, 1, 1, 1))
        >>> x = fb.TensorRefS8NHWC(bytes(1), fb.TensorNHWC((1, 1, 1))).view((1, 1, 1, 1))
        >>> create = fb.test.conv.host.CreateCachedConv2dTestKey
        >>> create(fb.conv.Operator.fprop, problem, 1, 0, x, x, x).types
        's8:TensorNHWC s8:TensorNHWC s8:TensorNHWC'
    """
    name = "CreateCachedConv2dTestKey"
    operands = [
        Operand(name, operator, problem, letter, given)
        for letter, given in zip("ABC", (A, B, C), strict=True)
    ]
    scalars = as_number(alpha, f"{name}: alpha"), as_number(beta, f"{name}: beta")
    return CachedTestKey(
        "conv2d",
        f"{operator.name} {problem} alpha={scalars[0]} beta={scalars[1]}",
        " ".join(f"{each.type_name}:{each.kind.name}" for each in operands),
        *(TensorHash(each.view) for each in operands),
    )


class CachedTestResultListing:
    """Expected results by key, which are read from a text file.

    Args:
        path: a file that `write` made. A missing file gives an empty listing.

    Example:
        >>> host = fb.test.conv.host
        >>> listing = host.CachedTestResultListing("no_results_yet.txt")
        >>> listing.append(host.CachedTestKey("conv2d"), host.CachedTestResult(7))
        >>> listing.find(host.CachedTestKey("conv2d"))
        (True, CachedTestResult(D=7))
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._hashes: dict[CachedTestKey, int] = {}
        try:
            header, *lines = Path(path).read_bytes().splitlines() or [_HEADER.encode()]
        except FileNotFoundError:
            return
        if header != _HEADER.encode():
            raise ValueError(f"CachedTestResultListing: {path} does not begin with {_HEADER!r}")
        for number, line in enumerate(lines, 2):
            try:
                op, problem, types, a, b, c, d = json.loads(line)
                self.append(CachedTestKey(op, problem, types, a, b, c), CachedTestResult(d))
            except (TypeError, ValueError, RecursionError) as error:
                raise ValueError(
                    f"CachedTestResultListing: line {number} of {path} is no entry: {error}"
                ) from None

    def find(self, key: CachedTestKey) -> tuple[bool, CachedTestResult]:
        """Returns whether `key` is in the listing, and its result."""
        return key in self._hashes, CachedTestResult(self._hashes.get(key, 0))

    def append(self, key: CachedTestKey, result: CachedTestResult) -> None:
        """Adds `result` under `key`. A key that is there already keeps its first result."""
        if not isinstance(key, CachedTestKey) or not isinstance(result, CachedTestResult):
            raise TypeError(
                f"append: got {key!r} and {result!r}, not a CachedTestKey and a CachedTestResult"
            )
        self._hashes.setdefault(key, _as_hash(result.D, "append: result.D"))

    def write(self, path: str | os.PathLike[str]) -> bool:
        """Replaces the file at `path`, whole or not at all, and returns whether that succeeded."""
        entries = (json.dumps([*dataclasses.astuple(key), d]) for key, d in self._hashes.items())
        try:
            with atomic.replacing(Path(path)) as draft:
                draft.write_text("\n".join([_HEADER, *entries, ""]), encoding="ascii")
        except OSError:
            return False
        return True


for _public in (CRC32, CachedTestKey, CachedTestResult, CachedTestResultListing):
    _public.__module__ = "fewbits.test.conv.host"
