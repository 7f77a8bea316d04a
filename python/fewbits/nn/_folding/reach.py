"""Bounds which modules a forward can reach, from the names in its code.

This serves a forward that cannot be followed. To get at a module below its own, code must name
each attribute on the way, or take the module out of a container.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

LISTS = (nn.ModuleList, nn.ModuleDict)
# With any of these, code gets at modules that it does not name.
_REFLECTION = {
    *("getattr", "attrgetter", "vars", "__dict__", "_modules", "get_submodule", "apply"),
    *("children", "named_children", "modules", "named_modules", "parameters", "named_parameters"),
}


def within_reach(module: nn.Module) -> set[nn.Module]:
    """Returns the modules that this one's code may call, or whose tensors it may read."""
    names = _Names()
    has_forward = type(module).forward is not nn.Module.forward
    # A module with no forward is used through its other methods.
    names.held |= {"forward"} if has_forward else set(dir(type(module))) - set(dir(nn.Module))
    opened, reached, before = {module}, set[nn.Module](), None
    while before != (before := (len(opened), len(names.called), len(names.held))):
        for parent in list(opened):
            # Opening a child does not run its forward, which is followed in its own right.
            names.read_methods(parent, with_forward=parent is module)
            has_all = isinstance(parent, (nn.Sequential, *LISTS)) or bool(_REFLECTION & names.all)
            for name, child in parent._modules.items():
                if child is not None and (has_all or name in names.all or parent is module):
                    reached.add(child)
                    if has_all or name in names.held or type(child) in LISTS:
                        opened.add(child)
    return reached


class _Names:
    """The names in some functions. An attribute that is only `called` shows nothing inside it."""

    def __init__(self) -> None:
        self.called: set[str] = set()
        self.held: set[str] = set()
        self._read: set[CodeType] = set()

    @property
    def all(self) -> set[str]:
        return self.called | self.held

    def read_methods(self, module: nn.Module, with_forward: bool) -> None:
        names = self.all if with_forward else self.all - {"forward"}
        for members in (vars(module), *map(vars, type(module).__mro__)):
            for name in names & members.keys():
                self._read_function(members[name])

    def _read_function(self, member: object) -> None:
        for attribute in ("fget", "func", "__func__"):
            member = getattr(member, attribute, member) if _is_wrapper(member) else member
        function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
        if not isinstance(function, FunctionType) or function.__code__ in self._read:
            return
        # These libraries' helpers know nothing of what is inside the modules that they are given.
        origin = function.__module__ or ""
        is_helper = origin.partition(".")[0] in ("torch", "transformers")
        if is_helper and not origin.startswith("transformers.models."):
            return
        self._read.add(function.__code__)
        for step in _instructions(function.__code__):
            if isinstance(step.argval, str) and "_FAST" not in step.opname:
                (self.called if _loads_to_call(step) else self.held).add(step.argval)
            if step.opname == "LOAD_GLOBAL":
                self._read_function(function.__globals__.get(step.argval))
        # A decorator that does not say what it wraps holds that function in a cell.
        for value in inspect.getclosurevars(function).nonlocals.values():
            self._read_function(value)


def _is_wrapper(member: object) -> bool:
    """Says whether it may be a property, a method or a partial call, which holds a function."""
    return isinstance(member, property) or (
        (callable(member) or isinstance(member, classmethod)) and not isinstance(member, nn.Module)
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)


def _loads_to_call(step: dis.Instruction) -> bool:
    if sys.version_info < (3, 12):
        return step.opname == "LOAD_METHOD"
    return step.opname == "LOAD_ATTR" and bool((step.arg or 0) & 1)
