"""Bounds which modules a forward can reach, from the names in its code.

To get at a module below its own, code must name each attribute on the way, or take the module out
of a container.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType

from torch import nn

LISTS = (nn.ModuleList, nn.ModuleDict)
# With any of these, code gets at modules that it does not name.
_REFLECTION = {
    *("getattr", "attrgetter", "vars", "__dict__", "_modules", "get_submodule", "apply"),
    *("children", "named_children", "modules", "named_modules", "parameters", "named_parameters"),
}
# Reading these of a weight says nothing of its values.
_LAYOUT = {"dtype", "device", "shape", "size", "dim", "ndim", "is_cuda", "requires_grad"}


def within_reach(module: nn.Module) -> set[nn.Module]:
    """Returns the modules that this one's code may call, or whose tensors it may read."""
    return _explored(module)[0]


def read_by_parents(model: nn.Module) -> set[nn.Module]:
    """Returns the modules whose `weight` the code of a module above them may compute with."""
    found = set[nn.Module]()
    for parent in (each for each in model.modules() if each._modules):
        _, opened, names = _explored(parent)
        holders = names.weight_holders
        for owner in opened:
            for name, child in owner._modules.items():
                if child in opened and (name in holders or None in holders):
                    found.add(child)
    return found


def _explored(module: nn.Module) -> tuple[set[nn.Module], set[nn.Module], "_Names"]:
    """Returns the modules in reach, those that the code may look inside, and its names."""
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
    return reached, opened, names


class _Names:
    """The names in some functions. An attribute that is only `called` shows nothing inside it."""

    def __init__(self) -> None:
        self.called: set[str] = set()
        self.held: set[str] = set()
        # These are the attributes whose `weight` is read. None stands for any other expression.
        self.weight_holders: set[str | None] = set()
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
        steps = _instructions(function.__code__)
        self.weight_holders.update(_weight_holders(steps))
        for step in steps:
            if isinstance(step.argval, str) and "_FAST" not in step.opname:
                (self.called if _loads_to_call(step) else self.held).add(step.argval)
            if step.opname == "LOAD_GLOBAL":
                named = function.__globals__.get(step.argval)
                # transformers turns a function that a kernel may replace into a module.
                self._read_function(type(named).forward if isinstance(named, nn.Module) else named)
        # A decorator that does not say what it wraps holds that function in a cell.
        for cell in function.__closure__ or ():
            if cell != CellType():
                self._read_function(cell.cell_contents)


def _is_wrapper(member: object) -> bool:
    """Says whether it may be a property, a method or a partial call, which holds a function."""
    return isinstance(member, property) or (
        (callable(member) or isinstance(member, classmethod)) and not isinstance(member, nn.Module)
    )


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    inner = [step.argval for step in steps if isinstance(step.argval, CodeType)]
    return steps + [step for each in inner for step in _instructions(each)]


def _weight_holders(steps: list[dis.Instruction]) -> Iterator[str | None]:
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if (step.opname, step.argval) != ("LOAD_ATTR", "weight"):
            continue
        if after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in _LAYOUT:
            continue
        # Python 3.13 may load two variables in one step.
        loaded = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
        if before.opname == "LOAD_ATTR":
            yield loaded
        elif loaded != "self":
            yield None


def _loads_to_call(step: dis.Instruction) -> bool:
    if sys.version_info < (3, 12):
        return step.opname == "LOAD_METHOD"
    return step.opname == "LOAD_ATTR" and bool((step.arg or 0) & 1)
