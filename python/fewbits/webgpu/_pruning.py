"""Removes the declarations that a shader's entry points never reach.

An adapter compiles what is left much faster, and the bindings that are left are those to bind.
"""

import re
from collections.abc import Iterable, Iterator

_NAME = re.compile(r"[A-Za-z_]\w*")
_COMMENT = re.compile(r"//.*")
_DECLARED = re.compile(r"\b(?:fn|const|struct|alias|var(?:<[^>]*>)?) (\w+)")


def prune(text: str, entry_points: Iterable[str]) -> str:
    """Returns only the declarations that the entry points reach."""
    declarations = dict(_declarations(text))
    reached: set[str] = set()
    pending = set(entry_points)
    while pending:
        reached |= pending
        code = _COMMENT.sub("", "".join(declarations[name] for name in pending))
        pending = set(_NAME.findall(re.sub(r"\.\w+|\w+:", "", code))) & declarations.keys()
        pending -= reached
    kept = "".join(declaration for name, declaration in declarations.items() if name in reached)
    return re.sub(r"\n{3,}", "\n\n", kept).lstrip("\n")


def _declarations(text: str) -> Iterator[tuple[str, str]]:
    """Yields each top-level name, with its declaration and the comment before that."""
    lines: list[str] = []
    for line in text.splitlines(keepends=True):
        lines.append(line)
        if line[0] not in " /\n" and line.rstrip().endswith(("}", ";")):
            declaration = "".join(lines)
            yield _DECLARED.findall(_COMMENT.sub("", declaration))[0], declaration
            lines = []
