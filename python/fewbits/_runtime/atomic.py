"""Writes a file or a folder whole or not at all.

It is built inside a hidden folder that only its owner can enter, and is renamed once all of it is
on the disk. So nobody sees a part of it, or sees it before it has its final permissions.
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

_SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path at which to write a file, which then takes the place of `path`."""
    target = Path(os.path.realpath(path))
    if is_special(target):
        raise ValueError(f"{str(path)!r} is a pipe or a device, not a file")
    # A rename would not ask for this permission, as writing in place does.
    if target.is_file() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    with _draft(target.parent, path) as draft:
        yield draft
        if target.is_file():
            _copy_permissions(target, draft)
        _sync(draft)
        draft.replace(target)


def publish(path: Path, content: bytes, mode: int) -> None:
    """Puts a new file under the name `path`, for a cache that checks its own entries.

    Unlike `replacing`, it follows no link, inherits no permissions and does not wait for the disk.
    """
    with _draft(path.parent, path) as draft:
        draft.touch(mode)
        draft.write_bytes(content)
        draft.replace(path)


@contextlib.contextmanager
def new_folder(path: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yields a folder to fill, which then becomes `path`. That must be new or empty."""
    check_new_folder(path)
    target = path.resolve()
    # A folder that exists may be a mount or someone's working folder, so it is filled in place.
    is_there = target.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    with _draft(target if is_there else target.parent, path) as draft:
        draft.mkdir(mode)
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _sync(file)
        if is_there:
            _move_all(draft, target)
        else:
            draft.rename(target)


def check_new_folder(path: Path) -> None:
    """Raises a FileExistsError unless `path` is absent or is an empty folder."""
    if not os.path.lexists(path):
        return
    if not path.is_dir():
        raise FileExistsError(f"{str(path)!r} exists, and is no folder: name a new or empty folder")
    # A hidden name comes last, so that it is given only where a listing would show nothing.
    found = min(path.iterdir(), key=lambda each: (each.name[0] == ".", each), default=None)
    if found is not None and found.name[0] == "." and found.name.endswith(_SUFFIX):
        raise FileExistsError(
            f"{str(path)!r} holds the hidden {found.name!r}, from a write that was killed or is "
            "still running: remove that, or name another folder"
        )
    if found is not None:
        raise FileExistsError(
            f"{str(path)!r} exists, and holds {found.name!r}: name a new or empty folder"
        )


def leftovers(path: Path) -> list[Path]:
    """Returns the hidden folders that killed writes of `path` have left beside it."""
    pattern = re.compile(rf"{re.escape(_prefix(path))}\w+{re.escape(_SUFFIX)}")
    beside = path.resolve().parent.glob(f".*{_SUFFIX}")
    return sorted(each for each in beside if pattern.fullmatch(each.name))


def is_special(path: Path) -> bool:
    """Returns whether `path` is a pipe, a socket or a device."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _prefix(path: Path) -> str:
    return f".{path.name[:50]}."


@contextlib.contextmanager
def _draft(place: Path, path: Path) -> Iterator[Path]:
    """Yields a free path in a hidden folder in `place`. Errors there are reported for `path`."""
    try:
        hidden = tempfile.mkdtemp(_SUFFIX, _prefix(path), place)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    try:
        yield Path(hidden, "draft")
    except OSError as error:
        names = [str(name) for name in (error.filename, error.filename2) if name]
        if error.errno is None or (names and not any(name.startswith(hidden) for name in names)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    if status.st_gid != new.stat().st_gid:
        try:
            os.chown(new, -1, status.st_gid)
        except OSError:
            # The group's permissions would pass to a group that did not have them.
            mode &= ~stat.S_IRWXG
    new.chmod(mode)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _move_all(source: Path, target: Path) -> None:
    """Moves everything in `source` into `target`, and moves it all back if any step fails."""
    with contextlib.ExitStack() as undo:
        for old in list(source.iterdir()):
            new = target / old.name
            if os.path.lexists(new):
                raise FileExistsError(errno.EEXIST, "It was made during the write", str(new))
            old.rename(new)
            undo.callback(new.rename, old)
        undo.pop_all()
