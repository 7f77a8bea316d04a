"""Hashes of expected results, kept in a file so that a slow reference need run only once."""

import dataclasses
import json
import os
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ..._layout.refs import TensorView, on_host, zeroed_view
from ..._layout.scalars import Scalar
from ..._runtime.arguments import integer
from ...conv import Conv2dProblemSize, Operator
from .._arithmetic import as_number
from ._operands import Operand

_HEADER = "fewbits cached test results, version 1"


def _as_hash(value: object, name: str) -> int:
    return integer(value, name, 0, 2**32 - 1)


@dataclasses.dataclass(frozen=True)
class CRC32:
    """zlib's CRC-32. Call it with bytes, and the CRC to continue from."""

    def __call__(self, data: Any, crc: int = 0) -> int:
        return zlib.crc32(data, _as_hash(crc, "CRC32: crc"))


def TensorHash(view: TensorView, hash: Callable[[Any, int], int] = CRC32(), crc: int = 0) -> int:
    """The hash of the view's bytes as they would lie with packed strides and zeros for padding."""
    source = on_host(view, "TensorHash: view")
    packed = zeroed_view(view.dtype, view.ref().layout().kind, view.extent(), "cpu")
    _native.conv.convert_layout(on_host(packed, "TensorHash: view"), source)
    data = packed.ref()._memory.tensor.view(torch.uint8).numpy()
    return hash(data, _as_hash(crc, "TensorHash: crc"))


@dataclasses.dataclass(frozen=True)
class CachedTestKey:
    """What was computed, in three strings, and the hashes of its operands."""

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
    """The hash of the expected output."""

    D: int = 0


def CreateCachedConv2dTestKey(
    operator: Operator,
    problem: Conv2dProblemSize,
    alpha: complex | Scalar,
    beta: complex | Scalar,
    A: TensorView,
    B: TensorView,
    C: TensorView,
) -> CachedTestKey:
    """A key that depends on every field of the problem, and each operand's type and layout."""
    name = "CreateCachedConv2dTestKey"
    operands = [
        Operand(name, operator, problem, letter, given)
        for letter, given in zip("ABC", (A, B, C), strict=True)
    ]
    scalars = as_number(alpha, f"{name}: alpha"), as_number(beta, f"{name}: beta")
    return CachedTestKey(
        "conv2d",
        f"{operator.name} {problem} alpha={scalars[0]} beta={scalars[1]}",
        " ".join(f"{each.dtype.name}:{each.kind.name}" for each in operands),
        *(TensorHash(each.view) for each in operands),
    )


class CachedTestResultListing:
    """Results by key, read from a text file. A missing file is an empty one."""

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
        """Whether the key is there, and its result."""
        return key in self._hashes, CachedTestResult(self._hashes.get(key, 0))

    def append(self, key: CachedTestKey, result: CachedTestResult) -> None:
        """Add an entry. A key keeps its first result."""
        if not isinstance(key, CachedTestKey) or not isinstance(result, CachedTestResult):
            raise TypeError(
                f"append: got {key!r} and {result!r}, not a CachedTestKey and a CachedTestResult"
            )
        self._hashes.setdefault(key, _as_hash(result.D, "append: result.D"))

    def write(self, path: str | os.PathLike[str]) -> bool:
        """Replace the file whole, and say whether that could be done."""
        entries = (json.dumps([*dataclasses.astuple(key), d]) for key, d in self._hashes.items())
        try:
            with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
                draft = Path(folder, "listing")
                draft.write_text("\n".join([_HEADER, *entries, ""]), encoding="ascii")
                draft.replace(path)
        except OSError:
            return False
        return True


for _public in (CRC32, CachedTestKey, CachedTestResult, CachedTestResultListing):
    _public.__module__ = "fewbits.test.conv.host"
