"""Turns the files in wgsl/ into one shader.

WGSL has neither templates nor conditional compilation, so the files use these directives:

    #if NAME, #if !NAME, #else, #endif    on a constant
    #each name COUNT ... #end             a copy of the lines for each value of `name`
    #lanes ... #end                       the lines for each `lane` of a span
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources

_NAME = re.compile(r"[A-Za-z_]\w*")
_COMMENT = re.compile(r"//.*")
_DECLARED = re.compile(r"\b(?:fn|const|struct|alias|var(?:<[^>]*>)?) (\w+)")


@functools.cache
def read(name: str, **renamed: str) -> str:
    """A file without its heading, with each of the words `renamed` in all three letter cases."""
    text = (resources.files(__package__) / "wgsl" / f"{name}.wgsl").read_text(encoding="utf-8")
    text = re.sub(r"\A(//.*\n)+\n", "", text)
    for old, new in renamed.items():
        for case in (str.lower, str.upper, str.capitalize):
            text = re.sub(rf"(?<![A-Za-z]){case(old)}(?![A-Za-z])", case(new), text)
    return text


def expand(text: str, constants: Mapping[str, object]) -> str:
    return "\n".join(_expand_block(iter(text.splitlines()), constants)[0]) + "\n"


def _expand_block(lines: Iterator[str], constants: Mapping[str, object]) -> tuple[list[str], str]:
    """The lines up to the directive that closes this block, and that directive."""
    expanded: list[str] = []
    for line in lines:
        if not line.startswith("#"):
            expanded.append(line)
            continue
        directive, *words = line.split()
        if directive in ("#else", "#endif", "#end"):
            return expanded, directive
        body, closer = _expand_block(lines, constants)
        if directive == "#if":
            otherwise = _expand_block(lines, constants)[0] if closer == "#else" else []
            holds = bool(constants[words[0].lstrip("!")]) != words[0].startswith("!")
            expanded += body if holds else otherwise
        elif directive == "#lanes" and not constants["UNROLLS"]:
            expanded += _scope("for (var lane = 0u; lane < SPAN; lane++) {", body)
        else:
            name, count = words or ("lane", "SPAN")
            for value in range(int(str(constants.get(count, count)))):
                expanded += _scope(f"{{ const {name} = {value}u;", body)
    return expanded, ""


def _scope(opening: str, body: list[str]) -> list[str]:
    indent = body[0].removesuffix(body[0].lstrip())
    return [indent + opening, *(f"  {line}" for line in body), indent + "}"]


def prune(text: str, entry_points: Iterable[str]) -> str:
    """Only the declarations that the entry points reach."""
    declarations = dict(_declarations(text))
    reached: set[str] = set()
    pending = set(entry_points)
    while pending:
        reached |= pending
        code = _COMMENT.sub("", "".join(declarations[name] for name in pending))
        pending = set(_NAME.findall(re.sub(r"\.\w+|\w+:", "", code))) & declarations.keys()
        pending -= reached
    kept = "".join(declaration for name, declaration in declarations.items() if name in reached)
    return re.sub(r"\n{3,}", "\n\n", kept)


def _declarations(text: str) -> Iterator[tuple[str, str]]:
    """Each top-level name, with its declaration and the comment before that."""
    lines: list[str] = []
    for line in text.splitlines(keepends=True):
        lines.append(line)
        if line[0] not in " /\n" and line.rstrip().endswith(("}", ";")):
            declaration = "".join(lines)
            yield _DECLARED.findall(_COMMENT.sub("", declaration))[0], declaration
            lines = []
