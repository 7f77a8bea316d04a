"""Writes a scheme's passes as one documented WGSL module, for `fewbits wgsl`."""

import re
import textwrap

from .._formats import Scheme, SchemeLike, scheme as parse
from .._quant import KEEP_INFINITY, recipe_of
from .._runtime.version import __version__
from ._devices import bindings_of
from ._pruning import prune
from ._shaders import CANDIDATES, RUN, THREADS, TURNS, Variant, library_of, table_words

# An exported module has no windows and no given scales, so it needs only these parameters.
_PARAMS = """struct Params {
  sizes: vec3u,
  count: u32,
  block: vec3u,
  row_length: u32,
  grid: vec3u,
  runs: u32,
  terms: u32,
}"""
_WHOLE_TENSOR = {
    r" - params\.\w+_origin": "",
    r"params\.\w+_origin": "0u",
    r"params\.first \+ ": "",
    r".*params\.first_element.*\n": "",
    r"struct Params \{[^}]*\}": _PARAMS,
}


def standalone(scheme: SchemeLike) -> str:
    """Returns a module for float32 tensors that fit a binding, with the format's own rounding."""
    if not (found := parse(scheme))._is_elementwise:
        raise ValueError(
            f"wgsl: a module is for a scheme with one level of float scales and no rotation, but "
            f"{found} is not one. fewbits.webgpu decodes and multiplies it"
        )
    variant = Variant(recipe_of(found, overflow=KEEP_INFINITY))
    passes = _passes(variant)
    library = library_of(variant, list(passes))
    for pattern, replacement in _WHOLE_TENSOR.items():
        library = re.sub(pattern, replacement, library)

    table = ", ".join(f"{word:#x}u" for word in table_words(variant.recipe))
    table = "\n".join(textwrap.wrap(table, 100, initial_indent="  ", subsequent_indent="  "))
    library = re.sub(r"@group.* table: .*", f"var<private> table = array(\n{table}\n);", library)

    uses = {name: _bindings(prune(library, [name])) for name in passes}
    contents = _contents(variant)
    lines = [
        *_paragraph(
            f"{variant.recipe.scheme}, from fewbits {__version__}. All arithmetic is on integers, "
            "so every adapter gives the same bits as the library."
        ),
        *_paragraph(_shape_advice(variant.recipe.scheme)),
        "Bindings of group 0. Round each buffer's size up to a multiple of 4 bytes.",
    ]
    for number, name in sorted({used for found in uses.values() for used in found.items()}):
        lines += _entry(f"{number} {name}", contents[name])
    lines += ["", "Entry points, in the order to run them. With layout 'auto', bind those listed."]
    for name, advice in passes.items():
        lines += _entry(name, f"Bindings {', '.join(map(str, uses[name]))}. {advice}")
    lines += ["", "Workgroups may be spread over x and y, and spare ones do nothing."]
    heading = "".join(f"// {line}".rstrip() + "\n" for line in lines)
    return f"{heading}\n{prune(library, passes)}"


def _bindings(source: str) -> dict[int, str]:
    return {number: name.removesuffix("_out") for name, number in bindings_of(source).items()}


def _paragraph(text: str) -> list[str]:
    return [*textwrap.wrap(text, 96), ""]


def _entry(name: str, text: str) -> list[str]:
    return textwrap.wrap(text, 96, initial_indent=f"  {name:16}", subsequent_indent=" " * 18)


def _shape_advice(scheme: Scheme) -> str:
    block = scheme.block
    if block is None or block == "tensor":
        cut = "For a matrix, sizes = (1, rows, columns) and block = sizes."
    elif isinstance(block, tuple):
        cut = f"Here sizes = (the leading axes, rows, columns) and block = {(1, *block)}."
    else:
        channels = scheme._channel_axis
        length = "sizes.y" if block == "row" else block
        cut = (
            f"Here sizes = (the axes before axis {scheme.along if channels is None else channels}, "
            "that axis, the axes after it), each as a product, and block = "
            + (f"(1, {length}, 1)." if channels is None else "(sizes.x, 1, sizes.z).")
        )
    return (
        f"A tensor is a row-major array of three axes, cut into blocks. {cut} No side of block may "
        "be longer than the tensor's. grid = ceil(sizes / block), and its product is the count of "
        "blocks. row_length is the size of the tensor's last axis."
    )


def _passes(variant: Variant) -> dict[str, str]:
    def over(items: str, per_group: int = THREADS) -> str:
        return f"count = {items}; ceil(count / {per_group}) workgroups."

    scheme, passes = variant.recipe.scheme, {}
    if scheme.block is not None:
        passes["measure"] = over("elements", THREADS * TURNS)
    if scheme.global_scale:
        passes["measure_global"] = over("blocks")
        passes["choose_global"] = "1 workgroup."
    if variant.searches:
        by_run = over("blocks * runs", THREADS // CANDIDATES)
        passes["search"] = f"runs = ceil(elements of a block / {RUN}); {by_run}"
        passes["fold"] = (
            f"Repeat while runs > 1, with new sums: terms = runs; runs = ceil(terms / {RUN}); "
            + by_run
        )
    if scheme.block is not None:
        passes["choose"] = over("blocks") + " To use scales of your own, start after this pass."
    return passes | {
        "quantize": f"From input to codes. {over('elements')}",
        "dequantize": f"From codes to output. {over('elements')}",
        "fake_quantize": f"Both at once, from input to output. {over('elements')}",
    }


def _contents(variant: Variant) -> dict[str, str]:
    scheme, bits = variant.recipe.scheme, variant.recipe.element.bits
    return {
        "params": "A uniform buffer of 64 bytes: the u32 fields of Params, with no gaps.",
        "input": "The elements, as float32.",
        "output": "The elements' quantized values, as float32.",
        "codes": f"{bits} bits an element, in a little-endian bit stream with each row of "
        "row_length padded to a whole byte. It starts as zeros.",
        "scales": f"One {scheme.scale_format} for each block, row-major over grid.",
        "zero_points": f"{bits} bits for each block, as a bit stream. It starts as zeros.",
        "global_scale": "One float32. It starts as zero.",
        "ranges": f"Scratch: {4 * variant.keys} bytes for each block. It starts as zeros.",
        "sums": f"Scratch: {4 * CANDIDATES} bytes for each run of each block. It starts as zeros.",
        "terms": "The sums that the pass before wrote.",
    }
