"""Fills the disk store with kernels that a process is likely to need, on its spare cores."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterable

import torch

from . import store
from .compiler import compile_kernel

_MOST_THREADS = 8

_lock = threading.Lock()
_seen: set[tuple[str, str]] = set()
_waiting: collections.deque[tuple[str, str]] = collections.deque()
_workers: set[threading.Thread] = set()
os.register_at_fork(after_in_child=_workers.clear)


def compile_in_background(sources: Iterable[str], target: str) -> None:
    """Returns at once. A call that needs one of these kernels meanwhile does not wait its turn."""
    folder = store.directory()
    if folder is None or store.fault(folder):
        return
    with _lock:
        new = [job for each in dict.fromkeys(sources) if (job := (each, target)) not in _seen]
        _seen.update(new)
        _waiting.extend(new)
        spare = min(torch.get_num_threads() - 1, _MOST_THREADS, len(_waiting))
        for _ in range(spare - len(_workers)):
            _workers.add(
                worker := threading.Thread(target=_work, name="fewbits-compile", daemon=False)
            )
            worker.start()


def _work() -> None:
    while True:
        with _lock:
            # The process ends only after its threads, so they stop once the main one has.
            if not (_waiting and threading.main_thread().is_alive()):
                _workers.discard(threading.current_thread())
                return
            job = _waiting.popleft()
        # A call that needs this kernel compiles it again, and raises the error itself.
        with contextlib.suppress(RuntimeError):
            compile_kernel(*job)
