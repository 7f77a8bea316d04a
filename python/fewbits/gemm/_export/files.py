"""Writes the header, the sources and the CMake file of an exported kernel."""

import ctypes
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ..._ops import CONSTANT, Constraints, Problem, Shape, keywords_text, order_of
from ..._quant import round_up
from ..._runtime import __version__, headers_of, new_folder, target_of
from .._gpu.family import Chip
from .._gpu.keywords import keywords_of
from .._gpu.sizes import text_of
from .buffers import Buffer, buffers_of, numbers_of
from .launches import launches_text, scratch_offsets
from .sizing import Sizing
from .tracing import Range, Traced

# C++ or CMake has a meaning of its own for each of these, or else a header has that name.
_RESERVED = re.compile(
    "all|and|asm|auto|bool|break|case|catch|char|class|clean|const|continue|default|delete|do|"
    "double|else|enum|explicit|export|extern|false|fewbits|float|for|friend|goto|help|if|inline|"
    "install|int|long|main|mutable|namespace|new|not|operator|or|package|private|protected|public|"
    "register|return|short|signed|sizeof|static|std|struct|switch|template|test|this|throw|true|"
    "try|typedef|typename|union|unsigned|using|virtual|void|volatile|while|xor|"
    "assert|ctype|cuda|cuda_runtime|cuda_runtime_api|endian|errno|features|limits|locale|math|"
    "stdarg|stddef|stdint|stdio|stdlib|string|strings|wchar"
)
_IDENTIFIER = re.compile(r"[A-Za-z]\w{0,99}", re.ASCII)


def export(
    sizing: Sizing, chip: Chip, choices: Constraints, source: str, folder: Path, name: str | None
) -> None:
    name = _function_name(name, folder)
    traced = Traced(sizing, chip, choices, source)
    files = dict(_files(name, sizing, traced, chip, choices))
    with new_folder(folder) as draft:
        for path, text in files.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_text(text, encoding="utf-8")


def _function_name(name: object, folder: Path) -> str:
    if name is None:
        word = re.sub(r"[^A-Za-z0-9]+", "_", folder.resolve().name)[:80].strip("_")
        return word if _is_free(word) else f"kernel_{word}".rstrip("_")
    if not (isinstance(name, str) and _is_free(name)):
        raise ValueError(
            f"export: name is {name!r:.60}; it must be a C identifier that starts with a letter, "
            "and that C++, CMake, CUDA and the C library leave free"
        )
    return name


def _is_free(name: str) -> bool:
    is_taken = _RESERVED.fullmatch(name) or hasattr(ctypes.CDLL(None), name)
    return bool(_IDENTIFIER.fullmatch(name)) and not is_taken


def _files(
    name: str, sizing: Sizing, traced: Traced, chip: Chip, choices: Constraints
) -> Iterator[tuple[str, str]]:
    # Only an export needs it, and `import fewbits` is the quicker without.
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["comment"] = _comment
    problem, kernels = traced.launches
    buffers, numbers, shapes = buffers_of(problem), numbers_of(problem), sizing.shapes(traced.sizes)
    sizes = [f"int64_t {each}" for each in traced.sizes]
    pointers = [f"{'' if each.is_written else 'const '}void* {each.name}" for each in buffers]
    others = [*(f"{each.type} {each.name}" for each in numbers), "void* workspace", "void* stream"]
    fields = {
        "name": name,
        "version": __version__,
        "title": sizing.title.format(terms=_terms(problem)),
        "epilogue": problem.expression is not None,
        "activation": sizing.product.activation,
        "choices": keywords_text(keywords_of(choices)),
        "chip": chip,
        "architecture": _architecture(chip),
        "sizes": ", ".join(sizes),
        "arguments": ", ".join(traced.sizes),
        "parameters": [*sizes, *pointers, *others],
        "ranges": [(each, found, _rule(each, found)) for each, found in traced.ranges.items()],
        "limits": dict.fromkeys(
            (size.text, limit) for size, limit in traced.limits if size.text not in traced.sizes
        ),
        "buffers": [(each.name, _described(each, sizing, shapes)) for each in buffers],
        "numbers": numbers,
        "kernels": range(len(traced.sources)),
        "workspace_bytes": text_of(scratch_offsets(kernels)[-1]),
        "launches": launches_text(problem, kernels),
    }
    paths = {"header.h": f"{name}.h", "launcher.cpp": f"{name}.cpp"}
    for template in ("header.h", "launcher.cpp", "CMakeLists.txt"):
        text = templates.get_template(f"{template}.jinja").render(fields)
        yield paths.get(template, template), text
    for index, source in enumerate(traced.sources):
        (entry,) = re.findall(r"__launch_bounds__\(.*\) (\w+)\(", source)
        own = {"index": index, "entry": entry, "source": source}
        yield f"{name}_{index}.cu", templates.get_template("kernel.cu.jinja").render(fields | own)
    for source in (*traced.sources, '#include "export/launcher.h"'):
        yield from ((f"include/{path}", text) for path, text in headers_of(source).items())


def _terms(problem: Problem) -> str:
    factor = "alpha " * (problem.has_stored_alpha or not problem.unit_alpha)
    return f"{factor}a b{' + beta c' * bool(problem.c)}{' + bias' * bool(problem.bias)}"


def _architecture(chip: Chip) -> str:
    """Returns CMake's name for it. Later GPUs can compile the PTX of all but Hopper's own code."""
    return target_of(chip.capability).removeprefix("sm_").replace("a", "a-real")


def _comment(text: str, indent: int = 0) -> str:
    """A scheme's text may be a user's, and nothing in it may end or prolong a comment."""
    plain = re.sub(r"[^ -~]|\\", "?", text).replace("??", "? ?")
    return textwrap.fill(plain, 100, initial_indent="// ", subsequent_indent="// " + " " * indent)


def _rule(name: str, found: Range) -> str:
    if found.least == found.most:
        return f"{name} must be {found.least}"
    multiple = f"a multiple of {found.multiple} " * (found.multiple > 1)
    return f"{name} must be {multiple}from {found.least} to {found.most}"


def _described(buffer: Buffer, sizing: Sizing, shapes: dict[str, Shape]) -> str:
    element, size = buffer.matrix.element, buffer.bytes
    kind = element.name + f" (of {element.bits} bits)" * bool(element.bits % 8)
    if buffer.is_values:
        layout = f"{_shape_text(buffer, sizing, shapes[buffer.leaf])} of {kind}"
    else:
        # A problem holds B as (N, K).
        axes = buffer.matrix.axes[-2:][:: -1 if "b" in buffer.leaf else 1]
        rows, columns = ("all" if axis == CONSTANT else axis.run for axis in axes)
        names = {"a": "mk", "b": "kn"}.get(buffer.name[0], "mn")
        layout = f"one {kind} for each block of {rows} of {names[0]} by {columns} of {names[1]}"
    if buffer.has_global_scale:
        layout += ", then zeros up to a multiple of 4 bytes, then the global scale as a float"
        size = round_up(size, 4) + 4
    if buffer.leaf == "d" and not buffer.is_values:
        layout += f", which the kernel {'writes' if buffer.is_written else 'reads'}"
    return f"{layout}. It has {text_of(size)} bytes."


def _shape_text(buffer: Buffer, sizing: Sizing, shape: Shape) -> str:
    """Writes the sizes in the order of memory, where the last changes fastest."""
    rank, x = len(shape), sizing.call.leaves().get("out" if buffer.leaf == "d" else buffer.leaf)
    order = sizing.order_of(buffer.leaf, rank) or (
        sizing.product.result_order(sizing.call, rank) if x is None else order_of(x)
    )
    sizes = [text_of(shape[axis]) for axis in order]
    if buffer.leaf == "d" and buffer.name != "d":
        return "another result, laid out likewise,"
    interleaved = [f", interleaved by {x.run}," for x in buffer.matrix.axes if x.step and rank == 2]
    return "".join(f"[{each}]" for each in sizes or ["1"]) + "".join(interleaved)
