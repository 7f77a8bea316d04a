"""Puts modules back as they were. It copies no tensor."""

import collections
import copy
from collections.abc import Iterable
from types import TracebackType

from torch import nn

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set)


class Snapshot:
    """Holds the classes and attributes of some modules, and what their containers hold.

    As a context, it restores them at the end, or with `keeps_success` only after an error.
    """

    def __init__(self, modules: Iterable[nn.Module], keeps_success: bool = False) -> None:
        self._keeps_success = keeps_success
        self._classes = {module: type(module) for module in modules}
        self._containers = [
            (container, copy.copy(container))
            for module in self._classes
            for container in (vars(module), *vars(module).values())
            if type(container) in _CONTAINERS
        ]

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None and self._keeps_success:
            return
        # The handles of hooks refer to these very containers, so they are filled again.
        for container, saved in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(saved)
        for module, own in self._classes.items():
            if type(module) is not own:
                module.__class__ = own
