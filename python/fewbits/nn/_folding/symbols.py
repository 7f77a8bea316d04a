"""Follows one module's forward with no input, along every path that it could take.

The forward runs on symbols, which are tensors with no shape and no values. Its calls of other
modules are noted and not followed, so the paths of one module do not multiply those of another.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn

from .._layers.products import Function
from .._layers.weight_tensor import Arguments, Keywords
from .flow import INPUT, OUTPUT, Flow, Port, Recorder
from .snapshot import Snapshot

_MOST_PATHS, _MOST_CHOICES = 128, 32
# torch takes such a tensor wherever it takes a size.
_SCALAR = torch.zeros((), dtype=torch.int64, device="cpu")


class _Unknown(Exception):
    """The code has asked a symbol what it cannot answer."""


class Symbol(torch.Tensor):
    """Stands for a tensor, or for anything that is computed from one, such as its shape."""

    _tracer: "Tracer"

    def __iter__(self) -> Iterator[torch.Tensor]:
        # Only an assignment such as `n, c, h, w = x.shape` says how many items there are.
        step = _instruction(frame := sys._getframe(1), frame.f_lasti)
        if step.opname != "UNPACK_SEQUENCE":
            self._tracer.give_up()
        return iter([self[index] for index in range(step.argval)])

    def __eq__(self, other: object) -> Any:
        # torch would answer False at once for a string or a tuple.
        return torch.eq(self, other if isinstance(other, torch.Tensor) else 0)

    def __ne__(self, other: object) -> Any:
        return self == other

    __hash__ = torch.Tensor.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_"):
            self._tracer.give_up()
        raise AttributeError(name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this before it says no, which may be wrong of what this stands for."""
        frame = sys._getframe(1)
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_asked = package == "abc" or "isinstance" in frame.f_code.co_names
        if is_asked and package not in ("torch", "fewbits"):
            self._tracer.give_up()
        return Symbol


class Tracer(Recorder):
    """Runs forwards on symbols. No function of torch's computes anything under it."""

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        # These are the answers along the present path, of which `_asked` have been given.
        self._answers: list[bool] = []
        self._asked = 0
        self._has_given_up = False

    def symbol(self) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            symbol = torch.Tensor._make_subclass(Symbol, _SCALAR)
        symbol._tracer = self
        return symbol

    def give_up(self) -> NoReturn:
        # The forward may catch the error.
        self._has_given_up = True
        raise _Unknown

    def compute(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__len__", "__int__", "__index__", "__float__", "__array__", "numpy"):
            self.give_up()
        if name in ("__repr__", "__format__"):
            return "?"
        return self._choose() if name == "__bool__" else self.symbol()

    def follow(self, module: nn.Module, forward: Callable[..., Any]) -> bool:
        """Records the module's paths, and says whether those are all that it has."""
        self._answers, self._has_given_up, has_returned = [], False, False
        for _ in range(_MOST_PATHS):
            self._asked = 0
            try:
                with Snapshot([module]):
                    self._run(module, forward)
                has_returned = True
            except Exception as error:
                self.forget()
                self._has_given_up |= not _is_refusal(error, forward)
            if self._has_given_up:
                return False
            while self._answers and self._answers[-1]:
                self._answers.pop()
            if not self._answers:
                return has_returned
            self._answers[-1] = True
        return False

    def _choose(self) -> bool:
        if self._asked == _MOST_CHOICES:
            self.give_up()
        if self._asked == len(self._answers):
            self._answers.append(False)
        self._asked += 1
        return self._answers[self._asked - 1]

    def _run(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        args, kwargs = self._arguments(module, forward)
        with self:
            result = forward(*args, **kwargs)
        self.flow.link(self.port_of(result), Port(module, OUTPUT))
        # A result such as a tuple is kept, so that what it holds counts as read by anything.
        del args, kwargs
        result = None if type(result) is Symbol else result
        self.finish()

    def _arguments(
        self, module: nn.Module, forward: Callable[..., Any]
    ) -> tuple[list[object], dict[str, object]]:
        """Returns the arguments for this path. Each but the first may also be absent or None."""
        first, *others = inspect.signature(forward).parameters.values()
        if any(each.kind is each.VAR_POSITIONAL for each in (first, *others)):
            self.give_up()
        code = inspect.unwrap(forward).__code__
        # Unlike `isinstance`, `type` gets its wrong answer without asking the symbol.
        if any((x.opname, x.argval) == ("LOAD_GLOBAL", "type") for x in dis.get_instructions(code)):
            self.give_up()
        kwargs: dict[str, object] = {}
        for each in others:
            is_required = each.default is each.empty
            if each.kind is each.VAR_KEYWORD:
                if {"get", "pop"} & {*code.co_names}:
                    self.give_up()
            elif isinstance(each.default, bool):
                kwargs[each.name] = self._choose()
            # The options of torch's own layers, such as `output_size`, change only sizes.
            elif is_required or not forward.__module__.startswith("torch.nn."):
                absent = None if is_required else each.default
                kwargs[each.name] = absent if self._choose() else self.symbol()
        return [self.named(self.symbol(), Port(module, INPUT))], kwargs


def _is_refusal(error: Exception, forward: Callable[..., Any]) -> bool:
    """Says whether a real input would end this path too, as when the forward checks a shape."""
    if isinstance(error, AttributeError | TypeError) and "NoneType" in str(error):
        return True
    place = error.__traceback__
    while place is not None and place.tb_next is not None:
        place = place.tb_next
    if place is None or place.tb_frame.f_globals.get("__name__") != forward.__module__:
        return False
    return _instruction(place.tb_frame, place.tb_lasti).opname == "RAISE_VARARGS"


def _instruction(frame: FrameType, offset: int) -> dis.Instruction:
    return [each for each in dis.get_instructions(frame.f_code) if each.offset <= offset][-1]
