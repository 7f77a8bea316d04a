"""Quantization as passes over memory: measure the blocks, choose their scales, then convert.

Every tensor here must have elements, and be dense in its packing's order.
"""

import math
from typing import NamedTuple

import torch

from .._formats import Scheme
from .._quant import Given, Packing, Recipe, ceil_div, packing_of, recipe_of
from ._commands import ALIGNMENT, Commands, Window
from ._devices import Device
from ._geometry import geometry_of
from ._memory import Memory
from ._shaders import CANDIDATES, RUN, THREADS, TURNS, Variant

_SUM_BITS = 32 * CANDIDATES


class Floats(NamedTuple):
    memory: Memory
    dtype: torch.dtype

    def window(self, first: int, end: int) -> Window:
        return Window.over(self.memory, first, end, 8 * self.dtype.itemsize)


def allocate(device: Device, packing: Packing, has_codes: bool = True) -> dict[str, Memory]:
    """Allocates the parts of a quantized tensor, by the names of their bindings."""
    sizes = {"codes": math.prod(packing.codes_shape)} if has_codes else {}
    if packing.scheme.block is not None:
        sizes["scales"] = packing.grids[0].nbytes
    if (zero_points := packing.buffer_types.get("zero_points")) is not None:
        sizes["zero_points"] = math.prod(zero_points[0]) * zero_points[1].itemsize
    if packing.scheme.global_scale:
        sizes["global_scale"] = 4
    return {name: Memory(device, size) for name, size in sizes.items()}


class Job:
    """One call's passes. `parts` has the memories that they may bind, by name."""

    def __init__(
        self, device: Device, recipe: Recipe, packing: Packing, parts: dict[str, Memory]
    ) -> None:
        self.commands, self.geometry = Commands(device), geometry_of(packing, packing.extents)
        self.device, self.packing, self.parts = device, packing, dict(parts)
        self.levels = {
            grid: geometry_of(packing, grid.extents)
            for grid in (*packing.scale_grids, *packing.bias_grids)
        }
        self.parameters = self.geometry.parameters | {
            f"{grid.buffer}_block": geometry.block for grid, geometry in self.levels.items()
        }
        self.variant = Variant(
            recipe,
            span=self.geometry.span("codes" in parts),
            is_cut_in_runs=self.geometry.is_cut_in_runs,
            pads_rows=packing.pads_rows,
            float_zero_points=packing.float_zero_points,
            marks_clamped="clamped" in parts,
            unrolls=device.unrolls,
        )

    def block_windows(self, first: int, end: int) -> dict[str, Window]:
        widths = {
            "scales": self.packing.scheme.scale_format.bits,
            "zero_points": self.variant.zero_bits,
            "ranges": 32 * self.variant.keys,
            "terms": _SUM_BITS,
            **dict.fromkeys(("global_scale", "given_scales", "given_zeros"), 32),
        }
        windows = {}
        for name in widths.keys() & self.parts.keys():
            memory, bits = self.parts[name], widths[name]
            serves_all = memory.nbytes == 4 and bits == 32
            windows[name] = (
                Window(memory, 0, 4) if serves_all else Window.over(memory, first, end, bits)
            )
        return windows

    def element_windows(self, first: int, end: int) -> dict[str, Window]:
        windows = self.block_windows(*self.geometry.blocks_under(first, end))
        for grid, geometry in list(self.levels.items())[1:]:
            blocks = geometry.blocks_under(first, end)
            windows[grid.buffer] = Window.over(self.parts[grid.buffer], *blocks, grid.format.bits)
        if "codes" in self.parts:
            windows["codes"] = Window.over(
                self.parts["codes"], *self.geometry.code_bits(first, end), 1
            )
        if "clamped" in self.parts:
            windows["clamped"] = Window(self.parts["clamped"], first, end)
        return windows

    def over_elements(self, entry_point: str, turns: int = 1, **tensors: Floats) -> None:
        def windows(first: int, end: int) -> dict[str, Window]:
            own = {name: floats.window(first, end) for name, floats in tensors.items()}
            return self.element_windows(first, end) | own

        variant = self.variant
        if "input" in tensors:
            variant = variant._replace(input_dtype=tensors["input"].dtype)
        if "output" in tensors:
            variant = variant._replace(output_dtype=tensors["output"].dtype)
        self.variant = variant
        is_single = all(floats.dtype == torch.float32 for floats in tensors.values())
        if variant.span > 1 and is_single and self.parts.keys().isdisjoint(("codes", "clamped")):
            # Each invocation takes one vector, so that neighbours' accesses are adjacent.
            variant = variant._replace(span=4)
        items = range(0, self.geometry.elements, variant.span)
        self.commands.run(
            entry_point,
            variant,
            items,
            windows,
            self.parameters,
            lambda spans: ceil_div(spans, turns * THREADS),
        )

    def over_blocks(self, entry_point: str, count: int) -> None:
        self.commands.run(
            entry_point, self.variant, range(count), self.block_windows, self.parameters
        )

    def measure(self, x: Floats) -> None:
        self.parts["ranges"] = Memory(self.device, 4 * self.variant.keys * self.packing.blocks)
        self.over_elements("measure", TURNS, input=x)

    def measure_doubles(self, x: Floats) -> None:
        """Measures the range of the whole tensor, at float64's own precision."""
        ranges = self.parts["ranges"] = Memory(self.device, 16)
        variant = self.variant._replace(input_dtype=x.dtype, span=1)

        def windows(first: int, end: int) -> dict[str, Window]:
            return {"input": x.window(first, end), "ranges": Window(ranges, 0, 16)}

        elements = range(self.geometry.elements)
        for word in (1, 0):
            self.commands.run("measure_doubles", variant, elements, windows, {"word": word})

    def accept(self, given: Given) -> None:
        """Binds the caller's scales and seed, which `for_kernels` has prepared."""
        self.parameters["seed"] = _words(int(given.seed))
        self.parameters["offset"] = _words(given.offset)
        self.variant = self.variant._replace(
            is_given_scale=given.scale is not None, is_given_zero=given.zero_point is not None
        )
        for name, value in (("scale", given.scale), ("zero", given.zero_point)):
            if value is not None:
                values = torch.as_tensor(value, dtype=torch.float32, device="cpu")
                self.parts[f"given_{name}s"] = Memory.holding(self.device, values)
                self.parameters[f"{name}_stride"] = int(values.numel() > 1)
        if given.global_scale is not None:
            size = abs(float(given.global_scale))
            bits = torch.tensor(size, dtype=torch.float32, device="cpu").view(torch.int32)
            accepted = bits if math.isfinite(size) else torch.full_like(bits, 0x7FFFFFFF)
            self.parts["global_scale"] = Memory.holding(self.device, accepted)

    def choose_scales(self, x: Floats, derives_global: bool) -> None:
        if self.variant.measures:
            self.measure(x)
        if derives_global:
            self.parts["global_scale"] = Memory(self.device, 4)
            self.over_blocks("measure_global", self.packing.blocks)
            self.over_blocks("choose_global", 1)
        if self.variant.searches:
            runs = ceil_div(math.prod(self.geometry.block), RUN)
            sums = self._search(x, runs)
            while runs > 1:
                sums, runs = self._fold(sums, runs), ceil_div(runs, RUN)
            self.parts["terms"] = sums
        self.over_blocks("choose", self.packing.blocks)

    def _search(self, x: Floats, runs: int) -> Memory:
        """Returns the squared error of each candidate on each run of each block."""
        sums = Memory(self.device, self.packing.blocks * runs * _SUM_BITS // 8)
        # A run's elements may lie far apart, so the input goes by in order, a binding at a time.
        length = (self.device.binding_bytes - ALIGNMENT) // x.dtype.itemsize
        for start in range(0, self.geometry.elements, length):
            self._add_errors(x, start, min(start + length, self.geometry.elements), sums, runs)
        return sums

    def _add_errors(self, x: Floats, start: int, stop: int, sums: Memory, runs: int) -> None:
        def windows(first: int, end: int) -> dict[str, Window]:
            own = {"input": x.window(start, stop), "sums": Window.over(sums, first, end, _SUM_BITS)}
            return self.block_windows(first // runs, ceil_div(end, runs)) | own

        variant = self.variant._replace(recipe=recipe_of(self.packing.scheme), span=1)
        items = range(*(runs * block for block in self.geometry.blocks_under(start, stop)))
        fields = {**self.parameters, "runs": runs, "first_element": start, "elements": stop - start}
        self.commands.run("search", variant, items, windows, fields, _by_candidate)

    def _fold(self, terms: Memory, count: int) -> Memory:
        runs = ceil_div(count, RUN)
        sums = Memory(self.device, self.packing.blocks * runs * _SUM_BITS // 8)

        def windows(first: int, end: int) -> dict[str, Window]:
            start, stop = (run // runs * count + run % runs * RUN for run in (first, end))
            return {
                "terms": Window.over(terms, start, stop, _SUM_BITS),
                "sums": Window.over(sums, first, end, _SUM_BITS),
            }

        items, fields = range(self.packing.blocks * runs), {"runs": runs, "terms": count}
        self.commands.run("fold", self.variant, items, windows, fields, _by_candidate)
        return sums


def _by_candidate(runs: int) -> int:
    return ceil_div(runs * CANDIDATES, THREADS)


def _words(number: int) -> tuple[int, int]:
    return number & 0xFFFFFFFF, number >> 32 & 0xFFFFFFFF


def _scaled_job(
    recipe: Recipe, packing: Packing, x: Floats, parts: dict[str, Memory], given: Given
) -> Job:
    job = Job(x.memory.device, recipe, packing, parts)
    job.accept(given)
    if packing.scheme.block is not None:
        job.choose_scales(x, packing.scheme.global_scale and given.global_scale is None)
    return job


def fake_quantize(
    recipe: Recipe, packing: Packing, x: Floats, out: Floats, mask: Memory | None, given: Given
) -> None:
    parts = allocate(x.memory.device, packing, has_codes=False)
    job = _scaled_job(recipe, packing, x, parts | ({"clamped": mask} if mask else {}), given)
    job.over_elements("fake_quantize", input=x, output=out)
    job.commands.submit()


def quantize(
    recipe: Recipe, packing: Packing, x: Floats, out: dict[str, Memory], given: Given
) -> None:
    job = _scaled_job(recipe, packing, x, out, given)
    job.over_elements("quantize", input=x)
    job.commands.submit()
    out.update({name: job.parts[name] for name in out})


def dequantize(packing: Packing, parts: dict[str, Memory], out: Floats) -> None:
    job = Job(out.memory.device, recipe_of(packing.scheme), packing, parts)
    job.over_elements("dequantize", output=out)
    job.commands.submit()


def min_max(x: Floats, count: int) -> torch.Tensor:
    """Returns the least and the greatest element, on the CPU."""
    # This is the same range that a zero point is derived from.
    scheme = Scheme("int8", "tensor", zero_point=True)
    job = Job(x.memory.device, recipe_of(scheme), packing_of(scheme, (count,), (0,)), {})
    is_double = x.dtype == torch.float64
    if is_double:
        job.measure_doubles(x)
    else:
        job.measure(x)
    job.commands.submit()
    integers, floats = (torch.int64, x.dtype) if is_double else (torch.int32, torch.float32)
    highest, minus_lowest = job.parts["ranges"].read((2,), integers)
    keys = torch.stack([~minus_lowest, highest])
    ends = torch.where(keys < 0, keys & torch.iinfo(integers).max, ~keys).view(floats)
    return ends.masked_fill(ends.isnan().any(), math.nan).to(x.dtype)
