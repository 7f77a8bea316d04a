"""The disk store. It only saves time: whatever state it is in, no call fails or waits on it.

An entry is one file, named after its key, holding a magic line with the layout's version, the key,
the payload's SHA-256 and the payload. There is no index and no lock.
"""

import contextlib
import hashlib
import os
import secrets
import stat
import warnings
from pathlib import Path

_MAGIC = b"fewbits store 1\n"
_HEADER_BYTES = len(_MAGIC) + 2 * hashlib.sha256().digest_size
_warned: set[str] = set()


def key_of(*fields: str) -> bytes:
    digest = hashlib.sha256()
    for field in fields:
        encoded = field.encode()
        digest.update(len(encoded).to_bytes(8, "little") + encoded)
    return digest.digest()


def directory() -> Path | None:
    """Where entries live, or None for memory only."""
    if chosen := os.environ.get("FEWBITS_CACHE_DIR"):
        return None if chosen.lower() == "off" else Path(os.path.expanduser(chosen))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "fewbits")
    return None


def read(key: bytes) -> bytes | None:
    try:
        folder = directory()
        if folder is None or not _trusted(folder):
            return None
        entry = (folder / _file_name(key)).read_bytes()
    except OSError:
        return None
    payload = entry[_HEADER_BYTES:]
    return payload if entry[:_HEADER_BYTES] == _header(key, payload) else None


def write(key: bytes, payload: bytes) -> None:
    folder = directory()
    if folder is None:
        return
    # Process ids repeat across the hosts that share a folder, so the name is random.
    temporary = folder / f"{secrets.token_hex(16)}.partial"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _trusted(folder):
            temporary.write_bytes(_header(key, payload) + payload)
            temporary.replace(folder / _file_name(key))
    except OSError as error:
        _warn_once(f"cannot write to {folder} ({error.strerror})")
        with contextlib.suppress(OSError):
            temporary.unlink()


def _file_name(key: bytes) -> str:
    return f"{key.hex()}.entry"


def _header(key: bytes, payload: bytes) -> bytes:
    return _MAGIC + key + hashlib.sha256(payload).digest()


def _trusted(folder: Path) -> bool:
    """Entries are code that will run, and a checksum does not say who wrote them."""
    if os.environ.get("FEWBITS_CACHE_SHARED") == "1":
        return True
    status = folder.stat()
    if status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return True
    _warn_once(f"will not use {folder}, which others can write (FEWBITS_CACHE_SHARED=1 allows it)")
    return False


def _warn_once(problem: str) -> None:
    if problem not in _warned:
        _warned.add(problem)
        message = f"fewbits {problem}; kernels stay in memory. FEWBITS_CACHE_DIR picks the folder."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
