"""The disk store. It only saves time: whatever state it is in, no call fails or waits on it.

An entry is one file, named after its key, holding a magic line with the layout's version, the key,
the payload's length and SHA-256, and the payload. There is no index and no lock: a file's
modification time says when it was last used.
"""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import atomic
from .sizes import parse_size

MOST_ENTRIES = 4096
DEFAULT_BYTE_LIMIT = 1 << 30

_MAGIC = b"fewbits store 2\n"
_HEADER_BYTES = len(_MAGIC) + 8 + 2 * hashlib.sha256().digest_size
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.entry|\.[0-9a-f]+\.\w+\.partial")
# No write takes this long, so an older draft has lost its writer.
_ABANDONED_SECONDS = 3600
_warned: set[str] = set()


class File(NamedTuple):
    """An entry, or the hidden folder in which a write keeps its draft."""

    last_used: float
    size: int
    path: Path

    @property
    def is_entry(self) -> bool:
        return self.path.suffix == ".entry"

    def remove(self) -> None:
        if self.is_entry:
            self.path.unlink(missing_ok=True)
        else:
            shutil.rmtree(self.path, ignore_errors=True)


def key_of(*fields: str) -> bytes:
    """Returns a key that differs for every list of fields."""
    digest = hashlib.sha256()
    for field in fields:
        encoded = field.encode()
        digest.update(len(encoded).to_bytes(8, "little") + encoded)
    return digest.digest()


def directory() -> Path | None:
    """Returns the store's folder, or None if kernels are kept only in memory."""
    # With no home and no account entry, "~" stays as it is.
    if chosen := os.path.expanduser(os.environ.get("FEWBITS_CACHE_DIR", "")):
        return None if chosen.lower() == "off" or chosen.startswith("~") else Path(chosen)
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "fewbits")
    return None


def byte_limit() -> int:
    text = os.environ.get("FEWBITS_CACHE_LIMIT", "")
    try:
        return parse_size(text) if text else DEFAULT_BYTE_LIMIT
    except ValueError:
        _warn_once(f"FEWBITS_CACHE_LIMIT is {text!r}, not a size such as 500M, so it is ignored")
        return DEFAULT_BYTE_LIMIT


def read(key: bytes) -> bytes | None:
    """Returns the payload of a key, or None if it is absent, damaged or not to be trusted."""
    folder = directory()
    try:
        if folder is None or not _is_usable(folder):
            return None
        # Opening a pipe of that name would otherwise wait for its writer.
        descriptor = os.open(folder / _file_name(key), os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        return _checked_payload(descriptor, key)
    except OSError:
        return None
    finally:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def write(key: bytes, payload: bytes) -> None:
    """Stores a payload if it can, and evicts the oldest entries that are past the limits."""
    folder = directory()
    if folder is None:
        return
    try:
        _make_folder(folder)
        if _is_usable(folder):
            atomic.publish(folder / _file_name(key), _header(key, payload) + payload, 0o644)
    except OSError as error:
        _warn_of_folder(f"cannot write to {folder} ({error.strerror})")
    # This runs after a failure too, since the room that it frees may let the next write succeed.
    with contextlib.suppress(OSError):
        if _is_trusted(folder.stat()):
            _trim(folder)


def payloads_starting_with(prefix: bytes) -> Iterator[bytes]:
    """Yields those of all keys, the least recently used first. Other entries are not used by it."""
    folder, found = directory(), []
    with contextlib.suppress(OSError):
        found = [] if folder is None else [each.path for each in files(folder) if each.is_entry]
    for path in found:
        with contextlib.suppress(OSError):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                start = os.pread(file.fileno(), len(prefix), _HEADER_BYTES)
            if start == prefix and (payload := read(bytes.fromhex(path.stem))):
                yield payload


def files(folder: Path) -> list[File]:
    """Returns the store's own files, the least recently used first. It follows no link."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as listing:
        for each in listing:
            with contextlib.suppress(OSError):
                is_draft = each.name.endswith(".partial")
                if (
                    _OWN_NAME.fullmatch(each.name)
                    and each.is_dir(follow_symlinks=False) == is_draft
                ):
                    status = each.stat(follow_symlinks=False)
                    found.append(File(status.st_mtime, status.st_size, folder / each.name))
    return sorted(found)


def clear(folder: Path) -> list[File]:
    """Removes the store's own files, and returns them. A write in progress is left alone."""
    removed = [file for file in files(folder) if file.is_entry or _is_abandoned(file)]
    for file in removed:
        file.remove()
    return removed


def fault(folder: Path) -> str | None:
    """Returns why new entries would not be kept in `folder`, or None. It writes nothing."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            return f"{nearest} is not a folder"
        if nearest == folder and not _is_trusted(folder.stat()):
            return _distrust(folder)
    except OSError as error:
        return f"{folder} cannot be read ({error.strerror})"
    return None if os.access(nearest, os.W_OK | os.X_OK) else f"{nearest} is read-only"


def _file_name(key: bytes) -> str:
    return f"{key.hex()}.entry"


def _header(key: bytes, payload: bytes) -> bytes:
    return _MAGIC + key + len(payload).to_bytes(8, "little") + hashlib.sha256(payload).digest()


def _checked_payload(descriptor: int, key: bytes) -> bytes | None:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or not _is_trusted(status):
        return None
    header, length = os.read(descriptor, _HEADER_BYTES), max(status.st_size - _HEADER_BYTES, 0)
    if not header.startswith(_MAGIC + key + length.to_bytes(8, "little")):
        return None
    payload = os.read(descriptor, length)
    if header != _header(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(descriptor)
    return payload


def _make_folder(folder: Path) -> None:
    """Makes a private folder. Its new parents are private too, which `mkdir` would not do."""
    if not folder.parent.exists():
        _make_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def _trim(folder: Path) -> None:
    room, places = byte_limit(), MOST_ENTRIES
    for file in reversed(files(folder)):
        if file.is_entry:
            room, places = room - file.size, places - 1
        if min(room, places) < 0 if file.is_entry else _is_abandoned(file):
            with contextlib.suppress(OSError):
                file.remove()


def _is_abandoned(draft: File) -> bool:
    return time.time() - draft.last_used > _ABANDONED_SECONDS


def _is_trusted(status: os.stat_result) -> bool:
    """Returns whether only we or root could have written a file or a folder.

    Entries are code that will run, and a checksum does not say who wrote them.
    """
    is_own = status.st_uid in (0, os.geteuid())
    is_private = is_own and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return is_private or os.environ.get("FEWBITS_CACHE_SHARED") == "1"


def _is_usable(folder: Path) -> bool:
    is_trusted = _is_trusted(folder.stat())
    if not is_trusted:
        _warn_of_folder(_distrust(folder))
    return is_trusted


def _distrust(folder: Path) -> str:
    return f"others can write {folder}, so it is not used (FEWBITS_CACHE_SHARED=1 allows it)"


def _warn_of_folder(problem: str) -> None:
    _warn_once(f"{problem}; kernels stay in memory. FEWBITS_CACHE_DIR picks the folder")


def _warn_once(problem: str) -> None:
    if problem in _warned:
        return
    _warned.add(problem)
    try:
        warnings.warn(f"fewbits: {problem}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        # Even `-W error` must not let the store fail a call.
        print(warning, file=sys.stderr)
