"""Picks layers by name or class."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._formats import Scheme, SchemeLike, scheme as parse

Pattern = str | re.Pattern[str] | type
Patterns = Pattern | Iterable[Pattern]
# A dict's key type is invariant, so each usual kind of key is listed.
Schemes = (
    SchemeLike
    | Mapping[str, SchemeLike | None]
    | Mapping[type, SchemeLike | None]
    | Mapping[Pattern, SchemeLike | None]
)


class Label(NamedTuple):
    """What patterns see of a weight: its dotted name, and the classes of the layers around it."""

    name: str
    classes: tuple[type, ...] = ()


class Rules:
    """A list of patterns, each with a scheme or None. The first that matches a layer decides.

    Attributes:
        argument: the name by which errors refer to the list.
    """

    def __init__(self, pairs: Iterable[tuple[Pattern, SchemeLike | None]], argument: str) -> None:
        self.argument = argument
        self.patterns: list[Pattern] = []
        self.schemes: list[Scheme | None] = []
        for pattern, scheme in pairs:
            if not isinstance(pattern, str | re.Pattern | type):
                raise TypeError(
                    f"{argument} has {pattern!r:.60}, but a pattern is a name, a compiled regular "
                    "expression or a class"
                )
            self.patterns.append(pattern)
            try:
                self.schemes.append(None if scheme is None else parse(scheme))
            except (TypeError, ValueError) as error:
                raise type(error)(f"{argument}: {error}") from None

    @classmethod
    def of_schemes(cls, schemes: Schemes | None, argument: str) -> "Rules":
        """Returns the rules for one scheme, or for a dict from patterns to schemes."""
        if schemes is None:
            return cls((), argument)
        return cls(schemes.items() if isinstance(schemes, Mapping) else [("*", schemes)], argument)

    @classmethod
    def of_patterns(cls, patterns: Patterns | None, argument: str) -> "Rules":
        """Returns the rules for one pattern or several, none of which has a scheme."""
        if patterns is None:
            return cls((), argument)
        if isinstance(patterns, str | type) or not isinstance(patterns, Iterable):
            return cls([(patterns, None)], argument)
        return cls(((pattern, None) for pattern in patterns), argument)

    def match(self, labels: Sequence[Label]) -> dict[str, int]:
        """Returns the index of each name's first pattern. A pattern that matches none raises."""
        under: dict[str, list[str]] = {}
        for name, _ in labels:
            parts = name.split(".")
            for end in range(1, len(parts) + 1):
                under.setdefault(".".join(parts[:end]), []).append(name)
        first: dict[str, int] = {}
        for index, pattern in enumerate(self.patterns):
            # A name from the root means that layer alone: "0" is not also "block.0".
            names = under.get(pattern) if isinstance(pattern, str) else None
            names = names or _matching(pattern, labels)
            if not names and pattern != "*":
                raise ValueError(f"{self.argument} has {pattern!r}, which matches no layer")
            for name in names:
                first.setdefault(name, index)
        return first


def _matching(pattern: Pattern, labels: Sequence[Label]) -> list[str]:
    if isinstance(pattern, type):
        return [name for name, classes in labels if any(issubclass(c, pattern) for c in classes)]
    if isinstance(pattern, re.Pattern):
        return [n for n, _ in labels if pattern.search(n) or pattern.search(layer_name(n))]
    # The dots at both ends make it match whole parts of a name.
    found = re.compile(fnmatch.translate(f"*.{pattern}.*")).match
    return [name for name, _ in labels if found(f".{name}.")]


def layer_name(weight_name: str) -> str:
    return weight_name.removesuffix(".weight")
