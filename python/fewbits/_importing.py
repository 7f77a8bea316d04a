"""Keeps `import fewbits` quick."""

import contextlib
import gc
from collections.abc import Iterator

# Before the pause, so that the first pass after it has only this package's objects to look at.
import torch  # noqa: F401


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Importing makes no garbage, but enough objects to set off a pass over all of torch's, which
    takes as long as the import itself."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
